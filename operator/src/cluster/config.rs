//! Applies `spec.config`: as defaults of the whole cluster where the brokers take a setting while
//! they run, and otherwise through each pod's file. The brokers say which is which.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_admin::{Admin, Error};
use evenkeel_crds::{Config, KafkaCluster};
use evenkeel_planner::{BrokerId, FailureKind};

use super::api::ClusterApi;

/// Someone may have changed a setting with `kafka-configs`.
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The dynamic settings that the operator manages. Defaults that others set are left alone.
#[derive(Default)]
pub struct DynamicConfig {
    last: Option<AppliedConfig>,
    /// The keys on the claims. Like the defaults themselves, and unlike the status, they outlast the
    /// KafkaCluster.
    pub recorded: BTreeSet<String>,
}

struct AppliedConfig {
    at: Instant,
    generation: Option<i64>,
    keys: BTreeSet<String>,
    refusal: Option<String>,
}

impl DynamicConfig {
    /// The keys that are set as dynamic defaults; from the status, until this process has asked a broker.
    pub fn keys(&self, cluster: &KafkaCluster) -> BTreeSet<String> {
        let reported = cluster.status.iter().flat_map(|status| status.dynamic_config.clone());
        self.last.as_ref().map_or_else(|| reported.collect(), |last| last.keys.clone())
    }

    /// Whether [`Self::keys`] covers this generation of the spec.
    pub fn is_known(&self, cluster: &KafkaCluster) -> bool {
        self.applied(cluster).is_some()
    }

    /// What the claims must list before [`Self::apply`] runs: every key that is, or may become, set.
    pub fn to_record(&self, cluster: &KafkaCluster) -> BTreeSet<String> {
        let is_applied = self.applied(cluster).is_some_and(|applied| applied.refusal.is_none());
        let earlier = self.recorded.iter().filter(|_| !is_applied);
        earlier.chain(cluster.spec.config.keys()).cloned().chain(self.keys(cluster)).collect()
    }

    /// Why the brokers refused this generation's values, if they did.
    pub fn refusal(&self, cluster: &KafkaCluster) -> Option<&str> {
        self.applied(cluster)?.refusal.as_deref()
    }

    /// Has the next [`Self::apply`] ask the brokers, which may have bootstrapped a new cluster.
    pub fn expire(&mut self) {
        self.last = None;
    }

    fn applied(&self, cluster: &KafkaCluster) -> Option<&AppliedConfig> {
        self.last.as_ref().filter(|applied| applied.generation == cluster.metadata.generation)
    }

    /// Makes the brokers' defaults match the spec.
    pub async fn apply(
        &mut self,
        api: ClusterApi<'_>,
        admin: &Admin,
        controller: Option<BrokerId>,
    ) -> Result<(), Error> {
        let cluster = api.cluster;
        if self.applied(cluster).is_some_and(|applied| applied.at.elapsed() < CHECK_AGAIN_AFTER) {
            return Ok(());
        }
        let (config, managed) = (&cluster.spec.config, &self.keys(cluster) | &self.recorded);
        let (mut keys, mut refusal) = (BTreeSet::new(), None);
        if !config.is_empty() || !managed.is_empty() {
            let described = admin.broker_configs(Some(controller.ok_or(Error::NoBrokers)?)).await?;
            let is_dynamic =
                |key: &&String| described.get(*key).is_some_and(|entry| !entry.read_only);
            keys = config.keys().filter(is_dynamic).cloned().collect();
            let current = admin.broker_configs(None).await?.into_iter();
            let current = current.map(|(key, entry)| (key, entry.value));
            let changes = changes(config, &keys, &managed, &current.collect());
            if !changes.is_empty() {
                match admin.alter_broker_configs(None, &changes).await {
                    Ok(()) => {
                        let changed = Vec::from_iter(changes.into_keys()).join(", ");
                        api.event("ConfigApplied", &format!("Changed {changed} with no restart."));
                    }
                    Err(error) if error.kind() == FailureKind::Refused => {
                        keys.extend(self.keys(cluster));
                        refusal = Some(error.to_string());
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        let generation = cluster.metadata.generation;
        self.last = Some(AppliedConfig { at: Instant::now(), generation, keys, refusal });
        Ok(())
    }
}

type Values = BTreeMap<String, Option<String>>;

/// What to set, or with `None` to delete, among the keys that are or were ours.
fn changes(
    config: &Config,
    dynamic: &BTreeSet<String>,
    managed: &BTreeSet<String>,
    current: &Values,
) -> Values {
    let wanted =
        |key: &String| config.get(key).filter(|_| dynamic.contains(key)).map(ToString::to_string);
    let all = dynamic.union(managed).map(|key| (key.clone(), wanted(key)));
    all.filter(|(key, wanted)| *wanted != current.get(key).cloned().flatten()).collect()
}

/// Whether a broker that started with `file` runs with anything but `wanted`. A dynamic default
/// overrides its file, but can't take a setting out of it.
pub fn needs_restart(file: &Config, wanted: &Config, dynamic: &BTreeSet<String>) -> bool {
    let is_overridden = |key: &String| wanted.contains_key(key) && dynamic.contains(key);
    let mut keys = file.keys().chain(wanted.keys());
    keys.any(|key| !is_overridden(key) && file.get(key) != wanted.get(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: serde::de::DeserializeOwned>(text: &str) -> T {
        evenkeel_crds::yaml::from_str(text).unwrap()
    }

    #[test]
    fn only_a_setting_that_no_dynamic_default_can_reach_restarts_a_broker() {
        let restarts = |file, wanted| needs_restart(&parse(file), &parse(wanted), &parse("[live]"));
        assert!(!restarts("{fixed: 1, live: 1}", "{fixed: '1', live: 2}"));
        assert!(!restarts("{}", "{live: 2}"));
        assert!(restarts("{fixed: 1}", "{fixed: 2}"));
        assert!(restarts("{}", "{fixed: 2}"));
        assert!(restarts("{live: 1}", "{}"));
    }

    #[test]
    fn a_removed_setting_is_deleted_and_other_peoples_defaults_stay() {
        let current = parse("{same: '1', old: '1', edited: '1', theirs: '1'}");
        let config = parse("{same: 1, edited: 2, fixed: 3}");
        let changes = changes(&config, &parse("[same, edited]"), &parse("[same, old]"), &current);
        assert_eq!(changes, parse("{edited: '2', old: null}"));
    }
}
