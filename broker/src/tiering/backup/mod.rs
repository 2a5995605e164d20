//! The backup coordinator, which is the leader of the catalog's first partition. It takes a backup, deletes
//! what it had found unused before that began, looks for more, and rests.
//!
//! So nothing that the newest manifest names is ever deleted. A coordinator that has been replaced finds
//! out before it writes a manifest, and those of its successor sort later.

mod audit;
mod cut;
mod secure;
mod sweep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{bail, ensure};
use evenkeel_host::Backoff;
use evenkeel_metadata::{ClusterState, PartitionId, REMOTE_SEGMENTS_TOPIC};
use evenkeel_tier::{Backup, Key, Manifest, Store, StoreError};
use tokio::time::{Instant, sleep};

pub(super) use cut::{Cut, CutLogs, CutOffsets, HoldCommits, ReleaseCommits, ResumeCompaction};
pub(super) use secure::{CopyJob, Secure, Secured};

use self::sweep::Sweep;
use super::Tiering;
use crate::clock;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// A rest is taken in steps of this, so that a shorter interval needn't wait for the old one to end.
const LONGEST_NAP: Duration = Duration::from_secs(1);

struct Coordinator<'a> {
    tiering: &'a Arc<Tiering>,
    /// The leader epoch in which this broker has the role.
    epoch: i32,
    /// The newest manifest that is known, with its name.
    newest: Option<(String, Backup)>,
    /// Whether this coordinator wrote that, and has tried to write none since.
    is_own: bool,
    serial: u64,
    sweep: Sweep,
}

impl Tiering {
    /// Restores the cluster and then takes its backups, whenever that is this broker's role.
    pub(super) async fn coordinate_forever(self: &Arc<Self>) {
        loop {
            self.wait_for(|cluster| self.role_in(cluster).is_some()).await;
            let Some(epoch) = self.role_in(&self.replicas.state()) else { continue };
            let work = async {
                // Every broker is still looking for the marker of a store that has just come into use.
                sleep(FIRST_RETRY).await;
                self.restore().await;
                let (newest, sweep) = Default::default();
                Coordinator { tiering: self, epoch, newest, is_own: false, serial: 0, sweep }
                    .run()
                    .await;
            };
            tokio::select! {
                biased;
                () = self.wait_for(|cluster| self.role_in(cluster) != Some(epoch)) => {}
                () = work => {}
            }
            self.notes.lock().backup_ms = None;
            self.note_delay(None);
            self.note_missing(&[]);
        }
    }

    fn role_in(&self, cluster: &ClusterState) -> Option<i32> {
        let (_, first) = cluster.partition_named(REMOTE_SEGMENTS_TOPIC, 0)?;
        (first.leader == Some(self.replicas.me)).then_some(first.leader_epoch)
    }

    /// The store, unless it is known not to work.
    pub(super) fn working_store(&self) -> anyhow::Result<&Store> {
        match self.store.get().and_then(|(store, _)| store.failure()) {
            Some(failure) => bail!(failure),
            None => self.verified_store(),
        }
    }
}

