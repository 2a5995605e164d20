//! Listeners and their connections.

mod connection;
mod handshake;
mod hang_up;
mod http;
mod http_listener;
mod listener;
mod requests;
mod standing;

pub use hang_up::hang_up_on_clients;
pub use http::serve_http;
pub use listener::{accept_forever, bind};
