//! Asks partitions' leaders, wherever they are, for their high watermarks.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, ClusterState, PartitionId};
use evenkeel_peer::{Channel, Inbound, Rpc};
use futures::future::join_all;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Replicas;

#[derive(Serialize, Deserialize)]
pub(super) struct HighWatermarksRequest(Vec<PartitionId>);

impl Rpc for HighWatermarksRequest {
    /// Only for the partitions of which the broker knows every commit.
    type Response = Vec<(PartitionId, i64)>;
    const CHANNEL: Channel = Channel::HighWatermarks;
    /// Well within the ten seconds that Prometheus gives a scrape.
    const SILENCE_LIMIT: Duration = Duration::from_secs(3);
}

impl Replicas {
    /// A partition whose leader does not answer in time is left out.
    pub async fn ask_high_watermarks(
        &self,
        cluster: &ClusterState,
        wanted: impl IntoIterator<Item = PartitionId>,
    ) -> FxHashMap<PartitionId, i64> {
        let mut led = BTreeMap::<BrokerId, Vec<PartitionId>>::new();
        for id in wanted {
            if let Some(leader) = cluster.partition(id).and_then(|partition| partition.leader) {
                led.entry(leader).or_default().push(id);
            }
        }
        let here = self.high_watermarks(led.remove(&self.me).unwrap_or_default());
        let calls = led.into_iter().map(|(leader, partitions)| {
            let call = self.leader_links.call_broker(leader, HighWatermarksRequest(partitions));
            timeout(HighWatermarksRequest::SILENCE_LIMIT, call)
        });
        let elsewhere =
            join_all(Vec::from_iter(calls)).await.into_iter().flatten().flatten().flatten();
        here.into_iter().chain(elsewhere).collect()
    }

    /// Answers another broker until its connection ends.
    pub async fn serve_high_watermarks(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        let handle = |HighWatermarksRequest(partitions)| {
            let this = self.clone();
            async move { this.high_watermarks(partitions) }
        };
        inbound.serve(handle).await
    }

    fn high_watermarks(&self, partitions: Vec<PartitionId>) -> Vec<(PartitionId, i64)> {
        let mark = |id| {
            let mark = self.get(id)?.read(|it| it.knows_all_commits().then(|| it.high_watermark()));
            Some((id, mark.ok()??))
        };
        partitions.into_iter().filter_map(mark).collect()
    }
}
