//! A consumer group, seen from outside.

use anyhow::{Context, Result};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest,
};

use super::{Client, check, text, topic_name};
use crate::cluster::BrokerId;

impl Client {
    /// The broker that coordinates a group.
    pub async fn coordinator(&self, group: &str) -> Result<BrokerId> {
        let answer = self
            .connect()
            .await?
            .send_at(3, &FindCoordinatorRequest::default().with_key(text(group)))
            .await?;
        check(answer.error_code, answer.error_message.as_ref())?;
        Ok(answer.node_id.0)
    }

    /// Commits an offset of partition 0 for a group that has no members.
    pub async fn commit_offset(&self, group: &str, topic: &str, offset: i64) -> Result<()> {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(topic_name(topic));
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        let mut coordinator = self.connect_to(self.coordinator(group).await?).await?;
        let answer = coordinator.send_at(8, &request).await?;
        let result = answer.topics.first().and_then(|topic| topic.partitions.first());
        check(result.context("an empty answer")?.error_code, None)
    }

    /// What a group has committed for each partition, by index, or -1.
    pub async fn committed_offsets(&self, group: &str, topic: &str) -> Result<Vec<i64>> {
        let indexes = (0..self.partitions(topic).await?.len() as i32).collect();
        let wanted = OffsetFetchRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partition_indexes(indexes);
        let request = OffsetFetchRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_topics(Some(vec![wanted]));
        let mut answer =
            self.connect_to(self.coordinator(group).await?).await?.send_at(7, &request).await?;
        check(answer.error_code, None)?;
        let mut partitions = answer.topics.pop().context("an empty answer")?.partitions;
        partitions.sort_by_key(|partition| partition.partition_index);
        partitions
            .iter()
            .map(|partition| check(partition.error_code, None).map(|()| partition.committed_offset))
            .collect()
    }
}
