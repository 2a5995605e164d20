//! Counts the calls that may wait for the device, so that a disk that fails or hangs is noticed.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use evenkeel_log::disk::{is_fault, is_full};
use parking_lot::Mutex;

/// What has been asked of one disk.
#[derive(Debug, Default)]
pub struct Activity {
    /// By [`CallKind`]. A frozen file system still syncs, and a hung device still takes writes into
    /// the page cache, so calls of one kind say nothing about another.
    counts: [Count; 3],
    failure: Mutex<Option<String>>,
    ran_out: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Read,
    Change,
    Sync,
}

#[derive(Debug, Default)]
struct Count {
    waiting: AtomicU64,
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

/// Counts as a call under way, until it is dropped.
pub struct Waiting<'a>(&'a Count);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

impl Activity {
    /// Reads, changes and syncs, in that order.
    pub fn calls(&self) -> [Calls; 3] {
        self.counts.each_ref().map(|count| Calls {
            waiting: count.waiting.load(Relaxed) > 0,
            ended: count.ended.load(Relaxed),
        })
    }

    /// Since the last call: the last error of the device or its file system, and whether a write
    /// found no room.
    pub fn take_errors(&self) -> (Option<String>, bool) {
        (self.failure.lock().take(), self.ran_out.swap(false, Relaxed))
    }

    pub fn waiting(&self, kind: CallKind) -> Waiting<'_> {
        let count = &self.counts[kind as usize];
        count.waiting.fetch_add(1, Relaxed);
        Waiting(count)
    }

    /// Makes a call, away from other tasks: even a write to the page cache may wait without end.
    pub fn run<T>(&self, kind: CallKind, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let result = evenkeel_host::block_in_place(|| {
            let waiting = self.waiting(kind);
            let result = call();
            waiting.0.ended.fetch_add(1, Relaxed);
            result
        });
        // A sector that can't be read is damage to one segment, which is repaired in place.
        match result.as_ref().err().filter(|_| kind != CallKind::Read) {
            Some(error) if is_fault(error) => *self.failure.lock() = Some(error.to_string()),
            Some(error) if is_full(error) => self.ran_out.store(true, Relaxed),
            _ => {}
        }
        result
    }
}
