//! The cluster's state, and the controller's decisions about it.
//!
//! The [`Controller`] turns [`Request`]s and the passing of time into [`Entry`]s. Raft orders
//! them, and every broker applies them to its own [`ClusterState`]. Applying decides nothing, so
//! brokers of different releases cannot come to different states.

pub mod access;
mod backup;
mod broker;
pub mod config;
mod controller;
mod deletions;
mod encoding;
mod error;
mod format;
mod lost_records;
mod partition;
mod record;
mod request;
mod revival;
mod state;
mod topic;
mod voters;

pub use backup::{Restore, RestoreStep, SavedSettings, SavedTopic};
pub use broker::{Address, BrokerInfo, DiskFault, DiskReport, Registration};
pub use config::{BrokerConfig, StaticConfig, TopicConfig};
pub use controller::{Controller, Notice, Output, RequestId};
pub use deletions::Fate;
pub use encoding::DecodeError;
pub use error::ApiError;
pub use evenkeel_placement::BrokerId;
pub use format::{FORMAT_FEATURE, FormatLevel, NEWEST_FORMAT_LEVEL, OLDEST_FORMAT_LEVEL};
pub use partition::{Partition, PartitionId, Wait};
pub use record::{Changes, ConfigOwner, Entry, MetadataRecord};
pub use request::*;
pub use state::{ClusterState, Stale};
pub use topic::{
    CONSUMER_OFFSETS_TOPIC, REMOTE_SEGMENTS_TOPIC, TRANSACTION_STATE_TOPIC, Topic,
    check_topic_name, is_internal_topic,
};
pub use voters::{Voter, VoterCandidate, choose_voters};

/// Names one registration of a broker. Later registrations have higher epochs.
pub type BrokerEpoch = i64;

/// Names a topic for its lifetime. A topic created again under the same name has another.
pub type TopicId = uuid::Uuid;

/// Names a data directory. It is random, so a wiped disk has a new one.
pub type DiskId = uuid::Uuid;
