//! The metadata quorum, and taking brokers out of it.

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{DescribeQuorumRequest, UnregisterBrokerRequest};
use uuid::Uuid;

use super::{Client, check, topic_name};
use crate::cluster::BrokerId;
use crate::wait::eventually;

/// What DescribeQuorum says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quorum {
    /// The controller.
    pub leader: BrokerId,
    /// Rises with every election.
    pub term: i32,
    /// The brokers that vote, sorted.
    pub voters: Vec<BrokerId>,
    /// Their disks, in the same order.
    pub voter_disks: Vec<Uuid>,
    /// The other brokers, sorted.
    pub observers: Vec<BrokerId>,
}

impl Client {
    /// The voters and the controller.
    pub async fn quorum(&self) -> Result<Quorum> {
        let topic = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let mut answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())?;
        let log = answer.topics.pop().and_then(|mut topic| topic.partitions.pop());
        let mut log = log.context("an empty answer")?;
        check(log.error_code, log.error_message.as_ref())?;
        log.current_voters.sort_by_key(|replica| replica.replica_id);
        log.observers.sort_by_key(|replica| replica.replica_id);
        let ids = |replicas: &[ReplicaState]| replicas.iter().map(|it| it.replica_id.0).collect();
        Ok(Quorum {
            leader: log.leader_id.0,
            term: log.leader_epoch,
            voters: ids(&log.current_voters),
            voter_disks: log.current_voters.iter().map(|it| it.replica_directory_id).collect(),
            observers: ids(&log.observers),
        })
    }

    /// Waits until the quorum is as `accept` wants it.
    pub async fn wait_for_quorum(
        &self,
        what: &str,
        accept: impl Fn(&Quorum) -> bool,
    ) -> Result<Quorum> {
        eventually(what, async || {
            let quorum = self.quorum().await?;
            ensure!(accept(&quorum), "the quorum is {quorum:?}");
            Ok(quorum)
        })
        .await
    }

    /// Removes a broker from the cluster.
    pub async fn unregister(&self, broker: BrokerId) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(broker.into());
        let answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())
    }
}
