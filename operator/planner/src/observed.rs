//! All that one look at a cluster shows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{BrokerId, Capabilities, PartitionKey, Quorum, Snapshot};

/// The topic setting that lists the replicas whose sending is throttled.
pub const LEADER_THROTTLED_REPLICAS: &str = "leader.replication.throttled.replicas";
/// The topic setting that lists the replicas whose fetching is throttled.
pub const FOLLOWER_THROTTLED_REPLICAS: &str = "follower.replication.throttled.replicas";
/// The broker setting that limits what it sends for listed replicas.
pub const LEADER_THROTTLED_RATE: &str = "leader.replication.throttled.rate";
/// The broker setting that limits what it fetches for listed replicas.
pub const FOLLOWER_THROTTLED_RATE: &str = "follower.replication.throttled.rate";
/// The broker setting that limits what it copies between its own log directories.
pub const DISK_MOVE_RATE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";
/// Stands for a rate that is set, but that Kafka before 2.5.1 won't tell (KAFKA-9625).
pub const UNREADABLE_RATE: &str = "unreadable";
/// The topic setting below which `acks=all` writes are refused.
pub const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";
/// The broker setting that names the machine that it runs on.
pub const BROKER_NODE: &str = "broker.node";
/// The internal topic that Evenkeel's brokers make once they use an object store.
pub const REMOTE_SEGMENTS_TOPIC: &str = "__remote_segments";

/// A snapshot, with the settings that moves depend on and how far the brokers agree on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observed {
    /// Kafka's id of the cluster.
    pub cluster_id: Option<String>,
    /// The broker that takes controller requests.
    pub controller: Option<BrokerId>,
    /// Brokers and partitions, sorted.
    pub snapshot: Snapshot,
    /// The settings of each topic whose settings could be read.
    pub topics: BTreeMap<String, TopicSettings>,
    /// The throttle rates set on each broker itself, for those that answered and have a disk.
    pub rates: BTreeMap<BrokerId, Throttle>,
    /// The [`DISK_MOVE_RATE`] of each of those that has one set on itself.
    pub disk_rates: BTreeMap<BrokerId, String>,
    /// What the cluster can do.
    pub capabilities: Capabilities,
    /// The topics whose settings are from an earlier look, though this one read all topics.
    pub stale_settings: BTreeSet<String>,
    /// The `broker.node` of each broker that answered and knows that setting.
    pub node_settings: BTreeMap<BrokerId, Option<String>>,
    /// What each of Evenkeel's brokers that answered says of its object store, if it has or needs one.
    pub remote: BTreeMap<BrokerId, RemoteStatus>,
    /// `None` if it could not be read. Where ZooKeeper keeps the metadata, it has no voters.
    pub quorum: Option<Quorum>,
    /// Partitions that the live brokers, or the list of reassignments, describe differently.
    pub disputed: BTreeSet<PartitionKey>,
    /// Brokers that the cluster counts as live, but that didn't answer, each with the error.
    pub silent: BTreeMap<BrokerId, String>,
    /// How long each of the others took over a small request.
    pub answer_times: BTreeMap<BrokerId, Duration>,
    /// If present, only these topics were read this time. The others are as they were last seen.
    pub focus: Option<BTreeSet<String>>,
}

/// One topic's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicSettings {
    /// Those that are set on the topic itself, among the ones that were asked for.
    pub overrides: BTreeMap<String, String>,
    /// `min.insync.replicas`, if someone set it, on the topic or on the brokers.
    pub chosen_min_isr: Option<usize>,
    /// Whether `remote.storage.enable` is true.
    pub is_tiered: bool,
    /// Some of its replicas are Confluent's observers, which never join the ISR.
    pub has_observers: bool,
}

/// What one broker says of tiered storage.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RemoteStatus {
    /// Why it can't use the store.
    pub error: Option<String>,
    /// `remote.upload.interval.ms`.
    pub upload_interval: Duration,
    /// On the broker that takes the backups: the time of the newest.
    pub backup_ms: Option<i64>,
    /// There too: what holds up the next, or the restore.
    pub backup_error: Option<String>,
    /// How far the restore is, until it ends.
    pub restore: Option<String>,
}

/// The two halves of a throttle, as Kafka stores them: a broker's rates or a topic's lists.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Throttle {
    /// The sending side. `None` is not set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// The fetching side. `None` is not set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follower: Option<String>,
}

impl Observed {
    /// Whether every live broker answered, and they all said the same.
    pub fn is_agreed(&self) -> bool {
        self.silent.is_empty() && self.disputed.is_empty()
    }

    /// Whether this look read the topic, and its settings too.
    pub fn has_fresh_settings(&self, topic: &str) -> bool {
        self.is_fresh(topic) && !self.stale_settings.contains(topic)
    }

    /// Whether the topic has replicas that never join the ISR.
    pub fn has_observers(&self, topic: &str) -> bool {
        self.topics.get(topic).is_some_and(|settings| settings.has_observers)
    }

    /// Whether this look read the topic.
    pub fn is_fresh(&self, topic: &str) -> bool {
        self.focus.as_ref().is_none_or(|focus| focus.contains(topic))
    }
}
