//! A broker's budget for copying replicas, in one direction (KIP-73).

use std::time::Duration;

use tokio::time::Instant;

/// A transfer takes at least this much of a second's budget. Writes may queue behind it.
const LEAST_CHUNK_SECONDS: f64 = 0.002;
/// Transfers grow while the copy falls short of its rate, as over a long round trip, and take this
/// long to double. So a link or disk that suddenly fills slows the copy at once, and builds no queue.
const DOUBLING_SECONDS: f64 = 1.5;
/// Credit makes up for late wake-ups and long round trips.
const MOST_CREDIT_SECONDS: f64 = 0.05;

/// Bytes may go while nothing is owed. A batch is never split, so a transfer may overdraw; later
/// ones wait until time has paid that back, which keeps the average at the rate.
#[derive(Debug)]
pub struct Throttle {
    bytes_per_second: Option<u64>,
    /// Negative when in credit.
    owed_bytes: f64,
    settled_at: Instant,
    chunk_seconds: f64,
    charged_at: Instant,
}

/// When the next throttled transfer may start, and how large it may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Allowance {
    pub wait: Duration,
    pub max_bytes: usize,
}

impl Throttle {
    /// Without a limit.
    pub fn new(now: Instant) -> Self {
        Self {
            bytes_per_second: None,
            owed_bytes: 0.0,
            settled_at: now,
            chunk_seconds: LEAST_CHUNK_SECONDS,
            charged_at: now,
        }
    }

    pub fn set_rate(&mut self, bytes_per_second: Option<u64>, now: Instant) {
        self.settle(now);
        self.bytes_per_second = bytes_per_second.map(|rate| rate.max(1));
    }

    /// `None` if there is no limit.
    pub fn allowance(&mut self, now: Instant) -> Option<Allowance> {
        self.settle(now);
        let rate = self.bytes_per_second? as f64;
        Some(Allowance {
            wait: Duration::from_secs_f64(self.owed_bytes.max(0.0) / rate),
            max_bytes: ((rate * self.chunk_seconds) as usize).max(1),
        })
    }

    pub fn charge(&mut self, bytes: usize, now: Instant) {
        self.settle(now);
        let pause = now.saturating_duration_since(std::mem::replace(&mut self.charged_at, now));
        let growth = (pause.as_secs_f64().min(MOST_CREDIT_SECONDS) / DOUBLING_SECONDS).exp2();
        let chunk_bytes = self.bytes_per_second.unwrap_or(0) as f64 * self.chunk_seconds;
        self.chunk_seconds *= if -self.owed_bytes > chunk_bytes { growth } else { 1.0 / growth };
        self.chunk_seconds = self.chunk_seconds.clamp(LEAST_CHUNK_SECONDS, MOST_CREDIT_SECONDS);
        self.owed_bytes += bytes as f64;
    }

    fn settle(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.settled_at).as_secs_f64();
        self.settled_at = self.settled_at.max(now);
        self.owed_bytes = match self.bytes_per_second {
            Some(rate) => {
                let most_credit = rate as f64 * MOST_CREDIT_SECONDS;
                (self.owed_bytes - elapsed * rate as f64).max(-most_credit)
            }
            None => 0.0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The average rate of a copy that always has more, in batches of one size.
    fn rate_reached(limit: u64, batch_bytes: usize, round_trip_ms: u64) -> f64 {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        throttle.set_rate(Some(limit), start);
        let (mut now, mut sent) = (start, 0);
        while now < start + Duration::from_secs(600) {
            let allowance = throttle.allowance(now).unwrap();
            now += allowance.wait + Duration::from_millis(round_trip_ms);
            let bytes = (allowance.max_bytes / batch_bytes).max(1) * batch_bytes;
            throttle.charge(bytes, now);
            sent += bytes;
        }
        sent as f64 / (now - start).as_secs_f64()
    }

    #[test]
    fn a_copy_runs_at_its_rate_whatever_the_batch_size_and_round_trip() {
        for (limit, batch_bytes, round_trip_ms) in [
            (100_000_000, 16_384, 2),
            (100_000_000, 16_384, 25),
            (1_000_000, 1_000_000, 2),
            (50_000, 700_000, 2),
        ] {
            let error = rate_reached(limit, batch_bytes, round_trip_ms) / limit as f64 - 1.0;
            assert!(error.abs() < 0.03, "{limit} B/s in batches of {batch_bytes}: off by {error}");
        }
    }

    #[test]
    fn transfers_grow_slowly_while_the_rate_is_not_reached_and_shrink_when_it_is() {
        let mut now = Instant::now();
        let mut throttle = Throttle::new(now);
        throttle.set_rate(Some(1_000_000), now);
        let mut size_after = |seconds: u64, link: f64| {
            let until = now + Duration::from_secs(seconds);
            while now < until {
                let Allowance { wait, max_bytes } = throttle.allowance(now).unwrap();
                now += wait + Duration::from_secs_f64(max_bytes as f64 / link);
                throttle.charge(max_bytes, now);
            }
            throttle.allowance(now).unwrap().max_bytes / 1000
        };
        let sizes =
            [size_after(5, 2e6), size_after(1, 5e5), size_after(9, 5e5), size_after(9, 2e6)];
        assert_eq!(sizes, [2, 3, 48, 2]);
    }

    #[test]
    fn a_long_rest_buys_no_burst() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        throttle.set_rate(Some(1000), start);
        let later = start + Duration::from_secs(3600);
        throttle.charge(1050, later);
        assert_eq!(throttle.allowance(later).unwrap().wait, Duration::from_secs(1));
    }

    #[test]
    fn raising_the_rate_shortens_the_wait_at_once() {
        let now = Instant::now();
        let mut throttle = Throttle::new(now);
        throttle.set_rate(Some(10), now);
        throttle.charge(1_000_000, now);
        throttle.set_rate(Some(1_000_000), now);
        assert_eq!(throttle.allowance(now).unwrap().wait, Duration::from_secs(1));
        throttle.set_rate(None, now);
        assert_eq!(throttle.allowance(now), None);
    }
}
