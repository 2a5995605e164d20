//! One uploaded object: blocks of whole batches, and then a footer that describes them.
//!
//! A block is read in one request. It ends with its aborted transactions, and has a checksum of its
//! own, since a batch's leaves out its offset and its leader epoch.

use std::fmt;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use evenkeel_log::batch::{Batch, NO_TIMESTAMP, batches};
use evenkeel_log::{AbortedTransaction, BatchError, Slice, TimedOffset};
use serde::{Deserialize, Serialize};

use crate::buffers::Buffer;
use crate::encoding::{self, Unreadable};
use crate::{Key, Store, StoreError};

/// Names one attempt to upload. Later attempts on a partition have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentId {
    /// That of the leader's claim.
    pub term: u64,
    pub serial: u64,
    /// Random, so that no key is used twice even if the catalog has forgotten a claim.
    pub nonce: u32,
}

impl SegmentId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('-').map(|it| u64::from_str_radix(it, 16).ok());
        let (term, serial) = (numbers.next()??, numbers.next()??);
        Some(Self { term, serial, nonce: numbers.next()??.try_into().ok()? })
    }
}

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:08x}-{:08x}", self.term, self.serial, self.nonce)
    }
}

/// What the catalog and the footer say of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub id: SegmentId,
    /// The segment that holds the offset before its first.
    pub previous: Option<SegmentId>,
    pub base_offset: i64,
    /// Retention counts from this if no record has a timestamp.
    pub written_ms: i64,
    /// Each leader epoch of its batches, with its first offset here.
    pub epochs: Vec<(i32, i64)>,
    /// Never empty.
    pub blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub end_offset: i64,
    pub max_timestamp: i64,
    pub batch_bytes: u32,
    pub(crate) aborted_bytes: u32,
    pub(crate) crc: u32,
}

impl Block {
    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.batch_bytes) + u64::from(self.aborted_bytes)
    }
}

impl Segment {
    pub fn end_offset(&self) -> i64 {
        self.blocks.last().map_or(self.base_offset, |block| block.end_offset)
    }

    /// The size of its batches.
    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| u64::from(block.batch_bytes)).sum()
    }

    /// The time that its age counts from.
    pub(crate) fn newest_ms(&self) -> i64 {
        let newest = self.blocks.iter().map(|block| block.max_timestamp).max();
        newest.filter(|&ms| ms >= 0).unwrap_or(self.written_ms)
    }

    /// Each leader epoch, with its offsets here.
    pub(crate) fn epoch_ranges(&self) -> impl Iterator<Item = (i32, Range<i64>)> {
        let ends = self.epochs.iter().skip(1).map(|it| it.1).chain([self.end_offset()]);
        self.epochs.iter().zip(ends).map(|(&(epoch, start), end)| (epoch, start..end))
    }

    /// Downloads a block of the object at `key`, and checks it.
    pub async fn read(
        &self,
        store: &Store,
        key: &Key,
        index: usize,
    ) -> Result<Records, StoreError> {
        let (block, start) =
            (self.blocks[index], self.blocks[..index].iter().map(Block::bytes).sum());
        let bytes = store.get_range(key, start..start + block.bytes()).await?;
        Records::check(&block, bytes).ok_or_else(|| store.unreadable(key, Unreadable::Damaged))
    }
}

/// The local batches that make one block, with the aborted transactions that overlap them.
pub struct BlockSource {
    pub slice: Slice,
    pub aborted: Vec<AbortedTransaction>,
}

/// An object that is ready to be sent.
pub struct Upload {
    pub segment: Segment,
    pub parts: Vec<Bytes>,
    /// Whether compaction has removed any record of its offsets.
    pub has_gaps: bool,
}

