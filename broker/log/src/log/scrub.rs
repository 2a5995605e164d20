//! Finding damaged segments before a reader does.

use std::io;
use std::ops::Range;

use super::Log;
use super::draft::Lease;
use crate::batch::Header;
use crate::scan::{BULK_BYTES, ScanError};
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

impl Log {
    /// Whether damage is known, or a reader has reported some.
    pub fn is_suspect(&self) -> bool {
        self.folder.reported.lock().is_some() || self.has_damage()
    }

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
        if self.lease_is_valid(&scrub.lease)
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
