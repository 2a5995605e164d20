//! Runs KafkaClusters on Kubernetes, and keeps their replicas and leaders where PartitionPlans say.
//!
//! [`watch`] keeps a copy of both resources and wakes a cluster's worker when one of them changes.
//! Each worker runs passes over its one cluster, so that no cluster waits for another.

pub mod cache;
mod cluster;
pub mod conditions;
pub mod context;
pub mod events;
pub mod http;
pub mod lease;
pub mod metrics;
pub mod owned;
pub mod plan;
pub mod watch;
mod worker;
