//! Tells a lasting change of load, which is worth copies, from a burst or a daily swing.

use std::time::Duration;

use super::Engine;
use crate::{
    Broker,
    balance::{Assessment, DISK_LIMIT, Measure, Proposal},
};

/// Rates are averages over minutes, in which a burst shows for long after it has ended.
const FOR_RATES: (Duration, &str) = (Duration::from_secs(30 * 60), "half an hour");
/// Load that swings comes back within a day to what was last balanced for.
const AFTER_COPIES: (Duration, &str) = (Duration::from_secs(24 * 3600), "a day");
const FORGET_COPIES_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

/// How long a plan's load must call for copies before they start.
pub(super) struct Wait {
    pub words: &'static str,
    pub is_over: bool,
}

impl Engine<'_> {
    /// `None` unless the proposal copies, and only because sizes or rates have changed.
    pub(super) fn drift_wait(&self, plan: usize, proposal: &Proposal) -> Option<Wait> {
        let is_off = |it: &Assessment, measure| it.outliers.iter().any(|it| it.measure == measure);
        let evens =
            |measure| is_off(&proposal.before, measure) && !is_off(&proposal.after, measure);
        if proposal.bytes_to_copy() == 0
            || evens(Measure::Replicas)
            || self.snapshot.brokers.iter().any(is_short_of_room)
        {
            return None;
        }
        let tag = self.tag(plan);
        let is_recent = |at| self.now.saturating_duration_since(at) < FORGET_COPIES_AFTER;
        let (time, words) = match self.memory.copied_for_load.get(&tag) {
            Some(&at) if is_recent(at) => AFTER_COPIES,
            _ if evens(Measure::Bytes) => (Duration::ZERO, ""),
            _ => FOR_RATES,
        };
        Some(Wait { words, is_over: self.memory.peek_age(("drift", tag), self.now) >= time })
    }

    /// Call it in each pass while the plan's load calls for copies.
    pub(super) fn note_drift(&mut self, plan: usize, is_followed: bool) {
        let tag = self.tag(plan);
        match is_followed {
            true => drop(self.memory.copied_for_load.insert(tag, self.now)),
            false => drop(self.memory.age(("drift", tag), self.now)),
        }
    }
}

/// Over what the balancer fills a disk to.
fn is_short_of_room(broker: &Broker) -> bool {
    broker
        .free_bytes
        .zip(broker.capacity_bytes)
        .is_some_and(|(free, all)| (free as f64) < (1.0 - DISK_LIMIT) * all as f64)
}
