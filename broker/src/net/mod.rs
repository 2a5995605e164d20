//! Listeners and client connections.

mod connection;
mod handshake;
mod hang_up;
mod http_listener;
mod listener;
mod outgoing;
mod requests;

pub use hang_up::hang_up_on_clients;
pub use http_listener::HttpListener;
pub use listener::{accept_forever, bind};
pub use outgoing::Outgoing;
