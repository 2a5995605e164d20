//! The data directory: its lock, whose it is, and whether its broker last stopped cleanly.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use evenkeel_host::overlap;
use evenkeel_log::disk::{Disk, File, if_present, read_all, replace};
use evenkeel_log::{Journal, Restored};
use evenkeel_metadata::{
    BrokerEpoch, BrokerId, FormatLevel, NEWEST_FORMAT_LEVEL, OLDEST_FORMAT_LEVEL,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Volume;

const IDENTITY_FILE: &str = "evenkeel.json";
const LOCK_FILE: &str = ".lock";
const CLEAN_FILE: &str = ".clean-shutdown";
const METADATA_FOLDER: &str = ".metadata";
/// A release that opens a directory of a lower level would overlook the journal.
const JOURNAL_SINCE: FormatLevel = 2;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    /// The format level that this broker has seen its cluster reach.
    format_version: FormatLevel,
    node_id: BrokerId,
    disk_id: Uuid,
    /// Absent until the broker bootstraps or joins a cluster.
    cluster_id: Option<String>,
}

/// A data directory that this process holds locked.
pub struct DataDir {
    volume: Arc<Volume>,
    journal: Arc<Journal>,
    identity: Mutex<Identity>,
    clean_since: Option<BrokerEpoch>,
    _lock: Arc<dyn File>,
}

impl DataDir {
    /// Creates or checks the volume's directory, locks it, removes the mark of a clean shutdown, and
    /// replays the journal. A directory that is refused is left as it was.
    pub fn open(
        volume: Arc<Volume>,
        node_id: BrokerId,
        cluster_id: Option<&str>,
    ) -> anyhow::Result<Self> {
        Self::claim(volume.clone(), node_id, cluster_id).with_context(|| unusable(&volume))
    }

    /// Locks the directory of a stopped broker, whichever that is.
    pub fn open_stopped(volume: Arc<Volume>) -> anyhow::Result<Self> {
        let open = || {
            read_identity(&volume)?.context("no broker has run in it")?;
            let lock = lock(&volume)?;
            let identity = read_identity(&volume)?.context("no broker has run in it")?;
            Self::new(volume.clone(), identity, None, lock)
        };
        open().with_context(|| unusable(&volume))
    }

    fn claim(
        volume: Arc<Volume>,
        node_id: BrokerId,
        cluster_id: Option<&str>,
    ) -> anyhow::Result<Self> {
        volume.create_dir(volume.dir())?;
        if read_identity(&volume)?.is_none() {
            ensure_holds_no_logs(&volume)?;
        }
        let lock = lock(&volume)?;
        let fresh = Identity {
            format_version: OLDEST_FORMAT_LEVEL,
            node_id,
            disk_id: Uuid::new_v4(),
            cluster_id: None,
        };
        let mut identity = read_identity(&volume)?.unwrap_or_else(|| fresh.clone());
        identity.ensure_matches(node_id, cluster_id)?;

        let mut clean_since = take_clean_mark(&volume)?;
        if identity.disk_id == fresh.disk_id || !holds_metadata(&volume)? {
            // Its votes are forgotten, so this disk must not speak under its old name.
            identity.disk_id = fresh.disk_id;
            clean_since = None;
            volume.create_dir(&volume.dir().join(METADATA_FOLDER))?;
            identity.write(&volume)?;
            volume.sync_dir(&volume.dir().join(".."))?;
        }
        Self::new(volume, identity, clean_since, lock)
    }

    fn new(
        volume: Arc<Volume>,
        identity: Identity,
        clean_since: Option<BrokerEpoch>,
        lock: Arc<dyn File>,
    ) -> anyhow::Result<Self> {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let journal = Arc::new(Journal::new(volume.clone(), volume.dir(), high ^ low));
        let sync_all = |all| overlap(all, |it: Restored| it.sync(&*volume)).into_iter().collect();
        journal.replay(sync_all).context("cannot replay its journal")?;
        if identity.format_version >= JOURNAL_SINCE {
            journal.enable();
        }
        Ok(Self { volume, journal, identity: Mutex::new(identity), clean_since, _lock: lock })
    }

