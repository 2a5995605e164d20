//! The slow half of a flush or a checkpoint: for one log, or for many that share their syncs.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::flush::Point;
use crate::checkpoint;
use crate::disk::{self, File};
use crate::folder::{self, Folder, Gate, Handle, Name};
use crate::journal::Voucher;
use crate::scan::BULK_BYTES;

/// Syncs what a log held when the job was made. Several may run at once.
#[derive(Debug)]
#[must_use]
pub struct FlushJob {
    pub(super) folder: Arc<Folder>,
    pub(super) generation: u64,
    pub(super) point: Point,
    pub(super) losses: u64,
    /// Each with a position below which it is synced already.
    pub(super) segments: Vec<(Handle, u64)>,
    pub(super) indexes: Vec<Handle>,
    pub(super) sync_folder: bool,
    pub(super) sync_root: bool,
    pub(super) old_vouchers: Vec<Arc<Voucher>>,
    pub(super) checkpoint: Option<Vec<u8>>,
    /// The base offsets of the segments to keep, if there is garbage.
    pub(super) keep: Option<Vec<i64>>,
}

/// The result of a [`FlushJob`], for [`Log::finish_flush`].
#[derive(Debug)]
#[must_use]
pub struct Flushed {
    pub(super) folder: Arc<Folder>,
    pub(super) generation: u64,
    pub(super) point: Point,
    pub(super) losses: u64,
    pub(super) old_vouchers: Vec<Arc<Voucher>>,
    pub(super) reached: Stage,
    pub(super) result: io::Result<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// A sync failed, and so did [`write_again`].
    WritesLost,
    Begun,
    Flushed,
    Saved,
}

impl FlushJob {
    /// Does the work. It blocks on the disk.
    pub fn run(mut self) -> Flushed {
        let mut reached = Stage::Begun;
        let result = self.sync(&mut reached);
        self.end(reached, result)
    }

    /// Runs the jobs with two calls of `sync_disk` at most, which must make all files durable or
    /// return false. One that meets any trouble has no result, and its log should try by itself.
    pub fn run_together(
        jobs: Vec<Self>,
        mut sync_disk: impl FnMut() -> bool,
    ) -> Vec<Option<Flushed>> {
        // For each job that is still under way, the number of its checkpoint's draft.
        let mut drafts = Vec::from_iter(jobs.iter().map(Self::write_all));
        if !sync_disk() {
            drafts.fill(None);
        }
        for (job, draft) in jobs.iter().zip(&mut drafts) {
            draft.take_if(|_| *job.folder.syncing.lock() != job.losses);
            if draft.is_some() {
                job.revoke();
            }
        }
        for (job, draft) in jobs.iter().zip(&mut drafts) {
            draft.take_if(|number| job.rename_draft(*number).is_none());
        }
        let renames = jobs.iter().any(|job| job.checkpoint.is_some());
        if renames && drafts.iter().any(Option::is_some) && !sync_disk() {
            drafts.fill(None);
        }
        let end = |(job, draft): (Self, Option<u64>)| {
            let reached = draft.and_then(|_| job.after_rename())?;
            Some(job.end(reached, Ok(())))
        };
        jobs.into_iter().zip(drafts).map(end).collect()
    }

    fn write_all(&self) -> Option<u64> {
        self.folder.make().and_then(|()| self.folder.write_deferred()).ok()?;
        let Some(bytes) = &self.checkpoint else { return Some(0) };
        let mut gate = self.enter_to_save()?;
        gate.drafts += 1;
        disk::write_new(&*self.folder.disk, &disk::draft_of(&self.checkpoint_path()), bytes)
            .ok()?;
        Some(gate.drafts)
    }

    fn rename_draft(&self, number: u64) -> Option<()> {
        if self.checkpoint.is_none() {
            return Some(());
        }
        self.folder.sync_revocations().ok()?;
        let mut gate = self.enter_to_save().filter(|gate| gate.drafts == number)?;
        self.begin_saving(&mut gate);
        let path = self.checkpoint_path();
        self.folder.disk.rename(&disk::draft_of(&path), &path).ok()
    }

    fn after_rename(&self) -> Option<Stage> {
        if self.checkpoint.is_none() {
            return Some(Stage::Flushed);
        }
        self.end_saving(&mut *self.enter_to_save()?).ok().map(|()| Stage::Saved)
    }

    fn end(self, reached: Stage, result: io::Result<()>) -> Flushed {
        let Self { folder, generation, point, losses, old_vouchers, .. } = self;
        Flushed { folder, generation, point, losses, old_vouchers, reached, result }
    }