impl Coordinator<'_> {
    async fn run(mut self) {
        let interval = || self.tiering.replicas.config().remote_upload_interval;
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            let (began, id) = (Instant::now(), rand::random());
            let outcome = self.take_backup(id).await;
            let has_failed = outcome.is_err();
            self.tiering.note_delay(outcome.err());
            if has_failed {
                self.tiering.resume_compaction(id).await;
                sleep(backoff.next_pause().min(interval())).await;
                continue;
            }
            backoff.reset();
            let took = began.elapsed();
            if !self.sweep().await {
                continue;
            }
            // The next must be complete within the interval, and not only begun.
            let period = || interval() - (2 * took + interval() / 10).min(interval() / 2);
            while began.elapsed() < period() {
                sleep(period().saturating_sub(began.elapsed()).min(LONGEST_NAP)).await;
            }
        }
    }

    /// Returns false if the backup has lost objects that another would bring back.
    async fn sweep(&mut self) -> bool {
        let Some((name, backup)) = &mut self.newest else { return true };
        let missing = self.sweep.run(self.tiering, name, backup).await.unwrap_or_else(|error| {
            tracing::debug!("unused objects stay until the next backup: {error:#}");
            <_>::default()
        });
        let mut is_whole = true;
        for key in missing {
            match &key {
                Key::Marker(_) => self.tiering.is_verified.store(false, Relaxed),
                Key::Manifest(missing) if missing == name => {}
                Key::Segment(_, id, _) if backup.has_copy(&key) => {
                    backup.partitions.entry(*id).and_modify(|it| it.copy.clear());
                }
                _ => continue,
            }
            (is_whole, self.is_own) = (false, false);
        }
        if !is_whole {
            tracing::warn!("the store has lost objects of the newest backup, so another is taken");
            sleep(FIRST_RETRY).await;
        }
        is_whole
    }

    async fn take_backup(&mut self, id: u64) -> anyhow::Result<()> {
        let tiering = self.tiering;
        let store = tiering.working_store()?;
        if self.newest.is_none() {
            self.adopt_newest(store).await?;
        }
        let taken_ms = clock::now().unix_ms;
        let moment = tiering.cut(id).await?;
        let cluster = &moment.cluster;
        ensure!(
            tiering.role_in(&moment.afterwards) == Some(self.epoch),
            "another broker takes them now"
        );
        ensure!(
            !cluster.lost_records().is_some_and(|lost| lost.contains(REMOTE_SEGMENTS_TOPIC)),
            "{REMOTE_SEGMENTS_TOPIC} has lost records, so the last backup is kept until that is accepted"
        );
        let secured = tiering.secure(id, moment.cuts, self.newest.as_ref().map(|it| &it.1)).await?;

        let (mut topics, mut partitions) = (Vec::new(), BTreeMap::<PartitionId, _>::new());
        for topic in cluster.topics().filter(|topic| !topic.is_internal()) {
            let all: Option<Vec<_>> =
                topic.partitions().map(|(id, _)| Some((id, secured.get(&id)?))).collect();
            // One that lacks any has been deleted meanwhile.
            let Some(all) = all else { continue };
            topics.push(topic.saved(all.iter().map(|(_, it)| it.leader_epoch).max().unwrap_or(0)));
            partitions.extend(all.into_iter().map(|(id, it)| (id, it.backup.clone())));
        }
        let mut backup = Backup {
            settings: cluster.saved_settings(),
            topics,
            partitions,
            offsets: moment.offsets,
        };
        backup.fit_offsets();
        if !self.is_own || self.newest.as_ref().is_none_or(|(_, newest)| *newest != backup) {
            self.write(store, cluster.version(), Manifest { taken_ms, backup }).await?;
        }
        tiering.notes.lock().backup_ms = Some(taken_ms);
        Ok(())
    }

    async fn adopt_newest(&mut self, store: &Store) -> Result<(), StoreError> {
        match Manifest::newest(store).await {
            Ok(Some((name, Manifest { taken_ms, backup }))) => {
                self.tiering.notes.lock().backup_ms = Some(taken_ms);
                self.newest = Some((name, backup));
            }
            // The next takes its place.
            Ok(None) | Err(StoreError::Unreadable(..)) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn write(
        &mut self,
        store: &Store,
        version: u64,
        manifest: Manifest,
    ) -> Result<(), StoreError> {
        (self.serial, self.is_own) = (self.serial + 1, false);
        let name = Manifest::name(version, self.serial);
        manifest.write(store, &name).await?;
        tracing::debug!(name, "took a backup");
        self.is_own = true;
        let older = self.newest.replace((name.clone(), manifest.backup)).filter(|it| it.0 < name);
        self.sweep.note_change(older.map(|(name, _)| Key::Manifest(name)));
        Ok(())
    }
}
