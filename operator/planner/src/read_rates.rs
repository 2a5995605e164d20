//! Read rates, from the growth of groups' committed offsets between observations.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use crate::{PartitionKey, Snapshot, WriteRates, rates::HORIZON};

/// How fast each group reads each partition, averaged over the last few minutes.
#[derive(Debug, Default)]
pub struct ReadRates {
    groups: HashMap<String, BTreeMap<PartitionKey, Progress>>,
    /// The sum over the groups, in bytes a second.
    totals: HashMap<PartitionKey, f64>,
}

#[derive(Debug)]
struct Progress {
    at: Instant,
    offset: i64,
    /// The seconds that `bytes_per_second` is an average of, up to the horizon.
    span: f64,
    bytes_per_second: f64,
}

impl ReadRates {
    /// Consumers commit every five seconds by default, so a shorter span would be mostly noise.
    pub const LEAST_SPAN: Duration = Duration::from_secs(15);

    /// Takes in groups' committed offsets. A group that is missing keeps its rates for a while,
    /// since its coordinator may be moving.
    pub fn sample(
        &mut self,
        groups: impl IntoIterator<Item = (String, BTreeMap<PartitionKey, i64>)>,
        writes: &WriteRates,
        now: Instant,
    ) {
        for (group, offsets) in groups {
            let known = self.groups.entry(group).or_default();
            for (key, offset) in offsets {
                let mut next = Progress { at: now, offset, span: 0.0, bytes_per_second: 0.0 };
                if let Some(last) = known.get(&key) {
                    let seconds = now.saturating_duration_since(last.at).as_secs_f64();
                    // An offset that falls was reset, and nothing was read.
                    let records = offset.saturating_sub(last.offset).max(0) as f64;
                    let bytes = records * writes.record_bytes(&key);
                    let span = (last.span + seconds).max(f64::MIN_POSITIVE);
                    next.bytes_per_second = (last.bytes_per_second * last.span + bytes) / span;
                    next.span = span.min(HORIZON.as_secs_f64());
                }
                known.insert(key, next);
            }
        }
        self.totals.clear();
        self.groups.retain(|_, known| {
            known.retain(|_, progress| now.saturating_duration_since(progress.at) < HORIZON);
            for (key, progress) in known.iter() {
                if progress.span >= Self::LEAST_SPAN.as_secs_f64() {
                    *self.totals.entry(key.clone()).or_default() += progress.bytes_per_second;
                }
            }
            !known.is_empty()
        });
    }

    /// Writes the rates into a sorted snapshot.
    pub fn fill(&self, snapshot: &mut Snapshot) {
        for (key, rate) in &self.totals {
            if let Some(at) = snapshot.position(&key.topic, key.partition) {
                snapshot.partitions[at].bytes_out_per_second = rate.round() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Partition;

    /// The rate after samples `apart` seconds apart, each of some groups' offsets. A record has 100 bytes.
    fn rate(apart: u64, samples: &[&[(&str, i64)]]) -> u64 {
        let partition = Partition { size_bytes: 100_000, ..Partition::default() };
        let key = partition.key();
        let mut snapshot = Snapshot { brokers: Vec::new(), partitions: vec![partition] };
        let (mut writes, mut reads, mut now) =
            (WriteRates::default(), ReadRates::default(), Instant::now());
        writes.sample(&snapshot, [(key.clone(), 0..1000)], now);
        for sample in samples {
            let groups =
                sample.iter().map(|&(group, at)| (group.into(), [(key.clone(), at)].into()));
            reads.sample(groups, &writes, now);
            now += Duration::from_secs(apart);
        }
        reads.fill(&mut snapshot);
        snapshot.partitions[0].bytes_out_per_second
    }

    #[test]
    fn groups_add_up_and_a_first_commit_or_a_reset_is_not_a_read() {
        assert_eq!(rate(20, &[&[("a", 0), ("b", 50)], &[("a", 20), ("b", 90)]]), 300);
        assert_eq!(rate(20, &[&[("a", 0)], &[("a", 20), ("b", 900)]]), 100);
        assert_eq!(rate(20, &[&[("a", 900)], &[("a", 0)]]), 0);
    }

    #[test]
    fn a_short_span_gives_no_rate() {
        assert_eq!(rate(2, &[&[("a", 0)], &[("a", 20)]]), 0);
    }

    #[test]
    fn a_missing_group_keeps_its_rate_for_some_minutes() {
        assert_eq!(rate(100, &[&[("a", 0)], &[("a", 100)], &[], &[]]), 100);
        assert_eq!(rate(100, &[&[("a", 0)], &[("a", 100)], &[], &[], &[]]), 0);
    }
}
