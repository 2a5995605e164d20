//! Carries out steps, each kind in as few requests as it can.

use std::collections::{BTreeMap, HashMap};

use evenkeel_planner::{
    BrokerId, DISK_MOVE_RATE, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, Failure,
    FailureKind, LEADER_THROTTLED_RATE, LEADER_THROTTLED_REPLICAS, PartitionKey, Step, TopicLayout,
};
use futures::future::join_all;
use kafka_protocol::{
    ResponseError,
    messages::{
        self, AlterPartitionReassignmentsRequest, CreatePartitionsRequest, CreateTopicsRequest,
        DeleteTopicsRequest, ElectLeadersRequest, IncrementalAlterConfigsRequest, MetadataRequest,
        alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic},
        create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic},
        create_topics_request::{CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig},
        elect_leaders_request::TopicPartitions,
        incremental_alter_configs_request::AlterConfigsResource,
        metadata_request::MetadataRequestTopic,
    },
};

use crate::{
    Admin, Error,
    capabilities::MSK_ADVICE,
    configs::{ConfigResource, alteration, text, topic_name},
    error::{check, check_unless},
    pool::SERVER_TIMEOUT_MS,
};

/// Kafka's controller refuses a request that makes more than 10,000 records.
const RECORDS_AT_ONCE: usize = 2_000;

/// The bit of the operation DELETE.
const MAY_DELETE: i32 = 1 << 6;

type StepResult = Result<(), Failure>;

/// The results of one request, by topic and partition. A whole topic has partition 0.
type ResultsByKey = HashMap<PartitionKey, Result<(), Error>>;

/// The kinds of step, in the order in which they are taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StepKind {
    Create,
    Delete,
    Grow,
    Configure,
    ThrottleTopic,
    ThrottleBroker,
    Cancel,
    PlaceReplica,
    Reassign,
    Elect,
}

impl Admin {
    /// Carries out steps, and says for each how it went. No move starts unless the throttles of the
    /// same call that cover it are in place.
    pub async fn apply(&self, steps: &[Step]) -> Vec<Result<(), Failure>> {
        let mut outcomes: Vec<StepResult> = vec![Ok(()); steps.len()];
        let mut unset: Vec<(&Step, Failure)> = Vec::new();
        for ((kind, validate_only), mut indexes) in batches(steps) {
            indexes.retain(|&at| {
                let missing = unset.iter().find(|(throttle, _)| throttle.covers(&steps[at]));
                if let Some((_, failure)) = missing {
                    outcomes[at] = Err(failure.clone());
                }
                missing.is_none()
            });
            if indexes.is_empty() {
                continue;
            }
            let batch: Vec<_> = indexes.iter().map(|&at| unwrapped(&steps[at]).0).collect();
            if matches!(kind, StepKind::Configure | StepKind::ThrottleTopic) {
                batch.iter().for_each(|step| self.rota.lock().note_change(result_key(step).topic));
            }
            let results = self.apply_batch(kind, &batch, validate_only).await;
            for (at, result) in indexes.into_iter().zip(results) {
                let needed = match kind {
                    StepKind::ThrottleTopic | StepKind::ThrottleBroker => {
                        Some("setting its throttle")
                    }
                    StepKind::PlaceReplica => Some("choosing its disk"),
                    _ => None,
                };
                if let (Some(doing), Err(failure)) = (needed, &result) {
                    let message = format!("{doing} failed: {}", failure.message);
                    unset.push((&steps[at], Failure { message, ..*failure }));
                }
                outcomes[at] = result;
            }
        }
        outcomes
    }

    /// Elects first replicas; or, if `unclean`, any live replica of a leaderless partition, which
    /// may lose records (KIP-460). A partition that needs no election is no failure.
    pub async fn elect(
        &self,
        partitions: &[PartitionKey],
        unclean: bool,
    ) -> Vec<Result<(), Failure>> {
        let mut outcomes = Vec::with_capacity(partitions.len());
        for batch in partitions.chunks(RECORDS_AT_ONCE) {
            outcomes.extend(result_of_each(
                batch.iter().cloned(),
                self.elect_batch(batch, unclean).await,
            ));
        }
        outcomes
    }

    async fn apply_batch(
        &self,
        kind: StepKind,
        batch: &[&Step],
        validate_only: bool,
    ) -> Vec<StepResult> {
        let keys: Vec<_> = batch.iter().map(|step| result_key(step)).collect();
        let by_key = match kind {
            StepKind::Create => self.create_topics(batch, validate_only).await,
            StepKind::Delete if validate_only => self.may_delete(&keys).await,
            StepKind::Delete => self.delete_topics(&keys).await,
            StepKind::Grow => self.add_partitions(batch, validate_only).await,
            StepKind::Configure | StepKind::ThrottleTopic => {
                self.configure_topics(batch, validate_only).await
            }
            // These requests have no such flag, but even an empty one needs the permission.
            StepKind::Cancel | StepKind::Reassign | StepKind::Elect if validate_only => {
                let allowed = self.reassign(&[]).await.map(drop).map_err(|error| error.failure());
                return vec![allowed; batch.len()];
            }
            StepKind::Cancel | StepKind::Reassign => self.reassign(batch).await,
            StepKind::Elect => self.elect_batch(&keys, false).await,
            StepKind::ThrottleBroker | StepKind::PlaceReplica => {
                let calls =
                    Vec::from_iter(batch.iter().map(|step| self.ask_broker(step, validate_only)));
                let results = join_all(calls).await.into_iter();
                return results.map(|result| result.map_err(|error| error.failure())).collect();
            }
        };
        result_of_each(keys, by_key)
    }

