//! The record of every partition's uploads and start, in one partition of `__remote_segments`.
//!
//! A leader claims a partition before it changes anything, which fences all earlier claims. Within a
//! claim, uploads are recorded in the order of their ids. So an object that has been passed over can
//! never be recorded, and is known to be garbage without any clock.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use evenkeel_coordinator::{Context, KeyValue, Machine, Malformed, Outbox};
use evenkeel_metadata::PartitionId;
use serde::{Deserialize, Serialize};

use crate::encoding::plain;
use crate::{Segment, SegmentId};

/// Many changes of the metadata share one look for deleted topics.
const REVIEW_DELAY_MS: u64 = 1000;
/// The metadata may forget a deletion sooner than a store that is down lets its objects go.
const DELETION_REMEMBERED_MS: i64 = 30 * 24 * 3_600_000;
const RECORDS_PER_BATCH: usize = 1000;
const KEY_VERSION: u8 = 0;

/// What a leader is told when it has claimed a partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub term: u64,
    pub start: i64,
    pub segments: Vec<Arc<Segment>>,
}

/// Another claim has taken the place of the caller's. It has this leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the leader of epoch {0} has claimed the partition")]
pub struct Fenced(pub i32);

/// What a leader records. The default changes nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    pub add: Vec<Arc<Segment>>,
    /// No upload of this claim up to this serial will be recorded later.
    pub serial: u64,
    /// Segments that end by it are dropped.
    pub start: Option<i64>,
    pub drop: Vec<SegmentId>,
}

#[derive(Default)]
pub struct Catalog {
    partitions: BTreeMap<PartitionId, Entry>,
    review_at_ms: Option<u64>,
    outbox: Outbox<Infallible>,
}

#[derive(Default)]
struct Entry {
    head: Head,
    segments: BTreeMap<SegmentId, Arc<Segment>>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Head {
    leader_epoch: i32,
    term: u64,
    serial: u64,
    start: i64,
    deleted_ms: Option<i64>,
}

impl Entry {
    fn has_passed(&self, id: SegmentId) -> bool {
        (id.term, id.serial) <= (self.head.term, self.head.serial)
    }
}

impl Catalog {
    /// `overrides` is a later epoch that the leader has found to be of forgotten metadata.
    pub fn claim(
        &mut self,
        partition: PartitionId,
        leader_epoch: i32,
        overrides: Option<i32>,
    ) -> Result<Claim, Fenced> {
        let Entry { head, segments } = self.partitions.entry(partition).or_default();
        let is_outranked = leader_epoch < head.leader_epoch && overrides != Some(head.leader_epoch);
        if is_outranked || head.deleted_ms.is_some() {
            return Err(Fenced(head.leader_epoch));
        }
        // A restored partition begins in a later epoch, and so above the terms of its source.
        let term = (head.term + 1).max((leader_epoch as u64) << u32::BITS);
        *head = Head { leader_epoch, term, serial: 0, ..*head };
        self.outbox.write(vec![record(partition, None, Some(&*head))]);
        Ok(Claim { term, start: head.start, segments: segments.values().cloned().collect() })
    }

    pub fn change(
        &mut self,
        partition: PartitionId,
        term: u64,
        change: Change,
    ) -> Result<(), Fenced> {
        let entry = self.partitions.get_mut(&partition).ok_or(Fenced(-1))?;
        if term != entry.head.term || entry.head.deleted_ms.is_some() {
            return Err(Fenced(entry.head.leader_epoch));
        }
        let Change { mut add, serial, start, drop } = change;
        add.retain(|it| !entry.segments.contains_key(&it.id));
        if add.iter().any(|it| it.id.term == term && entry.has_passed(it.id)) {
            return Err(Fenced(entry.head.leader_epoch));
        }
        let Entry { head, segments } = entry;
        (head.serial, head.start) = (head.serial.max(serial), start.unwrap_or(head.start));
        let mut records = Vec::new();
        for segment in add.into_iter().filter(|it| it.end_offset() > head.start) {
            records.push(record(partition, Some(segment.id), Some(&segment)));
            segments.insert(segment.id, segment);
        }
        // After the additions and before the drops, so that any beginning of these records is safe.
        records.push(record(partition, None, Some(&*head)));
        if start.is_some() || !drop.is_empty() {
            let dropped = segments
                .extract_if(.., |id, it| it.end_offset() <= head.start || drop.contains(id));
            records.extend(dropped.map(|(id, _)| record(partition, Some(id), None::<()>)));
        }
        self.write(records);
        Ok(())
    }

