//! Making a log durable, and saving checkpoints.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use super::flush_job::{FlushJob, Flushed, Stage};
use super::{Files, Log};
use crate::checkpoint::{self, Checkpoint};
use crate::folder::{FileKind, Handle, Name};
use crate::segment::Mark;

/// How much of the log would survive a power cut.
#[derive(Debug, Default)]
pub(super) struct Durability {
    /// The same as the gate's, for reading without its lock.
    pub generation: u64,
    /// Rises with every change that a checkpoint would record.
    pub version: u64,
    /// Rises with every change to the folder's entries that records depend on.
    pub renames: u64,
    /// Rises whenever files become garbage.
    pub discards: u64,
    /// Whether the folder itself and the topic's id are durable.
    pub rooted: bool,
    /// Where the records start that a sync failed on. It counts only until the damage is repaired.
    pub lost_from: Option<i64>,
    /// How many such syncs it has been told of.
    pub losses: u64,
    /// Where the last batch ends that `write.caching` doesn't apply to, among those that came after
    /// the checkpoint: a transaction's, or one that was deferred.
    pub uncached_end: i64,
    /// Discarded segments that are yet to be synced, with their end offsets. Until a checkpoint, a
    /// start reads on from them, and would cut the log where one is torn.
    pub discarded: Vec<(i64, Handle)>,
    pub flushed: Point,
    pub saved: Point,
}

/// The log as a job found it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Point {
    pub version: u64,
    pub renames: u64,
    pub discards: u64,
    pub appended_bytes: u64,
    pub start_offset: i64,
    pub end_offset: i64,
    pub active_base_offset: i64,
    pub compacted_offset: i64,
}

impl Log {
    /// Every record below this survives a power cut.
    pub fn flushed_offset(&self) -> i64 {
        let flushed = self.durability.flushed.end_offset.max(self.journaled.end_offset());
        self.lost_from().unwrap_or(i64::MAX).min(flushed)
    }

    /// Every record below this does so without the journal.
    pub(super) fn synced_offset(&self) -> i64 {
        self.lost_from().unwrap_or(i64::MAX).min(self.durability.flushed.end_offset)
    }

    pub(super) fn lost_from(&self) -> Option<i64> {
        self.durability.lost_from.filter(|_| self.has_damage())
    }

    /// Records below this must be synced before they count as held.
    pub fn sync_required_below(&self) -> i64 {
        let is_cached = self.config.write_caching && self.config.flush_messages > 1;
        self.end_offset().min(if is_cached { self.durability.uncached_end } else { i64::MAX })
    }

