//! Repairing a damaged segment in place.
//!
//! A repair keeps every batch that is still sound, takes the others from a replica, and leaves a gap
//! for those that nobody has. The log never gets shorter, and no offset is given out twice.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Log;
use super::draft::{DraftSegment, Lease};
use crate::batch::{self, Header};
use crate::disk::{self, File};
use crate::epochs::Epochs;
use crate::scan::{BULK_BYTES, ScanError, Scanner};
use crate::segment::{Mark, Segment};
use crate::{BatchBuilder, ReadError};

/// Writes a damaged segment anew. Every method blocks on the disk.
///
/// While [`Repair::missing`] names offsets, [`Repair::supply`] a replica's batches or [`Repair::skip`]
/// them. Then call [`Log::finish_repair`].
#[derive(Debug)]
#[must_use]
pub struct Repair {
    lease: Lease,
    segment: Segment,
    epochs: Epochs,
    /// Keeps the old file from being freed under the log's lock.
    original: Option<Arc<dyn File>>,
    /// The copy that was set aside, and where the next sound batch in it starts.
    salvage: Option<(Arc<dyn File>, Mark)>,
    draft: Option<DraftSegment>,
    /// Every offset below this is in the draft, or has been given up.
    settled_below: i64,
    /// The end of the damaged stretch that `settled_below` lies in.
    missing_below: i64,
    sealed: bool,
}

/// Reads batches for another replica's [`Repair`], even from among damage of its own.
#[derive(Debug)]
#[must_use]
pub struct RepairRead {
    lease: Lease,
    segment: Segment,
    from: Mark,
    offset: i64,
}

/// What the source replica of a repair has at an offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairData {
    /// Sound batches from there on. Any gap among or before them is compaction's.
    Batches(Vec<u8>),
    /// It has nothing from there up to this offset.
    NothingBelow(i64),
}

impl Log {
    /// A job that reads from `offset` for another replica; `None` if that is outside the segments.
    pub fn repair_read_job(&mut self, offset: i64) -> io::Result<Option<RepairRead>> {
        let index = self.segment_index(offset);
        if !(self.segments[index].base_offset()..self.end_offset()).contains(&offset) {
            return Ok(None);
        }
        let from = match self.floor(index, Mark { offset, position: u64::MAX }) {
            Err(ReadError::Damaged { .. }) => self.segments[index].sound_end(),
            found => found?,
        };
        Ok(Some(RepairRead {
            lease: self.lease(),
            segment: self.segments[index].clone(),
            from,
            offset,
        }))
    }

    /// A job that repairs the first damaged segment. `None` if there is none, or if the log needs a
    /// checkpoint first.
    pub fn repair_job(&mut self) -> io::Result<Option<Repair>> {
        if self.active().summary.damaged_at.is_some() {
            self.roll()?;
        }
        if self.is_suspect() {
            // Compaction may be drafting the same segment.
            self.cancel_jobs();
        }
        let damaged =
            self.sealed_segments().iter().find(|segment| segment.summary.damaged_at.is_some());
        let Some(segment) = damaged.cloned() else { return Ok(None) };
        let base_offset = segment.base_offset();
        // A replica may supply what was compacted away here, and the tombstones must outlast that.
        if self.compacted_offset > base_offset {
            self.compacted_offset = base_offset;
            self.durability.version += 1;
        }
        Ok((self.compacted_offset() <= base_offset).then(|| Repair {
            lease: self.lease(),
            segment,
            epochs: self.epochs.clone(),
            original: None,
            salvage: None,
            draft: None,
            settled_below: base_offset,
            missing_below: base_offset,
            sealed: false,
        }))
    }

    /// Puts the repaired segment in place. False if the log has changed under the job.
    pub fn finish_repair(&mut self, repair: &mut Repair) -> io::Result<bool> {
        let Some(draft) = repair.draft.as_mut().filter(|_| repair.sealed) else { return Ok(false) };
        // What a failed sync lost is durable only once the next flush has synced the rename.
        self.durability.flushed.end_offset = self.synced_offset();
        self.swap_in(draft)
    }
}

impl Repair {
    /// Copies sound batches up to the next offsets that are missing, and returns those; `None` when
    /// the segment is complete.
    pub fn missing(&mut self) -> io::Result<Option<Range<i64>>> {
        if self.draft.is_none() {
            self.begin()?;
        }
        let end_offset = self.segment.end().offset;
        while self.settled_below >= self.missing_below && self.settled_below < end_offset {
            self.salvage()?;
        }
        if self.settled_below < end_offset {
            return Ok(Some(self.settled_below..self.missing_below));
        }
        let draft = self.draft.as_mut().expect("the draft was begun");
        if draft.end_offset() < end_offset {
            let epoch = self.epochs.at(end_offset - 1, end_offset).unwrap_or(0);
            // For the last offset alone, since a follower's log may end anywhere before it.
            let stand_in = BatchBuilder::placeholder(end_offset - 1..end_offset, epoch).finish();
            draft.push(stand_in.header(), &[])?;
        }
        draft.seal()?;
        self.sealed = true;
        Ok(None)
    }

