//! Runs KafkaClusters on Kubernetes, and keeps their replicas and leaders where PartitionPlans say.
//!
//! [`watch`] keeps a copy of both resources and wakes a cluster's worker when one of them changes.
//! Each worker runs passes over its one cluster, so that no cluster waits for another.

mod cache;
mod cluster;
mod conditions;
pub mod context;
mod events;
pub mod http;
pub mod lease;
pub mod metrics;
mod owned;
mod plan;
pub mod watch;
mod worker;
