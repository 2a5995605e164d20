//! A log's side of the [`Journal`].

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::{Files, Log};
use crate::folder::{Folder, Handle, Name};
use crate::journal::{Hold, Journal};

/// Writing more than this twice costs more than a sync of its own.
const MOST_JOURNALED_BYTES: u64 = 256 << 10;

/// An empty file in a log's folder. While it exists, the journal's entries that name it may be
/// written into one segment. So it must be gone before any byte of that segment changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Voucher {
    pub base_offset: i64,
    pub number: u64,
}

impl Voucher {
    pub fn name(self) -> Name {
        Name::Voucher(self.base_offset, self.number)
    }
}

/// What the journal holds of a log.
#[derive(Debug, Default)]
pub(super) struct Journaled {
    voucher: Option<Voucher>,
    /// These take no more entries. The next flush removes them.
    pub old_vouchers: Vec<Voucher>,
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
    pub(crate) voucher: Voucher,
    pub(crate) position: u64,
    pub(crate) len: usize,
    /// Present once they are durable.
    pub(crate) hold: Option<Hold>,
    end_offset: i64,
    appended_bytes: u64,
}

impl Log {
    /// Whether so little is yet to be made durable that the journal would do that best.
    pub fn suits_journal(&self) -> bool {
        self.pending_bytes() <= MOST_JOURNALED_BYTES
            && self.files == Files::Ready
            && self.lost_from().is_none()
            && self.active().summary.damaged_at.is_none()
    }

    /// Whether the journal has the only durable copy of some records. A flush ends that.
    pub fn needs_journal(&self) -> bool {
        !self.journaled.holds.is_empty()
    }

    /// Prepares for [`Log::journal_job`], which works after the next flush.
    pub fn join_journal(&mut self, journal: &Journal) -> io::Result<()> {
        self.retire_sealed_voucher();
        if self.journaled.voucher.is_none() && self.suits_journal() {
            let base_offset = self.active().base_offset();
            let voucher = Voucher { base_offset, number: journal.new_voucher() };
            self.folder.disk.create(&self.folder.path(voucher.name()))?;
            self.journaled.voucher = Some(voucher);
            self.durability.renames += 1;
        }
        Ok(())
    }

    /// Whether [`Log::journal_job`] has a job.
    pub fn can_journal(&self) -> bool {
        let durability = &self.durability;
        // Otherwise the segment's or the voucher's name may not be durable.
        let is_named = durability.rooted && durability.flushed.renames == durability.renames;
        let is_current = |voucher: Voucher| voucher.base_offset == self.active().base_offset();
        is_named
            && self.journaled.voucher.is_some_and(is_current)
            && self.pending_bytes() > 0
            && self.suits_journal()
    }

    /// A job that makes all records so far durable. `None` if they are, or if only a flush can.
    pub fn journal_job(&self) -> Option<JournalJob> {
        let (voucher, pending) =
            (self.journaled.voucher.filter(|_| self.can_journal())?, self.pending_bytes());
        Some(JournalJob {
            folder: self.folder.clone(),
            segment: self.active().file.clone(),
            voucher,
            position: self.active().size() - pending,
            len: pending as usize,
            hold: None,
            end_offset: self.end_offset(),
            appended_bytes: self.appended_bytes,
        })
    }

    /// Takes a job back. One that failed or was overtaken has no effect, and returns false.
    pub fn finish_journal(&mut self, job: JournalJob) -> bool {
        let is_valid = self.journaled.voucher == Some(job.voucher);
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

    /// Takes in a voucher of an earlier process, whose entries have all been replayed.
    pub(super) fn adopt_voucher(&mut self, voucher: Voucher) {
        let journaled = &mut self.journaled;
        journaled.old_vouchers.extend(journaled.voucher.replace(voucher));
        // Its name may never have been synced.
        self.durability.renames += 1;
    }

    /// The vouchers that a flush which starts now may remove, once it has synced the segments.
    pub(super) fn vouchers_to_remove(&mut self) -> Vec<Voucher> {
        self.retire_sealed_voucher();
        let has_only_copy = self.lost_from().is_some_and(|from| from < self.journaled.end_offset());
        if has_only_copy { Vec::new() } else { self.journaled.old_vouchers.clone() }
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
            self.flush_now()?;
        }
        match self.journaled.old_vouchers.is_empty() {
            true => Ok(()),
            false => Err(io::Error::other("records that a sync has lost must be repaired first")),
        }
    }

    /// For a log whose records are no longer wanted.
    pub(super) fn forget_journal(&mut self) {
        let journaled = &mut self.journaled;
        journaled.old_vouchers.extend(journaled.voucher.take());
        journaled.holds.clear();
        journaled.appended_bytes = 0;
    }
}
