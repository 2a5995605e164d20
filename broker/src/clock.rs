//! The time, in the forms that replicas take it.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use evenkeel_replication::Now;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Now {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Now {
        monotonic_ms: ORIGIN.elapsed().as_millis() as u64,
        unix_ms: since_1970.as_millis() as i64,
    }
}

/// The instant at which [`Now::monotonic_ms`] has this value.
pub fn instant_at(monotonic_ms: u64) -> tokio::time::Instant {
    (*ORIGIN + Duration::from_millis(monotonic_ms)).into()
}

/// The end of a timeout that a client gave in milliseconds. A negative one has ended.
pub fn deadline_after(timeout_ms: i32) -> tokio::time::Instant {
    tokio::time::Instant::now() + Duration::from_millis(timeout_ms.max(0) as u64)
}
