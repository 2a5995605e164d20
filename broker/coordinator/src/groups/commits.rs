//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_metadata::{ClusterState, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, TopicName,
};

use super::group::{Claim, Group};
use super::offsets::{Committed, Offsets, tombstone};
use super::records::offset_key;
use super::{Groups, Scope, code, text};
use crate::{Context, KeyValue, Producer};

const FIRST_GROUP_NOT_FOUND_VERSION: i16 = 9;

/// Every record repeats the group's id, so a small request could otherwise write gigabytes.
const MAX_COMMIT_BYTES: usize = 16 << 20;

impl Groups {
    /// Stores a group's offsets. Outside any generation, that creates the group.
    pub fn commit(
        &mut self,
        cx: Context<'_>,
        version: i16,
        request: &OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        self.store(cx, version, None, request)
    }

    pub(super) fn store(
        &mut self,
        cx: Context<'_>,
        version: i16,
        transaction: Option<Producer>,
        request: &OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let claim = Claim {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            generation: request.generation_id_or_member_epoch,
        };
        if let Err(error) = self.check_commit(cx, version, transaction, request, claim) {
            return refuse_commit(cx.topics, request, error);
        }
        for topic in request.topics.iter().filter_map(|topic| cx.topics.topic_named(&topic.name)) {
            // If an earlier topic of this name is listed, its offsets are yet to be dropped.
            if !self.topics.contains_key(&*topic.name) {
                self.topics.insert(topic.name.to_string(), topic.id);
            }
        }
        let Self { config, groups, outbox, .. } = self;
        let group = groups.get_mut(request.group_id.as_str()).expect("it passed the check");
        let mut records = Vec::new();
        let response = answer_commit(cx.topics, request, |topic, partition| {
            let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
            if metadata.len() > config.max_offset_metadata_bytes {
                return Err(ResponseError::OffsetMetadataTooLarge);
            }
            let committed = Committed {
                offset: partition.committed_offset,
                leader_epoch: partition.committed_leader_epoch,
                metadata: metadata.to_owned(),
                committed_at_ms: cx.unix_ms,
                expires_at_ms: (request.retention_time_ms != -1)
                    .then(|| cx.unix_ms.saturating_add(request.retention_time_ms)),
                topic_id: Some(topic.id),
            };
            let key = offset_key(&request.group_id, &topic.name, partition.partition_index);
            records.push(KeyValue { key, value: Some(committed.encode()) });
            let producer_id = transaction.map(|producer| producer.id);
            group.offsets.insert(&topic.name, partition.partition_index, committed, producer_id);
            Ok(())
        });
        outbox.write_in(transaction, records);
        if group.is_blank() {
            groups.remove(request.group_id.as_str());
        }
        response
    }

    fn check_commit(
        &mut self,
        cx: Context<'_>,
        version: i16,
        transaction: Option<Producer>,
        request: &OffsetCommitRequest,
        claim: Claim<'_>,
    ) -> Result<(), ResponseError> {
        if stored_bytes(request) > MAX_COMMIT_BYTES {
            return Err(ResponseError::InvalidCommitOffsetSize);
        }
        match self.groups.get_mut(request.group_id.as_str()) {
            Some(group) if transaction.is_some() => {
                group.check_commit_in_transaction(cx.monotonic_ms, claim)
            }
            Some(group) => group.check_commit(cx.monotonic_ms, claim),
            None if claim.generation < 0 => self.admit(cx, &request.group_id),
            None if version < FIRST_GROUP_NOT_FOUND_VERSION => {
                Err(ResponseError::IllegalGeneration)
            }
            None => Err(ResponseError::GroupIdNotFound),
        }
    }

