//! Walking over the batches in a file, in bounded memory.

use std::io;
use std::sync::Arc;

use crate::batch::{Batch, HEADER_BYTES, Header, field};
use crate::disk::File;
use crate::segment::Mark;

/// Enough to cross the gap between two index entries in one read.
pub(crate) const SEEK_BYTES: usize = 4096 + 2 * HEADER_BYTES;
/// For reading whole batches.
pub(crate) const BULK_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) enum ScanError {
    /// What starts here is no valid batch. Everything before it is.
    Bad(Mark),
    Io(io::Error),
}

impl From<io::Error> for ScanError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<ScanError> for io::Error {
    fn from(error: ScanError) -> Self {
        match error {
            ScanError::Io(error) => error,
            ScanError::Bad(at) => crate::ReadError::Damaged { offset: at.offset }.into(),
        }
    }
}

/// A cursor that rests on the start of a batch.
pub(crate) struct Scanner {
    file: Arc<dyn File>,
    /// The current batch's position, and the lowest offset that it may start at.
    at: Mark,
    /// Where the batches must end.
    end: Mark,
    read_bytes: usize,
    buffer: Vec<u8>,
    buffer_position: u64,
}

impl Scanner {
    pub fn new(file: Arc<dyn File>, at: Mark, end: Mark, read_bytes: usize) -> Self {
        Self { file, at, end, read_bytes, buffer: Vec::new(), buffer_position: 0 }
    }

    pub fn at(&self) -> Mark {
        self.at
    }

    pub fn seek(&mut self, to: Mark) {
        self.at = to;
    }

    /// A copy of the current header, or `None` at the end.
    pub fn header(&mut self) -> Result<Option<[u8; HEADER_BYTES]>, ScanError> {
        let (at, end) = (self.at, self.end);
        if at.position == end.position {
            return Ok(None);
        }
        let header = Header::parse(self.bytes(at.position, HEADER_BYTES)?).ok().filter(|header| {
            at.position + header.size() as u64 <= end.position
                && header.base_offset() >= at.offset
                && header.last_offset_delta() >= 0
                && header.last_offset() < end.offset
        });
        header.map(|header| Some(*header.0)).ok_or(ScanError::Bad(at))
    }

    /// Moves past the current batch.
    pub fn skip(&mut self, header: Header<'_>) {
        self.at =
            Mark { offset: header.end_offset(), position: self.at.position + header.size() as u64 };
    }

    /// Checks the current batch's CRC a piece at a time, since a damaged length may be huge.
    pub fn verify(&mut self, header: Header<'_>) -> Result<(), ScanError> {
        let mut crc = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        for from in (field::ATTRIBUTES..header.size()).step_by(BULK_BYTES) {
            let count = BULK_BYTES.min(header.size() - from);
            crc.update(self.bytes(self.at.position + from as u64, count)?);
        }
        if crc.finalize() as u32 != header.crc() || self.is_displaced(header)? {
            return Err(ScanError::Bad(self.at));
        }
        Ok(())
    }

    /// The CRC doesn't cover the base offset. One that has grown leaves a gap before the batch, as
    /// compaction does, but also overlaps the next batch.
    fn is_displaced(&mut self, header: Header<'_>) -> Result<bool, ScanError> {
        let (at, next) = (self.at, self.at.position + header.size() as u64);
        if header.base_offset() == at.offset || next + HEADER_BYTES as u64 > self.end.position {
            return Ok(false);
        }
        let lowest = at.offset + i64::from(header.last_offset_delta()) + 1;
        let next = Header::parse(self.bytes(next, HEADER_BYTES)?);
        Ok(next.is_ok_and(|next| (lowest..header.end_offset()).contains(&next.base_offset())))
    }

    /// The whole current batch, verified.
    pub fn batch(&mut self, header: Header<'_>) -> Result<Batch<'_>, ScanError> {
        self.verify(header)?;
        let at = self.at;
        Batch::parse(self.bytes(at.position, header.size())?).map_err(|_| ScanError::Bad(at))
    }

    fn bytes(&mut self, position: u64, count: usize) -> Result<&[u8], ScanError> {
        let buffered = self.buffer_position..self.buffer_position + self.buffer.len() as u64;
        if position < buffered.start || position + count as u64 > buffered.end {
            let available = self.end.position.saturating_sub(position) as usize;
            if count > available {
                return Err(ScanError::Bad(self.at));
            }
            self.buffer.resize(count.max(self.read_bytes).min(available), 0);
            self.buffer_position = position;
            if let Err(error) = self.file.read_at(&mut self.buffer, position) {
                self.buffer.clear();
                return Err(self.classify(error));
            }
        }
        Ok(&self.buffer[(position - self.buffer_position) as usize..][..count])
    }

    /// A file that is too short, or a sector that the device can't read, is damage too.
    fn classify(&self, error: io::Error) -> ScanError {
        let unreadable = error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error());
        if unreadable || error.kind() == io::ErrorKind::UnexpectedEof {
            return ScanError::Bad(self.at);
        }
        ScanError::Io(error)
    }
}
