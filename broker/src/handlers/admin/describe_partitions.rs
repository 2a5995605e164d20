//! DescribeTopicPartitions: like Metadata, but in pages, and with the eligible leader replicas.

use std::collections::BTreeSet;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ClusterState, Partition, is_internal_topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as PartitionRow,
    DescribeTopicPartitionsResponseTopic as TopicRow,
};
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::{is_listed, no_such_topic, state_that, to_wire, topic_name};
use crate::call::Call;

pub async fn handle(
    call: Call,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let asked: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let cursor = request.cursor.as_ref().map(|it| (it.topic_name.as_str(), it.partition_index));
    if cursor.is_some_and(|(name, index)| index < 0 || !(asked.is_empty() || asked.contains(name)))
    {
        let refused = asked.into_iter().map(|name| {
            let code = ResponseError::InvalidRequest.code();
            TopicRow::default().with_name(Some(topic_name(name))).with_error_code(code)
        });
        return DescribeTopicPartitionsResponse::default().with_topics(refused.collect());
    }
    let (named, denied): (BTreeSet<&str>, BTreeSet<&str>) = (asked.iter().copied())
        .partition(|name| call.require(Operation::Describe, Resource::Topic(name)).is_ok());
    let knows_all = |state: &ClusterState| named.iter().all(|it| state.topic_named(it).is_some());
    let state = state_that(&call, knows_all).await;
    let is_shown = |name: &&str| call.may(Operation::Describe, Resource::Topic(name));
    let all = state.topics().map(|it| &*it.name).filter(is_shown);
    let names = if asked.is_empty() { all.collect() } else { named };
    let limit = call.broker.config().max_partitions_per_page;
    let limit = limit.min(request.response_partition_limit.max(1) as usize);
    let start = cursor.unwrap_or(("", 0));
    let mut response = page(&call, &state, &names, start, limit);
    response.topics.extend(denied.into_iter().filter(|name| *name >= start.0).map(|name| {
        let code = ResponseError::TopicAuthorizationFailed.code();
        TopicRow::default().with_name(Some(topic_name(name))).with_error_code(code)
    }));
    response
}

fn page(
    call: &Call,
    state: &ClusterState,
    names: &BTreeSet<&str>,
    (first_topic, first_index): (&str, i32),
    mut room: usize,
) -> DescribeTopicPartitionsResponse {
    let mut response = DescribeTopicPartitionsResponse::default();
    let cursor = |name, index: usize| {
        Some(Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index as i32))
    };
    for &name in names.iter().filter(|&&name| name >= first_topic) {
        if room == 0 {
            return response.with_next_cursor(cursor(name, 0));
        }
        let row = TopicRow::default()
            .with_name(Some(topic_name(name)))
            .with_is_internal(is_internal_topic(name))
            .with_topic_authorized_operations(call.rights.operations_on(Resource::Topic(name)));
        let Some(topic) = state.topic_named(name) else {
            response.topics.push(row.with_error_code(no_such_topic(name).code()));
            continue;
        };
        let start = if name == first_topic { first_index as usize } else { 0 };
        let partitions: Vec<_> = (topic.partitions().skip(start).take(room))
            .map(|(id, partition)| describe(call, state, partition).with_partition_index(id.index))
            .collect();
        let end = start + partitions.len();
        room -= partitions.len();
        response.topics.push(row.with_topic_id(topic.id).with_partitions(partitions));
        if end < topic.partition_count() {
            return response.with_next_cursor(cursor(name, end));
        }
    }
    response
}

fn describe(call: &Call, state: &ClusterState, partition: &Partition) -> PartitionRow {
    let mut offline = partition.replicas.clone();
    offline.retain(|&id| !is_listed(call, state, id));
    let leader = partition.leader.filter(|leader| !offline.contains(leader));
    PartitionRow::default()
        .with_leader_id(leader.unwrap_or(-1).into())
        .with_leader_epoch(partition.leader_epoch)
        .with_replica_nodes(to_wire(&partition.replicas))
        .with_isr_nodes(to_wire(&partition.isr))
        .with_eligible_leader_replicas(Some(to_wire(&partition.eligible)))
        .with_last_known_elr(Some(to_wire(&partition.last_known_eligible)))
        .with_offline_replicas(to_wire(&offline))
}
