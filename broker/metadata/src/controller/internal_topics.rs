//! The internal topics grow as brokers join, and shrink with the cluster.

use evenkeel_placement::{Candidate, extend};

use super::Controller;
use crate::{BrokerId, CONSUMER_OFFSETS_TOPIC, Partition, TRANSACTION_STATE_TOPIC, Topic};

/// Whether the internal topics need a look. They get one only when the brokers change, so that
/// the controller does not fight whoever else moves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Review {
    Done,
    Due,
    /// Some partitions were moving, and were left for later.
    AfterMoves,
}

impl Review {
    pub fn move_ended(&mut self) {
        if *self == Self::AfterMoves {
            *self = Self::Due;
        }
    }
}

impl Controller {
    pub(super) fn review_internal_topics(&mut self) {
        if self.internal_topics != Review::Due {
            return;
        }
        self.internal_topics = Review::Done;
        let state = self.state().clone();
        let mut candidates = self.candidates(true);
        let topics = [CONSUMER_OFFSETS_TOPIC, TRANSACTION_STATE_TOPIC];
        let topics = topics.into_iter().filter_map(|name| state.topic_named(name));
        for (id, partition) in topics.flat_map(Topic::partitions) {
            if partition.is_moving() {
                self.internal_topics = Review::AfterMoves;
                // A move to a broker that is leaving might never end.
                let leaves = |&id: &BrokerId| state.broker(id).is_none() || state.is_cordoned(id);
                if partition.adding.iter().any(leaves) {
                    self.cancel(id, partition.clone()).ok();
                }
            } else if let Some(target) = self.fitted(partition, &mut candidates) {
                self.change(id, |partition| partition.start_move(&target));
            }
        }
    }

    /// The replicas that fit the cluster as it is now, if they differ. A cordoned broker keeps its
    /// replica while there are brokers enough for a drain to move it.
    fn fitted(&self, partition: &Partition, candidates: &mut [Candidate]) -> Option<Vec<BrokerId>> {
        let state = self.state();
        let members = self.uncordoned().count().max(1);
        let mut target = partition.replicas.clone();
        target.retain(|&broker| state.broker(broker).is_some());
        while target.len() > members
            && let Some(last) = target.iter().rposition(|&broker| state.is_cordoned(broker))
        {
            target.remove(last);
        }
        if target.is_empty() {
            return None;
        }
        let factor = self.config.offsets_topic_replication_factor.min(members);
        extend(candidates, &mut target, factor, |broker| self.rack_of(broker));
        (target != partition.replicas).then_some(target)
    }
}
