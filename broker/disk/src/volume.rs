//! The file system that holds a data directory, with all that is known of it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use evenkeel_host::ThreadPool;
use evenkeel_log::disk::{Barrier, Disk, Entry, File, Reserve, Space};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::activity::{Activity, CallKind};
use crate::health::{Health, Room};
use crate::open_files::OpenFiles;

/// Unless it is set, the reserve is a tenth of the file system, up to this.
const MAX_RESERVE_BYTES: u64 = 128 << 20;
/// How much may be appended before the free space is looked at again.
const MAX_ALLOWANCE_BYTES: u64 = 16 << 20;
/// A small sync is mostly waiting, and a file system commits several together.
const SYNCS_AT_ONCE: usize = 32;

/// The disk of one data directory.
#[derive(Debug)]
pub struct Volume {
    files: Arc<dyn Disk>,
    dir: PathBuf,
    open: OpenFiles,
    pub(crate) activity: Arc<Activity>,
    health: watch::Sender<Health>,
    /// Mirrors `health`, for appends.
    has_failed: AtomicBool,
    reserve_bytes: Mutex<Option<u64>>,
    allowance_bytes: AtomicU64,
    promised_bytes: AtomicI64,
    /// Syncs that writes wait for neither queue behind other blocking work nor crowd it out.
    sync_threads: ThreadPool,
}

