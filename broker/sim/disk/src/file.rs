//! A file: its bytes in the cache, those on the disk, and the changes between the two.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use evenkeel_log::disk::File;
use parking_lot::Mutex;

use crate::dice::Dice;
use crate::limits::Limits;

#[derive(Debug)]
pub struct MemoryFile {
    pub limits: Weak<Limits>,
    pub contents: Mutex<Contents>,
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    pub synced: Vec<u8>,
    pub unsynced: Vec<Change>,
}

#[derive(Clone, Debug)]
pub enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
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
    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| change.apply(&mut self.synced));
    }

    /// The file keeps its length, and the disk keeps its old bytes or zeros.
    pub fn forget_writes(&mut self) {
        self.unsynced.retain(|change| matches!(change, Change::Resize(_)));
        self.unsynced.push(Change::Resize(self.bytes.len()));
    }

    pub fn power_cut(&mut self, dice: &mut Dice) {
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
    pub fn limits(&self) -> io::Result<Arc<Limits>> {
        self.limits.upgrade().ok_or_else(|| io::Error::other("the disk is gone"))
    }

    pub fn change(&self, limits: &Limits, change: Change) {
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
        let (limits, mut contents) = (self.limits()?, self.contents.lock());
        limits.operate()?;
        limits.reach_device().inspect_err(|_| contents.forget_writes())?;
        contents.sync();
        Ok(())
    }
}
