//! Where replicas should be, which steps come next, and whether a broker may stop.

pub mod balance;
pub mod snapshot;

pub use snapshot::{Broker, BrokerId, Partition, PartitionKey, Snapshot};
