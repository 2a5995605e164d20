//! TxnOffsetCommit: offsets that count only once their transaction commits.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};

use super::Groups;
use super::group::{Claim, Group};
use crate::{Context, Producer};

impl Groups {
    /// Stores offsets as part of a transaction, which the caller has checked with its coordinator.
    pub fn commit_in_transaction(
        &mut self,
        cx: Context<'_>,
        producer: Producer,
        request: &OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let response = self.store(cx, 0, Some(producer), request);
        if self.groups.contains_key(request.group_id.as_str()) {
            self.note_open(producer.id, &request.group_id);
        }
        response
    }

    pub(super) fn note_open(&mut self, producer_id: i64, group_id: &str) {
        self.open_transactions.entry(producer_id).or_default().insert(group_id.to_owned());
    }

    pub(super) fn settle(&mut self, producer_id: i64, commit: bool) {
        for id in self.open_transactions.remove(&producer_id).unwrap_or_default() {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            group.offsets.settle(producer_id, commit);
            if group.is_blank() {
                self.groups.remove(&id);
            }
        }
    }
}

impl Group {
    /// A producer need not name a member. One that does is fenced with that member (KIP-447).
    pub(super) fn check_commit_in_transaction(
        &mut self,
        now_ms: u64,
        claim: Claim<'_>,
    ) -> Result<(), ResponseError> {
        if claim.generation < 0 && claim.member_id.is_empty() && claim.instance_id.is_none() {
            return Ok(());
        }
        match self.check_commit(now_ms, claim) {
            // Producers know neither error. The first comes only for the current generation.
            Err(ResponseError::RebalanceInProgress) => Ok(()),
            Err(ResponseError::StaleMemberEpoch) => Err(ResponseError::IllegalGeneration),
            outcome => outcome,
        }
    }
}

/// The same offsets, as a plain commit names them.
pub fn offsets_of(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_committed_metadata(partition.committed_metadata.clone())
        });
        OffsetCommitRequestTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id.clone())
        .with_generation_id_or_member_epoch(request.generation_id)
        .with_member_id(request.member_id.clone())
        .with_group_instance_id(request.group_instance_id.clone())
        .with_topics(topics.collect())
}

/// The answer to [`offsets_of`] a request, as the answer to that request.
pub fn transactional_answer(response: OffsetCommitResponse) -> TxnOffsetCommitResponse {
    let topics = response.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(partition.error_code)
        });
        let partitions = partitions.collect();
        TxnOffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}
