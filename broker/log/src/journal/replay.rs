//! Writing what an earlier process journaled back into the segments.
//!
//! A full disk must not stop a start, since only a running broker deletes anything. So the entries
//! that find no room stay in the journal and in memory, and their logs are opened later.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{self, Place};
use super::vouchers::Revocations;
use super::{FOLDER, Files, Hold, Journal, JournalFile};
use crate::StoredLog;
use crate::disk::{self, Disk};
use crate::folder::{self, FileKind, Name, TOPIC_ID_FILE};

/// Entries are gathered up to this, so that a segment gets few writes.
const GATHERED_BYTES: usize = 16 << 20;

/// A segment that a replay writes to.
#[derive(Debug)]
pub struct Restored {
    dir: PathBuf,
    segment: Name,
    voucher: u64,
    /// The topic's id, if the folder and the segment may have to be made.
    founds: Option<[u8; 16]>,
    /// With what is gathered.
    size: u64,
    /// Bytes that are yet to be written, and where.
    gathered: Vec<(u64, Vec<u8>)>,
}

/// By voucher. `None` if that is revoked, or its segment is gone.
type Targets = BTreeMap<u64, Option<Restored>>;

/// What is left of a replay.
#[derive(Debug, Default)]
pub(super) struct Unrestored {
    by_folder: BTreeMap<PathBuf, Vec<Restored>>,
    /// On all of the earlier process's files, for as long as any segment is left.
    holds: Vec<Hold>,
    last_file: u64,
}

impl Journal {
    /// Restores the segments and empties the journal, as far as the disk has room. Call it before any
    /// log is opened. Unless the whole disk can be synced at once, `sync` must [sync](Restored::sync)
    /// each of them.
    pub fn replay(&self, sync: impl FnOnce(Vec<Restored>) -> io::Result<()>) -> io::Result<()> {
        let disk = &*self.disk;
        let names = disk::if_present(disk.list(&self.data_dir.join(FOLDER)))?.unwrap_or_default();
        if names.is_empty() {
            return Ok(());
        }
        let all = Vec::from_iter(names.iter().filter_map(|it| {
            Some(JournalFile {
                number: it.name.parse().ok()?,
                size: it.size?,
                holds: Hold::default(),
            })
        }));
        let last_file = all.last().map_or(0, |file| file.number);
        let mut targets = Targets::new();
        for voucher in names.iter().filter_map(|entry| Revocations::parse(&entry.name)) {
            targets.insert(voucher, None);
            self.revocations.adopt(voucher, last_file);
        }
        all.iter().try_for_each(|file| self.replay_file(&self.path(file.number), &mut targets))?;

        let (mut restored, mut left) = (Vec::new(), Unrestored { last_file, ..<_>::default() });
        let mut spent = Vec::new();
        for (voucher, target) in targets {
            match target {
                Some(it) if !it.gathered.is_empty() => {
                    left.by_folder.entry(it.dir.clone()).or_default().push(it);
                }
                done => {
                    spent.push(voucher);
                    restored.extend(done);
                }
            }
        }
        let without_room = left.by_folder.len();
        tracing::info!(segments = restored.len(), without_room, "replayed the journal");
        if !self.sync_disk() {
            sync(restored)?;
            disk.sync_dir(&self.data_dir)?;
        }
        spent.into_iter().for_each(|voucher| self.revocations.add_earlier(voucher, last_file));
        self.bytes.store(all.iter().map(|file| file.size).sum(), Relaxed);
        left.holds.extend(all.iter().filter(|_| without_room > 0).map(|file| file.holds.clone()));
        *self.unrestored.lock() = left;
        *self.files.lock() = Files { all, active: None, next_number: last_file + 1 };
        self.remove_spent()
    }

    /// Does what the replay had no room for in `dir`. That log may be opened only once this succeeds.
    pub fn restore(&self, dir: &Path) -> io::Result<()> {
        let (disk, left) = (&*self.disk, &mut *self.unrestored.lock());
        let Some(segments) = left.by_folder.get(dir) else { return Ok(()) };
        for segment in segments {
            // A failed sync may lose the pages, so the bytes stay until one has succeeded.
            disk::if_present(segment.write_gathered(disk).and_then(|()| segment.sync(disk)))?;
        }
        disk.sync_dir(&self.data_dir)?;
        self.let_go(left, dir);
        Ok(())
    }

    /// The logs that the replay had no room for, each with its topic's id if that is known.
    pub fn unrestored(&self) -> Vec<(StoredLog, Option<[u8; 16]>)> {
        let describe = |(dir, segments): (&PathBuf, &Vec<Restored>)| {
            let log = StoredLog::at(dir.clone())?;
            let founded = segments.iter().find_map(|segment| segment.founds);
            let topic_id = founded.or_else(|| log.read_topic_id(&*self.disk).ok()?);
            Some((log, topic_id))
        };
        self.unrestored.lock().by_folder.iter().filter_map(describe).collect()
    }

