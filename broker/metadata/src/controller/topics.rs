//! Creating topics, adding partitions to them, and deleting them.

use super::configs::check_topic_overrides;
use super::{Controller, each};
use crate::config::Overrides;
use crate::error::refuse;
use crate::partition::min_isr;
use crate::{
    ApiError, BrokerId, ConfigOwner, CreatedTopic, MetadataRecord, NewPartitions, NewTopic,
    Partition, PartitionId, REMOTE_SEGMENTS_TOPIC, Reply, TRANSACTION_STATE_TOPIC, Topic, TopicId,
    check_topic_name, is_internal_topic,
};

/// Kafka's limit. It also bounds the size of a Raft entry.
const MAX_PARTITIONS_PER_REQUEST: usize = 10_000;

/// Kafka's name for its metadata log, which clients know is never a topic.
const RESERVED_NAME: &str = "__cluster_metadata";

impl Controller {
    pub(super) fn create_topics(
        &mut self,
        topics: Vec<NewTopic>,
        validate_only: bool,
    ) -> Result<Reply, ApiError> {
        self.state().check_formed()?;
        let sizes = topics.iter().map(|topic| match topic.assignments.len() {
            0 => self.partition_count(topic).unwrap_or(0),
            listed => listed,
        });
        check_request_size(sizes.sum())?;
        let results = topics.into_iter().map(|topic| {
            if [RESERVED_NAME, REMOTE_SEGMENTS_TOPIC].contains(&topic.name.as_str()) {
                refuse!(InvalidRequest, "The name {} is reserved.", topic.name);
            }
            if self.state().restore().is_some() && !is_internal_topic(&topic.name) {
                refuse!(BrokerNotAvailable, "The cluster is being restored from a backup.");
            }
            self.create_topic(topic, validate_only)
        });
        Ok(Reply::Created(results.collect()))
    }

    pub(super) fn create_topic(
        &mut self,
        topic: NewTopic,
        validate_only: bool,
    ) -> Result<CreatedTopic, ApiError> {
        if let Some(same) = self.state().topic(topic.id) {
            if *same.name != topic.name {
                refuse!(InvalidRequest, "Topic {} already has the id {}.", same.name, same.id);
            }
            return Ok(created(same.partition_count(), replication_factor(same)));
        }
        self.check_name_is_free(&topic.name)?;
        let overrides = self.first_overrides(&topic)?;
        let idle = check_topic_overrides(self.state(), topic.id, &overrides)?;
        self.check_tiering(&overrides)?;
        let placement = match topic.assignments.is_empty() {
            true => self.computed_placement(&topic)?,
            false => self.given_placement(&topic)?,
        };
        self.check_room(placement.len())?;
        let answer = created(placement.len(), placement[0].len());
        if !validate_only {
            self.draft.write(MetadataRecord::Topic { id: topic.id, name: topic.name });
            self.write_configs(ConfigOwner::Topic(topic.id), overrides);
            self.add_partitions(topic.id, 0, placement, 0);
            self.report_without_effect(idle);
        }
        Ok(answer)
    }

    fn check_name_is_free(&self, name: &str) -> Result<(), ApiError> {
        check_topic_name(name)?;
        if self.state().topic_named(name).is_some() {
            refuse!(TopicAlreadyExists, "Topic '{name}' already exists.");
        }
        // Metric names turn dots into underscores.
        let fold = |byte| if byte == b'.' { b'_' } else { byte };
        let collides = |other: &&str| {
            other.len() == name.len() && other.bytes().map(fold).eq(name.bytes().map(fold))
        };
        if name.contains(['.', '_'])
            && let Some(other) = self.state().topic_names().find(collides)
        {
            refuse!(
                InvalidTopicException,
                "Topic '{name}' collides with '{other}': they differ only in '.' and '_'."
            );
        }
        Ok(())
    }

    fn first_overrides(&self, topic: &NewTopic) -> Result<Overrides, ApiError> {
        let mut overrides = Overrides::new();
        if let Some(internal) = self.config.internal_topic(&topic.name) {
            overrides.insert("cleanup.policy".into(), "compact".into());
            overrides.insert("compression.type".into(), "producer".into());
            overrides.insert("segment.bytes".into(), internal.segment_bytes.to_string());
            overrides
                .extend(internal.min_isr.map(|n| ("min.insync.replicas".into(), n.to_string())));
        }
        if [TRANSACTION_STATE_TOPIC, REMOTE_SEGMENTS_TOPIC].contains(&topic.name.as_str()) {
            // A coordinator that has lost a decision could take the opposite one.
            overrides.insert("unclean.leader.election.enable".into(), "false".into());
        }
        for (name, value) in &topic.configs {
            let Some(value) = value else { refuse!(InvalidConfig, "{name} has no value.") };
            overrides.insert(name.clone(), value.clone());
        }
        Ok(overrides)
    }

    fn partition_count(&self, topic: &NewTopic) -> Result<usize, ApiError> {
        match topic.partitions {
            Some(count @ 1..) => Ok(count as usize),
            Some(count) => refuse!(InvalidPartitions, "A topic cannot have {count} partitions."),
            None => Ok((self.config.internal_topic(&topic.name))
                .map_or(self.config.num_partitions, |internal| internal.partitions)),
        }
    }

