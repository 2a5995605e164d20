//! A deterministic disk in memory that can be filled, broken, wiped and cut off from power.

mod dice;
mod file;
mod limits;
mod tree;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Component, Path};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use evenkeel_log::disk::{Barrier, Disk, Entry, File, Reserve, Space};
use parking_lot::Mutex;

use dice::Dice;
use file::{Contents, MemoryFile};
use limits::Limits;
use tree::{Directory, Node, Relink};

/// A disk in memory. Clones share it.
///
/// To kill a process, drop its logs and open them again: everything written is still there. What a
/// log must survive besides:
/// - [`MemoryDisk::power_cut`]: of each file's unsynced writes and truncations any may be lost or
///   torn, leaving holes of zeros; of each directory's unsynced changes only the first few survive.
/// - [`MemoryDisk::set_capacity`], [`MemoryDisk::fail_once`] and [`MemoryDisk::fail_from`]: a write
///   that fails leaves a part of its bytes behind.
/// - [`MemoryDisk::fail_syncs`]: as on Linux, what a failed sync could not write stays readable,
///   and no later sync writes it.
#[derive(Clone, Debug, Default)]
pub struct MemoryDisk {
    root: Arc<Mutex<Directory>>,
    limits: Arc<Limits>,
}

impl MemoryDisk {
    /// An empty disk of unlimited size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loses or tears what was not synced, as `seed` decides. Drop the logs first.
    pub fn power_cut(&self, seed: u64) {
        self.root.lock().power_cut(&mut Dice(seed));
        self.recount();
    }

    /// Removes everything.
    pub fn wipe(&self) {
        *self.root.lock() = Directory::default();
        self.recount();
    }

    /// A copy of what a power cut, as `seed` decides it, would leave.
    pub fn copy(&self, seed: u64) -> Self {
        let copy = Self::new();
        copy.restore(self);
        copy.power_cut(seed);
        copy
    }

    /// Replaces all contents with those of `source`.
    pub fn restore(&self, source: &Self) {
        let root = source.root.lock().duplicate(&self.limits, &mut BTreeMap::new());
        *self.root.lock() = root;
        self.recount();
    }

    /// The names in a directory that every power cut leaves there.
    pub fn list_durable(&self, dir: &Path) -> Vec<String> {
        match self.durable(dir) {
            Some(Node::Directory(directory)) => directory.lock().synced.keys().cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// A file's contents as of its last sync, if its name too survives every power cut.
    pub fn read_durable(&self, path: &Path) -> Option<Vec<u8>> {
        let Node::File(file) = self.durable(path)? else { return None };
        Some(file.contents.lock().synced.clone())
    }

    /// Inverts a byte of a file, on the disk and in the cache, as no write could.
    pub fn flip_byte(&self, path: &Path, position: usize) {
        let Some(Node::File(file)) = self.durable(path) else { return };
        let Contents { bytes, synced, .. } = &mut *file.contents.lock();
        [bytes, synced]
            .into_iter()
            .filter_map(|it| it.get_mut(position))
            .for_each(|byte| *byte ^= 0xff);
    }

    fn durable(&self, path: &Path) -> Option<Node> {
        let mut names = path.iter().filter_map(|name| name.to_str()).filter(|name| *name != "/");
        names.try_fold(Node::Directory(self.root.clone()), |node, name| match node {
            Node::Directory(directory) => directory.lock().synced.get(name).cloned(),
            Node::File(_) => None,
        })
    }

    /// Lets another program's files take all but `free_bytes`, or with `None` removes them.
    pub fn fill(&self, free_bytes: Option<u64>) {
        self.limits.faults.lock().foreign_bytes = 0;
        let taken = free_bytes.map(|free| self.limits.space().usable_bytes.saturating_sub(free));
        self.limits.faults.lock().foreign_bytes = taken.unwrap_or(0);
    }

    /// Limits the bytes that all files may hold together.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.limits.faults.lock().capacity_bytes = bytes;
    }

    /// Has [`Disk::admit`] keep this much free.
    pub fn set_reserve(&self, bytes: Option<u64>) {
        self.limits.faults.lock().reserve_bytes = bytes;
    }

    /// Lets `skip` more changes or syncs succeed, and fails the one after.
    pub fn fail_once(&self, skip: u64) {
        let mut faults = self.limits.faults.lock();
        faults.failing = faults.operations + skip..faults.operations + skip + 1;
    }

    /// Lets `skip` more changes or syncs succeed and fails all others, as if the process died there.
    pub fn fail_from(&self, skip: u64) {
        let mut faults = self.limits.faults.lock();
        faults.failing = faults.operations + skip..u64::MAX;
    }

    /// Like [`MemoryDisk::fail_from`], with the error of a broken device.
    pub fn fail_device_from(&self, skip: u64) {
        self.fail_from(skip);
        self.limits.faults.lock().is_device_fault = true;
    }

    /// Lets writes into the cache succeed, and fails every sync.
    pub fn fail_syncs(&self) {
        self.limits.faults.lock().fails_syncs = true;
    }

    /// Runs `work` while no change reaches the disk, as none does from a process that is killed.
    pub fn detached(&self, work: impl FnOnce()) {
        self.limits.is_detached.store(true, Relaxed);
        work();
        self.limits.is_detached.store(false, Relaxed);
    }

    /// Stops failing, and says whether the planned failure was reached.
    pub fn heal(&self) -> bool {
        let mut faults = self.limits.faults.lock();
        (faults.is_device_fault, faults.fails_syncs) = (false, false);
        let failing = std::mem::take(&mut faults.failing);
        !failing.is_empty() && faults.operations > failing.start
    }

    /// How many bytes have been read so far.
    pub fn bytes_read(&self) -> u64 {
        self.limits.read_bytes.load(Relaxed)
    }

    fn recount(&self) {
        self.limits.used_bytes.store(self.root.lock().size(), Relaxed);
    }

    fn directory(&self, path: &Path, create: bool) -> io::Result<Arc<Mutex<Directory>>> {
        let mut current = self.root.clone();
        for component in path.components() {
            let Component::Normal(name) = component else { continue };
            let name = name.to_string_lossy();
            let found = current.lock().entries.get(name.as_ref()).cloned();
            current = match found {
                Some(Node::Directory(next)) => next,
                Some(Node::File(_)) => return Err(ErrorKind::NotADirectory.into()),
                None if create => {
                    let next = Arc::<Mutex<Directory>>::default();
                    let add = Some((name.into_owned(), Node::Directory(next.clone())));
                    let mut parent = current.lock();
                    parent.relink(Relink { remove: None, add });
                    // Missing parents stand for the data directory, which outlasts a power cut.
                    if path.components().next_back() != Some(component) {
                        parent.sync();
                    }
                    next
                }
                None => return Err(ErrorKind::NotFound.into()),
            };
        }
        Ok(current)
    }

    fn parent(&self, path: &Path) -> io::Result<(Arc<Mutex<Directory>>, String)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        Ok((self.directory(parent, false)?, name.to_string_lossy().into_owned()))
    }
}

