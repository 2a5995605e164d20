//! A deterministic disk in memory that can be filled, broken, wiped and cut off from power.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::path::{Component, Path};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Disk, Entry, File, Reserve, Space};

/// A disk in memory. Clones share it.
///
/// To kill a process, drop its logs and open them again: everything written is still there. What a
/// log must survive besides:
/// - [`MemoryDisk::power_cut`]: of each file's unsynced writes and truncations any may be lost or
///   torn, leaving holes of zeros; of each directory's unsynced changes only the first few survive.
/// - [`MemoryDisk::set_capacity`], [`MemoryDisk::fail_once`] and [`MemoryDisk::fail_from`]: a write
///   that fails leaves a part of its bytes behind.
#[derive(Clone, Debug, Default)]
pub struct MemoryDisk {
    root: Arc<Mutex<Directory>>,
    limits: Arc<Limits>,
}

#[derive(Debug, Default)]
struct Limits {
    faults: Mutex<Faults>,
    used_bytes: AtomicU64,
    read_bytes: AtomicU64,
}

#[derive(Debug, Default)]
struct Faults {
    operations: u64,
    failing: std::ops::Range<u64>,
    capacity_bytes: Option<u64>,
    reserve_bytes: Option<u64>,
}

#[derive(Clone, Debug)]
enum Node {
    File(Arc<MemoryFile>),
    Directory(Arc<Mutex<Directory>>),
}

#[derive(Debug, Default)]
struct Directory {
    entries: BTreeMap<String, Node>,
    synced: BTreeMap<String, Node>,
    unsynced: Vec<Relink>,
}

/// One atomic change to a directory.
#[derive(Debug)]
struct Relink {
    remove: Option<String>,
    add: Option<(String, Node)>,
}

#[derive(Debug)]
struct MemoryFile {
    limits: Weak<Limits>,
    contents: Mutex<Contents>,
}

#[derive(Debug, Default)]
struct Contents {
    bytes: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

#[derive(Debug)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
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

    /// Stops failing, and says whether the planned failure was reached.
    pub fn heal(&self) -> bool {
        let mut faults = self.limits.faults.lock();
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

impl Limits {
    fn operate(&self) -> io::Result<()> {
        let mut faults = self.faults.lock();
        faults.operations += 1;
        if faults.failing.contains(&(faults.operations - 1)) {
            return Err(io::Error::other("injected disk failure"));
        }
        Ok(())
    }

    fn space(&self) -> Space {
        let total_bytes = self.faults.lock().capacity_bytes.unwrap_or(1 << 50);
        Space {
            total_bytes,
            usable_bytes: total_bytes.saturating_sub(self.used_bytes.load(Relaxed)),
        }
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
        self.limits.operate()?;
        self.directory(dir, false)?.lock().sync();
        Ok(())
    }

    fn space(&self, _path: &Path) -> io::Result<Space> {
        Ok(self.limits.space())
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

impl Node {
    fn size(&self) -> u64 {
        match self {
            Self::File(file) => file.contents.lock().bytes.len() as u64,
            Self::Directory(directory) => directory.lock().size(),
        }
    }
}

impl Relink {
    fn apply(&self, entries: &mut BTreeMap<String, Node>) {
        if let Some(name) = &self.remove {
            entries.remove(name);
        }
        entries.extend(self.add.clone());
    }
}

impl Directory {
    fn relink(&mut self, relink: Relink) {
        relink.apply(&mut self.entries);
        self.unsynced.push(relink);
    }

    fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|relink| relink.apply(&mut self.synced));
    }

    fn size(&self) -> u64 {
        self.entries.values().map(Node::size).sum()
    }

    fn power_cut(&mut self, dice: &mut Dice) {
        self.unsynced.truncate(dice.survivors(self.unsynced.len()));
        self.sync();
        self.entries = self.synced.clone();
        for node in self.entries.values() {
            match node {
                Node::File(file) => file.contents.lock().power_cut(dice),
                Node::Directory(directory) => directory.lock().power_cut(dice),
            }
        }
    }
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Resize(size) => bytes.resize(*size, 0),
            Self::Write(position, new) => {
                let end = position + new.len();
                bytes.resize(bytes.len().max(end), 0);
                bytes[*position..end].copy_from_slice(new);
            }
        }
    }
}

impl Contents {
    fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| change.apply(&mut self.synced));
    }

    fn power_cut(&mut self, dice: &mut Dice) {
        let whole = dice.survivors(self.unsynced.len());
        let scattered = dice.below(2) == 0;
        let mut index = 0;
        self.unsynced.retain_mut(|change| {
            index += 1;
            if let (true, Change::Write(_, bytes)) = (index == whole + 1, change) {
                bytes.truncate(dice.below(bytes.len() + 1));
                return true;
            }
            index <= whole || (scattered && dice.below(2) == 0)
        });
        self.sync();
        self.bytes.clone_from(&self.synced);
    }
}

impl MemoryFile {
    fn limits(&self) -> io::Result<Arc<Limits>> {
        self.limits.upgrade().ok_or_else(|| io::Error::other("the disk is gone"))
    }

    fn change(&self, limits: &Limits, change: Change) {
        let mut contents = self.contents.lock();
        let before = contents.bytes.len() as u64;
        change.apply(&mut contents.bytes);
        contents.unsynced.push(change);
        let used = limits.used_bytes.load(Relaxed) + contents.bytes.len() as u64;
        limits.used_bytes.store(used.saturating_sub(before), Relaxed);
    }
}

impl File for MemoryFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let range = position as usize..position as usize + buffer.len();
        buffer.copy_from_slice(
            self.contents.lock().bytes.get(range).ok_or(ErrorKind::UnexpectedEof)?,
        );
        self.limits()?.read_bytes.fetch_add(buffer.len() as u64, Relaxed);
        Ok(())
    }

    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let limits = self.limits()?;
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        let room = (self.size()? + limits.space().usable_bytes).saturating_sub(position) as usize;
        let mut result = limits.operate();
        if result.is_err() {
            bytes.truncate(room.min(bytes.len() / 2));
        } else if bytes.len() > room {
            bytes.truncate(room);
            result = Err(ErrorKind::StorageFull.into());
        }
        self.change(&limits, Change::Write(position as usize, bytes));
        result
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let limits = self.limits()?;
        limits.operate()?;
        self.change(&limits, Change::Resize(size as usize));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.limits()?.operate()?;
        self.contents.lock().sync();
        Ok(())
    }
}

/// SplitMix64: a seed must replay the same cut with every version of every dependency.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    /// How many of `count` unsynced changes survive; often none or all.
    fn survivors(&mut self, count: usize) -> usize {
        match self.below(4) {
            0 => 0,
            1 => count,
            _ => self.below(count + 1),
        }
    }
}
