//! Moving leadership away from a live leader. The controller only names a successor; the leader
//! says when that one has everything.

use std::time::{Duration, Instant};

use evenkeel_placement::imbalance;

use super::{Controller, Notice};
use crate::error::refuse;
use crate::{ApiError, BrokerConfig, BrokerId, Election, Partition, PartitionId};

/// How long writes flow again after a handover was abandoned.
const RETRY_HANDOVER_AFTER: Duration = Duration::from_secs(1);

/// Each handover holds its partition's writes for a moment, so a rebalance goes in batches.
const REBALANCE_BATCH: usize = 1000;
const BETWEEN_BATCHES: Duration = Duration::from_secs(1);

/// When leaders are next checked. The cap keeps a huge interval from overflowing the clock.
pub(super) fn next_check(config: &BrokerConfig, now: Instant) -> Instant {
    now + config.leader_imbalance_check_interval.min(Duration::from_secs(u32::MAX.into()))
}

impl Controller {
    /// Keeps a successor that is still fit, and names one if the leader must go.
    pub(super) fn choose_successor(
        &self,
        id: PartitionId,
        partition: &Partition,
        move_waits: bool,
    ) -> Option<BrokerId> {
        let leader = partition.leader?;
        let fit = |&broker: &BrokerId| {
            broker != leader
                && partition.isr.contains(&broker)
                && self.state().is_active(broker)
                && !(move_waits && partition.removing.contains(&broker))
        };
        if let Some(successor) = partition.successor.filter(fit) {
            return Some(successor);
        }
        let abandoned = self.abandoned.get(&id);
        let must_go = move_waits || !self.state().is_active(leader);
        if !must_go || abandoned.is_some_and(|&(_, retry_at)| self.now < retry_at) {
            return None;
        }
        let failed = abandoned.map(|&(broker, _)| broker);
        partition.replicas.iter().copied().filter(fit).min_by_key(|&broker| Some(broker) == failed)
    }

    pub(super) fn hand_over(
        &self,
        partition: &mut Partition,
        from: BrokerId,
    ) -> Result<(), ApiError> {
        let Some(successor) = partition.successor.take() else {
            refuse!(InvalidRequest, "The partition has no successor.");
        };
        partition.leader = Some(successor);
        if !self.state().is_active(from) {
            partition.leave_isr(from);
        }
        Ok(())
    }

    pub(super) fn abandon_handover(&mut self, id: PartitionId, partition: &mut Partition) {
        if let Some(successor) = partition.successor.take() {
            self.abandoned.insert(id, (successor, self.now + RETRY_HANDOVER_AFTER));
        }
    }

    pub(super) fn retry_handovers(&mut self) {
        let due = self.abandoned.iter().filter(|(_, (_, retry_at))| *retry_at <= self.now);
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.change(id, |_| {});
            self.abandoned.remove(&id);
        }
    }

    pub(super) fn elect_on_request(
        &mut self,
        id: PartitionId,
        kind: Election,
    ) -> Result<(), ApiError> {
        let state = self.state();
        let name = || state.partition_name(id);
        let Some(partition) = state.partition(id) else {
            refuse!(UnknownTopicOrPartition, "No such partition as {}.", name());
        };
        match (kind, partition.leader) {
            (Election::Unclean, Some(_)) => refuse!(ElectionNotNeeded, "{} has a leader.", name()),
            (Election::Unclean, None) => {
                if !partition.replicas.iter().any(|&broker| state.is_active(broker)) {
                    refuse!(EligibleLeadersNotAvailable, "Every replica of {} is down.", name());
                }
                self.elections.force(id);
            }
            (Election::Preferred, Some(leader)) if Some(leader) == partition.preferred() => {
                refuse!(ElectionNotNeeded, "The preferred replica leads {}.", name());
            }
            (Election::Preferred, _) if self.can_return(partition) => self.return_to_preferred(id),
            (Election::Preferred, _) => refuse!(
                PreferredLeaderNotAvailable,
                "The preferred replica of {} is down or not in sync.",
                name()
            ),
        }
        Ok(())
    }

    /// Gives leadership back where the leader or the preferred replica is over the limit.
    pub(super) fn rebalance_leaders(&mut self) {
        if !self.config.auto_leader_rebalance || self.now < self.next_rebalance {
            return;
        }
        let state = self.state();
        let brokers = imbalance(state.partitions().map(|(_, p)| (&p.replicas[..], p.leader)));
        let is_over = |broker: Option<BrokerId>| {
            let imbalance = broker.and_then(|broker| brokers.get(&broker));
            imbalance.is_some_and(|it| it.is_over(self.config.leader_imbalance_percent))
        };
        let batch: Vec<_> = (state.partitions())
            .filter(|(_, p)| self.can_return(p) && p.successor.is_none())
            .filter(|(_, p)| is_over(p.leader) || is_over(p.preferred()))
            .map(|(id, _)| id)
            .take(REBALANCE_BATCH)
            .collect();
        self.next_rebalance = match batch.len() {
            REBALANCE_BATCH => self.now + BETWEEN_BATCHES,
            _ => next_check(&self.config, self.now),
        };
        if !batch.is_empty() {
            batch.iter().for_each(|&id| self.return_to_preferred(id));
            self.draft.notice(Notice::Rebalancing(batch.len()));
        }
    }

    /// Whether another replica leads, and could hand over to the preferred one.
    fn can_return(&self, partition: &Partition) -> bool {
        partition.preferred().zip(partition.leader).is_some_and(|(preferred, leader)| {
            preferred != leader
                && partition.isr.contains(&preferred)
                && self.state().is_active(preferred)
        })
    }

    fn return_to_preferred(&mut self, id: PartitionId) {
        self.change(id, |partition| partition.successor = partition.preferred());
    }
}
