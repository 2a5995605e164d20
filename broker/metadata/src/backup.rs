//! What a backup keeps of the metadata, and the steps by which a new cluster takes it in.

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::access::Access;
use crate::config::Overrides;
use crate::lost_records::LOST_RECORDS;
use crate::{ClusterState, ConfigOwner, Topic, TopicId};

/// A restore that is under way. Clients are kept out until it has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    /// The id of the cluster whose backup it is.
    pub source: String,
    /// The name of this cluster's own copy of the manifest, once all its objects are copied.
    pub manifest: Option<String>,
}

/// Each may be repeated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestoreStep {
    /// Names the manifest, unless one is named.
    Choose(String),
    Settings(SavedSettings),
    Topics(Vec<SavedTopic>),
    End,
}

/// All of a cluster's own that doesn't depend on its brokers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedSettings {
    pub(crate) configs: Overrides,
    pub(crate) access: Arc<Access>,
    pub(crate) next_producer_id: i64,
    pub(crate) group_configs: OrdMap<String, Arc<Overrides>>,
}

/// A topic without its placement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedTopic {
    pub id: TopicId,
    pub name: String,
    pub partitions: usize,
    /// No batch of any partition has a later one.
    pub leader_epoch: i32,
    pub(crate) replication_factor: usize,
    pub(crate) configs: Overrides,
}

impl ClusterState {
    pub fn saved_settings(&self) -> SavedSettings {
        SavedSettings {
            configs: lasting(self.overrides(ConfigOwner::Cluster)),
            access: self.access().clone(),
            next_producer_id: self.next_producer_id(),
            group_configs: self.stored().level_2.group_overrides.clone(),
        }
    }

    /// The value of `lost.records`, until a person has accepted the loss.
    pub fn lost_records(&self) -> Option<&str> {
        self.overrides(ConfigOwner::Cluster).get(LOST_RECORDS).map(String::as_str)
    }
}

impl Topic {
    pub fn saved(&self, leader_epoch: i32) -> SavedTopic {
        let factors = self.partitions().map(|(_, it)| it.replicas.len() - it.removing.len());
        SavedTopic {
            id: self.id,
            name: self.name.to_string(),
            partitions: self.partition_count(),
            leader_epoch,
            replication_factor: factors.max().unwrap_or(1),
            configs: lasting(self.overrides()),
        }
    }
}

/// Throttles and losses belong to brokers that a restored cluster doesn't have.
fn lasting(configs: &Overrides) -> Overrides {
    let mut configs = configs.clone();
    configs.retain(|name, _| name != LOST_RECORDS && !name.contains(".replication.throttled."));
    configs
}
