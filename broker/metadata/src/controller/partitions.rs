//! The one way in which a partition changes, and the changes that its leader asks for.

use std::collections::BTreeSet;

use super::Controller;
use crate::error::refuse;
use crate::partition::{min_isr, without};
use crate::{
    AlterPartition, ApiError, BrokerEpoch, BrokerId, MetadataRecord, Partition, PartitionChange,
    PartitionId, TopicId,
};

impl Partition {
    /// A replica stops following, with its log intact.
    pub(super) fn leave_isr(&mut self, broker: BrokerId) {
        if self.isr.contains(&broker) {
            self.forget(broker);
            self.eligible.push(broker);
        }
    }

    /// A replica may have lost the end of its log.
    pub(super) fn mark_unclean(&mut self, broker: BrokerId) {
        if self.isr.contains(&broker) || self.eligible.contains(&broker) {
            self.forget(broker);
            self.last_known_eligible.push(broker);
        }
    }

    /// Nothing is known of a replica's log any more.
    pub(super) fn forget(&mut self, broker: BrokerId) {
        for set in [&mut self.isr, &mut self.eligible, &mut self.last_known_eligible] {
            set.retain(|&id| id != broker);
        }
    }

    fn settle_eligible(&mut self) {
        // At the minimum ISR the high watermark can pass the eligible replicas (KIP-966).
        let outrun = self.leader.is_some() && !self.is_under_min_isr();
        for set in [&mut self.eligible, &mut self.last_known_eligible] {
            set.retain(|id| !outrun && !self.isr.contains(id));
        }
    }
}

impl Controller {
    /// Edits a partition and settles all that follows: the end of a move, the minimum ISR, the
    /// eligible replicas, the successor and the epochs. Writes nothing if nothing changed.
    pub(super) fn change(&mut self, id: PartitionId, edit: impl FnOnce(&mut Partition)) {
        let Some(old) = self.state().partition(id) else { return };
        let configured = self.layers(id.topic).min_isr();
        let mut new = old.clone();
        edit(&mut new);
        new.leader = new.leader.filter(|leader| new.isr.contains(leader));

        let completable = new.can_complete_move(configured);
        let leader_leaves = new.leader.is_some_and(|leader| new.removing.contains(&leader));
        if completable && !leader_leaves {
            new.complete_move();
        }
        new.min_isr = min_isr(configured, new.replicas.len() - new.adding.len());
        if new.is_moving() {
            // A retargeted move counts its abandoned additions as replicas. They may be empty.
            new.min_isr = new.min_isr.min(old.min_isr.max(new.isr.len()));
        }
        new.settle_eligible();
        new.successor = self.choose_successor(id, &new, completable && leader_leaves);

        if new == *old {
            return;
        }
        let removed = !without(&old.replicas, &new.replicas).is_empty();
        if removed || new.leader != old.leader {
            new.leader_epoch = old.leader_epoch + 1;
        }
        new.partition_epoch = old.partition_epoch + 1;
        if old.is_moving() && !new.is_moving() {
            self.internal_topics.move_ended();
        }
        if new.leader.is_none() {
            self.elections.reopen(id);
        }
        self.draft.write(MetadataRecord::Partition(id, new));
    }

    /// Settles every partition of these topics again, after what they depend on has changed.
    pub(super) fn review_topics(&mut self, topics: Vec<TopicId>) {
        let state = self.state().clone();
        for topic in topics.into_iter().filter_map(|id| state.topic(id)) {
            let configured = self.layers(topic.id).min_isr();
            for (id, partition) in topic.partitions() {
                // A new controller passes every partition through here before its first failover.
                let at_rest = !partition.is_moving()
                    && partition.leader.is_some_and(|leader| state.is_active(leader))
                    && partition.min_isr == min_isr(configured, partition.replicas.len());
                if !at_rest {
                    self.change(id, |_| {});
                }
                if partition.leader.is_none() {
                    self.elections.reopen(id);
                }
            }
        }
    }

    pub(super) fn alter_partition(
        &mut self,
        leader: BrokerId,
        asked: AlterPartition,
    ) -> Result<(), ApiError> {
        let id = asked.partition;
        let mut new = self.current_for(leader, &asked)?.clone();
        let result = match asked.change {
            PartitionChange::Isr(members) => self.set_isr(id.topic, &mut new, leader, &members),
            PartitionChange::HandOver => self.hand_over(&mut new, leader),
            PartitionChange::Abandon => {
                self.abandon_handover(id, &mut new);
                Ok(())
            }
        };
        // Whatever the result, so that no delayed copy of this request can have another.
        new.partition_epoch += 1;
        self.change(id, |partition| *partition = new);
        result
    }

    /// The partition, if it is still as its leader last saw it.
    fn current_for(
        &self,
        leader: BrokerId,
        asked: &AlterPartition,
    ) -> Result<&Partition, ApiError> {
        let Some(partition) = self.state().partition(asked.partition) else {
            refuse!(UnknownTopicId, "The partition does not exist.");
        };
        if asked.partition_epoch > partition.partition_epoch {
            refuse!(NotController, "The leader has heard from a newer controller.");
        }
        if asked.leader_epoch != partition.leader_epoch {
            refuse!(FencedLeaderEpoch, "The leader epoch is now {}.", partition.leader_epoch);
        }
        if partition.leader != Some(leader) {
            refuse!(InvalidRequest, "Broker {leader} does not lead the partition.");
        }
        if asked.partition_epoch != partition.partition_epoch {
            refuse!(
                InvalidUpdateVersion,
                "The partition epoch is now {}.",
                partition.partition_epoch
            );
        }
        Ok(partition)
    }

    fn set_isr(
        &self,
        topic: TopicId,
        partition: &mut Partition,
        leader: BrokerId,
        members: &[(BrokerId, BrokerEpoch)],
    ) -> Result<(), ApiError> {
        let isr: Vec<_> = members.iter().map(|&(id, _)| id).collect();
        let distinct = BTreeSet::from_iter(&isr).len() == isr.len();
        if !distinct || !isr.contains(&leader) || !without(&isr, &partition.replicas).is_empty() {
            refuse!(InvalidRequest, "{isr:?} is not the leader and some of its followers.");
        }
        // A joining replica must be active (KIP-841), in the epoch in which it caught up (KIP-903).
        for &(id, epoch) in members.iter().filter(|(id, _)| !partition.isr.contains(id)) {
            if !self.state().broker(id).is_some_and(|b| b.is_active() && b.epoch == epoch) {
                refuse!(IneligibleReplica, "Broker {id} is fenced, stopping, or has restarted.");
            }
            if !self.state().can_store(id, topic) {
                refuse!(IneligibleReplica, "The disk of broker {id} is full or has failed.");
            }
        }
        partition.eligible.extend(without(&partition.isr, &isr));
        partition.isr = isr;
        Ok(())
    }
}
