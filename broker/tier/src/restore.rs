//! Copies a backup under a new cluster's own id, and says how each partition comes back from it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, bail};
use evenkeel_metadata::PartitionId;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Backup, Folder, Key, Manifest, PartitionBackup, Segment, Store, StoreError};

const REQUESTS_AT_ONCE: usize = 32;
const MOST_CLUSTERS_NAMED: usize = 10;

/// What a partition's first leader does.
#[derive(Debug, Serialize, Deserialize)]
pub struct PartitionRestore {
    pub start: i64,
    /// For the catalog. Every transaction in them was decided when the backup was taken.
    pub remote: Vec<Arc<Segment>>,
    /// For its log, each up to an offset. Transactions that are open after the last are aborted.
    pub local: Vec<(Folder, Arc<Segment>, i64)>,
    pub end: i64,
}

impl PartitionRestore {
    /// `chain` is the backup's segments, oldest first, each with the offset up to which it counts.
    fn new(backup: &PartitionBackup, mut chain: Vec<(Arc<Segment>, i64)>) -> Self {
        let is_settled = |(segment, end): &(Arc<Segment>, i64)| {
            *end == segment.end_offset() && *end <= backup.stable
        };
        let rest = chain.split_off(chain.iter().rposition(is_settled).map_or(0, |last| last + 1));
        let rest = rest.into_iter().map(|(segment, end)| (Folder::Segments, segment, end));
        let copy = backup.copy.iter().map(|it| (Folder::Copies, it.clone(), it.end_offset()));
        let remote = chain.into_iter().map(|(segment, _)| segment).collect();
        Self { start: backup.start, remote, local: rest.chain(copy).collect(), end: backup.end }
    }
}

/// A segment that is missing or damaged, and the offset at which it ended.
#[derive(Debug, thiserror::Error)]
#[error("{0}; put it back, or restore what is left")]
struct Lost(StoreError, i64);

/// How many objects a [`Copier`] has found, and how many of them are copied.
#[derive(Debug, Default)]
pub struct Progress {
    pub found: AtomicU64,
    pub copied: AtomicU64,
}

/// It only reads from the source. What it has learnt serves its next try, with a newer backup too: a
/// source that is alive deletes old objects meanwhile.
pub struct Copier {
    own: Store,
    progress: Arc<Progress>,
    footers: Mutex<BTreeMap<Key, Arc<Segment>>>,
}

impl Copier {
    pub fn new(own: Store, progress: Arc<Progress>) -> Self {
        Self { own, progress, footers: Mutex::default() }
    }

