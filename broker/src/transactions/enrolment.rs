//! How a partition's leader makes sure that a write belongs to an open transaction.

use std::sync::Arc;

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_metadata::{PartitionId, TRANSACTION_STATE_TOPIC};
use evenkeel_replication::{Pass, WriteError};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::coordinate;
use super::peer::{self, Answer, Question};
use crate::broker::Broker;
use crate::replicas::Partition;
use crate::shards::home_of;

/// In the second generation, the last transaction's marker may come while the coordinator is asked,
/// which takes one more round. Any further one means that this transaction is ending too.
const MAX_ROUNDS: usize = 3;

/// Whose transaction a request says that it is part of.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub transactional_id: &'a str,
    pub producer: Producer,
    pub protocol: Protocol,
}

/// A batch that is about to be appended.
pub struct Write {
    pub partition: Arc<Partition>,
    /// A coordinator's own batches have none.
    pub sequence: Option<i32>,
}

/// Asks whether partitions are in a transaction, or with `add`, that they be.
#[derive(Serialize, Deserialize)]
pub(super) struct Enrolment {
    transactional_id: String,
    producer_id: i64,
    producer_epoch: i16,
    add: bool,
    partitions: Vec<PartitionId>,
    /// Of the metadata in which the leader found them.
    version: u64,
}

/// A confirmed pass for each write, or why it has none. The coordinator is asked only about
/// partitions on which the transaction is not open yet, and about all of those at once.
///
/// A coordinator that can't be reached gives COORDINATOR_NOT_AVAILABLE, and a partition that is
/// not in the transaction TRANSACTION_ABORTABLE.
pub async fn passes(
    broker: &Broker,
    claim: Claim<'_>,
    writes: &[Write],
) -> Vec<Result<Pass, ResponseError>> {
    let mut passes: Vec<_> = writes.iter().map(|write| take_pass(claim, write)).collect();
    for _ in 0..MAX_ROUNDS {
        let is_due = |&at: &usize| passes[at].is_ok_and(|pass| !pass.is_confirmed());
        let due: Vec<_> = (0..writes.len()).filter(is_due).collect();
        if due.is_empty() {
            break;
        }
        let partitions = due.iter().map(|&at| writes[at].partition.id).collect();
        let answer = ask(broker, claim, partitions).await.map_err(for_producer);
        for (nth, at) in due.into_iter().enumerate() {
            passes[at] = passes[at].and_then(|pass| {
                let (enrolled, coordinator_epoch) = answer.as_ref().map_err(|error| *error)?;
                if enrolled.get(nth) != Some(&true) {
                    return Err(ResponseError::TransactionAbortable);
                }
                let pass = pass.confirm(*coordinator_epoch).map_err(for_producer)?;
                let holds = writes[at].partition.read(|replica| replica.check_pass(&pass).is_ok());
                // In the first generation, that marker was this write's own, and the append fails.
                if holds? || claim.protocol == Protocol::V1 {
                    Ok(pass)
                } else {
                    take_pass(claim, &writes[at])
                }
            });
        }
    }
    passes
}

fn take_pass(claim: Claim<'_>, write: &Write) -> Result<Pass, ResponseError> {
    write.partition.with(|replica| {
        let pass = replica
            .pass(claim.producer.id, claim.producer.epoch)
            .map_err(WriteError::into_response)?;
        if let Some(sequence) = write.sequence {
            // With an epoch for each transaction, its first write has the first sequence number.
            let first = if claim.protocol == Protocol::V2 { 0 } else { sequence };
            replica.expect_sequence(&pass, first);
        }
        Ok(pass)
    })?
}

async fn ask(
    broker: &Broker,
    claim: Claim<'_>,
    partitions: Vec<PartitionId>,
) -> Result<(Vec<bool>, i32), ResponseError> {
    let cluster = broker.control.state();
    let home = cluster.topic_named(TRANSACTION_STATE_TOPIC);
    let home = home.and_then(|topic| cluster.partition(home_of(topic, claim.transactional_id)));
    let enrolment = Enrolment {
        transactional_id: claim.transactional_id.to_owned(),
        producer_id: claim.producer.id,
        producer_epoch: claim.producer.epoch,
        add: claim.protocol == Protocol::V2,
        partitions,
        version: cluster.version(),
    };
    match peer::ask(broker, home.and_then(|it| it.leader), Question::Enrol(enrolment)).await? {
        Answer::Enrolled { coordinator_epoch, partitions } => Ok((partitions, coordinator_epoch)),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

fn for_producer(error: ResponseError) -> ResponseError {
    use ResponseError::*;
    match error {
        ProducerFenced => InvalidProducerEpoch,
        InvalidProducerIdMapping | ConcurrentTransactions | InvalidRequest => error,
        _ => CoordinatorNotAvailable,
    }
}

/// The coordinator's side: whether each partition is in the transaction, and its own epoch.
pub(super) async fn answer(
    broker: &Broker,
    enrolment: &Enrolment,
) -> Result<(Vec<bool>, i32), ResponseError> {
    let Enrolment { transactional_id: id, partitions, .. } = enrolment;
    let producer = Producer { id: enrolment.producer_id, epoch: enrolment.producer_epoch };
    let cluster = broker.replicas.state();
    if partitions.iter().any(|&id| cluster.partition(id).is_none()) {
        broker.replicas.caught_up(enrolment.version).await;
    }
    coordinate(broker, id, |machine, cx, _| {
        let name = |it: &PartitionId| Some((cx.topics.with_id(it.topic)?.name, it.index));
        let named: Option<Vec<_>> = partitions.iter().map(name).collect();
        let named = named.ok_or(ResponseError::UnknownTopicOrPartition)?;
        if enrolment.add {
            machine.add(cx, id, producer, Protocol::V2, &named)?;
        }
        machine.verify(id, producer, &named)
    })
    .await
}
