//! The operating system's files.

use std::fs::{self, TryLockError};
use std::io::{self, IoSlice, IoSliceMut};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fadvise, fallocate};
use rustix::io::{Errno, ReadWriteFlags};

use super::{Advice, Barrier, Disk, Entry, File, Space, if_present};

/// The real file system. Its errors name their paths.
#[derive(Debug)]
pub struct OsDisk;

#[derive(Debug)]
struct OsFile {
    file: fs::File,
    path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {error}", path.display())]
struct PathError {
    path: PathBuf,
    error: io::Error,
}

fn at<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), PathError { path: path.into(), error }))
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
    let wrapped = error.get_ref().and_then(|inner| inner.downcast_ref::<PathError>());
    let errno = Errno::from_io_error(wrapped.map_or(error, |it| &it.error));
    errno.is_some_and(|errno| FAULTS.contains(&errno))
}

fn open(path: &Path, create: bool) -> io::Result<Arc<dyn File>> {
    let file =
        fs::File::options().read(true).write(true).create(create).truncate(create).open(path);
    Ok(Arc::new(OsFile { file: at(path, file)?, path: path.into() }))
}

fn list(dir: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        // Most file systems name the type in the directory, which saves reading each folder's inode.
        let Some(kind) = if_present(entry.file_type())? else { continue };
        if kind.is_dir() {
            entries.push(Entry { name, size: None });
            continue;
        }
        let metadata =
            if kind.is_symlink() { fs::metadata(entry.path()) } else { entry.metadata() };
        let Some(metadata) = if_present(metadata)? else { continue };
        entries.push(Entry { name, size: (!metadata.is_dir()).then_some(metadata.len()) });
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

impl Disk for OsDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        at(path, fs::create_dir_all(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        at(dir, list(dir))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        open(path, false)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        open(path, true)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        at(from, fs::rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        at(path, if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        at(dir, fs::File::open(dir).and_then(|dir| dir.sync_all()))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let stat = at(path, rustix::fs::statvfs(path).map_err(Into::into))?;
        Ok(Space {
            total_bytes: stat.f_blocks.saturating_mul(stat.f_frsize),
            usable_bytes: stat.f_bavail.saturating_mul(stat.f_frsize),
        })
    }

    fn barrier(&self, dir: &Path) -> Option<Box<dyn Barrier>> {
        super::syncfs::open(dir)
    }
}

impl OsFile {
    fn read_without_waiting(&self, buffer: &mut [u8], position: u64) -> Result<usize, Errno> {
        let whole = &mut [IoSliceMut::new(buffer)];
        rustix::io::preadv2(&self.file, whole, position, ReadWriteFlags::NOWAIT)
    }
}

impl File for OsFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    fn read_cached(&self, buffer: &mut [u8], position: u64) -> Option<usize> {
        match self.read_without_waiting(buffer, position) {
            Err(Errno::AGAIN) => Some(0),
            other => other.ok(),
        }
    }

    fn write_at(&self, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            match rustix::io::pwritev(&self.file, parts, position) {
                Ok(0) => return at(&self.path, Err(io::ErrorKind::WriteZero.into())),
                Ok(written) => {
                    position += written as u64;
                    IoSlice::advance_slices(&mut parts, written);
                }
                Err(Errno::INTR) => {}
                Err(error) => return at(&self.path, Err(error.into())),
            }
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        at(&self.path, self.file.set_len(size))
    }

    fn sync(&self) -> io::Result<()> {
        at(&self.path, self.file.sync_data())
    }

    fn try_lock(&self) -> io::Result<bool> {
        match self.file.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn advise(&self, advice: Advice, position: u64, len: u64) {
        let Some(len) = NonZeroU64::new(len) else { return };
        let hint = |hint| fadvise(&self.file, position, Some(len), hint);
        // The read or write that follows reports any error.
        let _ = match advice {
            Advice::WillRead => hint(rustix::fs::Advice::WillNeed),
            Advice::WontRead => hint(rustix::fs::Advice::DontNeed),
            Advice::WillWrite => {
                fallocate(&self.file, FallocateFlags::KEEP_SIZE, position, len.get())
            }
        };
    }

    fn is_cached(&self, position: u64) -> bool {
        self.read_without_waiting(&mut [0], position).is_ok()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
