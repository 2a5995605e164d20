//! Listeners and client connections.

mod connection;
mod handshake;
mod listener;
mod login;
mod outgoing;
mod requests;

pub use listener::{accept_forever, bind};
pub use login::Logins;
pub use outgoing::Outgoing;
pub use requests::MemoryBudget;
