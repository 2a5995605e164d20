//! Holds a listing of the store against the backup that came before it. Nothing else would notice an
//! object that is gone, until a consumer or a restore needed it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use evenkeel_metadata::{PartitionId, REMOTE_SEGMENTS_TOPIC};
use evenkeel_tier::{Backup, Folder, Key, SegmentId};
use futures::{StreamExt, stream};

use super::sweep::QUESTIONS_AT_ONCE;
use crate::tiering::Tiering;
use crate::tiering::catalog::FindMissing;

pub(super) struct Audit {
    /// The marker, the manifest and the copies that are yet to be listed.
    unseen: BTreeSet<Key>,
    /// Each partition's last segment, and those that have been listed.
    segments: BTreeMap<PartitionId, (SegmentId, BTreeSet<SegmentId>)>,
}

impl Audit {
    pub fn of(tiering: &Tiering, name: &str, backup: &Backup) -> Self {
        let marker = tiering.replicas.state().topic_named(REMOTE_SEGMENTS_TOPIC).map(|it| it.id);
        let mut unseen = BTreeSet::from_iter(marker.map(Key::Marker));
        unseen.insert(Key::Manifest(name.into()));
        let mut segments = BTreeMap::new();
        for (&id, partition) in &backup.partitions {
            unseen.extend(partition.copy.iter().map(|it| Key::Segment(Folder::Copies, id, it.id)));
            segments.extend(partition.last.map(|(last, _)| (id, (last, BTreeSet::new()))));
        }
        Self { unseen, segments }
    }

    pub fn note(&mut self, key: &Key) {
        match key {
            Key::Segment(Folder::Segments, partition, id) => {
                self.segments.entry(*partition).and_modify(|(_, listed)| _ = listed.insert(*id));
            }
            other => _ = self.unseen.remove(other),
        }
    }

    /// Once all is listed, reports the segments that are gone. Returns the other objects that are.
    pub async fn finish(self, tiering: &Arc<Tiering>) -> anyhow::Result<BTreeSet<Key>> {
        let ask = |(partition, (last, listed))| async move {
            (
                partition,
                tiering.ask_catalog(partition, FindMissing { partition, last, listed }).await,
            )
        };
        let mut answers = stream::iter(self.segments).map(ask).buffered(QUESTIONS_AT_ONCE);
        let mut missing = Vec::new();
        while let Some((partition, answer)) = answers.next().await {
            missing.extend(answer?.map(|segment| (partition, segment)));
        }
        tiering.note_missing(&missing);
        Ok(self.unseen)
    }
}
