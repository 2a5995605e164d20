//! What a PartitionPlan asks for.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Config, PartitionPlanStatus, schema};

/// The most exact placements in one plan.
pub const MAX_PARTITIONS: usize = 10_000;

/// The most replicas in an exact placement; the API server's budget for rules allows no more.
pub const MAX_REPLICAS: usize = 12;

/// In place of a log directory: whichever has the replica, or the most room.
pub const ANY_LOG_DIR: &str = "any";

/// The longest path of a log directory.
pub const MAX_PATH: usize = 1024;

/// The topics and placements that are wanted.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "evenkeel.dev",
    version = "v1alpha1",
    kind = "PartitionPlan",
    shortname = "pp",
    category = "evenkeel",
    namespaced,
    status = "PartitionPlanStatus",
    derive = "PartialEq",
    doc = "Declares topics of a KafkaCluster, and which brokers hold and lead their partitions. Deleting a plan cancels its moves, and never deletes a topic.",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "In Place", type_ = "string", json_path = ".status.summary.inPlace"),
    printcolumn(name = "Left", type_ = "string", json_path = ".status.summary.left"),
    printcolumn(name = "ETA", type_ = "string", json_path = ".status.summary.eta"),
    printcolumn = r#"{"name": "Mode", "type": "string", "jsonPath": ".spec.mode", "priority": 1}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message", "priority": 1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct PartitionPlanSpec {
    /// The KafkaCluster, in this namespace. It need not exist yet.
    #[schemars(regex(pattern = schema::CLUSTER_NAME), length(max = 50))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "a plan can't change its cluster; create another plan",
    }]))]
    pub cluster: String,

    /// Keep: make it so, and keep it so. Once: make this generation so, then stay Ready and release
    /// its partitions. DryRun: show what would move. Pause: running moves finish, and no others
    /// start. Cancel: running moves go back to their old replicas, and no others start.
    #[serde(default)]
    pub mode: PlanMode,

    /// Topics to create or adjust. Only what is written is managed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    // Both lists are atomic: `managedFields` would repeat every key of a map, and outgrow etcd's limit.
    #[schemars(length(max = 10_000), extend("x-kubernetes-list-type" = "atomic"))]
    pub topics: Vec<TopicSpec>,

    /// Exact placements, as in the JSON of kafka-reassign-partitions. They override
    /// replicationFactor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_PARTITIONS), extend("x-kubernetes-list-type" = "atomic"))]
    pub partitions: Vec<Placement>,

    /// If present, the partitions without an exact placement are spread evenly over the brokers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balance: Option<PlanBalance>,
}

/// What the operator does with a plan.
// The variants are described on `mode`, since a schema has no place for one description each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PlanMode {
    #[default]
    Keep,
    Once,
    DryRun,
    Pause,
    Cancel,
}

/// One topic's size and settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.replicationFactor) || !has(self.onlyBrokers) || size(self.onlyBrokers) == 0 || self.replicationFactor <= size(self.onlyBrokers)",
    "message": "replicationFactor is more than the brokers in onlyBrokers",
}]))]
pub struct TopicSpec {
    /// The topic's name in Kafka.
    #[schemars(regex(pattern = schema::TOPIC_NAME), length(max = 249))]
    pub name: String,

    /// Present, unless set. Absent deletes the topic and its records, whatever else is written
    /// beside it. Nothing else deletes a topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<TopicState>,

    /// Partition N is led by broker N, as brokers come and go. The topic is created, and grows, up
    /// to the highest broker id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local_partitions: bool,

    /// How many partitions it has. With this, a missing topic is created. Partitions can be added
    /// but never removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub partitions: Option<i32>,

    /// How many replicas each partition has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32_767))]
    pub replication_factor: Option<i32>,

    /// Keep the topic's replicas on these brokers. Empty means any broker.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::broker_set")]
    pub only_brokers: Vec<i32>,

    /// Topic settings by Kafka's names, such as retention.ms. Numbers and booleans need no quotes.
    #[serde(default, skip_serializing_if = "Config::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub config: Config,
}

/// Whether a topic is to exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TopicState {
    Present,
    Absent,
}

/// The brokers that hold one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.logDirs) || size(self.logDirs) == 0 || size(self.logDirs) == size(self.replicas)",
    "message": "logDirs needs a path, or any, for each of the replicas",
}]))]
pub struct Placement {
    /// The topic's name in Kafka.
    #[schemars(regex(pattern = schema::TOPIC_NAME), length(max = 249))]
    pub topic: String,

    /// The partition's number, from 0.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub partition: i32,

    /// Broker ids. The first leads.
    #[schemars(schema_with = "schema::replicas")]
    pub replicas: Vec<i32>,

    /// For each replica, in the same order: its log directory, or any. For an attached Kafka whose
    /// brokers have several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_REPLICAS), inner(length(min = 1, max = MAX_PATH)))]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub log_dirs: Vec<String>,
}

impl Placement {
    /// The replicas that have a log directory other than any.
    pub fn paths(&self) -> impl Iterator<Item = (i32, String)> {
        let named = self.replicas.iter().zip(&self.log_dirs).filter(|it| it.1 != ANY_LOG_DIR);
        named.map(|(&id, path)| (id, plain_path(path).to_owned()))
    }

    /// Gives each replica the log directory that `path_of` has for its broker, or else any.
    pub fn in_log_dirs<'a>(self, path_of: impl Fn(i32) -> Option<&'a str>) -> Self {
        let paths = || self.replicas.iter().map(|&id| path_of(id));
        let needed = paths().any(|path| path.is_some());
        let log_dirs = paths().filter(|_| needed).map(|it| it.unwrap_or(ANY_LOG_DIR).to_owned());
        Self { log_dirs: log_dirs.collect(), ..self }
    }
}

/// A path as Kafka reports it: with no slash at its end.
pub fn plain_path(path: &str) -> &str {
    Some(path.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(path)
}

/// One log directory of one broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct LogDir {
    /// The broker's id.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub broker: i32,

    /// The directory, as in the broker's log.dirs.
    #[schemars(length(min = 1, max = MAX_PATH))]
    pub path: String,
}

/// Which partitions to balance, and how evenly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PlanBalance {
    /// The topics whose replicas may move. A trailing * makes a name a prefix.
    #[schemars(length(max = 1000), inner(regex(pattern = r"^([a-zA-Z0-9._-]{1,249}\*?|\*)$")))]
    pub topics: Vec<String>,

    /// Brokers to empty of those topics.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::broker_set")]
    pub exclude_brokers: Vec<i32>,

    /// Log directories to empty of those topics, onto their brokers' other disks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), extend("x-kubernetes-list-type" = "atomic"))]
    pub exclude_log_dirs: Vec<LogDir>,

    /// How far a broker, or one of its disks, may be from its fair share before anything moves.
    #[schemars(range(min = 1, max = 100))]
    pub tolerance_percent: i32,
}

impl Default for PlanBalance {
    fn default() -> Self {
        Self {
            topics: vec!["*".to_owned()],
            exclude_brokers: Vec::new(),
            exclude_log_dirs: Vec::new(),
            tolerance_percent: 10,
        }
    }
}
