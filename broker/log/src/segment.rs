//! One file of batches, with its two indexes.

use std::io;

use serde::{Deserialize, Serialize};

use crate::batch::{Header, NO_TIMESTAMP};
use crate::disk;
use crate::folder::{FileKind, Folder, Handle, Name};
use crate::index::Index;
use crate::scan::{SEEK_BYTES, ScanError, Scanner};

/// A boundary between batches: all before `position` are below `offset`, and none after it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub offset: i64,
    pub position: u64,
}

/// What a checkpoint stores of a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub base_offset: i64,
    /// Its offset is the next segment's base offset, even after compaction.
    pub end: Mark,
    pub max_timestamp: i64,
    /// The last offset of the first batch with `max_timestamp`.
    pub max_timestamp_offset: i64,
    /// The earliest time at which a tombstone or marker here may go.
    pub delete_horizon_ms: Option<i64>,
    /// By this broker's clock, or the first timestamp if the batches were replayed or caught up on.
    pub first_append_ms: Option<i64>,
    /// By this broker's clock. `None` if the last batch was replayed or caught up on.
    pub last_append_ms: Option<i64>,
    /// Nothing from here to the end of the segment may be served.
    pub damaged_at: Option<Mark>,
    indexed_position: u64,
    indexed_timestamp: i64,
    offset_entries: u32,
    time_entries: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub summary: Summary,
    pub file: Handle,
    /// This process has written or checked every byte from here on.
    pub verified_from: u64,
    /// A batch's last offset less the base offset, and its position.
    offsets: Index<8>,
    /// The highest timestamp so far, and the last offset of its batch less the base offset.
    times: Index<12>,
}

impl Summary {
    pub fn empty(base_offset: i64) -> Self {
        Self {
            base_offset,
            end: Mark { offset: base_offset, position: 0 },
            max_timestamp: NO_TIMESTAMP,
            max_timestamp_offset: base_offset,
            delete_horizon_ms: None,
            first_append_ms: None,
            last_append_ms: None,
            damaged_at: None,
            indexed_position: 0,
            indexed_timestamp: NO_TIMESTAMP,
            offset_entries: 0,
            time_entries: 0,
        }
    }
}

impl Segment {
    pub fn empty(base_offset: i64) -> Self {
        Self::new(Summary::empty(base_offset))
    }

    pub fn new(summary: Summary) -> Self {
        let base_offset = summary.base_offset;
        Self::named(summary, |kind| Name::Segment(base_offset, kind))
    }

    pub fn named(summary: Summary, name: impl Fn(FileKind) -> Name) -> Self {
        Self {
            file: Handle::new(name(FileKind::Log)),
            verified_from: summary.end.position,
            offsets: Index::new(Handle::new(name(FileKind::OffsetIndex)), summary.offset_entries),
            times: Index::new(Handle::new(name(FileKind::TimeIndex)), summary.time_entries),
            summary,
        }
    }

    /// Describes the same bytes once their files have been given the segment's own names.
    pub fn renamed(&self) -> Self {
        Self { verified_from: 0, ..Self::new(self.summary.clone()) }
    }

    pub fn base_offset(&self) -> i64 {
        self.summary.base_offset
    }

    pub fn start(&self) -> Mark {
        Mark { offset: self.base_offset(), position: 0 }
    }

    pub fn end(&self) -> Mark {
        self.summary.end
    }

    /// The end of what may be served.
    pub fn sound_end(&self) -> Mark {
        self.summary.damaged_at.unwrap_or(self.end())
    }

    pub fn size(&self) -> u64 {
        self.end().position
    }

