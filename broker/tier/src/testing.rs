//! Segments for tests, of which no object exists.

use std::sync::Arc;

use evenkeel_metadata::{PartitionId, TopicId};

use crate::{Block, Segment, SegmentId};

pub const PARTITION: PartitionId = PartitionId { topic: TopicId::from_u128(7), index: 0 };

pub fn id(term: u64, serial: u64) -> SegmentId {
    SegmentId { term, serial, nonce: 0 }
}

/// A record has one byte, and its offset for a timestamp. A block has five.
pub fn segment(
    id: SegmentId,
    previous: Option<SegmentId>,
    epochs: &[(i32, i64)],
    end: i64,
) -> Arc<Segment> {
    let base_offset = epochs[0].1;
    let blocks = (base_offset..end).step_by(5).map(|start| {
        let end_offset = end.min(start + 5);
        let batch_bytes = (end_offset - start) as u32;
        Block { end_offset, max_timestamp: end_offset - 1, batch_bytes, aborted_bytes: 0, crc: 0 }
    });
    let (epochs, blocks) = (epochs.to_vec(), blocks.collect());
    Arc::new(Segment { id, previous, base_offset, written_ms: 0, epochs, blocks })
}

/// One leader's uploads from `start` on. Its epoch is its term.
pub fn chain(
    term: u64,
    mut previous: Option<SegmentId>,
    mut start: i64,
    ends: &[i64],
) -> Vec<Arc<Segment>> {
    let upload = |(serial, &end)| {
        let made = segment(id(term, serial), previous, &[(term as i32, start)], end);
        (previous, start) = (Some(made.id), end);
        made
    };
    (1..).zip(ends).map(upload).collect()
}
