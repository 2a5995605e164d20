//! What a read returns: a place in a file, to be sent without copying.

use std::io;
use std::sync::Arc;

use crate::batch::Header;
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
    /// For bytes that this process has neither written nor checked: whom to tell if they are bad.
    pub(crate) unverified: Option<(Arc<Folder>, Report)>,
}

impl Slice {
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
        self.recent || self.unverified.is_none() && probes.all(|at| self.file.is_cached(at))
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
        if self.unverified.is_some() {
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
        let Some((folder, report)) = &self.unverified else { return Ok(()) };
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