    /// Takes in a batch that has been written at the end.
    pub fn note_batch(&mut self, header: Header<'_>, index_interval_bytes: u32) {
        debug_assert!(header.base_offset() >= self.end().offset, "batches overlap");
        let summary = &mut self.summary;
        let (position, base_offset) = (summary.end.position, summary.base_offset);
        summary.end =
            Mark { offset: header.end_offset(), position: position + header.size() as u64 };
        if header.max_timestamp() > summary.max_timestamp {
            summary.max_timestamp = header.max_timestamp();
            summary.max_timestamp_offset = header.last_offset();
        }
        let horizons = [summary.delete_horizon_ms, header.delete_horizon_ms()];
        summary.delete_horizon_ms = horizons.into_iter().flatten().min();

        if position - summary.indexed_position > index_interval_bytes.into()
            && let Ok(relative) = i32::try_from(header.last_offset() - base_offset)
            && let Ok(short_position) = i32::try_from(position)
        {
            summary.indexed_position = position;
            self.offsets.push(join(&relative.to_be_bytes(), short_position));
            if summary.max_timestamp > summary.indexed_timestamp {
                summary.indexed_timestamp = summary.max_timestamp;
                let relative = (summary.max_timestamp_offset - base_offset) as i32;
                self.times.push(join(&summary.max_timestamp.to_be_bytes(), relative));
            }
        }
    }

    pub fn indexes_are_due(&self, is_deferring: bool) -> bool {
        self.offsets.is_due(is_deferring)
    }

    /// Writes the waiting index entries. A failure costs nothing but memory: they wait for the next try.
    pub fn write_indexes(&mut self, folder: &Folder) -> io::Result<()> {
        let results = (self.offsets.write(folder), self.times.write(folder));
        self.summary.offset_entries = self.offsets.written();
        self.summary.time_entries = self.times.written();
        results.0.and(results.1)
    }

    /// The index files that hold anything.
    pub fn index_files(&self) -> impl Iterator<Item = Handle> {
        let files = [
            (&self.offsets.handle, self.offsets.written()),
            (&self.times.handle, self.times.written()),
        ];
        files.into_iter().filter(|&(_, entries)| entries > 0).map(|(handle, _)| handle.clone())
    }

    /// Whether index files of these sizes can be the ones that were written.
    pub fn indexes_fit(&self, offsets_bytes: u64, times_bytes: u64) -> bool {
        offsets_bytes >= u64::from(self.offsets.written()) * 8
            && times_bytes >= u64::from(self.times.written()) * 12
    }

    /// A scanner from `at` up to any known damage.
    pub fn scan(
        &mut self,
        folder: &Folder,
        at: Mark,
        read_bytes: usize,
    ) -> Result<Scanner, ScanError> {
        let view = disk::if_present(folder.view(&mut self.file, 0..self.summary.end.position))?;
        let (file, _) = view.ok_or(ScanError::Bad(self.start()))?;
        Ok(Scanner::new(file, at, self.sound_end(), read_bytes))
    }

    /// The last boundary that is past neither `limit.offset` nor `limit.position`.
    pub fn floor(
        &mut self,
        folder: &Folder,
        limit: Mark,
        interval: u32,
    ) -> Result<Mark, ScanError> {
        let mut scanner =
            self.with_sound_indexes(folder, interval, |this| this.seek(folder, limit))?;
        while let Some(header) = scanner.header()? {
            let (header, position) = (Header(&header), scanner.at().position);
            if header.end_offset() > limit.offset
                || position + header.size() as u64 > limit.position
            {
                return Ok(Mark { offset: header.base_offset(), position });
            }
            scanner.skip(header);
        }
        Ok(self.sound_end())
    }

    /// A scanner that is not past the first batch to reach `timestamp`.
    pub fn seek_time(
        &mut self,
        folder: &Folder,
        timestamp: i64,
        interval: u32,
    ) -> Result<Scanner, ScanError> {
        self.with_sound_indexes(folder, interval, |this| {
            let (base_offset, end) = (this.base_offset(), this.sound_end());
            let parse = |entry: &[u8; 12]| {
                let (time, relative) = split(entry);
                (i64::from_be_bytes(time), base_offset + i64::from(relative))
            };
            let found = this.times.floor(folder, |entry| parse(entry).0 <= timestamp);
            let Some(entry) = unless_lost(found)? else { return Ok(None) };
            let Some((time, offset)) = entry.as_ref().map(parse) else {
                return this.scan(folder, this.start(), SEEK_BYTES).map(Some);
            };
            let Some(mut scanner) = this.seek(folder, Mark { offset, ..end })? else {
                return Ok(None);
            };
            while let Some(header) = scanner.header()? {
                let header = Header(&header);
                if header.last_offset() >= offset {
                    let agrees = (header.max_timestamp(), header.last_offset()) == (time, offset);
                    return Ok(agrees.then_some(scanner));
                }
                scanner.skip(header);
            }
            Ok(this.summary.damaged_at.map(|_| scanner))
        })
    }

