//! Where replicas should be, which steps come next, and whether a broker may stop.
//!
//! Nothing here does I/O or reads a clock. [`decide`] is the way in.

pub mod backups;
pub mod balance;
mod capabilities;
mod desired;
pub mod disks;
mod engine;
#[cfg(feature = "crds")]
mod from_spec;
mod gate;
pub mod healing;
mod health;
mod hidden;
mod holding;
mod leader_policy;
pub mod lost_quorum;
mod observed;
pub mod pods;
mod rates;
mod read_rates;
mod record;
mod report;
mod safety;
pub mod snapshot;
mod step;
mod words;

pub use capabilities::{Capabilities, Capability, Service};
pub use desired::{Balance, Desired, LeaderRebalance, Mode, Plan, Topic, Upkeep};
pub use engine::{Decision, GRACE, Memory, decide};
pub use gate::{Gate, Quorum, Voter, may_stop};
pub use health::{BrokerHealth, Health, Verdict, health};
pub use hidden::{hidden_from_drain, hidden_topics};
pub use holding::Holding;
pub use leader_policy::LeaderPolicy;
pub use observed::{
    BROKER_NODE, DISK_MOVE_RATE, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS,
    LEADER_THROTTLED_RATE, LEADER_THROTTLED_REPLICAS, MIN_INSYNC_REPLICAS, Observed,
    REMOTE_SEGMENTS_TOPIC, RemoteStatus, Throttle, TopicSettings, UNREADABLE_RATE,
};
pub use rates::WriteRates;
pub use read_rates::ReadRates;
pub use record::Record;
pub use report::{BrokerChange, Counts, Event, MoveReport, PlanReport, RateLimiter, Reason, State};
pub use safety::Safety;
pub use snapshot::{Broker, BrokerId, Disk, FutureReplica, Partition, PartitionKey, Snapshot};
pub use step::{Failure, FailureKind, Step, TopicLayout};
pub use words::count;
