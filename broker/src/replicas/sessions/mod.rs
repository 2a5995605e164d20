//! Replication sessions: each carries all partitions that one broker copies from another, in one
//! class of connection.

mod backlog;
mod follower;
mod in_flight;
mod leader;
mod messages;
mod window;

pub(super) use follower::{ConnectionClass, FollowerSession};
pub use leader::serve_follower;
