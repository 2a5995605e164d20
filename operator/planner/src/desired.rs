//! What the owner of a cluster asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{BrokerId, LeaderPolicy, PartitionKey};

/// All that is wanted of one cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Desired {
    /// The plans, oldest first. The moves of a plan that is no longer listed are cancelled.
    pub plans: Vec<Plan>,
    /// Bytes a second that each broker may send, and receive, for moves. `None` is unlimited.
    pub throttle: Option<u64>,
    /// `throttle` is only the most, and each broker's rate follows how well it is.
    pub paces: bool,
    /// How many moves one broker may copy, serve or wait to leave at a time.
    pub max_per_broker: usize,
    /// When leadership returns to first replicas. `None` is never.
    pub leader_rebalance: Option<LeaderRebalance>,
    /// Which replicas come first, in the lists that plans balance.
    pub leader_policy: LeaderPolicy,
    /// Start no move or election.
    pub suspend: bool,
    /// Brokers that are meant to run, so that one that is missing is late rather than unknown.
    pub expected: BTreeSet<BrokerId>,
    /// One of them still waits for its machine, volume or image, as is normal for minutes.
    pub is_provisioning: bool,
    /// Brokers on their way out, which get no replica and no leadership.
    pub leaving: BTreeSet<BrokerId>,
    /// Brokers about to restart, which get no leadership.
    pub stopping: BTreeSet<BrokerId>,
}

/// When leadership returns to first replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderRebalance {
    /// The imbalance that one broker may have.
    pub imbalance_percent: u32,
    /// How often it is checked.
    pub interval: Duration,
}

/// One PartitionPlan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Tells it from every other plan, past ones too.
    pub id: String,
    /// What messages call it.
    pub name: String,
    /// Changes whenever the fields from `mode` on do.
    pub revision: u64,
    /// This revision was last reported as ready.
    pub ready: bool,
    /// What to do with it.
    pub mode: Mode,
    /// Topics to create or adjust.
    pub topics: Vec<Topic>,
    /// Exact placements, each with distinct brokers and the leader first.
    pub placements: Vec<(PartitionKey, Vec<BrokerId>)>,
    /// The log directories that those placements name for their replicas.
    pub log_dirs: BTreeMap<PartitionKey, BTreeMap<BrokerId, String>>,
    /// If present, the other placements are computed.
    pub balance: Option<Balance>,
}

/// What to do with a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Make it so, and keep it so.
    #[default]
    Keep,
    /// Make this revision so, then release its partitions.
    Once,
    /// Report what would move.
    DryRun,
    /// Let running moves finish, and start nothing.
    Pause,
    /// Take running moves back, and start nothing.
    Cancel,
}

/// What a plan says of one topic. Only what is given is managed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// It is to be deleted. Nothing else is then given.
    pub is_absent: bool,
    /// Partition N is led by broker N, and there is one for each id.
    pub has_local_partitions: bool,
    /// How many partitions it has. With this, a missing topic is created.
    pub partitions: Option<usize>,
    /// How many replicas each partition has.
    pub replication_factor: Option<usize>,
    /// The brokers that may hold it. Empty means any.
    pub only_brokers: BTreeSet<BrokerId>,
    /// Settings by Kafka's names.
    pub config: BTreeMap<String, String>,
}

/// Which placements a plan computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Balance {
    /// The topics whose replicas may move. A trailing `*` makes a name a prefix.
    pub topics: Vec<String>,
    /// Brokers to empty of those topics.
    pub exclude_brokers: BTreeSet<BrokerId>,
    /// Log directories to empty of those topics.
    pub exclude_log_dirs: BTreeSet<(BrokerId, String)>,
    /// How far a broker may be from its fair share. `None` moves only what must move.
    pub tolerance_percent: Option<u32>,
    /// What else is put right where there is no tolerance.
    pub upkeep: Upkeep,
    /// Work around the topics that other plans balance, whatever their age, instead of conflicting.
    pub yields: bool,
}

/// What a plan puts right without evening out the load. Each includes those before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Upkeep {
    /// Only what drains and the leader policy demand.
    #[default]
    None,
    /// Leaders are evened out, which copies nothing.
    Leaders,
    /// Replicas move to span as many racks and nodes as they can.
    Racks,
}

impl Default for Desired {
    fn default() -> Self {
        Self {
            plans: Vec::new(),
            throttle: None,
            paces: false,
            max_per_broker: 5,
            leader_rebalance: None,
            leader_policy: LeaderPolicy::default(),
            suspend: false,
            expected: BTreeSet::new(),
            is_provisioning: false,
            leaving: BTreeSet::new(),
            stopping: BTreeSet::new(),
        }
    }
}

impl Desired {
    /// The topic settings that some plan manages, and that must therefore be observed.
    pub fn config_names(&self) -> BTreeSet<String> {
        let topics = self.plans.iter().flat_map(|plan| &plan.topics);
        topics.flat_map(|topic| topic.config.keys().cloned()).collect()
    }
}

impl Mode {
    /// Whether a plan in this mode starts changes.
    pub(crate) fn acts(self) -> bool {
        matches!(self, Self::Keep | Self::Once)
    }
}

impl Balance {
    /// Whether the topic's replicas may move.
    pub fn covers(&self, topic: &str) -> bool {
        self.topics.iter().any(|pattern| Self::matches(pattern, topic))
    }

    /// Whether `pattern` is the topic's name, or a prefix of it and a `*`.
    pub fn matches(pattern: &str, topic: &str) -> bool {
        pattern.strip_suffix('*').map_or(pattern == topic, |prefix| topic.starts_with(prefix))
    }
}
