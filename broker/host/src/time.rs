//! Clocks, and the pauses between retries.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, timeout};

use crate::simulation::simulated;

/// An instant early in this process's life, from which monotonic milliseconds are counted.
pub fn started() -> Instant {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    simulated(|host| host.started()).unwrap_or_else(|| *STARTED)
}

/// The wall clock, which may step either way.
pub fn unix_ms() -> i64 {
    simulated(|host| host.unix_ms())
        .unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64)
}

/// Pauses that double, up to a limit.
pub struct Backoff {
    policy: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let policy = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        let policy = policy.without_max_times();
        Self { policy, pauses: policy.build() }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().expect("the policy sets no number of retries")
    }

    /// Goes back to the first pause.
    pub fn reset(&mut self) {
        self.pauses = self.policy.build();
    }

    /// Waits out the next pause. If `news` comes first, the pauses start over.
    pub async fn wait_unless(&mut self, news: impl Future) {
        if timeout(self.next_pause(), news).await.is_ok() {
            self.reset();
        }
    }
}
