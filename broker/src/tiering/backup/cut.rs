//! The moment that a backup is of: an end for each partition, and the groups' offsets.
//!
//! No transaction may commit while those are read, and each that has committed must have all its markers.
//! Every other one is open at its partitions' ends, or aborted, so a restore has it wholly in or out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use evenkeel_coordinator::groups::SavedOffset;
use evenkeel_metadata::{
    BrokerId, CONSUMER_OFFSETS_TOPIC, ClusterState, PartitionId, TRANSACTION_STATE_TOPIC, Topic,
};
use evenkeel_replication::{Isolation, Replica};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::secure::COMPACTION_PAUSE_MS;
use crate::clock;
use crate::replicas::Partition;
use crate::tiering::Tiering;
use crate::tiering::rpc::{by_leader, leader_of};

/// Commits go on after this, whatever has become of the backup.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const MARKERS_POLL: Duration = Duration::from_millis(2);

/// Partitions, each with the leader epoch that its leader must have reached.
type Led = Vec<(PartitionId, i32)>;

/// Where a backup has a partition end.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::tiering) struct Cut {
    pub stable: i64,
    pub end: i64,
    /// Of the last batch. A log that differs here has another history.
    pub last_epoch: Option<i32>,
    pub leader_epoch: i32,
}

pub(super) struct Moment {
    pub cluster: Arc<ClusterState>,
    /// The controller's metadata once all was read.
    pub afterwards: Arc<ClusterState>,
    pub cuts: BTreeMap<PartitionId, Cut>,
    pub offsets: Vec<SavedOffset>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct HoldCommits(u64, Led);

/// Fails unless the hold has lasted until now.
#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct ReleaseCommits(u64);

#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct CutOffsets(Led);

#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct CutLogs(u64, Led);

/// Ends the pause of a backup that has failed.
#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct ResumeCompaction(u64);

impl Tiering {
    /// A broker that doesn't hear of it goes on when the pause runs out.
    pub(super) async fn resume_compaction(self: &Arc<Self>, backup: u64) {
        let cluster = self.control.state();
        let live = Vec::from_iter(cluster.brokers().filter(|it| it.is_active()).map(|it| it.id()));
        join_all(live.into_iter().map(|to| self.call(to, ResumeCompaction(backup)))).await;
    }

    pub(super) async fn cut(self: &Arc<Self>, backup: u64) -> anyhow::Result<Moment> {
        let coordinators_in =
            |cluster: &ClusterState| leaders(cluster, |it| &*it.name == TRANSACTION_STATE_TOPIC);
        // Commits are not held for a backup that is bound to fail.
        let before = self.control.fresh_state(LONGEST_HOLD).await?;
        leaders(&before, |_| true)?;
        let coordinators = coordinators_in(&before)?;

        let holds = coordinators
            .clone()
            .into_iter()
            .map(|(to, led)| self.call(to, HoldCommits(backup, led)));
        let read = async {
            join_all(holds).await.into_iter().collect::<anyhow::Result<()>>()?;
            self.read_ends(backup).await
        };
        let read = timeout(LONGEST_HOLD, read).await;
        let brokers = Vec::from_iter(coordinators.keys().copied());
        let released =
            join_all(brokers.into_iter().map(|to| self.call(to, ReleaseCommits(backup)))).await;
        let moment =
            read.context("the brokers took too long to say where their partitions end")??;
        released.into_iter().collect::<anyhow::Result<()>>()?;

        let afterwards = self.control.fresh_state(LONGEST_HOLD).await?;
        ensure!(
            coordinators_in(&afterwards)? == coordinators,
            "a transaction coordinator has moved"
        );
        Ok(Moment { afterwards, ..moment })
    }

    async fn read_ends(self: &Arc<Self>, backup: u64) -> anyhow::Result<Moment> {
        // A leader of these epochs knows of all that was committed before the hold.
        let cluster = self.control.fresh_state(LONGEST_HOLD).await?;
        // First, so that what an application wrote before it committed an offset is in the backup too.
        let groups = leaders(&cluster, |topic| &*topic.name == CONSUMER_OFFSETS_TOPIC)?;
        let offsets =
            try_join_all(groups.into_iter().map(|(to, led)| self.call(to, CutOffsets(led))))
                .await?;
        let logs = leaders(&cluster, |topic| !topic.is_internal())?;
        let cuts =
            try_join_all(logs.into_iter().map(|(to, led)| self.call(to, CutLogs(backup, led))))
                .await?;
        let (cuts, offsets) = (cuts.into_iter().flatten().collect(), offsets.concat());
        Ok(Moment { afterwards: cluster.clone(), cluster, cuts, offsets })
    }

