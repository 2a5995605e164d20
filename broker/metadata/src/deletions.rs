//! The evidence on which a broker deletes a replica's records.
//!
//! That the metadata lacks a replica is none: the metadata may have been restored from an older
//! copy, and the replica may be the only one left.

use imbl::OrdSet;
use serde::{Deserialize, Serialize};

use crate::{BrokerId, ClusterState, PartitionId, TopicId};

/// This many of the latest deletions are remembered, and at most as many before them.
const REMEMBERED: usize = 50_000;

/// What a broker is to do with a replica that it has on its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is one of the partition's replicas.
    Keep,
    /// Its topic was deleted, or it was removed from its partition.
    Delete,
    /// The metadata doesn't account for it.
    SetAside,
}

impl ClusterState {
    /// Whether a topic is known to have been deleted.
    pub fn has_deleted(&self, topic: TopicId) -> bool {
        self.stored().level_2.deletions.contains(Deletion::Topic(topic))
    }

    /// What `broker` is to do with its copy of a partition, however many changes it has missed.
    pub fn fate_of(&self, id: PartitionId, broker: BrokerId) -> Fate {
        let deletions = &self.stored().level_2.deletions;
        if self.partition(id).is_some_and(|partition| partition.replicas.contains(&broker)) {
            Fate::Keep
        } else if self.has_deleted(id.topic) || deletions.contains(Deletion::Replica(broker, id)) {
            Fate::Delete
        } else {
            Fate::SetAside
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Deletion {
    Topic(TopicId),
    Replica(BrokerId, PartitionId),
}

/// The latest deletions that have been committed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Deletions {
    newer: OrdSet<Deletion>,
    older: OrdSet<Deletion>,
}

impl Deletions {
    fn contains(&self, deletion: Deletion) -> bool {
        self.newer.contains(&deletion) || self.older.contains(&deletion)
    }

    pub fn insert(&mut self, deletion: Deletion) {
        if self.newer.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(deletion);
    }

    /// Notes that a partition's replicas change from `old` to `new`.
    pub fn note_replicas(&mut self, id: PartitionId, old: &[BrokerId], new: &[BrokerId]) {
        for &broker in old.iter().filter(|broker| !new.contains(broker)) {
            self.insert(Deletion::Replica(broker, id));
        }
    }

    /// Forgets which replicas were removed from the brokers that `pick` chooses. Their folders may
    /// date from a later move back, which this metadata has never heard of.
    pub fn forget_replicas(&mut self, pick: impl Fn(BrokerId) -> bool) {
        for set in [&mut self.newer, &mut self.older] {
            for deletion in set.clone() {
                if matches!(deletion, Deletion::Replica(broker, _) if pick(broker)) {
                    set.remove(&deletion);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{MetadataRecord, Partition};

    const BROKERS: [BrokerId; 3] = [0, 1, 2];

    fn id(topic: u128) -> PartitionId {
        PartitionId { topic: TopicId::from_u128(topic), index: 0 }
    }

    #[test]
    fn the_latest_deletions_are_remembered_and_no_more_than_twice_as_many() {
        let mut state = ClusterState::default();
        let count = 2 * REMEMBERED as u128 + 1;
        (0..count).for_each(|n| state.replay(&MetadataRecord::TopicRemoved(id(n).topic)));
        assert_eq!(state.fate_of(id(count - REMEMBERED as u128), 0), Fate::Delete);
        assert_eq!(state.fate_of(id(0), 0), Fate::SetAside);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

        /// Each step places a topic's one partition, or with no replicas, deletes the topic.
        #[test]
        fn a_snapshot_deletes_what_was_dropped_before_it_and_sets_aside_what_came_after(
            steps in prop::collection::vec((0..4_u128, subsequence(&BROKERS, 0..=3)), 0..20),
        ) {
            let mut state = ClusterState::default();
            state.replay(&MetadataRecord::FormatLevel(2));
            let (mut deleted, mut once_held) = (BTreeSet::new(), BTreeSet::new());
            for (topic, replicas) in steps {
                if deleted.contains(&topic) {
                    continue;
                }
                if state.topic(id(topic).topic).is_none() {
                    state.replay(&MetadataRecord::Topic { id: id(topic).topic, name: topic.to_string() });
                }
                once_held.extend(replicas.iter().map(|&broker| (topic, broker)));
                if replicas.is_empty() {
                    deleted.insert(topic);
                    state.replay(&MetadataRecord::TopicRemoved(id(topic).topic));
                } else {
                    state.replay(&MetadataRecord::Partition(id(topic), Partition { replicas, ..<_>::default() }));
                }
                let snapshot = ClusterState::decode(&state.encode()).unwrap();
                for (topic, broker) in (0..4).flat_map(|topic| BROKERS.map(|broker| (topic, broker))) {
                    let holds = state.partition(id(topic)).is_some_and(|p| p.replicas.contains(&broker));
                    let dropped = deleted.contains(&topic) || once_held.contains(&(topic, broker));
                    let fate = if holds { Fate::Keep } else if dropped { Fate::Delete } else { Fate::SetAside };
                    prop_assert_eq!(snapshot.fate_of(id(topic), broker), fate);
                }
            }
        }
    }
}
