//! Counts the calls that may wait for the device, so that a disk that fails or hangs is noticed.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::io::Errno;

/// Runs a call that may wait for the device.
pub type Wait = fn(&mut dyn FnMut());

/// What has been asked of one disk.
#[derive(Debug)]
pub struct Activity {
    wait: Wait,
    /// By [`Kind`]. A frozen file system still syncs, and a hung device still takes writes into the
    /// page cache, so calls of one kind say nothing about another.
    counts: [Count; 3],
    failure: Mutex<Option<String>>,
    ran_out: AtomicBool,
    refusing: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Read,
    Change,
    Sync,
}

#[derive(Debug, Default)]
struct Count {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// The calls of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Calls {
    /// Whether any is under way.
    pub waiting: bool,
    /// How many have returned.
    pub ended: u64,
}

impl Activity {
    pub(super) fn new(wait: Wait) -> Self {
        let (counts, failure, ran_out, refusing) = Default::default();
        Self { wait, counts, failure, ran_out, refusing }
    }

    /// Reads, changes and syncs, in that order.
    pub fn calls(&self) -> [Calls; 3] {
        self.counts.each_ref().map(|count| {
            let ended = count.ended.load(Relaxed);
            Calls { waiting: count.begun.load(Relaxed) > ended, ended }
        })
    }

    /// Since the last call: the last error of the device or its file system, and whether a write
    /// found no room.
    pub fn take_errors(&self) -> (Option<String>, bool) {
        (self.failure.lock().take(), self.ran_out.swap(false, Relaxed))
    }

    /// Has new records refused at once, rather than wait for a disk that is known to be bad.
    pub fn refuse_records(&self, refusing: bool) {
        self.refusing.store(refusing, Relaxed);
    }

    pub(super) fn check_admitting(&self) -> io::Result<()> {
        if self.refusing.load(Relaxed) {
            return Err(io::Error::other("the disk has failed"));
        }
        Ok(())
    }

    pub(super) fn run<T>(&self, kind: Kind, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let count = &self.counts[kind as usize];
        let (mut call, mut result) = (Some(call), None);
        (self.wait)(&mut || {
            count.begun.fetch_add(1, Relaxed);
            result = call.take().map(|call| call());
            count.ended.fetch_add(1, Relaxed);
        });
        let result = result.expect("`wait` makes the call once");
        // A sector that can't be read is damage to one segment, which is mended in place.
        match result.as_ref().err().filter(|_| kind != Kind::Read) {
            Some(error) if is_fault(error) => *self.failure.lock() = Some(error.to_string()),
            Some(error) if super::is_full(error) => self.ran_out.store(true, Relaxed),
            _ => {}
        }
        result
    }
}

/// Whether the device or its file system is to blame for an error, rather than one file.
pub fn is_fault(error: &io::Error) -> bool {
    const FAULTS: [Errno; 7] = [
        Errno::IO,
        Errno::ROFS,
        Errno::NODEV,
        Errno::NXIO,
        Errno::STALE,
        Errno::NOTCONN,
        Errno::UCLEAN,
    ];
    Errno::from_io_error(error).is_some_and(|errno| FAULTS.contains(&errno))
}
