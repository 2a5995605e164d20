//! Keeps a bounded number of files open.
//!
//! Logs hold weak handles and this holds the strong ones, so using an open file takes no shared lock,
//! and a file closes once it has been evicted and its last reader is done.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use evenkeel_log::disk::{Advice, File};
use parking_lot::Mutex;

use crate::activity::{Activity, CallKind};

#[derive(Debug)]
pub struct OpenFiles {
    most: usize,
    files: Mutex<VecDeque<Arc<OpenFile>>>,
}

/// A file whose calls are counted.
#[derive(Debug)]
pub struct OpenFile {
    file: Arc<dyn File>,
    path: PathBuf,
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
        let used = AtomicBool::new(false);
        let file = Arc::new(OpenFile { file, path: path.to_owned(), used, activity });
        let mut files = self.files.lock();
        let mut evicted = None;
        if files.len() >= self.most {
            for _ in 0..files.len() {
                if !files[0].used.swap(false, Relaxed) {
                    break;
                }
                files.rotate_left(1);
            }
            evicted = files.pop_front();
        }
        files.push_back(file.clone());
        drop(files);
        drop(evicted);
        file
    }

    /// Lets go of the files at or under `path`, since an open file keeps its blocks. Closing one
    /// can be slow, so the caller drops them outside the lock.
    pub fn release(&self, path: &Path) -> Vec<Arc<OpenFile>> {
        let prefix = path.as_os_str().as_encoded_bytes();
        let mut released = Vec::new();
        self.files.lock().retain(|file| {
            let rest = file.path.as_os_str().as_encoded_bytes().strip_prefix(prefix);
            let inside = matches!(rest, Some([] | [b'/', ..]));
            if inside {
                released.push(file.clone());
            }
            !inside
        });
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