    /// A group's offsets: those asked for, with -1 where there is none, or else all of them.
    /// With `require_stable`, one that an open transaction may change is an error (KIP-447).
    pub fn fetch(
        &self,
        cx: Context<'_>,
        request: &OffsetFetchRequestGroup,
        require_stable: bool,
    ) -> Result<Vec<OffsetFetchResponseTopics>, ResponseError> {
        let group = self.groups.get(request.group_id.as_str());
        if let Some(consumer) = group.and_then(|group| group.consumer.as_ref())
            && (request.member_id.as_ref().is_some_and(|id| !id.is_empty())
                || request.member_epoch >= 0)
        {
            consumer.check_epoch(
                request.member_id.as_deref().unwrap_or_default(),
                request.member_epoch,
            )?;
        }
        let none = Offsets::default();
        let offsets = group.map_or(&none, |it| &it.offsets);
        let is_current = |topic: &str, committed: &Committed| {
            cx.topics.topic_named(topic).is_some_and(|topic| committed.is_for(topic.id))
        };
        let answer = |topic: &str, index, committed: Option<&Committed>| {
            if require_stable && offsets.is_pending(topic, index) {
                return fetched(index, None)
                    .with_error_code(ResponseError::UnstableOffsetCommit.code());
            }
            fetched(index, committed)
        };
        let topic = |name, partitions| {
            OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions)
        };
        let Some(wanted) = &request.topics else {
            let all = offsets.topics().map(|name| {
                let current = offsets.of_topic(name).filter(|(_, it)| is_current(name, it));
                let partitions = current.map(|(index, it)| answer(name, index, Some(it)));
                topic(TopicName(text(name)), partitions.collect())
            });
            return Ok(all.filter(|topic| !topic.partitions.is_empty()).collect());
        };
        // Each partition is answered once, or a small request could repeat one for a huge response.
        let mut answered = BTreeMap::<&str, BTreeSet<i32>>::new();
        let topics = wanted.iter().map(|wanted| {
            let name = &wanted.name;
            let answered = answered.entry(name.as_str()).or_default();
            let find = |index| offsets.get(name, index).filter(|it| is_current(name, it));
            let indexes = wanted.partition_indexes.iter().filter(|&&it| answered.insert(it));
            let partitions = indexes.map(|&it| answer(name, it, find(it)));
            topic(name.clone(), partitions.collect())
        });
        Ok(topics.collect())
    }

    /// Deletes offsets of topics that the group does not read (KIP-496).
    pub fn delete_offsets(
        &mut self,
        cx: Context<'_>,
        request: &OffsetDeleteRequest,
    ) -> Result<OffsetDeleteResponse, ResponseError> {
        self.update(cx, &request.group_id, |group, scope| delete_offsets(group, scope, request))
            .unwrap_or(Err(ResponseError::GroupIdNotFound))
    }
}

/// The answer to a commit of which nothing is stored.
pub fn refuse_commit(
    topics: &ClusterState,
    request: &OffsetCommitRequest,
    error: ResponseError,
) -> OffsetCommitResponse {
    answer_commit(topics, request, |_, _| Err(error))
}

/// Runs `commit` on each partition that exists.
fn answer_commit(
    topics: &ClusterState,
    request: &OffsetCommitRequest,
    mut commit: impl FnMut(&Topic, &OffsetCommitRequestPartition) -> Result<(), ResponseError>,
) -> OffsetCommitResponse {
    let answers = request.topics.iter().map(|wanted| {
        let topic = topics.topic_named(&wanted.name);
        let partitions = wanted.partitions.iter().map(|partition| {
            let outcome = (topic
                .filter(|topic| topic.partition(partition.partition_index).is_some()))
            .ok_or(ResponseError::UnknownTopicOrPartition)
            .and_then(|topic| commit(topic, partition));
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code(outcome))
        });
        OffsetCommitResponseTopic::default()
            .with_name(wanted.name.clone())
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(answers.collect())
}

fn stored_bytes(request: &OffsetCommitRequest) -> usize {
    const FIXED_BYTES: usize = 64;
    let sizes = request.topics.iter().flat_map(|topic| {
        let key = FIXED_BYTES + request.group_id.len() + topic.name.len();
        let metadata = topic.partitions.iter().map(|it| it.committed_metadata.as_deref());
        metadata.map(move |metadata| key + metadata.map_or(0, str::len))
    });
    sizes.sum()
}

fn fetched(index: i32, committed: Option<&Committed>) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_committed_offset(committed.map_or(-1, |it| it.offset))
        .with_committed_leader_epoch(committed.map_or(-1, |it| it.leader_epoch))
        .with_metadata(Some(text(committed.map_or("", |it| &it.metadata))))
}

fn delete_offsets(
    group: &mut Group,
    scope: &mut Scope<'_>,
    request: &OffsetDeleteRequest,
) -> Result<OffsetDeleteResponse, ResponseError> {
    if group.classic.has_members() && !group.classic.is_of_consumers() {
        return Err(ResponseError::NonEmptyGroup);
    }
    let subscribed = group.subscribed_topics();
    let mut gone = Vec::new();
    let mut delete = |topic: &str, index| {
        if scope.cx.topics.topic_named(topic).and_then(|topic| topic.partition(index)).is_none() {
            return Err(ResponseError::UnknownTopicOrPartition);
        }
        if subscribed.as_ref().is_none_or(|topics| topics.contains(topic)) {
            return Err(ResponseError::GroupSubscribedToTopic);
        }
        let removed = group.offsets.remove(topic, index);
        gone.extend(removed.then(|| tombstone(scope.group_id, topic, index)));
        Ok(())
    };
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code(delete(&topic.name, partition.partition_index)))
        });
        OffsetDeleteResponseTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    let response = OffsetDeleteResponse::default().with_topics(topics.collect());
    scope.outbox.write(gone);
    Ok(response)
}
