//! The machine under a broker: its sockets, clocks and threads.
//!
//! They are the operating system's, unless the code runs inside [`simulate`]. A broker reaches them
//! through this crate alone, and its files through a `Disk`, so that a simulation can run it whole.
//! Tasks, timers and `tokio::time::Instant` need no such care: a simulation pauses the runtime.

#![allow(clippy::disallowed_methods, reason = "this is the crate that the others use instead")]

mod net;
mod overlap;
mod simulation;
mod threads;
mod time;

pub use net::{ListenSocket, Socket, connect};
pub use overlap::overlap;
pub use simulation::{Accepted, Delay, SimulatedHost, SimulatedSocket, simulate};
pub use threads::{
    ThreadPool, block_in_place, spawn_blocking, spawn_network_thread, spawn_thread, wait_for_disk,
};
pub use time::{Backoff, started, unix_ms};
