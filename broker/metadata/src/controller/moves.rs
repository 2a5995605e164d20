//! Partition reassignment (KIP-455).

use super::Controller;
use crate::error::refuse;
use crate::partition::{min_isr, without};
use crate::{ApiError, BrokerId, Partition, PartitionId, Reassignment};

impl Partition {
    /// Whether the old replicas could be dropped, once a target replica leads.
    pub(super) fn can_complete_move(&self, configured_min_isr: Option<usize>) -> bool {
        if !self.is_moving() || self.leader.is_none() {
            return false;
        }
        let target = self.target();
        let lagging = without(&target, &self.isr);
        let shrinks = self.adding.len() < self.removing.len();
        // Kafka lacks this rule. Without it, dropping the old replicas could leave acknowledged
        // records on fewer brokers than they were promised.
        let enough = target.len() - lagging.len() >= min_isr(configured_min_isr, target.len());
        enough && !lagging.iter().any(|broker| shrinks || self.adding.contains(broker))
    }

    /// Whether some records may have their promised copies only thanks to replicas being added.
    fn needs_its_additions(&self) -> bool {
        let holders = [&self.isr[..], &self.eligible, &self.last_known_eligible].concat();
        let old_holders = without(&holders, &self.adding).len();
        old_holders < self.min_isr && old_holders < holders.len()
    }

    pub(super) fn complete_move(&mut self) {
        let removing = std::mem::take(&mut self.removing);
        self.adding.clear();
        self.drop_replicas(&removing);
    }

    fn drop_replicas(&mut self, brokers: &[BrokerId]) {
        self.replicas = without(&self.replicas, brokers);
        brokers.iter().for_each(|&broker| self.forget(broker));
    }

    /// As in Kafka, the target is compared with every present replica, those of a move under way
    /// too, and an empty difference leaves that move's list as it was.
    pub(super) fn start_move(&mut self, target: &[BrokerId]) {
        let mut adding = without(target, &self.replicas);
        let mut removing = without(&self.replicas, target);
        adding.sort_unstable();
        removing.sort_unstable();
        let replicas = [target, &removing].concat();
        if replicas == self.replicas && removing == self.removing {
            return;
        }
        self.replicas = replicas;
        self.successor = None;
        if !adding.is_empty() {
            self.adding = adding;
        }
        if !removing.is_empty() {
            self.removing = removing;
        }
    }

    /// Drops the replicas that were being added. It does not restore the old order.
    pub(super) fn cancel_move(&mut self, configured_min_isr: Option<usize>) {
        let adding = std::mem::take(&mut self.adding);
        self.removing.clear();
        self.successor = None;
        if let Some(leader) = self.leader.filter(|leader| adding.contains(leader)) {
            // The leader is removed by a new move, so that it can hand over first.
            self.drop_replicas(&without(&adding, &[leader]));
            self.start_move(&without(&self.replicas, &[leader]));
            if self.can_complete_move(configured_min_isr) {
                return;
            }
            self.removing.clear();
        }
        self.drop_replicas(&adding);
    }
}

impl Controller {
    pub(super) fn reassign(
        &mut self,
        wanted: Reassignment,
        may_resize: bool,
    ) -> Result<(), ApiError> {
        let Reassignment { topic, index, target } = wanted;
        let Some((id, partition)) = self.state().partition_named(&topic, index) else {
            match self.state().topic_named(&topic) {
                Some(_) => {
                    refuse!(UnknownTopicOrPartition, "Topic {topic} has no partition {index}.")
                }
                None => refuse!(UnknownTopicOrPartition, "There is no topic named {topic}."),
            }
        };
        let Some(target) = target else { return self.cancel(id, partition.clone()) };
        self.check_replicas(&target)?;
        let factor = partition.target().len();
        if !may_resize && target.len() != factor {
            refuse!(
                InvalidReplicationFactor,
                "This would change the replication factor from {factor} to {}.",
                target.len()
            );
        }
        self.change(id, |partition| partition.start_move(&target));
        Ok(())
    }

    pub(super) fn cancel(&mut self, id: PartitionId, partition: Partition) -> Result<(), ApiError> {
        let name = || self.state().partition_name(id);
        if !partition.is_moving() {
            refuse!(NoReassignmentInProgress, "{} is not being reassigned.", name());
        }
        let layers = self.layers(id.topic);
        if without(&partition.isr, &partition.adding).is_empty()
            && !layers.allows_unclean_election()
        {
            refuse!(
                InvalidReplicaAssignment,
                "None of the old replicas of {} is in sync, so going back would need an unclean \
                 leader election.",
                name()
            );
        }
        if partition.needs_its_additions() && !layers.allows_unclean_election() {
            refuse!(
                InvalidReplicaAssignment,
                "Fewer than {} of the old replicas of {} are in sync, so going back would leave \
                 acknowledged records on too few brokers.",
                partition.min_isr,
                name()
            );
        }
        let configured = layers.min_isr();
        self.change(id, |partition| partition.cancel_move(configured));
        Ok(())
    }
}
