//! A loss of records, and how a person accepts it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The annotation of a KafkaCluster that accepts the loss with this id, and no other.
pub const ACCEPT_DATA_LOSS: &str = "evenkeel.dev/accept-data-loss";

/// What a cluster has lost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DataLoss {
    /// Random, and new whenever the loss changes. The annotation evenkeel.dev/accept-data-loss,
    /// set to this, accepts it.
    pub id: String,
    /// The cluster of which no claim is left. Accepting starts an empty one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The disks of most voters are gone. Accepting restarts every broker, and the cluster goes on
    /// from the newest metadata that survives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quorum: Option<LostQuorum>,
    /// Up to 2,000 partitions that have lost every replica that was in sync, as TOPIC-PARTITION.
    /// Accepting elects the most complete replica that runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<String>,
    /// The brokers' lost.records: TOPIC-PARTITION:OFFSET, from where committed records may be lost,
    /// and +N for those left out. Accepting clears them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<String>,
}

impl DataLoss {
    /// The most partitions that are listed. The rest are reported as the next loss.
    pub const MOST_PARTITIONS: usize = 2000;
}

/// A metadata quorum that can never have a majority again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LostQuorum {
    /// The brokers that voted.
    pub voters: Vec<i32>,
    /// The brokers whose disks are gone, voters or not.
    pub lost_brokers: Vec<i32>,
    /// The broker with the newest metadata.
    pub survivor: i32,
    /// The id of its disk.
    pub disk: String,
    /// The term of the last entry of that metadata.
    pub term: i64,
}
