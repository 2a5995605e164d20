//! What the operator reports about a PartitionPlan.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::BrokerLoad;

/// How far the brokers are from the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PartitionPlanStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,

    /// Ready, Progressing, Stalled, Available, Replicated, FaultTolerant and LeadersBalanced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,

    /// The plan's partitions, counted by state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<PartitionCounts>,

    /// Bytes still to copy, for running and waiting moves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_remaining: Option<i64>,

    /// An estimate of the time left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds_remaining: Option<i64>,

    /// The throttle on the running moves, for each broker. Under auto, the lowest of their rates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub throttle_bytes_per_second: Option<i64>,

    /// Under auto, what keeps that rate from rising.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub throttle_limited_by: Option<String>,

    /// The moves in flight; in a dry run, the first that would start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveStatus>,

    /// In a dry run, every check that the plan would fail, up to a hundred.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<PlanProblem>,

    /// In a dry run, each broker before and after.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub brokers: Vec<BrokerPreview>,

    /// The figures as `kubectl get` prints them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<PlanSummary>,
}

/// A plan's partitions, counted by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PartitionCounts {
    /// All that the plan covers.
    pub total: i64,
    /// Those on the wanted brokers.
    pub in_place: i64,
    /// Those being moved now.
    pub moving: i64,
    /// Those whose move has not started.
    pub waiting: i64,
}

/// One partition's move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MoveStatus {
    /// The topic's name in Kafka.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// The replicas before the move.
    pub from: Vec<i32>,
    /// The replicas after it.
    pub to: Vec<i32>,
    /// Where a move between one broker's disks goes, as `ID:PATH`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_dir: Option<String>,
    /// Bytes still to copy.
    #[serde(default)]
    pub bytes_remaining: i64,
    /// When the new replicas last grew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// Why the move is stuck, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// A check that a plan fails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlanProblem {
    /// The reason that Stalled would give.
    pub reason: String,
    /// What is wrong, where, and what to do.
    pub message: String,
}

/// What a plan would do to one broker. A partition's first replica counts as its leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BrokerPreview {
    /// The broker's id.
    pub id: i32,
    /// What it carries without the plan.
    pub before: BrokerLoad,
    /// What it would carry with it.
    pub after: BrokerLoad,
}

/// A plan's figures as text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanSummary {
    /// Partitions in place, of all, such as 5/6.
    pub in_place: String,
    /// Bytes still to copy, such as 310MiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left: Option<String>,
    /// Time left, such as 6s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eta: Option<String>,
}
