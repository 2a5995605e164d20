//! TxnOffsetCommit.

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::groups::{offsets_of, refuse_commit, transactional_answer};
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};

use super::Outcome;
use crate::call::Call;
use crate::handlers::groups::offsets::{state_for_commit, take_refused_commits};
use crate::transactions::{TransactionClaim, TransactionalWrite};

const FIRST_LOADING_VERSION: i16 = 2;
const FIRST_ABORTABLE_VERSION: i16 = 4;
const FIRST_V2_VERSION: i16 = 5;

pub async fn commit(call: Call, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let mut offsets = offsets_of(&request);
    let permitted =
        call.require(Operation::Write, Resource::TransactionalId(&request.transactional_id));
    let refused = take_refused_commits(&call, permitted, &mut offsets);
    if offsets.topics.is_empty() {
        return transactional_answer(OffsetCommitResponse::default().with_topics(refused));
    }
    let cluster = state_for_commit(&call, &offsets).await;
    let claim = TransactionClaim {
        transactional_id: &request.transactional_id,
        producer: Producer { id: *request.producer_id, epoch: request.producer_epoch },
        protocol: if call.version >= FIRST_V2_VERSION { Protocol::V2 } else { Protocol::V1 },
    };
    let mut response = store(&call, claim, &offsets)
        .await
        .unwrap_or_else(|error| refuse_commit(&cluster, &offsets, as_known(error, call.version)));
    response.topics.splice(..0, refused);
    transactional_answer(response)
}

async fn store(
    call: &Call,
    claim: TransactionClaim<'_>,
    offsets: &OffsetCommitRequest,
) -> Outcome<OffsetCommitResponse> {
    let broker = &call.broker;
    let shard = broker.groups.find(&broker.control.state(), &offsets.group_id).await?;
    let write = [TransactionalWrite { partition: shard.partition().clone(), sequence: None }];
    let guard = broker.transactions.verify(claim, &write).await.remove(0)?;
    let response = shard.write_in_transaction(&guard, |groups, cx| {
        groups.commit_in_transaction(cx, claim.producer, offsets)
    });
    response.await
}

fn as_known(error: ResponseError, version: i16) -> ResponseError {
    use ResponseError::*;
    match error {
        NotLeaderOrFollower => NotCoordinator,
        ConcurrentTransactions => CoordinatorNotAvailable,
        CoordinatorLoadInProgress if version < FIRST_LOADING_VERSION => CoordinatorNotAvailable,
        TransactionAbortable if version < FIRST_ABORTABLE_VERSION => InvalidTxnState,
        error => error,
    }
}
