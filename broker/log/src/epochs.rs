//! The leader epoch cache (KIP-101): where each leader's batches begin. Replicas compare these
//! to find where their logs diverge.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Epochs {
    /// Each epoch that has batches, with its first offset. Both rise strictly.
    starts: Vec<(i32, i64)>,
    /// An epoch that this replica leads and has written nothing in. It needn't be stored, because a
    /// broker that restarts leads only in a new epoch.
    #[serde(skip)]
    begun: Option<i32>,
}

impl Epochs {
    pub fn starts(&self) -> &[(i32, i64)] {
        &self.starts
    }

    pub fn begin(&mut self, epoch: i32) {
        self.begun = Some(epoch).filter(|_| Some(epoch) > self.last());
    }

    pub fn note_batch(&mut self, epoch: i32, base_offset: i64) {
        self.begun = None;
        if epoch >= 0 && Some(epoch) > self.last() {
            assert!(self.starts.last().is_none_or(|&(_, start)| start < base_offset));
            self.starts.push((epoch, base_offset));
        }
    }

    pub fn last(&self) -> Option<i32> {
        self.starts.last().map(|&(epoch, _)| epoch)
    }

    pub fn end_of(&self, epoch: i32, log_end: i64) -> (i32, i64) {
        if let Some(begun) = self.begun.filter(|&begun| begun <= epoch) {
            return (begun, log_end);
        }
        let later = self.starts.partition_point(|&(known, _)| known <= epoch);
        let end = self.starts.get(later).map_or(log_end, |&(_, start)| start);
        (self.starts[..later].last().map_or(epoch, |&(known, _)| known), end)
    }

    pub fn at(&self, offset: i64, log_end: i64) -> Option<i32> {
        let written = self.entry_at(offset).map(|&(epoch, _)| epoch);
        self.begun.filter(|_| offset >= log_end).or(written)
    }

    /// Where the epoch of the batch at `offset` begins, or 0 if that is no longer known.
    pub fn start_at(&self, offset: i64) -> i64 {
        self.entry_at(offset).map_or(0, |&(_, start)| start)
    }

    fn entry_at(&self, offset: i64) -> Option<&(i32, i64)> {
        let later = self.starts.partition_point(|&(_, start)| start <= offset);
        self.starts[..later].last()
    }

    pub fn start_offsets(&self) -> impl Iterator<Item = i64> {
        self.starts.iter().map(|&(_, start)| start)
    }

    pub fn truncate_to(&mut self, log_end: i64) {
        self.begun = None;
        self.starts.retain(|&(_, start)| start < log_end);
    }

    /// Keeps the epoch that `log_start` lies in, so that an emptied log still knows its last one.
    pub fn forget_before(&mut self, log_start: i64) {
        let later = self.starts.partition_point(|&(_, start)| start < log_start);
        self.starts.drain(..later.saturating_sub(1));
    }
}
