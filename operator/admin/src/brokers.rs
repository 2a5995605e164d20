//! What it takes to restart, throttle or remove a broker, and to choose among its disks.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_planner::{BrokerId, PartitionKey, Quorum, UNREADABLE_RATE, Voter};
use kafka_protocol::{
    ResponseError,
    messages::{
        self, AlterReplicaLogDirsRequest, DescribeQuorumRequest, DescribeQuorumResponse,
        UnregisterBrokerRequest,
        alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic},
        describe_quorum_request::{PartitionData, TopicData},
        describe_quorum_response,
    },
};
use tokio::time::{sleep, timeout};

use crate::{
    Admin, Error,
    configs::{text, topic_name},
    error::{check, check_unless},
    round::{Settings, own_rate},
};

pub(crate) const CORDONED_LOG_DIRS: &str = "cordoned.log.dirs";

/// How far a voter may trail the controller, in entries and in time, and still be counted on.
const MAX_ENTRIES_BEHIND: i64 = 100;
const MAX_MS_BEHIND: i64 = 5_000;

const RATES_ARRIVE_WITHIN: Duration = Duration::from_secs(5);

impl Admin {
    /// The voters of the metadata quorum.
    pub async fn describe_quorum(&self) -> Result<Quorum, Error> {
        let topic = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let response =
            self.pool.ask_any(&request, |response| metadata_log(response).map(drop)).await?;
        let log = metadata_log(&response)?;
        let newest = log.current_voters.iter().map(|voter| voter.last_caught_up_timestamp).max();
        let voters = log.current_voters.iter().map(|voter| {
            let stamp = voter.last_caught_up_timestamp;
            let recent = stamp < 0 || newest.is_some_and(|newest| newest - stamp <= MAX_MS_BEHIND);
            let close = voter.log_end_offset >= (log.high_watermark - MAX_ENTRIES_BEHIND).max(0);
            Voter { id: voter.replica_id.0, caught_up: recent && close }
        });
        Ok(Quorum { leader: Some(log.leader_id.0).filter(|&id| id >= 0), voters: voters.collect() })
    }

    /// Keeps new replicas off a broker, or lets them on again (KIP-1066).
    pub async fn cordon(&self, broker: BrokerId, cordoned: bool) -> Result<(), Error> {
        let change = (CORDONED_LOG_DIRS.to_owned(), cordoned.then(|| "*".to_owned()));
        self.alter_broker_configs(Some(broker), &[change].into()).await
    }

    /// A broker that has no such replica yet says so, but remembers the directory until it restarts.
    pub(crate) async fn place_replica(
        &self,
        key: &PartitionKey,
        broker: BrokerId,
        path: &str,
    ) -> Result<(), Error> {
        let topic = AlterReplicaLogDirTopic::default()
            .with_name(topic_name(&key.topic))
            .with_partitions(vec![key.partition]);
        let dir = AlterReplicaLogDir::default().with_path(text(path)).with_topics(vec![topic]);
        let request = AlterReplicaLogDirsRequest::default().with_dirs(vec![dir]);
        let response = self.pool.ask(&self.pool.node(broker).await?, &request).await?;
        let result = response.results.first().and_then(|topic| topic.partitions.first());
        check_unless(
            ResponseError::ReplicaNotAvailable,
            result.ok_or(Error::Incomplete)?.error_code,
            None,
        )
    }

    /// A broker may hear of a move before its new rates: of any on ZooKeeper, and of one between its
    /// disks, which it is told of directly. It takes changes in order, so once it shows the rates,
    /// it has the topics' lists too.
    pub(crate) async fn wait_for_rates(
        &self,
        broker: BrokerId,
        rates: &BTreeMap<String, Option<String>>,
    ) {
        let are_in = |settings: &Settings| {
            rates.iter().all(|(name, rate)| match own_rate(settings, name) {
                Some(own) if own == UNREADABLE_RATE => rate.is_some(),
                own => own == *rate,
            })
        };
        let waiting = async {
            let node = self.pool.node(broker).await?;
            while !are_in(&self.ask_settings(&node).await?) {
                sleep(Duration::from_millis(20)).await;
            }
            Ok::<_, Error>(())
        };
        // The rates are stored either way, and the next look shows a broker that is stuck.
        let _ = timeout(RATES_ARRIVE_WITHIN, waiting).await;
    }

    /// Makes the cluster forget a stopped broker. One that it doesn't know is no error.
    pub async fn unregister(&self, broker: BrokerId) -> Result<(), Error> {
        let request = UnregisterBrokerRequest::default().with_broker_id(messages::BrokerId(broker));
        let response = self.pool.ask_controller(&request).await?;
        let already = ResponseError::BrokerIdNotRegistered;
        check_unless(already, response.error_code, response.error_message.as_ref())
    }
}

fn metadata_log(
    response: &DescribeQuorumResponse,
) -> Result<&describe_quorum_response::PartitionData, Error> {
    check(response.error_code, response.error_message.as_ref())?;
    let log = response
        .topics
        .first()
        .and_then(|topic| topic.partitions.first())
        .ok_or(Error::Incomplete)?;
    check(log.error_code, log.error_message.as_ref())?;
    Ok(log)
}
