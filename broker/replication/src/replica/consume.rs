//! What consumers may see.

use std::cmp::Ordering;

use evenkeel_log::{AbortedTransaction, ReadError, Slice};
use kafka_protocol::ResponseError;

use super::Replica;

/// A consumer's `isolation.level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Reads up to the high watermark.
    Uncommitted,
    /// Reads up to the first open transaction, and skips aborted ones.
    Committed,
}

/// What a consumer's read found.
#[derive(Debug, Default)]
pub struct Consumed {
    /// Whole batches, the first of which holds the offset or comes after it.
    pub records: Option<Slice>,
    /// The aborted transactions among them, under [`Isolation::Committed`].
    pub aborted: Vec<AbortedTransaction>,
}

impl Replica {
    /// Checks a client's current leader epoch (KIP-320). -1 skips the check.
    pub fn check_epoch(&self, believed: i32) -> Result<(), ResponseError> {
        match believed.cmp(&self.leader_epoch) {
            Ordering::Less if believed != -1 => Err(ResponseError::FencedLeaderEpoch),
            Ordering::Greater => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// Checks that this replica leads, in the epoch that a client believes in.
    pub fn check_leader(&self, believed_epoch: i32) -> Result<(), ResponseError> {
        self.check_epoch(believed_epoch)?;
        self.leader().map(|_| ()).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// Where reading stops.
    pub fn readable_end(&self, isolation: Isolation) -> i64 {
        match isolation {
            Isolation::Uncommitted => self.high_watermark,
            Isolation::Committed => self.log.stable_offset(self.high_watermark),
        }
    }

    /// Whether this leader's high watermark is at least what any earlier leader has shown. Until
    /// then, an end offset from here could seem to go back (KIP-207).
    pub fn knows_all_commits(&self) -> bool {
        self.leader().is_some_and(|leader| self.high_watermark >= leader.inherited_end)
    }

    /// Reads committed batches from `offset`. With `at_least_one`, the first may exceed `max_bytes`.
    pub fn consume(
        &mut self,
        offset: i64,
        isolation: Isolation,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Consumed, ReadError> {
        if !(self.log.start_offset()..=self.log.end_offset()).contains(&offset) {
            return Err(ReadError::OutOfRange);
        }
        let end = self.readable_end(isolation);
        if offset >= end {
            return Ok(Consumed::default());
        }
        let records = self.log.read(offset, end, max_bytes, at_least_one)?;
        let aborted = match &records {
            Some(slice) if isolation == Isolation::Committed => {
                self.log.aborted_between(offset, slice.next_offset)
            }
            _ => Vec::new(),
        };
        Ok(Consumed { records, aborted })
    }
}
