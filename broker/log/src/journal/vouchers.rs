//! Taking entries back.
//!
//! Each entry names a voucher, which stands for one segment as long as that only grows. An empty
//! file revokes it. That takes no block, and damage to the journal can't hide it.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::disk::{self, Disk};

const SUFFIX: &str = ".revoked";

/// Lets the entries that name it be written into one segment.
#[derive(Debug)]
pub(crate) struct Voucher {
    pub number: u64,
    pub base_offset: i64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    is_revoked: bool,
    /// The number of the last of the journal's files that may name it.
    last_file: Option<u64>,
}

impl PartialEq for Voucher {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Voucher {
    pub(super) fn new(number: u64, base_offset: i64) -> Self {
        Self { number, base_offset, state: Mutex::default() }
    }

    /// Notes that an entry is about to be written to `file`, unless it is revoked.
    pub(super) fn enter(&self, file: u64) -> bool {
        let mut state = self.state.lock();
        state.last_file = Some(file);
        !state.is_revoked
    }
}

/// The revoked vouchers that the journal may still name, each with the last file that may.
#[derive(Debug)]
pub(super) struct Revocations {
    folder: PathBuf,
    /// Those that are not yet durable.
    pending: Mutex<Vec<(u64, u64)>>,
    /// Held across calls to the disk.
    stored: Mutex<Stored>,
}

#[derive(Debug, Default)]
struct Stored {
    vouchers: BTreeMap<u64, u64>,
    /// The journal's files below this are gone for good.
    first_file: u64,
}

impl Revocations {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), pending: Mutex::default(), stored: Mutex::default() }
    }

    /// The voucher that a file of this name revokes.
    pub fn parse(name: &str) -> Option<u64> {
        name.strip_suffix(SUFFIX)?.parse().ok()
    }

    pub fn add(&self, voucher: &Voucher) {
        let mut state = voucher.state.lock();
        if !std::mem::replace(&mut state.is_revoked, true) {
            self.pending.lock().extend(state.last_file.map(|file| (voucher.number, file)));
        }
    }

    /// Revokes a voucher of an earlier process.
    pub fn add_earlier(&self, number: u64, last_file: u64) {
        self.pending.lock().push((number, last_file));
    }

    /// Takes in the file of a revocation that an earlier process has left.
    pub fn adopt(&self, number: u64, last_file: u64) {
        self.stored.lock().vouchers.insert(number, last_file);
    }

    pub fn are_durable(&self) -> bool {
        self.pending.lock().is_empty()
    }

    /// Makes all so far durable. It blocks.
    pub fn sync(&self, disk: &dyn Disk) -> io::Result<()> {
        let mut stored = self.stored.lock();
        let (pending, first_file) = (self.pending.lock().clone(), stored.first_file);
        let needed = || pending.iter().filter(|(_, last_file)| *last_file >= first_file);
        for &(number, last_file) in needed() {
            if let Entry::Vacant(entry) = stored.vouchers.entry(number) {
                disk.create(&self.path(number))?;
                entry.insert(last_file);
            }
        }
        if needed().next().is_some() {
            disk.sync_dir(&self.folder)?;
        }
        self.pending.lock().drain(..pending.len());
        Ok(())
    }

    /// Removes those that only files below `first_file` named, which must be gone for good. It blocks.
    pub fn trim(&self, disk: &dyn Disk, first_file: u64) -> io::Result<()> {
        let mut stored = self.stored.lock();
        stored.first_file = first_file;
        let spent = Vec::from_iter(stored.vouchers.extract_if(.., |_, last| *last < first_file));
        drop(stored);
        let remove = |(number, _)| disk::if_present(disk.remove(&self.path(number))).map(drop);
        spent.into_iter().try_for_each(remove)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number}{SUFFIX}"))
    }
}
