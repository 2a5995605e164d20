//! What compaction keeps of each batch. It does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use crate::batch::{Batch, Header, Record};
use crate::{AbortedTransaction, BatchBuilder, BatchError};

/// What becomes of a batch.
pub(crate) enum Verdict {
    Keep,
    Drop,
    Replace(BatchBuilder),
}

/// One pass over a log: first [`Cleaner::learn`] the new batches, then [`Cleaner::judge`] all in order.
#[derive(Debug, Default)]
pub(crate) struct Cleaner {
    pub now_ms: i64,
    /// The delete horizon (KIP-534) for tombstones and markers that have none yet.
    pub new_horizon_ms: i64,
    /// Tombstones, markers and aborts may go only below this.
    pub removable_below: i64,
    pub max_keys: usize,
    /// Keys are known from the records below this.
    pub learnt_below: i64,
    /// The batches that must remain, even if empty, for a new replica to learn producers' state.
    pub producer_anchors: HashSet<i64>,
    /// The batches that must remain, even if empty, to show where leader epochs start.
    pub epoch_anchors: HashSet<i64>,
    /// The first offset of each aborted transaction, by producer and the marker's offset.
    pub aborted: BTreeMap<(i64, i64), i64>,
    /// The markers of aborted transactions of which no replica has a record left.
    pub spent_aborts: Vec<i64>,
    pub latest: KeyMap,
    /// The producers whose current transaction still has a batch.
    pub holding_data: HashSet<i64>,
}

/// The latest offset of each key, by a secretly keyed 128-bit hash, so that memory doesn't depend
/// on the keys' lengths and nobody can make two collide.
#[derive(Debug, Default)]
pub(crate) struct KeyMap {
    hashers: [RandomState; 2],
    offsets: HashMap<[u64; 2], i64>,
}

impl KeyMap {
    fn hash(&self, key: &[u8]) -> [u64; 2] {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(key))
    }
}

pub(crate) fn index_aborted(aborted: &[AbortedTransaction]) -> BTreeMap<(i64, i64), i64> {
    aborted.iter().map(|a| ((a.producer_id, a.marker_offset), a.first_offset)).collect()
}

impl Cleaner {
    /// Notes a batch's keys. Returns false once there is no room for more.
    pub fn learn(&mut self, batch: Batch<'_>) -> Result<bool, BatchError> {
        if !batch.header.is_control() && !self.is_aborted(batch.header) {
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                let Some(key) = record.key.filter(|_| record.offset >= self.learnt_below) else {
                    continue;
                };
                let (hash, offsets) = (self.latest.hash(key), &mut self.latest.offsets);
                if offsets.len() >= self.max_keys.max(1) && !offsets.contains_key(&hash) {
                    self.learnt_below = record.offset;
                    return Ok(false);
                }
                offsets.insert(hash, record.offset);
            }
        }
        self.learnt_below = self.learnt_below.max(batch.header.end_offset());
        Ok(true)
    }

    /// `is_last` keeps at least an empty batch, so that a consumer can reach the segment's end.
    pub fn judge(&mut self, batch: Batch<'_>, is_last: bool) -> Result<Verdict, BatchError> {
        let header = batch.header;
        if header.base_offset() >= self.learnt_below {
            return Ok(Verdict::Keep);
        }
        let mut verdict = if header.is_control() {
            self.judge_marker(batch)?
        } else if self.is_aborted(header) {
            Verdict::Drop
        } else {
            self.judge_records(batch)?
        };
        if matches!(verdict, Verdict::Drop) {
            let offset = header.base_offset();
            if !self.producer_anchors.contains(&offset) {
                let stand_in =
                    BatchBuilder::placeholder(offset..header.end_offset(), header.leader_epoch());
                let needed = is_last || self.epoch_anchors.contains(&offset);
                return Ok(
                    match (needed, header.record_count() == 0 && header.producer_id() < 0) {
                        (false, _) => Verdict::Drop,
                        (true, true) => Verdict::Keep,
                        (true, false) => Verdict::Replace(stand_in),
                    },
                );
            }
            verdict = match header.record_count() {
                0 => Verdict::Keep,
                _ => Verdict::Replace(BatchBuilder::replacing(header, header.compression()?)),
            };
        }
        if header.is_transactional() && !header.is_control() {
            self.holding_data.insert(header.producer_id());
        }
        Ok(verdict)
    }

    fn judge_marker(&mut self, batch: Batch<'_>) -> Result<Verdict, BatchError> {
        let header = batch.header;
        if header.record_count() == 0 {
            return Ok(Verdict::Drop);
        }
        if self.holding_data.remove(&header.producer_id()) {
            return Ok(Verdict::Keep);
        }
        // A consumer that is told of an abort skips the producer's records until it meets the marker.
        // So the abort is forgotten first, and its marker goes in a later pass.
        let listed = self.aborted.contains_key(&(header.producer_id(), header.base_offset()));
        // Until every replica has dropped the records, a repair could bring them back.
        if listed && header.end_offset() <= self.removable_below {
            self.spent_aborts.push(header.base_offset());
        }
        Ok(match header.delete_horizon_ms() {
            None => rewrite(batch, Some(self.new_horizon_ms), |_| true)?,
            Some(_) if self.is_past_horizon(header) && !listed => Verdict::Drop,
            Some(_) => Verdict::Keep,
        })
    }

    fn judge_records(&self, batch: Batch<'_>) -> Result<Verdict, BatchError> {
        let header = batch.header;
        let past_horizon = self.is_past_horizon(header);
        let survives = |record: &Record<'_>| {
            let is_latest = |key| {
                let latest = self.latest.offsets.get(&self.latest.hash(key));
                latest.is_none_or(|&latest| latest <= record.offset)
            };
            record.offset >= self.learnt_below
                || (record.key.is_some_and(is_latest) && (record.value.is_some() || !past_horizon))
        };
        let (mut survivors, mut tombstones) = (0, false);
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            if survives(&record) {
                survivors += 1;
                tombstones |= record.value.is_none();
            }
        }
        drop(records);
        let new_horizon = (header.end_offset() <= self.learnt_below).then_some(self.new_horizon_ms);
        let horizon = header.delete_horizon_ms().or(new_horizon).filter(|_| tombstones);
        match survivors {
            0 => Ok(Verdict::Drop),
            all if all == header.record_count() && horizon == header.delete_horizon_ms() => {
                Ok(Verdict::Keep)
            }
            _ => rewrite(batch, horizon, survives),
        }
    }

    fn is_past_horizon(&self, header: Header<'_>) -> bool {
        header.end_offset() <= self.removable_below
            && header.delete_horizon_ms().is_some_and(|horizon| horizon <= self.now_ms)
    }

    fn is_aborted(&self, header: Header<'_>) -> bool {
        let (id, offset) = (header.producer_id(), header.base_offset());
        let next_abort = self.aborted.range((id, offset)..=(id, i64::MAX)).next();
        header.is_transactional()
            && next_abort.is_some_and(|(_, &first_offset)| first_offset <= offset)
    }
}

fn rewrite(
    batch: Batch<'_>,
    horizon_ms: Option<i64>,
    survives: impl Fn(&Record<'_>) -> bool,
) -> Result<Verdict, BatchError> {
    let mut builder = BatchBuilder::replacing(batch.header, batch.header.compression()?);
    if let Some(horizon_ms) = horizon_ms {
        builder = builder.delete_horizon(horizon_ms);
    }
    let mut records = batch.records()?;
    while let Some(record) = records.next_record()? {
        if survives(&record) {
            builder.keep(&record);
        }
    }
    Ok(Verdict::Replace(builder))
}
