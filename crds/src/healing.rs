//! What a cluster does by itself about a lost broker.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// When a lost broker's replicas are rebuilt on others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Healing {
    /// Whether they are. The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,

    /// How long a broker may be down, or without a working disk, before that begins; 600 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = i32::MAX))]
    pub after_seconds: Option<i32>,
}

/// A broker that healing is concerned with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealingStatus {
    /// The broker's id.
    pub broker: i32,
    /// Waiting: the grace period runs. Withheld: healing would not be safe. Rebuilding: it is being
    /// drained. Returned: it stays after all. Rebuilt: it is empty. Replaced: it is gone, and its zone
    /// is awaited. Spreading: a broker starts in that zone. Slow: it is demoted.
    pub phase: HealingPhase,
    /// When that phase began.
    pub since: Time,
    /// The rack that it ran in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rack: Option<String>,
    /// The node that it ran on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The pool that it was in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
}

/// How far a broker's outage has come.
// The variants are described on `phase`, since a schema has no place for one description each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HealingPhase {
    Waiting,
    Withheld,
    Rebuilding,
    Returned,
    Rebuilt,
    Replaced,
    Spreading,
    Slow,
}

impl HealingPhase {
    /// Every phase.
    pub const ALL: [Self; 8] = [
        Self::Waiting,
        Self::Withheld,
        Self::Rebuilding,
        Self::Returned,
        Self::Rebuilt,
        Self::Replaced,
        Self::Spreading,
        Self::Slow,
    ];
}
