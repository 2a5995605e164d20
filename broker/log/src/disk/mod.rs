//! The file system, behind a trait so that tests and the simulation can cut its power.

mod os;
mod syncfs;

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

pub use os::{OsDisk, is_fault};

/// The directories and files that logs live in.
///
/// A write survives a power cut only after [`File::sync`], and a created, renamed or removed entry
/// only after [`Disk::sync_dir`] of its parent.
pub trait Disk: Debug + Send + Sync {
    /// Creates a directory, and any missing parents.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The entries of a directory, sorted by name.
    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>>;
    /// Opens a file for reading and writing. The disk may keep it open for a while after the caller
    /// has let go, so that a [`std::sync::Weak`] handle serves as a cache.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Like [`Disk::open`], but creates the file or empties it.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Renames an entry within its directory, replacing any file of that name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file, or a directory with all that it holds. Open handles stay readable.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// The room on the file system that holds `path`.
    fn space(&self, path: &Path) -> io::Result<Space>;
    /// Fails with [`io::ErrorKind::StorageFull`] unless `bytes` of new records would leave `keep` of
    /// the reserve free. A bare file system has no reserve.
    fn admit(&self, _bytes: u64, _keep: Reserve) -> io::Result<()> {
        Ok(())
    }
    /// Has [`Disk::admit`] count `bytes` more as taken, for a write that is yet to come; or fewer.
    fn promise(&self, _bytes: i64) {}
    /// A way to sync the whole file system that holds `dir`, if there is one that can be trusted.
    fn barrier(&self, _dir: &Path) -> Option<Box<dyn Barrier>> {
        None
    }
    /// Runs `wait`, which lasts as long as another thread's call to this disk.
    fn wait(&self, wait: &mut dyn FnMut()) {
        wait();
    }
}

/// Syncs a whole file system.
pub trait Barrier: Debug + Send {
    /// Makes all files and directories durable. It fails once if any write has failed since it was
    /// made, whoever else was told of that.
    fn sync(&self) -> io::Result<()>;
}

/// A share, in quarters, of the free space that is kept for metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// What producers' records leave free.
    Whole = 4,
    /// What compaction leaves, since it needs room to make room.
    ThreeQuarters = 3,
    /// What the internal topics leave.
    Half = 2,
}

impl Reserve {
    /// This share of a reserve of `bytes`.
    pub fn of(self, bytes: u64) -> u64 {
        bytes / 4 * self as u64
    }
}

/// An open file. It stays valid when its name is removed or replaced.
pub trait File: Debug + Send + Sync {
    /// Fills `buffer`, or fails with [`io::ErrorKind::UnexpectedEof`].
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Reads as far as the page cache has the bytes, and says how many that was. `None` if the file
    /// system can't tell.
    fn read_cached(&self, _buffer: &mut [u8], _position: u64) -> Option<usize> {
        None
    }
    /// Writes all of `parts`. After a failure, some of the bytes may have been written.
    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()>;
    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Cuts the file to `size` bytes.
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Makes the contents durable.
    fn sync(&self) -> io::Result<()>;
    /// Takes the lock that keeps other processes out, until the file closes. `false` if one has it.
    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }
    /// Says what will become of a range. The file system may ignore it.
    fn advise(&self, _advice: Advice, _position: u64, _len: u64) {}
    /// Whether reading at `position` is known not to wait for the device. Past the end, it doesn't.
    fn is_cached(&self, _position: u64) -> bool {
        false
    }
    /// All its bytes, if it is only in memory.
    fn contents(&self) -> Option<&[u8]> {
        None
    }
    /// The descriptor, for `sendfile`, if this is a real file.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// What will become of a range of a file.
#[derive(Clone, Copy, Debug)]
pub enum Advice {
    WillRead,
    WontRead,
    /// Its blocks are claimed now, with no change to the file's length.
    WillWrite,
}

/// One entry of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    /// The length of a file; `None` for a directory.
    pub size: Option<u64>,
}

/// The size of a file system, and what is left of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// A file's contents; `None` if it doesn't exist.
pub fn read_all(disk: &dyn Disk, path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = if_present(disk.open(path))? else { return Ok(None) };
    let mut bytes = vec![0; file.size()? as usize];
    file.read_at(&mut bytes, 0)?;
    Ok(Some(bytes))
}

pub(crate) fn write_new(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> io::Result<Arc<dyn File>> {
    let file = disk.create(path)?;
    file.write_at(&mut [IoSlice::new(bytes)], 0)?;
    Ok(file)
}

/// Durably gives `path` new contents. A crash leaves the old ones or the new, never a mixture.
pub fn replace(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = draft_of(path);
    write_new(disk, &draft, bytes)?.sync()?;
    disk.rename(&draft, path)?;
    path.parent().map_or(Ok(()), |dir| disk.sync_dir(dir))
}

pub(crate) fn draft_of(path: &Path) -> std::path::PathBuf {
    path.with_added_extension("draft")
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether a write failed for lack of room.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
