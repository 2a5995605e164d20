//! The conditions that both resources report.

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

/// The brokers agree with this generation of the spec.
pub const READY: &str = "Ready";
/// The operator is working toward the spec.
pub const PROGRESSING: &str = "Progressing";
/// The spec will not be reached until a person acts or a fault clears.
pub const STALLED: &str = "Stalled";
/// No broker is over the imbalance limit (cluster); first replicas lead (plan).
pub const LEADERS_BALANCED: &str = "LeadersBalanced";
/// Every broker is within the tolerance of its fair share.
pub const REPLICAS_BALANCED: &str = "ReplicasBalanced";
/// Every partition has a leader and accepts `acks=all` writes.
pub const AVAILABLE: &str = "Available";
/// Every replica is in sync, those that a move is adding aside.
pub const REPLICATED: &str = "Replicated";
/// Any one node, or any one rack of three or more, can fail without stopping writes or the quorum.
pub const FAULT_TOLERANT: &str = "FaultTolerant";
/// With tiered storage: every broker can use the store, and the newest backup is recent.
pub const BACKED_UP: &str = "BackedUp";

/// The condition of this type, whatever its status and generation.
pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// The condition of this type, if it is true of this generation.
pub fn holding<'a>(
    conditions: &'a [Condition],
    kind: &str,
    generation: Option<i64>,
) -> Option<&'a Condition> {
    find(conditions, kind).filter(|condition| {
        condition.status == "True" && condition.observed_generation == generation
    })
}
