//! The one RPC layer between brokers: for Raft, the controller, replication, repair, transactions and
//! the lag of groups.
//!
//! Every connection opens in the same way. A handshake agrees on a version and proves the cluster
//! secret, and each side then says who it is in a [`Hello`]. After that it carries the numbered calls
//! of one [`Rpc`] or, for replication, a stream of its own frames.

mod handshake;
mod links;
mod message;
mod peers;
mod previous_release;
mod rpc;
#[cfg(test)]
mod tests;

pub use handshake::{Channel, HandshakeError, PeerSecurity, PeerTls, TlsStage, classify};
pub use links::Links;
pub use message::{decode, receive, send};
pub use peers::{HELLO_TIMEOUT, Hello, Inbound, PeerId, Peers};
pub use rpc::{CallError, Rpc, RpcConnection};