    /// The replicas, once they lead in these epochs or later ones.
    async fn led(&self, wanted: &Led) -> anyhow::Result<Vec<Arc<Partition>>> {
        let mut partitions = Vec::with_capacity(wanted.len());
        for &(id, epoch) in wanted {
            let has_reached =
                |it: &ClusterState| it.partition(id).is_some_and(|it| it.leader_epoch >= epoch);
            let is_known =
                |cluster: &ClusterState| has_reached(cluster) || cluster.has_deleted(id.topic);
            if !is_known(&self.replicas.state()) {
                self.wait_for(is_known).await;
            }
            let leads = |it: &Arc<Partition>| {
                it.read(|it| it.is_leader() && it.leader_epoch() >= epoch) == Ok(true)
            };
            let moved = || format!("{} has a new leader", self.replicas.state().partition_name(id));
            partitions.push(self.replicas.get(id).filter(leads).with_context(moved)?);
        }
        Ok(partitions)
    }
}

/// Fails if a partition of these topics has no leader.
fn leaders(
    cluster: &ClusterState,
    is_wanted: impl Fn(&Topic) -> bool,
) -> anyhow::Result<BTreeMap<BrokerId, Led>> {
    if let Some(id) =
        cluster.leaderless().find(|id| cluster.topic(id.topic).is_some_and(&is_wanted))
    {
        leader_of(cluster, id)?;
    }
    let partitions = cluster.topics().filter(|topic| is_wanted(topic)).flat_map(Topic::partitions);
    Ok(by_leader(cluster, partitions.map(|(id, partition)| (id, partition.leader_epoch))))
}

impl HoldCommits {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<()> {
        tiering.transactions.hold_commits(self.0, LONGEST_HOLD);
        for partition in tiering.led(&self.1).await? {
            let shard = tiering.transactions.shards.on(partition)?;
            while shard.read(|transactions, _| transactions.is_committing()).await? {
                sleep(MARKERS_POLL).await;
            }
        }
        Ok(())
    }
}

impl ReleaseCommits {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<()> {
        ensure!(tiering.transactions.release_commits(self.0), "transactions could wait no longer");
        Ok(())
    }
}

impl CutOffsets {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Vec<SavedOffset>> {
        let read = |partition| async {
            anyhow::Ok(
                tiering.groups.on(partition)?.read(|groups, _| groups.saved_offsets()).await?,
            )
        };
        Ok(try_join_all(tiering.led(&self.0).await?.into_iter().map(read)).await?.concat())
    }
}

impl CutLogs {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Vec<(PartitionId, Cut)>> {
        // Or each try at a backup would keep compaction paused for as long as the store is down.
        tiering.working_store().with_context(|| format!("broker {}", tiering.replicas.me))?;
        let until_ms = clock::now().monotonic_ms + COMPACTION_PAUSE_MS;
        let cut = |replica: &mut Replica| {
            replica.pause_compaction(self.0, until_ms);
            let end = replica.high_watermark();
            replica.knows_all_commits().then(|| Cut {
                stable: replica.readable_end(Isolation::Committed),
                end,
                last_epoch: replica.log().epoch_at(end - 1),
                leader_epoch: replica.leader_epoch(),
            })
        };
        let of = |partition: Arc<Partition>| {
            let unknown =
                || format!("{}-{} waits for its followers", partition.topic, partition.id.index);
            Ok((partition.id, partition.with(cut)?.with_context(unknown)?))
        };
        tiering.led(&self.1).await?.into_iter().map(of).collect()
    }
}

impl ResumeCompaction {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<()> {
        let leaderships = Vec::from_iter(tiering.leaderships.lock().values().cloned());
        for leadership in leaderships {
            let _ = leadership.with(|replica| replica.change_pause(self.0, 0, clock::now()));
            tokio::task::consume_budget().await;
        }
        Ok(())
    }
}
