//! Requests to the catalog, which go to the leader of one of its partitions.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use evenkeel_metadata::{PartitionId, REMOTE_SEGMENTS_TOPIC};
use evenkeel_tier::{Catalog, Change, Claim, Fenced, Segment, SegmentId};
use serde::{Deserialize, Serialize};

use super::Tiering;
use super::rpc::{Call, leader_of};
use crate::shards::{Shard, home_of};

#[derive(Serialize, Deserialize)]
pub(super) struct ClaimPartition {
    pub partition: PartitionId,
    pub leader_epoch: i32,
    pub overrides: Option<i32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ChangeCatalog {
    pub partition: PartitionId,
    pub term: u64,
    pub change: Change,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FindUnused {
    pub partition: PartitionId,
    pub ids: Vec<SegmentId>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FindMissing {
    pub partition: PartitionId,
    pub last: SegmentId,
    pub listed: BTreeSet<SegmentId>,
}

impl ClaimPartition {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Result<Claim, Fenced>> {
        let Self { partition, leader_epoch, overrides } = self;
        let shard = tiering.shard_of(partition).await?;
        Ok(shard.write(|catalog, _| catalog.claim(partition, leader_epoch, overrides)).await?)
    }
}

impl ChangeCatalog {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Result<(), Fenced>> {
        let Self { partition, term, change } = self;
        let shard = tiering.shard_of(partition).await?;
        Ok(shard.write(|catalog, _| catalog.change(partition, term, change)).await?)
    }
}

impl FindUnused {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Vec<SegmentId>> {
        let shard = tiering.shard_of(self.partition).await?;
        Ok(shard.read(|catalog, cx| catalog.unused(cx, self.partition, self.ids)).await?)
    }
}

impl FindMissing {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<Option<Arc<Segment>>> {
        let shard = tiering.shard_of(self.partition).await?;
        Ok(shard
            .read(|catalog, _| catalog.missing(self.partition, self.last, &self.listed))
            .await?)
    }
}

impl Tiering {
    /// Asks the broker that has the catalog's entry for `partition`.
    pub(super) async fn ask_catalog<C: Call>(
        self: &Arc<Self>,
        partition: PartitionId,
        request: C,
    ) -> anyhow::Result<C::Answer> {
        let cluster = self.control.state();
        let topic = cluster.topic_named(REMOTE_SEGMENTS_TOPIC).context("there is no catalog")?;
        let leader = leader_of(&cluster, home_of(topic, &key_of(partition)))?;
        self.call(leader, request).await.context(format!("{REMOTE_SEGMENTS_TOPIC} is unavailable"))
    }

    async fn shard_of(&self, partition: PartitionId) -> anyhow::Result<Arc<Shard<Catalog>>> {
        Ok(self.catalog.find(&self.control.state(), &key_of(partition)).await?)
    }
}

fn key_of(partition: PartitionId) -> String {
    format!("{}-{}", partition.topic, partition.index)
}
