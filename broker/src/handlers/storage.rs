//! DeleteRecords, DescribeLogDirs and DescribeProducers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::ProducerInfo;
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{PartitionId, is_internal_topic};
use evenkeel_replication::Replica;
use futures::future::{TryFutureExt, ready};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    DescribeProducersRequest, DescribeProducersResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, sleep, timeout};

use crate::broker::Broker;
use crate::call::Call;
use crate::replicas::Partition;
use crate::{clock, maintenance};

/// The offset by which DeleteRecords means the high watermark.
const HIGH_WATERMARK: i64 = -1;
/// Followers save their new start within a second or so, and their reports notify nobody.
const FOLLOWER_POLL: Duration = Duration::from_millis(25);
/// How long DescribeLogDirs waits for the logs that the metadata has just placed here.
const OPENING_WAIT: Duration = Duration::from_secs(5);

pub async fn delete_records(call: Call, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let (broker, deadline) = (&call.broker, clock::deadline_after(request.timeout_ms));
    // Every partition begins before any is waited for, so that their followers work at once.
    let mut begun = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for wanted in &topic.partitions {
            partitions.push((wanted.partition_index, advance(&call, &topic.name, wanted).await));
        }
        begun.push((topic.name.clone(), partitions));
    }
    let mut response = DeleteRecordsResponse::default();
    for (name, partitions) in begun {
        let mut results = Vec::new();
        for (index, begun) in partitions {
            let low_watermark = match begun {
                Ok((partition, offset, start)) => {
                    let lowest = wait_for_replicas(broker, &partition, offset, deadline).await;
                    lowest.map(|lowest| start.unwrap_or(lowest))
                }
                Err(error) => Err(error),
            };
            let result = DeleteRecordsPartitionResult::default().with_partition_index(index);
            results.push(match low_watermark {
                Ok(offset) => result.with_low_watermark(offset),
                Err(error) => result.with_low_watermark(-1).with_error_code(error.code()),
            });
        }
        response
            .topics
            .push(DeleteRecordsTopicResult::default().with_name(name).with_partitions(results));
    }
    response
}

/// Moves the leader's start, and returns the offset that every replica must reach. For a tiered
/// partition it also returns the start, which the catalog has.
async fn advance(
    call: &Call,
    topic: &str,
    wanted: &DeleteRecordsPartition,
) -> Result<(Arc<Partition>, i64, Option<i64>), ResponseError> {
    call.require(Operation::Delete, Resource::Topic(topic))?;
    let cluster = call.broker.control.state();
    let partition =
        call.broker.replicas.find_named(&cluster, topic, wanted.partition_index).await?;
    if is_internal_topic(topic) {
        return Err(ResponseError::InvalidTopicException);
    }
    let (offset, is_tiered) = partition.with(|replica| {
        replica.check_leader(-1)?;
        let config = *replica.log().config();
        if config.compact && !config.delete {
            return Err(ResponseError::PolicyViolation);
        }
        let offset = match wanted.offset {
            offset if (0..=replica.high_watermark()).contains(&offset) => offset,
            // A new leader's high watermark may trail what the client has seen. This is retried.
            HIGH_WATERMARK.. if !replica.knows_all_commits() => {
                return Err(ResponseError::LeaderNotAvailable);
            }
            HIGH_WATERMARK => replica.high_watermark(),
            _ => return Err(ResponseError::OffsetOutOfRange),
        };
        if !config.tiered {
            replica.with_log(|log| log.advance_start(offset));
        }
        Ok((offset, config.tiered))
    })??;
    let start = match is_tiered {
        true => Some(call.broker.tiering.delete_records(&partition, offset).await?),
        false => None,
    };
    Ok((partition, offset, start))
}

/// Waits until every live replica starts at `offset` or later even after a crash, and returns the
/// lowest start.
async fn wait_for_replicas(
    broker: &Broker,
    partition: &Arc<Partition>,
    offset: i64,
    deadline: Instant,
) -> Result<i64, ResponseError> {
    // If this fails, so does the write-back that follows, and that says why.
    let _ = tokio::spawn(maintenance::checkpoint(partition.clone())).await;
    loop {
        let cluster = broker.control.state();
        let placement =
            cluster.partition(partition.id).ok_or(ResponseError::UnknownTopicOrPartition)?;
        let lowest = partition.read(|replica| {
            replica.check_leader(-1)?;
            let followers = placement
                .replicas
                .iter()
                .filter(|&&id| id != broker.settings.node_id && cluster.is_active(id));
            let starts = followers.map(|&id| replica.position_of(id).map_or(0, |at| at.log_start));
            Ok(starts.fold(replica.log().durable_start_offset(), i64::min))
        })??;
        if lowest >= offset {
            return Ok(lowest);
        }
        if Instant::now() >= deadline {
            return Err(ResponseError::RequestTimedOut);
        }
        sleep(FOLLOWER_POLL).await;
    }
}

