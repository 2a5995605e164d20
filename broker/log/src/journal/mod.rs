//! A disk's shared journal: one sync makes the small writes of many logs durable.
//!
//! An entry is a copy of bytes that a segment has, or has yet to be given. It is needed until that
//! segment is synced, and a start writes it back.

mod entry;
mod replay;
mod vouchers;

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use self::entry::Place;
pub use self::replay::Restored;
use self::vouchers::Revocations;
pub(crate) use self::vouchers::Voucher;
use crate::deferred::Budget;
use crate::disk::{self, Advice, Barrier, Disk, File, Reserve};
use crate::log::JournalJob;
use crate::scan::BULK_BYTES;

const FOLDER: &str = ".journal";
/// The journal takes a sixteenth of its disk, up to this. It bounds what a start must replay.
const MOST_BYTES: u64 = 1 << 30;
const FILES: u64 = 16;
/// It leaves the page cache in pieces of this, which is as large as a page gets.
const FORGOTTEN_BYTES: u64 = 2 << 20;

/// The journal of one data directory.
#[derive(Debug)]
pub struct Journal {
    disk: Arc<dyn Disk>,
    data_dir: PathBuf,
    next_voucher: AtomicU64,
    is_enabled: AtomicBool,
    is_crowded: AtomicBool,
    /// It is full or has failed, until the next [`Journal::trim`].
    is_refusing: AtomicBool,
    bytes: AtomicU64,
    most_bytes: AtomicU64,
    files: Mutex<Files>,
    /// The files that no log needs, until their removal is durable. Held during a trim.
    spent: Mutex<Vec<JournalFile>>,
    revocations: Revocations,
    /// The segments that the disk has had no room to restore, by folder.
    unrestored: Mutex<replay::Unrestored>,
    pub(crate) budget: Budget,
    /// `None` once it has failed: it would not tell of the same lost writes again.
    barrier: Mutex<Option<Box<dyn Barrier>>>,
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
    number: u64,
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
    /// Changes nothing yet. Vouchers are numbered from `random`, to differ from earlier processes'.
    pub fn new(disk: Arc<dyn Disk>, data_dir: &Path, random: u64) -> Self {
        Self {
            barrier: disk.barrier(data_dir).into(),
            revocations: Revocations::new(&data_dir.join(FOLDER)),
            disk,
            data_dir: data_dir.into(),
            next_voucher: random.into(),
            is_enabled: false.into(),
            is_crowded: false.into(),
            is_refusing: false.into(),
            bytes: 0.into(),
            most_bytes: MOST_BYTES.into(),
            files: Mutex::default(),
            spent: Mutex::default(),
            unrestored: Mutex::default(),
            budget: Budget::default(),
        }
    }

    /// Call it once no release that would overlook the journal can open the directory.
    pub fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    /// Lets appends that it will hold be deferred, in this much memory.
    pub fn set_memory(&self, bytes: u64) {
        self.budget.most_bytes.store(bytes, Relaxed);
    }

    /// Says whether so many logs are in use that they should share their syncs.
    pub fn set_crowded(&self, is_crowded: bool) {
        self.is_crowded.store(is_crowded, Relaxed);
    }

    /// Whether [`Self::write`] is wanted, and worth trying.
    pub fn is_wanted(&self) -> bool {
        self.is_enabled.load(Relaxed)
            && self.is_crowded.load(Relaxed)
            && !self.is_refusing.load(Relaxed)
    }

    /// The memory that deferred appends take.
    pub fn deferred_bytes(&self) -> u64 {
        self.budget.bytes.load(Relaxed)
    }

    /// The room that its files take.
    pub fn size_bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Whether the logs that [need it](crate::Log::needs_journal) should be flushed now.
    pub fn wants_room(&self) -> bool {
        self.is_refusing.load(Relaxed) || self.size_bytes() > self.most_bytes.load(Relaxed) / 2
    }

    pub(crate) fn voucher(&self, base_offset: i64) -> Arc<Voucher> {
        Voucher::new(self.next_voucher.fetch_add(1, Relaxed), base_offset).into()
    }

    /// Takes a voucher's entries back, as of the next [`Self::sync_revocations`].
    pub(crate) fn revoke(&self, voucher: &Voucher) {
        self.revocations.add(voucher);
    }

    /// Afterwards no start brings back a log that has been deleted. It blocks.
    pub fn sync_revocations(&self) -> io::Result<()> {
        let mut result = Ok(());
        if !self.revocations.are_durable() {
            self.disk.wait(&mut || result = self.revocations.sync(&*self.disk));
        }
        result
    }

