//! Cutting a log at either end.

use std::io;

use super::history::{last_saved_producers, replay};
use super::{Files, History, Log};
use crate::batch::Header;
use crate::checkpoint::{self, Checkpoint};
use crate::disk;
use crate::folder::{FileKind, Name};
use crate::producers::Producers;
use crate::scan::{SEEK_BYTES, ScanError};
use crate::segment::Segment;

impl Log {
    /// Removes every batch that holds `offset` or a later one, and all that followed from those.
    ///
    /// The log may then end below `offset`. Unless there is nothing to cut, this blocks on the disk:
    /// old and new bytes must never mix, whatever a power cut keeps. After an error the log may be cut
    /// in memory only, and then refuses appends until the disk has followed.
    pub fn truncate_to(&mut self, offset: i64) -> io::Result<()> {
        if offset >= self.end_offset() {
            return Ok(());
        }
        if offset < self.start_offset {
            return self.restart_at(offset);
        }
        self.settle()?;
        self.leave_journal()?;
        self.folder.write_deferred()?;
        let index = self.segment_index(offset);
        let (mut segment, mut producers) = self.state_before(index, offset)?;
        let (old, interval) = (&mut self.segments[index], self.config.index_interval_bytes);
        // Known or new damage only makes the cut deeper.
        if segment.end().offset < offset {
            let scanner = old.scan(&self.folder, segment.end(), SEEK_BYTES);
            let note = |header: Header<'_>| segment.note_batch(header, interval);
            up_to_damage(replay(scanner, offset, &self.epochs, &mut producers, note))?;
        }
        segment.verified_from = old.verified_from.min(segment.size());
        segment.summary.first_append_ms =
            old.summary.first_append_ms.filter(|_| segment.size() > 0);
        segment.summary.last_append_ms = old.summary.last_append_ms.filter(|_| segment.size() > 0);

        let end_offset = segment.end().offset;
        self.segments.truncate(index);
        self.segments.push(segment);
        self.producers = producers;
        self.epochs.truncate_to(end_offset);
        self.aborted.retain(|aborted| aborted.marker_offset < end_offset);
        self.start_offset = self.start_offset.min(end_offset);
        self.after_cut();
        self.files = Files::Overlong;
        self.settle()
    }

    /// Keeps the segments from `offset` on under names that end in `.lost`. The log must be cut there
    /// next. Only the first is copied, so this blocks for one segment at most.
    pub fn keep_lost(&mut self, offset: i64) -> io::Result<()> {
        self.cancel_jobs();
        self.leave_journal()?;
        let (first, epoch) = (self.segment_index(offset), self.last_batch_epoch().unwrap_or(0));
        let folder = &self.folder;
        for segment in self.segments[first + 1..].iter().rev() {
            let kept = folder.dir.join(format!("{:020}.{epoch}.lost", segment.base_offset()));
            disk::if_present(folder.disk.rename(&folder.path(segment.file.name), &kept))?;
        }
        let segment = &mut self.segments[first];
        let file = segment.file.get(folder)?;
        folder.keep_copy(segment.base_offset(), &*file, 0, "lost").map(drop)
    }

    /// Empties the log, so that it starts and ends at `offset`. It blocks, like [`Log::truncate_to`].
    pub fn restart_at(&mut self, offset: i64) -> io::Result<()> {
        self.restart_with(History::of_epochs(offset, []))
    }

    /// Like [`Log::restart_at`], for a log that goes on from records which it doesn't hold.
    pub fn restart_with(&mut self, history: History) -> io::Result<()> {
        if self.files != Files::Obsolete {
            self.settle()?;
        }
        self.forget_journal();
        self.leave_journal()?;
        self.clear(history.offset.max(0)); // The offset is a peer's.
        (self.epochs, self.producers) = (history.epochs, history.producers);
        self.files = Files::Obsolete;
        self.settle()
    }

    /// Hides the records below `offset`, which must not be past the end.
    ///
    /// It does no I/O. The next checkpoint job makes it durable and removes the segments that it freed.
    pub fn advance_start(&mut self, offset: i64) {
        self.epochs.forget_before(offset);
        self.offload_to(offset);
    }

    /// Like [`Log::advance_start`], for records that the partition still has in the object store.
    pub fn offload_to(&mut self, offset: i64) {
        if offset <= self.start_offset {
            return;
        }
        self.start_offset = offset;
        self.discard_hidden_segments();
        self.aborted
            .drain(..self.aborted.partition_point(|aborted| aborted.marker_offset < offset));
        self.durability.version += 1;
        self.assert_invariants();
    }

