//! What one partition has committed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use evenkeel_host::unix_ms;

use crate::client::{Fetched, Record, TopicPartition};
use crate::network::HostId;

/// What a topic's configs promise.
#[derive(Clone, Copy, Debug)]
pub struct Promise {
    /// On how many disks an acknowledged record is synced. 0 with `write.caching`.
    pub durable_copies: usize,
    pub cleanup: Cleanup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    Never,
    Compact,
    Delete { retention_ms: i64, segment_ms: i64 },
}

pub struct Ledger {
    pub partition: TopicPartition,
    pub promise: Promise,
    /// More has gone wrong than the promise covers. From then on only healing is expected.
    pub is_excused: bool,
    /// A batch was damaged on purpose. If it had no other copy yet, its offsets become a gap.
    pub has_rotted: bool,
    /// The offsets that consumers were led past. None of them may ever be committed.
    gaps: BTreeSet<i64>,
    /// DeleteRecords has been sent for the offsets below this.
    pub deletable_below: i64,
    /// And has succeeded for those below this.
    pub deleted_below: i64,
    /// Every record that a producer was told of, or that a consumer was shown.
    committed: BTreeMap<i64, Record>,
    /// For each acknowledged offset: the record's timestamp, and the true time of the answer.
    acknowledged: BTreeMap<i64, (i64, i64)>,
    /// The greatest end offset that a leader has shown in each leader epoch.
    shown_ends: BTreeMap<i32, i64>,
}

impl Ledger {
    pub fn new(partition: TopicPartition, promise: Promise) -> Self {
        let (is_excused, deletable_below, committed, acknowledged, shown_ends) = Default::default();
        Self {
            partition,
            promise,
            is_excused,
            has_rotted: false,
            gaps: BTreeSet::new(),
            deletable_below,
            deleted_below: 0,
            committed,
            acknowledged,
            shown_ends,
        }
    }

    pub fn acknowledged(&self) -> usize {
        self.acknowledged.len()
    }

    pub(super) fn acknowledge(&mut self, offset: i64, records: &[Record], timestamp_ms: i64) {
        for (offset, record) in (offset..).zip(records) {
            self.commit(offset, record);
            self.acknowledged.insert(offset, (timestamp_ms, unix_ms()));
        }
    }

    pub(super) fn commit(&mut self, offset: i64, record: &Record) {
        assert!(
            !self.gaps.contains(&offset) || self.is_excused,
            "offset {offset} of {} was skipped, and is now committed as {record:?}",
            self.partition
        );
        let known = self.committed.entry(offset).or_insert_with(|| record.clone());
        assert!(
            known == record || self.is_excused,
            "offset {offset} of {} was committed as {known:?}, and now as {record:?}",
            self.partition
        );
    }

    /// The last acknowledged record, if it must be on the disks for good.
    pub(super) fn last_durable(&self) -> Option<(i64, &str)> {
        let is_due = self.promise.durable_copies > 0
            && self.promise.cleanup == Cleanup::Never
            && !self.is_excused;
        let (&offset, _) = self.acknowledged.last_key_value().filter(|_| is_due)?;
        Some((offset, self.committed[&offset].value.as_deref()?))
    }

    /// The least end offset that the leader of `epoch` may show from now on (KIP-207).
    pub fn least_end(&self, epoch: i32) -> i64 {
        let shown = self.shown_ends.range(..=epoch).map(|(_, end)| *end).max();
        shown.filter(|_| !self.is_excused).unwrap_or(0)
    }

    pub fn note_end(&mut self, epoch: i32, end: i64) {
        let known = self.shown_ends.entry(epoch).or_default();
        *known = end.max(*known);
    }

    /// Retention is not early: by every broker's clock, all below `start` has had its time.
    pub(super) fn check_not_early(&self, broker: HostId, start: i64, most_skew_ms: i64) {
        let partition = self.partition;
        let Cleanup::Delete { retention_ms, .. } = self.promise.cleanup else {
            return assert!(
                start == 0 || self.is_excused,
                "{partition} starts at {start} on broker {broker}"
            );
        };
        let expired = self.acknowledged.range(self.deletable_below.min(start)..start).next_back();
        if let Some((offset, (timestamp_ms, _))) = expired {
            let age_ms = unix_ms() - timestamp_ms;
            assert!(
                age_ms + most_skew_ms >= retention_ms,
                "broker {broker} deleted offset {offset} of {partition} at the age of {age_ms} ms"
            );
        }
    }

