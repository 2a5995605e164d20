//! Opening a log: trusting the checkpoint, and recovering what was written after it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::{Files, Log};
use crate::batch::Header;
use crate::checkpoint::{self, Checkpoint};
use crate::disk::{self, Disk, Entry};
use crate::folder::{self, FileKind, Folder, Name, Presence};
use crate::scan::{BULK_BYTES, ScanError, Scanner};
use crate::segment::{Mark, Segment, Summary};
use crate::{LogConfig, set_aside};

/// The sizes of the files that a folder holds.
struct Listing(BTreeMap<Name, u64>);

impl Listing {
    fn new(entries: &[Entry]) -> Self {
        Self(entries.iter().filter_map(|entry| Name::parse(&entry.name).zip(entry.size)).collect())
    }

    fn size(&self, base_offset: i64, kind: FileKind) -> u64 {
        self.0.get(&Name::Segment(base_offset, kind)).copied().unwrap_or(0)
    }

    fn bases(&self) -> impl Iterator<Item = i64> {
        self.0.keys().filter_map(|name| match name {
            Name::Segment(base, FileKind::Log) => Some(*base),
            _ => None,
        })
    }

    fn was_swapped(&self, base: i64) -> bool {
        self.0.range(Name::Swap(base, 0)..=Name::Swap(base, u64::MAX)).next().is_some()
    }
}

impl Log {
    /// Opens the log in `dir`, or an empty one, which has no folder until its first write.
    ///
    /// A log of another topic id is set aside: only the caller can know that it was deleted.
    /// `clean` says that the broker closed every log when it last stopped, so that bad bytes are
    /// damage rather than a torn write.
    pub fn open(
        disk: Arc<dyn Disk>,
        dir: &Path,
        topic_id: [u8; 16],
        config: LogConfig,
        clean: bool,
    ) -> io::Result<Self> {
        let mut log = Self {
            folder: Arc::new(Folder::new(disk.clone(), dir, topic_id)),
            config,
            segments: vec![Segment::empty(0)],
            start_offset: 0,
            compacted_offset: 0,
            epochs: Default::default(),
            producers: Default::default(),
            aborted: Vec::new(),
            tail: VecDeque::new(),
            appended_bytes: 0,
            aged_bytes: 0,
            durability: Default::default(),
            journaled: Default::default(),
            files: Files::Ready,
        };
        let entries = disk::if_present(disk.list(dir))?.unwrap_or_default();
        if !entries.is_empty() {
            log.adopt(&entries, clean)?;
        }
        log.journaled.is_founding = *log.folder.presence.lock() == Presence::Unmade;
        match log.settle() {
            // The first append tries again.
            Err(error) if disk::is_full(&error) => Ok(log),
            result => result.map(|()| log),
        }
    }

    fn adopt(&mut self, entries: &[Entry], clean: bool) -> io::Result<()> {
        let folder = self.folder.clone();
        let (disk, dir, listing) = (&*folder.disk, &folder.dir, Listing::new(entries));
        let had_checkpoint = entries.iter().any(|entry| entry.name == checkpoint::FILE);
        let saved: Option<Checkpoint> = if had_checkpoint {
            checkpoint::load(disk, &dir.join(checkpoint::FILE))?
        } else {
            None
        };
        // It was synced before the checkpoint, and reading it is a third of a cold start.
        let has_id = entries.iter().any(|it| it.name == folder::TOPIC_ID_FILE && it.size > Some(0));
        let written_id = match saved.as_ref().filter(|_| has_id) {
            Some(saved) => Some(saved.topic_id),
            None => folder::read_topic_id(disk, dir)?,
        };
        match saved.as_ref().map(|saved| saved.topic_id).or(written_id) {
            Some(id) if id != folder.topic_id => {
                return set_aside(disk, dir, "another topic has its name now");
            }
            None if !clean && listing.bases().next().is_some() => {
                return set_aside(disk, dir, "it doesn't name its topic");
            }
            _ if written_id != Some(folder.topic_id) => folder.make()?,
            _ => self.durability.rooted = saved.is_some(),
        }
        *folder.presence.lock() = Presence::Made;
        let all_flushed = clean || (had_checkpoint && saved.is_none());
        match saved.filter(|saved| !saved.segments.is_empty()) {
            Some(saved) => self.restore(saved, &listing)?,
            None => {
                self.start_offset = listing.bases().next().unwrap_or(0);
                self.segments = vec![Segment::empty(self.start_offset)];
                self.durability.flushed.end_offset = self.start_offset;
            }
        }
        self.recover_tail(&listing, all_flushed)?;
        self.tidy_up(&listing);
        self.assert_invariants();
        Ok(())
    }

