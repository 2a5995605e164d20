//! Listeners and client connections.

mod connection;
mod handshake;
mod http_listener;
mod listener;
mod outgoing;
mod requests;

pub use http_listener::HttpListener;
pub use listener::{accept_forever, bind};
pub use outgoing::Outgoing;
