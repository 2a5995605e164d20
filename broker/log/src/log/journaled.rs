//! A log's side of the [`Journal`].

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::{Files, Log};
use crate::folder::{Folder, Handle};
use crate::journal::{Hold, Journal, Voucher};

/// Writing more than this twice costs more than a sync of its own.
const MOST_JOURNALED_BYTES: u64 = 256 << 10;

/// What the journal holds of a log.
#[derive(Debug, Default)]
pub(super) struct Journaled {
    voucher: Option<Arc<Voucher>>,
    /// These take no more entries. The next checkpoint revokes them.
    pub old_vouchers: Vec<Arc<Voucher>>,
    /// It was opened with no folder, and has only been appended to, so its entries alone restore it.
    pub is_founding: bool,
    /// The files that it needs, each with the end offset of its last entry there.
    holds: VecDeque<(Hold, i64)>,
    /// [`Log::appended_bytes`] at the end of its last entry.
    appended_bytes: u64,
}

impl Journaled {
    /// 0 if the segments are synced as far.
    pub fn end_offset(&self) -> i64 {
        self.holds.back().map_or(0, |(_, end_offset)| *end_offset)
    }

    /// Lets go of the entries that end by `offset`.
    pub fn release(&mut self, offset: i64) {
        self.holds.retain(|(_, end_offset)| *end_offset > offset);
        self.holds.shrink_to_fit();
    }
}

impl Drop for Journaled {
    /// A log that could not be closed needs its entries at the next start.
    fn drop(&mut self) {
        self.holds.drain(..).for_each(std::mem::forget);
    }
}

/// Records for [`Journal::write`], and then for [`Log::finish_journal`].
#[derive(Debug)]
#[must_use]
pub struct JournalJob {
    pub(crate) folder: Arc<Folder>,
    pub(crate) segment: Handle,
    pub(crate) voucher: Arc<Voucher>,
    pub(crate) position: u64,
    pub(crate) len: usize,
    /// Whether a replay must make the folder and the segment.
    pub(crate) founds: bool,
    /// Present once they are durable.
    pub(crate) hold: Option<Hold>,
    end_offset: i64,
    appended_bytes: u64,
}

/// Puts a log's deferred appends into its segment, to free their memory.
#[derive(Debug)]
#[must_use]
pub struct WriteJob(Arc<Folder>);

impl WriteJob {
    /// Does the work. It blocks on the disk. What fails is left to the next flush, which reports it.
    pub fn run(self) {
        let _ = self.0.write_deferred();
    }
}

impl Log {
    /// Lets it use its disk's journal. Call it before the first append.
    pub fn join_journal(&mut self, journal: &Arc<Journal>) {
        self.folder.journal.get_or_init(|| journal.clone());
    }

    /// Whether the journal has the only durable copy of some records. A flush ends that.
    pub fn needs_journal(&self) -> bool {
        !self.journaled.holds.is_empty()
    }

    /// Whether [`Log::journal_job`] has a job.
    pub fn can_journal(&self) -> bool {
        self.pending_bytes() > 0 && self.suits_journal(0)
    }

    fn suits_journal(&self, more_bytes: u64) -> bool {
        let durability = &self.durability;
        let is_named = durability.rooted && durability.flushed.renames == durability.renames;
        (is_named || self.journaled.is_founding)
            && self.pending_bytes() + more_bytes <= MOST_JOURNALED_BYTES
            && self.files == Files::Ready
            && self.lost_from().is_none()
            && self.active().summary.damaged_at.is_none()
    }

    /// Whether an append that waits for its sync should stay in memory.
    pub(super) fn may_defer(&self, bytes: u64) -> bool {
        let has_room = |it: &Arc<Journal>| it.is_wanted() && it.budget.has_room_for(bytes);
        !self.config.write_caching
            && self.folder.journal.get().is_some_and(has_room)
            && self.suits_journal(bytes)
    }

