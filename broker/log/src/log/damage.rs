//! Finding damaged segments, and mending them in place.
//!
//! A repair keeps every batch that is still sound, takes the others from a replica, and leaves a gap
//! for those that nobody has. The log never gets shorter, and no offset is given out twice.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Log;
use super::draft::{Draft, Lease};
use crate::BatchBuilder;
use crate::batch::{self, Header};
use crate::disk::{self, File};
use crate::scan::{BULK_BYTES, ScanError, Scanner};
use crate::segment::{Mark, Segment};

/// Checks the CRCs of one segment, a little at a time.
#[derive(Debug)]
#[must_use]
pub struct Scrub {
    lease: Lease,
    segment: Segment,
    at: Mark,
    is_bad: bool,
}

/// Writes a damaged segment anew. Every method blocks on the disk.
///
/// While [`Repair::missing`] names offsets, [`Repair::supply`] a replica's batches or [`Repair::skip`]
/// them. Then call [`Log::finish_repair`].
#[derive(Debug)]
#[must_use]
pub struct Repair {
    lease: Lease,
    segment: Segment,
    last_epoch: i32,
    /// Keeps the old file from being freed under the log's lock.
    original: Option<Arc<dyn File>>,
    /// The copy that was set aside, and where the next sound batch in it starts.
    salvage: Option<(Arc<dyn File>, Mark)>,
    draft: Option<Draft>,
    /// Every offset below this is in the draft, or has been given up.
    settled_below: i64,
    /// The end of the damaged stretch that `settled_below` lies in.
    missing_below: i64,
    sealed: bool,
}

impl Log {
    /// The first offsets that can't be read, from the damage to the end of its segment.
    pub fn damage(&mut self) -> Option<Range<i64>> {
        self.take_reports();
        self.segments.iter().find_map(|s| s.summary.damaged_at.map(|at| at.offset..s.end().offset))
    }

    /// A job that checks the segment that `offset` lies in; `None` at the log's end.
    pub fn scrub_job(&self, offset: i64) -> Option<Scrub> {
        let segment = &self.segments[self.segment_index(offset)];
        (offset < segment.end().offset && segment.size() > 0).then(|| Scrub {
            lease: self.lease(),
            segment: segment.clone(),
            at: segment.start(),
            is_bad: false,
        })
    }

    /// Takes in what a scrub has found, and returns the offset at which to go on.
    pub fn finish_scrub(&mut self, scrub: Scrub) -> i64 {
        let index = self.segment_index(scrub.segment.base_offset());
        if self.honours(&scrub.lease)
            && self.segments[index].base_offset() == scrub.segment.base_offset()
        {
            if scrub.is_bad {
                self.mark_damaged(index, scrub.at);
            } else if scrub.at.position >= self.segments[index].verified_from {
                self.segments[index].verified_from = 0;
            }
        }
        scrub.segment.end().offset
    }

    /// A job that mends the first damaged segment. `None` if there is none, or if the log
    /// [`Log::needs_checkpoint`] first.
    pub fn repair_job(&mut self) -> io::Result<Option<Repair>> {
        if self.active().summary.damaged_at.is_some() {
            self.roll()?;
        }
        let damaged =
            self.sealed_segments().iter().find(|segment| segment.summary.damaged_at.is_some());
        Ok(damaged.map(|segment| Repair {
            lease: self.lease(),
            segment: segment.clone(),
            last_epoch: self.epoch_at(segment.end().offset - 1).unwrap_or(0),
            original: None,
            salvage: None,
            draft: None,
            settled_below: segment.base_offset(),
            missing_below: segment.base_offset(),
            sealed: false,
        }))
    }

    /// Puts the mended segment in place. False if the log has changed under the job.
    pub fn finish_repair(&mut self, repair: &mut Repair) -> io::Result<bool> {
        match &mut repair.draft {
            Some(draft) if repair.sealed => self.swap_in(draft),
            _ => Ok(false),
        }
    }
}

impl Scrub {
    /// Checks about `bytes` more, and returns how many it did: 0 once it is done. It blocks on the disk.
    pub fn run(&mut self, bytes: u64) -> io::Result<u64> {
        let from = self.at.position;
        match self.check(from.saturating_add(bytes)) {
            Err(ScanError::Bad(at)) => (self.at, self.is_bad) = (at, true),
            result => result?,
        }
        Ok(if self.is_bad { 0 } else { self.at.position - from })
    }

    fn check(&mut self, until_position: u64) -> Result<(), ScanError> {
        let mut scanner = self.segment.scan(&self.lease.folder, self.at, BULK_BYTES)?;
        while let Some(header) = scanner.header()? {
            scanner.verify(Header(&header))?;
            scanner.skip(Header(&header));
            self.at = scanner.at();
            if self.at.position >= until_position {
                break;
            }
        }
        Ok(())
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
            let stand_in =
                BatchBuilder::placeholder(draft.end_offset()..end_offset, self.last_epoch).finish();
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
            if header.base_offset() < self.settled_below || header.end_offset() > self.missing_below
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
            self.salvage = Some((folder.keep_copy(start.offset, &**original, 0)?, start));
        }
        self.draft = Some(Draft::new(&self.lease, start.offset)?);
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
        // The damage may be in a length, so the next batch could start anywhere.
        for position in scanner.at().position + 1..end.position {
            scanner.seek(Mark { offset: self.settled_below, position });
            if let Some(header) = sound_header(&mut scanner)? {
                self.missing_below = Header(&header).base_offset();
                self.salvage = Some((file, scanner.at()));
                break;
            }
        }
        Ok(())
    }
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
