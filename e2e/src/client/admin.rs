//! Topics, configs, reassignments and elections.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    self, AlterPartitionReassignmentsRequest, CreateTopicsRequest, DeleteTopicsRequest,
    ElectLeadersRequest, IncrementalAlterConfigsRequest, ListPartitionReassignmentsRequest,
};

use super::{Client, check, text, topic_name};
use crate::cluster::BrokerId;
use crate::wait::eventually;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;

impl Client {
    /// Creates a topic where the cluster sees fit, and waits until it can be written to.
    pub async fn create_topic(
        &self,
        name: &str,
        partitions: i32,
        replicas: i16,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let topic = CreatableTopic::default()
            .with_num_partitions(partitions)
            .with_replication_factor(replicas);
        self.create(name, topic, configs).await
    }

    /// Creates a topic with these replicas for each partition, and waits until it can be written to.
    pub async fn create_topic_on(
        &self,
        name: &str,
        replicas: &[&[BrokerId]],
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let assignments = (0..).zip(replicas).map(|(index, brokers)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(broker_ids(brokers))
        });
        let topic = CreatableTopic::default().with_num_partitions(-1).with_replication_factor(-1);
        self.create(name, topic.with_assignments(assignments.collect()), configs).await
    }

    async fn create(
        &self,
        name: &str,
        topic: CreatableTopic,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let configs = configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        let topic = topic.with_name(topic_name(name)).with_configs(configs.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        for result in self.connect().await?.send(&request).await?.topics {
            check(result.error_code, result.error_message.as_ref())
                .with_context(|| format!("creating {name}"))?;
        }
        eventually(&format!("the leaders of {name} serve it"), async || {
            self.end_offsets(name).await
        })
        .await?;
        Ok(())
    }

    /// Deletes a topic.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_timeout_ms(30_000);
        let answer = self.connect().await?.send_at(5, &request).await?;
        answer
            .responses
            .iter()
            .try_for_each(|result| check(result.error_code, result.error_message.as_ref()))
    }

    /// Sets configs of a topic.
    pub async fn set_topic_configs(&self, topic: &str, configs: &[(&str, &str)]) -> Result<()> {
        self.set_configs(TOPIC_RESOURCE, topic, None, configs).await
    }

    /// Sets dynamic configs of a broker, or for `None` the default of all.
    pub async fn set_broker_configs(
        &self,
        broker: Option<BrokerId>,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        self.set_configs(
            BROKER_RESOURCE,
            &broker.map(|id| id.to_string()).unwrap_or_default(),
            broker,
            configs,
        )
        .await
    }

    async fn set_configs(
        &self,
        kind: i8,
        name: &str,
        via: Option<BrokerId>,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let configs = configs.iter().map(|(key, value)| {
            AlterableConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        let resource =
            AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(configs.collect())]);
        let mut connection = match via {
            Some(broker) => self.connect_to(broker).await?,
            None => self.connect().await?,
        };
        let answer = connection.send(&request).await?;
        answer
            .responses
            .iter()
            .try_for_each(|result| check(result.error_code, result.error_message.as_ref()))
    }

    /// Starts to move a partition to `replicas`.
    pub async fn reassign(&self, topic: &str, partition: i32, replicas: &[BrokerId]) -> Result<()> {
        self.alter_reassignment(topic, partition, Some(replicas)).await
    }

    /// Cancels a partition's move.
    pub async fn cancel_reassignment(&self, topic: &str, partition: i32) -> Result<()> {
        self.alter_reassignment(topic, partition, None).await
    }

    async fn alter_reassignment(
        &self,
        topic: &str,
        partition: i32,
        replicas: Option<&[BrokerId]>,
    ) -> Result<()> {
        let partition = ReassignablePartition::default()
            .with_partition_index(partition)
            .with_replicas(replicas.map(broker_ids));
        let topic = ReassignableTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
        let answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())?;
        let mut results = answer.responses.iter().flat_map(|topic| &topic.partitions);
        results.try_for_each(|result| check(result.error_code, result.error_message.as_ref()))
    }

    /// The partitions that are moving.
    pub async fn reassignments(&self) -> Result<BTreeSet<(String, i32)>> {
        let request = ListPartitionReassignmentsRequest::default().with_topics(None);
        let answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())?;
        let moving = answer.topics.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|partition| (topic.name.to_string(), partition.partition_index))
        });
        Ok(moving.collect())
    }

    /// Asks for a partition's first replica to lead.
    pub async fn elect_preferred(&self, topic: &str, partition: i32) -> Result<()> {
        self.elect(0, topic, partition).await
    }

    /// Asks for any live replica to lead a partition that has no leader.
    pub async fn elect_unclean(&self, topic: &str, partition: i32) -> Result<()> {
        self.elect(1, topic, partition).await
    }

    async fn elect(&self, kind: i8, topic: &str, partition: i32) -> Result<()> {
        let wanted = TopicPartitions::default()
            .with_topic(topic_name(topic))
            .with_partitions(vec![partition]);
        let request = ElectLeadersRequest::default()
            .with_election_type(kind)
            .with_topic_partitions(Some(vec![wanted]));
        let answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, None)?;
        let mut results =
            answer.replica_election_results.iter().flat_map(|topic| &topic.partition_result);
        results.try_for_each(|result| check(result.error_code, result.error_message.as_ref()))
    }
}

fn broker_ids(ids: &[BrokerId]) -> Vec<messages::BrokerId> {
    ids.iter().map(|&id| id.into()).collect()
}
