//! The metadata quorum.
//!
//! `raft` is openraft with our files, connections and failure detector. `control` stands on it: it
//! bootstraps or joins a cluster, registers this broker, and drives the controller while this broker
//! leads Raft. The rest of the broker sees only [`Control`].

mod control;
mod raft;

pub use control::{Control, ControlConfig, LogReports, Unavailable, Update};
pub use raft::{MemberStatus, QuorumStatus, recover_quorum, recover_quorum_once};
