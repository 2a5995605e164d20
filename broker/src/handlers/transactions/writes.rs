//! The step that a transactional Produce takes before its appends.

use std::collections::BTreeMap;

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_log::batch::Header;
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ClusterState, PartitionId};
use evenkeel_replication::VerificationGuard;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;

use super::Outcome;
use crate::call::Call;
use crate::transactions::{TransactionClaim, TransactionalWrite};

const FIRST_ABORTABLE_VERSION: i16 = 11;
const FIRST_V2_VERSION: i16 = 12;

/// A request's guards, which are all for one producer.
#[derive(Default)]
pub struct Guards {
    producer: Option<Producer>,
    by_partition: BTreeMap<PartitionId, Outcome<VerificationGuard>>,
}

impl Guards {
    /// Checks a request's transactional batches with their coordinator. Batches that are wrong in
    /// other ways are left for the append to refuse.
    pub async fn get(call: &Call, cluster: &ClusterState, request: &ProduceRequest) -> Self {
        let Some(transactional_id) = &request.transactional_id else { return Self::default() };
        if !call.may(Operation::Write, Resource::TransactionalId(transactional_id)) {
            return Self::default();
        }
        let (mut producer, mut writes) = (None, Vec::new());
        let topics = request.topic_data.iter();
        for topic in topics.filter(|it| call.may(Operation::Write, Resource::Topic(&it.name))) {
            for data in &topic.partition_data {
                let header = Header::parse(data.records.as_deref().unwrap_or_default());
                if let Ok(header) = header
                    && header.is_transactional()
                    && *producer.get_or_insert(producer_of(header)) == producer_of(header)
                    && !evenkeel_metadata::is_internal_topic(&topic.name)
                    && let Ok(partition) =
                        call.broker.replicas.find_named(cluster, &topic.name, data.index).await
                {
                    writes.push(TransactionalWrite {
                        partition,
                        sequence: Some(header.base_sequence().max(0)),
                    });
                }
            }
        }
        let Some(producer) = producer else { return Self::default() };
        let protocol = if call.version >= FIRST_V2_VERSION { Protocol::V2 } else { Protocol::V1 };
        let claim = TransactionClaim { transactional_id, producer, protocol };
        let guards = call.broker.transactions.verify(claim, &writes).await;
        let by_partition = writes.iter().map(|write| write.partition.id).zip(guards).collect();
        Self { producer: Some(producer), by_partition }
    }

    /// The guard for a transactional batch, or an error that this version of Produce knows, and why.
    pub fn of(
        &self,
        version: i16,
        partition: PartitionId,
        header: Header<'_>,
    ) -> Result<VerificationGuard, (ResponseError, &'static str)> {
        use ResponseError::*;
        const NOT_ADDED: &str = "The partition was not added to the transaction.";
        const STILL_ENDING: &str = "The last transaction is still ending.";
        let Some(producer) = self.producer else {
            let why = "A transactional batch needs a transactional id.";
            return Err((TransactionalIdAuthorizationFailed, why));
        };
        if producer != producer_of(header) {
            return Err((InvalidProducerIdMapping, "The request has batches of two producers."));
        }
        let guard = self.by_partition.get(&partition).copied();
        guard.unwrap_or(Err(NotLeaderOrFollower)).map_err(|error| match error {
            TransactionAbortable if version < FIRST_ABORTABLE_VERSION => {
                (InvalidTxnState, NOT_ADDED)
            }
            TransactionAbortable => (error, NOT_ADDED),
            // Every producer sends a batch again after this one.
            ConcurrentTransactions if version < FIRST_V2_VERSION => {
                (NotEnoughReplicas, STILL_ENDING)
            }
            ConcurrentTransactions => (error, STILL_ENDING),
            CoordinatorNotAvailable => {
                (NotEnoughReplicas, "The transaction's coordinator is away.")
            }
            InvalidProducerEpoch => {
                (error, "The producer was replaced, or its transaction timed out.")
            }
            InvalidProducerIdMapping => (error, "The producer id is not that transactional id's."),
            InvalidRequest => (error, "The transactional id is empty."),
            _ => (error, "This broker does not lead the partition."),
        })
    }
}

fn producer_of(header: Header<'_>) -> Producer {
    Producer { id: header.producer_id(), epoch: header.producer_epoch() }
}
