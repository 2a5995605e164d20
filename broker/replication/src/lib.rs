//! One partition's leader and follower state.
//!
//! A [`Replica`] owns a log, and does no other I/O: messages and the time are arguments. Whoever
//! drives it must:
//!
//! 1. pass it each newer placement of its partition, by [`Replica::place`];
//! 2. carry a follower's [`Position`] to the leader's [`Replica::acknowledge`] and
//!    [`Replica::serve`], and the [`LeaderResponse`] back to [`Replica::accept`]. Both may be lost,
//!    repeated or reordered, but a position must be sent again if it changed or got no answer;
//! 3. call [`Replica::poll`] by [`Replica::next_poll_ms`], and send its result to the controller;
//! 4. call [`Replica::review_isr`] when a broker has become active;
//! 5. run the log's flush job while [`Replica::wants_flush`];
//! 6. answer a write only once [`Replica::outcome`] has a result for it;
//! 7. after each [`Replica::accept`] and [`Replica::place`], report what [`Replica::take_lost`] gives;
//! 8. for a tiered log that it leads: [`Replica::set_remote`] to what the catalog says, and
//!    [`Replica::offer_history`] while [`Replica::wants_history`].

mod leader;
mod log_config;
mod progress;
mod protocol;
mod replica;

pub use log_config::log_config;
pub use protocol::{Instruction, LeaderOffsets, LeaderResponse, Position};
pub use replica::{
    Acks, Consumed, Follower, Isolation, MarkerOrigin, Now, PendingWrite, Remote, Replica,
    ReplicaRole, ReplicaStatus, Served, VerificationGuard, WriteError,
};
