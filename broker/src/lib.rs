//! A replicated log that speaks Kafka's protocol.

mod access;
mod broker;
mod call;
mod clock;
pub mod control;
pub mod data_dir;
mod disk;
mod groups;
mod handlers;
mod http;
mod maintenance;
mod memory;
mod metrics;
mod net;
mod producer_ids;
mod raft;
mod replicas;
mod server;
pub mod settings;
mod shards;
mod transactions;

pub use raft::recover_quorum;
pub use server::run;
