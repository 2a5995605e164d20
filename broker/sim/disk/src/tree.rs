//! Directories: their entries in the cache, those on the disk, and the changes between the two.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::dice::Dice;
use crate::file::MemoryFile;
use crate::limits::Limits;

#[derive(Clone, Debug)]
pub enum Node {
    File(Arc<MemoryFile>),
    Directory(Arc<Mutex<Directory>>),
}

#[derive(Debug, Default)]
pub struct Directory {
    pub entries: BTreeMap<String, Node>,
    pub synced: BTreeMap<String, Node>,
    pub unsynced: Vec<Relink>,
}

/// One atomic change to a directory.
#[derive(Debug)]
pub struct Relink {
    pub remove: Option<String>,
    pub add: Option<(String, Node)>,
}

impl Node {
    /// A deep copy. `copies` keeps a node one, however many entries name it.
    pub fn duplicate(&self, limits: &Arc<Limits>, copies: &mut BTreeMap<usize, Self>) -> Self {
        let address = match self {
            Self::File(file) => Arc::as_ptr(file).addr(),
            Self::Directory(directory) => Arc::as_ptr(directory).addr(),
        };
        let copy = copies.remove(&address).unwrap_or_else(|| match self {
            Self::File(file) => Self::File(Arc::new(MemoryFile {
                limits: Arc::downgrade(limits),
                contents: Mutex::new(file.contents.lock().clone()),
            })),
            Self::Directory(it) => {
                Self::Directory(Arc::new(it.lock().duplicate(limits, copies).into()))
            }
        });
        copies.insert(address, copy.clone());
        copy
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::File(file) => file.contents.lock().bytes.len() as u64,
            Self::Directory(directory) => directory.lock().size(),
        }
    }
}

impl Relink {
    pub fn apply(&self, entries: &mut BTreeMap<String, Node>) {
        if let Some(name) = &self.remove {
            entries.remove(name);
        }
        entries.extend(self.add.clone());
    }
}

impl Directory {
    pub fn duplicate(&self, limits: &Arc<Limits>, copies: &mut BTreeMap<usize, Node>) -> Self {
        let mut entry = |name: &String, node: &Node| (name.clone(), node.duplicate(limits, copies));
        Self {
            entries: self.entries.iter().map(|(name, node)| entry(name, node)).collect(),
            synced: self.synced.iter().map(|(name, node)| entry(name, node)).collect(),
            unsynced: Vec::from_iter(self.unsynced.iter().map(|relink| Relink {
                remove: relink.remove.clone(),
                add: relink.add.as_ref().map(|(name, node)| entry(name, node)),
            })),
        }
    }

    pub fn relink(&mut self, relink: Relink) {
        relink.apply(&mut self.entries);
        self.unsynced.push(relink);
    }

    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|relink| relink.apply(&mut self.synced));
    }

    pub fn sync_all(&mut self) {
        self.sync();
        for node in self.entries.values() {
            match node {
                Node::File(file) => file.contents.lock().sync(),
                Node::Directory(directory) => directory.lock().sync_all(),
            }
        }
    }

    pub fn size(&self) -> u64 {
        self.entries.values().map(Node::size).sum()
    }

    pub fn power_cut(&mut self, dice: &mut Dice) {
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
