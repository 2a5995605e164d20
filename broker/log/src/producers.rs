//! The state of a log's idempotent and transactional producers (KIP-98), derived from its batches.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::AppendError;
use crate::batch::{Header, Marker};

/// As many as a producer may have in flight to one broker.
const BATCHES_IN_FLIGHT: usize = 5;
/// The most batches kept for one producer. [`BATCHES_IN_FLIGHT`] are kept for each leader epoch,
/// since a client may write to a new leader before it retries what the old one never answered.
const REMEMBERED_BATCHES: usize = 10 * BATCHES_IN_FLIGHT;
/// How long batches of earlier leader epochs are kept. It outlasts clients' delivery timeouts.
const LATE_RETRY_MS: i64 = 15 * 60 * 1000;

/// A producer's state on one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerInfo {
    pub id: i64,
    pub epoch: i16,
    /// -1 if it has written nothing in this epoch.
    pub last_sequence: i32,
    pub last_timestamp: i64,
    /// Of its last marker, or -1.
    pub coordinator_epoch: i32,
    /// Where its open transaction starts.
    pub transaction_start: Option<i64>,
    /// The offset of its last marker. If this changed while a write was being verified with the
    /// coordinator, the transaction that was verified has ended.
    pub last_marker_offset: Option<i64>,
}

/// A transaction whose records `read_committed` consumers must skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
    /// Every transaction that ended later began at or after this.
    pub(crate) stable_offset: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    by_id: BTreeMap<i64, Producer>,
    /// The producer of each open transaction, by its first offset.
    open: BTreeMap<i64, i64>,
    /// Ended transactions whose markers may not be replicated yet, in the order of those. Each holds
    /// its marker's offset and the first offset that was unstable just before.
    ending: VecDeque<(i64, i64)>,
    /// A time by this broker's clock, and where the log ended then.
    #[serde(skip)]
    milestone: Option<(i64, i64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    /// `None` accepts any.
    next_sequence: Option<i32>,
    batches: Vec<RecentBatch>,
    /// No batch below this is a retry's original: after an abort, a client may use the same
    /// sequence numbers for new records.
    aborted_below: i64,
    last_timestamp: i64,
    /// By this broker's clock, because a record's timestamp may be anything. `None` if its last
    /// batch was replayed or caught up on, until [`Producers::expire`] dates it.
    last_seen_ms: Option<i64>,
    transaction_start: Option<i64>,
    /// Its offset and coordinator epoch.
    last_marker: Option<(i64, i32)>,
}

/// A batch that a retry may repeat.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RecentBatch {
    base_sequence: i32,
    pub last_offset_delta: i32,
    pub base_offset: i64,
    pub max_timestamp: i64,
}

impl Producers {
    /// Whether the leader may append a batch; `Some` if it already has.
    pub fn check(
        &self,
        header: Header<'_>,
        marker: Option<Marker>,
        never_written: bool,
    ) -> Result<Option<RecentBatch>, AppendError> {
        let (epoch, sequence) = (header.producer_epoch(), header.base_sequence());
        let expect = |expected: Option<i32>| match expected {
            Some(expected) if sequence >= 0 && sequence != expected => {
                Err(AppendError::OutOfOrderSequence { expected, got: sequence })
            }
            _ => Ok(None),
        };
        if header.producer_id() < 0 {
            return Ok(None);
        }
        let Some(producer) = self.by_id.get(&header.producer_id()) else {
            // An unknown producer may have expired, so any sequence is accepted (KIP-360), unless
            // the log has never had a record.
            return expect(never_written.then_some(0));
        };
        if epoch < producer.epoch {
            return Err(AppendError::StaleProducerEpoch { current: producer.epoch, got: epoch });
        }
        if let (Some(marker), Some((_, current))) = (marker, producer.last_marker)
            && marker.coordinator_epoch < current
        {
            return Err(AppendError::StaleCoordinatorEpoch {
                current,
                got: marker.coordinator_epoch,
            });
        }
        let is_original = |batch: &&RecentBatch| {
            batch.base_offset >= producer.aborted_below
                && batch.base_sequence == sequence
                && batch.last_offset_delta == header.last_offset_delta()
        };
        if epoch == producer.epoch
            && producer.has_passed(sequence)
            && let Some(&batch) = producer.batches.iter().rfind(is_original)
        {
            return Ok(Some(batch));
        }
        if producer.transaction_start.is_some() && !header.is_transactional() {
            return Err(AppendError::TransactionOpen);
        }
        expect(if epoch > producer.epoch { Some(0) } else { producer.next_sequence })
    }

    /// Takes in a batch that is in the log, and returns the transaction that it aborted.
    /// Its leader epoch began at the offset `epoch_start`.
    pub fn apply(
        &mut self,
        header: Header<'_>,
        marker: Option<Marker>,
        epoch_start: i64,
        now_ms: Option<i64>,
    ) -> Option<AbortedTransaction> {
        let (id, epoch, offset) =
            (header.producer_id(), header.producer_epoch(), header.base_offset());
        if id < 0 {
            return None;
        }
        let producer =
            self.by_id.entry(id).or_insert_with(|| Producer { epoch, ..Producer::default() });
        if epoch > producer.epoch {
            (producer.epoch, producer.next_sequence) = (epoch, Some(0));
            producer.batches.clear();
        }
        (producer.last_timestamp, producer.last_seen_ms) = (header.max_timestamp(), now_ms);
        if !header.is_control() {
            producer.remember(header, epoch_start);
            if header.is_transactional() && producer.transaction_start.is_none() {
                producer.transaction_start = Some(offset);
                self.open.insert(offset, id);
            }
            return None;
        }
        let marker = marker?;
        producer.last_marker = Some((offset, marker.coordinator_epoch));
        if !marker.commit {
            producer.aborted_below = offset;
        }
        let first_offset = producer.transaction_start.take()?;
        debug_assert_eq!(self.open.get(&first_offset), Some(&id));
        self.ending.push_back((offset, self.first_open().unwrap_or(first_offset)));
        self.open.remove(&first_offset);
        let stable_offset = self.first_open().unwrap_or(header.end_offset());
        let aborted = AbortedTransaction {
            producer_id: id,
            first_offset,
            marker_offset: offset,
            stable_offset,
        };
        (!marker.commit).then_some(aborted)
    }

