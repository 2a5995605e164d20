//! Kafka settings as they are written in a resource.

use std::collections::BTreeMap;

use derive_more::Display;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// Settings by Kafka's names.
pub type Config = BTreeMap<String, ConfigValue>;

/// A setting's value as Kafka takes it: text. Numbers, booleans and lists are read as their text.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize)]
pub struct ConfigValue(pub String);

impl<'de> Deserialize<'de> for ConfigValue {
    // Reading never fails. The broker judges the text, and its refusal names the setting.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(|value| Self(text(value)))
    }
}

fn text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join(","),
        // JSON would spell 1e9 as `1000000000.0`, which no integer setting takes.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

/// The broker settings that a KafkaCluster's `config` refuses, each with what decides it instead.
pub const OWNED_SETTINGS: &[(&str, &str)] = &[
    ("advertised.listeners", "the operator"),
    ("authorizer.class.name", "spec.auth"),
    ("auto.leader.rebalance.enable", "spec.leaderRebalance.enabled"),
    ("broker.id", "the operator"),
    ("broker.node", "the operator"),
    ("broker.rack", "spec.rackLabel"),
    ("controller.quorum.voters", "the operator"),
    ("cordoned.log.dirs", "spec.retire"),
    ("follower.replication.throttled.rate", "spec.moves.throttle"),
    ("leader.imbalance.check.interval.seconds", "spec.leaderRebalance.checkIntervalSeconds"),
    ("leader.imbalance.per.broker.percentage", "spec.leaderRebalance.imbalancePercent"),
    ("leader.replication.throttled.rate", "spec.moves.throttle"),
    ("listener.security.protocol.map", "spec.tls and spec.auth"),
    ("listeners", "the operator"),
    ("log.dir", "spec.storage"),
    ("log.dirs", "spec.storage"),
    ("lost.records", "the controller"),
    ("node.id", "the operator"),
    ("security.inter.broker.protocol", "spec.tls"),
    ("ssl.keystore.location", "spec.tls"),
    ("ssl.truststore.location", "spec.tls"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_need_no_quotes() {
        let config: Config = crate::yaml::from_str(
            "{a: 86400000, b: 0.5, c: true, d: [compact, delete], e: 1e9, f: -1}",
        )
        .unwrap();
        let texts: Vec<_> = config.values().map(ToString::to_string).collect();
        assert_eq!(texts, ["86400000", "0.5", "true", "compact,delete", "1000000000", "-1"]);
    }
}
