//! Write rates, from the growth of offsets and sizes between observations.

use std::{
    collections::HashMap,
    ops::Range,
    time::{Duration, Instant},
};

use crate::{PartitionKey, Snapshot};

/// How far back the average reaches. Long enough that a burst doesn't move replicas.
pub(crate) const HORIZON: Duration = Duration::from_secs(300);

/// Each partition's write rate, averaged over the last few minutes.
#[derive(Debug, Default)]
pub struct WriteRates(HashMap<PartitionKey, RateSample>);

#[derive(Debug)]
struct RateSample {
    at: Instant,
    end_offset: i64,
    size_bytes: u64,
    record_bytes: f64,
    /// The seconds that `rate` is an average of, up to the horizon.
    span: f64,
    rate: f64,
}

impl WriteRates {
    /// Takes in the offsets that each partition's leader holds, with the sizes in `snapshot`.
    pub fn sample(
        &mut self,
        snapshot: &Snapshot,
        offsets: impl IntoIterator<Item = (PartitionKey, Range<i64>)>,
        now: Instant,
    ) {
        self.0.retain(|key, _| snapshot.partition(&key.topic, key.partition).is_some());
        for (key, held) in offsets {
            let Some(partition) = snapshot.partition(&key.topic, key.partition) else { continue };
            let size_bytes = partition.size_bytes;
            let record_bytes = size_bytes as f64 / (held.end - held.start).max(1) as f64;
            let (end_offset, span, rate) = (held.end, 0.0, 0.0);
            let mut next = RateSample { at: now, end_offset, size_bytes, record_bytes, span, rate };
            // Offsets fall only when the topic has been made again.
            if let Some(last) = self.0.get(&key).filter(|last| last.end_offset <= held.end) {
                let seconds = now.saturating_duration_since(last.at).as_secs_f64();
                if seconds == 0.0 {
                    continue;
                }
                // Retention hides growth from sizes, and compaction makes records look small.
                let records = (held.end - last.end_offset) as f64;
                let by_offsets = records * record_bytes;
                let by_size = size_bytes.saturating_sub(last.size_bytes) as f64;
                let bytes = if records == 0.0 { 0.0 } else { by_offsets.max(by_size) };
                let span = last.span + seconds;
                next.rate = (last.rate * last.span + bytes) / span;
                next.span = span.min(HORIZON.as_secs_f64());
            }
            self.0.insert(key, next);
        }
    }

    /// The mean size of the records that a partition holds.
    pub(crate) fn record_bytes(&self, key: &PartitionKey) -> f64 {
        self.0.get(key).map_or(0.0, |sample| sample.record_bytes)
    }

    /// The bytes of a partition's records from `offset` on, at its last sample.
    pub fn bytes_from(&self, key: &PartitionKey, offset: i64) -> Option<u64> {
        let sample = self.0.get(key)?;
        Some(((sample.end_offset - offset).max(0) as f64 * sample.record_bytes) as u64)
    }

    /// Writes the rates into a sorted snapshot.
    pub fn fill(&self, snapshot: &mut Snapshot) {
        for (key, reading) in self.0.iter().filter(|(_, reading)| reading.rate >= 0.5) {
            if let Some(at) = snapshot.position(&key.topic, key.partition) {
                snapshot.partitions[at].bytes_in_per_second = reading.rate.round() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Partition;

    /// The rate after samples ten seconds apart, each of a size and the offsets held.
    fn rate(samples: impl IntoIterator<Item = (u64, Range<i64>)>) -> u64 {
        let (mut rates, mut now) = (WriteRates::default(), Instant::now());
        let mut snapshot = Snapshot::default();
        for (size_bytes, held) in samples {
            snapshot.partitions = vec![Partition { size_bytes, ..Partition::default() }];
            rates.sample(&snapshot, [(snapshot.partitions[0].key(), held)], now);
            now += Duration::from_secs(10);
        }
        rates.fill(&mut snapshot);
        snapshot.partitions[0].bytes_in_per_second
    }

    #[test]
    fn growth_is_seen_through_retention_and_compaction() {
        assert_eq!(rate([(1000, 0..10), (2000, 0..20)]), 100);
        assert_eq!(rate([(1000, 0..10), (1000, 10..20)]), 100);
        assert_eq!(rate([(1000, 0..9000), (2000, 0..9010)]), 100);
    }

    #[test]
    fn a_new_leaders_larger_log_or_a_new_topic_is_not_a_write() {
        assert_eq!(rate([(1000, 0..10), (5000, 0..10)]), 0);
        assert_eq!(rate([(1000, 0..10), (2000, 0..20), (100, 0..1)]), 0);
    }

    #[test]
    fn a_burst_barely_moves_a_long_average() {
        let steady = (0..60).map(|n| (n as u64 * 1000, 0..n * 10));
        let rate = rate(steady.chain([(69_000, 0..690)]));
        assert!((101..140).contains(&rate), "{rate}");
    }
}
