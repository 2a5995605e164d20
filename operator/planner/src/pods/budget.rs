//! Decides how many evictions to allow.

use super::facts::{Facts, Instances, PodState};
use crate::{BrokerId, Gate};

/// What the PodDisruptionBudget should say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub min_available: i32,
    /// Whether pods that are not ready may be evicted regardless. One that is still catching up on
    /// some partitions may be what keeps others at their minimum ISR.
    pub evict_unready: bool,
}

/// A budget only counts ready pods and can't tell one from another, so it allows one eviction while
/// any broker may stop, and otherwise none.
pub fn budget(Facts { brokers, view, .. }: &Facts, rolling: bool) -> Budget {
    let may_stop = |id: &BrokerId| {
        view.as_ref().is_some_and(|view| {
            view.brokers.get(id).is_none_or(|broker| matches!(broker.gate, Gate::Open { .. }))
        }) && !brokers[id].pod_holds_deleted_claim()
    };
    let mut unready = brokers.iter().filter(|(_, broker)| broker.pod != PodState::Ready);
    Budget {
        min_available: min_available(brokers, !rolling && brokers.keys().all(may_stop)),
        evict_unready: unready.all(|(id, broker)| !broker.pod.runs_broker() || may_stop(id)),
    }
}

/// Counts every pod that is or may become ready. That includes a drained broker's until it is
/// deleted, or it would make room for the eviction of another.
pub fn min_available(brokers: &Instances, one_may_go: bool) -> i32 {
    let pods = brokers.values().filter(|broker| !broker.is_stopping() || broker.pod.is_present());
    pods.count().saturating_sub(one_may_go.into()) as i32
}