    /// Retention is not late: a log that starts at `start` holds nothing that was acknowledged
    /// longer ago than a segment stays open and is then kept, and `grace_ms`.
    pub fn check_not_late(&self, start: i64, grace_ms: i64) {
        if let Cleanup::Delete { retention_ms, segment_ms } = self.promise.cleanup
            && let Some((offset, (_, acknowledged_ms))) = self.acknowledged.range(start..).next()
        {
            let (age_ms, partition) = (unix_ms() - acknowledged_ms, self.partition);
            assert!(
                age_ms <= retention_ms + segment_ms + grace_ms,
                "{partition} still has offset {offset} at the age of {age_ms} ms"
            );
        }
    }

    /// A consumer that wanted `wanted` next was sent a batch with these offsets.
    pub fn check_next(&mut self, broker: HostId, wanted: i64, offsets: Range<i64>) {
        let mut skipped = wanted..offsets.start;
        let is_compacted = self.promise.cleanup == Cleanup::Compact;
        if !is_compacted && self.has_rotted {
            self.gaps.extend(skipped.clone());
        }
        let may_skip =
            is_compacted || self.has_rotted && !skipped.any(|it| self.committed.contains_key(&it));
        assert!(
            wanted < offsets.end && (offsets.start <= wanted || may_skip) || self.is_excused,
            "broker {broker} sent the offsets {offsets:?} of {} in the place of {wanted}",
            self.partition
        );
    }

    /// Checks all that a restored partition has. It must have what was acknowledged before `due_ms`.
    pub fn check_restored(&mut self, log: &Fetched, due_ms: i64) {
        // Markers of the restore's own may have taken later offsets.
        let end = match self.promise.cleanup {
            Cleanup::Compact => log.high_watermark,
            _ => log.records.last().map_or(log.log_start, |(offset, _)| offset + 1),
        };
        if let Some((offset, _)) = self.acknowledged.range(end..).find(|(_, (_, ms))| *ms < due_ms)
        {
            assert!(self.is_excused, "the backup lacks offset {offset} of {}", self.partition);
        }
        self.committed.split_off(&end);
        self.acknowledged.split_off(&end);
        self.gaps.split_off(&end);
        self.deleted_below = 0;
        self.check_replica(-1, log);
    }

    /// Checks all that a replica shows, once no write is under way.
    pub fn check_replica(&self, broker: HostId, log: &Fetched) {
        if self.is_excused {
            return;
        }
        let place = format!("{} on broker {broker}", self.partition);
        if self.promise.cleanup == Cleanup::Compact {
            let (found, due) =
                (table(log.records.iter().map(|it| &it.1)), table(self.committed.values()));
            for key in found.keys().chain(due.keys()) {
                let (found, due) = (found.get(key), due.get(key));
                assert!(due.is_some(), "the deleted key {key} has returned in {place}");
                assert!(found == due, "{key} is {found:?} in {place}, not {due:?}");
            }
            return;
        }
        assert!(log.log_start >= self.deleted_below, "deleted records are back in {place}");
        let held = BTreeSet::from_iter(log.records.iter().map(|(offset, _)| offset));
        for (offset, record) in self.committed.range(log.log_start..) {
            assert!(held.contains(offset), "{place} has lost offset {offset}, {record:?}");
        }
        let mut values = BTreeSet::new();
        for (offset, Record { value, .. }) in &log.records {
            assert!(
                values.insert(value),
                "{place} has {value:?} a second time, at offset {offset}"
            );
        }
    }
}

/// Each key's last value, without the keys that were deleted.
fn table<'a>(records: impl Iterator<Item = &'a Record>) -> BTreeMap<&'a str, &'a str> {
    let last = BTreeMap::from_iter(
        records.filter_map(|it| Some((it.key.as_deref()?, it.value.as_deref()))),
    );
    last.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}