    pub(super) fn discard_hidden_segments(&mut self) {
        let hidden = self.segment_index(self.start_offset);
        if hidden > 0 {
            let flushed = self.durability.flushed.end_offset;
            let unsynced = self.segments.drain(..hidden).filter(|it| it.end().offset > flushed);
            self.durability.discarded.extend(unsynced.map(|it| (it.end().offset, it.file)));
            self.durability.discards += 1;
            self.durability.version += 1;
        }
    }

    /// The start offset that a restart would find.
    pub fn durable_start_offset(&self) -> i64 {
        self.durability.saved.start_offset
    }

    pub(super) fn clear(&mut self, offset: i64) {
        self.segments = vec![Segment::empty(offset)];
        (self.start_offset, self.compacted_offset) = (offset, 0);
        (self.epochs, self.producers, self.aborted) = Default::default();
        self.after_cut();
        self.durability.discarded.clear();
        self.durability.flushed.end_offset = offset;
    }

    fn after_cut(&mut self) {
        self.cancel_jobs();
        self.folder.forget_deferred();
        self.journaled.is_founding = false;
        self.tail.clear();
        let (end_offset, active_base_offset) = (self.end_offset(), self.active().base_offset());
        self.compacted_offset = self.compacted_offset.min(active_base_offset);
        for point in [&mut self.durability.flushed, &mut self.durability.saved] {
            point.end_offset = point.end_offset.min(end_offset);
            point.active_base_offset = point.active_base_offset.min(active_base_offset);
            point.compacted_offset = point.compacted_offset.min(active_base_offset);
        }
        self.durability.discards += 1;
        self.durability.version += 1;
        self.assert_invariants();
    }

    /// A beginning of segment `index` that doesn't pass `offset`, and the producers' state at its end.
    fn state_before(&mut self, index: usize, offset: i64) -> io::Result<(Segment, Producers)> {
        let (folder, disk) = (&*self.folder, &*self.folder.disk);
        let target = &self.segments[index];
        let (base_offset, sound_end) = (target.base_offset(), target.sound_end());
        if let Some(mut saved) =
            checkpoint::load::<Checkpoint>(disk, &folder.dir.join(checkpoint::FILE))?
            && let Some(summary) = saved.segments.pop()
            && summary.base_offset == base_offset
            && summary.end.offset <= offset.min(sound_end.offset)
        {
            return Ok((Segment::new(summary), saved.producers.into_owned()));
        }
        let (from, mut producers) = last_saved_producers(folder, &self.segments[..=index])?;
        for segment in &mut self.segments[from..index] {
            let scanner = segment.scan(folder, segment.start(), SEEK_BYTES);
            up_to_damage(replay(scanner, offset, &self.epochs, &mut producers, |_| ()))?;
        }
        Ok((Segment::empty(base_offset), producers))
    }

    /// Brings the folder in line with memory. A crash midway leaves more of the old log, never a mix.
    pub(super) fn settle(&mut self) -> io::Result<()> {
        match self.files {
            Files::Ready => return Ok(()),
            Files::Deleted => return Err(crate::folder::deleted()),
            Files::Overlong | Files::Obsolete => self.cut_files()?,
        }
        self.files = Files::Ready;
        Ok(())
    }

    fn cut_files(&mut self) -> io::Result<()> {
        let (folder, obsolete) = (self.folder.clone(), self.files == Files::Obsolete);
        folder.make()?;
        if self.cancel_jobs() > self.end_offset() || obsolete {
            self.save_checkpoint()?;
        }
        let last = self.active().base_offset();
        folder.remove_where(|name| match name {
            Name::Segment(base, kind) => base > last || (obsolete && kind == FileKind::Producers),
            Name::Draft(..) | Name::Swap(..) => false,
        })?;
        if obsolete && self.producers.iter().next().is_some() {
            self.save_producers();
        }
        folder.disk.sync_dir(&folder.dir)?;
        let active = self.active_mut();
        let is_lost = active.summary.damaged_at.is_some()
            && disk::if_present(active.file.get(&folder))?.is_none();
        let file = if active.size() == 0 || is_lost {
            active.file.create(&folder)?
        } else {
            active.file.get(&folder)?
        };
        if file.size()? > active.size() {
            file.truncate(active.size())?;
        }
        let _ = active.write_indexes(&folder);
        self.durability.renames += 1;
        self.sync_cut()
    }
}

fn up_to_damage(result: Result<(), ScanError>) -> io::Result<()> {
    match result {
        Err(ScanError::Io(error)) => Err(error),
        Ok(()) | Err(ScanError::Bad(_)) => Ok(()),
    }
}
