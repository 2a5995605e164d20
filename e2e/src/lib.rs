//! The test ground: real broker processes, Apache Kafka, stock clients and a real Kubernetes.
//!
//! It runs the programs in `target/`, so build them first. A test is an `async fn` that returns
//! `anyhow::Result<()>`; `tests/brokers/lifecycle.rs` shows the shape.

mod authority;
mod cgroup;
mod cleanup;
pub mod client;
mod cluster;
mod disk;
mod feed;
mod history;
mod issuer;
mod java;
mod kube;
pub mod metrics;
mod paths;
mod port;
mod process;
mod skip;
mod stock;
mod store;
mod transactions;
mod wait;
mod writer;

pub use rustix::process::Signal;

pub use crate::authority::{Authority, Certified};
pub use crate::cgroup::Cgroup;
pub use crate::client::{Client, Partition, kafka_error, values};
pub use crate::cluster::{
    ADMIN_PASSWORD, Broker, BrokerId, Cluster, ClusterBuilder, Flavor, KafkaRelease,
};
pub use crate::disk::{Disk, Snapshot};
pub use crate::history::{Entry, History};
pub use crate::issuer::MockIssuer;
pub use crate::java::{kafka_tool, kafka_tool_command};
pub use crate::kube::Kube;
pub use crate::paths::{binary, last_release, repo_path, tool};
pub use crate::port::Port;
pub use crate::process::{Output, Process, run};
pub use crate::skip::skip;
pub use crate::stock::{StockClient, java_connects, read_topic, word_count};
pub use crate::store::{Minio, StoreProxy, Weather};
pub use crate::transactions::{Outcome, TransactionHistory, Transactor};
pub use crate::wait::{PATIENCE, eventually, eventually_within};
pub use crate::writer::Writer;
