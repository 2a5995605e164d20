//! Everything that brokers and the controller say to each other.
//!
//! Variants are sent by position: add new ones at the end.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::access::{Acl, AclFilter, CredentialChange, DecoyKey, QuotaChange};
use crate::{
    ApiError, BrokerEpoch, BrokerId, DiskReport, FormatLevel, PartitionId, Registration,
    RestoreStep, TopicId,
};

/// What a broker asks of the controller. Any request may get [`Reply::Refused`]. Otherwise the
/// answer is the one named here, or [`Reply::Done`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Gives a new cluster its id. Does nothing if it has one.
    Bootstrap { cluster_id: String, initial_voters: Vec<BrokerId> },
    /// Answered by [`Reply::Registered`]. The broker stays fenced until it sends a heartbeat.
    ///
    /// If another process holds the id, the answer waits until that one is fenced, or has
    /// outlived a session: then `DuplicateBrokerRegistration` is final.
    Register(Registration),
    /// Answered at once. `StaleBrokerEpoch` says that another registration took this one's place,
    /// and `BrokerIdNotRegistered` that the broker was removed from the cluster.
    Heartbeat { broker: BrokerId, broker_epoch: BrokerEpoch, applied_version: u64 },
    /// The broker is shutting down: it leaves the ISRs, and its partitions get successors.
    Stop { broker: BrokerId, broker_epoch: BrokerEpoch },
    /// The broker serves nothing any more, and is fenced.
    Stopped { broker: BrokerId, broker_epoch: BrokerEpoch },
    /// A leader's changes (KIP-497). Answered by [`Reply::Each`].
    ///
    /// A change whose epochs match raises the partition epoch even if it is refused, so that no
    /// delayed copy can land later. A leader thus knows the outcome once it sees a higher epoch.
    AlterPartitions { broker: BrokerId, broker_epoch: BrokerEpoch, changes: Vec<AlterPartition> },
    /// These replicas may have lost records. They are treated as after an unclean stop.
    ReplicasDamaged { broker: BrokerId, broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Answered by [`Reply::ProducerIds`].
    AllocateProducerIds { broker: BrokerId, broker_epoch: BrokerEpoch },
    /// Answered by [`Reply::Created`].
    CreateTopics { topics: Vec<NewTopic>, validate_only: bool },
    /// Answered by [`Reply::Each`].
    DeleteTopics(Vec<TopicId>),
    /// Answered by [`Reply::Each`].
    CreatePartitions { topics: Vec<NewPartitions>, validate_only: bool },
    /// Answered by [`Reply::Each`].
    AlterConfigs { resources: Vec<AlterConfig>, validate_only: bool },
    /// Answered by [`Reply::Each`].
    Reassign { moves: Vec<Reassignment>, allow_replication_factor_change: bool },
    /// Answered by [`Reply::Each`] once the elections have begun; the state shows how they end.
    ElectLeaders { election: Election, partitions: Vec<PartitionId> },
    /// Removes a broker from the cluster.
    Unregister(BrokerId),
    /// Answered by [`Reply::Each`]. The key is kept if the cluster has none yet.
    AlterCredentials { changes: Vec<CredentialChange>, decoy_key: DecoyKey },
    /// Answered by [`Reply::Each`].
    CreateAcls(Vec<Acl>),
    /// Answered by [`Reply::DeletedAcls`].
    DeleteAcls(Vec<AclFilter>),
    /// Answered by [`Reply::Each`].
    AlterQuotas { changes: Vec<QuotaChange>, validate_only: bool },
    /// Raises the format level. Only a cluster whose brokers all support that is asked.
    Finalize { level: FormatLevel, validate_only: bool },
    /// Level 2. Tells the `broker.node` that a broker was started with.
    SetStaticNode { broker: BrokerId, broker_epoch: BrokerEpoch, node: Option<String> },
    /// Level 2. Each of these partitions has lost committed records, from this offset on.
    RecordsLost { broker: BrokerId, broker_epoch: BrokerEpoch, losses: Vec<(PartitionId, i64)> },
    /// Level 2. Sent several times a second, unless the disk is sound and known to be.
    Disk { broker: BrokerId, broker_epoch: BrokerEpoch, report: DiskReport },
    /// Level 2. Creates the catalog with this id, unless there is one.
    StartTiering(TopicId),
    /// Level 2. Refused unless the cluster is being restored.
    Restore(RestoreStep),
}

impl Request {
    /// The registration that it speaks for, if any. The controller refuses all but the current one.
    pub(crate) fn sender(&self) -> Option<(BrokerId, BrokerEpoch)> {
        match *self {
            Self::Heartbeat { broker, broker_epoch, .. }
            | Self::Stop { broker, broker_epoch }
            | Self::Stopped { broker, broker_epoch }
            | Self::AlterPartitions { broker, broker_epoch, .. }
            | Self::ReplicasDamaged { broker, broker_epoch, .. }
            | Self::AllocateProducerIds { broker, broker_epoch }
            | Self::SetStaticNode { broker, broker_epoch, .. }
            | Self::RecordsLost { broker, broker_epoch, .. }
            | Self::Disk { broker, broker_epoch, .. } => Some((broker, broker_epoch)),
            _ => None,
        }
    }

