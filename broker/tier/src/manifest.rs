//! A backup's manifest. It is written once every object that it names is in the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenkeel_coordinator::groups::SavedOffset;
use evenkeel_metadata::{PartitionId, SavedSettings, SavedTopic};
use serde::{Deserialize, Serialize};

use crate::{Folder, Key, Segment, SegmentId, Store, StoreError, encoding};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// It has all that was committed by then.
    pub taken_ms: i64,
    pub backup: Backup,
}

/// A cluster at a moment at which no transaction was partly committed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup {
    pub settings: SavedSettings,
    pub topics: Vec<SavedTopic>,
    pub partitions: BTreeMap<PartitionId, PartitionBackup>,
    pub offsets: Vec<SavedOffset>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionBackup {
    pub start: i64,
    /// Transactions that were open at `end` began here or later.
    pub stable: i64,
    pub end: i64,
    /// The last of its segments, and the offset up to which that counts. Each names the one before.
    pub last: Option<(SegmentId, i64)>,
    /// For a compacted log: what was on its leader's disk.
    pub copy: Vec<Arc<Segment>>,
}

impl Manifest {
    /// A later backup's sorts later: another coordinator begins at a later version of the metadata.
    pub fn name(metadata_version: u64, serial: u64) -> String {
        format!("{metadata_version:020}-{serial:020}")
    }

    pub async fn write(&self, store: &Store, name: &str) -> Result<(), StoreError> {
        store.put(&Key::Manifest(name.into()), vec![encoding::seal(self).into()]).await
    }

    pub async fn read(store: &Store, name: &str) -> Result<Self, StoreError> {
        let key = Key::Manifest(name.into());
        encoding::unseal(&store.get(&key).await?).map_err(|why| store.unreadable(&key, why))
    }

    /// The newest, with its name.
    pub async fn newest(store: &Store) -> Result<Option<(String, Self)>, StoreError> {
        let Some(Key::Manifest(name)) = store.manifests().await?.pop() else { return Ok(None) };
        Self::read(store, &name).await.map(|manifest| Some((name, manifest)))
    }
}

impl Backup {
    /// Drops the offsets of partitions that it lacks, and holds the others to their partitions' ends.
    pub fn fit_offsets(&mut self) {
        let ids = BTreeMap::from_iter(self.topics.iter().map(|topic| (&topic.name, topic.id)));
        self.offsets.retain_mut(|saved| {
            let id = ids.get(&saved.topic).map(|&topic| PartitionId { topic, index: saved.index });
            let Some(partition) = id.and_then(|id| self.partitions.get(&id)) else { return false };
            if saved.offset > partition.end {
                (saved.offset, saved.leader_epoch) = (partition.end, -1);
            }
            true
        });
        self.offsets.sort();
    }

    /// Whether this is an object of a compacted log's copy that it needs.
    pub fn has_copy(&self, key: &Key) -> bool {
        let Key::Segment(Folder::Copies, partition, id) = key else { return false };
        self.partitions.get(partition).is_some_and(|it| it.copy.iter().any(|it| it.id == *id))
    }
}
