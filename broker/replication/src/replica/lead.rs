//! Serving followers, and asking the controller for changes.

use evenkeel_log::{ReadError, Slice};
use evenkeel_metadata::{AlterPartition, BrokerEpoch, BrokerId, ClusterState, PartitionId};

use super::tiered::Beginning;
use super::{Now, Replica, Role};
use crate::{Instruction, LeaderOffsets, LeaderResponse, Position};

/// The process that a position came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Follower {
    pub id: BrokerId,
    pub broker_epoch: BrokerEpoch,
}

/// An answer for a follower, with the records that go with it.
#[derive(Debug)]
pub struct Served {
    pub answer: LeaderResponse,
    /// The batches that follow the follower's log end, if there are any.
    pub records: Option<Slice>,
}

impl Replica {
    /// Counts a follower's position toward the high watermark, if its log agrees with this one.
    ///
    /// Returns false if this replica doesn't lead that follower in that epoch, or not yet.
    pub fn acknowledge(&mut self, from: Follower, position: &Position, now: Now) -> bool {
        if !self.leads(from, position) {
            return false;
        }
        let (ends, agrees) = (self.ends(), self.correction(position).is_none());
        if let Role::Leader(leader) = &mut self.role
            && agrees
            && leader
                .follower(from.id)
                .is_some_and(|f| !f.has_moved_past(from.broker_epoch, position))
        {
            leader.record((from.id, from.broker_epoch), *position, ends, now.monotonic_ms);
            self.commit();
        }
        true
    }

    /// Answers a position with at most `max_bytes` of records, or one batch if that is larger.
    /// With 0 it sends none. Gives `None` where [`Self::acknowledge`] gives false.
    pub fn serve(
        &mut self,
        to: Follower,
        position: &Position,
        mut max_bytes: usize,
        cluster: &ClusterState,
        now: Now,
    ) -> Result<Option<Served>, ReadError> {
        if !self.leads(to, position) {
            return Ok(None);
        }
        let answer = |instruction, records| {
            Ok(Some(Served { answer: LeaderResponse::to(position, instruction), records }))
        };
        match (self.beginning_for(to.id, position, now), self.correction(position)) {
            (Beginning::From(history), _) => {
                return answer(Instruction::RestartFromHistory, Some(history));
            }
            (Beginning::Awaited, _) => max_bytes = 0,
            (Beginning::AsItIs, Some(correction)) => return answer(correction, None),
            (Beginning::AsItIs, None) => {}
        }
        let log_end = self.log.end_offset();
        let records = if max_bytes > 0 && position.log_end < log_end {
            self.log.read(position.log_end, log_end, max_bytes, true)?
        } else {
            None
        };
        if let Role::Leader(leader) = &mut self.role
            && records.as_ref().is_some_and(|slice| slice.next_offset >= log_end)
            && cluster.is_active(to.id)
            && cluster.disk_fault(to.id).is_none()
        {
            leader.sent_everything(to.id, log_end, now.monotonic_ms);
        }
        let leader = LeaderOffsets {
            log_start: self.start_offset().unwrap_or(0),
            high_watermark: self.high_watermark,
            compacted_everywhere: self.compacted_everywhere,
        };
        match self.remote {
            Some(remote) => answer(Instruction::AppendTiered(leader, remote.end), records),
            None => answer(Instruction::Append(leader), records),
        }
    }

    /// Whether writes wait for this follower, so that no throttle may slow it.
    pub fn waits_for(&self, follower: BrokerId) -> bool {
        self.leader()
            .is_some_and(|leader| leader.follower(follower).is_some_and(|f| leader.waits_for(f)))
    }

    /// Where a follower's log last stood, as far as this leader knows.
    pub fn position_of(&self, follower: BrokerId) -> Option<Position> {
        self.leader()?.follower(follower)?.position().copied()
    }

    /// Has the next poll look for followers that may join the ISR.
    pub fn review_isr(&mut self, now: Now) {
        if let Role::Leader(leader) = &mut self.role {
            leader.review(now.monotonic_ms);
        }
    }

    /// When to [`poll`](Self::poll) next, on the monotonic clock. Any other call may change it.
    pub fn next_poll_ms(&self) -> Option<u64> {
        self.leader()?.next_poll_ms(self.ends(), self.max_lag_ms)
    }

    /// The change to ask of the controller now. The answer comes as a placement.
    pub fn poll(
        &mut self,
        id: PartitionId,
        cluster: &ClusterState,
        now: Now,
    ) -> Option<AlterPartition> {
        let ends = self.ends();
        let Role::Leader(leader) = &mut self.role else { return None };
        let change = leader.poll(id.topic, cluster, ends, self.max_lag_ms, now.monotonic_ms);
        self.commit();
        Some(AlterPartition {
            partition: id,
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            change: change?,
        })
    }

    fn leads(&self, follower: Follower, position: &Position) -> bool {
        position.leader_epoch == self.leader_epoch
            && self.leader().is_some_and(|leader| leader.follower(follower.id).is_some())
    }

    /// What a follower must do first, if its log is not a prefix of this one.
    fn correction(&self, position: &Position) -> Option<Instruction> {
        let (start, end) = (self.log.start_offset(), self.log.end_offset());
        let restart = Instruction::RestartAt(start);
        if position.log_end < start {
            return Some(restart);
        }
        let Some(last_epoch) = position.last_epoch else {
            // An empty log begins where some leader's did, and all below that was committed.
            return (position.log_end > end).then_some(restart);
        };
        match self.log.end_of_epoch(last_epoch) {
            (epoch, epoch_end) if epoch == last_epoch && position.log_end <= epoch_end.min(end) => {
                None
            }
            (_, epoch_end) if epoch_end <= start => Some(restart),
            (epoch, epoch_end) => Some(Instruction::Truncate { epoch, end: epoch_end }),
        }
    }
}
