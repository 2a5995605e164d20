//! The segments that a leader's log goes on from.
//!
//! After an unclean election the catalog has segments of more than one history. Two logs that have the
//! same leader epoch at an offset agree up to there, which picks one; each segment names the one before.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::{Block, Segment, SegmentId};

/// What of a leader's log decides its lineage.
#[derive(Clone, Debug)]
pub struct LocalLog<'a> {
    pub offsets: Range<i64>,
    /// Each leader epoch, with its first offset.
    pub epochs: &'a [(i32, i64)],
}

/// A topic's limits, over both tiers.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub ms: Option<i64>,
    pub bytes: Option<u64>,
}

/// The offsets `start..end`, each in exactly one segment. A segment counts up to where the next begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    start: i64,
    end: i64,
    segments: VecDeque<Arc<Segment>>,
    /// Those of other histories, which a replica that is away may bring back.
    abandoned: Vec<SegmentId>,
}

/// One block, and the offsets that are read from it.
#[derive(Clone, Debug)]
pub struct Place {
    pub segment: Arc<Segment>,
    pub index: usize,
    pub offsets: Range<i64>,
}

impl Place {
    pub fn block(&self) -> &Block {
        &self.segment.blocks[self.index]
    }
}

impl Lineage {
    /// The longest among `recorded` that `log` agrees with and reaches back to. With none, the partition
    /// starts where the log does. `start` must not be past the log's end.
    pub fn of(log: &LocalLog<'_>, start: i64, recorded: &[Arc<Segment>]) -> Self {
        let agreements = recorded.iter().filter_map(|it| Some((log.agrees_until(it)?, it.id)));
        let head = agreements.max().filter(|&(end, _)| end >= log.offsets.start && end > start);
        match head {
            Some((end, id)) => Self::ending_with(id, start..end, recorded),
            None => {
                let start = start.max(log.offsets.start);
                let abandoned = recorded.iter().map(|it| it.id).collect();
                Self { start, end: start, segments: VecDeque::new(), abandoned }
            }
        }
    }

    /// That of the latest upload, if `log` is only a beginning of it. Its leader loses nothing by going
    /// on from the end of that, where it would otherwise abandon committed records.
    pub fn ahead_of(log: &LocalLog<'_>, start: i64, recorded: &[Arc<Segment>]) -> Option<Self> {
        let latest = match recorded.iter().max_by_key(|it| it.id) {
            Some(last) => Self::ending_with(last.id, start..last.end_offset(), recorded),
            None => Self { start, end: start, segments: VecDeque::new(), abandoned: Vec::new() },
        };
        let end = log.offsets.end;
        let is_beginning = end <= latest.start
            || latest
                .with_ends(0)
                .any(|(it, used)| end <= used && log.agrees_until(it) == Some(end));
        (end < latest.end && is_beginning).then_some(latest)
    }

    fn ending_with(last: SegmentId, offsets: Range<i64>, recorded: &[Arc<Segment>]) -> Self {
        let mut others = BTreeMap::from_iter(recorded.iter().map(|it| (it.id, it)));
        let (mut segments, mut next, mut start) = (VecDeque::new(), Some(last), offsets.end);
        while start > offsets.start
            && let Some(segment) = next.and_then(|id| others.remove(&id))
        {
            (next, start) = (segment.previous, segment.base_offset.max(offsets.start));
            segments.push_front(segment.clone());
        }
        Self { start, end: offsets.end, segments, abandoned: others.into_keys().collect() }
    }

    /// Its start is the partition's.
    pub fn offsets(&self) -> Range<i64> {
        self.start..self.end
    }

    /// The segment that holds the last offset below `end`.
    pub fn last_below(&self, end: i64) -> Option<SegmentId> {
        let count = self.segments.partition_point(|segment| segment.base_offset < end);
        Some(self.segments[count.checked_sub(1)?].id).filter(|_| end > self.start)
    }

    pub fn abandoned(&self) -> &[SegmentId] {
        &self.abandoned
    }

    pub fn forget_abandoned(&mut self) {
        self.abandoned.clear();
    }

    /// Each leader epoch, with its first offset in a segment.
    pub fn epochs(&self) -> Vec<(i32, i64)> {
        let mut epochs = Vec::new();
        for (segment, end) in self.with_ends(0) {
            epochs.extend(segment.epochs.iter().filter(|&&(_, start)| start < end));
        }
        epochs.dedup_by_key(|&mut (epoch, _)| epoch);
        epochs
    }