    /// How many bytes a restart would have to read.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.appended_bytes - self.durability.saved.appended_bytes
    }

    /// Whether anything has changed since the last checkpoint.
    pub fn has_unsaved_changes(&self) -> bool {
        self.files != Files::Deleted && self.durability.saved.version < self.durability.version
    }

    /// A job that makes all records so far durable in their segments, usually with one `fdatasync`;
    /// `None` if they are.
    pub fn flush_job(&mut self) -> Option<FlushJob> {
        (self.durability.flushed.end_offset < self.end_offset() && self.files != Files::Deleted)
            .then(|| self.job(false))
    }

    /// A job that flushes, saves a checkpoint and removes discarded segments; `None` if nothing changed.
    pub fn checkpoint_job(&mut self) -> Option<FlushJob> {
        (self.has_unsaved_changes() && self.settle().is_ok()).then(|| self.job(true))
    }

    /// Takes a job's result. A job that was overtaken has no effect, so look at
    /// [`Log::flushed_offset`] afterwards.
    pub fn finish_flush(&mut self, flushed: Flushed) -> io::Result<()> {
        if !Arc::ptr_eq(&flushed.folder, &self.folder) {
            return Ok(());
        }
        if flushed.reached == Stage::WritesLost {
            self.durability.losses = self.durability.losses.max(flushed.losses);
            self.mark_unflushed_damaged(flushed.point.end_offset);
            return flushed.result;
        }
        let durability = &mut self.durability;
        if flushed.generation != durability.generation {
            return Ok(());
        }
        durability.rooted |= flushed.reached >= Stage::Flushed;
        for (stage, point) in
            [(Stage::Flushed, &mut durability.flushed), (Stage::Saved, &mut durability.saved)]
        {
            if flushed.reached >= stage && flushed.point.version >= point.version {
                *point = flushed.point;
            }
        }
        if flushed.reached == Stage::Saved {
            self.journaled.old_vouchers.retain(|voucher| !flushed.old_vouchers.contains(voucher));
        }
        if flushed.reached >= Stage::Flushed {
            self.journaled.is_founding = false;
            self.durability.discarded.retain(|(end, _)| *end > flushed.point.end_offset);
            self.journaled.release(self.synced_offset());
        }
        self.assert_invariants();
        flushed.result
    }

    /// Flushes everything and saves a checkpoint, so that the next start reads no segment. It blocks.
    pub fn close(&mut self) -> io::Result<()> {
        if !self.has_unsaved_changes() {
            return Ok(());
        }
        self.settle()?;
        self.save_checkpoint()
    }

    pub(super) fn save_checkpoint(&mut self) -> io::Result<()> {
        let flushed = self.job(true).run();
        self.finish_flush(flushed)
    }

    pub(super) fn flush_now(&mut self) -> io::Result<()> {
        let flushed = self.job(false).run();
        self.finish_flush(flushed)
    }

    /// Makes the last segment's new length durable. It is a flush, because only one sync is told
    /// that earlier writes have failed.
    pub(super) fn sync_cut(&mut self) -> io::Result<()> {
        let (mut job, active) = (self.job(false), self.active());
        if job.segments.last().is_none_or(|(handle, _)| handle.name != active.file.name) {
            job.segments.push((active.file.clone(), active.size()));
        }
        self.finish_flush(job.run())
    }

    /// Makes every running job harmless, and returns how far a stored checkpoint may reach.
    pub(super) fn cancel_jobs(&mut self) -> i64 {
        let mut gate = self.folder.gate.lock();
        gate.generation += 1;
        self.durability.generation = gate.generation;
        gate.checkpoint_end
    }

    pub(super) fn point(&self) -> Point {
        Point {
            version: self.durability.version,
            renames: self.durability.renames,
            discards: self.durability.discards,
            appended_bytes: self.appended_bytes,
            start_offset: self.start_offset,
            end_offset: self.end_offset(),
            active_base_offset: self.active().base_offset(),
            compacted_offset: self.compacted_offset,
        }
    }

    /// Marks the records that a failed sync covered as damaged, so that a repair rewrites them.
    fn mark_unflushed_damaged(&mut self, end_offset: i64) {
        let flushed_offset = self.synced_offset();
        for index in self.segment_index(flushed_offset)..self.segments.len() {
            let segment = &self.segments[index];
            if segment.end().offset > flushed_offset.max(segment.base_offset())
                && segment.base_offset() < end_offset
            {
                // A truncation cuts at the damage, and must keep what was synced before.
                let (start, limit) =
                    (segment.start(), Mark { offset: flushed_offset, position: u64::MAX });
                let synced_end = self.floor(index, limit).unwrap_or(start);
                self.mark_damaged(index, synced_end);
            }
        }
        self.durability.lost_from = Some(flushed_offset);
    }

    fn job(&mut self, with_checkpoint: bool) -> FlushJob {
        let Durability { generation, renames, discards, rooted, losses, flushed, saved, .. } =
            self.durability;
        let unflushed = self.segments[self.segment_index(flushed.end_offset)..].iter();
        let unflushed = unflushed.filter(|s| s.size() > 0 && s.end().offset > flushed.end_offset);
        let bytes = self.appended_bytes - flushed.appended_bytes;
        let mut job = FlushJob {
            folder: self.folder.clone(),
            generation,
            point: self.point(),
            losses,
            segments: (self.durability.discarded.iter().map(|(_, file)| (file.clone(), 0)))
                .chain(unflushed.map(|it| (it.file.clone(), it.size().saturating_sub(bytes))))
                .collect(),
            indexes: Vec::new(),
            sync_folder: flushed.renames < renames || !rooted,
            sync_root: !rooted,
            old_vouchers: Vec::new(),
            checkpoint: None,
            keep: None,
        };
        if !with_checkpoint {
            return job;
        }
        job.old_vouchers = self.vouchers_to_revoke();
        let first_unsaved = self.segment_index(saved.active_base_offset);
        for segment in &mut self.segments[first_unsaved..] {
            if segment.size() > 0 && segment.end().offset > saved.end_offset {
                let _ = segment.write_indexes(&self.folder);
                job.indexes.extend(segment.index_files());
            }
            if segment.base_offset() > saved.active_base_offset {
                job.indexes
                    .push(Handle::new(Name::Segment(segment.base_offset(), FileKind::Producers)));
            }
        }
        job.keep = (saved.discards < discards)
            .then(|| self.segments.iter().map(|s| s.base_offset()).collect());
        job.checkpoint = Some(checkpoint::encode(&Checkpoint {
            topic_id: self.folder.topic_id,
            start_offset: self.start_offset,
            compacted_offset: self.compacted_offset,
            segments: self.segments.iter().map(|segment| segment.summary.clone()).collect(),
            epochs: Cow::Borrowed(&self.epochs),
            producers: Cow::Borrowed(&self.producers),
            aborted: Cow::Borrowed(&self.aborted),
        }));
        job
    }
}
