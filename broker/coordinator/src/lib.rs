//! Coordinators: state machines that each live on one partition of an internal topic.
//!
//! Nothing here reads a clock or does I/O. [`Machine`] lists the duties of whoever drives one.

mod codec;
pub mod groups;
mod machine;
#[cfg(test)]
mod testing;
pub mod transactions;

pub use codec::Malformed;
pub use machine::{
    Context, KeyValue, Machine, Outbox, Producer, Viewer, WaiterId, WriteBatch, partition_for,
};
