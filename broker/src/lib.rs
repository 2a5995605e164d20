//! A replicated log that speaks Kafka's protocol.
//!
//! `server` builds the parts of a broker, and hands each the others that it uses. Only requests see
//! the whole `Broker`. A test keeps these modules free of import cycles.

mod access;
mod broker;
mod call;
mod clock;
mod counts;
mod fetch_sessions;
mod groups;
mod handlers;
mod logging;
mod maintenance;
mod memory;
mod metrics;
mod net;
mod outgoing;
mod process;
mod replicas;
mod server;
mod settings;
mod shards;
mod tiering;
mod transactions;

pub use logging::start_logging;
pub use process::{recover_quorum, run};
pub use server::serve;
pub use settings::{Flags, Settings};
