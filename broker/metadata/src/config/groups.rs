//! A group's own configs (KIP-848). Each wins over the brokers' setting of that name after `group.`.

use super::{BrokerConfig, Described, Layers, Overrides, Setting, Source, Synonym, ValueType};
use crate::error::refuse;
use crate::{ApiError, ClusterState};

const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";
const SESSION: &str = "consumer.session.timeout.ms";

/// What a group sets for its members with `group.protocol=consumer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupConfig {
    pub heartbeat_interval_ms: Option<i32>,
    pub session_timeout_ms: Option<i32>,
}

impl GroupConfig {
    fn new(own: &Overrides) -> Self {
        let number = |name| own.get(name)?.trim().parse().ok();
        Self { heartbeat_interval_ms: number(HEARTBEAT), session_timeout_ms: number(SESSION) }
    }
}

impl ClusterState {
    pub fn group_config(&self, group: &str) -> GroupConfig {
        GroupConfig::new(self.group_overrides(group))
    }
}

impl<'a> Layers<'a> {
    /// Every config of a group that sets `own`, by name.
    pub fn describe_group(self, own: &'a Overrides) -> Vec<Described<'a>> {
        let describe = |name| {
            let setting = Setting::on_broker(&format!("group.{name}"))?;
            let mut config = self.describe_on_broker(setting, setting.broker_name?);
            if let Some(value) = own.get(name) {
                (config.value, config.source) =
                    (Some(setting.kind.normalize(value)), Source::Group);
                config.synonyms.insert(0, Synonym { name, value, source: Source::Group });
            }
            Some(Described { name, read_only: false, ..config })
        };
        [HEARTBEAT, SESSION].into_iter().filter_map(describe).collect()
    }
}

/// Checks all that a group would set.
pub(crate) fn check_group(own: &Overrides, broker: &BrokerConfig) -> Result<(), ApiError> {
    for (name, value) in own {
        let (allowed, suffix) = match name.as_str() {
            HEARTBEAT => (&broker.group_consumer_heartbeat_intervals_ms, "heartbeat.interval.ms"),
            SESSION => (&broker.group_consumer_session_timeouts_ms, "session.timeout.ms"),
            _ => refuse!(InvalidConfig, "A group has {HEARTBEAT} and {SESSION}, but no {name}."),
        };
        let kind = ValueType::Between((*allowed.start()).into(), (*allowed.end()).into());
        if let Err(problem) = kind.check(name, value) {
            refuse!(
                InvalidConfig,
                "{problem}, by the brokers' group.consumer.min.{suffix} and \
                 group.consumer.max.{suffix}."
            );
        }
    }
    let config = GroupConfig::new(own);
    let heartbeat_ms = (config.heartbeat_interval_ms)
        .unwrap_or(broker.group_consumer_heartbeat_interval.as_millis() as i32);
    let session_ms = (config.session_timeout_ms)
        .unwrap_or(broker.group_consumer_session_timeout.as_millis() as i32);
    if session_ms <= heartbeat_ms && !own.is_empty() {
        refuse!(
            InvalidConfig,
            "{SESSION} ({session_ms}) must be above {HEARTBEAT} ({heartbeat_ms})."
        );
    }
    Ok(())
}