impl Upload {
    /// Reads and checks the batches, which follow each other from `base_offset`. It blocks on the disk.
    pub fn read(
        (id, previous): (SegmentId, Option<SegmentId>),
        base_offset: i64,
        sources: &[BlockSource],
        written_ms: i64,
    ) -> io::Result<Self> {
        let (epochs, blocks, mut parts) = <(Vec<_>, Vec<_>, Vec<Bytes>)>::default();
        let mut segment = Segment { id, previous, base_offset, written_ms, epochs, blocks };
        let mut records = 0;
        for BlockSource { slice, aborted } in sources {
            let aborted = encoding::plain(aborted);
            let mut buffer = Buffer::new(slice.len + aborted.len());
            let bytes = buffer.bytes_mut();
            slice.read_checked(&mut bytes[..slice.len])?;
            bytes[slice.len..].copy_from_slice(&aborted);
            let mut max_timestamp = NO_TIMESTAMP;
            for Batch { header, .. } in batches(&bytes[..slice.len]).flatten() {
                max_timestamp = max_timestamp.max(header.max_timestamp());
                let start = header.base_offset().max(base_offset);
                records += i64::from(header.record_count()) - (start - header.base_offset());
                if segment.epochs.last().is_none_or(|last| last.0 < header.leader_epoch()) {
                    segment.epochs.push((header.leader_epoch(), start));
                }
            }
            segment.blocks.push(Block {
                end_offset: slice.next_offset,
                max_timestamp,
                batch_bytes: slice.len as u32,
                aborted_bytes: aborted.len() as u32,
                crc: crc_fast::crc32_iscsi(bytes),
            });
            parts.push(buffer.freeze());
        }
        parts.push(encoding::seal(&segment).into());
        Ok(Self { has_gaps: records < segment.end_offset() - base_offset, segment, parts })
    }
}

/// A block that has passed its check.
#[derive(Debug)]
pub struct Records {
    batches: Bytes,
    aborted: Vec<AbortedTransaction>,
    /// Where each batch ends, by offset and by position.
    ends: Vec<(i64, u32)>,
}

impl Records {
    fn check(block: &Block, mut bytes: Bytes) -> Option<Self> {
        if bytes.len() as u64 != block.bytes() || crc_fast::crc32_iscsi(&bytes) != block.crc {
            return None;
        }
        let aborted = postcard::from_bytes(&bytes.split_off(block.batch_bytes as usize)).ok()?;
        let ends = batches(&bytes).flatten().scan(0, |position, Batch { header, .. }| {
            *position += header.size() as u32;
            Some((header.end_offset(), *position))
        });
        Some(Self { ends: ends.collect(), batches: bytes, aborted })
    }

    /// Whole batches from the one that holds the first of `offsets` to the last that ends within them,
    /// and where to read next. They fit in `max_bytes`, but for a first one with `at_least_one`.
    pub fn batches(
        &self,
        offsets: Range<i64>,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<(&[u8], i64)> {
        let first = self.ends.partition_point(|&(end, _)| end <= offsets.start);
        let start = self.ends[..first].last().map_or(0, |it| it.1 as usize);
        let within = &self.ends[first..];
        let within = &within[..within.partition_point(|&(end, _)| end <= offsets.end)];
        let fitting = within.partition_point(|it| it.1 as usize - start <= max_bytes);
        let &(next_offset, end) = within.get(fitting.max(at_least_one.into()).checked_sub(1)?)?;
        Some((&self.batches[start..end as usize], next_offset))
    }

    /// The aborted transactions that overlap these offsets, by first offset.
    pub fn aborted(&self, offsets: Range<i64>) -> Vec<AbortedTransaction> {
        let overlaps = |it: &&AbortedTransaction| {
            it.first_offset < offsets.end && it.marker_offset >= offsets.start
        };
        self.aborted.iter().filter(overlaps).copied().collect()
    }

    /// The first record within `offsets` that reaches `timestamp`; with `highest`, the first of those
    /// that have the highest.
    pub fn find_time(
        &self,
        offsets: Range<i64>,
        mut timestamp: i64,
        highest: bool,
    ) -> Result<Option<TimedOffset>, BatchError> {
        let mut found = None;
        for batch in batches(&self.batches).flatten() {
            if batch.header.max_timestamp() < timestamp {
                continue;
            }
            let (mut records, leader_epoch) = (batch.records()?, batch.header.leader_epoch());
            while let Some(record) = records.next_record()? {
                if record.timestamp >= timestamp && offsets.contains(&record.offset) {
                    let (offset, at) = (record.offset, record.timestamp);
                    found = Some(TimedOffset { offset, timestamp: at, leader_epoch });
                    match at.checked_add(1).filter(|_| highest) {
                        Some(later) => timestamp = later,
                        None => return Ok(found),
                    }
                }
            }
        }
        Ok(found)
    }
}
