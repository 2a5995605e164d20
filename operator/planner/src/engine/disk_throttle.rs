//! Sets and puts back the rate of the moves between one broker's disks.

use std::collections::BTreeMap;

use super::Engine;
use crate::{BrokerId, Step, UNREADABLE_RATE};

/// The rate under `auto`, since no answer of a broker's shows how busy one disk is.
const AUTO_RATE: u64 = 50 << 20;
/// The least that Kafka takes. One fetch still passes every eleven seconds.
const CRAWL: u64 = 1;

impl Engine<'_> {
    pub(super) fn disk_rate(&self) -> Option<u64> {
        self.desired.throttle.map(|it| if self.desired.paces { it.min(AUTO_RATE) } else { it })
    }

    /// Whoever cancels a move must not find it faster instead.
    pub(super) fn keep_disk_rate(&mut self, id: BrokerId) {
        let current = self.observed.disk_rates.get(&id).and_then(|it| it.parse().ok());
        if let Some(rate) = current.filter(|&rate| rate > CRAWL) {
            self.disk_rate_limits.entry(id).or_insert(rate);
        }
    }

    pub(super) fn slow_disk_moves_to_a_crawl(&mut self, id: BrokerId) {
        self.disk_rate_limits.insert(id, CRAWL);
    }

    /// Returns the rates to put back. As with other throttles, that takes an answer and a read.
    pub(super) fn throttle_disks(&mut self) -> BTreeMap<BrokerId, Option<String>> {
        let mut earlier = self.record.earlier_disk_rates.clone();
        for &broker in self.observed.rates.keys() {
            let limit = self.disk_rate_limits.get(&broker).copied();
            let rate = self.disk_rate().into_iter().chain(limit).min();
            let current = self.observed.disk_rates.get(&broker).cloned();
            let is_unreadable = current.as_deref() == Some(UNREADABLE_RATE);
            let is_wanted = rate.is_some() && self.disk_moves.iter().any(|it| it.broker == broker);
            if !is_wanted && !earlier.contains_key(&broker) {
                continue;
            }
            // Another tool's move keeps its rate, and ours share it.
            let is_shared =
                current.is_some() && limit != Some(CRAWL) && self.has_foreign_disk_move(broker);
            if !is_unreadable && !earlier.contains_key(&broker) && !is_shared {
                earlier.insert(broker, current.clone());
            }
            let Some(before) = earlier.get_mut(&broker) else { continue };
            // What we took for a lasting rate was another tool's, which has now lifted it.
            if current.is_none() {
                *before = None;
            }
            let rate = if is_wanted { rate.map(|it| it.to_string()) } else { before.clone() };
            let is_answered = self.memory.answered_disk_rates.get(&broker) == Some(&rate);
            // It may also have set that since our last write. A stale read shows the earlier one.
            let is_new = current != *before && self.memory.throttle_failure.is_none();
            let differs = current != rate && !(is_unreadable && rate.is_some());
            if !is_answered || (differs && !(is_new && is_shared)) {
                self.memory.answered_disk_rates.remove(&broker);
                self.steps.push(Step::ThrottleDisks { broker, rate });
            } else if !is_wanted || differs {
                earlier.remove(&broker);
            }
        }
        self.memory.answered_disk_rates.retain(|id, _| earlier.contains_key(id));
        earlier
    }
}
