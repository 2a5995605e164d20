//! Holding clients to their byte rates. A request is served at once, and paid for by waiting after.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::access::Quota;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep_until};

/// A client that has been quiet may use this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);
/// A longer debt is forgiven: `throttle_time_ms` could not state it.
const MAX_DEBT: Duration = Duration::from_millis(i32::MAX as u64);

/// What the clients that share a quota have used.
struct Bucket {
    bytes_per_second: u64,
    /// When everything so far, and a burst besides, will have been paid for.
    full_at: Mutex<Instant>,
}

impl Bucket {
    /// Takes `bytes`, and returns how long it is until the bucket is out of debt.
    fn take(&self, bytes: usize, now: Instant) -> Duration {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.max(1) as f64);
        let mut full_at = self.full_at.lock();
        let used = (full_at.saturating_duration_since(now) + cost).min(MAX_DEBT);
        *full_at = now + used;
        used.saturating_sub(BURST)
    }
}

/// This broker's buckets. A quota with another rate has another, so a raise ends old debts.
#[derive(Default)]
pub(super) struct Buckets {
    /// Client ids are long and a stranger's choice, so only their keyed hashes are kept.
    hasher: RandomState,
    table: Mutex<FxHashMap<u64, Arc<Bucket>>>,
}

impl Buckets {
    /// A connection's meter for this quota: `old`, if that is for the same one.
    pub fn meter(&self, quota: Quota<'_>, old: Option<Arc<Meter>>) -> Arc<Meter> {
        let (key, now) = (self.hasher.hash_one(quota), Instant::now());
        let mut table = self.table.lock();
        if table.len() == table.capacity() {
            table.retain(|_, it| Arc::strong_count(it) > 1 || *it.full_at.lock() > now);
            // So that the next sweep is as far off as this one was costly.
            let kept = table.len();
            table.reserve(kept);
        }
        let bucket = table.entry(key).or_insert_with(|| {
            Arc::new(Bucket { bytes_per_second: quota.bytes_per_second, full_at: Mutex::new(now) })
        });
        old.filter(|old| Arc::ptr_eq(&old.bucket, bucket)).unwrap_or_else(|| {
            Arc::new(Meter { bucket: bucket.clone(), muted_until: Mutex::default() })
        })
    }
}

/// One connection's use of a quota.
pub struct Meter {
    bucket: Arc<Bucket>,
    /// `None` until its first charge.
    muted_until: Mutex<Option<Instant>>,
}

impl Meter {
    /// Counts `bytes`, mutes the connection if they were too many, and gives `throttle_time_ms`.
    pub fn charge(&self, bytes: usize) -> i32 {
        let now = Instant::now();
        let debt = self.bucket.take(bytes, now);
        *self.muted_until.lock() = Some(now + debt);
        debt.as_millis() as i32
    }

    /// Makes a new connection wait out the debts of earlier ones.
    pub async fn await_first_turn(&self) {
        let now = Instant::now();
        if self.muted_until().is_none() {
            sleep_until(now + self.bucket.take(0, now)).await;
        }
    }

    /// The most that one answer should hold, so that records flow evenly.
    pub fn burst_bytes(&self) -> usize {
        (self.bucket.bytes_per_second as f64 * BURST.as_secs_f64()) as usize
    }

    pub(super) fn muted_until(&self) -> Option<Instant> {
        *self.muted_until.lock()
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_metadata::access::Traffic;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn quota(client_id: &str, bytes_per_second: u64) -> Quota<'_> {
        Quota {
            traffic: Traffic::Produce,
            user: None,
            client_id: Some(client_id),
            bytes_per_second,
        }
    }

    #[test]
    fn clients_that_wait_as_told_share_the_rate_between_them() {
        let (start, mut random) = (Instant::now(), StdRng::seed_from_u64(1));
        let bucket = Bucket { bytes_per_second: 10_000, full_at: Mutex::new(start) };
        // An hour of quiet earns no more than a second of it.
        let begin = start + Duration::from_secs(3600);
        let mut clients = [(begin, 0); 3];
        for _ in 0..3000 {
            let (free_at, sent) = clients.iter_mut().min().unwrap();
            let bytes = random.random_range(1..2000);
            *free_at += bucket.take(bytes, *free_at);
            *sent += bytes;
        }
        let seconds = (clients.iter().max().unwrap().0 - begin + BURST).as_secs_f64();
        let total = clients.iter().map(|(_, sent)| *sent as f64).sum::<f64>();
        assert!((total / seconds - 10_000.0).abs() < 1.0, "{total} bytes in {seconds} s");
        assert!(clients.iter().all(|(_, sent)| *sent as f64 > total * 0.3), "{clients:?}");
    }

    #[test]
    fn a_debt_outlives_its_connection_and_idle_buckets_do_not_pile_up() {
        let buckets = Buckets::default();
        assert!(buckets.meter(quota("a", 1), None).charge(usize::MAX >> 20) > 1_000_000);
        for n in 0..1000 {
            buckets.meter(quota(&n.to_string(), 1), None);
        }
        assert!(buckets.table.lock().len() < 10);
        assert!(buckets.meter(quota("a", 1), None).charge(0) > 1_000_000);
        assert_eq!(buckets.meter(quota("a", 2), None).charge(0), 0);
    }
}
