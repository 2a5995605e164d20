//! The data directory: its lock, whose it is, and whether its broker last stopped cleanly.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use evenkeel_metadata::{
    BrokerEpoch, BrokerId, FormatLevel, NEWEST_FORMAT_LEVEL, OLDEST_FORMAT_LEVEL,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::settings::Settings;

const IDENTITY_FILE: &str = "evenkeel.json";
const LOCK_FILE: &str = ".lock";
const CLEAN_FILE: &str = ".clean-shutdown";
const METADATA_FOLDER: &str = ".metadata";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    /// The format level that this broker has seen its cluster reach.
    format_version: FormatLevel,
    node_id: BrokerId,
    disk_id: Uuid,
    /// Absent until the broker founds or joins a cluster.
    cluster_id: Option<String>,
}

/// A data directory that this process holds locked.
pub struct DataDir {
    path: PathBuf,
    identity: Mutex<Identity>,
    clean_since: Option<BrokerEpoch>,
    _lock: File,
}

impl DataDir {
    /// Creates or checks the directory, locks it, and removes the mark of a clean shutdown.
    /// A directory that is refused is left as it was.
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let path = &settings.data_dir;
        Self::claim(path, settings.node_id, settings.cluster_id.as_deref())
            .with_context(|| format!("cannot use the data directory {}", path.display()))
    }

    /// Locks the directory of a stopped broker, whichever that is.
    pub(crate) fn open_stopped(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            read_identity(path)?.context("no broker has run in it")?;
            let lock = lock(path)?;
            let identity = Mutex::new(read_identity(path)?.context("no broker has run in it")?);
            anyhow::Ok(Self { path: path.into(), identity, clean_since: None, _lock: lock })
        };
        open().with_context(|| format!("cannot use the data directory {}", path.display()))
    }

    fn claim(path: &Path, node_id: BrokerId, cluster_id: Option<&str>) -> anyhow::Result<Self> {
        fs::create_dir_all(path)?;
        if read_identity(path)?.is_none() {
            ensure_holds_no_logs(path)?;
        }
        let lock = lock(path)?;
        let fresh = Identity {
            format_version: OLDEST_FORMAT_LEVEL,
            node_id,
            disk_id: Uuid::new_v4(),
            cluster_id: None,
        };
        let mut identity = read_identity(path)?.unwrap_or_else(|| fresh.clone());
        identity.ensure_matches(node_id, cluster_id)?;

        let mut clean_since = take_clean_mark(path)?;
        let metadata = path.join(METADATA_FOLDER);
        if identity.disk_id == fresh.disk_id || is_missing_or_empty(&metadata)? {
            // Its votes are forgotten, so this disk must not speak under its old name.
            identity.disk_id = fresh.disk_id;
            clean_since = None;
            fs::create_dir_all(&metadata)?;
            identity.write(path)?;
            sync_parent(&path.canonicalize()?)?;
        }
        Ok(Self { path: path.into(), identity: Mutex::new(identity), clean_since, _lock: lock })
    }

    /// Where partitions' folders sit.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The random id that tells this disk from an earlier one of the same broker.
    pub fn disk_id(&self) -> Uuid {
        self.identity.lock().disk_id
    }

    /// The broker epoch in which the last process shut down, if it did so cleanly.
    pub fn clean_since(&self) -> Option<BrokerEpoch> {
        self.clean_since
    }

    /// Takes the last shutdown for an unclean one, so that the logs must prove themselves again.
    pub fn distrust(&mut self) {
        self.clean_since = None;
    }

    /// Records that every log is flushed and closed. Nothing may be written afterwards.
    pub fn mark_clean(&self, epoch: BrokerEpoch) -> io::Result<()> {
        replace_file(&self.path.join(CLEAN_FILE), format!("{epoch}\n").as_bytes())
    }

    pub(crate) fn node_id(&self) -> BrokerId {
        self.identity.lock().node_id
    }

    pub(crate) fn metadata_path(&self) -> PathBuf {
        self.path.join(METADATA_FOLDER)
    }

    pub(crate) fn cluster_id(&self) -> Option<String> {
        self.identity.lock().cluster_id.clone()
    }

    pub(crate) fn format_level(&self) -> FormatLevel {
        self.identity.lock().format_version
    }

    /// From now on, a release that does not support `level` refuses the directory.
    pub(crate) fn raise_format_level(&self, level: FormatLevel) -> io::Result<()> {
        // Written outside the lock, which Raft's thread takes for every connection.
        let raised = Identity { format_version: level, ..self.identity.lock().clone() };
        raised.write(&self.path)?;
        self.identity.lock().format_version = level;
        Ok(())
    }

    /// Binds a blank directory to a cluster, for good.
    pub(crate) fn join_cluster(&self, cluster_id: &str) -> anyhow::Result<()> {
        let mut identity = self.identity.lock();
        identity.ensure_matches(identity.node_id, Some(cluster_id))?;
        if identity.cluster_id.is_none() {
            let joined = Identity { cluster_id: Some(cluster_id.into()), ..identity.clone() };
            joined.write(&self.path).context("cannot record the cluster's id")?;
            *identity = joined;
        }
        Ok(())
    }
}