    /// A job that frees the memory of its deferred appends, if they take more than their share.
    pub fn write_job(&self) -> Option<WriteJob> {
        self.folder.is_over_share().then(|| WriteJob(self.folder.clone()))
    }

    /// A job that makes all records so far durable. `None` if they are, or if only a flush can.
    pub fn journal_job(&mut self) -> Option<JournalJob> {
        self.retire_sealed_voucher();
        let journal = self.folder.journal.get().filter(|_| self.can_journal())?;
        let (base_offset, pending) = (self.active().base_offset(), self.pending_bytes());
        let position = self.active().size() - pending;
        let voucher = self.journaled.voucher.get_or_insert_with(|| journal.voucher(base_offset));
        Some(JournalJob {
            voucher: voucher.clone(),
            folder: self.folder.clone(),
            segment: self.active().file.clone(),
            position,
            len: pending as usize,
            founds: self.journaled.is_founding && position == 0,
            hold: None,
            end_offset: self.end_offset(),
            appended_bytes: self.appended_bytes,
        })
    }

    /// Takes a job back. One that failed or was overtaken has no effect, and returns false.
    pub fn finish_journal(&mut self, job: JournalJob) -> bool {
        let is_valid = self.journaled.voucher.as_ref() == Some(&job.voucher);
        let Some(hold) = job.hold.filter(|_| is_valid) else { return false };
        if job.end_offset > self.flushed_offset().max(self.journaled.end_offset()) {
            let journaled = &mut self.journaled;
            journaled.holds.pop_back_if(|(last, _)| *last == hold);
            journaled.holds.push_back((hold, job.end_offset));
            journaled.appended_bytes = job.appended_bytes;
        }
        true
    }

    fn pending_bytes(&self) -> u64 {
        self.appended_bytes
            - self.durability.flushed.appended_bytes.max(self.journaled.appended_bytes)
    }

    /// The vouchers that a job which starts now may revoke, once it has synced the segments.
    pub(super) fn vouchers_to_revoke(&mut self) -> Vec<Arc<Voucher>> {
        self.retire_sealed_voucher();
        if self.has_only_copy() { Vec::new() } else { self.journaled.old_vouchers.clone() }
    }

    fn has_only_copy(&self) -> bool {
        self.lost_from().is_some_and(|from| from < self.journaled.end_offset())
    }

    /// Only a sealed segment is ever replaced, and a checkpoint comes between.
    fn retire_sealed_voucher(&mut self) {
        let (active, journaled) = (self.active().base_offset(), &mut self.journaled);
        journaled.old_vouchers.extend(journaled.voucher.take_if(|it| it.base_offset != active));
    }

    /// Takes all its entries back, so that none is written over what follows a cut. It blocks.
    pub(super) fn leave_journal(&mut self) -> io::Result<()> {
        let journaled = &mut self.journaled;
        journaled.old_vouchers.extend(journaled.voucher.take());
        if !journaled.old_vouchers.is_empty() {
            // No later entry could restore it alone.
            journaled.is_founding = false;
            self.flush_now()?;
            if self.has_only_copy() {
                return Err(io::Error::other(
                    "records that a sync has lost must be repaired first",
                ));
            }
            self.folder.revoke(&self.journaled.old_vouchers);
        }
        // Even with none of its own, since an earlier process's may be waiting.
        self.folder.sync_revocations()?;
        self.journaled.old_vouchers.clear();
        Ok(())
    }

    /// For a log whose records are no longer wanted.
    pub(super) fn forget_journal(&mut self) {
        let journaled = &mut self.journaled;
        journaled.old_vouchers.extend(journaled.voucher.take());
        journaled.is_founding = false;
        journaled.holds.clear();
        journaled.appended_bytes = 0;
    }

    /// For a log that gives up its name. It does no I/O: the next log of that name sees to that.
    pub(super) fn abandon_journal(&mut self) {
        self.forget_journal();
        self.folder.revoke(&std::mem::take(&mut self.journaled.old_vouchers));
    }
}
