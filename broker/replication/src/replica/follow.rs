//! Copying from the leader.

use std::io;
use std::ops::Range;

use evenkeel_log::batch::batches;
use evenkeel_log::{AppendError, History, Log};

use super::{Now, Remote, Replica, Role};
use crate::{Instruction, LeaderResponse, Position};

impl Replica {
    /// What to tell the leader, if this replica follows one.
    pub fn position(&mut self) -> Option<Position> {
        let Role::Follower { .. } = self.role else { return None };
        self.positions_made += 1;
        Some(Position {
            leader_epoch: self.leader_epoch,
            serial: self.positions_made,
            log_start: self.log.durable_start_offset(),
            log_end: self.log.end_offset(),
            last_epoch: self.log.last_batch_epoch(),
            safe_end: self.safe_end(),
            compacted: self.log.compacted_offset(),
        })
    }

    /// Does what the leader says. An answer to a position that no longer holds is ignored.
    pub fn accept(
        &mut self,
        answer: &LeaderResponse,
        records: &[u8],
        now: Now,
    ) -> Result<(), AppendError> {
        let current = (self.leader_epoch, self.log.end_offset(), self.log.last_batch_epoch());
        if !matches!(self.role, Role::Follower { .. })
            || (answer.leader_epoch, answer.log_end, answer.last_epoch) != current
        {
            return Ok(());
        }
        let result = self.apply_instruction(answer.instruction, records, now);
        self.commit();
        result
    }

    /// The committed offsets that the last [`Self::accept`] dropped because the leader lacks them,
    /// even if it then failed, or that the last [`Self::place`] made it lead without. More may be
    /// lost: a high watermark can trail the true one.
    pub fn take_lost(&mut self) -> Option<Range<i64>> {
        self.lost.take()
    }

    fn apply_instruction(
        &mut self,
        instruction: Instruction,
        records: &[u8],
        now: Now,
    ) -> Result<(), AppendError> {
        self.may_lack_tombstones &= self.log.start_offset() < self.log.end_offset();
        match instruction {
            Instruction::Append(leader) | Instruction::AppendTiered(leader, _)
                if self.may_lack_tombstones && has_gap(self.log.end_offset(), records) =>
            {
                tracing::info!(
                    path = %self.log.dir().display(),
                    "copying a log again from its start: the leader has compacted past its end"
                );
                self.log.restart_at(leader.log_start)?;
            }
            Instruction::Append(leader) | Instruction::AppendTiered(leader, _) => {
                if let Instruction::AppendTiered(_, end) = instruction {
                    self.remote = Some(Remote { start: leader.log_start, end });
                }
                let append = match self.role {
                    Role::Follower { in_sync: true, .. } => Log::append_as_follower,
                    _ => Log::append_catching_up,
                };
                // The leader's offsets apply even if this fails: its new start frees a full disk.
                let appended = append(&mut self.log, records, self.leader_epoch, now.unix_ms);
                self.high_watermark =
                    self.high_watermark.max(leader.high_watermark).min(self.log.end_offset());
                if self.log.end_offset() >= leader.high_watermark {
                    self.level_end = self.log.end_offset();
                }
                self.compacted_everywhere = leader.compacted_everywhere;
                self.log.advance_start(leader.log_start.min(self.high_watermark));
                appended?;
            }
            Instruction::Truncate { epoch, end } => {
                // Never at the high watermark, which may trail what is acknowledged (KIP-101).
                let (_, own_end) = self.log.end_of_epoch(epoch);
                self.cut(end.min(own_end), Log::truncate_to)?;
            }
            Instruction::RestartAt(offset) => self.cut(offset, Log::restart_at)?,
            Instruction::RestartFromHistory => {
                let history = History::decode(records)?;
                self.cut(history.offset(), |log, _| log.restart_with(history))?;
            }
        }
        Ok(())
    }

    /// Drops the records from `offset` on, and notes those of them that were committed.
    fn cut(
        &mut self,
        offset: i64,
        how: impl FnOnce(&mut Log, i64) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = self.log.start_offset();
        // This may be their only copy, if the leader was restored from an older one.
        if offset.max(start) < self.high_watermark
            && let Err(error) = self.log.keep_lost(offset)
        {
            let path = self.log.dir().display();
            tracing::error!(%path, %error, "can't keep the committed records that the leader lacks");
        }
        let result = how(&mut self.log, offset);
        // Other records will take the offsets that were cut.
        self.given_up.iter_mut().for_each(|lost| lost.end = lost.end.min(self.log.end_offset()));
        self.given_up.retain(|lost| !lost.is_empty());
        // A failed cut may have dropped nothing, and what damage takes below `offset` is copied again.
        let first = offset.max(start).max(self.log.end_offset());
        self.lost = (first < self.high_watermark).then_some(first..self.high_watermark);
        result
    }
}

/// Whether some offset from `from` on has no record in these batches. It may have been a tombstone
/// or a transaction's marker.
fn has_gap(mut from: i64, records: &[u8]) -> bool {
    batches(records).flatten().any(|batch| {
        let offsets = batch.header.end_offset() - from;
        from = batch.header.end_offset();
        offsets > batch.header.record_count().into()
    })
}