    /// Whether [`Self::sync_disk`] is worth trying.
    pub fn can_sync_disk(&self) -> bool {
        self.barrier.try_lock().is_none_or(|barrier| barrier.is_some())
    }

    /// Makes every file of the disk durable. If it returns false, each must be synced by itself.
    pub fn sync_disk(&self) -> bool {
        let mut barrier = self.barrier.lock();
        if let Some(Err(error)) = barrier.as_ref().map(|it| it.sync()) {
            tracing::warn!(%error, "can't sync the whole disk, so each log is synced by itself");
            *barrier = None;
        }
        barrier.is_some()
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
        if jobs.iter().any(|job| job.founds) {
            // An earlier log of the same name must come back neither from its entries nor its folder.
            self.sync_revocations()?;
            self.disk.sync_dir(&self.data_dir)?;
        }
        let file = self.active_file(files)?;
        let last = files.all.last_mut().expect("the active file is listed");
        let (bytes, began_at) = (jobs.iter().map(|job| job.len).sum::<usize>(), last.size);
        let (mut buffer, mut written) = (Vec::with_capacity(bytes.min(2 * BULK_BYTES)), Vec::new());
        for job in jobs {
            if self.size_bytes() >= self.most_bytes.load(Relaxed) {
                self.is_refusing.store(true, Relaxed);
                break;
            }
            // A segment that has just been cut or deleted must not fail the others.
            if job.voucher.enter(last.number) && push(&mut buffer, job).is_ok() {
                written.push(job);
            }
            if buffer.len() >= BULK_BYTES {
                self.append(&*file, last, &mut buffer)?;
            }
        }
        self.append(&*file, last, &mut buffer)?;
        file.sync()?;
        // Only a start reads it. Its last pages stay, as the next write goes on in them.
        let [from, to] = [began_at, last.size].map(|at| at - at % FORGOTTEN_BYTES);
        file.advise(Advice::WontRead, from, to - from);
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
        let number = files.next_number;
        let file = disk.create(&self.path(number))?;
        files.next_number += 1;
        files.all.push(JournalFile { number, size: 0, holds: Hold::default() });
        disk.sync_dir(&folder)?;
        Ok(files.active.insert(file).clone())
    }

    fn path(&self, number: u64) -> PathBuf {
        self.data_dir.join(FOLDER).join(format!("{number:020}"))
    }

    /// Removes the files that no log needs, and takes entries again if there is room. It blocks.
    pub fn trim(&self) -> io::Result<()> {
        let removed = self.remove_spent().and_then(|()| self.sync_revocations());
        // What is deferred is written before another program can take the last of the room.
        let deferred = self.deferred_bytes();
        let is_full = self.size_bytes() >= self.most_bytes.load(Relaxed)
            || deferred > 0 && self.disk.admit(deferred, Reserve::Whole).is_err();
        self.is_refusing.store(is_full, Relaxed);
        removed
    }

    fn remove_spent(&self) -> io::Result<()> {
        let is_free = |file: &JournalFile| Arc::strong_count(&file.holds.0) == 1;
        let (mut spent, mut files) = (self.spent.lock(), self.files.lock());
        let last = files.all.last().map(|file| file.number);
        spent.extend(files.all.extract_if(.., |file| is_free(file)));
        if files.all.last().map(|file| file.number) != last {
            files.active = None;
        }
        let first_file = files.all.first().map_or(files.next_number, |file| file.number);
        drop(files);
        // A file that stays, or that a power cut brings back, only repeats what its segments hold.
        for file in spent.iter() {
            disk::if_present(self.disk.remove(&self.path(file.number)))?;
        }
        if !spent.is_empty() {
            self.disk.sync_dir(&self.data_dir.join(FOLDER))?;
        }
        self.bytes.fetch_sub(spent.drain(..).map(|file| file.size).sum(), Relaxed);
        self.revocations.trim(&*self.disk, first_file)
    }
}

fn push(buffer: &mut Vec<u8>, job: &mut JournalJob) -> io::Result<()> {
    let range = job.position..job.position + job.len as u64;
    let (segment, _) = job.folder.view(&mut job.segment, range)?;
    let folder = job.folder.dir.file_name().and_then(|name| name.to_str());
    let place = Place {
        voucher: job.voucher.number,
        base_offset: job.voucher.base_offset,
        position: job.position,
        folder: folder.ok_or(io::ErrorKind::InvalidFilename)?,
        founds: job.founds.then_some(job.folder.topic_id),
    };
    entry::push(buffer, place, &*segment, job.len)
}
