//! Keeps a bounded number of files open.
//!
//! Logs hold weak handles and this holds the strong ones, so using an open file takes no shared lock,
//! and a file closes once it has been evicted and its last reader is done.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use evenkeel_log::disk::{Advice, File};
use parking_lot::Mutex;

use crate::activity::{Activity, CallKind};

#[derive(Debug)]
pub struct OpenFiles {
    most: usize,
    files: Mutex<Files>,
}

/// A path, and a number that tells its openings apart.
type Key = (Vec<u8>, u64);

#[derive(Debug, Default)]
struct Files {
    by_path: BTreeMap<Key, Arc<OpenFile>>,
    /// Eviction goes round, and last stopped here.
    hand: Key,
    opened: u64,
}

impl Files {
    fn evict(&mut self) -> Option<Arc<OpenFile>> {
        let round = || self.by_path.range(&self.hand..).chain(self.by_path.range(..&self.hand));
        let unused = round().find(|(_, file)| !file.used.swap(false, Relaxed));
        self.hand = unused.or_else(|| round().next())?.0.clone();
        self.by_path.remove(&self.hand)
    }
}

/// A file whose calls are counted.
#[derive(Debug)]
pub struct OpenFile {
    file: Arc<dyn File>,
    /// Earns the file a second chance at eviction.
    used: AtomicBool,
    activity: Arc<Activity>,
}

impl OpenFiles {
    /// Keeps at most `most` open, besides those in use.
    pub fn new(most: usize) -> Self {
        Self { most, files: Mutex::default() }
    }

    pub fn keep(&self, file: Arc<dyn File>, path: &Path, activity: Arc<Activity>) -> Arc<dyn File> {
        let file = Arc::new(OpenFile { file, used: false.into(), activity });
        let path = path.as_os_str().as_encoded_bytes().to_vec();
        let mut files = self.files.lock();
        let evicted = if files.by_path.len() >= self.most { files.evict() } else { None };
        files.opened += 1;
        let key = (path, files.opened);
        files.by_path.insert(key, file.clone());
        drop(files);
        drop(evicted);
        file
    }

    /// Lets go of the files at or under `path`, since an open file keeps its blocks. Closing one
    /// can be slow, so the caller drops them outside the lock.
    pub fn release(&self, path: &Path) -> Vec<Arc<OpenFile>> {
        let key = |suffix: &[u8]| ([path.as_os_str().as_encoded_bytes(), suffix].concat(), 0);
        let (mut files, mut released) = (self.files.lock(), Vec::new());
        // `0` is the byte after `/`.
        for range in [key(b"")..key(b"\0"), key(b"/")..key(b"0")] {
            released.extend(files.by_path.extract_if(range, |_, _| true).map(|(_, file)| file));
        }
        released
    }
}

impl OpenFile {
    fn touch(&self) -> &dyn File {
        self.used.store(true, Relaxed);
        &*self.file
    }
}

impl File for OpenFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        match self.touch().read_cached(buffer, position) {
            Some(cached) if cached == buffer.len() => Ok(()),
            Some(cached) => self.activity.run(CallKind::Read, || {
                self.file.read_at(&mut buffer[cached..], position + cached as u64)
            }),
            None => self.file.read_at(buffer, position),
        }
    }

    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        self.activity.run(CallKind::Change, || self.touch().write_at(parts, position))
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.activity.run(CallKind::Change, || self.file.truncate(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.activity.run(CallKind::Sync, || self.file.sync())
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.file.try_lock()
    }

    fn advise(&self, advice: Advice, position: u64, len: u64) {
        self.file.advise(advice, position, len);
    }

    fn is_cached(&self, position: u64) -> bool {
        self.file.is_cached(position)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.touch().fd()
    }
}