    /// Takes what a replica returned for the first missing offset. False if it was of no use.
    pub fn supply(&mut self, bytes: &[u8]) -> io::Result<bool> {
        let before = self.settled_below;
        let Some(draft) = &mut self.draft else { return Ok(false) };
        for batch in
            batch::batches(bytes).map_while(|batch| batch.ok().filter(|b| b.verify().is_ok()))
        {
            let header = batch.header;
            if header.base_offset() >= self.missing_below {
                // The replica has compacted the rest away.
                self.settled_below = self.missing_below;
                break;
            }
            // One leader writes an offset once, so the same epoch means the same records.
            let is_ours =
                self.epochs.at(header.last_offset(), i64::MAX) == Some(header.leader_epoch());
            if !is_ours
                || header.base_offset() < self.settled_below
                || header.end_offset() > self.missing_below
            {
                break;
            }
            draft.push(header, batch.body())?;
            self.settled_below = header.end_offset();
        }
        Ok(self.settled_below > before)
    }

    /// Gives up the missing offsets below `offset`.
    pub fn skip(&mut self, offset: i64) {
        self.settled_below = offset.min(self.missing_below).max(self.settled_below);
    }

    fn begin(&mut self) -> io::Result<()> {
        let (folder, start) = (&self.lease.folder, self.segment.start());
        let gate = self.lease.enter()?;
        self.original = disk::if_present(self.segment.file.get(folder))?;
        drop(gate);
        if let Some(original) = &self.original {
            self.salvage =
                Some((folder.keep_copy(start.offset, &**original, 0, "damaged")?, start));
        }
        self.draft = Some(DraftSegment::new(&self.lease, start.offset)?);
        Ok(())
    }

    /// Copies one run of sound batches, and finds where the next run starts.
    fn salvage(&mut self) -> io::Result<()> {
        let end = self.segment.end();
        self.missing_below = end.offset;
        let (Some((file, from)), Some(draft)) = (self.salvage.take(), &mut self.draft) else {
            return Ok(());
        };
        let end = Mark { position: end.position.min(file.size()?), ..end };
        let mut scanner = Scanner::new(file.clone(), from, end, BULK_BYTES);
        while let Some(header) = sound_header(&mut scanner)? {
            draft.push(Header(&header), scanner.batch(Header(&header))?.body())?;
            scanner.skip(Header(&header));
            self.settled_below = scanner.at().offset;
        }
        if let Some(header) = next_sound_header(&mut scanner, end.position)? {
            self.missing_below = Header(&header).base_offset();
            self.salvage = Some((file, scanner.at()));
        }
        Ok(())
    }
}

impl RepairRead {
    /// Reads about `max_bytes` of sound batches. It blocks on the disk.
    pub fn run(mut self, max_bytes: usize) -> io::Result<RepairData> {
        let (end, nothing) =
            (self.segment.end(), RepairData::NothingBelow(self.segment.end().offset));
        let gate = self.lease.enter()?;
        let file = disk::if_present(self.segment.file.get(&self.lease.folder))?;
        drop(gate);
        let Some(file) = file else { return Ok(nothing) };
        let end = Mark { position: end.position.min(file.size()?), ..end };
        let (mut scanner, mut bytes) = (Scanner::new(file, self.from, end, BULK_BYTES), Vec::new());
        while bytes.len() < max_bytes {
            match sound_header(&mut scanner)? {
                Some(header) => {
                    if Header(&header).end_offset() > self.offset {
                        bytes.extend_from_slice(scanner.batch(Header(&header))?.bytes());
                    }
                    scanner.skip(Header(&header));
                }
                None if !bytes.is_empty() => break,
                None => match next_sound_header(&mut scanner, end.position)? {
                    Some(header) if Header(&header).base_offset() <= self.offset => {}
                    Some(header) => {
                        return Ok(RepairData::NothingBelow(Header(&header).base_offset()));
                    }
                    None => return Ok(nothing),
                },
            }
        }
        Ok(RepairData::Batches(bytes))
    }
}

/// Moves past bad bytes to the next sound batch. They may include a length, so it could start anywhere.
fn next_sound_header(
    scanner: &mut Scanner,
    end: u64,
) -> io::Result<Option<[u8; batch::HEADER_BYTES]>> {
    let from = scanner.at();
    for position in from.position + 1..end {
        scanner.seek(Mark { position, ..from });
        if let Some(header) = sound_header(scanner)? {
            return Ok(Some(header));
        }
    }
    Ok(None)
}

/// The header of the batch at the scanner, if there is one and it is sound.
fn sound_header(scanner: &mut Scanner) -> io::Result<Option<[u8; batch::HEADER_BYTES]>> {
    let checked = scanner.header().and_then(|header| {
        header.map(|header| scanner.verify(Header(&header)).map(|()| header)).transpose()
    });
    match checked {
        Err(ScanError::Bad(_)) => Ok(None),
        other => Ok(other?),
    }
}