impl Identity {
    fn ensure_matches(&self, node_id: BrokerId, cluster_id: Option<&str>) -> anyhow::Result<()> {
        let owner = self.node_id;
        ensure!(
            owner == node_id,
            "it belongs to broker {owner}, not broker {node_id}; start with --node-id {owner}, or \
             on another directory"
        );
        if let (Some(owner), Some(wanted)) = (&self.cluster_id, cluster_id) {
            ensure!(
                owner == wanted,
                "it belongs to cluster {owner}, not cluster {wanted}; a broker joins another \
                 cluster only with an empty directory"
            );
        }
        Ok(())
    }

    fn write(&self, directory: &Path) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        replace_file(&directory.join(IDENTITY_FILE), text.as_bytes())
    }
}

fn read_identity(directory: &Path) -> anyhow::Result<Option<Identity>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct AnyFormat {
        format_version: u32,
    }

    let Some(text) = read_if_present(&directory.join(IDENTITY_FILE))? else { return Ok(None) };
    let damaged = || format!("{IDENTITY_FILE} is damaged");
    let AnyFormat { format_version } = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        format_version <= NEWEST_FORMAT_LEVEL.into(),
        "it has format version {format_version}, and this broker reads up to \
         {NEWEST_FORMAT_LEVEL}; run the newer release that wrote it"
    );
    serde_json::from_slice(&text).map(Some).with_context(damaged)
}

/// A broker deletes the partitions that aren't assigned to it, so it adopts none of unknown origin.
fn ensure_holds_no_logs(directory: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_partition = path.is_dir()
            && name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok());
        let is_metadata = name == METADATA_FOLDER && !is_missing_or_empty(&path)?;
        if is_partition || is_metadata || name == "meta.properties" {
            bail!(
                "it holds `{name}` but no {IDENTITY_FILE}, so its data may be another program's; \
                 give the broker an empty directory"
            );
        }
    }
    Ok(())
}

fn lock(directory: &Path) -> anyhow::Result<File> {
    let file = File::options().create(true).append(true).open(directory.join(LOCK_FILE))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("it is locked by another broker that is running"),
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock it"),
    }
}

fn take_clean_mark(directory: &Path) -> io::Result<Option<BrokerEpoch>> {
    let path = directory.join(CLEAN_FILE);
    let Some(text) = read_if_present(&path)? else { return Ok(None) };
    fs::remove_file(&path)?;
    sync_parent(&path)?;
    Ok(String::from_utf8_lossy(&text).trim().parse().ok())
}

fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn is_missing_or_empty(directory: &Path) -> io::Result<bool> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
        other => Ok(other?.next().is_none()),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Durably gives `path` new contents. A crash leaves the old ones or the new, never a mixture.
pub(crate) fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let mut file = File::create(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    sync_parent(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A directory in which broker 1 of cluster `ours` has run and stopped cleanly.
    fn used() -> (tempfile::TempDir, Uuid) {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("lost+found")).unwrap();
        let dir = DataDir::claim(folder.path(), 1, None).unwrap();
        fs::write(dir.metadata_path().join("log"), "").unwrap();
        dir.join_cluster("ours").unwrap();
        dir.mark_clean(7).unwrap();
        let disk_id = dir.disk_id();
        (folder, disk_id)
    }

    fn refusal(path: &Path, node_id: BrokerId, cluster_id: Option<&str>) -> String {
        format!("{:#}", DataDir::claim(path, node_id, cluster_id).err().unwrap())
    }

    #[test]
    fn a_clean_shutdown_is_reported_to_the_next_start_only() {
        let (folder, disk_id) = used();
        for expected in [Some(7), None] {
            let dir = DataDir::claim(folder.path(), 1, Some("ours")).unwrap();
            assert_eq!((dir.clean_since(), dir.disk_id()), (expected, disk_id));
        }
    }

    #[test]
    fn another_broker_or_cluster_is_refused_and_the_clean_mark_stays() {
        let (folder, _) = used();
        assert!(refusal(folder.path(), 2, None).contains("belongs to broker 1"));
        assert!(refusal(folder.path(), 1, Some("theirs")).contains("belongs to cluster ours"));
        assert_eq!(DataDir::claim(folder.path(), 1, None).unwrap().clean_since(), Some(7));
    }

    #[test]
    fn a_disk_that_lost_its_votes_gets_a_new_id_but_keeps_its_cluster() {
        let (folder, disk_id) = used();
        fs::remove_dir_all(folder.path().join(METADATA_FOLDER)).unwrap();
        let dir = DataDir::claim(folder.path(), 1, None).unwrap();
        assert_ne!(dir.disk_id(), disk_id);
        assert_eq!((dir.cluster_id().as_deref(), dir.clean_since()), (Some("ours"), None));
    }

    #[test]
    fn partitions_of_unknown_origin_are_not_adopted() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("orders-0")).unwrap();
        assert!(refusal(folder.path(), 1, None).contains("`orders-0`"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
