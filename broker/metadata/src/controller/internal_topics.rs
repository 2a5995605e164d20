//! The internal topics grow as brokers join, and shrink with the cluster.

use evenkeel_placement::{Candidate, extend};

use super::Controller;
use crate::{
    BrokerId, CONSUMER_OFFSETS_TOPIC, Partition, REMOTE_SEGMENTS_TOPIC, TRANSACTION_STATE_TOPIC,
};

/// Whether the internal topics need a review. They get one only when the brokers change, so that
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
        let topics = [
            (CONSUMER_OFFSETS_TOPIC, self.config.offsets_topic.replication_factor),
            (TRANSACTION_STATE_TOPIC, self.config.transaction_topic.replication_factor),
            (REMOTE_SEGMENTS_TOPIC, self.config.offsets_topic.replication_factor),
        ];
        let partitions = topics.into_iter().flat_map(|(name, factor)| {
            let partitions = state.topic_named(name).into_iter().flat_map(|it| it.partitions());
            partitions.map(move |(id, partition)| (id, partition, factor))
        });
        for (id, partition, factor) in partitions {
            if partition.is_moving() {
                self.internal_topics = Review::AfterMoves;
                // A move to a broker that is leaving might never end.
                let leaves = |&id: &BrokerId| state.broker(id).is_none() || state.is_cordoned(id);
                if partition.adding.iter().any(leaves) {
                    self.cancel(id, partition.clone()).ok();
                }
            } else if let Some(target) = self.fitted(partition, factor, &mut candidates) {
                self.change(id, |partition| partition.start_move(&target));
            }
        }
    }

    /// The replicas that fit the cluster as it is now, if they differ. A cordoned broker keeps its
    /// replica while there are brokers enough for a drain to move it.
    fn fitted(
        &self,
        partition: &Partition,
        factor: usize,
        candidates: &mut [Candidate],
    ) -> Option<Vec<BrokerId>> {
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
        extend(candidates, &mut target, factor.min(members), |broker| state.location_of(broker));
        (target != partition.replicas).then_some(target)
    }
}