    fn restore(&mut self, saved: Checkpoint<'_>, listing: &Listing) -> io::Result<()> {
        (self.start_offset, self.compacted_offset) = (saved.start_offset, saved.compacted_offset);
        self.epochs = saved.epochs.into_owned();
        self.producers = saved.producers.into_owned();
        self.aborted = saved.aborted.into_owned();
        self.segments.clear();
        let sealed = saved.segments.len() - 1;
        let sealed_end = saved.segments[sealed].base_offset;
        for (number, summary) in saved.segments.into_iter().enumerate() {
            let base = summary.base_offset;
            if number < sealed && self.segments.last().is_some_and(|last| last.end().offset > base)
            {
                // Compaction merged it into the one before, whose sound batches may end within it.
                if self.end_offset() < summary.end.offset {
                    let position = listing.size(self.active().base_offset(), FileKind::Log);
                    self.damage_rest(Mark { position, ..summary.end });
                }
            } else if number < sealed && listing.was_swapped(base) {
                let position = listing.size(base, FileKind::Log);
                self.rescan(summary, Mark { offset: sealed_end, position })?;
            } else {
                self.segments.push(Segment::new(summary));
                self.check_sizes(listing)?;
            }
        }
        self.folder.gate.lock().checkpoint_end = self.end_offset();
        self.durability.flushed = self.point();
        self.durability.saved = super::flush::Point { version: 0, ..self.point() };
        Ok(())
    }

    /// Compares the files of the last segment so far with what the checkpoint says of them.
    fn check_sizes(&mut self, listing: &Listing) -> io::Result<()> {
        let index = self.segments.len() - 1;
        let segment = &mut self.segments[index];
        let (base, start) = (segment.base_offset(), segment.start());
        if listing.size(base, FileKind::Log) < segment.size() {
            self.mark_damaged(index, start);
        } else if !segment.indexes_fit(
            listing.size(base, FileKind::OffsetIndex),
            listing.size(base, FileKind::TimeIndex),
        ) {
            self.durability.version += 1;
            match segment.rebuild_indexes(&self.folder, self.config.index_interval_bytes) {
                Err(ScanError::Bad(at)) => self.mark_damaged(index, at),
                result => result?,
            }
        }
        Ok(())
    }

    /// Adds a segment that may have been replaced since `old` was saved. It ends by `limit`.
    fn rescan(&mut self, old: Summary, limit: Mark) -> io::Result<()> {
        let mut segment = Segment::empty(old.base_offset);
        (segment.summary.first_append_ms, segment.summary.last_append_ms) =
            (old.first_append_ms, None);
        let interval = self.config.index_interval_bytes;
        let scanner = self.scan_file(&mut segment, limit)?;
        read_sound(scanner, |header, _| segment.note_batch(header, interval))?;
        let _ = segment.write_indexes(&self.folder);
        self.segments.push(segment);
        if self.end_offset() < old.end.offset {
            self.damage_rest(Mark { offset: old.end.offset, ..limit });
        }
        Ok(())
    }

