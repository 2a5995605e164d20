//! Decides when a lost broker is given up, as a person would by `retire`.
//!
//! Nothing here moves or deletes anything. A broker that is given up is drained and removed by the
//! same steps, and on the same evidence, as any other. The caller must:
//!
//! 1. Call [`Healing::review`] after each look at the cluster, and store the outages.
//! 2. Act only on outages that are stored.
//! 3. Leave alone the brokers that [`Healing::paused`] names for the observation at hand.

mod obstacle;
mod review;
mod slow;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use self::{
    obstacle::obstacle,
    review::{Circumstances, Pods},
};
use crate::{BrokerId, Observed};

/// The brokers that healing is concerned with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Healing {
    /// What must outlast the operator.
    pub outages: BTreeMap<BrokerId, Outage>,
    streaks: BTreeMap<BrokerId, slow::Streak>,
}

/// One broker's outage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    pub phase: Phase,
    /// When this phase began, in seconds of Unix time.
    pub since: i64,
    /// Where the broker ran.
    pub rack: Option<String>,
    pub node: Option<String>,
    pub pool: Option<String>,
}

/// How far an outage has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The grace period runs.
    Waiting,
    /// It has run out, but healing would not be safe. A new one begins once it would be.
    Withheld,
    /// The broker is being drained.
    Rebuilding,
    /// It came back before it was empty, and another leaves in its place.
    Returned,
    /// It holds nothing any more.
    Rebuilt,
    /// Its pod and claim are gone, and its replacement crowds another broker.
    Replaced,
    /// Its zone is back, and one broker more than the spec asks for starts there.
    Spreading,
    /// It works, but far more slowly than the others, and is demoted.
    Slow,
}

impl Healing {
    /// Goes on from stored outages.
    pub fn resume(outages: BTreeMap<BrokerId, Outage>) -> Self {
        Self { outages, streaks: BTreeMap::new() }
    }

    /// The brokers in any of these phases.
    pub fn brokers_in(&self, phases: &[Phase]) -> BTreeSet<BrokerId> {
        let found = self.outages.iter().filter(|(_, outage)| phases.contains(&outage.phase));
        found.map(|(&id, _)| id).collect()
    }

    /// The brokers that count as retired.
    pub fn given_up(&self) -> BTreeSet<BrokerId> {
        self.brokers_in(&[Phase::Rebuilding, Phase::Rebuilt])
    }

    /// Those of them for which no step may be taken now. An empty one keeps its claim until every
    /// replica is in sync. A person who has `retired` one too has decided for it.
    pub fn paused(&self, observed: Option<&Observed>, retired: &[BrokerId]) -> BTreeSet<BrokerId> {
        let mut paused = self.given_up();
        paused.retain(|id| !retired.contains(id));
        if let Some(observed) = observed.filter(|it| !paused.is_empty() && obstacle(it).is_none()) {
            let snapshot = &observed.snapshot;
            let any_lags = snapshot.partitions.iter().any(|partition| {
                let lags = |&id: &BrokerId| !partition.is_in_sync(id) || !snapshot.is_sound(id);
                partition.original().iter().any(lags)
            });
            paused.retain(|&id| any_lags && snapshot.replicas_on(id) == 0);
        }
        paused
    }

    /// Whether replicas may be in fewer racks than they will be able to span.
    pub fn has_moved_replicas(&self) -> bool {
        let is_untouched = |phase| matches!(phase, Phase::Waiting | Phase::Withheld | Phase::Slow);
        !self.outages.values().all(|outage| is_untouched(outage.phase))
    }
}
