//! What the operator reports about a KafkaCluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Auth, DataLoss, HealingStatus, PendingUpgrade, Pool};

/// The cluster as the operator last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KafkaClusterStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,

    /// Ready, Progressing, Stalled, Available, Replicated, FaultTolerant, LeadersBalanced,
    /// ReplicasBalanced, and with tiered storage BackedUp.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,

    /// What clients set bootstrap.servers to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_servers: Option<String>,

    /// With spec.expose: what clients outside the pod network set bootstrap.servers to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external_bootstrap_servers: Option<String>,

    /// The logins that the cluster has, and keeps while spec.auth is left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth: Option<Auth>,

    /// Whether it has TLS, which it keeps while spec.tls is left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<bool>,

    /// The CAs for clients to trust, in PEM. It is set while every broker takes TLS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_certificate: Option<String>,

    /// The users that the operator keeps a Secret for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,

    /// Kafka's id of the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,

    /// For an attached cluster: the service that runs it, if its answers give that away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,

    /// For an attached cluster: what it can do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub capabilities: Vec<CapabilityStatus>,

    /// Whether the brokers have begun to use an object store. From then on they need it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tiered: bool,

    /// The newest complete backup has all that was acknowledged before this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_backup_time: Option<Time>,

    /// What is lost, while the cluster is stalled with DataLost or QuorumLost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_loss: Option<DataLoss>,

    /// The brokers that healing is concerned with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub healing: Vec<HealingStatus>,

    /// The finalized format level: the feature metadata.version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_level: Option<i32>,

    /// A higher level that the brokers support. Until it is final, they can be rolled back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_upgrade: Option<PendingUpgrade>,

    /// The image that brokers run while spec.image is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,

    /// The keys of spec.config that the operator has set as dynamic defaults of the cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dynamic_config: Vec<String>,

    /// The largest size that a claim outside the pools has asked for and got. spec.storage.size can't go below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub storage_size: Option<String>,

    /// How many brokers exist, leaving ones included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker_count: Option<i32>,

    /// How many of them are ready, such as 3/4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_brokers: Option<String>,

    /// The label selector of the broker pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,

    /// The pools that have brokers. One that leaves the spec keeps its shape until they are drained.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub pools: Vec<Pool>,

    /// A row for each broker.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub brokers: Vec<BrokerStatus>,
}

/// One thing that plans make use of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CapabilityStatus {
    /// Moves, Elections, Throttles, Sizes, DiskSpace, Isr or TopicConfigs.
    pub name: String,
    /// Whether the cluster has it.
    pub available: bool,
    /// What follows if it doesn't.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// One broker's load.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrokerStatus {
    /// The broker's id.
    pub id: i32,
    /// Its rack, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rack: Option<String>,
    /// The node that it runs on, or last ran on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its pool, if it is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(flatten)]
    pub load: BrokerLoad,
    /// Its leader imbalance, which leaderRebalance.imbalancePercent limits.
    pub imbalance_percent: i32,
}

/// What one broker carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrokerLoad {
    /// How many replicas it holds.
    pub replicas: i64,
    /// How many partitions it leads.
    pub leaders: i64,
    /// The size of its replicas.
    pub bytes: i64,
    /// What is written to its replicas.
    #[serde(default)]
    pub bytes_in_per_second: i64,
    /// What producers send it.
    #[serde(default)]
    pub leader_bytes_in_per_second: i64,
    /// What consumer groups read from it.
    #[serde(default)]
    pub leader_bytes_out_per_second: i64,
}
