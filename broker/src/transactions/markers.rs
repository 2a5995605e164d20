//! Takes a decided transaction's markers to its partitions' leaders, wherever those go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_coordinator::transactions::{PendingMarkers, Transactions};
use evenkeel_host::Backoff;
use evenkeel_log::Marker;
use evenkeel_metadata::{BrokerId, CONSUMER_OFFSETS_TOPIC, PartitionId, TRANSACTION_STATE_TOPIC};
use evenkeel_replication::{MarkerOrigin, WriteError};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::TransactionCoordinator;
use super::rpc::{ANSWER_LIMIT, TransactionRequest, TransactionResponse};
use crate::clock;
use crate::shards::Shard;

const FIRST_RETRY: Duration = Duration::from_millis(2);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// A failover takes less, so a longer wait is worth a line in the log.
const WARN_AFTER: Duration = Duration::from_secs(30);

/// One transaction's markers for one broker.
#[derive(Serialize, Deserialize)]
pub(super) struct Markers {
    producer_id: i64,
    producer_epoch: i16,
    coordinator_epoch: i32,
    commit: bool,
    serial: u64,
    /// Each with its leader epoch.
    partitions: Vec<(PartitionId, i32)>,
}

impl TransactionCoordinator {
    /// Writes every marker and tells the coordinator, unless it is replaced first: its successor finds
    /// the decision in the log, and starts over.
    pub(super) async fn deliver_markers(
        self: Arc<Self>,
        shard: Arc<Shard<Transactions>>,
        ending: PendingMarkers,
    ) {
        let (id, mut left) = (&ending.transactional_id, ending.partitions.clone());
        let (mut metadata, mut backoff) =
            (self.control.watch(), Backoff::new(FIRST_RETRY, SLOWEST_RETRY));
        let mut warn_at = Instant::now() + WARN_AFTER;
        while shard.peek(|machine, _| machine.awaits(&ending)) == Ok(true) {
            metadata.mark_unchanged();
            left = self.send_markers(shard.epoch(), &ending, left).await;
            if left.is_empty() {
                let ended = shard.write(|machine, cx| {
                    machine.ended(cx, &ending);
                    self.on_end(id).notify_waiters();
                });
                if ended.await.is_ok() {
                    return;
                }
            } else if Instant::now() >= warn_at {
                warn_at += 10 * WARN_AFTER;
                tracing::warn!(transactional_id = ?id, partitions = ?left, "a transaction can't end until these take its marker");
            }
            backoff.wait_unless(metadata.changed()).await;
        }
    }

    /// Asks each leader once, and gives the partitions that still lack the marker.
    async fn send_markers(
        &self,
        coordinator_epoch: i32,
        ending: &PendingMarkers,
        partitions: Vec<(String, i32)>,
    ) -> Vec<(String, i32)> {
        let cluster = self.control.state();
        let mut by_leader = BTreeMap::<Option<BrokerId>, (Vec<_>, Vec<_>)>::new();
        for (topic, index) in partitions {
            // One that is not found has been deleted.
            if let Some((id, placement)) = cluster.partition_named(&topic, index) {
                let (targets, names) = by_leader.entry(placement.leader).or_default();
                targets.push((id, placement.leader_epoch));
                names.push((topic, index));
            }
        }
        let mut calls = Vec::new();
        for (leader, (partitions, mut names)) in by_leader {
            let markers = Markers {
                producer_id: ending.producer.id,
                producer_epoch: ending.producer.epoch,
                coordinator_epoch,
                commit: ending.commit,
                serial: ending.serial,
                partitions,
            };
            calls.push(async move {
                if let Ok(TransactionResponse::MarkersWritten(codes)) =
                    self.call(leader, TransactionRequest::WriteMarkers(markers)).await
                {
                    // A partition that knows a later epoch holds nothing open of this one.
                    let settled = [0, ResponseError::InvalidProducerEpoch.code()];
                    let mut codes = codes.iter();
                    names.retain(|_| !codes.next().is_some_and(|code| settled.contains(code)));
                }
                names
            });
        }
        join_all(calls).await.concat()
    }

    /// The leader's side: Kafka's error code for each partition.
    pub(super) async fn write_markers(&self, markers: &Markers) -> Vec<i16> {
        let &Markers { producer_id, producer_epoch, coordinator_epoch, commit, serial, .. } =
            markers;
        let marker = Marker { producer_id, producer_epoch, coordinator_epoch, commit };
        let mut writes = Vec::new();
        for &(id, leader_epoch) in &markers.partitions {
            writes.push(self.write_marker(id, marker, Some(MarkerOrigin { leader_epoch, serial })));
        }
        join_all(writes)
            .await
            .iter()
            .map(|outcome| outcome.err().map_or(0, |it| it.code()))
            .collect()
    }

    /// Appends a marker to a partition that this broker leads, and waits until it is committed.
    pub async fn write_marker(
        &self,
        id: PartitionId,
        marker: Marker,
        origin: Option<MarkerOrigin>,
    ) -> Result<(), ResponseError> {
        let deadline = Instant::now() + ANSWER_LIMIT;
        let write = async {
            let partition = self.replicas.find(&self.control.state(), id).await?;
            // Every write to an internal topic goes through its coordinator, which must see it.
            if &*partition.topic == CONSUMER_OFFSETS_TOPIC {
                return self.groups.on(partition)?.mark(marker, origin).await;
            }
            if &*partition.topic == TRANSACTION_STATE_TOPIC {
                return self.shards.on(partition)?.mark(marker, origin).await;
            }
            let written = partition
                .write(deadline, |replica| replica.write_marker(marker, origin, clock::now()));
            partition.outcome(&written.await.map_err(WriteError::into_response)?, deadline).await
        };
        timeout_at(deadline, write).await.unwrap_or(Err(ResponseError::RequestTimedOut))
    }
}
