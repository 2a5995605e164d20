//! How a partition's leader makes sure that a write belongs to an open transaction (KIP-890).

use std::sync::Arc;

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_metadata::{PartitionId, TRANSACTION_STATE_TOPIC};
use evenkeel_replication::{VerificationGuard, WriteError};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::TransactionCoordinator;
use super::rpc::{TransactionRequest, TransactionResponse};
use crate::replicas::Partition;
use crate::shards::home_of;

/// In the second generation, the last transaction's marker may come while the coordinator is asked,
/// which takes one more round. Any further one means that this transaction is ending too.
const MAX_ROUNDS: usize = 3;

/// Whose transaction a request says that it is part of.
#[derive(Clone, Copy)]
pub struct TransactionClaim<'a> {
    pub transactional_id: &'a str,
    pub producer: Producer,
    pub protocol: Protocol,
}

/// A batch that is about to be appended.
pub struct TransactionalWrite {
    pub partition: Arc<Partition>,
    /// A coordinator's own batches have none.
    pub sequence: Option<i32>,
}

/// Asks whether partitions are in a transaction, or with `add`, that they be.
#[derive(Serialize, Deserialize)]
pub(super) struct Verification {
    transactional_id: String,
    producer_id: i64,
    producer_epoch: i16,
    add: bool,
    partitions: Vec<PartitionId>,
    /// Of the metadata in which the leader found them.
    version: u64,
}

impl TransactionCoordinator {
    /// A confirmed guard for each write, or why it has none. The coordinator is asked only about
    /// partitions on which the transaction is not open yet, and about all of those at once.
    ///
    /// A coordinator that can't be reached gives COORDINATOR_NOT_AVAILABLE, and a partition that is
    /// not in the transaction TRANSACTION_ABORTABLE.
    pub async fn verify(
        &self,
        claim: TransactionClaim<'_>,
        writes: &[TransactionalWrite],
    ) -> Vec<Result<VerificationGuard, ResponseError>> {
        let mut guards: Vec<_> = writes.iter().map(|write| take_guard(claim, write)).collect();
        for _ in 0..MAX_ROUNDS {
            let is_due = |&at: &usize| guards[at].is_ok_and(|guard| !guard.is_confirmed());
            let due: Vec<_> = (0..writes.len()).filter(is_due).collect();
            if due.is_empty() {
                break;
            }
            let partitions = due.iter().map(|&at| writes[at].partition.id).collect();
            let answer = self.ask_coordinator(claim, partitions).await.map_err(for_producer);
            for (nth, at) in due.into_iter().enumerate() {
                guards[at] = guards[at].and_then(|guard| {
                    let (verified, coordinator_epoch) = answer.as_ref().map_err(|error| *error)?;
                    if verified.get(nth) != Some(&true) {
                        return Err(ResponseError::TransactionAbortable);
                    }
                    let guard = guard.confirm(*coordinator_epoch).map_err(for_producer)?;
                    let holds =
                        writes[at].partition.read(|replica| replica.check_guard(&guard).is_ok());
                    // In the first generation, that marker was this write's own, and the append fails.
                    if holds? || claim.protocol == Protocol::V1 {
                        Ok(guard)
                    } else {
                        take_guard(claim, &writes[at])
                    }
                });
            }
        }
        guards
    }

    async fn ask_coordinator(
        &self,
        claim: TransactionClaim<'_>,
        partitions: Vec<PartitionId>,
    ) -> Result<(Vec<bool>, i32), ResponseError> {
        let cluster = self.control.state();
        let home = cluster.topic_named(TRANSACTION_STATE_TOPIC);
        let home = home.and_then(|topic| cluster.partition(home_of(topic, claim.transactional_id)));
        let verification = Verification {
            transactional_id: claim.transactional_id.to_owned(),
            producer_id: claim.producer.id,
            producer_epoch: claim.producer.epoch,
            add: claim.protocol == Protocol::V2,
            partitions,
            version: cluster.version(),
        };
        match self
            .call(home.and_then(|it| it.leader), TransactionRequest::Verify(verification))
            .await?
        {
            TransactionResponse::Verified { coordinator_epoch, partitions } => {
                Ok((partitions, coordinator_epoch))
            }
            _ => Err(ResponseError::CoordinatorNotAvailable),
        }
    }

    /// The coordinator's side: whether each partition is in the transaction, and its own epoch.
    pub(super) async fn answer_verification(
        &self,
        verification: &Verification,
    ) -> Result<(Vec<bool>, i32), ResponseError> {
        let Verification { transactional_id: id, partitions, .. } = verification;
        let producer =
            Producer { id: verification.producer_id, epoch: verification.producer_epoch };
        let cluster = self.replicas.state();
        if partitions.iter().any(|&id| cluster.partition(id).is_none()) {
            self.replicas.caught_up(verification.version).await;
        }
        self.coordinate(id, |machine, cx, _| {
            let name = |it: &PartitionId| Some((&*cx.topics.topic(it.topic)?.name, it.index));
            let named: Option<Vec<_>> = partitions.iter().map(name).collect();
            let named = named.ok_or(ResponseError::UnknownTopicOrPartition)?;
            if verification.add {
                machine.add(cx, id, producer, Protocol::V2, &named)?;
            }
            machine.verify(id, producer, &named)
        })
        .await
    }
}

fn take_guard(
    claim: TransactionClaim<'_>,
    write: &TransactionalWrite,
) -> Result<VerificationGuard, ResponseError> {
    write.partition.with(|replica| {
        let guard = replica
            .verification_guard(claim.producer.id, claim.producer.epoch)
            .map_err(WriteError::into_response)?;
        if let Some(sequence) = write.sequence {
            // With an epoch for each transaction, its first write has the first sequence number.
            let first = if claim.protocol == Protocol::V2 { 0 } else { sequence };
            replica.expect_sequence(&guard, first);
        }
        Ok(guard)
    })?
}

fn for_producer(error: ResponseError) -> ResponseError {
    use ResponseError::*;
    match error {
        ProducerFenced => InvalidProducerEpoch,
        InvalidProducerIdMapping | ConcurrentTransactions | InvalidRequest => error,
        _ => CoordinatorNotAvailable,
    }
}
