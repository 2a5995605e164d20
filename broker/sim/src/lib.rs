//! The broker's metadata, replication and log code on a faulty network and disk.
//!
//! The controller, the replicas, the logs and the transaction coordinator are the real ones.
//! Around them, sockets become messages that can be held, dropped and reordered, disks can lose
//! power, and Raft is reduced to what it promises: one order of entries, which grows only under a
//! leader that reaches a majority. Everything follows from one seed.

mod chaos;
mod checker;
mod clients;
mod disk;
mod ledger;
mod message;
mod network;
mod process;
mod quorum;
mod transactions;
mod world;

pub use chaos::{Summary, run_seed};
pub use evenkeel_coordinator::transactions::Protocol;
pub use message::{Envelope, Message};
pub use transactions::{Ask, Call, Talk};
pub use world::{Setup, Violation, World};
