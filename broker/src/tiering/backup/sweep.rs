//! Finds the objects that nothing uses, by listing the store. It is the only way in which any is deleted,
//! so an upload that failed, a crash and a deleted topic need no record of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use evenkeel_metadata::{PartitionId, REMOTE_SEGMENTS_TOPIC};
use evenkeel_tier::{Backup, Folder, Key, SegmentId, StoreError};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::audit::Audit;
use crate::tiering::Tiering;
use crate::tiering::catalog::FindUnused;

/// A hundred requests. A larger store is listed over several backups.
const OBJECTS_PER_BACKUP: usize = 100_000;
/// A request that timed out may land at any time, so even an idle cluster lists its store this often.
const MOST_BACKUPS_SKIPPED: u32 = 60;
pub(super) const QUESTIONS_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Sweep {
    /// Found unused after the last backup. They go after the next, which can't have taken any of them up.
    condemned: Vec<Key>,
    listing: Option<(BoxStream<'static, Result<Key, StoreError>>, Audit)>,
    backups_until_due: u32,
}

impl Sweep {
    /// Notes that there is a new manifest, in the place of `older`.
    pub fn note_change(&mut self, older: Option<Key>) {
        self.condemned.extend(older);
        self.backups_until_due = 0;
    }

    /// Call it after each complete backup. Returns what [`Audit::finish`] does, if a listing has ended.
    pub async fn run(
        &mut self,
        tiering: &Arc<Tiering>,
        newest: &str,
        backup: &Backup,
    ) -> anyhow::Result<BTreeSet<Key>> {
        let store = tiering.working_store()?;
        self.condemned.retain(|key| !backup.has_copy(key));
        store.delete(&self.condemned).await?;
        self.condemned.clear();

        if self.listing.is_none() && self.backups_until_due > 0 && !tiering.has_missing_objects() {
            self.backups_until_due -= 1;
            return Ok(BTreeSet::new());
        }
        let (mut listing, mut audit) = match self.listing.take() {
            Some(begun) => begun,
            None => {
                store.remove_old_drafts().await;
                self.backups_until_due = MOST_BACKUPS_SKIPPED;
                (store.list(), Audit::of(tiering, newest, backup))
            }
        };
        let go_on = async {
            let keys: Vec<_> = listing.by_ref().take(OBJECTS_PER_BACKUP).try_collect().await?;
            keys.iter().for_each(|key| audit.note(key));
            let has_more = keys.len() == OBJECTS_PER_BACKUP;
            self.judge(tiering, keys, newest, backup).await?;
            if has_more {
                self.listing = Some((listing, audit));
                return Ok(BTreeSet::new());
            }
            audit.finish(tiering).await
        };
        go_on.await.inspect_err(|_| self.backups_until_due = 0)
    }

    async fn judge(
        &mut self,
        tiering: &Arc<Tiering>,
        keys: Vec<Key>,
        newest: &str,
        backup: &Backup,
    ) -> anyhow::Result<()> {
        let catalog =
            tiering.replicas.state().topic_named(REMOTE_SEGMENTS_TOPIC).map(|topic| topic.id);
        let mut segments = BTreeMap::<PartitionId, Vec<SegmentId>>::new();
        for key in keys {
            let is_unused = match &key {
                Key::Segment(Folder::Segments, partition, id) => {
                    segments.entry(*partition).or_default().push(*id);
                    false
                }
                Key::Segment(Folder::Copies, ..) => !backup.has_copy(&key),
                Key::Manifest(name) => name.as_str() < newest,
                Key::Marker(id) => catalog.is_some_and(|catalog| catalog != *id),
                Key::Probe(_) => false,
            };
            self.condemned.extend(is_unused.then_some(key));
        }
        let ask = |(partition, ids)| async move {
            (partition, tiering.ask_catalog(partition, FindUnused { partition, ids }).await)
        };
        let mut answers = stream::iter(segments).map(ask).buffer_unordered(QUESTIONS_AT_ONCE);
        while let Some((partition, unused)) = answers.next().await {
            self.condemned.extend(
                unused?.into_iter().map(|id| Key::Segment(Folder::Segments, partition, id)),
            );
        }
        Ok(())
    }
}
