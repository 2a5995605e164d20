//! DescribeQuorum. Who votes differs by design: here it is the brokers themselves.

use anyhow::Result;
use evenkeel_e2e::client::topic_name;
use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};

use super::run::Run;

const METADATA: &str = "__cluster_metadata";

pub async fn describe(run: &mut Run) -> Result<()> {
    for version in run.versions::<DescribeQuorumRequest>() {
        for (case, topic, index) in
            [("the log", METADATA, 0), ("no such partition", METADATA, 1), ("a topic", "marks", 0)]
        {
            let partition = PartitionData::default().with_partition_index(index);
            let topic = TopicData::default()
                .with_topic_name(topic_name(topic))
                .with_partitions(vec![partition]);
            let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
            let answer = run.connection.send_at(version, &request).await?;
            let partitions = answer.topics.iter().flat_map(|topic| &topic.partitions);
            let shapes = partitions.map(|it| {
                let leader_votes =
                    it.current_voters.iter().any(|voter| voter.replica_id == it.leader_id);
                (it.partition_index, it.error_code, leader_votes)
            });
            run.note::<DescribeQuorumRequest>(
                case,
                version,
                (answer.error_code, Vec::from_iter(shapes)),
            );
        }
    }
    Ok(())
}
