//! Changing topics.

use std::sync::Arc;

use evenkeel_admin::Admin;
use evenkeel_protocol::client::ClientConfig;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, CreateTopicsRequest, DeleteTopicsRequest,
    DescribeConfigsRequest, IncrementalAlterConfigsRequest, MetadataRequest,
};

use super::{Client, TopicPartition, rest, text, topic};
use crate::network::{CLIENT_PORT, HostId, address};

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;

impl Client {
    /// The operator's own client, with no connection yet.
    pub fn admin(&self) -> Admin {
        let bootstrap = self.brokers.clone().map(|id| address(id, CLIENT_PORT).to_string());
        let config = ClientConfig { timeout: self.timeout, ..ClientConfig::default() };
        Admin::new(bootstrap.collect(), Arc::new(config))
    }

    /// Asks until the topic exists.
    pub async fn create_topic(
        &mut self,
        name: &str,
        replicas: &[Vec<HostId>],
        config: &[(&str, String)],
    ) {
        let assign = |(index, replicas): (i32, &Vec<HostId>)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(replicas.iter().map(|&id| id.into()).collect())
        };
        let set = |(name, value): &(&str, String)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let wanted = CreatableTopic::default()
            .with_name(topic(name))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments((0..).zip(replicas).map(assign).collect())
            .with_configs(config.iter().map(set).collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![wanted]).with_timeout_ms(1500);
        let exists = [0, ResponseError::TopicAlreadyExists.code()];
        while !(self.send(self.any_broker(), 7, &request).await)
            .is_some_and(|it| exists.contains(&it.topics[0].error_code))
        {
            rest(50..100).await;
        }
    }

    pub async fn cluster_id(&mut self) -> String {
        loop {
            let response = self.send(self.any_broker(), 12, &MetadataRequest::default()).await;
            match response.and_then(|it| it.cluster_id) {
                Some(id) => return id.to_string(),
                None => rest(50..100).await,
            }
        }
    }

    /// What a broker says under `remote.status.` and this name.
    pub async fn remote_status(&mut self, broker: HostId, name: &str) -> Option<String> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(BROKER_RESOURCE)
            .with_resource_name(text(&broker.to_string()))
            .with_configuration_keys(Some(vec![text(&format!("remote.status.{name}"))]));
        let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
        let response = self.send(broker, 4, &request).await?;
        Some(response.results[0].configs.first()?.value.as_ref()?.to_string())
    }

    /// The time of the newest backup that any broker knows of.
    pub async fn backup_ms(&mut self) -> Option<i64> {
        let mut newest = None;
        for broker in self.brokers.clone() {
            newest = newest
                .max(self.remote_status(broker, "backup.ms").await.and_then(|it| it.parse().ok()));
        }
        newest
    }

    /// Asks until the topic is gone.
    pub async fn delete_topic(&mut self, name: &str) {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic(name)])
            .with_timeout_ms(1500);
        let gone = [0, ResponseError::UnknownTopicOrPartition.code()];
        while !(self.send(self.any_broker(), 5, &request).await)
            .is_some_and(|it| gone.contains(&it.responses[0].error_code))
        {
            rest(50..100).await;
        }
    }

    /// Asks once to move a partition, or with `None` to cancel its move.
    pub async fn reassign(
        &mut self,
        partition: TopicPartition,
        replicas: Option<Vec<HostId>>,
    ) -> bool {
        let replicas = replicas.map(|replicas| replicas.into_iter().map(Into::into).collect());
        let wanted = ReassignablePartition::default()
            .with_partition_index(partition.1)
            .with_replicas(replicas);
        let wanted = ReassignableTopic::default()
            .with_name(topic(partition.0))
            .with_partitions(vec![wanted]);
        let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![wanted]);
        let response = self.send(self.any_broker(), 0, &request).await;
        response
            .is_some_and(|it| it.error_code == 0 && it.responses[0].partitions[0].error_code == 0)
    }

    /// Asks `broker` once to change a topic's config. Returns whether it is known to have.
    pub async fn set_config(
        &mut self,
        broker: HostId,
        topic: &str,
        name: &str,
        value: &str,
    ) -> bool {
        let change = AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(topic))
            .with_configs(vec![change]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        self.send(broker, 1, &request).await.is_some_and(|it| it.responses[0].error_code == 0)
    }
}
