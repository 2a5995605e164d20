//! Asks partitions' leaders, wherever they are, which offsets consumers can read.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, ClusterState, PartitionId};
use evenkeel_peer::{CallError, Channel, Inbound, Links, Peers, Rpc};
use evenkeel_replication::Replica;
use futures::future::join_all;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Replicas;

/// Well within the ten seconds that Prometheus gives a scrape.
const SILENCE_LIMIT: Duration = Duration::from_secs(3);

/// From the log start offset to the high watermark, for the partitions of which a broker knows both.
type Ranges = Vec<(PartitionId, Range<i64>)>;

#[derive(Serialize, Deserialize)]
struct OffsetRangesRequest(Vec<PartitionId>);

impl Rpc for OffsetRangesRequest {
    type Response = Ranges;
    const CHANNEL: Channel = Channel::OffsetRanges;
    const SILENCE_LIMIT: Duration = SILENCE_LIMIT;
}

/// What the release before asks and answers instead.
#[derive(Serialize, Deserialize)]
struct HighWatermarksRequest(Vec<PartitionId>);

impl Rpc for HighWatermarksRequest {
    type Response = Vec<(PartitionId, i64)>;
    const CHANNEL: Channel = Channel::HighWatermarks;
    const SILENCE_LIMIT: Duration = SILENCE_LIMIT;
}

pub(super) struct LeaderLinks {
    ranges: Links<OffsetRangesRequest>,
    high_watermarks: Links<HighWatermarksRequest>,
}

impl LeaderLinks {
    pub fn new(peers: &Arc<Peers>) -> Self {
        Self { ranges: Links::new(peers.clone()), high_watermarks: Links::new(peers.clone()) }
    }

    async fn ask(
        &self,
        cluster: &ClusterState,
        leader: BrokerId,
        partitions: Vec<PartitionId>,
    ) -> Result<Ranges, CallError> {
        if cluster.format_level() >= 2 {
            return self.ranges.call_broker(leader, OffsetRangesRequest(partitions)).await;
        }
        let ends = self.high_watermarks.call_broker(leader, HighWatermarksRequest(partitions));
        Ok(ends.await?.into_iter().map(|(id, end)| (id, 0..end)).collect())
    }
}

impl Replicas {
    /// A partition whose leader does not answer in time is left out.
    pub async fn ask_offset_ranges(
        &self,
        cluster: &ClusterState,
        wanted: impl IntoIterator<Item = PartitionId>,
    ) -> FxHashMap<PartitionId, Range<i64>> {
        let mut led = BTreeMap::<BrokerId, Vec<PartitionId>>::new();
        for id in wanted {
            if let Some(leader) = cluster.partition(id).and_then(|partition| partition.leader) {
                led.entry(leader).or_default().push(id);
            }
        }
        let here = self.offset_ranges(led.remove(&self.me).unwrap_or_default());
        let calls = led.into_iter().map(|(leader, partitions)| {
            timeout(SILENCE_LIMIT, self.leader_links.ask(cluster, leader, partitions))
        });
        let elsewhere =
            join_all(Vec::from_iter(calls)).await.into_iter().flatten().flatten().flatten();
        here.into_iter().chain(elsewhere).collect()
    }

    /// Answers another broker until its connection ends.
    pub async fn serve_offset_ranges(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        let handle = |OffsetRangesRequest(partitions)| {
            let this = self.clone();
            async move { this.offset_ranges(partitions) }
        };
        inbound.serve(handle).await
    }

    /// Like [`Self::serve_offset_ranges`], until an upgrade is finalized.
    pub async fn serve_high_watermarks(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        let handle = |HighWatermarksRequest(partitions)| {
            let this = self.clone();
            async move {
                this.offset_ranges(partitions).into_iter().map(|(id, it)| (id, it.end)).collect()
            }
        };
        inbound.serve(handle).await
    }

    fn offset_ranges(&self, partitions: Vec<PartitionId>) -> Ranges {
        let of = |replica: &Replica| {
            let start = replica.start_offset().filter(|_| replica.knows_all_commits())?;
            Some(start..replica.high_watermark())
        };
        partitions.into_iter().filter_map(|id| Some((id, self.get(id)?.read(of).ok()??))).collect()
    }
}
