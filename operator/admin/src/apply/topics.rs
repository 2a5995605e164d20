//! The requests that create, delete, grow and configure topics.

use std::collections::BTreeMap;

use evenkeel_planner::{
    FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, PartitionKey, Step, TopicLayout,
};
use kafka_protocol::{
    ResponseError,
    messages::{
        CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
        IncrementalAlterConfigsRequest, MetadataRequest,
        create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic},
        create_topics_request::{CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig},
        incremental_alter_configs_request::AlterConfigsResource,
        metadata_request::MetadataRequestTopic,
    },
};

use super::{ResultsByKey, ids, whole};
use crate::{
    Admin, Error,
    configs::{ConfigResource, alteration, text, topic_name},
    error::{check, check_unless},
    pool::SERVER_TIMEOUT_MS,
};

/// The bit of the operation DELETE.
const MAY_DELETE: i32 = 1 << 6;

impl Admin {
    pub(super) async fn create_topics(
        &self,
        batch: &[&Step],
        validate_only: bool,
    ) -> Result<ResultsByKey, Error> {
        let topics = batch.iter().filter_map(|step| match step {
            Step::CreateTopic { topic, layout, config } => Some(new_topic(topic, layout, config)),
            _ => None,
        });
        let request = CreateTopicsRequest::default()
            .with_validate_only(validate_only)
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(topics.collect());
        let response = self.pool.ask_controller(&request).await?;
        let by_key = response.topics.iter().map(|topic| {
            let (code, message) = (topic.error_code, topic.error_message.as_ref());
            (whole(&topic.name), check_unless(ResponseError::TopicAlreadyExists, code, message))
        });
        Ok(by_key.collect())
    }

    pub(super) async fn delete_topics(
        &self,
        topics: &[PartitionKey],
    ) -> Result<ResultsByKey, Error> {
        let request = DeleteTopicsRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topic_names(topics.iter().map(|key| topic_name(&key.topic)).collect());
        let response = self.pool.ask_controller(&request).await?;
        let by_key = response.responses.iter().filter_map(|topic| {
            let (gone, message) = (ResponseError::UnknownTopicOrPartition, &topic.error_message);
            Some((
                whole(topic.name.as_ref()?),
                check_unless(gone, topic.error_code, message.as_ref()),
            ))
        });
        Ok(by_key.collect())
    }

    /// DeleteTopics has no flag to validate only, but Metadata lists the login's rights (KIP-430).
    pub(super) async fn may_delete(&self, topics: &[PartitionKey]) -> Result<ResultsByKey, Error> {
        let topic = |key: &PartitionKey| {
            MetadataRequestTopic::default().with_name(Some(topic_name(&key.topic)))
        };
        let request = MetadataRequest::default()
            .with_allow_auto_topic_creation(false)
            .with_include_topic_authorized_operations(true)
            .with_topics(Some(topics.iter().map(topic).collect()));
        let response = self.pool.ask_any(&request, |_| Ok(())).await?;
        let by_key = response.topics.iter().filter_map(|topic| {
            let rights = topic.topic_authorized_operations;
            let is_denied = rights >= 0 && rights & MAY_DELETE == 0;
            let code = if is_denied { ResponseError::TopicAuthorizationFailed.code() } else { 0 };
            Some((whole(topic.name.as_ref()?), check(code, None)))
        });
        Ok(by_key.collect())
    }

    pub(super) async fn add_partitions(
        &self,
        batch: &[&Step],
        validate_only: bool,
    ) -> Result<ResultsByKey, Error> {
        let assignment =
            |list: &Vec<_>| CreatePartitionsAssignment::default().with_broker_ids(ids(list));
        let topics = batch.iter().filter_map(|step| match step {
            Step::AddPartitions { topic, total, replicas } => Some(
                CreatePartitionsTopic::default()
                    .with_name(topic_name(topic))
                    .with_count(i32::try_from(*total).unwrap_or(i32::MAX))
                    .with_assignments(
                        replicas.as_ref().map(|all| all.iter().map(assignment).collect()),
                    ),
            ),
            _ => None,
        });
        let request = CreatePartitionsRequest::default()
            .with_validate_only(validate_only)
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(topics.collect());
        let response = self.pool.ask_controller(&request).await?;
        let by_key = response.results.iter().map(|topic| {
            (whole(&topic.name), check(topic.error_code, topic.error_message.as_ref()))
        });
        Ok(by_key.collect())
    }

    pub(super) async fn configure_topics(
        &self,
        batch: &[&Step],
        validate_only: bool,
    ) -> Result<ResultsByKey, Error> {
        let resources = batch.iter().filter_map(|step| topic_alteration(step));
        let request = IncrementalAlterConfigsRequest::default()
            .with_validate_only(validate_only)
            .with_resources(resources.collect());
        let response = self.pool.ask_controller(&request).await?;
        let by_key = response.responses.iter().map(|topic| {
            (whole(&topic.resource_name), check(topic.error_code, topic.error_message.as_ref()))
        });
        Ok(by_key.collect())
    }
}

fn new_topic(
    name: &str,
    layout: &TopicLayout,
    config: &BTreeMap<String, String>,
) -> CreatableTopic {
    let configs = config.iter().map(|(name, value)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    });
    let topic =
        CreatableTopic::default().with_name(topic_name(name)).with_configs(configs.collect());
    match layout {
        TopicLayout::Counted { partitions, replication_factor } => topic
            .with_num_partitions(i32::try_from(*partitions).unwrap_or(i32::MAX))
            .with_replication_factor(
                replication_factor.map_or(-1, |n| n.try_into().unwrap_or(i16::MAX)),
            ),
        TopicLayout::Exact(lists) => {
            let assignments = (0..).zip(lists).map(|(index, list)| {
                CreatableReplicaAssignment::default()
                    .with_partition_index(index)
                    .with_broker_ids(ids(list))
            });
            topic
                .with_num_partitions(-1)
                .with_replication_factor(-1)
                .with_assignments(assignments.collect())
        }
    }
}

fn topic_alteration(step: &Step) -> Option<AlterConfigsResource> {
    match step {
        Step::ConfigureTopic { topic, config } => {
            let changes = config.iter().map(|(name, value)| (name.as_str(), Some(value.as_str())));
            Some(alteration(ConfigResource::Topic(topic), changes))
        }
        Step::ThrottleTopic { topic, lists } => {
            let leader = (LEADER_THROTTLED_REPLICAS, lists.leader.as_deref());
            let follower = (FOLLOWER_THROTTLED_REPLICAS, lists.follower.as_deref());
            Some(alteration(ConfigResource::Topic(topic), [leader, follower]))
        }
        _ => None,
    }
}
