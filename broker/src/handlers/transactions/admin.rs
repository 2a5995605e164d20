//! ListTransactions, DescribeTransactions, and WriteTxnMarkers for `kafka-transactions abort`.

use evenkeel_coordinator::transactions::Filter;
use evenkeel_log::Marker;
use evenkeel_metadata::access::{Operation, Resource};
use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, ListTransactionsRequest,
    ListTransactionsResponse, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};

use super::{Outcome, code};
use crate::call::Call;

pub async fn list(call: Call, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let response = ListTransactionsResponse::default();
    let listed = async {
        let (filter, mut states) = (Filter::new(&request)?, Vec::new());
        for shard in call.broker.transactions.shards.all() {
            match shard.read(|machine, cx| machine.list(cx, &filter)).await {
                // Another broker lists these now.
                Err(ResponseError::NotCoordinator) => {}
                listed => states.extend(listed?),
            }
        }
        states.retain(|it| {
            call.may(Operation::Describe, Resource::TransactionalId(&it.transactional_id))
        });
        Outcome::Ok((states, filter.unknown_states))
    };
    match listed.await {
        Ok((states, unknown)) => {
            response.with_transaction_states(states).with_unknown_state_filters(unknown)
        }
        Err(error) => response.with_error_code(error.code()),
    }
}

pub async fn describe(
    call: Call,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut response = DescribeTransactionsResponse::default();
    // Once each, since a short request could otherwise ask for a huge answer.
    for id in IndexSet::<_>::from_iter(request.transactional_ids) {
        let described = describe_one(&call, &id).await;
        response.transaction_states.push(described.unwrap_or_else(|error| {
            TransactionState::default().with_transactional_id(id).with_error_code(error.code())
        }));
    }
    response
}

async fn describe_one(call: &Call, id: &str) -> Outcome<TransactionState> {
    call.require(Operation::Describe, Resource::TransactionalId(id))?;
    let shard = call.broker.transactions.shard_of(id).await?;
    let mut state = shard.read(|machine, _| machine.describe(id)).await??;
    state.topics.retain(|it| call.may(Operation::Describe, Resource::Topic(&it.topic)));
    Ok(state)
}

pub async fn write_markers(call: Call, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let mut response = WriteTxnMarkersResponse::default();
    for marker in &request.markers {
        let mut result = WritableTxnMarkerResult::default().with_producer_id(marker.producer_id);
        for topic in &marker.topics {
            let mut results = WritableTxnMarkerTopicResult::default().with_name(topic.name.clone());
            for &index in &topic.partition_indexes {
                let outcome = write_marker(&call, marker, &topic.name, index).await;
                results.partitions.push(
                    WritableTxnMarkerPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(code(&outcome)),
                );
            }
            result.topics.push(results);
        }
        response.markers.push(result);
    }
    response
}

async fn write_marker(call: &Call, wanted: &WritableTxnMarker, topic: &str, index: i32) -> Outcome {
    if !call.may(Operation::Alter, Resource::Cluster) {
        call.require(Operation::ClusterAction, Resource::Cluster)?;
    }
    let marker = Marker {
        producer_id: *wanted.producer_id,
        producer_epoch: wanted.producer_epoch,
        coordinator_epoch: wanted.coordinator_epoch,
        commit: wanted.transaction_result,
    };
    if marker.producer_id < 0 || marker.producer_epoch < 0 {
        return Err(ResponseError::InvalidRequest);
    }
    let id = call.broker.control.state().partition_named(topic, index).map(|(id, _)| id);
    call.broker
        .transactions
        .write_marker(id.ok_or(ResponseError::UnknownTopicOrPartition)?, marker, None)
        .await
}