    pub fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    /// Where partitions' folders sit.
    pub fn path(&self) -> &Path {
        self.volume.dir()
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
    pub fn mark_unclean(&mut self) {
        self.clean_since = None;
    }

    /// Records that every log is flushed and closed. Nothing may be written afterwards.
    pub fn mark_clean(&self, epoch: BrokerEpoch) -> io::Result<()> {
        replace(&*self.volume, &self.path().join(CLEAN_FILE), format!("{epoch}\n").as_bytes())
    }

    pub fn node_id(&self) -> BrokerId {
        self.identity.lock().node_id
    }

    pub fn metadata_path(&self) -> PathBuf {
        self.path().join(METADATA_FOLDER)
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.identity.lock().cluster_id.clone()
    }

    pub fn format_level(&self) -> FormatLevel {
        self.identity.lock().format_version
    }

    /// From now on, a release that does not support `level` refuses the directory.
    pub fn raise_format_level(&self, level: FormatLevel) -> io::Result<()> {
        // Written outside the lock, which Raft's thread takes for every connection.
        let raised = Identity { format_version: level, ..self.identity.lock().clone() };
        raised.write(&self.volume)?;
        self.identity.lock().format_version = level;
        if level >= JOURNAL_SINCE {
            self.journal.enable();
        }
        Ok(())
    }

    /// Binds a blank directory to a cluster, for good.
    pub fn join_cluster(&self, cluster_id: &str) -> anyhow::Result<()> {
        let mut identity = self.identity.lock();
        identity.ensure_matches(identity.node_id, Some(cluster_id))?;
        if identity.cluster_id.is_none() {
            let joined = Identity { cluster_id: Some(cluster_id.into()), ..identity.clone() };
            joined.write(&self.volume).context("cannot record the cluster's id")?;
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

    fn write(&self, volume: &Volume) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        replace(volume, &volume.dir().join(IDENTITY_FILE), text.as_bytes())
    }
}

fn unusable(volume: &Volume) -> String {
    format!("cannot use the data directory {}", volume.dir().display())
}

fn read_identity(volume: &Volume) -> anyhow::Result<Option<Identity>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct AnyFormat {
        format_version: u32,
    }

    let Some(text) = read_all(volume, &volume.dir().join(IDENTITY_FILE))? else { return Ok(None) };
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
fn ensure_holds_no_logs(volume: &Volume) -> anyhow::Result<()> {
    for entry in volume.list(volume.dir())? {
        let name = entry.name;
        let is_partition = entry.size.is_none()
            && name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok());
        let is_metadata = name == METADATA_FOLDER && holds_metadata(volume)?;
        if is_partition || is_metadata || name == "meta.properties" {
            bail!(
                "it holds `{name}` but no {IDENTITY_FILE}, so its data may be another program's; \
                 give the broker an empty directory"
            );
        }
    }
    Ok(())
}

fn lock(volume: &Volume) -> anyhow::Result<Arc<dyn File>> {
    let file = volume.create(&volume.dir().join(LOCK_FILE))?;
    let is_ours = file.try_lock().context("cannot lock it")?;
    ensure!(is_ours, "it is locked by another broker that is running");
    Ok(file)
}

fn take_clean_mark(volume: &Volume) -> io::Result<Option<BrokerEpoch>> {
    let path = volume.dir().join(CLEAN_FILE);
    let Some(text) = read_all(volume, &path)? else { return Ok(None) };
    volume.remove(&path)?;
    volume.sync_dir(volume.dir())?;
    Ok(String::from_utf8_lossy(&text).trim().parse().ok())
}

fn holds_metadata(volume: &Volume) -> io::Result<bool> {
    let entries = if_present(volume.list(&volume.dir().join(METADATA_FOLDER)))?;
    Ok(entries.is_some_and(|entries| !entries.is_empty()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn open(path: &Path, node_id: BrokerId, cluster_id: Option<&str>) -> anyhow::Result<DataDir> {
        DataDir::open(Volume::new(Arc::new(evenkeel_log::OsDisk), path, 1)?, node_id, cluster_id)
    }

    /// A directory in which broker 1 of cluster `ours` has run and stopped cleanly.
    fn used() -> (tempfile::TempDir, Uuid) {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("lost+found")).unwrap();
        let dir = open(folder.path(), 1, None).unwrap();
        fs::write(dir.metadata_path().join("log"), "").unwrap();
        dir.join_cluster("ours").unwrap();
        dir.mark_clean(7).unwrap();
        let disk_id = dir.disk_id();
        (folder, disk_id)
    }

    fn refusal(path: &Path, node_id: BrokerId, cluster_id: Option<&str>) -> String {
        format!("{:#}", open(path, node_id, cluster_id).err().unwrap())
    }

    #[test]
    fn a_clean_shutdown_is_reported_to_the_next_start_only() {
        let (folder, disk_id) = used();
        for expected in [Some(7), None] {
            let dir = open(folder.path(), 1, Some("ours")).unwrap();
            assert_eq!((dir.clean_since(), dir.disk_id()), (expected, disk_id));
        }
    }

    #[test]
    fn another_broker_or_cluster_is_refused_and_the_clean_mark_stays() {
        let (folder, _) = used();
        assert!(refusal(folder.path(), 2, None).contains("belongs to broker 1"));
        assert!(refusal(folder.path(), 1, Some("theirs")).contains("belongs to cluster ours"));
        assert_eq!(open(folder.path(), 1, None).unwrap().clean_since(), Some(7));
    }

    #[test]
    fn a_disk_that_lost_its_votes_gets_a_new_id_but_keeps_its_cluster() {
        let (folder, disk_id) = used();
        fs::remove_dir_all(folder.path().join(METADATA_FOLDER)).unwrap();
        let dir = open(folder.path(), 1, None).unwrap();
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
