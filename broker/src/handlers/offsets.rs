//! ListOffsets and OffsetForLeaderEpoch.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_host::spawn_blocking;
use evenkeel_log::TimedOffset;
use evenkeel_metadata::ClusterState;
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_replication::{Isolation, Replica};
use futures::future::{TryFutureExt, ready};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::fetch::isolation;
use crate::call::Call;
use crate::replicas::Partition;

/// The replica id by which a tool asks any replica, rather than the leader.
const DEBUGGING_REPLICA: i32 = -2;
const CATALOG_WAIT: Duration = Duration::from_millis(500);
/// Within the 30 s that Kafka's clients wait for an answer.
const REMOTE_SEARCH_LIMIT: Duration = Duration::from_secs(20);

/// What a ListOffsets timestamp asks for.
#[derive(Clone, Copy, PartialEq)]
enum Query {
    Latest,
    Earliest,
    MaxTimestamp,
    EarliestLocal,
    LatestTiered,
    AtOrAfter(i64),
}

impl Query {
    fn parse(timestamp: i64, version: i16) -> Result<Self, ResponseError> {
        match timestamp {
            0.. => Ok(Self::AtOrAfter(timestamp)),
            -1 => Ok(Self::Latest),
            -2 => Ok(Self::Earliest),
            -3 if version >= 7 => Ok(Self::MaxTimestamp),
            -4 if version >= 8 => Ok(Self::EarliestLocal),
            -5 if version >= 9 => Ok(Self::LatestTiered),
            _ => Err(ResponseError::UnsupportedVersion),
        }
    }
}

pub async fn list(call: Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let cluster = call.broker.control.state();
    let mut mentions = FxHashMap::<_, usize>::default();
    for topic in &request.topics {
        for wanted in &topic.partitions {
            *mentions.entry((&topic.name, wanted.partition_index)).or_default() += 1;
        }
    }
    let mut response = ListOffsetsResponse::default();
    for topic in &request.topics {
        let mut answers = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
        for wanted in &topic.partitions {
            let found = match mentions[&(&topic.name, wanted.partition_index)] {
                1 => look_up(&call, &cluster, &request, &topic.name, wanted).await,
                _ => Err(ResponseError::InvalidRequest),
            };
            let answer = ListOffsetsPartitionResponse::default()
                .with_partition_index(wanted.partition_index);
            answers.partitions.push(match found {
                Ok(Some(found)) => answer
                    .with_offset(found.offset)
                    .with_timestamp(found.timestamp)
                    .with_leader_epoch(if call.version >= 4 { found.leader_epoch } else { -1 }),
                Ok(None) => answer,
                Err(ResponseError::OffsetNotAvailable) if call.version < 5 => {
                    answer.with_error_code(ResponseError::LeaderNotAvailable.code())
                }
                Err(error) => answer.with_error_code(error.code()),
            });
        }
        response.topics.push(answers);
    }
    response
}

async fn look_up(
    call: &Call,
    cluster: &ClusterState,
    request: &ListOffsetsRequest,
    topic: &str,
    wanted: &ListOffsetsPartition,
) -> Result<Option<TimedOffset>, ResponseError> {
    call.require(Operation::Describe, Resource::Topic(topic))?;
    let query = Query::parse(wanted.timestamp, call.version)?;
    let partition = call.broker.replicas.find_named(cluster, topic, wanted.partition_index).await?;
    let consumer =
        (*request.replica_id != DEBUGGING_REPLICA).then(|| isolation(request.isolation_level));
    let epoch = wanted.current_leader_epoch;
    if !matches!(query, Query::Latest | Query::EarliestLocal) {
        wait_for_catalog(&partition, query).await?;
    }
    let id = partition.id;
    let (timestamp, highest) = match query {
        Query::AtOrAfter(timestamp) => (timestamp, false),
        Query::MaxTimestamp => (0, true),
        _ => return partition.with(|replica| search(replica, query, consumer, epoch))?,
    };
    let search = move || {
        partition
            .with(|replica| Ok((search(replica, query, consumer, epoch)?, local_start(replica)?)))?
    };
    // Each has a thread, and holds a batch with its records inflated.
    static SEARCHES: Semaphore = Semaphore::const_new(4);
    let turn = SEARCHES.acquire().await;
    let found = spawn_blocking(move || {
        let _turn = turn;
        search()
    });
    let (local, local_start) = found.await.unwrap_or(Err(ResponseError::KafkaStorageError))?;
    let Some(local_start) = local_start else { return Ok(local) };
    let timestamp = local.filter(|_| highest).map_or(timestamp, |local| local.timestamp);
    let remote = timeout(
        REMOTE_SEARCH_LIMIT,
        call.broker.tiering.find_time(id, local_start, timestamp, highest),
    );
    Ok(remote.await.map_err(|_| ResponseError::RequestTimedOut)??.or(local))
}

