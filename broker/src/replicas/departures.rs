//! The brokers that have just gone, as far as that changes what clients should be told.

use std::collections::BTreeMap;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, ClusterState};
use parking_lot::Mutex;
use tokio::time::Instant;

/// The controller fences a dead process within this, even if it must first be elected.
const VERDICT_TIME: Duration = Duration::from_millis(500);
/// A client that waited for a silent broker has given up by then, if its timeout is no longer.
const FAREWELL_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Departures {
    /// The leaders whose connections have broken, and when.
    suspects: Mutex<BTreeMap<BrokerId, Instant>>,
    /// The brokers that are active, or were until they were fenced at this time.
    active: Mutex<BTreeMap<BrokerId, Option<Instant>>>,
}

impl Departures {
    pub(super) fn note_connection(&self, leader: BrokerId, is_open: bool) {
        let mut suspects = self.suspects.lock();
        match is_open {
            true => suspects.remove(&leader),
            false => suspects.insert(leader, Instant::now()),
        };
    }

    pub(super) fn note_state(&self, state: &ClusterState) {
        let (mut active, now) = (self.active.lock(), Instant::now());
        // One that hands over its partitions tells their clients itself.
        active.retain(|&id, _| state.broker(id).is_some_and(|broker| !broker.stopping));
        for broker in state.brokers() {
            if state.is_active(broker.id()) {
                active.insert(broker.id(), None);
            } else if let Some(fenced_at) = active.get_mut(&broker.id()) {
                fenced_at.get_or_insert(now);
            }
        }
    }

    /// Until when `state` is likely to name a dead leader, or to lack its successor.
    pub fn in_doubt_until(&self, state: &ClusterState) -> Option<Instant> {
        let (suspects, now) = (self.suspects.lock(), Instant::now());
        let fresh = suspects.iter().filter(|(_, at)| **at + VERDICT_TIME > now);
        let is_undecided = |id| state.is_active(id) || state.leaderless().next().is_some();
        fresh.filter(|(id, _)| is_undecided(**id)).map(|(_, at)| *at + VERDICT_TIME).max()
    }

    /// Whether it was active until a moment ago.
    pub fn is_recent(&self, id: BrokerId) -> bool {
        let fenced_at = self.active.lock().get(&id).copied();
        fenced_at.is_some_and(|at| at.is_none_or(|at| at.elapsed() < FAREWELL_TIME))
    }
}
