//! InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn and EndTxn.

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::{Protocol, TxnError};
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{CONSUMER_OFFSETS_TOPIC, ClusterState};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse,
};

use super::{Outcome, code};
use crate::call::Call;
use crate::counts::COUNTS;
use crate::handlers::admin::find_coordinator::state_with;
use crate::handlers::admin::state_that;
use crate::shards::home_of;
use crate::transactions::max_ids;

/// The first versions that know PRODUCER_FENCED: of InitProducerId, and of the other three.
const FIRST_FENCED_INIT_VERSION: i16 = 4;
const FIRST_FENCED_VERSION: i16 = 2;
const FIRST_V2_END_VERSION: i16 = 5;

pub async fn init(call: Call, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match as_known(identity(&call, &request).await, call.version >= FIRST_FENCED_INIT_VERSION) {
        Ok(producer) => {
            response.with_producer_id(producer.id.into()).with_producer_epoch(producer.epoch)
        }
        Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
    }
}

async fn identity(call: &Call, request: &InitProducerIdRequest) -> Outcome<Producer> {
    match &request.transactional_id {
        Some(id) => permit(call, id)?,
        None if call.rights.allow_on_some_topic(Operation::Write) => {}
        None => call.require(Operation::IdempotentWrite, Resource::Cluster)?,
    }
    let held = match (*request.producer_id, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => return Err(ResponseError::InvalidRequest),
        (id, epoch) => Some(Producer { id, epoch }),
    };
    let Some(id) = &request.transactional_id else {
        return Ok(Producer { id: call.broker.transactions.new_producer_id().await?, epoch: 0 });
    };
    let outcome = call.broker.transactions.coordinate(id, |machine, cx, fresh_id| {
        machine.init(cx, id, request.transaction_timeout_ms, held, fresh_id)
    });
    let outcome = outcome.await;
    if matches!(outcome, Err(ResponseError::PolicyViolation)) {
        COUNTS.refused_transactional_ids.inc();
        // The answer has no field for a message.
        tracing::warn!(
            transactional_id = ?format!("{:.255}", id.as_str()),
            "refused a new transactional id: its partition has {}, the most that \
             max.transactional.ids.per.partition and this broker's memory allow; reuse ids, or \
             lower transactional.id.expiration.ms",
            max_ids(&call.broker.config())
        );
    }
    Ok(outcome?.0)
}

pub async fn add_partitions(
    call: Call,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let topics = &request.v3_and_below_topics;
    let mut partitions = Vec::new();
    for topic in topics {
        partitions.extend(topic.partitions.iter().map(|&index| (topic.name.as_str(), index)));
    }
    let permitted = permit(&call, &request.v3_and_below_transactional_id);
    let writable = |topic: &str| {
        permitted.and_then(|()| call.require(Operation::Write, Resource::Topic(topic)))
    };
    let knows_all = |cluster: &ClusterState| {
        partitions.iter().all(|&(topic, index)| {
            cluster.partition_named(topic, index).is_some() || writable(topic).is_err()
        })
    };
    let cluster = state_that(&call, knows_all).await;
    let check = |topic: &str, index: i32| -> Outcome {
        writable(topic)?;
        cluster
            .partition_named(topic, index)
            .map(drop)
            .ok_or(ResponseError::UnknownTopicOrPartition)
    };
    let all_pass = partitions.iter().all(|&(topic, index)| check(topic, index).is_ok());
    let outcome = if permitted.is_ok() && all_pass {
        let producer = Producer {
            id: *request.v3_and_below_producer_id,
            epoch: request.v3_and_below_producer_epoch,
        };
        add(&call, &cluster, &request.v3_and_below_transactional_id, producer, &partitions).await
    } else {
        Err(ResponseError::OperationNotAttempted)
    };
    let results = topics.iter().map(|topic| {
        let results = topic.partitions.iter().map(|&index| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(code(&check(&topic.name, index).and(outcome)))
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(results.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
}

pub async fn add_offsets(call: Call, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let outcome = async {
        permit(&call, &request.transactional_id)?;
        call.require(Operation::Read, Resource::Group(&request.group_id))?;
        // A producer may name a group before anyone has looked for its coordinator.
        let cluster = state_with(&call, CONSUMER_OFFSETS_TOPIC).await;
        let topic = cluster.topic_named(CONSUMER_OFFSETS_TOPIC);
        let home = home_of(topic.ok_or(ResponseError::CoordinatorNotAvailable)?, &request.group_id);
        let producer = Producer { id: *request.producer_id, epoch: request.producer_epoch };
        let partitions = [(CONSUMER_OFFSETS_TOPIC, home.index)];
        add(&call, &cluster, &request.transactional_id, producer, &partitions).await
    };
    AddOffsetsToTxnResponse::default().with_error_code(code(&outcome.await))
}

async fn add(
    call: &Call,
    cluster: &ClusterState,
    id: &str,
    producer: Producer,
    partitions: &[(&str, i32)],
) -> Outcome {
    let applied = call.broker.replicas.state();
    if partitions.iter().any(|&(topic, index)| applied.partition_named(topic, index).is_none()) {
        call.broker.replicas.caught_up(cluster.version()).await;
    }
    let outcome = call
        .broker
        .transactions
        .coordinate(id, |machine, cx, _| machine.add(cx, id, producer, Protocol::V1, partitions));
    as_known(outcome.await.map(drop), call.version >= FIRST_FENCED_VERSION)
}

pub async fn end(call: Call, request: EndTxnRequest) -> EndTxnResponse {
    let id = &request.transactional_id;
    if let Err(denial) = permit(&call, id) {
        return EndTxnResponse::default().with_error_code(denial.code());
    }
    let producer = Producer { id: *request.producer_id, epoch: request.producer_epoch };
    let protocol = if call.version >= FIRST_V2_END_VERSION { Protocol::V2 } else { Protocol::V1 };
    let outcome = call.broker.transactions.coordinate(id, |machine, cx, fresh_id| {
        if request.committed && call.broker.transactions.holds_commits() {
            return Err(TxnError::MarkersPending);
        }
        machine.end(cx, id, producer, protocol, request.committed, fresh_id)
    });
    let response = EndTxnResponse::default();
    match as_known(outcome.await, call.version >= FIRST_FENCED_VERSION) {
        Ok(_) if protocol == Protocol::V1 => response,
        Ok((next, _)) => response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch),
        Err(error) => response.with_error_code(error.code()),
    }
}

fn permit(call: &Call, transactional_id: &str) -> Outcome {
    call.require(Operation::Write, Resource::TransactionalId(transactional_id))
}

fn as_known<T>(outcome: Outcome<T>, knows_fenced: bool) -> Outcome<T> {
    outcome.map_err(|error| match error {
        ResponseError::ProducerFenced if !knows_fenced => ResponseError::InvalidProducerEpoch,
        error => error,
    })
}
