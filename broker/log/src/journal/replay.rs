//! Writing what an earlier process journaled back into the segments.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};

use super::entry::{self, Place};
use super::vouchers::Revocations;
use super::{FOLDER, Journal};
use crate::disk::{self, Disk};
use crate::folder::{self, FileKind, Name, TOPIC_ID_FILE};

/// Entries are gathered up to this, so that a segment gets few writes.
const GATHERED_BYTES: usize = 16 << 20;

/// A segment that a replay has written to.
#[derive(Debug)]
pub struct Restored {
    dir: PathBuf,
    segment: Name,
    is_founded: bool,
    /// With what is gathered.
    size: u64,
    /// Bytes that are yet to be written, and where.
    gathered: (u64, Vec<u8>),
}

/// By voucher. `None` if that is revoked, or its segment is gone.
type Targets = BTreeMap<u64, Option<Restored>>;

impl Journal {
    /// Restores the segments and empties the journal. Call it before any log is opened. Unless the
    /// whole disk can be synced at once, `sync` must [sync](Restored::sync) each of them.
    pub fn replay(&self, sync: impl FnOnce(Vec<Restored>) -> io::Result<()>) -> io::Result<()> {
        let (disk, folder) = (&*self.disk, self.data_dir.join(FOLDER));
        let names = disk::if_present(disk.list(&folder))?.unwrap_or_default();
        if names.is_empty() {
            return Ok(());
        }
        let revoked = names.iter().filter_map(|entry| Revocations::parse(&entry.name));
        let mut targets = Targets::from_iter(revoked.map(|voucher| (voucher, None)));
        let paths = |are_revocations: bool| {
            let wanted = |name: &str| Revocations::parse(name).is_some() == are_revocations;
            Vec::from_iter(
                names.iter().filter(|it| wanted(&it.name)).map(|it| folder.join(&it.name)),
            )
        };
        let (files, revocations) = (paths(false), paths(true));
        files.iter().try_for_each(|path| self.replay_file(path, &mut targets))?;
        let segments = Vec::from_iter(targets.into_values().flatten());
        tracing::info!(segments = segments.len(), "replayed the journal");
        if !self.sync_disk() {
            sync(segments)?;
            disk.sync_dir(&self.data_dir)?;
        }
        // In turn, since no entry may outlast its revocation.
        for paths in [files, revocations].iter().filter(|paths| !paths.is_empty()) {
            paths.iter().try_for_each(|path| disk.remove(path))?;
            disk.sync_dir(&folder)?;
        }
        Ok(())
    }

    fn replay_file(&self, path: &Path, targets: &mut Targets) -> io::Result<()> {
        let (disk, file) = (&*self.disk, self.disk.open(path)?);
        let write_all = |targets: &mut Targets| {
            targets.values_mut().flatten().try_for_each(|it| it.write(disk))
        };
        let (size, mut position, mut buffer, mut gathered) = (file.size()?, 0, Vec::new(), 0);
        while let Some((place, bytes)) = entry::read(&*file, (position, size), &mut buffer)? {
            let target = match targets.get_mut(&place.voucher) {
                Some(known) => known,
                None => targets.entry(place.voucher).or_insert(self.target(place)?),
            };
            target.iter_mut().try_for_each(|target| target.add(disk, place.position, bytes))?;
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
        let path = dir.join(segment.to_string());
        let mut file = disk::if_present(disk.open(&path))?;
        if let Some(topic_id) = place.founds {
            let entries = disk::if_present(disk.list(&dir))?.unwrap_or_default();
            // Retention has made room on a full disk, before the voucher could be revoked.
            if file.is_none() && entries.iter().any(|entry| entry.name.ends_with(".log")) {
                return Ok(None);
            }
            match folder::read_topic_id(disk, &dir)? {
                Some(other) if other != topic_id => return Ok(None),
                Some(_) => {}
                None => folder::write_topic_id(disk, &dir, topic_id)?,
            }
            file = Some(file.map_or_else(|| disk.create(&path), Ok)?);
        }
        let Some(file) = file else { return Ok(None) };
        let (is_founded, size) = (place.founds.is_some(), file.size()?);
        Ok(Some(Restored { dir, segment, is_founded, size, gathered: (0, Vec::new()) }))
    }
}

impl Restored {
    /// Makes it durable, except for its folder's name. It blocks.
    pub fn sync(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.open(&self.path())?.sync()?;
        if self.is_founded {
            disk.open(&self.dir.join(TOPIC_ID_FILE))?.sync()?;
            disk.sync_dir(&self.dir)?;
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.dir.join(self.segment.to_string())
    }

    fn add(&mut self, disk: &dyn Disk, position: u64, bytes: &[u8]) -> io::Result<()> {
        // Past a hole the bytes would be of no use, and would hide that the file is short.
        if position > self.size {
            return Ok(());
        }
        if position != self.gathered.0 + self.gathered.1.len() as u64 {
            self.write(disk)?;
            self.gathered.0 = position;
        }
        self.gathered.1.extend_from_slice(bytes);
        self.size = self.size.max(position + bytes.len() as u64);
        Ok(())
    }

    fn write(&mut self, disk: &dyn Disk) -> io::Result<()> {
        let (position, bytes) = std::mem::take(&mut self.gathered);
        if bytes.is_empty() {
            return Ok(());
        }
        disk.open(&self.path())?.write_at(&mut [IoSlice::new(&bytes)], position)
    }
}
