//! The `.metadata` folder: a log, and the snapshot that it continues.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use evenkeel_disk::{DataDir, Volume};
use evenkeel_log::disk;
use parking_lot::Mutex;

use super::committed::CommittedStore;
use super::file::{self, Magic, RaftFileError};
use super::log::{LogStore, RaftLog};
use super::types::Snapshot;

const LOG_FILE: &str = "log";
const SNAPSHOT_FILE: &str = "snapshot";
const SNAPSHOT_MAGIC: Magic = b"EKRAFTSN";
const REPAIR: &str = "if most voters are healthy, move that folder away and start the broker \
                      again: it will copy the metadata from them";

/// The folder's contents, read but not yet touched.
pub struct RaftFiles {
    volume: Arc<Volume>,
    folder: PathBuf,
    pub log: RaftLog,
    /// `None` until the log's file exists.
    intact_bytes: Option<u64>,
    pub snapshot: Option<Snapshot>,
}

impl RaftFiles {
    pub fn read(dir: &DataDir) -> anyhow::Result<Self> {
        let (volume, folder) = (dir.volume().clone(), dir.metadata_path());
        let unreadable = |name: &str, error: RaftFileError| {
            let path = folder.join(name);
            let advice = match error {
                RaftFileError::Damaged(_) => format!("; {REPAIR}"),
                _ => String::new(),
            };
            anyhow::anyhow!("cannot read {}: {error}{advice}", path.display())
        };
        let log =
            RaftLog::read(&volume, &folder.join(LOG_FILE)).map_err(|e| unreadable(LOG_FILE, e))?;
        let snapshot = file::read::<Snapshot>(&volume, &folder.join(SNAPSHOT_FILE), SNAPSHOT_MAGIC)
            .map_err(|error| unreadable(SNAPSHOT_FILE, error))?
            .and_then(|mut contents| contents.frames.pop());
        let covered = snapshot.as_ref().and_then(|snapshot| snapshot.meta.last);
        let (log, intact_bytes) = match log {
            Some((log, _)) if log.purged > covered => {
                bail!("{} lacks the snapshot that its log continues; {REPAIR}", folder.display())
            }
            Some((log, intact_bytes)) => (log, Some(intact_bytes)),
            None if snapshot.is_some() => bail!("{} lacks its log; {REPAIR}", folder.display()),
            None => (RaftLog::default(), None),
        };
        Ok(Self { volume, folder, log, intact_bytes, snapshot })
    }

    /// Opens the files for writing.
    pub async fn resume(self) -> anyhow::Result<(LogStore, SnapshotStore)> {
        let Self { volume, folder, log, intact_bytes, snapshot } = self;
        let path = folder.join(LOG_FILE);
        let resuming = async {
            let intact_bytes = match intact_bytes {
                Some(bytes) => bytes,
                None => {
                    let bytes = log.encode()?;
                    file::replace(&volume, &path, bytes.clone())
                        .await
                        .map(|()| bytes.len() as u64)?
                }
            };
            let committed = CommittedStore::open(volume.clone(), &folder)?;
            LogStore::resume(volume.clone(), path.clone(), log, intact_bytes, committed)
        };
        let log = resuming.await.with_context(|| format!("cannot write {}", path.display()))?;
        let path = Arc::new(tokio::sync::Mutex::new(folder.join(SNAPSHOT_FILE)));
        Ok((log, SnapshotStore { volume, path, newest: Arc::new(Mutex::new(snapshot)) }))
    }

    /// Replaces the folder's contents. The snapshot goes first, so a crash leaves no gap.
    pub fn overwrite(&self, snapshot: &Snapshot, log: &RaftLog) -> io::Result<()> {
        let replace =
            |name, bytes: Vec<u8>| disk::replace(&*self.volume, &self.folder.join(name), &bytes);
        replace(SNAPSHOT_FILE, file::whole(SNAPSHOT_MAGIC, snapshot)?)?;
        replace(LOG_FILE, log.encode()?)
    }
}

/// The newest snapshot, on disk and in memory. Clones share it.
#[derive(Clone)]
pub struct SnapshotStore {
    volume: Arc<Volume>,
    /// Locked while the file is written.
    path: Arc<tokio::sync::Mutex<PathBuf>>,
    newest: Arc<Mutex<Option<Snapshot>>>,
}

impl SnapshotStore {
    pub fn newest(&self) -> Option<Snapshot> {
        self.newest.lock().clone()
    }

    /// Makes `snapshot` durable, unless a newer one overtook it.
    pub async fn save(&self, snapshot: &Snapshot) -> io::Result<()> {
        let path = self.path.lock().await;
        if self.newest().is_none_or(|newest| newest.meta.last <= snapshot.meta.last) {
            let shared = snapshot.clone();
            let bytes = evenkeel_host::spawn_blocking(move || file::whole(SNAPSHOT_MAGIC, &shared));
            file::replace(&self.volume, &path, bytes.await??).await?;
            *self.newest.lock() = Some(snapshot.clone());
        }
        Ok(())
    }
}
