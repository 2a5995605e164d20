//! Consumers' reads of what only the store has. None waits under a lock, or holds up another partition.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use evenkeel_host::spawn_blocking;
use evenkeel_log::{Slice, TimedOffset};
use evenkeel_metadata::PartitionId;
use evenkeel_replication::Consumed;
use evenkeel_tier::{BlockCache, Lineage, Place, Records};
use kafka_protocol::ResponseError;
use tokio::sync::watch;
use tokio::time::timeout;

use super::Tiering;

/// Covers the time to a first byte from S3, at the speed of a fast consumer.
const READ_AHEAD_BYTES: u64 = 64 << 20;
const READ_AHEAD_BLOCKS: usize = 16;
/// Room in the cache may also come with time alone.
const ROOM_POLL: Duration = Duration::from_millis(500);

/// What a read of the store has come to.
pub enum RemoteRead {
    Done(Consumed),
    /// Ask again once [`Tiering::downloads`] fires.
    Pending,
    /// Compaction has left no record before this offset, which is local.
    Empty(i64),
}

impl Tiering {
    /// Fires when a read that was pending may no longer be.
    pub fn downloads(&self) -> Option<watch::Receiver<()>> {
        self.store.get().map(|(_, cache)| cache.changes())
    }

    /// Batches from `offset`, which is below the start of the leader's own log.
    pub fn read(
        &self,
        id: PartitionId,
        offset: i64,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<RemoteRead, ResponseError> {
        let look = |lineage: &Lineage| (lineage.offsets(), blocks_to_read(lineage, offset));
        let Some((offsets, places)) = self.leadership(id).and_then(|it| it.with_lineage(look))
        else {
            return Ok(RemoteRead::Pending);
        };
        if offset < offsets.start {
            return Err(ResponseError::OffsetOutOfRange);
        }
        let cache = self.cache()?;
        for (skipped, place) in places.iter().enumerate() {
            let Poll::Ready(records) = cache.get(id, &places[skipped..]) else {
                return Ok(RemoteRead::Pending);
            };
            self.note_read(id, &place.segment, place.index, records.as_ref().err());
            let records = records.map_err(|_| ResponseError::KafkaStorageError)?;
            if records.batches(place.offsets.clone(), 0, true).is_none() {
                continue;
            }
            let Some((bytes, next_offset)) =
                records.batches(place.offsets.clone(), max_bytes, at_least_one)
            else {
                return Ok(RemoteRead::Done(Consumed::default()));
            };
            if next_offset >= place.offsets.end {
                cache.release(id, place);
            }
            // A copy, so that a consumer which is slow to take it holds no room in the cache.
            let slice = Slice::in_memory(bytes.to_vec(), next_offset);
            let aborted = records.aborted(offset..next_offset);
            return Ok(RemoteRead::Done(Consumed { records: Some(slice), aborted }));
        }
        Ok(RemoteRead::Empty(offsets.end))
    }

    /// The first record below `local_start` that reaches `timestamp`; with `highest`, the first of
    /// those that have the highest.
    pub async fn find_time(
        &self,
        id: PartitionId,
        local_start: i64,
        mut timestamp: i64,
        highest: bool,
    ) -> Result<Option<TimedOffset>, ResponseError> {
        let candidates = |lineage: &Lineage| {
            let all =
                lineage.places(0..local_start).filter(|it| it.block().max_timestamp >= timestamp);
            // Only the first block and the last may have their highest outside the offsets.
            Vec::from_iter(all.take(if highest { usize::MAX } else { READ_AHEAD_BLOCKS }))
        };
        let places = self.leadership(id).and_then(|it| it.with_lineage(candidates));
        let mut places = places.ok_or(ResponseError::OffsetNotAvailable)?;
        if highest {
            places.sort_by_key(|place| Reverse(place.block().max_timestamp));
        }
        let mut best: Option<TimedOffset> = None;
        for place in places {
            let rank = |timestamp: i64, offset: i64| (timestamp, Reverse(offset));
            let at_most = rank(place.block().max_timestamp, place.offsets.start);
            if best.is_some_and(|best| !highest || at_most < rank(best.timestamp, best.offset)) {
                break;
            }
            let (records, offsets) = (self.download(id, &place).await?, place.offsets.clone());
            let found =
                spawn_blocking(move || records.find_time(offsets, timestamp, highest)).await;
            let found = found.ok().and_then(Result::ok).ok_or(ResponseError::KafkaStorageError)?;
            best = best.into_iter().chain(found).max_by_key(|it| rank(it.timestamp, it.offset));
            timestamp = best.map_or(timestamp, |best| best.timestamp);
        }
        Ok(best)
    }

    async fn download(
        &self,
        id: PartitionId,
        place: &Place,
    ) -> Result<Arc<Records>, ResponseError> {
        let cache = self.cache()?;
        let mut changes = cache.changes();
        loop {
            if let Poll::Ready(records) = cache.get(id, std::slice::from_ref(place)) {
                cache.release(id, place);
                self.note_read(id, &place.segment, place.index, records.as_ref().err());
                return records.map_err(|_| ResponseError::KafkaStorageError);
            }
            let _ = timeout(ROOM_POLL, changes.changed()).await;
        }
    }

    /// Never `OffsetOutOfRange`, at which a consumer would skip the records.
    fn cache(&self) -> Result<&Arc<BlockCache>, ResponseError> {
        self.store.get().map(|(_, cache)| cache).ok_or(ResponseError::KafkaStorageError)
    }
}

/// The block of `offset`, and those to read ahead. A consumer that has come to the start of a block is
/// likely to go on.
fn blocks_to_read(lineage: &Lineage, offset: i64) -> Vec<Place> {
    let Range { start, end } = lineage.offsets();
    let is_boundary = offset > start
        && lineage.places(offset - 1..end).next().is_some_and(|it| it.offsets.end == offset);
    let fits = |bytes: &mut u64, place: Place| {
        let before = std::mem::replace(bytes, *bytes + u64::from(place.block().batch_bytes));
        (before < READ_AHEAD_BYTES).then_some(place)
    };
    let count = if is_boundary { READ_AHEAD_BLOCKS } else { 2 };
    lineage.places(offset..end).take(count).scan(0, fits).collect()
}
