//! The time, in the forms that replicas take it.

use std::time::Duration;

use evenkeel_replication::Now;
use tokio::time::Instant;

pub fn now() -> Now {
    let monotonic_ms = evenkeel_host::started().elapsed().as_millis() as u64;
    Now { monotonic_ms, unix_ms: evenkeel_host::unix_ms() }
}

/// The instant at which [`Now::monotonic_ms`] has this value.
pub fn instant_at(monotonic_ms: u64) -> Instant {
    evenkeel_host::started() + Duration::from_millis(monotonic_ms)
}

/// The end of a timeout that a client gave in milliseconds. A negative one has ended.
pub fn deadline_after(timeout_ms: i32) -> Instant {
    Instant::now() + Duration::from_millis(timeout_ms.max(0) as u64)
}
