//! What goes into the Raft log, and what applying it changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Access, AccessRecord};
use crate::config::Overrides;
use crate::{
    BrokerId, BrokerInfo, DiskFault, FormatLevel, Partition, PartitionId, Restore, TopicId,
};

/// One change to the state. Variants are stored by position: add new ones at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MetadataRecord {
    /// The cluster begins. It takes no topic until each initial voter has been unfenced.
    Bootstrapped { cluster_id: String, initial_voters: Vec<BrokerId> },
    /// A broker is added or replaced.
    Broker(Box<BrokerInfo>),
    /// A broker goes, and its configs with it.
    BrokerRemoved(BrokerId),
    /// A topic is added, so far without partitions.
    Topic { id: TopicId, name: String },
    /// A topic goes, with its partitions and configs.
    TopicRemoved(TopicId),
    /// A partition is replaced, or added as its topic's next.
    Partition(PartitionId, Partition),
    /// A dynamic config is set, or with no value, deleted.
    Config { owner: ConfigOwner, name: String, value: Option<String> },
    /// Every producer id below this has been given out.
    NextProducerId(i64),
    /// A user, an ACL or a quota changes.
    Access(Box<AccessRecord>),
    /// The format level rises.
    FormatLevel(FormatLevel),
    /// The `broker.node` that a broker was started with.
    StaticNode { broker: BrokerId, node: Option<String> },
    /// A broker's disk goes bad, or works again.
    DiskFault { broker: BrokerId, fault: Option<DiskFault> },
    /// A restore begins, goes on or ends.
    Restore(Option<Restore>),
    /// All users, ACLs and quotas are replaced by those of a backup.
    RestoredAccess(Arc<Access>),
    /// All of a group's configs are replaced.
    GroupConfigs { group: String, configs: Overrides },
}

impl MetadataRecord {
    /// The first format level that has this record.
    pub fn since(&self) -> FormatLevel {
        match self {
            Self::Bootstrapped { .. }
            | Self::Broker(_)
            | Self::BrokerRemoved(_)
            | Self::Topic { .. }
            | Self::TopicRemoved(_)
            | Self::Partition(..)
            | Self::Config { .. }
            | Self::NextProducerId(_)
            | Self::Access(_) => 1,
            Self::FormatLevel(level) => *level,
            _ => 2,
        }
    }
}

/// What a dynamic config is set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConfigOwner {
    /// The default for every broker.
    Cluster,
    Broker(BrokerId),
    Topic(TopicId),
}

/// Records that apply together, and only to the state that they were decided on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub base_version: u64,
    pub records: Vec<MetadataRecord>,
}

/// What differs between two states. Look each id up in the newer: if absent, it was removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Anything may have changed, and the other fields say nothing.
    pub everything: bool,
    /// Partitions added, changed, or removed with their topic.
    pub partitions: BTreeSet<PartitionId>,
    /// Topics added or removed.
    pub topics: BTreeSet<TopicId>,
    /// Brokers registered, fenced, unfenced, stopping or removed.
    pub brokers: BTreeSet<BrokerId>,
    /// Topics whose own configs changed.
    pub topic_configs: BTreeSet<TopicId>,
    /// A broker's or the cluster's configs changed, and so maybe what every topic inherits.
    pub broker_configs: bool,
}

impl Changes {
    /// The changes after a snapshot was installed.
    pub fn everything() -> Self {
        Self { everything: true, ..Self::default() }
    }

    pub fn merge(&mut self, later: Self) {
        self.everything |= later.everything;
        self.partitions.extend(later.partitions);
        self.topics.extend(later.topics);
        self.brokers.extend(later.brokers);
        self.topic_configs.extend(later.topic_configs);
        self.broker_configs |= later.broker_configs;
    }
}