pub async fn describe_log_dirs(
    call: Call,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    if let Err(denial) = call.require(Operation::Describe, Resource::Cluster) {
        return DescribeLogDirsResponse::default().with_error_code(denial.code());
    }
    let (replicas, data_dir) = (&call.broker.replicas, &call.broker.settings.data_dir);
    let path = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.clone());
    let result = DescribeLogDirsResult::default()
        .with_log_dir(StrBytes::from_string(path.display().to_string()));
    let Some((space, is_full)) = replicas.volume.usage() else {
        let failed = result.with_error_code(ResponseError::KafkaStorageError.code());
        return DescribeLogDirsResponse::default().with_results(vec![failed]);
    };
    let version = call.broker.control.state().version();
    if timeout(OPENING_WAIT, replicas.caught_up(version)).await.is_err() {
        tracing::debug!("describing the data directory before all its logs are open");
    }
    let wanted = match &request.topics {
        None => replicas.all(),
        Some(topics) => {
            let cluster = call.broker.control.state();
            let known = topics.iter().filter_map(|it| Some((cluster.topic_named(&it.topic)?, it)));
            let ids = known.flat_map(|(topic, asked)| {
                asked.partitions.iter().map(|&index| PartitionId { topic: topic.id, index })
            });
            ids.filter_map(|id| replicas.get(id)).collect()
        }
    };
    let mut sizes = BTreeMap::<_, BTreeMap<_, _>>::new();
    for partition in wanted {
        let index = partition.id.index;
        if let Ok(bytes) = partition.read(|replica| replica.log().size_bytes()) {
            sizes.entry(partition.topic.clone()).or_default().insert(index, bytes as i64);
        }
    }
    let topics = sizes.into_iter().map(|(name, sizes)| {
        let partitions = sizes.into_iter().map(|(index, bytes)| {
            DescribeLogDirsPartition::default()
                .with_partition_index(index)
                .with_partition_size(bytes)
        });
        DescribeLogDirsTopic::default()
            .with_name(TopicName(StrBytes::from_string(name.to_string())))
            .with_partitions(partitions.collect())
    });
    let signed = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
    let result = result
        .with_topics(topics.collect())
        .with_total_bytes(signed(space.total_bytes))
        .with_usable_bytes(if is_full { 0 } else { signed(space.usable_bytes) });
    DescribeLogDirsResponse::default().with_results(vec![result])
}

pub async fn describe_producers(
    call: Call,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let cluster = call.broker.control.state();
    let mut response = DescribeProducersResponse::default();
    for topic in request.topics {
        let permitted = call.require(Operation::Read, Resource::Topic(&topic.name));
        let mut answers = Vec::new();
        // Once each, since a short request could otherwise ask for a huge answer.
        for index in BTreeSet::from_iter(topic.partition_indexes) {
            let found = call.broker.replicas.find_named(&cluster, &topic.name, index);
            let partition = ready(permitted).and_then(|()| found).await;
            let list = |replica: &Replica| replica.log().producers().map(producer_state).collect();
            let answer =
                PartitionResponse::default().with_partition_index(index).with_error_message(None);
            answers.push(match partition.and_then(|partition| partition.read(list)) {
                Ok(producers) => answer.with_active_producers(producers),
                Err(error) => answer.with_error_code(error.code()),
            });
        }
        response
            .topics
            .push(TopicResponse::default().with_name(topic.name).with_partitions(answers));
    }
    response
}

fn producer_state(producer: ProducerInfo) -> ProducerState {
    ProducerState::default()
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch.into())
        .with_last_sequence(producer.last_sequence)
        .with_last_timestamp(producer.last_timestamp)
        .with_coordinator_epoch(producer.coordinator_epoch)
        .with_current_txn_start_offset(producer.transaction_start.unwrap_or(-1))
}