impl Disk for MemoryDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.limits.operate()?;
        self.directory(path, true).map(drop)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        let entry = |(name, node): (&String, &Node)| Entry {
            name: name.clone(),
            size: matches!(node, Node::File(_)).then(|| node.size()),
        };
        Ok(self.directory(dir, false)?.lock().entries.iter().map(entry).collect())
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let (parent, name) = self.parent(path)?;
        match parent.lock().entries.get(&name) {
            Some(Node::File(file)) => Ok(file.clone()),
            Some(Node::Directory(_)) => Err(ErrorKind::IsADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        }
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        if let Ok(file) = self.open(path) {
            return file.truncate(0).map(|()| file);
        }
        self.limits.operate()?;
        let (parent, name) = self.parent(path)?;
        let limits = Arc::downgrade(&self.limits);
        let file = Arc::new(MemoryFile { limits, contents: Mutex::default() });
        parent.lock().relink(Relink { remove: None, add: Some((name, Node::File(file.clone()))) });
        Ok(file)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.limits.operate()?;
        assert_eq!(from.parent(), to.parent(), "a rename stays within its directory");
        let ((parent, from), (_, to)) = (self.parent(from)?, self.parent(to)?);
        let node = parent.lock().entries.get(&from).cloned().ok_or(ErrorKind::NotFound)?;
        if matches!(parent.lock().entries.get(&to), Some(Node::Directory(_))) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        parent.lock().relink(Relink { remove: Some(from), add: Some((to, node)) });
        self.recount();
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        if !parent.lock().entries.contains_key(&name) {
            return Err(ErrorKind::NotFound.into());
        }
        self.limits.operate()?;
        parent.lock().relink(Relink { remove: Some(name), add: None });
        self.recount();
        Ok(())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.limits.operate().and_then(|()| self.limits.reach_device())?;
        self.directory(dir, false)?.lock().sync();
        Ok(())
    }

    fn space(&self, _path: &Path) -> io::Result<Space> {
        Ok(self.limits.space())
    }

    fn barrier(&self, _dir: &Path) -> Option<Box<dyn Barrier>> {
        Some(Box::new(self.clone()))
    }

    /// Unless a reserve is set there is none, so that writes meet the end of the disk halfway.
    fn admit(&self, bytes: u64, keep: Reserve) -> io::Result<()> {
        let reserve = self.limits.faults.lock().reserve_bytes;
        if reserve.is_some_and(|it| self.limits.space().usable_bytes < keep.of(it) + bytes) {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

/// As on Linux, a failure is left for each file's own sync to meet.
impl Barrier for MemoryDisk {
    fn sync(&self) -> io::Result<()> {
        self.limits.operate().and_then(|()| self.limits.reach_device())?;
        self.root.lock().sync_all();
        Ok(())
    }
}
