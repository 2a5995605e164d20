//! A sorted file of fixed-size entries, the newest of which wait in memory.

use std::io::{self, IoSlice};

use crate::disk;
use crate::folder::{Folder, Handle};

/// Entries are written this many at a time, which keeps the index off the path of most appends.
const PENDING_ENTRIES: usize = 32;
/// Appends that are deferred leave them to the checkpoint, up to this many.
const MOST_PENDING_ENTRIES: usize = 4096;
/// A search reads the rest in one go once it is down to this many entries.
const BLOCK_ENTRIES: u32 = 256;

/// An index with entries of `N` bytes. Nothing in its file is trusted: callers check an entry
/// against the batch that it names.
#[derive(Clone, Debug)]
pub(crate) struct Index<const N: usize> {
    pub handle: Handle,
    written: u32,
    pending: Vec<[u8; N]>,
    /// Whether the file may hold more than `written` entries, or not exist.
    untidy: bool,
}

impl<const N: usize> Index<N> {
    pub fn new(handle: Handle, written: u32) -> Self {
        Self { handle, written, pending: Vec::new(), untidy: true }
    }

    pub fn written(&self) -> u32 {
        self.written
    }

    pub fn push(&mut self, entry: [u8; N]) {
        self.pending.push(entry);
    }

    pub fn is_due(&self, is_deferring: bool) -> bool {
        self.pending.len() >= if is_deferring { MOST_PENDING_ENTRIES } else { PENDING_ENTRIES }
    }

    /// Makes the file hold exactly the entries so far. It is made with the first.
    pub fn write(&mut self, folder: &Folder) -> io::Result<()> {
        if self.pending.is_empty() && !self.untidy {
            return Ok(());
        }
        let file = match disk::if_present(self.handle.get(folder))? {
            Some(file) => file,
            None if self.written == 0 && self.pending.is_empty() => {
                self.untidy = false;
                return Ok(());
            }
            None => self.handle.create(folder)?,
        };
        let position = u64::from(self.written) * N as u64;
        if std::mem::replace(&mut self.untidy, true) && file.size()? != position {
            file.truncate(position)?;
        }
        if !self.pending.is_empty() {
            file.write_at(&mut [IoSlice::new(self.pending.as_flattened())], position)?;
        }
        self.written += std::mem::take(&mut self.pending).len() as u32;
        self.untidy = false;
        Ok(())
    }

    /// The last entry for which `at_or_before` holds.
    pub fn floor(
        &mut self,
        folder: &Folder,
        at_or_before: impl Fn(&[u8; N]) -> bool,
    ) -> io::Result<Option<[u8; N]>> {
        let last_of = |entries: &[[u8; N]]| {
            entries[..entries.partition_point(&at_or_before)].last().copied().filter(&at_or_before)
        };
        let pending = last_of(&self.pending);
        if pending.is_some() || self.written == 0 {
            return Ok(pending);
        }
        let file = self.handle.get(folder)?;
        let (mut low, mut high) = (0, self.written);
        while high - low > BLOCK_ENTRIES {
            let (middle, mut entry) = (low.midpoint(high), [0; N]);
            file.read_at(&mut entry, u64::from(middle) * N as u64)?;
            *(if at_or_before(&entry) { &mut low } else { &mut high }) = middle;
        }
        let block = &mut [[0; N]; BLOCK_ENTRIES as usize][..(high - low) as usize];
        file.read_at(block.as_flattened_mut(), u64::from(low) * N as u64)?;
        Ok(last_of(block))
    }
}