    async fn create_topics(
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

    async fn delete_topics(&self, topics: &[PartitionKey]) -> Result<ResultsByKey, Error> {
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
    async fn may_delete(&self, topics: &[PartitionKey]) -> Result<ResultsByKey, Error> {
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

    async fn add_partitions(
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

    async fn configure_topics(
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

    /// Takes one of the steps that are for a broker itself.
    async fn ask_broker(&self, step: &Step, validate_only: bool) -> Result<(), Error> {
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
        if self.is_on_zookeeper() && !validate_only {
            self.wait_for_rates(*broker, &changes).await;
        }
        Ok(())
    }

    async fn reassign(&self, batch: &[&Step]) -> Result<ResultsByKey, Error> {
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

    async fn elect_batch(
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

/// The step that is meant, and whether it is only to be validated.
fn unwrapped(step: &Step) -> (&Step, bool) {
    match step {
        Step::Validate(step) => (step, true),
        _ => (step, false),
    }
}

/// The indexes of the steps, by kind and by whether they are only validated, cut to the size of a request.
fn batches(steps: &[Step]) -> Vec<((StepKind, bool), Vec<usize>)> {
    let classify = |step| {
        let (kind, records) = kind_and_records(step);
        ((kind, unwrapped(step).1), records)
    };
    let mut sorted: Vec<_> = steps.iter().map(classify).zip(0..).collect();
    sorted.sort_by_key(|((kind, _), _)| *kind);
    let (mut batches, mut load) = (Vec::<(_, Vec<usize>)>::new(), 0);
    for ((kind, records), at) in sorted {
        load += records;
        match batches.last_mut() {
            Some((last, indexes)) if *last == kind && load <= RECORDS_AT_ONCE => indexes.push(at),
            _ => {
                batches.push((kind, vec![at]));
                load = records;
            }
        }
    }
    batches
}

fn kind_and_records(step: &Step) -> (StepKind, usize) {
    match step {
        Step::Validate(step) => kind_and_records(step),
        Step::CreateTopic { layout, config, .. } => {
            let partitions = match layout {
                TopicLayout::Counted { partitions, .. } => *partitions,
                TopicLayout::Exact(lists) => lists.len(),
            };
            (StepKind::Create, 1 + partitions + config.len())
        }
        Step::DeleteTopic { .. } => (StepKind::Delete, 1),
        Step::AddPartitions { total, .. } => (StepKind::Grow, *total),
        Step::ConfigureTopic { config, .. } => (StepKind::Configure, config.len()),
        Step::ThrottleTopic { .. } => (StepKind::ThrottleTopic, 2),
        Step::ThrottleBroker { .. } | Step::ThrottleDisks { .. } => (StepKind::ThrottleBroker, 0),
        Step::PlaceReplica { .. } => (StepKind::PlaceReplica, 100),
        Step::Cancel { .. } => (StepKind::Cancel, 1),
        Step::Reassign { .. } => (StepKind::Reassign, 1),
        Step::Elect { .. } => (StepKind::Elect, 1),
    }
}

/// The key of a step's result in a response.
fn result_key(step: &Step) -> PartitionKey {
    match step {
        Step::Validate(step) => result_key(step),
        Step::CreateTopic { topic, .. }
        | Step::DeleteTopic { topic }
        | Step::AddPartitions { topic, .. }
        | Step::ConfigureTopic { topic, .. }
        | Step::ThrottleTopic { topic, .. } => whole(topic),
        Step::ThrottleBroker { broker, .. } | Step::ThrottleDisks { broker, .. } => {
            PartitionKey::new("", *broker)
        }
        Step::Reassign { partition, .. }
        | Step::PlaceReplica { partition, .. }
        | Step::Cancel { partition }
        | Step::Elect { partition } => partition.clone(),
    }
}

fn whole(topic: &str) -> PartitionKey {
    PartitionKey::new(topic, 0)
}

/// Gives each key its own result, or the failure of the whole request.
fn result_of_each(
    keys: impl IntoIterator<Item = PartitionKey>,
    by_key: Result<ResultsByKey, Error>,
) -> Vec<StepResult> {
    let outcome = |key| match by_key.as_ref().map(|by_key| by_key.get(&key)) {
        Ok(Some(Ok(()))) => Ok(()),
        Ok(Some(Err(error))) | Err(error) => Err(error.failure()),
        Ok(None) => Err(Error::Incomplete.failure()),
    };
    keys.into_iter().map(outcome).collect()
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

fn ids(ids: &[BrokerId]) -> Vec<messages::BrokerId> {
    ids.iter().copied().map(messages::BrokerId).collect()
}
