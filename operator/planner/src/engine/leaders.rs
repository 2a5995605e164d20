//! Elects preferred leaders (KIP-460) when a broker is over the imbalance limit.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::Engine;
use crate::{BrokerId, Capability, Partition, PartitionKey, Step, health::leader_imbalance, words};

/// The most elections in one pass. Each holds its partition's writes for a moment.
const BATCH: usize = 100;
/// A requested check is made up to this many times while preferred replicas don't lead: an election
/// may fail, or a replica may still be catching up.
const TRIES: u32 = 4;
const BETWEEN_TRIES: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Rebalance {
    last_check: Option<Instant>,
    /// Elect whatever the imbalance, without waiting for the next check.
    pub requested: bool,
    tries_left: u32,
    /// What the last check found, and is yet to be elected.
    queue: VecDeque<PartitionKey>,
}

impl Engine<'_> {
    /// After a restart or a failover, the leader policy doesn't wait for the next check.
    pub(super) fn elect_by_policy(&mut self) {
        let (policy, snapshot) = (&self.desired.leader_policy, self.snapshot);
        if policy.is_empty() || self.desired.suspend {
            return;
        }
        for (at, partition) in snapshot.partitions.iter().enumerate() {
            if self.is_electable(partition)
                && policy.prefers(partition.replicas[0], partition, snapshot)
                && !self.tracked.contains_key(&at)
            {
                self.elect_unasked(partition);
            }
        }
    }

    /// An election that no edit of a plan waits for, and so is no conflict however often it is due.
    pub(super) fn elect_unasked(&mut self, partition: &Partition) {
        let step = Step::Elect { partition: partition.key() };
        if self.has_room_for_election()
            && !self.steps.contains(&step)
            && self.memory.retry_state(&step, 0, self.now).due
        {
            self.steps.push(step);
        }
    }

    pub(super) fn rebalance_leaders(&mut self) {
        let Some(policy) = self.desired.leader_rebalance.filter(|_| !self.desired.suspend) else {
            self.memory.rebalance = Rebalance::default();
            return;
        };
        let requested = std::mem::take(&mut self.memory.rebalance.requested);
        if requested || self.next_leader_check() == Some(Duration::ZERO) {
            let tries = if requested { TRIES } else { self.memory.rebalance.tries_left };
            self.check_leaders(if tries > 0 { 0 } else { policy.imbalance_percent });
            let lacks_preferred_leader = |p: &Partition| p.leader != p.replicas.first().copied();
            if self.snapshot.partitions.iter().any(lacks_preferred_leader) {
                self.memory.rebalance.tries_left = tries.saturating_sub(1);
            }
        }
        while self.has_room_for_election()
            && let Some(key) = self.memory.rebalance.queue.pop_front()
        {
            let partition = self.snapshot.partition(&key.topic, key.partition);
            let step = Step::Elect { partition: key };
            if partition.is_some_and(|p| self.is_electable(p)) && !self.steps.contains(&step) {
                self.steps.push(step);
            }
        }
    }

    fn check_leaders(&mut self, limit_percent: u32) {
        let imbalance = leader_imbalance(self.snapshot);
        let over = |id: BrokerId| imbalance.get(&id).is_some_and(|it| it.is_over(limit_percent));
        let queue: VecDeque<_> = (self.snapshot.partitions.iter())
            .filter(|p| self.is_electable(p) && (over(p.replicas[0]) || p.leader.is_some_and(over)))
            .map(Partition::key)
            .collect();
        if !queue.is_empty() {
            let partitions: words::Few = queue.iter().collect();
            let message = format!("Giving leadership of {partitions} back to the first replica");
            self.emit(None, false, "RebalancingLeaders", message);
        }
        self.memory.rebalance =
            Rebalance { last_check: Some(self.now), queue, ..Rebalance::default() };
    }

    pub(super) fn next_leader_check(&self) -> Option<Duration> {
        let policy = self.desired.leader_rebalance.filter(|_| !self.desired.suspend)?;
        let last = self.memory.rebalance.last_check;
        let since = last.map_or(Duration::MAX, |at| self.now.saturating_duration_since(at));
        let interval = match self.memory.rebalance.tries_left {
            0 => policy.interval,
            _ => policy.interval.min(BETWEEN_TRIES),
        };
        Some(interval.saturating_sub(since))
    }

    /// Whether the first replica doesn't lead, and is fit to.
    pub(super) fn is_electable(&self, partition: &Partition) -> bool {
        partition.replicas.first().is_some_and(|&first| {
            partition.leader != Some(first)
                && self.can_elect()
                && !partition.is_moving()
                && partition.is_in_sync(first)
                && self.snapshot.takes_writes(first)
                && !self.desired.leaving.contains(&first)
                && !self.desired.stopping.contains(&first)
                && !self.is_disputed(partition)
        })
    }

    pub(super) fn can_elect(&self) -> bool {
        self.observed.capabilities.has(Capability::Elections)
    }

    pub(super) fn has_room_for_election(&self) -> bool {
        self.steps.iter().filter(|step| matches!(step, Step::Elect { .. })).count() < BATCH
    }
}