    /// Copies all objects of a cluster's newest backup, then its manifest under `name`. With
    /// `what_is_left`, a partition that has lost objects starts after the last of them.
    pub async fn copy(
        &self,
        source_id: &str,
        name: &str,
        what_is_left: bool,
    ) -> anyhow::Result<()> {
        let source = self.own.of_cluster(source_id);
        let Some((_, mut manifest)) = Manifest::newest(&source).await? else {
            let others = self.clusters_with_backups().await?;
            bail!("the store has no backup of cluster {source_id:?}; it has backups of {others:?}");
        };
        if what_is_left {
            self.skip_lost_objects(&source, &mut manifest.backup).await?;
        }
        let present: BTreeSet<_> = self.own.list().try_collect().await?;
        let mut objects = Vec::new();
        for (id, PartitionRestore { remote, local, .. }) in self.plan(&source, &manifest).await? {
            let remote = remote.into_iter().map(|segment| (Folder::Segments, segment));
            let all = local.into_iter().map(|(folder, segment, _)| (folder, segment)).chain(remote);
            objects.extend(all.map(|(folder, it)| (Key::Segment(folder, id, it.id), it.bytes())));
        }
        self.progress.found.store(objects.len() as u64, Relaxed);
        objects.retain(|(key, _)| !present.contains(key));
        self.progress
            .copied
            .store(self.progress.found.load(Relaxed) - objects.len() as u64, Relaxed);
        // The oldest are the first that the source deletes.
        objects.sort();
        let copy = |(key, bytes)| {
            let source = &source;
            async move {
                self.own.copy(source, &key, bytes).await?;
                self.progress.copied.fetch_add(1, Relaxed);
                Ok::<_, StoreError>(())
            }
        };
        stream::iter(objects).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, copy).await?;
        Ok(manifest.write(&self.own, name).await?)
    }

    /// This cluster's own copy of a backup.
    pub async fn open(
        &self,
        name: &str,
    ) -> anyhow::Result<(Manifest, Vec<(PartitionId, PartitionRestore)>)> {
        let manifest = Manifest::read(&self.own, name).await?;
        let partitions = self.plan(&self.own, &manifest).await?;
        Ok((manifest, partitions))
    }

    async fn plan(
        &self,
        store: &Store,
        manifest: &Manifest,
    ) -> anyhow::Result<Vec<(PartitionId, PartitionRestore)>> {
        let plan = |id: PartitionId| async move {
            let backup = &manifest.backup.partitions[&id];
            anyhow::Ok((id, PartitionRestore::new(backup, self.chain(store, id, backup).await?)))
        };
        let ids = Vec::from_iter(manifest.backup.partitions.keys().copied());
        stream::iter(ids).map(plan).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    async fn chain(
        &self,
        store: &Store,
        partition: PartitionId,
        backup: &PartitionBackup,
    ) -> anyhow::Result<Vec<(Arc<Segment>, i64)>> {
        let (mut chain, mut next) = (Vec::new(), backup.last);
        while let Some((id, end)) = next {
            let footer = self.footer(store, Key::Segment(Folder::Segments, partition, id)).await;
            let segment = footer.map_err(|error| match error {
                StoreError::Failed(_) => anyhow::Error::from(error),
                lost => Lost(lost, end).into(),
            })?;
            next = match segment.base_offset {
                base if base <= backup.start => None,
                base => Some((segment.previous.context("a backup's segments leave a gap")?, base)),
            };
            chain.push((segment, end));
        }
        chain.reverse();
        Ok(chain)
    }

    async fn footer(&self, store: &Store, key: Key) -> Result<Arc<Segment>, StoreError> {
        if let Some(known) = self.footers.lock().get(&key) {
            return Ok(known.clone());
        }
        let segment = Arc::new(store.footer(&key).await?);
        self.footers.lock().insert(key, segment.clone());
        Ok(segment)
    }

    /// What came before a lost object goes too: it may be aborted, or a key's older value.
    async fn skip_lost_objects(&self, source: &Store, backup: &mut Backup) -> anyhow::Result<()> {
        let present: BTreeSet<_> = source.list().try_collect().await?;
        self.footers.lock().retain(|key, _| present.contains(key));
        let names = BTreeMap::from_iter(backup.topics.iter().map(|it| (it.id, &it.name)));
        for (&id, saved) in &mut backup.partitions {
            let is_lost =
                |it: &&Arc<Segment>| !present.contains(&Key::Segment(Folder::Copies, id, it.id));
            let lost_copy = saved.copy.iter().rfind(is_lost).map(|it| it.end_offset());
            let lost_segment = match self.chain(source, id, saved).await {
                Ok(_) => None,
                Err(error) => Some(error.downcast::<Lost>()?.1),
            };
            let Some(start) = lost_copy.max(lost_segment) else { continue };
            let (topic, partition) = (names[&id.topic], id.index);
            tracing::warn!(
                topic,
                partition,
                "the backup has lost the records before offset {start}"
            );
            (saved.start, saved.stable) = (start, saved.stable.max(start));
            saved.last.take_if(|(_, end)| *end <= start);
            saved.copy.retain(|it| it.end_offset() > start);
        }
        Ok(())
    }

    async fn clusters_with_backups(&self) -> Result<Vec<String>, StoreError> {
        let mut found = Vec::new();
        for id in self.own.clusters().await? {
            if found.len() < MOST_CLUSTERS_NAMED
                && !self.own.of_cluster(&id).manifests().await?.is_empty()
            {
                found.push(id);
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::chain;

    /// The ends of what goes to the catalog, and of what goes to the log.
    fn split(stable: i64, ends: &[i64]) -> (Vec<i64>, Vec<i64>) {
        let end = *ends.last().unwrap();
        let backup = PartitionBackup { start: 0, stable, end, last: None, copy: Vec::new() };
        let segments = chain(1, None, 0, &[10, 20, 30]).into_iter().zip(ends.iter().copied());
        let plan = PartitionRestore::new(&backup, segments.collect());
        (
            plan.remote.iter().map(|it| it.end_offset()).collect(),
            plan.local.iter().map(|it| it.2).collect(),
        )
    }

    #[test]
    fn a_segment_stays_remote_unless_it_has_an_open_transaction_or_passes_the_end() {
        assert_eq!(split(30, &[10, 20, 30]), (vec![10, 20, 30], vec![]));
        assert_eq!(split(25, &[10, 20, 25]), (vec![10, 20], vec![25]));
        assert_eq!(split(12, &[10, 20, 30]), (vec![10], vec![20, 30]));
        assert_eq!(split(20, &[10, 15, 30]), (vec![10], vec![15, 30]));
    }
}