    /// A scanner at an indexed batch that is not past `limit`; `None` if the index is wrong.
    fn seek(&mut self, folder: &Folder, limit: Mark) -> Result<Option<Scanner>, ScanError> {
        let (start, end) = (self.start(), self.sound_end());
        let parse = |entry: &[u8; 8]| {
            let (relative, position) = split(entry);
            (start.offset + i64::from(i32::from_be_bytes(relative)), u64::from(position as u32))
        };
        let found = self.offsets.floor(folder, |entry| {
            let (last_offset, position) = parse(entry);
            last_offset <= limit.offset && position <= limit.position && position < end.position
        });
        let Some(entry) = unless_lost(found)? else { return Ok(None) };
        let mut scanner = self.scan(folder, start, SEEK_BYTES)?;
        let Some((last_offset, position)) = entry.as_ref().map(parse) else {
            return Ok(Some(scanner));
        };
        scanner.seek(Mark { position, ..start });
        match scanner.header() {
            Ok(Some(header)) if Header(&header).last_offset() == last_offset => {
                scanner.seek(Mark { offset: Header(&header).base_offset(), position });
                Ok(Some(scanner))
            }
            Err(ScanError::Io(error)) => Err(error.into()),
            _ => Ok(None),
        }
    }

    fn with_sound_indexes<T>(
        &mut self,
        folder: &Folder,
        interval: u32,
        lookup: impl Fn(&mut Self) -> Result<Option<T>, ScanError>,
    ) -> Result<T, ScanError> {
        if let Some(found) = lookup(self)? {
            return Ok(found);
        }
        self.rebuild_indexes(folder, interval)?;
        lookup(self)?.ok_or_else(|| io::Error::other("a rebuilt index is still wrong").into())
    }

    /// Makes both indexes anew from the batches' headers, as far as those are sound.
    pub fn rebuild_indexes(&mut self, folder: &Folder, interval: u32) -> Result<(), ScanError> {
        tracing::warn!(segment = %folder.path(self.file.name).display(), "rebuilding a bad index");
        let mut rebuilt = Self::empty(self.base_offset());
        let mut scanner = self.scan(folder, self.start(), SEEK_BYTES)?;
        let outcome = loop {
            match scanner.header() {
                Ok(Some(header)) => {
                    rebuilt.note_batch(Header(&header), interval);
                    scanner.skip(Header(&header));
                }
                Err(ScanError::Io(error)) => return Err(error.into()),
                end => break end.map(drop),
            }
        };
        (self.offsets, self.times) = (rebuilt.offsets, rebuilt.times);
        self.summary.indexed_position = rebuilt.summary.indexed_position;
        self.summary.indexed_timestamp = rebuilt.summary.indexed_timestamp;
        let _ = self.write_indexes(folder);
        outcome
    }
}

/// `None` if the index file is missing or too short.
fn unless_lost<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        other => disk::if_present(other),
    }
}

fn join<const N: usize>(key: &[u8], value: i32) -> [u8; N] {
    let mut entry = [0; N];
    entry[..N - 4].copy_from_slice(key);
    entry[N - 4..].copy_from_slice(&value.to_be_bytes());
    entry
}

fn split<const K: usize>(entry: &[u8]) -> ([u8; K], i32) {
    let parts = entry.first_chunk().zip(entry.last_chunk());
    let (key, value) = parts.expect("an entry is a key and four bytes");
    (*key, i32::from_be_bytes(*value))
}