impl Volume {
    /// Touches nothing yet. It keeps at most `most_open_files` open, besides those in use.
    pub fn new(files: Arc<dyn Disk>, dir: &Path, most_open_files: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            files,
            dir: dir.into(),
            open: OpenFiles::new(most_open_files),
            activity: Arc::default(),
            health: watch::Sender::default(),
            has_failed: AtomicBool::default(),
            reserve_bytes: Mutex::default(),
            allowance_bytes: AtomicU64::default(),
            promised_bytes: AtomicI64::default(),
            sync_threads: ThreadPool::new("flush", SYNCS_AT_ONCE)?,
        }))
    }

    /// The data directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Runs `job`, which syncs, on the calling thread. That must be one that may block.
    pub async fn sync_here<T>(&self, job: impl FnOnce() -> T) -> T {
        self.wait_for_device().await;
        let result = job();
        self.wait_for_device().await;
        result
    }

    /// Runs `job`, which syncs, on one of the runtime's threads for blocking.
    pub async fn sync_elsewhere<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.wait_for_device().await;
        evenkeel_host::spawn_blocking(job).await?
    }

    /// Gives `task` one of the threads that are kept for the syncs that writes wait for.
    pub fn spawn_sync(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.sync_threads.spawn(task);
    }

    async fn wait_for_device(&self) {
        let _waiting = self.activity.waiting(CallKind::Sync);
        evenkeel_host::wait_for_disk().await;
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Follows [`Self::health`].
    pub fn watch(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Whether any call to the disk, and any lock that is held across one, may never return.
    pub fn is_hung(&self) -> bool {
        self.has_failed.load(Relaxed) && self.health.borrow().is_hung()
    }

    pub(crate) fn set_health(&self, health: Health) {
        self.has_failed.store(health.failure.is_some(), Relaxed);
        self.health.send_replace(health);
    }

    /// The file system's size and free space, and whether it is full, as of now if it can be asked.
    pub fn usage(&self) -> Option<(Space, bool)> {
        let health = Some(self.health()).filter(|health| health.failure.is_none())?;
        let (space, room) = self.measure().ok()?;
        Some((space, room.is_full() || health.room == Room::Exhausted))
    }

    pub(crate) fn measure(&self) -> io::Result<(Space, Room)> {
        let space = self.unpromised_space()?;
        Ok((space, Room::of(space, self.reserve(space))))
    }

    fn unpromised_space(&self) -> io::Result<Space> {
        let (promised, space) = (self.promised_bytes.load(Relaxed), self.files.space(&self.dir)?);
        Ok(Space { usable_bytes: space.usable_bytes.saturating_sub_signed(promised), ..space })
    }

    /// Sets the free space below which new records are refused, or for `None` the default.
    pub fn set_reserve(&self, bytes: Option<u64>) {
        *self.reserve_bytes.lock() = bytes;
        self.allowance_bytes.store(0, Relaxed);
    }

    fn reserve(&self, space: Space) -> u64 {
        self.reserve_bytes.lock().unwrap_or(MAX_RESERVE_BYTES.min(space.total_bytes / 10))
    }
}

impl Disk for Volume {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.activity.run(CallKind::Change, || self.files.create_dir(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        self.activity.run(CallKind::Read, || self.files.list(dir))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let file = self.activity.run(CallKind::Read, || self.files.open(path))?;
        Ok(self.open.keep(file, path, self.activity.clone()))
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let file = self.activity.run(CallKind::Change, || self.files.create(path))?;
        Ok(self.open.keep(file, path, self.activity.clone()))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let _released = (self.open.release(from), self.open.release(to));
        self.activity.run(CallKind::Change, || self.files.rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        drop(self.open.release(path));
        self.activity.run(CallKind::Change, || self.files.remove(path))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.activity.run(CallKind::Sync, || self.files.sync_dir(dir))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        self.files.space(path)
    }

    fn barrier(&self, dir: &Path) -> Option<Box<dyn Barrier>> {
        Some(Box::new(CountedBarrier(self.files.barrier(dir)?, self.activity.clone())))
    }

    fn promise(&self, bytes: i64) {
        self.promised_bytes.fetch_add(bytes, Relaxed);
    }

    fn wait(&self, wait: &mut dyn FnMut()) {
        evenkeel_host::block_in_place(wait);
    }

    fn admit(&self, bytes: u64, keep: Reserve) -> io::Result<()> {
        // At once, rather than after a wait for a disk that is known to be bad.
        if self.has_failed.load(Relaxed) {
            return Err(io::Error::other("the disk has failed"));
        }
        let spend = |left: u64| left.checked_sub(bytes);
        if self.allowance_bytes.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return Ok(());
        }
        let space = self.unpromised_space()?;
        let reserve = self.reserve(space);
        // Half, because files grow by whole blocks and indexes grow too.
        let allowance = space.usable_bytes.saturating_sub(reserve.saturating_add(bytes)) / 2;
        self.allowance_bytes.store(allowance.min(MAX_ALLOWANCE_BYTES), Relaxed);
        let (free, kept) = (space.usable_bytes, keep.of(reserve));
        if free < kept.saturating_add(bytes) {
            let message = format!(
                "the disk is full: {free} bytes are free, and {kept} are reserved for metadata"
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, message));
        }
        Ok(())
    }
}

#[derive(Debug)]
struct CountedBarrier(Box<dyn Barrier>, Arc<Activity>);

impl Barrier for CountedBarrier {
    fn sync(&self) -> io::Result<()> {
        // Its error may be about another program's file, so it says nothing of this disk's health.
        self.1.run(CallKind::Sync, || Ok(self.0.sync()))?
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_log::{BatchBuilder, Compression, Log, LogConfig, OsDisk, list_logs};

    use super::*;

    fn open(volume: &Arc<Volume>, index: usize, clean: bool) -> Log {
        let dir = volume.dir().join(format!("t-{index}"));
        Log::open(volume.clone(), &dir, [7; 16], LogConfig::default(), clean).unwrap()
    }

    fn append(log: &mut Log) {
        let mut batch = BatchBuilder::new(Compression::None);
        batch.push(1, Some(b"k"), None);
        log.append_as_leader(&batch.finish(), 0, 0).unwrap();
    }

    #[test]
    fn many_logs_share_a_few_descriptors_and_a_slice_outlives_its_log() {
        let root = tempfile::tempdir().unwrap();
        let volume = Volume::new(Arc::new(OsDisk), root.path(), 8).unwrap();
        let mut logs: Vec<Log> = (0..100).map(|index| open(&volume, index, false)).collect();
        (0..2).for_each(|_| logs.iter_mut().for_each(append));
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
        let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        assert_eq!(targets.filter(|target| target.starts_with(root.path())).count(), 8);

        let slice = logs[0].read(0, 2, 1000, true).unwrap().unwrap();
        logs[0].delete().unwrap().run().unwrap();
        slice.read_ahead().unwrap();
        assert!(slice.file.fd().is_some());
        assert_eq!(evenkeel_log::batch::batches(&slice.to_vec().unwrap()).count(), 2);
        assert_eq!(list_logs(&*volume, root.path()).unwrap().len(), 99);
        logs[1].close().unwrap();
        assert_eq!(open(&volume, 1, false).end_offset(), 2);
    }

    #[test]
    fn a_write_and_a_sync_are_counted_but_a_read_of_the_page_cache_is_not() {
        let root = tempfile::tempdir().unwrap();
        let volume = Volume::new(Arc::new(OsDisk), root.path(), 8).unwrap();
        let ended = || volume.activity.calls().map(|calls| calls.ended);
        let mut log = open(&volume, 0, false);
        append(&mut log);
        let [reads, changes, syncs] = ended();
        append(&mut log);
        assert_eq!(log.offset_for_time(0, 1).unwrap().unwrap().offset, 0);
        assert_eq!(ended(), [reads, changes + 1, syncs]);
        log.close().unwrap();
        assert!(ended()[2] > syncs);

        let slice = log.read(0, 1, 1000, true).unwrap().unwrap();
        let cached = slice.to_vec().unwrap();
        slice.file.advise(evenkeel_log::disk::Advice::WontRead, 0, 1 << 20);
        assert_eq!(slice.to_vec().unwrap(), cached);
        // It is in the page cache now, but a new process has yet to check it.
        assert!(!open(&volume, 0, true).read(0, 1, 1000, true).unwrap().unwrap().is_ready());
    }
}
