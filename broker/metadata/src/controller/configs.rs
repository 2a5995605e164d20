//! Changing configs while the cluster runs.

use std::collections::BTreeSet;

use super::{Controller, Notice, Review};
use crate::config::{Layers, Overrides, Setting, check_dynamic, check_group, list_items};
use crate::error::refuse;
use crate::lost_records::LOST_RECORDS;
use crate::{
    AlterConfig, ApiError, ClusterState, ConfigOperation, ConfigOwner, ConfigResource,
    MetadataRecord, TopicId,
};

/// The configs that partitions must be looked at again for.
const DECIDE_PARTITIONS: [&str; 2] = ["min.insync.replicas", "unclean.leader.election.enable"];

/// Every broker holds them all, and whoever may configure groups chooses their names.
const MOST_CONFIGURED_GROUPS: usize = 20_000;
const MAX_GROUP_ID_BYTES: usize = 1024;

impl Controller {
    pub(super) fn alter_config(
        &mut self,
        asked: AlterConfig,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let owner = match asked.resource {
            ConfigResource::Cluster => ConfigOwner::Cluster,
            ConfigResource::Broker(id) => match self.state().broker(id) {
                Some(_) => ConfigOwner::Broker(id),
                None => refuse!(InvalidRequest, "Broker {id} is not registered."),
            },
            ConfigResource::Topic(ref name) => match self.state().topic_named(name) {
                Some(topic) => ConfigOwner::Topic(topic.id),
                None => refuse!(UnknownTopicOrPartition, "There is no topic named {name}."),
            },
            ConfigResource::Group(ref group) => {
                return self.alter_group(group.clone(), asked, validate_only);
            }
        };
        let old = self.state().overrides(owner).clone();
        let mut new = old.clone();
        // A loss is accepted only by a request that names it.
        new.retain(|name, _| !asked.replace || name == LOST_RECORDS);
        let mut idle = Vec::new();
        for (name, operation) in asked.operations {
            let Some(value) = self.operate(owner, &name, operation)? else {
                new.remove(&name);
                continue;
            };
            if !check_dynamic(self.state(), owner, &name, &value)? {
                idle.push(name.clone());
            }
            new.insert(name, value);
        }
        new.retain(|name, value| name != LOST_RECORDS || list_items(value).next().is_some());
        check_compaction_lags(&new)?;
        self.check_tiering(&new)?;
        if validate_only {
            return Ok(());
        }
        let names = old.keys().chain(new.keys());
        let changed: BTreeSet<_> = names.filter(|&name| old.get(name) != new.get(name)).collect();
        for &name in &changed {
            let value = new.get(name).cloned();
            self.draft.write(MetadataRecord::Config { owner, name: name.clone(), value });
        }
        self.report_without_effect(idle);
        self.config = Layers::new(self.state(), None, &self.fixed).broker_config();
        if changed.iter().any(|name| *name == "cordoned.log.dirs") {
            self.internal_topics = Review::Due;
        }
        if changed.iter().any(|name| DECIDE_PARTITIONS.contains(&name.as_str())) {
            self.review_topics(match owner {
                ConfigOwner::Topic(id) => vec![id],
                _ => self.state().topics().map(|topic| topic.id).collect(),
            });
        }
        Ok(())
    }

    fn alter_group(
        &mut self,
        group: String,
        asked: AlterConfig,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        self.state().require_format_level(2, "A group's config")?;
        let old = self.state().group_overrides(&group);
        let mut configs = if asked.replace { Overrides::new() } else { old.clone() };
        for (name, operation) in asked.operations {
            match operation {
                ConfigOperation::Set(value) => configs.insert(name, value.trim().to_owned()),
                ConfigOperation::Delete => configs.remove(&name),
                ConfigOperation::Append(_) | ConfigOperation::Subtract(_) => {
                    return not_a_list(&name);
                }
            };
        }
        check_group(&configs, &self.config)?;
        let is_full = self.state().configured_groups().len() >= MOST_CONFIGURED_GROUPS;
        if old.is_empty() && !configs.is_empty() && (is_full || group.len() > MAX_GROUP_ID_BYTES) {
            refuse!(
                PolicyViolation,
                "Up to {MOST_CONFIGURED_GROUPS} groups can have configs, with ids of up to \
                 {MAX_GROUP_ID_BYTES} bytes."
            );
        }
        if !validate_only && configs != *old {
            self.draft.write(MetadataRecord::GroupConfigs { group, configs });
        }
        Ok(())
    }

    /// A config's value after an operation.
    fn operate(
        &self,
        owner: ConfigOwner,
        name: &str,
        operation: ConfigOperation,
    ) -> Result<Option<String>, ApiError> {
        let (given, append) = match operation {
            ConfigOperation::Set(value) => return Ok(Some(value)),
            ConfigOperation::Delete => return Ok(None),
            ConfigOperation::Append(items) => (items, true),
            ConfigOperation::Subtract(items) => (items, false),
        };
        let Some(setting) = Setting::of(owner, name).filter(|setting| setting.kind.is_list())
        else {
            return not_a_list(name);
        };
        // As in Kafka, an unset list starts from its default, not from what it inherits.
        let present = self.state().overrides(owner).get(name).map(String::as_str);
        let present = list_items(present.or(setting.default).unwrap_or_default());
        // An item that is in here already is left out.
        let mut seen: BTreeSet<_> = list_items(&given).filter(|_| !append).collect();
        let items = present.chain(list_items(&given)).filter(|item| seen.insert(item));
        Ok(Some(items.collect::<Vec<_>>().join(",")))
    }

    pub(super) fn write_configs(&mut self, owner: ConfigOwner, configs: Overrides) {
        for (name, value) in configs {
            self.draft.write(MetadataRecord::Config { owner, name, value: Some(value) });
        }
    }

    pub(super) fn report_without_effect(&mut self, names: Vec<String>) {
        names.into_iter().for_each(|name| self.draft.notice(Notice::ConfigWithoutEffect(name)));
    }
}

fn not_a_list<T>(name: &str) -> Result<T, ApiError> {
    refuse!(InvalidConfig, "{name} is not a list, so it can only be set or deleted.")
}

/// Checks a new topic's configs, and returns the names of those that will have no effect.
pub(super) fn check_topic_overrides(
    state: &ClusterState,
    id: TopicId,
    overrides: &Overrides,
) -> Result<Vec<String>, ApiError> {
    let mut idle = Vec::new();
    for (name, value) in overrides {
        if !check_dynamic(state, ConfigOwner::Topic(id), name, value)? {
            idle.push(name.clone());
        }
    }
    check_compaction_lags(overrides).map(|()| idle)
}

fn check_compaction_lags(overrides: &Overrides) -> Result<(), ApiError> {
    let number = |name: &str| overrides.get(name)?.trim().parse::<i64>().ok();
    if let Some((min, max)) = number("min.compaction.lag.ms").zip(number("max.compaction.lag.ms"))
        && min > max
    {
        refuse!(
            InvalidConfig,
            "min.compaction.lag.ms ({min}) is above max.compaction.lag.ms ({max})."
        );
    }
    Ok(())
}
