//! Kafka's rules for first placement and leader imbalance.
//!
//! The controller and the operator's planner both use these, so they agree on where a new
//! partition goes and on when a broker leads too much or too little.

mod first;
mod imbalance;

pub use first::{Candidate, Location, NotEnoughBrokers, extend, place};
pub use imbalance::{Imbalance, imbalance};

/// A broker's `node.id`.
pub type BrokerId = i32;