    fn sync(&mut self, reached: &mut Stage) -> io::Result<()> {
        if disk::if_present(self.folder.make())?.is_none() {
            return Ok(());
        }
        self.making_room(|| self.folder.write_deferred())?;
        self.sync_records(reached)?;
        *reached = Stage::Flushed;

        let Some(bytes) = &self.checkpoint else { return Ok(()) };
        for handle in &mut self.indexes {
            disk::if_present(handle.get(&self.folder))?.map_or(Ok(()), |file| file.sync())?;
        }
        self.revoke();
        self.making_room(|| self.folder.sync_revocations())?;
        let Some(mut gate) = self.enter_to_save() else { return Ok(()) };
        gate.drafts += 1;
        self.begin_saving(&mut gate);
        let commit = || disk::replace(&*self.folder.disk, &self.checkpoint_path(), bytes);
        commit().or_else(|error| self.make_room(&gate, error).and_then(|()| commit()))?;
        self.end_saving(&mut gate)?;
        *reached = Stage::Saved;
        Ok(())
    }

    fn sync_records(&mut self, reached: &mut Stage) -> io::Result<()> {
        let (folder, disk) = (&*self.folder, &*self.folder.disk);
        // A file that is gone was discarded after the job was made.
        for (handle, from) in &mut self.segments {
            let Some(file) = disk::if_present(handle.open(folder))? else { continue };
            let mut losses = folder.syncing.lock();
            // The log may not know yet, or ever if that job's caller has gone away.
            if *losses != self.losses {
                (*reached, self.losses) = (Stage::WritesLost, *losses);
                return Err(io::Error::other("another sync has just lost writes of this log"));
            }
            if let Err(error) = file.sync() {
                if write_again(folder, self.generation, &*file, *from).is_err() {
                    *losses += 1;
                    (*reached, self.losses) = (Stage::WritesLost, *losses);
                }
                return Err(error);
            }
        }
        if self.sync_root {
            disk.open(&folder.dir.join(folder::TOPIC_ID_FILE))?.sync()?;
        }
        if self.sync_folder {
            disk.sync_dir(&folder.dir)?;
        }
        if let Some(parent) = folder.dir.parent().filter(|_| self.sync_root) {
            disk.sync_dir(if parent.as_os_str().is_empty() { ".".as_ref() } else { parent })?;
        }
        Ok(())
    }

    /// The segments must be synced. After the checkpoint they may be replaced.
    fn revoke(&self) {
        self.folder.revoke(&self.old_vouchers);
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.folder.dir.join(checkpoint::FILE)
    }

    /// The gate, unless the job or its checkpoint has been overtaken.
    fn enter_to_save(&self) -> Option<MutexGuard<'_, Gate>> {
        self.folder.enter(self.generation).filter(|gate| gate.version <= self.point.version)
    }

    /// From here on, a restart may find either checkpoint.
    fn begin_saving(&self, gate: &mut Gate) {
        gate.version = self.point.version;
        gate.checkpoint_end = gate.checkpoint_end.max(self.point.end_offset);
    }

    fn end_saving(&self, gate: &mut Gate) -> io::Result<()> {
        gate.checkpoint_end = self.point.end_offset;
        let Some(keep) = &self.keep else { return Ok(()) };
        self.folder.remove_where(|name| match name {
            Name::Segment(base, _) => {
                base < self.point.active_base_offset && keep.binary_search(&base).is_err()
            }
            Name::Draft(_, generation, _) | Name::Swap(_, generation) => {
                generation < self.generation
            }
        })
    }

    fn making_room(&self, step: impl Fn() -> io::Result<()>) -> io::Result<()> {
        step().or_else(|error| {
            match self.enter_to_save() {
                Some(gate) => self.make_room(&gate, error)?,
                None => return Err(error),
            }
            step()
        })
    }

    /// Retention must be able to free a disk that has no room for a checkpoint. A crash just now
    /// leaves expired segments looking damaged, until retention drops them again.
    fn make_room(&self, _gate: &Gate, error: io::Error) -> io::Result<()> {
        let Some(&first) = self.keep.iter().flatten().next().filter(|_| disk::is_full(&error))
        else {
            return Err(error);
        };
        self.folder.remove_where(|name| matches!(name, Name::Segment(base, _) if base < first))
    }
}

/// Linux marks the pages that a sync could not write as clean, so the next sync would succeed without
/// them. Writing them again, while they are still cached, makes them a part of that one.
fn write_again(folder: &Folder, generation: u64, file: &dyn File, from: u64) -> io::Result<()> {
    let (size, mut buffer) = (file.size()?, vec![0; BULK_BYTES]);
    for position in (from..size).step_by(BULK_BYTES) {
        // A truncation would put other bytes there.
        let _gate = folder.enter(generation).ok_or(io::ErrorKind::Interrupted)?;
        let chunk = &mut buffer[..BULK_BYTES.min((size - position) as usize)];
        file.read_at(chunk, position)?;
        file.write_at(&mut [IoSlice::new(chunk)], position)?;
    }
    Ok(())
}