    /// The size of its blocks.
    pub fn bytes(&self) -> u64 {
        self.with_ends(0).map(|(segment, end)| used_bytes(segment, end)).sum()
    }

    /// Takes in an upload that began at its end. The start may have passed some of it since, or all.
    pub fn push(&mut self, segment: Arc<Segment>) {
        if segment.end_offset() > self.start {
            assert_eq!(segment.base_offset.max(self.start), self.end, "an upload leaves no gap");
            self.end = segment.end_offset();
            self.segments.push_back(segment);
        }
    }

    /// It may pass the end, if records are deleted before they are uploaded.
    pub fn advance_start(&mut self, start: i64) {
        let passed = self.with_ends(0).take_while(|&(_, end)| end <= start).count();
        // The rest of one that counted only in part belongs to another history.
        let others = self.segments.drain(..passed).filter(|it| it.end_offset() > start);
        self.abandoned.extend(others.map(|it| it.id));
        (self.start, self.end) = (self.start.max(start), self.end.max(start));
    }

    /// Where it starts without the segments that pass a limit. `local_bytes` is the size of the records
    /// past its end, so that those which both tiers have count once.
    pub fn retained_from(&self, retention: Retention, local_bytes: u64, now_ms: i64) -> i64 {
        let mut size = retention.bytes.map(|_| self.bytes() + local_bytes);
        let expired = self.with_ends(0).take_while(|&(segment, end)| {
            size = size.map(|size| size - used_bytes(segment, end));
            retention.ms.is_some_and(|limit| now_ms.saturating_sub(segment.newest_ms()) > limit)
                || size.is_some() && size >= retention.bytes
        });
        expired.last().map_or(self.start, |(_, end)| end)
    }

    /// The blocks that hold `offsets`, in order.
    pub fn places(&self, offsets: Range<i64>) -> impl Iterator<Item = Place> {
        let (from, below) = (offsets.start.max(self.start), offsets.end);
        let first = self.segments.partition_point(|it| it.base_offset <= from).saturating_sub(1);
        let blocks = self.with_ends(first).flat_map(move |(segment, end)| {
            let starts = [segment.base_offset]
                .into_iter()
                .chain(segment.blocks.iter().map(|it| it.end_offset));
            starts.zip(&segment.blocks).enumerate().map(move |(index, (start, block))| {
                (segment, index, start.max(from)..block.end_offset.min(end))
            })
        });
        let used = blocks.filter(|(.., offsets)| !offsets.is_empty());
        used.take_while(move |(.., offsets)| offsets.start < below).map(
            move |(segment, index, offsets)| Place {
                segment: segment.clone(),
                index,
                offsets: offsets.start..offsets.end.min(below),
            },
        )
    }

    fn with_ends(&self, first: usize) -> impl Iterator<Item = (&Arc<Segment>, i64)> {
        let ends = self.segments.range(first..).skip(1).map(|next| next.base_offset);
        self.segments.range(first..).zip(ends.chain([self.end]))
    }
}

fn used_bytes(segment: &Segment, end: i64) -> u64 {
    let used = segment.blocks.partition_point(|block| block.end_offset < end) + 1;
    segment.blocks.iter().take(used).map(|block| u64::from(block.batch_bytes)).sum()
}

impl LocalLog<'_> {
    /// The furthest offset within `segment` up to which it has this log's records.
    fn agrees_until(&self, segment: &Segment) -> Option<i64> {
        let shared = segment.epoch_ranges().filter_map(|(epoch, offsets)| {
            let at = self.epochs.binary_search_by_key(&epoch, |it| it.0).ok()?;
            let own_end = self.epochs.get(at + 1).map_or(self.offsets.end, |next| next.1);
            Some(offsets.end.min(own_end))
                .filter(|&end| end > offsets.start && end >= self.epochs[at].1)
        });
        // A log that has lost its checkpoint knows nothing of what came before its files.
        let start = self.offsets.start;
        let knows_no_better = self.epochs.first().is_none_or(|first| first.1 >= start);
        let adjoins =
            knows_no_better && segment.base_offset < start && start <= segment.end_offset();
        shared.max().or(adjoins.then_some(start))
    }
}

#[cfg(test)]
mod tests;
