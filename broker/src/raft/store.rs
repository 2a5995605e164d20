//! The `.metadata` folder: a log, and the snapshot that it continues.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use parking_lot::Mutex;

use super::committed::CommittedStore;
use super::file::{self, FileError, Magic};
use super::log::{Log, LogStore};
use super::types::Snapshot;

const LOG_FILE: &str = "log";
const SNAPSHOT_FILE: &str = "snapshot";
const SNAPSHOT_MAGIC: Magic = b"EKRAFTSN";
const REPAIR: &str = "if most voters are healthy, move that folder away and start the broker \
                      again: it will copy the metadata from them";

/// The folder's contents, read but not yet touched.
pub struct Stored {
    folder: PathBuf,
    pub log: Log,
    /// `None` until the log's file exists.
    intact_bytes: Option<u64>,
    pub snapshot: Option<Snapshot>,
}

impl Stored {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let unreadable = |name: &str, error: FileError| {
            let path = folder.join(name);
            let advice = match error {
                FileError::Damaged(_) => format!("; {REPAIR}"),
                _ => String::new(),
            };
            anyhow::anyhow!("cannot read {}: {error}{advice}", path.display())
        };
        let log = Log::read(&folder.join(LOG_FILE)).map_err(|e| unreadable(LOG_FILE, e))?;
        let snapshot = file::read::<Snapshot>(&folder.join(SNAPSHOT_FILE), SNAPSHOT_MAGIC)
            .map_err(|error| unreadable(SNAPSHOT_FILE, error))?
            .and_then(|mut contents| contents.frames.pop());
        let covered = snapshot.as_ref().and_then(|snapshot| snapshot.progress.last);
        let (log, intact_bytes) = match log {
            Some((log, _)) if log.purged > covered => {
                bail!("{} lacks the snapshot that its log continues; {REPAIR}", folder.display())
            }
            Some((log, intact_bytes)) => (log, Some(intact_bytes)),
            None if snapshot.is_some() => bail!("{} lacks its log; {REPAIR}", folder.display()),
            None => (Log::default(), None),
        };
        Ok(Self { folder: folder.into(), log, intact_bytes, snapshot })
    }

    /// Opens the files for writing.
    pub fn resume(self) -> anyhow::Result<(LogStore, SnapshotStore)> {
        let path = self.folder.join(LOG_FILE);
        let log = self
            .intact_bytes
            .map_or_else(|| self.log.write(&path), Ok)
            .and_then(|intact_bytes| {
                let committed = CommittedStore::open(&self.folder)?;
                LogStore::resume(path.clone(), self.log, intact_bytes, committed)
            })
            .with_context(|| format!("cannot write {}", path.display()))?;
        let snapshots = SnapshotStore {
            path: Arc::new(Mutex::new(self.folder.join(SNAPSHOT_FILE))),
            newest: Arc::new(Mutex::new(self.snapshot)),
        };
        Ok((log, snapshots))
    }

    /// Replaces the folder's contents. The snapshot goes first, so a crash leaves no gap.
    pub fn overwrite(&self, snapshot: &Snapshot, log: &Log) -> io::Result<()> {
        file::create(&self.folder.join(SNAPSHOT_FILE), SNAPSHOT_MAGIC, snapshot)?;
        log.write(&self.folder.join(LOG_FILE)).map(drop)
    }
}

/// The newest snapshot, on disk and in memory. Clones share it.
#[derive(Clone)]
pub struct SnapshotStore {
    /// Locked while the file is written.
    path: Arc<Mutex<PathBuf>>,
    newest: Arc<Mutex<Option<Snapshot>>>,
}

impl SnapshotStore {
    pub fn newest(&self) -> Option<Snapshot> {
        self.newest.lock().clone()
    }

    /// Makes `snapshot` durable, unless a newer one overtook it. This blocks.
    pub fn save(&self, snapshot: &Snapshot) -> io::Result<()> {
        let path = self.path.lock();
        if self.newest().is_none_or(|newest| newest.progress.last <= snapshot.progress.last) {
            file::create(&path, SNAPSHOT_MAGIC, snapshot).map_err(|error| {
                io::Error::other(format!("cannot write {}: {error}", path.display()))
            })?;
            *self.newest.lock() = Some(snapshot.clone());
        }
        Ok(())
    }
}
