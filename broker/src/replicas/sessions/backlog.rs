//! What a throttled copy has written and not yet synced.
//!
//! The page cache takes any rate. Unless the copy waits for its syncs, those grow on a busy disk,
//! and the syncs that producers wait for queue behind them.

use std::collections::VecDeque;
use std::sync::Arc;

use evenkeel_replication::Replica;

use super::ConnectionClass;
use crate::replicas::Partition;

#[derive(Default)]
pub(super) struct Backlog {
    /// Each write's partition, end offset and bytes, the oldest first.
    writes: VecDeque<(Arc<Partition>, i64, usize)>,
    bytes: usize,
}

impl Backlog {
    pub fn add(&mut self, partition: Arc<Partition>, end_offset: i64, bytes: usize) {
        self.writes.push_back((partition, end_offset, bytes));
        self.bytes += bytes;
    }

    /// Whether more than `most_bytes` still wait for the disk. A partition that has left `class` no
    /// longer counts, since its sync would not wake this session.
    pub fn exceeds(&mut self, most_bytes: usize, class: ConnectionClass) -> bool {
        let waits = |replica: &Replica, end_offset: i64| {
            ConnectionClass::of(replica.role()) == Some(class)
                && replica.awaits_throttled_sync(end_offset)
        };
        while let Some((partition, end_offset, bytes)) = self.writes.front()
            && partition.read(|replica| waits(replica, *end_offset)) != Ok(true)
        {
            self.bytes -= bytes;
            self.writes.pop_front();
        }
        self.bytes > most_bytes
    }
}
