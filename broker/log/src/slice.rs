//! What a read returns: a place in a file, to be sent without copying.

use std::io::{self, IoSlice};
use std::sync::Arc;

use crate::batch::{Batch, Header, batches};
use crate::disk::{Advice, File};
use crate::folder::{Folder, Report};
use crate::scan::{BULK_BYTES, ScanError, Scanner};
use crate::segment::Mark;

const PAGE_BYTES: u64 = 4096;
/// The kernel caps each hint at about its read-ahead window.
const PREFETCH_BYTES: u64 = 128 << 10;

/// One or more whole batches in a file. It stays readable if their segment is deleted.
#[derive(Clone, Debug)]
pub struct Slice {
    pub file: Arc<dyn File>,
    pub position: u64,
    pub len: usize,
    /// Where to read next.
    pub next_offset: i64,
    /// Whether the bytes were written so lately that sending them won't wait for the disk.
    pub recent: bool,
    /// The memory that it keeps from being freed, as some of it is yet to reach its file.
    pub held_bytes: usize,
    /// Whether this process has written or checked the bytes.
    pub(crate) is_verified: bool,
    /// For bytes of a log: whom to tell if they are bad.
    pub(crate) origin: Option<(Arc<Folder>, Report)>,
}

impl Slice {
    /// Bytes that come from no log, and have been checked.
    pub fn in_memory(bytes: Vec<u8>, next_offset: i64) -> Self {
        let (len, held_bytes) = (bytes.len(), bytes.capacity());
        let file = Arc::new(InMemory(bytes));
        Self {
            file,
            position: 0,
            len,
            next_offset,
            recent: true,
            held_bytes,
            is_verified: true,
            origin: None,
        }
    }

    /// Copies the batches over `buffer`, which must be as long, and checks each of them, whoever wrote
    /// it. If one is bad this fails, and the log serves only what lies before it from then on.
    pub fn read_checked(&self, buffer: &mut [u8]) -> io::Result<()> {
        let first_offset = self.origin.as_ref().map_or(0, |(_, report)| report.at.offset);
        let advance = |(offset, len), batch: Result<Batch<'_>, _>| {
            let Batch { header, .. } = batch.ok().filter(|batch| batch.verify().is_ok())?;
            (header.base_offset() >= offset).then_some((header.end_offset(), len + header.size()))
        };
        let read = self.file.read_at(buffer, self.position).ok();
        match read.and_then(|()| batches(buffer).try_fold((first_offset, 0), advance)) {
            Some((offset, len)) if offset <= self.next_offset && len == self.len => Ok(()),
            _ => self.find_damage().and(Err(io::Error::other("a log changed while it was read"))),
        }
    }

    /// Copies the batches into memory.
    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        self.verify()?;
        let mut bytes = vec![0; self.len];
        self.file.read_at(&mut bytes, self.position)?;
        Ok(bytes)
    }

    /// Whether it can be sent as it is. If not, call [`Slice::read_ahead`] first, on a thread that
    /// may block.
    pub fn is_ready(&self) -> bool {
        // A miss a slice further on starts the read-ahead while there is still time.
        let mut probes = self.probes().chain([self.position + 2 * self.len as u64 - 1]);
        self.recent || self.is_verified && probes.all(|at| self.file.is_cached(at))
    }

    /// Waits until the batches are in the page cache, and asks for as many again.
    ///
    /// Batches from before this process started are checked too. If one is bad this fails, and the
    /// log serves only what lies before it from then on.
    pub fn read_ahead(&self) -> io::Result<()> {
        let (start, end) = (self.position, self.position + self.len as u64);
        for position in (start..end + self.len as u64 + PAGE_BYTES).step_by(PREFETCH_BYTES as usize)
        {
            self.file.advise(Advice::WillRead, position, PREFETCH_BYTES);
        }
        if !self.is_verified {
            return self.verify();
        }
        self.probes().try_for_each(|position| self.file.read_at(&mut [0], position))
    }

    /// A position in each stretch that the kernel reads as one.
    fn probes(&self) -> impl Iterator<Item = u64> {
        let end = self.position + self.len as u64;
        (self.position..end).step_by(PREFETCH_BYTES as usize).chain([end - 1])
    }

    fn verify(&self) -> io::Result<()> {
        if self.is_verified { Ok(()) } else { self.find_damage() }
    }

    fn find_damage(&self) -> io::Result<()> {
        let Some((folder, report)) = &self.origin else { return Ok(()) };
        let end = Mark { offset: self.next_offset, position: self.position + self.len as u64 };
        let result = verify_all(&mut Scanner::new(self.file.clone(), report.at, end, BULK_BYTES));
        if let Err(ScanError::Bad(at)) = result {
            *folder.reported.lock() = Some(Report { at, ..*report });
        }
        Ok(result?)
    }
}

pub(crate) fn verify_all(scanner: &mut Scanner) -> Result<(), ScanError> {
    while let Some(header) = scanner.header()? {
        scanner.verify(Header(&header))?;
        scanner.skip(Header(&header));
    }
    Ok(())
}

/// Bytes that can only be read.
#[derive(Debug)]
struct InMemory(Vec<u8>);

impl File for InMemory {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.0.get(position as usize..).unwrap_or_default(), buffer)
    }

    fn write_at(&self, _: &mut [IoSlice<'_>], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn contents(&self) -> Option<&[u8]> {
        Some(&self.0)
    }
}
