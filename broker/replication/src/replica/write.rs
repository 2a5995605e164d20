//! Producers' writes, from the append to the answer.

use std::ops::Range;

use evenkeel_log::batch::CheckedBatch;
use evenkeel_log::{AppendError, Appended, Log};
use kafka_protocol::ResponseError;

use super::{Now, Replica, Role};

/// For this long after a refused write, those sent behind it may still arrive: a client learns of
/// the refusal only after its earlier writes are answered, which may take its request timeout.
const BEHIND_REFUSAL_MS: u64 = 30_000;

/// Who must hold a write before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// The leader: `acks=0` and `acks=1`.
    Leader,
    /// The whole ISR, and at least its minimum: `acks=all`.
    All,
}

/// A write that is in the leader's log, and awaits its [`Replica::outcome`].
#[derive(Clone, Copy, Debug)]
pub struct PendingWrite {
    /// Where it is in the log. For a producer's retry, that is where its first copy is.
    pub appended: Appended,
    pub(super) acks: Acks,
    pub(super) first_epoch: i32,
}

/// Why nothing was written.
#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// Another broker leads, or none does.
    #[error("this broker does not lead the partition")]
    NotLeader,
    /// Try again when the replica's role changes.
    #[error("the partition is being handed over to another broker")]
    HandingOver,
    /// An `acks=all` write could not be committed.
    #[error("{in_sync} replicas are in sync, and min.insync.replicas is {needed}")]
    NotEnoughReplicas { in_sync: usize, needed: usize },
    /// Its sequence number leaves a gap, which a recent refusal with this code may have made.
    #[error("an earlier write was refused, and must be sent again first")]
    BehindRefusal(i16),
    /// The write belongs to no transaction, or to one that has ended.
    #[error("the partition is not part of an open transaction of this producer")]
    NotInTransaction,
    /// The log refused it.
    #[error(transparent)]
    Log(#[from] AppendError),
}

impl WriteError {
    /// Kafka's error code.
    pub fn code(&self) -> i16 {
        match self {
            Self::NotLeader | Self::HandingOver => ResponseError::NotLeaderOrFollower.code(),
            Self::NotEnoughReplicas { .. } => ResponseError::NotEnoughReplicas.code(),
            Self::BehindRefusal(code) => *code,
            Self::NotInTransaction => ResponseError::InvalidTxnState.code(),
            Self::Log(error) => error.code(),
        }
    }

    pub fn into_response(self) -> ResponseError {
        ResponseError::try_from_code(self.code()).unwrap_or(ResponseError::UnknownServerError)
    }
}

impl Replica {
    /// Appends a batch as the leader.
    pub fn write(
        &mut self,
        batch: &CheckedBatch<'_>,
        acks: Acks,
        now: Now,
    ) -> Result<PendingWrite, WriteError> {
        let error = match self.append(batch, acks, now) {
            Ok(pending) => return Ok(pending),
            Err(error) => error,
        };
        match (&error, self.last_refusal) {
            (
                WriteError::NotLeader
                | WriteError::NotEnoughReplicas { .. }
                | WriteError::Log(AppendError::Storage(_)),
                _,
            ) => {
                self.last_refusal = Some((error.code(), now.monotonic_ms));
            }
            // Told of a gap, librdkafka takes a new epoch and sends all that is unacknowledged
            // again, though a batch before the refused one may be in the log.
            (WriteError::Log(AppendError::OutOfOrderSequence { .. }), Some((code, at_ms)))
                if now.monotonic_ms < at_ms + BEHIND_REFUSAL_MS =>
            {
                return Err(WriteError::BehindRefusal(code));
            }
            _ => {}
        }
        Err(error)
    }

    fn append(
        &mut self,
        batch: &CheckedBatch<'_>,
        acks: Acks,
        now: Now,
    ) -> Result<PendingWrite, WriteError> {
        let Role::Leader(leader) = &mut self.role else { return Err(WriteError::NotLeader) };
        if leader.holds_writes() || leader.tiered.holds_writes {
            return Err(WriteError::HandingOver);
        }
        if acks == Acks::All && leader.placement.is_under_min_isr() {
            let (in_sync, needed) = (leader.placement.isr.len(), leader.placement.min_isr);
            return Err(WriteError::NotEnoughReplicas { in_sync, needed });
        }
        leader.before_append(self.log.end_offset(), now.monotonic_ms);
        let append = match acks {
            Acks::Leader => Log::append_as_leader,
            Acks::All => Log::append_awaited,
        };
        let appended = append(&mut self.log, batch, self.leader_epoch, now.unix_ms)?;
        let first_epoch = leader.first_epoch;
        self.commit();
        Ok(PendingWrite { appended, acks, first_epoch })
    }

    /// The answer to a write, once there is one. An error leaves open whether the write survives.
    pub fn outcome(&self, pending: &PendingWrite) -> Option<Result<(), ResponseError>> {
        let (base, end) = (pending.appended.base_offset, pending.appended.end_offset);
        // A retry would pass for a duplicate, so this is an error that clients don't retry.
        if self.given_up.iter().any(|lost| lost.start < end && base < lost.end) {
            return Some(Err(ResponseError::UnknownServerError));
        }
        let Some(leader) = self.leader().filter(|leader| leader.first_epoch == pending.first_epoch)
        else {
            // The current high watermark proves nothing: other records may have taken those offsets.
            let committed = self
                .past_leadership
                .is_some_and(|(epoch, committed)| epoch == pending.first_epoch && end <= committed);
            return Some(if committed { Ok(()) } else { Err(ResponseError::NotLeaderOrFollower) });
        };
        match pending.acks {
            Acks::Leader => {
                (!self.syncs_every_write() || end <= self.log.flushed_offset()).then_some(Ok(()))
            }
            Acks::All if end <= self.high_watermark => Some(Ok(())),
            Acks::All => leader
                .placement
                .is_under_min_isr()
                .then_some(Err(ResponseError::NotEnoughReplicasAfterAppend)),
        }
    }

    /// Notes records that a repair is about to skip. The high watermark will pass them, and neither
    /// a write that still waits for that nor its retry may be answered as a success. Returns those of
    /// them that may have been committed.
    pub fn give_up(&mut self, offsets: Range<i64>) -> Range<i64> {
        // Any other high watermark may trail the true one.
        let committed = self.leader().map(|leader| leader.inherited_end.max(self.high_watermark));
        self.given_up.retain(|lost| lost.end > self.log.start_offset());
        self.given_up.push(offsets.clone());
        offsets.start..offsets.end.min(committed.unwrap_or(i64::MAX))
    }
}