/// A new leader of a tiered partition learns its start a moment later.
async fn wait_for_catalog(partition: &Arc<Partition>, query: Query) -> Result<(), ResponseError> {
    let is_known = |replica: &Replica| match query {
        _ if !replica.is_leader() || !replica.log().config().tiered => true,
        Query::LatestTiered => replica.remote().is_some(),
        _ => replica.start_offset().is_some(),
    };
    let known = || (partition.read(is_known) != Ok(false)).then_some(());
    let known = partition.until(i64::MAX, Instant::now() + CATALOG_WAIT, known).await;
    known.ok_or(ResponseError::OffsetNotAvailable)
}

/// The start of the replica's own log, if the partition has earlier records.
fn local_start(replica: &Replica) -> Result<Option<i64>, ResponseError> {
    let start = replica.start_offset().ok_or(ResponseError::OffsetNotAvailable)?;
    Ok(Some(replica.log().start_offset()).filter(|&local| local > start))
}

fn search(
    replica: &mut Replica,
    query: Query,
    consumer: Option<Isolation>,
    believed_epoch: i32,
) -> Result<Option<TimedOffset>, ResponseError> {
    let (end, end_is_certain) = match consumer {
        Some(isolation) => {
            replica.check_leader(believed_epoch)?;
            (replica.readable_end(isolation), replica.knows_all_commits())
        }
        None => {
            replica.check_epoch(believed_epoch)?;
            (replica.log().end_offset(), true)
        }
    };
    let untimed =
        |offset, leader_epoch| Ok(Some(TimedOffset { offset, timestamp: -1, leader_epoch }));
    let at = |offset| untimed(offset, replica.log().epoch_at(offset).unwrap_or(-1));
    let found = match query {
        Query::Earliest => {
            return at(replica.start_offset().ok_or(ResponseError::OffsetNotAvailable)?);
        }
        Query::EarliestLocal => return at(replica.log().start_offset()),
        Query::LatestTiered => {
            let remote = replica.remote().filter(|remote| remote.start < remote.end);
            return remote.map_or(Ok(None), |remote| at(remote.end - 1));
        }
        Query::Latest | Query::MaxTimestamp if !end_is_certain => {
            return Err(ResponseError::OffsetNotAvailable);
        }
        Query::Latest => return untimed(end, replica.leader_epoch()),
        Query::MaxTimestamp => replica.with_log(|log| log.offset_of_max_time(end)),
        Query::AtOrAfter(timestamp) => replica.with_log(|log| log.offset_for_time(timestamp, end)),
    };
    match found {
        Ok(None) if !end_is_certain => Err(ResponseError::OffsetNotAvailable),
        found => found.map_err(|_| ResponseError::KafkaStorageError),
    }
}

pub async fn for_leader_epoch(
    call: Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let cluster = call.broker.control.state();
    let mut response = OffsetForLeaderEpochResponse::default();
    for topic in request.topics {
        let permitted = match call.may(Operation::ClusterAction, Resource::Cluster) {
            true => Ok(()),
            false => call.require(Operation::Describe, Resource::Topic(&topic.topic)),
        };
        let mut answers = Vec::with_capacity(topic.partitions.len());
        for wanted in &topic.partitions {
            let end_of_epoch = |replica: &Replica| {
                replica.check_leader(wanted.current_leader_epoch)?;
                let is_known = (0..=replica.leader_epoch()).contains(&wanted.leader_epoch);
                Ok(if is_known {
                    replica.log().end_of_epoch(wanted.leader_epoch)
                } else {
                    (-1, -1)
                })
            };
            let found = call.broker.replicas.find_named(&cluster, &topic.topic, wanted.partition);
            let partition = ready(permitted).and_then(|()| found).await;
            let answer = EpochEndOffset::default().with_partition(wanted.partition);
            answers.push(match partition.and_then(|partition| partition.read(end_of_epoch)?) {
                Ok((epoch, end)) => answer.with_leader_epoch(epoch).with_end_offset(end),
                Err(error) => answer.with_error_code(error.code()),
            });
        }
        response.topics.push(
            OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(answers),
        );
    }
    response
}
