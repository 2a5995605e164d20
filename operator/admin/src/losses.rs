//! What the brokers know to be lost.

use std::collections::BTreeSet;

use evenkeel_planner::{PartitionKey, Snapshot};
use kafka_protocol::messages::{
    DescribeTopicPartitionsRequest, IncrementalAlterConfigsRequest,
    describe_topic_partitions_request::{Cursor, TopicRequest},
    describe_topic_partitions_response::DescribeTopicPartitionsResponsePartition,
};

use crate::{
    Admin, Error,
    configs::{ConfigResource, alteration, topic_name},
    error::check,
};

const LOST_RECORDS: &str = "lost.records";
const SUBTRACT: i8 = 3;

impl Admin {
    /// The items of `lost.records`, which only Evenkeel's controller sets.
    pub async fn lost_records(&self) -> Result<Vec<String>, Error> {
        let list = self.broker_configs(None).await?.remove(LOST_RECORDS).and_then(|it| it.value);
        let items = list.iter().flat_map(|list| list.split(',')).map(str::trim);
        Ok(items.filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }

    /// Takes these items out of `lost.records`. Deleting the config could hide a newer loss.
    pub async fn clear_lost_records(&self, items: &[String]) -> Result<(), Error> {
        let items = items.join(",");
        let mut change = alteration(ConfigResource::Broker(None), [(LOST_RECORDS, Some(&*items))]);
        change.configs.iter_mut().for_each(|config| config.config_operation = SUBTRACT);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![change]);
        let response = self.pool.ask_controller(&request).await?;
        let result = response.responses.first().ok_or(Error::Incomplete)?;
        check(result.error_code, result.error_message.as_ref())
    }

    /// Those of the leaderless partitions in `snapshot` that no returning broker would revive.
    pub async fn awaiting_unclean_election(
        &self,
        snapshot: &Snapshot,
    ) -> Result<Vec<PartitionKey>, Error> {
        let offline = snapshot.partitions.iter().filter(|it| it.isr().next().is_none());
        let topics: BTreeSet<_> = offline.map(|partition| partition.topic.as_str()).collect();
        let topics = topics.into_iter().map(|it| TopicRequest::default().with_name(topic_name(it)));
        let mut request = DescribeTopicPartitionsRequest::default().with_topics(topics.collect());
        let mut found = Vec::new();
        while !request.topics.is_empty() {
            let page = self.pool.ask_any(&request, |_| Ok(())).await?;
            for topic in &page.topics {
                let Some(name) = &topic.name else { continue };
                let waiting = topic.partitions.iter().filter(|it| has_no_candidate(it));
                found
                    .extend(waiting.map(|it| PartitionKey::new(name.as_str(), it.partition_index)));
            }
            let Some(next) = page.next_cursor else { break };
            request.topics.retain(|topic| topic.name >= next.topic_name);
            let cursor = Cursor::default().with_topic_name(next.topic_name);
            request.cursor = Some(cursor.with_partition_index(next.partition_index));
        }
        Ok(found)
    }
}

/// No replica is in the ISR, or among the eligible or last known leaders of KIP-966.
fn has_no_candidate(partition: &DescribeTopicPartitionsResponsePartition) -> bool {
    let eligible = [&partition.eligible_leader_replicas, &partition.last_known_elr];
    partition.error_code == 0
        && partition.isr_nodes.is_empty()
        && eligible.iter().all(|brokers| brokers.as_ref().is_some_and(Vec::is_empty))
}
