//! Listeners and client connections.

mod connection;
mod handshake;
mod listener;
mod outgoing;
mod requests;

pub use listener::{accept_forever, bind};
pub use outgoing::Outgoing;
pub use requests::MemoryBudget;
