//! The requests that throttle brokers, move replicas and elect leaders.

use std::collections::BTreeMap;

use evenkeel_planner::{
    DISK_MOVE_RATE, FOLLOWER_THROTTLED_RATE, FailureKind, LEADER_THROTTLED_RATE, PartitionKey, Step,
};
use kafka_protocol::{
    ResponseError,
    messages::{
        AlterPartitionReassignmentsRequest, ElectLeadersRequest,
        alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic},
        elect_leaders_request::TopicPartitions,
    },
};

use super::{ResultsByKey, ids};
use crate::{
    Admin, Error,
    capabilities::MSK_ADVICE,
    configs::topic_name,
    error::{check, check_unless},
    pool::SERVER_TIMEOUT_MS,
};

impl Admin {
    /// Takes one of the steps that are for a broker itself.
    pub(super) async fn ask_broker(&self, step: &Step, validate_only: bool) -> Result<(), Error> {
        let (broker, changes) = match step {
            Step::ThrottleBroker { broker, rates } => (
                broker,
                vec![
                    (LEADER_THROTTLED_RATE, &rates.leader),
                    (FOLLOWER_THROTTLED_RATE, &rates.follower),
                ],
            ),
            Step::ThrottleDisks { broker, rate } => (broker, vec![(DISK_MOVE_RATE, rate)]),
            Step::PlaceReplica { partition, broker, log_dir } => {
                return self.place_replica(partition, *broker, log_dir).await;
            }
            _ => unreachable!("{step:?} is of another kind"),
        };
        let changes =
            changes.into_iter().map(|(name, rate)| (name.to_owned(), rate.clone())).collect();
        self.alter_broker(Some(*broker), &changes, validate_only).await?;
        let may_be_overtaken = self.is_on_zookeeper() || matches!(step, Step::ThrottleDisks { .. });
        if may_be_overtaken && !validate_only {
            self.wait_for_rates(*broker, &changes).await;
        }
        Ok(())
    }

    pub(super) async fn reassign(&self, batch: &[&Step]) -> Result<ResultsByKey, Error> {
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for step in batch {
            let (key, replicas) = match step {
                Step::Reassign { partition, replicas } => (partition, Some(ids(replicas))),
                Step::Cancel { partition } => (partition, None),
                _ => continue,
            };
            let partition = ReassignablePartition::default().with_partition_index(key.partition);
            topics.entry(&key.topic).or_default().push(partition.with_replicas(replicas));
        }
        let topics = topics.into_iter().map(|(name, partitions)| {
            ReassignableTopic::default().with_name(topic_name(name)).with_partitions(partitions)
        });
        let request = AlterPartitionReassignmentsRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(topics.collect());
        let response = self.pool.ask_controller(&request).await?;
        let advise = |error: Error| match (error.kind(), error) {
            (FailureKind::Refused | FailureKind::Denied, Error::Response { code, message })
                if self.is_msk() =>
            {
                Error::Response {
                    code,
                    message: format!("{}; {MSK_ADVICE}", message.trim_end_matches('.')),
                }
            }
            (_, error) => error,
        };
        check(response.error_code, response.error_message.as_ref()).map_err(advise)?;
        let mut by_key = ResultsByKey::new();
        for topic in &response.responses {
            for p in &topic.partitions {
                let already = ResponseError::NoReassignmentInProgress;
                let result = check_unless(already, p.error_code, p.error_message.as_ref());
                by_key.insert(
                    PartitionKey::new(topic.name.as_str(), p.partition_index),
                    result.map_err(advise),
                );
            }
        }
        Ok(by_key)
    }

    pub(super) async fn elect_batch(
        &self,
        partitions: &[PartitionKey],
        unclean: bool,
    ) -> Result<ResultsByKey, Error> {
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for key in partitions {
            topics.entry(&key.topic).or_default().push(key.partition);
        }
        let topics = topics.into_iter().map(|(name, partitions)| {
            TopicPartitions::default().with_topic(topic_name(name)).with_partitions(partitions)
        });
        let request = ElectLeadersRequest::default()
            .with_election_type(i8::from(unclean))
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topic_partitions(Some(topics.collect()));
        let response = self.pool.ask_controller(&request).await?;
        check(response.error_code, None)?;
        let mut by_key = ResultsByKey::new();
        for topic in &response.replica_election_results {
            for p in &topic.partition_result {
                let already = ResponseError::ElectionNotNeeded;
                let result = check_unless(already, p.error_code, p.error_message.as_ref());
                by_key.insert(PartitionKey::new(topic.topic.as_str(), p.partition_id), result);
            }
        }
        Ok(by_key)
    }
}
