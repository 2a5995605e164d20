//! AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ClusterState, Partition, PartitionId, Reassignment, Request};
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use super::{Forwarder, code, from_wire, merge, message, permit, to_wire, topic_name};
use crate::call::Call;

/// Kafka drops a leader at once where no replica must catch up. Ours hands over first, and the
/// answer waits this long for that, so that the move shows as complete just the same.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn alter(
    call: Call,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let asked = || request.topics.iter().flat_map(|it| it.partitions.iter().map(move |p| (it, p)));
    let moves = asked().map(|(topic, partition)| Reassignment {
        topic: topic.name.to_string(),
        index: partition.partition_index,
        target: partition.replicas.as_deref().map(from_wire),
    });
    let allow_replication_factor_change = request.allow_replication_factor_change;
    let reassign = Request::Reassign { moves: moves.collect(), allow_replication_factor_change };
    let forwarder = Forwarder::new(&call, request.timeout_ms);
    let outcome = match permit(&call, Operation::Alter, Resource::Cluster) {
        Ok(()) => forwarder.ask_each(reassign).await,
        Err(denial) => Err(denial),
    };

    let hands_over = |it: &Partition| it.is_moving() && it.successor.is_some();
    let settled = |state: &ClusterState| {
        let partitions =
            asked().filter_map(|(t, p)| state.partition_named(&t.name, p.partition_index));
        outcome.is_err() || !partitions.map(|(_, partition)| partition).any(hands_over)
    };
    Forwarder::within(&call, HANDOVER_TIMEOUT.min(forwarder.time_left())).wait_for(settled).await;

    let response = AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(allow_replication_factor_change)
        .with_error_code(code(&outcome))
        .with_error_message(message(&outcome));
    let mut outcomes = merge(asked().map(|_| Ok(())).collect(), outcome).into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
            ReassignablePartitionResponse::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code(&outcome))
                .with_error_message(message(&outcome))
        });
        ReassignableTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    response.with_responses(topics.collect())
}

/// Reads the controller's state, not this broker's: a move that is missing here counts as done.
pub async fn list(
    call: Call,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let outcome = match permit(&call, Operation::Describe, Resource::Cluster) {
        Ok(()) => Forwarder::new(&call, request.timeout_ms).fresh_state().await,
        Err(denial) => Err(denial),
    };
    let response = ListPartitionReassignmentsResponse::default()
        .with_error_code(code(&outcome))
        .with_error_message(message(&outcome));
    let Ok(state) = outcome else { return response };
    let ids: BTreeSet<PartitionId> = match &request.topics {
        None => state.moving().collect(),
        Some(topics) => (topics.iter())
            .flat_map(|topic| topic.partition_indexes.iter().map(move |&index| (topic, index)))
            .filter_map(|(topic, index)| Some(state.partition_named(&topic.name, index)?.0))
            .collect(),
    };
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    for id in ids {
        if let Some(topic) = state.topic(id.topic)
            && let Some(partition) = topic.partition(id.index).filter(|it| it.is_moving())
        {
            let row = OngoingPartitionReassignment::default()
                .with_partition_index(id.index)
                .with_replicas(to_wire(&partition.replicas))
                .with_adding_replicas(to_wire(&partition.adding))
                .with_removing_replicas(to_wire(&partition.removing));
            by_topic.entry(&topic.name).or_default().push(row);
        }
    }
    let topics = by_topic.into_iter().map(|(name, partitions)| {
        OngoingTopicReassignment::default().with_name(topic_name(name)).with_partitions(partitions)
    });
    response.with_topics(topics.collect())
}
