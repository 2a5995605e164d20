//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::sync::Arc;

use evenkeel_coordinator::groups::refuse_commit;
use evenkeel_metadata::ClusterState;
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};

use super::{Outcome, code, shard_of, shard_of_named, take_denied};
use crate::call::Call;
use crate::handlers::admin::state_that;

const FIRST_TOP_LEVEL_ERROR_VERSION: i16 = 2;
const FIRST_BATCH_VERSION: i16 = 8;

const TOPIC_DENIED: ResponseError = ResponseError::TopicAuthorizationFailed;

pub async fn commit(call: Call, mut request: OffsetCommitRequest) -> OffsetCommitResponse {
    let refused = take_refused_commits(&call, Ok(()), &mut request);
    if request.topics.is_empty() {
        return OffsetCommitResponse::default().with_topics(refused);
    }
    let cluster = state_for_commit(&call, &request).await;
    let response = async {
        let shard = shard_of(&call, Operation::Read, &request.group_id).await?;
        shard.write(|groups, cx| groups.commit(cx, call.version, &request)).await
    };
    let mut response =
        (response.await).unwrap_or_else(|error| refuse_commit(&cluster, &request, error));
    response.topics.splice(..0, refused);
    response
}

/// Takes what the client may not commit out of a request, and answers that. All is refused unless
/// `permitted`.
pub fn take_refused_commits(
    call: &Call,
    permitted: Outcome,
    request: &mut OffsetCommitRequest,
) -> Vec<OffsetCommitResponseTopic> {
    let refuse = |topic: OffsetCommitRequestTopic, error: ResponseError| {
        let partitions = topic.partitions.iter().map(|it| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(error.code())
        });
        OffsetCommitResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    };
    match permitted.and_then(|()| call.require(Operation::Read, Resource::Group(&request.group_id)))
    {
        Err(denial) => request.topics.drain(..).map(|topic| refuse(topic, denial)).collect(),
        Ok(()) => {
            let denied = take_denied(call, Operation::Read, &mut request.topics, |it| &it.name);
            denied.into_iter().map(|topic| refuse(topic, TOPIC_DENIED)).collect()
        }
    }
}

/// Catches up, so that a partition that was created a moment ago is not refused as unknown.
pub async fn state_for_commit(call: &Call, request: &OffsetCommitRequest) -> Arc<ClusterState> {
    let knows_all = |cluster: &ClusterState| {
        request.topics.iter().all(|wanted| {
            let topic = cluster.topic_named(&wanted.name);
            let mut indexes = wanted.partitions.iter().map(|it| it.partition_index);
            topic.is_some_and(|topic| indexes.all(|index| topic.partition(index).is_some()))
        })
    };
    let mut cluster = call.broker.replicas.state();
    if !knows_all(&cluster) {
        cluster = state_that(call, knows_all).await;
        call.broker.replicas.caught_up(cluster.version()).await;
    }
    cluster
}

pub async fn fetch(call: Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    if call.version < FIRST_BATCH_VERSION {
        return fetch_single(&call, request).await;
    }
    let mut response = OffsetFetchResponse::default();
    // Once each, since a short request could otherwise ask for a huge answer.
    let mut answered = indexmap::IndexSet::new();
    for mut group in request.groups {
        if !answered.insert(group.group_id.clone()) {
            continue;
        }
        let topics = fetch_group(&call, &mut group, request.require_stable).await;
        response.groups.push(
            OffsetFetchResponseGroup::default()
                .with_group_id(group.group_id)
                .with_error_code(code(&topics))
                .with_topics(topics.unwrap_or_default()),
        );
    }
    response
}

async fn fetch_group(
    call: &Call,
    group: &mut OffsetFetchRequestGroup,
    require_stable: bool,
) -> Outcome<Vec<OffsetFetchResponseTopics>> {
    let shard = shard_of(call, Operation::Describe, &group.group_id).await?;
    let named = group.topics.as_mut();
    let denied = named.map(|topics| take_denied(call, Operation::Describe, topics, |it| &it.name));
    let mut topics = shard.read(|groups, cx| groups.fetch(cx, group, require_stable)).await??;
    topics.retain(|topic| call.may(Operation::Describe, Resource::Topic(&topic.name)));
    topics.extend(denied.into_iter().flatten().map(|topic| refused_topic(topic, TOPIC_DENIED)));
    Ok(topics)
}

/// The versions that name one group have the same fields in other types.
async fn fetch_single(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let wanted = |topic: OffsetFetchRequestTopic| {
        OffsetFetchRequestTopics::default()
            .with_name(topic.name)
            .with_partition_indexes(topic.partition_indexes)
    };
    let mut group = OffsetFetchRequestGroup::default()
        .with_group_id(request.group_id)
        .with_topics(request.topics.map(|topics| topics.into_iter().map(wanted).collect()));
    let response = OffsetFetchResponse::default();
    match fetch_group(call, &mut group, request.require_stable).await {
        Ok(topics) => response.with_topics(topics.into_iter().map(single_topic).collect()),
        Err(error) if call.version >= FIRST_TOP_LEVEL_ERROR_VERSION => {
            response.with_error_code(error.code())
        }
        Err(error) => {
            let topics = group.topics.into_iter().flatten();
            response.with_topics(
                topics.map(|topic| single_topic(refused_topic(topic, error))).collect(),
            )
        }
    }
}

fn single_topic(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|partition| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_error_code(partition.error_code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}

fn refused_topic(
    topic: OffsetFetchRequestTopics,
    error: ResponseError,
) -> OffsetFetchResponseTopics {
    let partitions = topic.partition_indexes.into_iter().map(|index| {
        OffsetFetchResponsePartitions::default()
            .with_partition_index(index)
            .with_committed_offset(-1)
            .with_error_code(error.code())
    });
    OffsetFetchResponseTopics::default().with_name(topic.name).with_partitions(partitions.collect())
}

pub async fn delete(call: Call, mut request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let response = async {
        let shard = shard_of_named(&call, Operation::Delete, &request.group_id).await?;
        let denied = take_denied(&call, Operation::Read, &mut request.topics, |it| &it.name);
        let mut response = shard.write(|groups, cx| groups.delete_offsets(cx, &request)).await??;
        let denied = denied.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(it.partition_index)
                    .with_error_code(TOPIC_DENIED.code())
            });
            OffsetDeleteResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
        response.topics.splice(..0, denied);
        Ok(response)
    };
    response.await.unwrap_or_else(|error: ResponseError| {
        OffsetDeleteResponse::default().with_error_code(error.code())
    })
}
