//! Fills a new cluster from a backup. Every step may be repeated, by whichever broker leads it then.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use evenkeel_coordinator::groups::SavedOffset;
use evenkeel_log::{CheckedBatch, Marker};
use evenkeel_metadata::{
    CONSUMER_OFFSETS_TOPIC, NewTopic, PartitionId, Request, Restore, RestoreStep, SavedTopic,
    TopicId,
};
use evenkeel_replication::{Acks, Replica};
use evenkeel_tier::{Change, Copier, Key, Manifest, PartitionRestore};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Tiering;
use super::leadership::Leadership;
use super::rpc::{by_leader, leader_of};
use crate::clock;
use crate::shards::home_of;

const RETRY: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(200);
/// Bounds the size of a Raft entry, as for CreateTopics.
const PARTITIONS_PER_REQUEST: usize = 10_000;
const OFFSETS_PER_REQUEST: usize = 1000;
const BLOCKS_AT_ONCE: usize = 4;

/// Has a broker load the partitions that it leads. Those that are committed are answered.
#[derive(Serialize, Deserialize)]
pub(super) struct LoadLogs(Vec<(PartitionId, Arc<PartitionRestore>)>);

/// Offsets for one partition of `__consumer_offsets`.
#[derive(Serialize, Deserialize)]
pub(super) struct LoadOffsets(PartitionId, Vec<SavedOffset>);

pub(super) enum LoadJob {
    Running,
    Loaded,
    Failed(String),
}

impl Tiering {
    /// Returns once no restore is under way.
    pub(super) async fn restore(self: &Arc<Self>) {
        let mut copier = None;
        while self.control.state().restore().is_some() {
            let outcome = async {
                let (store, progress) =
                    (self.working_store()?.clone(), self.notes.lock().restore.clone());
                self.try_to_restore(copier.get_or_insert_with(|| Copier::new(store, progress)))
                    .await
            };
            if let Err(error) = outcome.await {
                self.note_delay(Some(error));
                sleep(RETRY).await;
            }
        }
        self.note_delay(None);
    }

    /// The flag comes first, so that a restart corrects a misspelt id.
    pub(super) fn source_of<'a>(&'a self, restore: &'a Restore) -> &'a str {
        self.settings.config.restore_from.as_ref().unwrap_or(&restore.source)
    }

    async fn try_to_restore(self: &Arc<Self>, copier: &Copier) -> anyhow::Result<()> {
        let Some(restore) = self.control.state().restore().cloned() else { return Ok(()) };
        let step = |step| self.ask_controller(Request::Restore(step));
        let Some(name) = restore.manifest.clone() else {
            // It sorts before all of this cluster's own, and two brokers never choose the same.
            let name = Manifest::name(0, rand::random());
            copier
                .copy(self.source_of(&restore), &name, self.settings.restores_what_is_left)
                .await?;
            return step(RestoreStep::Choose(name)).await;
        };
        let (Manifest { taken_ms, backup }, partitions) = copier.open(&name).await?;
        step(RestoreStep::Settings(backup.settings)).await?;
        for topics in in_requests(backup.topics) {
            step(RestoreStep::Topics(topics)).await?;
        }
        self.load_logs(partitions.into_iter().map(|(id, it)| (id, Arc::new(it))).collect()).await;
        self.load_offsets(backup.offsets).await?;
        step(RestoreStep::End).await?;
        tracing::info!(taken_ms, "restored the cluster from a backup");
        Ok(())
    }

    async fn load_logs(self: &Arc<Self>, mut left: BTreeMap<PartitionId, Arc<PartitionRestore>>) {
        while !left.is_empty() {
            let cluster = self.control.state();
            left.retain(|id, _| !cluster.has_deleted(id.topic));
            let calls = by_leader(&cluster, left.clone())
                .into_iter()
                .map(|(to, all)| self.call(to, LoadLogs(all)));
            let mut failure = None;
            for answer in join_all(calls).await {
                match answer {
                    Ok(loaded) => loaded.iter().for_each(|id| drop(left.remove(id))),
                    Err(error) => failure = Some(error),
                }
            }
            self.note_delay(failure);
            sleep(POLL).await;
        }
    }