    /// Checks and takes in every batch beyond the checkpoint, up to the first that is torn or missing.
    fn recover_tail(&mut self, listing: &Listing, all_flushed: bool) -> io::Result<()> {
        loop {
            let base = self.active().base_offset();
            let file_size = listing.size(base, FileKind::Log);
            if self.active().summary.damaged_at.is_none() && file_size > self.active().size() {
                let limit = Mark { offset: i64::MAX, position: file_size };
                let scanner = self.scan_file(&mut self.active().clone(), limit)?;
                read_sound(scanner, |header, marker| self.note_batch(header, marker, None))?;
                let folder = self.folder.clone();
                let _ = self.active_mut().write_indexes(&folder);
                self.durability.renames += 1;
            }
            match listing.bases().find(|&next| next > base && next >= self.end_offset()) {
                Some(next) if next == self.end_offset() => {}
                Some(next) if all_flushed => {
                    self.damage_rest(Mark { offset: next, position: file_size })
                }
                _ => return self.note_torn_tail(listing, all_flushed),
            }
            self.push_segment(Segment::empty(self.end_offset()));
        }
    }

    fn note_torn_tail(&mut self, listing: &Listing, all_flushed: bool) -> io::Result<()> {
        let (base, end) = (self.active().base_offset(), self.active().end());
        let extra_bytes = listing.size(base, FileKind::Log).saturating_sub(end.position);
        let later_files =
            listing.0.keys().any(|name| matches!(name, Name::Segment(later, _) if *later > base));
        if extra_bytes > 0 || later_files {
            let dir = self.folder.dir.display();
            tracing::warn!(%dir, end.offset, extra_bytes, "cutting off a torn tail");
            self.files = Files::Overlong;
        }
        if extra_bytes > 0 && all_flushed {
            let file = self.active().file.clone().get(&self.folder)?;
            self.folder.keep_copy(base, &*file, end.position, "damaged")?;
        }
        Ok(())
    }

    /// Schedules the removal of what an interrupted job left behind.
    fn tidy_up(&mut self, listing: &Listing) {
        let mut garbage = false;
        for name in listing.0.keys() {
            garbage |= match *name {
                Name::Segment(base, _) => {
                    self.segments[self.segment_index(base)].base_offset() != base
                }
                Name::Draft(_, generation, _) | Name::Swap(_, generation) => {
                    self.durability.generation = self.durability.generation.max(generation + 1);
                    true
                }
            };
        }
        self.folder.gate.lock().generation = self.durability.generation;
        self.durability.discards += u64::from(garbage);
        self.durability.renames += u64::from(garbage);
        self.durability.version += u64::from(garbage);
    }

    /// Stretches the last segment to `end`, with everything that is added counting as damaged.
    fn damage_rest(&mut self, end: Mark) {
        let sound_end = self.active().sound_end();
        self.active_mut().summary.end =
            Mark { position: end.position.max(sound_end.position + 1), ..end };
        self.mark_damaged(self.segments.len() - 1, sound_end);
    }

    /// A scanner over what a segment's file holds beyond the segment's end.
    fn scan_file(&self, segment: &mut Segment, limit: Mark) -> io::Result<Option<Scanner>> {
        let file = disk::if_present(segment.file.get(&self.folder))?;
        Ok(file.map(|file| Scanner::new(file, segment.end(), limit, BULK_BYTES)))
    }
}

/// Visits the batches up to the first bad one.
fn read_sound(
    scanner: Option<Scanner>,
    mut visit: impl FnMut(Header<'_>, Option<crate::Marker>),
) -> io::Result<()> {
    let Some(mut scanner) = scanner else { return Ok(()) };
    let mut step = || {
        let Some(header) = scanner.header()? else { return Ok(false) };
        let header = Header(&header);
        scanner.verify(header)?;
        visit(header, if header.is_control() { scanner.batch(header)?.marker() } else { None });
        scanner.skip(header);
        Ok(true)
    };
    loop {
        match step() {
            Ok(true) => {}
            Ok(false) | Err(ScanError::Bad(_)) => return Ok(()),
            Err(ScanError::Io(error)) => return Err(error),
        }
    }
}
