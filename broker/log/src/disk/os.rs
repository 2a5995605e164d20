//! The real file system, with a bounded number of files kept open.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::Advice;
use rustix::io::{Errno, ReadWriteFlags};

use super::activity::{Activity, Kind, Wait};
use super::{Disk, Entry, File, Space, if_present};

/// Unless it is set, the reserve is a tenth of the file system, up to this.
const MAX_RESERVE_BYTES: u64 = 128 << 20;
/// How much may be appended before the free space is looked at again.
const MAX_ALLOWANCE_BYTES: u64 = 16 << 20;

/// The operating system's files.
///
/// Logs hold weak handles and this holds the strong ones, so using an open file takes no shared lock,
/// and a file closes once it has been evicted and its last reader is done.
#[derive(Debug)]
pub struct OsDisk {
    max_open_files: usize,
    activity: Arc<Activity>,
    open: Mutex<VecDeque<Arc<OsFile>>>,
    reserve_bytes: Mutex<Option<u64>>,
    allowance_bytes: AtomicU64,
}

#[derive(Debug)]
struct OsFile {
    file: fs::File,
    path: PathBuf,
    /// Earns the file a second chance at eviction.
    used: AtomicBool,
    activity: Arc<Activity>,
}

impl OsDisk {
    /// A disk that keeps at most `max_open_files` open, besides those in use.
    pub fn new(max_open_files: usize) -> Self {
        Self {
            max_open_files,
            activity: Arc::new(Activity::new(|call| call())),
            open: Mutex::default(),
            reserve_bytes: Mutex::default(),
            allowance_bytes: AtomicU64::new(0),
        }
    }

    /// Passes every call but a cached read through `wait`. An async caller can then hand its
    /// thread's other work elsewhere, since even a write to the page cache may wait without end.
    pub fn waiting_by(self, wait: Wait) -> Self {
        Self { activity: Arc::new(Activity::new(wait)), ..self }
    }

    /// What has been asked of this disk.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// The free space below which new records are refused.
    pub fn reserve(&self, space: Space) -> u64 {
        self.reserve_bytes.lock().unwrap_or(MAX_RESERVE_BYTES.min(space.total_bytes / 10))
    }

    fn keep(&self, path: &Path, create: bool) -> io::Result<Arc<dyn File>> {
        let file = self.activity.run(if create { Kind::Change } else { Kind::Read }, || {
            fs::File::options().read(true).write(true).create(create).truncate(create).open(path)
        });
        let file = file.map_err(|error| at(path, error))?;
        let file = Arc::new(OsFile {
            file,
            path: path.to_owned(),
            used: AtomicBool::new(false),
            activity: self.activity.clone(),
        });
        let mut open = self.open.lock();
        let mut evicted = None;
        if open.len() >= self.max_open_files {
            for _ in 0..open.len() {
                if !open[0].used.swap(false, Relaxed) {
                    break;
                }
                open.rotate_left(1);
            }
            evicted = open.pop_front();
        }
        open.push_back(file.clone());
        drop(open);
        drop(evicted);
        Ok(file)
    }