    fn computed_placement(&self, topic: &NewTopic) -> Result<Vec<Vec<BrokerId>>, ApiError> {
        let factor = match topic.replication_factor {
            Some(factor @ 1..) => factor as usize,
            Some(factor) => refuse!(
                InvalidReplicationFactor,
                "The replication factor is {factor}, but must be at least 1, or -1 for the default."
            ),
            None => match self.config.internal_topic(&topic.name) {
                Some(internal) => internal.replication_factor.min(self.uncordoned().count()),
                None => (self.config.default_replication_factor)
                    .unwrap_or_else(|| self.state().automatic_replication_factor()),
            },
        };
        self.place(self.partition_count(topic)?, factor)
    }

    fn given_placement(&self, topic: &NewTopic) -> Result<Vec<Vec<BrokerId>>, ApiError> {
        if topic.partitions.is_some() || topic.replication_factor.is_some() {
            refuse!(
                InvalidRequest,
                "With an assignment, the number of partitions and the replication factor must be -1."
            );
        }
        let mut assignments = topic.assignments.clone();
        assignments.sort_by_key(|&(index, _)| index);
        let (indexes, placement): (Vec<_>, Vec<_>) = assignments.into_iter().unzip();
        if !(0..).zip(indexes).all(|(expected, index)| expected == index) {
            refuse!(InvalidReplicaAssignment, "Partitions must be numbered 0, 1, 2 and so on.");
        }
        self.check_placement(&placement, placement[0].len())?;
        Ok(placement)
    }

    fn check_room(&self, more: usize) -> Result<(), ApiError> {
        let (present, limit) = (self.state().partition_count(), self.config.max_partitions);
        if present + more > limit {
            refuse!(
                PolicyViolation,
                "The cluster has {present} partitions, and {more} more would exceed \
                 max.partitions ({limit})."
            );
        }
        Ok(())
    }

    pub(super) fn add_partitions(
        &mut self,
        topic: TopicId,
        first: i32,
        placement: Vec<Vec<BrokerId>>,
        leader_epoch: i32,
    ) {
        let configured = self.layers(topic).min_isr();
        for (index, replicas) in (first..).zip(placement) {
            let isr: Vec<_> =
                replicas.iter().copied().filter(|&b| self.state().is_active(b)).collect();
            let partition = Partition {
                min_isr: min_isr(configured, replicas.len()),
                leader: isr.first().copied(),
                leader_epoch,
                replicas,
                isr,
                ..Partition::default()
            };
            self.draft.write(MetadataRecord::Partition(PartitionId { topic, index }, partition));
        }
    }

    pub(super) fn create_partitions(
        &mut self,
        wanted: NewPartitions,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let NewPartitions { topic: name, count, assignments } = wanted;
        let Some(topic) = self.state().topic_named(&name) else {
            refuse!(UnknownTopicOrPartition, "There is no topic named {name}.");
        };
        if topic.is_internal() {
            refuse!(InvalidTopicException, "More partitions would hide what {name} holds.");
        }
        let (id, present, factor) = (topic.id, topic.partition_count(), replication_factor(topic));
        let more = usize::try_from(count).unwrap_or(0).saturating_sub(present);
        if more == 0 {
            refuse!(
                InvalidPartitions,
                "Topic {name} already has {present} partition(s), so {count} is no increase."
            );
        }
        check_request_size(more)?;
        self.check_room(more)?;
        let placement = match assignments {
            None => self.place(more, factor)?,
            Some(given) if given.len() != more => refuse!(
                InvalidReplicaAssignment,
                "{more} partition(s) would be added, but the assignment lists {}.",
                given.len()
            ),
            Some(given) => self.check_placement(&given, factor).map(|()| given)?,
        };
        if !validate_only {
            self.add_partitions(id, present as i32, placement, 0);
        }
        Ok(())
    }

    pub(super) fn delete_topics(&mut self, topics: Vec<TopicId>) -> Result<Reply, ApiError> {
        if !self.config.delete_topics {
            refuse!(TopicDeletionDisabled, "delete.topic.enable is false.");
        }
        Ok(each(topics, |id| {
            let Some(topic) = self.draft.state().topic(id) else {
                refuse!(UnknownTopicId, "There is no topic with the id {id}.");
            };
            if &*topic.name == REMOTE_SEGMENTS_TOPIC {
                refuse!(
                    InvalidTopicException,
                    "Without {REMOTE_SEGMENTS_TOPIC}, no record in the object store could be found."
                );
            }
            topic.partitions().for_each(|(id, _)| self.elections.close(id));
            self.draft.write(MetadataRecord::TopicRemoved(id));
            Ok(())
        }))
    }
}

fn check_request_size(partitions: usize) -> Result<(), ApiError> {
    if partitions > MAX_PARTITIONS_PER_REQUEST {
        refuse!(
            PolicyViolation,
            "One request can create {MAX_PARTITIONS_PER_REQUEST} partitions, not {partitions}."
        );
    }
    Ok(())
}

fn replication_factor(topic: &Topic) -> usize {
    topic.partition(0).map_or(0, |first| first.target().len())
}

fn created(partitions: usize, replication_factor: usize) -> CreatedTopic {
    CreatedTopic { partitions: partitions as i32, replication_factor: replication_factor as i16 }
}