    fn first_open(&self) -> Option<i64> {
        self.open.first_key_value().map(|(&offset, _)| offset)
    }

    /// A transaction is decided only once its marker is below the high watermark.
    pub fn first_unstable_offset(&self, high_watermark: i64) -> Option<i64> {
        let replicated = self.ending.partition_point(|&(marker, _)| marker < high_watermark);
        self.ending.get(replicated).map(|&(_, unstable)| unstable).or_else(|| self.first_open())
    }

    pub fn forget_decided(&mut self, high_watermark: i64) {
        let replicated = self.ending.partition_point(|&(marker, _)| marker < high_watermark);
        self.ending.drain(..replicated);
        self.ending.shrink_to_fit();
    }

    /// Forgets idle producers. Returns whether a checkpoint should follow.
    pub fn expire(&mut self, now_ms: i64, idle_ms: i64) -> bool {
        // A busy producer may write old timestamps, so each is left time for its retries.
        let earliest_ms = now_ms.saturating_sub(idle_ms - LATE_RETRY_MS.min(idle_ms / 4));
        let (before, mut dated) = (self.by_id.len(), false);
        self.by_id.retain(|_, producer| {
            dated |= producer.last_seen_ms.is_none();
            let last_seen_ms =
                *producer.last_seen_ms.get_or_insert(match producer.last_timestamp {
                    ..0 => now_ms,
                    timestamp => timestamp.max(earliest_ms).min(now_ms),
                });
            producer.transaction_start.is_some() || now_ms.saturating_sub(last_seen_ms) < idle_ms
        });
        dated || self.by_id.len() < before
    }

    /// Forgets the batches of earlier leader epochs that are too old to be retried.
    pub fn forget_old_batches(&mut self, now_ms: i64, log_end: i64) {
        let (then_ms, end_then) = *self.milestone.get_or_insert((now_ms, log_end));
        if now_ms.saturating_sub(then_ms) < LATE_RETRY_MS {
            return;
        }
        self.milestone = Some((now_ms, log_end));
        for Producer { batches, .. } in self.by_id.values_mut() {
            let old = batches.partition_point(|batch| batch.base_offset < end_then);
            batches.drain(..old.min(batches.len().saturating_sub(BATCHES_IN_FLIGHT)));
            batches.shrink_to_fit();
        }
    }

    /// The base offsets of the batches that a new replica needs in order to learn this state.
    pub fn anchors(&self) -> impl Iterator<Item = i64> {
        self.by_id.values().flat_map(|producer| {
            let last_marker = producer.last_marker.map(|(offset, _)| offset);
            producer.batches.iter().map(|batch| batch.base_offset).chain(last_marker)
        })
    }

    pub fn get(&self, id: i64) -> Option<ProducerInfo> {
        self.by_id.get(&id).map(|producer| producer.info(id))
    }

    pub fn iter(&self) -> impl Iterator<Item = ProducerInfo> {
        self.by_id.iter().map(|(&id, producer)| producer.info(id))
    }
}

impl Producer {
    /// Sequences wrap, so one that is due or still ahead may also be that of a batch from long ago.
    fn has_passed(&self, sequence: i32) -> bool {
        let behind = self.next_sequence.map(|next| next.wrapping_sub(sequence) & i32::MAX);
        behind.is_some_and(|behind| (1..=i32::MAX / 2).contains(&behind))
    }

    fn remember(&mut self, header: Header<'_>, epoch_start: i64) {
        let (base_sequence, last_offset_delta) =
            (header.base_sequence(), header.last_offset_delta());
        if base_sequence < 0 {
            return;
        }
        let earlier = self.batches.partition_point(|batch| batch.base_offset < epoch_start);
        if self.batches.len() - earlier >= BATCHES_IN_FLIGHT {
            self.batches.remove(earlier);
        } else if self.batches.len() >= REMEMBERED_BATCHES {
            self.batches.remove(0);
        }
        let (base_offset, max_timestamp) = (header.base_offset(), header.max_timestamp());
        self.batches.reserve_exact(1);
        self.batches.push(RecentBatch {
            base_sequence,
            last_offset_delta,
            base_offset,
            max_timestamp,
        });
        self.next_sequence =
            Some(base_sequence.wrapping_add(last_offset_delta).wrapping_add(1) & i32::MAX);
    }

    fn info(&self, id: i64) -> ProducerInfo {
        let last_sequence = match self.next_sequence {
            Some(0) if !self.batches.is_empty() => i32::MAX,
            next => next.unwrap_or(0) - 1,
        };
        ProducerInfo {
            id,
            epoch: self.epoch,
            last_sequence,
            last_timestamp: self.last_timestamp,
            coordinator_epoch: self.last_marker.map_or(-1, |(_, epoch)| epoch),
            transaction_start: self.transaction_start,
            last_marker_offset: self.last_marker.map(|(offset, _)| offset),
        }
    }
}