    /// Whether it may be sent again when its outcome is unknown: if the first copy took effect,
    /// the second does no harm and its answer misleads nobody.
    pub fn is_safe_to_retry(&self) -> bool {
        match self {
            Self::Bootstrap { .. }
            | Self::Register(_)
            | Self::Heartbeat { .. }
            | Self::Stop { .. }
            | Self::Stopped { .. }
            | Self::AlterPartitions { .. }
            | Self::ReplicasDamaged { .. }
            | Self::AllocateProducerIds { .. }
            | Self::CreateTopics { .. }
            | Self::AlterConfigs { .. }
            | Self::CreateAcls(_)
            | Self::AlterQuotas { .. }
            | Self::Finalize { .. }
            | Self::SetStaticNode { .. }
            | Self::RecordsLost { .. }
            | Self::Disk { .. }
            | Self::StartTiering(_)
            | Self::Restore(_)
            | Self::ElectLeaders { .. } => true,
            Self::AlterCredentials { changes, .. } => {
                changes.iter().all(|it| it.credential.is_some())
            }
            Self::CreatePartitions { validate_only, .. } => *validate_only,
            Self::DeleteTopics(_)
            | Self::DeleteAcls(_)
            | Self::Reassign { .. }
            | Self::Unregister(_) => false,
        }
    }
}

/// The controller's answer. Lists are in the order of the request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The whole request was refused.
    Refused(ApiError),
    Registered(BrokerEpoch),
    Each(Vec<Result<(), ApiError>>),
    Created(Vec<Result<CreatedTopic, ApiError>>),
    /// Ids that no other broker will be given.
    ProducerIds(Range<i64>),
    /// What each filter picked.
    DeletedAcls(Vec<Vec<Acl>>),
}

/// A leader's change to its partition, made only if both epochs are still current.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AlterPartition {
    pub partition: PartitionId,
    pub leader_epoch: i32,
    pub partition_epoch: i32,
    pub change: PartitionChange,
}

/// What a leader may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionChange {
    /// The whole new ISR, leader included. A replica that joins must come with the broker epoch
    /// in which it caught up; for those that stay, the epoch is not looked at.
    Isr(Vec<(BrokerId, BrokerEpoch)>),
    /// The successor has the whole log, and writes are held: make it the leader.
    HandOver,
    /// The successor did not catch up in time.
    Abandon,
}

/// A topic to create.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewTopic {
    /// Random, and chosen by the asker, so that a retry is known for what it is.
    pub id: TopicId,
    pub name: String,
    /// None takes the cluster's default.
    pub partitions: Option<i32>,
    /// None takes the cluster's default.
    pub replication_factor: Option<i16>,
    /// Each partition's index and replicas, instead of the two above.
    pub assignments: Vec<(i32, Vec<BrokerId>)>,
    pub configs: Vec<(String, Option<String>)>,
}

impl NewTopic {
    /// A topic with every default. The internal topics have defaults of their own, their configs
    /// included, so this is also how to create those.
    pub fn with_defaults(id: TopicId, name: impl Into<String>) -> Self {
        Self { id, name: name.into(), ..Self::default() }
    }
}

/// A topic that was created, or would be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreatedTopic {
    pub partitions: i32,
    pub replication_factor: i16,
}

/// More partitions for a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: String,
    /// How many it should have in all.
    pub count: i32,
    /// The replicas of each new partition; None lets the controller choose.
    pub assignments: Option<Vec<Vec<BrokerId>>>,
}

/// Changes to one resource's configs, made all or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AlterConfig {
    pub resource: ConfigResource,
    /// Delete the configs that `operations` does not name, as the older AlterConfigs API does.
    pub replace: bool,
    pub operations: Vec<(String, ConfigOperation)>,
}

/// What has configs, as clients name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConfigResource {
    /// The default for every broker.
    Cluster,
    Broker(BrokerId),
    Topic(String),
    /// Only from format level 2 on.
    Group(String),
}

/// A change to one config.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConfigOperation {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    /// Takes items from a list.
    Subtract(String),
}

/// A move to start, retarget or cancel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub topic: String,
    pub index: i32,
    /// None cancels.
    pub target: Option<Vec<BrokerId>>,
}

/// The kinds of election that a user can ask for (KIP-460).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Election {
    /// Hand over to the first replica.
    Preferred,
    /// Give a leaderless partition the most complete live log, whatever it lacks.
    Unclean,
}

/// The controller's question to one broker: how far do these logs reach?
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogQuery {
    /// Answer only once this version is applied: from then on the logs stand still.
    pub at_least_version: u64,
    pub partitions: Vec<PartitionId>,
}

/// A broker's answer to a [`LogQuery`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogAnswer {
    /// The answering process's own epoch. One that has not registered yet must not answer.
    pub broker_epoch: BrokerEpoch,
    /// Copied from the query.
    pub at_least_version: u64,
    /// A replica that cannot be read is left out, and so is not elected.
    pub reports: Vec<(PartitionId, LogReport)>,
}

/// How far a log reaches. The greater report is the more complete log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogReport {
    /// The leader epoch of the last batch, or -1 for a log that never had one.
    pub last_epoch: i32,
    pub log_end: i64,
}
