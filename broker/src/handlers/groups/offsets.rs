//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::sync::Arc;

use evenkeel_coordinator::groups::refuse_commit;
use evenkeel_metadata::ClusterState;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};

use super::{Outcome, code, shard_of, shard_of_named};
use crate::call::Call;
use crate::handlers::admin::state_that;
use crate::shards::ClusterTopics;

const FIRST_TOP_LEVEL_ERROR_VERSION: i16 = 2;
const FIRST_BATCH_VERSION: i16 = 8;

pub async fn commit(call: Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let cluster = state_for_commit(&call, &request).await;
    let response = async {
        let shard = shard_of(&call, &request.group_id).await?;
        shard.write(|groups, cx| groups.commit(cx, call.version, &request)).await
    };
    response.await.unwrap_or_else(|error| refuse_commit(&ClusterTopics(cluster), &request, error))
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
    for group in request.groups {
        if !answered.insert(group.group_id.clone()) {
            continue;
        }
        let topics = fetch_group(&call, &group, request.require_stable).await;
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
    group: &OffsetFetchRequestGroup,
    require_stable: bool,
) -> Outcome<Vec<OffsetFetchResponseTopics>> {
    shard_of(call, &group.group_id)
        .await?
        .read(|groups, cx| groups.fetch(cx, group, require_stable))
        .await?
}

/// The versions that name one group have the same fields in other types.
async fn fetch_single(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let wanted = |topic: OffsetFetchRequestTopic| {
        OffsetFetchRequestTopics::default()
            .with_name(topic.name)
            .with_partition_indexes(topic.partition_indexes)
    };
    let group = OffsetFetchRequestGroup::default()
        .with_group_id(request.group_id)
        .with_topics(request.topics.map(|topics| topics.into_iter().map(wanted).collect()));
    let response = OffsetFetchResponse::default();
    match fetch_group(call, &group, request.require_stable).await {
        Ok(topics) => response.with_topics(topics.into_iter().map(single_topic).collect()),
        Err(error) if call.version >= FIRST_TOP_LEVEL_ERROR_VERSION => {
            response.with_error_code(error.code())
        }
        Err(error) => {
            let topics = group.topics.into_iter().flatten();
            response.with_topics(topics.map(|topic| refused_topic(topic, error.code())).collect())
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

fn refused_topic(topic: OffsetFetchRequestTopics, code: i16) -> OffsetFetchResponseTopic {
    let partitions = topic.partition_indexes.into_iter().map(|index| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(index)
            .with_committed_offset(-1)
            .with_error_code(code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}

pub async fn delete(call: Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let response = async {
        let shard = shard_of_named(&call, &request.group_id).await?;
        shard.write(|groups, cx| groups.delete_offsets(cx, &request)).await?
    };
    response
        .await
        .unwrap_or_else(|error| OffsetDeleteResponse::default().with_error_code(error.code()))
}