    async fn load_offsets(self: &Arc<Self>, offsets: Vec<SavedOffset>) -> anyhow::Result<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        let topics = vec![NewTopic::with_defaults(TopicId::new_v4(), CONSUMER_OFFSETS_TOPIC)];
        self.ask_controller(Request::CreateTopics { topics, validate_only: false }).await?;
        let cluster = self.control.state();
        let topic = cluster
            .topic_named(CONSUMER_OFFSETS_TOPIC)
            .context("the offsets' topic can't be made")?;
        let mut by_home = BTreeMap::<_, Vec<_>>::new();
        offsets
            .into_iter()
            .for_each(|it| by_home.entry(home_of(topic, &it.group)).or_default().push(it));
        for (home, offsets) in by_home {
            for some in offsets.chunks(OFFSETS_PER_REQUEST) {
                self.call(
                    leader_of(&self.control.state(), home)?,
                    LoadOffsets(home, some.to_vec()),
                )
                .await?;
            }
        }
        Ok(())
    }

    /// The leader's part. An earlier leader may have done any of it.
    async fn load(
        self: &Arc<Self>,
        leadership: &Leadership,
        plan: &PartitionRestore,
    ) -> anyhow::Result<()> {
        let _turn = self.uploads.acquire().await?;
        let mut claimed = self.claim(leadership).await?;
        claimed
            .change(
                Change { add: plan.remote.clone(), start: Some(plan.start), ..Change::default() },
                |_| (),
            )
            .await?;
        // The log skips to the end of what the catalog now has.
        claimed.renew().await?;
        drop(claimed);

        let (store, id) = (self.verified_store()?, leadership.partition.id);
        let loaded_end = leadership.with(|replica| replica.log().end_offset())?;
        let mut blocks = Vec::new();
        for (folder, segment, below) in &plan.local {
            let later =
                segment.blocks.iter().enumerate().filter(|(_, it)| it.end_offset > loaded_end);
            blocks.extend(
                later.map(|(index, _)| (*folder, segment.clone(), index, plan.end.min(*below))),
            );
        }
        let mut downloads = stream::iter(blocks)
            .map(|(folder, segment, index, below)| async move {
                let _memory =
                    self.upload_memory.reserve(segment.blocks[index].batch_bytes as usize).await;
                (segment.read(store, &Key::Segment(folder, id, segment.id), index).await, below)
            })
            .buffered(BLOCKS_AT_ONCE);
        while let Some((records, below)) = downloads.next().await {
            let records = records?;
            leadership.with(|replica| {
                match records.batches(replica.log().end_offset()..below, usize::MAX, true) {
                    Some((batches, _)) => replica.load(batches, clock::now()),
                    None => Ok(()),
                }
            })??;
        }
        leadership.with(|replica| {
            let end = replica.log().end_offset();
            ensure!(
                end >= plan.end,
                "the backup has records up to offset {end}, and not to {}",
                plan.end
            );
            abort_open_transactions(replica)
        })?
    }
}

fn abort_open_transactions(replica: &mut Replica) -> anyhow::Result<()> {
    for open in
        Vec::from_iter(replica.log().producers().filter(|it| it.transaction_start.is_some()))
    {
        let (producer_id, producer_epoch, coordinator_epoch) =
            (open.id, open.epoch, open.coordinator_epoch.max(0));
        let (marker, now) = (
            Marker { producer_id, producer_epoch, coordinator_epoch, commit: false },
            clock::now(),
        );
        replica.write(&CheckedBatch::marker(marker, now.unix_ms), Acks::Leader, now)?;
    }
    Ok(())
}

fn in_requests(topics: Vec<SavedTopic>) -> Vec<Vec<SavedTopic>> {
    let (mut requests, mut room) = (Vec::<Vec<_>>::new(), 0);
    for topic in topics {
        if topic.partitions > room {
            requests.push(Vec::new());
            room = PARTITIONS_PER_REQUEST;
        }
        room = room.saturating_sub(topic.partitions);
        requests.last_mut().expect("one was just added").push(topic);
    }
    requests
}

impl LoadLogs {
    pub async fn handle(self, tiering: &Arc<Tiering>) -> anyhow::Result<Vec<PartitionId>> {
        ensure!(tiering.replicas.state().restore().is_some(), "the restore has ended");
        let (mut done, mut failure) = (Vec::new(), None);
        for (id, plan) in self.0 {
            let Some(leadership) = tiering.leadership(id) else { continue };
            if matches!(*leadership.load.lock(), Some(LoadJob::Loaded)) {
                let is_committed =
                    leadership.with(|it| it.high_watermark() == it.log().end_offset());
                done.extend((is_committed == Ok(true)).then_some(id));
                continue;
            }
            let job = &mut *leadership.load.lock();
            match job {
                Some(LoadJob::Running | LoadJob::Loaded) => continue,
                Some(LoadJob::Failed(why)) => {
                    failure = Some(anyhow!("{}-{}: {why}", leadership.partition.topic, id.index));
                }
                None => {}
            }
            *job = Some(LoadJob::Running);
            let (tiering, leadership) = (tiering.clone(), leadership.clone());
            tokio::spawn(async move {
                let outcome = tiering.load(&leadership, &plan).await;
                if outcome.is_err() {
                    sleep(RETRY).await;
                }
                let failed = |error| LoadJob::Failed(format!("{error:#}"));
                *leadership.load.lock() = Some(outcome.map_or_else(failed, |()| LoadJob::Loaded));
            });
        }
        failure.filter(|_| done.is_empty()).map_or(Ok(done), Err)
    }
}

impl LoadOffsets {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<()> {
        let shard =
            tiering.groups.on(tiering.replicas.find(&tiering.control.state(), self.0).await?)?;
        let load = shard.write(|groups, cx| {
            cx.topics.restore().is_some().then(|| groups.restore_offsets(cx, self.1))
        });
        if load.await?.is_none() {
            bail!("the restore has ended");
        }
        Ok(())
    }
}
