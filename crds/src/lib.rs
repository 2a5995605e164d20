//! The KafkaCluster and PartitionPlan resources.
//!
//! Doc comments on the resources' fields are what `kubectl explain` prints. The YAML beside this
//! crate and in the chart is generated from the types: `UPDATE_CRDS=1 cargo test -p evenkeel-crds`.

// Clippy takes two printer columns of one type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

pub mod bytes;
mod cluster;
mod cluster_status;
pub mod condition;
mod config;
mod data_loss;
mod healing;
mod plan;
mod plan_status;
mod pool;
mod schema;
mod security;
mod tiered_storage;
mod undo;
mod upgrade;
pub mod yaml;

pub use bytes::Throttle;
pub use cluster::{
    Attach, BalanceMode, ClusterBalance, KafkaCluster, KafkaClusterSpec, LeaderRebalance, Moves,
    Storage,
};
pub use cluster_status::{BrokerLoad, BrokerStatus, CapabilityStatus, KafkaClusterStatus};
pub use config::{Config, ConfigValue, OWNED_SETTINGS};
pub use data_loss::{ACCEPT_DATA_LOSS, DataLoss, LostQuorum};
pub use healing::{Healing, HealingPhase, HealingStatus};
pub use plan::{
    ANY_LOG_DIR, LogDir, MAX_PARTITIONS, MAX_PATH, MAX_REPLICAS, PartitionPlan, PartitionPlanSpec,
    Placement, PlanBalance, PlanMode, TopicSpec, TopicState, plain_path,
};
pub use plan_status::{
    BrokerPreview, MoveStatus, PartitionCounts, PartitionPlanStatus, PlanProblem, PlanSummary,
};
pub use pool::{Pool, PoolStorage};
pub use security::{Auth, ClientCertificates, Expose, Oidc, Quotas, ServiceType, Tls, User};
pub use tiered_storage::TieredStorage;
pub use undo::UndoRecord;
pub use upgrade::{Finalize, PendingUpgrade, Upgrade};
