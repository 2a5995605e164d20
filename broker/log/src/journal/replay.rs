//! Writing what an earlier process journaled back into the segments.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::entry::{self, Place};
use super::{FOLDER, Journal};
use crate::disk::{self, Disk, File};
use crate::folder::{FileKind, Name};

/// A segment that a voucher stands for.
struct Target {
    path: PathBuf,
    file: Weak<dyn File>,
}

/// By voucher. `None` if that is gone.
type Targets = BTreeMap<u64, Option<Target>>;

impl Journal {
    /// Restores the segments and empties the journal. Call it before any log is opened. `sync` must
    /// make the files that it is given durable.
    pub fn replay(&self, sync: impl FnOnce(Vec<PathBuf>) -> io::Result<()>) -> io::Result<()> {
        let (disk, folder) = (&*self.disk, self.data_dir.join(FOLDER));
        let names = disk::if_present(disk.list(&folder))?.unwrap_or_default();
        let paths = Vec::from_iter(names.iter().map(|entry| folder.join(&entry.name)));
        if paths.is_empty() {
            return Ok(());
        }
        let mut targets = Targets::new();
        paths.iter().try_for_each(|path| self.replay_file(path, &mut targets))?;
        let segments = Vec::from_iter(targets.into_values().flatten().map(|target| target.path));
        tracing::info!(segments = segments.len(), "replayed the journal");
        sync(segments)?;
        paths.iter().try_for_each(|path| disk.remove(path))?;
        disk.sync_dir(&folder)
    }

    fn replay_file(&self, path: &Path, targets: &mut Targets) -> io::Result<()> {
        let file = self.disk.open(path)?;
        let (size, mut position, mut buffer) = (file.size()?, 0, Vec::new());
        while let Some((place, bytes)) = entry::read(&*file, (position, size), &mut buffer)? {
            let segment = self.segment_at(place, targets)?;
            // Past a hole the bytes would be of no use, and would hide that the file is short.
            if let Some(segment) = segment
                && place.position <= segment.size()?
            {
                segment.write_at(&mut [IoSlice::new(bytes)], place.position)?;
            }
            position += buffer.len() as u64;
        }
        if position < size {
            tracing::warn!(path = %path.display(), position, size, "the journal has a torn tail");
        }
        Ok(())
    }

    fn segment_at(
        &self,
        place: Place<'_>,
        targets: &mut Targets,
    ) -> io::Result<Option<Arc<dyn File>>> {
        match targets.get(&place.voucher).map(|it| it.as_ref().map(|it| it.file.upgrade())) {
            Some(None) => return Ok(None),
            Some(Some(Some(file))) => return Ok(Some(file)),
            // It is new, or the disk has closed it.
            None | Some(Some(None)) => {}
        }
        let path = |name: Name| self.data_dir.join(place.folder).join(name.to_string());
        let segment = path(Name::Segment(place.base_offset, FileKind::Log));
        let file = match open(&*self.disk, &path(Name::Voucher(place.base_offset, place.voucher)))?
        {
            Some(_) => open(&*self.disk, &segment)?,
            None => None,
        };
        let target = file.as_ref().map(|file| Target { path: segment, file: Arc::downgrade(file) });
        targets.insert(place.voucher, target);
        Ok(file)
    }
}

fn open(disk: &dyn Disk, path: &Path) -> io::Result<Option<Arc<dyn File>>> {
    disk::if_present(disk.open(path))
}
