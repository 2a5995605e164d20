//! A disk's shared journal: one sync makes the small writes of many logs durable.
//!
//! An entry is a copy of bytes that are already in a segment's page cache. It is needed until that
//! segment is synced, and a start writes it back. It counts only while its log's folder has the
//! voucher that it names, so a log takes all its entries back by removing one empty file.

mod entry;
mod replay;

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use self::entry::Place;
use crate::disk::{self, Disk, File, Reserve};
use crate::log::JournalJob;
use crate::scan::BULK_BYTES;

const FOLDER: &str = ".journal";
/// The journal takes a sixteenth of its disk, up to this. It bounds what a start must replay.
const MOST_BYTES: u64 = 1 << 30;
const FILES: u64 = 16;

/// The journal of one data directory.
#[derive(Debug)]
pub struct Journal {
    disk: Arc<dyn Disk>,
    data_dir: PathBuf,
    next_voucher: AtomicU64,
    is_enabled: AtomicBool,
    /// It is full or has failed, until the next [`Journal::trim`].
    is_refusing: AtomicBool,
    bytes: AtomicU64,
    most_bytes: AtomicU64,
    files: Mutex<Files>,
}

#[derive(Debug, Default)]
struct Files {
    /// The oldest first.
    all: Vec<JournalFile>,
    /// The last of them, while it takes entries.
    active: Option<Arc<dyn File>>,
    next_number: u64,
}

#[derive(Debug)]
struct JournalFile {
    path: PathBuf,
    size: u64,
    holds: Hold,
}

/// Keeps one of the journal's files from being removed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hold(Arc<()>);

impl PartialEq for Hold {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Journal {
    /// Touches nothing yet. Vouchers are numbered from `random`, to differ from earlier processes'.
    pub fn new(disk: Arc<dyn Disk>, data_dir: &Path, random: u64) -> Self {
        Self {
            disk,
            data_dir: data_dir.into(),
            next_voucher: random.into(),
            is_enabled: false.into(),
            is_refusing: false.into(),
            bytes: 0.into(),
            most_bytes: MOST_BYTES.into(),
            files: Mutex::default(),
        }
    }

    /// Call it once no release that would overlook the journal can open the directory.
    pub fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    /// Whether [`Self::write`] is worth trying.
    pub fn is_open(&self) -> bool {
        self.is_enabled.load(Relaxed) && !self.is_refusing.load(Relaxed)
    }

    /// The room that its files take.
    pub fn size_bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Whether the logs that [need it](crate::Log::needs_journal) should be flushed now.
    pub fn wants_room(&self) -> bool {
        self.is_refusing.load(Relaxed) || self.size_bytes() > self.most_bytes.load(Relaxed) / 2
    }

    pub(crate) fn new_voucher(&self) -> u64 {
        self.next_voucher.fetch_add(1, Relaxed)
    }

    /// Makes the jobs' records durable, with one sync. It blocks. Give each job back to its log,
    /// whatever the result: some may be done and others not.
    pub fn write(&self, jobs: &mut [JournalJob]) -> io::Result<()> {
        let files = &mut *self.files.lock();
        self.write_to(files, jobs).inspect_err(|_| {
            // Later entries would follow a hole, and a second sync would not tell of it.
            files.active = None;
            self.is_refusing.store(true, Relaxed);
        })
    }

    fn write_to(&self, files: &mut Files, jobs: &mut [JournalJob]) -> io::Result<()> {
        let file = self.active_file(files)?;
        let last = files.all.last_mut().expect("the active file is listed");
        let (mut buffer, mut written) = (Vec::new(), Vec::new());
        for job in jobs {
            if self.size_bytes() >= self.most_bytes.load(Relaxed) {
                self.is_refusing.store(true, Relaxed);
                break;
            }
            // A segment that has just been cut or deleted must not fail the others.
            if push(&mut buffer, job).is_ok() {
                written.push(job);
            }
            if buffer.len() >= BULK_BYTES {
                self.append(&*file, last, &mut buffer)?;
            }
        }
        self.append(&*file, last, &mut buffer)?;
        file.sync()?;
        written.into_iter().for_each(|job| job.hold = Some(last.holds.clone()));
        Ok(())
    }

    fn append(
        &self,
        file: &dyn File,
        last: &mut JournalFile,
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        let (position, bytes) = (last.size, buffer.len() as u64);
        self.disk.admit(bytes, Reserve::Whole)?;
        last.size += bytes;
        self.bytes.fetch_add(bytes, Relaxed);
        file.write_at(&mut [IoSlice::new(buffer)], position)?;
        buffer.clear();
        Ok(())
    }

    fn active_file(&self, files: &mut Files) -> io::Result<Arc<dyn File>> {
        let has_room = |last: &JournalFile| last.size < self.most_bytes.load(Relaxed) / FILES;
        if let Some(file) = files.active.as_ref().filter(|_| files.all.last().is_some_and(has_room))
        {
            return Ok(file.clone());
        }
        let (disk, folder) = (&*self.disk, self.data_dir.join(FOLDER));
        self.most_bytes
            .store(MOST_BYTES.min(disk.space(&self.data_dir)?.total_bytes / 16), Relaxed);
        if files.next_number == 0 {
            disk.create_dir(&folder)?;
            disk.sync_dir(&self.data_dir)?;
        }
        let path = folder.join(format!("{:020}", files.next_number));
        files.next_number += 1;
        let file = disk.create(&path)?;
        files.all.push(JournalFile { path, size: 0, holds: Hold::default() });
        disk.sync_dir(&folder)?;
        Ok(files.active.insert(file).clone())
    }

    /// Removes the files that no log needs, and takes entries again if there is room. It blocks.
    pub fn trim(&self) -> io::Result<()> {
        let is_free = |file: &JournalFile| Arc::strong_count(&file.holds.0) == 1;
        let mut files = self.files.lock();
        if files.all.last().is_some_and(is_free) {
            files.active = None;
        }
        let free = Vec::from_iter(files.all.extract_if(.., |file| is_free(file)));
        drop(files);
        // A file that stays, or that a power cut brings back, only repeats what its segments hold.
        let mut result = Ok(());
        for file in free {
            self.bytes.fetch_sub(file.size, Relaxed);
            result = result.and(disk::if_present(self.disk.remove(&file.path)).map(drop));
        }
        self.is_refusing.store(self.size_bytes() >= self.most_bytes.load(Relaxed), Relaxed);
        result
    }
}

fn push(buffer: &mut Vec<u8>, job: &mut JournalJob) -> io::Result<()> {
    let segment = job.segment.get(&job.folder)?;
    let folder = job.folder.dir.file_name().and_then(|name| name.to_str());
    let place = Place {
        voucher: job.voucher.number,
        base_offset: job.voucher.base_offset,
        position: job.position,
        folder: folder.ok_or(io::ErrorKind::InvalidFilename)?,
    };
    entry::push(buffer, place, &*segment, job.len)
}
