//! DescribeQuorum: who votes on the metadata, and how far each broker's copy reaches.

use std::time::Duration;

use evenkeel_metadata::ClusterState;
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::{DescribeQuorumRequest, DescribeQuorumResponse};
use kafka_protocol::protocol::StrBytes;

use crate::call::Call;
use evenkeel_quorum::{MemberStatus, QuorumStatus};

/// Kafka's tools ask for the metadata log under this name, as partition 0.
const METADATA_TOPIC: &str = "__cluster_metadata";
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn handle(call: Call, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    if let Err(denial) = call.require(Operation::Describe, Resource::Cluster) {
        return DescribeQuorumResponse::default().with_error_code(denial.code());
    }
    let control = &call.broker.control;
    let quorum = match control.quorum(TIMEOUT).await {
        Ok(quorum) => quorum,
        Err(error) => {
            return DescribeQuorumResponse::default()
                .with_error_code(ResponseError::RequestTimedOut.code())
                .with_error_message(Some(StrBytes::from_string(error.to_string())));
        }
    };
    // Only once, so that a small request cannot ask for a large answer.
    let mut log = Some(describe(&quorum, call.version));
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            let index = partition.partition_index;
            let is_log = topic.topic_name.as_str() == METADATA_TOPIC && index == 0;
            log.take_if(|_| is_log).unwrap_or_else(|| {
                PartitionData::default()
                    .with_partition_index(index)
                    .with_error_code(ResponseError::UnknownTopicOrPartition.code())
            })
        });
        TopicData::default().with_partitions(partitions.collect()).with_topic_name(topic.topic_name)
    });
    let nodes = if call.version >= 2 { voter_nodes(&quorum, &control.state()) } else { Vec::new() };
    DescribeQuorumResponse::default().with_topics(topics.collect()).with_nodes(nodes)
}

fn describe(quorum: &QuorumStatus, version: i16) -> PartitionData {
    let now = Duration::from_millis(evenkeel_host::unix_ms() as u64);
    let replica = |it: &MemberStatus| {
        let heard_ms = it.silence.map_or(-1, |ago| now.saturating_sub(ago).as_millis() as i64);
        let caught_up = it.log_end >= Some(quorum.committed);
        ReplicaState::default()
            .with_replica_id(it.member.node.into())
            .with_replica_directory_id(if version >= 2 { it.member.disk } else { <_>::default() })
            .with_log_end_offset(it.log_end.map_or(-1, |end| end as i64))
            .with_last_fetch_timestamp(heard_ms)
            .with_last_caught_up_timestamp(if caught_up { heard_ms } else { -1 })
    };
    let replicas =
        |votes| quorum.members.iter().filter(|it| it.votes == votes).map(replica).collect();
    PartitionData::default()
        .with_leader_id(quorum.leader.member.node.into())
        .with_leader_epoch(quorum.leader.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(quorum.committed as i64)
        .with_current_voters(replicas(true))
        .with_observers(replicas(false))
}

fn voter_nodes(quorum: &QuorumStatus, state: &ClusterState) -> Vec<Node> {
    let votes = |id| quorum.members.iter().any(|it| it.votes && it.member.node == id);
    let voters = state.brokers().filter(|broker| votes(broker.id()));
    let nodes = voters.map(|broker| {
        let listeners = broker.registration.internal_address.iter().map(|address| {
            Listener::default()
                .with_name(StrBytes::from_static_str("INTERNAL"))
                .with_host(StrBytes::from_string(address.host.clone()))
                .with_port(address.port)
        });
        Node::default().with_node_id(broker.id().into()).with_listeners(listeners.collect())
    });
    nodes.collect()
}