    /// Those of a partition's objects that are not recorded, and never will be.
    pub fn unused(
        &self,
        cx: Context<'_>,
        partition: PartitionId,
        mut ids: Vec<SegmentId>,
    ) -> Vec<SegmentId> {
        if !cx.topics.has_deleted(partition.topic) {
            let entry = self.partitions.get(&partition);
            ids.retain(|&id| {
                entry.is_some_and(|entry| {
                    entry.head.deleted_ms.is_some()
                        || entry.has_passed(id) && !entry.segments.contains_key(&id)
                })
            });
        }
        ids
    }

    /// The newest of the segments up to `last` that are still needed, and are not among `listed`.
    pub fn missing(
        &self,
        partition: PartitionId,
        last: SegmentId,
        listed: &BTreeSet<SegmentId>,
    ) -> Option<Arc<Segment>> {
        let segments = &self.partitions.get(&partition)?.segments;
        let mut chain =
            std::iter::successors(segments.get(&last), |it| segments.get(&it.previous?));
        chain.find(|it| !listed.contains(&it.id)).cloned()
    }

    /// A topic that the metadata merely lacks keeps its segments: the metadata may be an older copy.
    fn drop_deleted_topics(&mut self, cx: Context<'_>) {
        let mut records = Vec::new();
        self.partitions.retain(|&partition, Entry { head, segments }| match head.deleted_ms {
            Some(ms)
                if cx.unix_ms.saturating_sub(ms) > DELETION_REMEMBERED_MS
                    && segments.is_empty() =>
            {
                records.push(record(partition, None, None::<()>));
                false
            }
            None if !cx.topics.has_deleted(partition.topic) => true,
            deleted_ms => {
                if deleted_ms.is_none() {
                    head.deleted_ms = Some(cx.unix_ms);
                    records.push(record(partition, None, Some(&*head)));
                }
                let dropped = std::mem::take(segments).into_keys();
                records.extend(dropped.map(|id| record(partition, Some(id), None::<()>)));
                true
            }
        });
        self.write(records);
    }

    fn write(&mut self, records: Vec<KeyValue>) {
        records.chunks(RECORDS_PER_BATCH).for_each(|batch| self.outbox.write(batch.to_vec()));
    }
}

fn record(
    partition: PartitionId,
    id: Option<SegmentId>,
    value: Option<impl Serialize>,
) -> KeyValue {
    KeyValue { key: plain(&(KEY_VERSION, partition, id)), value: value.as_ref().map(plain) }
}

impl Machine for Catalog {
    type Reply = Infallible;
    type Effect = Infallible;

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let malformed = |_| Malformed("it is not one of the catalog's");
        let (KEY_VERSION, partition, id) = postcard::from_bytes(key).map_err(malformed)? else {
            return Err(Malformed("its key has an unknown version"));
        };
        let entry = self.partitions.entry(partition).or_default();
        match (id, value) {
            (Some(id), Some(value)) => {
                entry.segments.insert(id, postcard::from_bytes(value).map_err(malformed)?);
            }
            (Some(id), None) => drop(entry.segments.remove(&id)),
            (None, Some(value)) => entry.head = postcard::from_bytes(value).map_err(malformed)?,
            (None, None) => drop(self.partitions.remove(&partition)),
        }
        Ok(())
    }

    fn start(&mut self, cx: Context<'_>) {
        self.drop_deleted_topics(cx);
    }

    fn handle_metadata(&mut self, cx: Context<'_>) {
        self.review_at_ms.get_or_insert(cx.monotonic_ms + REVIEW_DELAY_MS);
    }

    fn handle_timeouts(&mut self, cx: Context<'_>) {
        self.review_at_ms = None;
        self.drop_deleted_topics(cx);
    }

    fn next_timeout_ms(&self) -> Option<u64> {
        self.review_at_ms
    }

    fn outbox(&mut self) -> &mut Outbox<Infallible> {
        &mut self.outbox
    }
}

#[cfg(test)]
mod tests;