    /// Lets go of the files at or under `path`, since an open file keeps its blocks. Closing one
    /// can be slow, so the caller drops them outside the lock.
    fn release(&self, path: &Path) -> Vec<Arc<OsFile>> {
        let prefix = path.as_os_str().as_encoded_bytes();
        let mut released = Vec::new();
        self.open.lock().retain(|file| {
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

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn list(dir: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        let Some(metadata) = if_present(fs::metadata(entry.path()))? else { continue };
        entries.push(Entry { name, size: (!metadata.is_dir()).then_some(metadata.len()) });
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

/// What is left for records after `bytes` of them, if `reserve` stays free.
fn spare(space: Space, reserve: u64, bytes: u64) -> io::Result<u64> {
    space.usable_bytes.checked_sub(reserve.saturating_add(bytes)).ok_or_else(|| {
        let message = format!(
            "the disk is full: {} bytes are free, and {reserve} are reserved for metadata",
            space.usable_bytes
        );
        io::Error::new(io::ErrorKind::StorageFull, message)
    })
}

impl Disk for OsDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.activity
            .run(Kind::Change, || fs::create_dir_all(path))
            .map_err(|error| at(path, error))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        self.activity.run(Kind::Read, || list(dir)).map_err(|error| at(dir, error))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.keep(path, false)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.keep(path, true)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let _released = (self.release(from), self.release(to));
        self.activity.run(Kind::Change, || fs::rename(from, to)).map_err(|error| at(from, error))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        drop(self.release(path));
        let remove =
            || if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        self.activity.run(Kind::Change, remove).map_err(|error| at(path, error))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.activity
            .run(Kind::Sync, || fs::File::open(dir)?.sync_all())
            .map_err(|error| at(dir, error))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let stat = rustix::fs::statvfs(path).map_err(|error| at(path, error.into()))?;
        Ok(Space {
            total_bytes: stat.f_blocks.saturating_mul(stat.f_frsize),
            usable_bytes: stat.f_bavail.saturating_mul(stat.f_frsize),
        })
    }

    fn admit(&self, path: &Path, bytes: u64) -> io::Result<()> {
        self.activity.check_admitting()?;
        let spend = |left: u64| left.checked_sub(bytes);
        if self.allowance_bytes.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return Ok(());
        }
        let space = self.space(path)?;
        let spare = spare(space, self.reserve(space), bytes);
        // Half, because files grow by whole blocks and indexes grow too.
        let allowance = spare.as_ref().map_or(0, |spare| spare / 2);
        self.allowance_bytes.store(allowance.min(MAX_ALLOWANCE_BYTES), Relaxed);
        spare.map(drop)
    }

    fn admit_into_reserve(&self, path: &Path, bytes: u64, quarters: u64) -> io::Result<()> {
        self.activity.check_admitting()?;
        let space = self.space(path)?;
        spare(space, self.reserve(space) / 4 * quarters, bytes).map(drop)
    }

    fn set_reserve(&self, bytes: Option<u64>) {
        *self.reserve_bytes.lock() = bytes;
        self.allowance_bytes.store(0, Relaxed);
    }
}

impl OsFile {
    fn touch(&self) -> &fs::File {
        self.used.store(true, Relaxed);
        &self.file
    }

    fn advise(&self, position: u64, len: u64, advice: Advice) {
        if let Some(len) = NonZeroU64::new(len) {
            // Only a hint: a read that follows reports any error.
            let _ = rustix::fs::fadvise(&self.file, position, Some(len), advice);
        }
    }
}

impl File for OsFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let (file, whole) = (self.touch(), &mut [IoSliceMut::new(buffer)]);
        let cached = match rustix::io::preadv2(file, whole, position, ReadWriteFlags::NOWAIT) {
            Ok(count) if count == buffer.len() => return Ok(()),
            Ok(count) => count,
            Err(Errno::AGAIN) => 0,
            // This file system can't tell, or has an error to report.
            Err(_) => return file.read_exact_at(buffer, position),
        };
        let rest = || file.read_exact_at(&mut buffer[cached..], position + cached as u64);
        self.activity.run(Kind::Read, rest)
    }

    fn write_at(&self, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        let write = || {
            while !parts.is_empty() {
                match rustix::io::pwritev(self.touch(), parts, position) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(written) => {
                        position += written as u64;
                        IoSlice::advance_slices(&mut parts, written);
                    }
                    Err(Errno::INTR) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        };
        self.activity.run(Kind::Change, write).map_err(|error| at(&self.path, error))
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.activity
            .run(Kind::Change, || self.file.set_len(size))
            .map_err(|error| at(&self.path, error))
    }

    fn sync(&self) -> io::Result<()> {
        self.activity
            .run(Kind::Sync, || self.file.sync_data())
            .map_err(|error| at(&self.path, error))
    }

    fn prefetch(&self, position: u64, len: u64) {
        self.advise(position, len, Advice::WillNeed);
    }

    fn evict(&self, position: u64, len: u64) {
        self.advise(position, len, Advice::DontNeed);
    }

    fn is_cached(&self, position: u64) -> bool {
        let mut byte = [0];
        let buffers = &mut [IoSliceMut::new(&mut byte)];
        rustix::io::preadv2(&self.file, buffers, position, ReadWriteFlags::NOWAIT).is_ok()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.touch().as_fd())
    }
}
