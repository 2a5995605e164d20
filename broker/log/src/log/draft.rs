//! Replacing sealed segments with one that was written beside them, safely against a crash.
//!
//! 1. The draft is written and synced, and a `.swap` file says that its segment may change.
//! 2. The draft is renamed over the first of the old segments. It covers the offsets of them all.
//! 3. The next checkpoint lists it, and only then are the others and the `.swap` file removed.
//!
//! A restart before 3 reads the segment in question again, and skips those that it overlaps.

use std::io::{self, IoSlice};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::Log;
use crate::batch::Header;
use crate::disk::File;
use crate::folder::{FileKind, Folder, Gate, Name};
use crate::scan::BULK_BYTES;
use crate::segment::{Segment, Summary};

const KINDS: [FileKind; 3] = [FileKind::Log, FileKind::OffsetIndex, FileKind::TimeIndex];

/// Lets a job change a log's files, until the log's generation rises.
#[derive(Clone, Debug)]
pub(super) struct Lease {
    pub folder: Arc<Folder>,
    pub generation: u64,
    pub index_interval_bytes: u32,
}

impl Lease {
    pub fn enter(&self) -> io::Result<MutexGuard<'_, Gate>> {
        let overtaken = || io::Error::new(io::ErrorKind::Interrupted, "the log changed meanwhile");
        self.folder.enter(self.generation).ok_or_else(overtaken)
    }
}

/// A segment being written under another name. Dropping it removes what was not swapped in.
#[derive(Debug)]
pub(super) struct DraftSegment {
    lease: Lease,
    segment: Segment,
    file: Arc<dyn File>,
    buffer: Vec<u8>,
    swapped: bool,
}

impl DraftSegment {
    pub fn new(lease: &Lease, base_offset: i64) -> io::Result<Self> {
        let _gate = lease.enter()?;
        let name = |kind| Name::Draft(base_offset, lease.generation, kind);
        let mut segment = Segment::named(Summary::empty(base_offset), name);
        let file = segment.file.create(&lease.folder)?;
        Ok(Self { lease: lease.clone(), segment, file, buffer: Vec::new(), swapped: false })
    }

    pub fn end_offset(&self) -> i64 {
        self.segment.end().offset
    }

    pub fn push(&mut self, header: Header<'_>, body: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(header.0);
        self.buffer.extend_from_slice(body);
        self.segment.note_batch(header, self.lease.index_interval_bytes);
        if self.buffer.len() >= BULK_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> io::Result<()> {
        let (folder, bytes) = (&self.lease.folder, self.buffer.len() as u64);
        // Compaction is what frees a disk that compacted logs have filled.
        folder.disk.admit(bytes, crate::disk::Reserve::ThreeQuarters)?;
        self.file.write_at(&mut [IoSlice::new(&self.buffer)], self.segment.size() - bytes)?;
        self.buffer.clear();
        Ok(())
    }

    /// Makes the draft durable, ready to be swapped in.
    pub fn seal(&mut self) -> io::Result<()> {
        self.write()?;
        self.file.sync()?;
        let Lease { folder, generation, .. } = &self.lease;
        let _gate = self.lease.enter()?;
        self.segment.write_indexes(folder)?;
        for mut index in self.segment.index_files() {
            index.get(folder)?.sync()?;
        }
        folder.disk.create(&folder.path(Name::Swap(self.segment.base_offset(), *generation)))?;
        folder.disk.sync_dir(&folder.dir)
    }

    fn path(&self, kind: FileKind) -> std::path::PathBuf {
        self.lease.folder.path(Name::Draft(self.segment.base_offset(), self.lease.generation, kind))
    }
}

impl Drop for DraftSegment {
    fn drop(&mut self) {
        // If the lease has ended, the next checkpoint removes the files instead.
        if !self.swapped
            && let Ok(_gate) = self.lease.enter()
        {
            for kind in KINDS {
                let _ = self.lease.folder.disk.remove(&self.path(kind));
            }
        }
    }
}

impl Log {
    pub(super) fn lease(&self) -> Lease {
        Lease {
            folder: self.folder.clone(),
            generation: self.durability.generation,
            index_interval_bytes: self.config.index_interval_bytes,
        }
    }

    pub(super) fn lease_is_valid(&self, lease: &Lease) -> bool {
        Arc::ptr_eq(&lease.folder, &self.folder) && lease.generation == self.durability.generation
    }

    /// The segments that may be replaced: recovery would never read on from one of them.
    pub(super) fn sealed_segments(&self) -> &[Segment] {
        &self.segments[..self.segment_index(self.durability.saved.active_base_offset)]
    }

    /// Puts a sealed draft in the place of the segments that it covers, if those are still there.
    pub(super) fn swap_in(&mut self, draft: &mut DraftSegment) -> io::Result<bool> {
        let base_offset = draft.segment.base_offset();
        let (first, next) =
            (self.segment_index(base_offset), self.segment_index(draft.end_offset()));
        if !self.lease_is_valid(&draft.lease)
            || self.segments[first].base_offset() != base_offset
            || self.segments[next].base_offset() != draft.end_offset()
        {
            return Ok(false);
        }
        self.cancel_jobs();
        self.durability.renames += 1;
        self.durability.discards += 1;
        self.durability.version += 1;
        let folder = &self.folder;
        let rename = |kind| {
            folder.disk.rename(&draft.path(kind), &folder.path(Name::Segment(base_offset, kind)))
        };
        rename(FileKind::Log)?;
        // A draft may have no index. One that stays behind is found wrong when it is used, and rebuilt.
        for kind in [FileKind::OffsetIndex, FileKind::TimeIndex] {
            if rename(kind).is_err() {
                let _ = folder.disk.remove(&folder.path(Name::Segment(base_offset, kind)));
            }
        }
        draft.swapped = true;

        let mut segment = draft.segment.renamed();
        segment.summary.first_append_ms = self.segments[first].summary.first_append_ms;
        segment.summary.last_append_ms = self.segments[next - 1].summary.last_append_ms;
        self.segments.splice(first..next, [segment]);
        self.assert_invariants();
        Ok(true)
    }
}
