//! What a broker says of tiering, in its log, its configs and its metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use evenkeel_metadata::PartitionId;
use evenkeel_tier::{Folder, Key, Progress, Requests, Segment, SegmentId, Store, StoreError};
use tokio::time::Instant;

use super::Tiering;

/// A bad object is reported for this long after a reader last met it, unless it is read whole.
const DAMAGE_SHOWN: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Notes {
    /// Why this broker doesn't use its store, though that works.
    obstacle: Option<String>,
    /// The last block that a reader found bad: its object, its index, the words and the time.
    damage: Option<((PartitionId, SegmentId, usize), String, Instant)>,
    /// The rest are the backup coordinator's.
    missing: Option<String>,
    pub backup_ms: Option<i64>,
    /// Why its last try at a backup or a restore failed, or what that waits for.
    delay: Option<String>,
    pub restore: Arc<Progress>,
}

/// A name for DescribeConfigs, a description, and the value if there is one.
pub type StatusRow = (&'static str, &'static str, Option<String>);

impl Tiering {
    /// Why this broker can't upload, or can't read all that is uploaded.
    pub fn trouble(&self) -> Option<String> {
        let Some((store, _)) = self.store.get() else {
            let is_needed = self.settings.remote.is_none() && self.replicas.state().is_tiered();
            return is_needed
                .then(|| "the cluster is tiered, and this broker has no --remote-url".into());
        };
        let (failure, notes) = (store.failure(), self.notes.lock());
        let damage =
            notes.damage.as_ref().filter(|it| it.2.elapsed() < DAMAGE_SHOWN).map(|it| &it.1);
        failure.or(notes.obstacle.as_ref().or(notes.missing.as_ref()).or(damage).cloned())
    }

    /// On the backup coordinator: the time up to which the newest complete backup has everything.
    pub fn backup_ms(&self) -> Option<i64> {
        self.notes.lock().backup_ms
    }

    pub fn is_in_use(&self) -> bool {
        self.settings.remote.is_some() || self.replicas.state().is_tiered()
    }

    pub fn requests(&self) -> Option<&Requests> {
        self.store.get().map(|(store, _)| store.requests())
    }

    pub fn cached_bytes(&self) -> u64 {
        self.store.get().map_or(0, |(_, cache)| cache.bytes())
    }

    /// The size of what is in the store, of the partitions that are led here.
    pub fn remote_bytes(&self) -> u64 {
        let leaderships = Vec::from_iter(self.leaderships.lock().values().cloned());
        leaderships.iter().filter_map(|it| it.with_lineage(|lineage| lineage.bytes())).sum()
    }

    /// Kafka's protocol has no other place for these.
    pub fn status(&self) -> Vec<StatusRow> {
        if !self.is_in_use() {
            return Vec::new();
        }
        let (trouble, cluster, notes) = (self.trouble(), self.replicas.state(), self.notes.lock());
        let (copied, found) =
            (notes.restore.copied.load(Relaxed), notes.restore.found.load(Relaxed));
        let restore =
            cluster.restore().map(|restore| match (&restore.manifest, self.source_of(restore)) {
                (None, source) if found == 0 => format!("reading the backup of {source}"),
                (None, source) => {
                    format!("copying the backup of {source}: {copied} of {found} objects")
                }
                (Some(_), _) => "loading the backup".to_owned(),
            });
        let url = self.settings.remote.as_ref().map(|it| it.url.clone());
        let backup_ms = notes.backup_ms.map(|ms| ms.to_string());
        vec![
            ("remote.status.url", "This broker's object store.", url),
            ("remote.status.error", "What is wrong with it.", trouble),
            (
                "remote.status.backup.ms",
                "The time of the newest backup, if this broker takes them.",
                backup_ms,
            ),
            (
                "remote.status.backup.error",
                "What holds up the next backup, or the restore.",
                notes.delay.clone(),
            ),
            ("remote.status.restore", "How far the restore is, until it ends.", restore),
        ]
    }

    /// Notes how the read of a block went.
    pub(super) fn note_read(
        &self,
        id: PartitionId,
        segment: &Segment,
        index: usize,
        error: Option<&StoreError>,
    ) {
        let block = (id, segment.id, index);
        match error {
            None => drop(self.notes.lock().damage.take_if(|it| it.0 == block)),
            Some(StoreError::Failed(_)) => {}
            Some(error) => {
                let text = self.describe_damage(id, segment, error);
                let earlier =
                    self.notes.lock().damage.replace((block, text.clone(), Instant::now()));
                if earlier.is_none_or(|earlier| earlier.1 != text) {
                    tracing::error!("{text}");
                }
            }
        }
    }

    /// Notes each partition's newest segment that a whole listing lacked.
    pub(super) fn note_missing(&self, missing: &[(PartitionId, Arc<Segment>)]) {
        let describe =
            |((id, segment), (store, _)): (&(PartitionId, Arc<Segment>), &(Store, _))| {
                let error = store.missing(&Key::Segment(Folder::Segments, *id, segment.id));
                let text = self.describe_damage(*id, segment, &error);
                anyhow::anyhow!("{text} (partitions that lack objects: {})", missing.len())
            };
        let error = missing.first().zip(self.store.get()).map(describe);
        replace_and_log(&mut self.notes.lock().missing, error, "a whole backup");
    }

    pub(super) fn has_missing_objects(&self) -> bool {
        self.notes.lock().missing.is_some()
    }

    fn describe_damage(&self, id: PartitionId, segment: &Segment, error: &StoreError) -> String {
        let (name, end) = (self.replicas.state().partition_name(id), segment.end_offset());
        format!("{error}; put it back, or delete the records of {name} before offset {end}")
    }

    pub(super) fn note_obstacle(&self, error: Option<anyhow::Error>) {
        replace_and_log(&mut self.notes.lock().obstacle, error, "tiered storage");
    }

    pub(super) fn note_delay(&self, error: Option<anyhow::Error>) {
        let what = if self.is_restoring() { "the restore" } else { "the backup" };
        replace_and_log(&mut self.notes.lock().delay, error, what);
    }
}

fn replace_and_log(note: &mut Option<String>, error: Option<anyhow::Error>, what: &str) {
    let text = error.map(|error| format!("{error:#}"));
    if let Some(text) = text.as_ref().filter(|_| text != *note) {
        tracing::warn!("{what} waits: {text}");
    }
    *note = text;
}