    /// Gives up restoring a log that has been deleted.
    pub fn forget(&self, dir: &Path) {
        self.let_go(&mut self.unrestored.lock(), dir);
    }

    fn let_go(&self, left: &mut Unrestored, dir: &Path) {
        for segment in left.by_folder.remove(dir).into_iter().flatten() {
            self.revocations.add_earlier(segment.voucher, left.last_file);
        }
        if left.by_folder.is_empty() {
            left.holds.clear();
        }
    }

    fn replay_file(&self, path: &Path, targets: &mut Targets) -> io::Result<()> {
        let (disk, file) = (&*self.disk, self.disk.open(path)?);
        let write_all = |targets: &mut Targets| {
            targets.values_mut().flatten().try_for_each(|it| it.write_if_room(disk))
        };
        let (size, mut position, mut buffer, mut gathered) = (file.size()?, 0, Vec::new(), 0);
        while let Some((place, bytes)) = entry::read(&*file, (position, size), &mut buffer)? {
            let target = match targets.get_mut(&place.voucher) {
                Some(known) => known,
                None => targets.entry(place.voucher).or_insert(self.target(place)?),
            };
            target.iter_mut().for_each(|target| target.add(place.position, bytes));
            gathered += bytes.len();
            if gathered >= GATHERED_BYTES {
                gathered = 0;
                write_all(targets)?;
            }
            position += buffer.len() as u64;
        }
        if position < size {
            tracing::warn!(path = %path.display(), position, size, "the journal has a torn tail");
        }
        write_all(targets)
    }

    fn target(&self, place: Place<'_>) -> io::Result<Option<Restored>> {
        let (disk, dir) = (&*self.disk, self.data_dir.join(place.folder));
        let segment = Name::Segment(place.base_offset, FileKind::Log);
        let file = disk::if_present(disk.open(&dir.join(segment.to_string())))?;
        let size = file.map(|file| file.size()).transpose()?;
        let is_wanted = match place.founds {
            None => size.is_some(),
            Some(topic_id) => {
                let entries = disk::if_present(disk.list(&dir))?.unwrap_or_default();
                // Retention may have made room on a full disk, before the voucher could be revoked.
                (size.is_some() || !entries.iter().any(|entry| entry.name.ends_with(".log")))
                    && folder::read_topic_id(disk, &dir)?.is_none_or(|id| id == topic_id)
            }
        };
        let (Place { voucher, founds, .. }, size) = (place, size.unwrap_or(0));
        Ok(is_wanted.then(|| Restored {
            dir,
            segment,
            voucher,
            founds,
            size,
            gathered: Vec::new(),
        }))
    }
}

impl Restored {
    /// Makes it durable, except for its folder's name. It blocks.
    pub fn sync(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.open(&self.path())?.sync()?;
        if self.founds.is_some() {
            disk.open(&self.dir.join(TOPIC_ID_FILE))?.sync()?;
            disk.sync_dir(&self.dir)?;
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.dir.join(self.segment.to_string())
    }

    fn add(&mut self, position: u64, bytes: &[u8]) {
        // Past a hole the bytes would be of no use, and would hide that the file is short.
        if position > self.size {
            return;
        }
        match self.gathered.last_mut().filter(|(at, run)| at + run.len() as u64 == position) {
            Some((_, run)) => run.extend_from_slice(bytes),
            None => self.gathered.push((position, bytes.to_vec())),
        }
        self.size = self.size.max(position + bytes.len() as u64);
    }

    fn write_if_room(&mut self, disk: &dyn Disk) -> io::Result<()> {
        if self.gathered.is_empty() {
            return Ok(());
        }
        match self.write_gathered(disk) {
            Err(error) if disk::is_full(&error) => Ok(()),
            written => written.map(|()| self.gathered.clear()),
        }
    }

    fn write_gathered(&self, disk: &dyn Disk) -> io::Result<()> {
        if let Some(topic_id) = self.founds
            && folder::read_topic_id(disk, &self.dir)?.is_none()
        {
            folder::write_topic_id(disk, &self.dir, topic_id)?;
        }
        let file = match disk::if_present(disk.open(&self.path()))? {
            Some(file) => file,
            None if self.founds.is_some() => disk.create(&self.path())?,
            None => return Err(io::ErrorKind::NotFound.into()),
        };
        self.gathered.iter().try_for_each(|(at, run)| file.write_at(&mut [IoSlice::new(run)], *at))
    }
}
