//! A replicated log that speaks Kafka's protocol.

pub mod control;
pub mod data_dir;
mod raft;
mod server;
pub mod settings;

pub use raft::recover_quorum;
pub use server::run;
