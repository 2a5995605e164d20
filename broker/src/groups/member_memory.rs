//! Keeps the members of all groups on this broker within their share of its memory.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::GroupShards;
use crate::memory::LIMITS;

/// Counting visits every group, so it is done no more often than this.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// What members took at the last count, and those who have joined since.
#[derive(Default)]
pub struct MemberMemory(Mutex<Estimate>);

#[derive(Default)]
struct Estimate {
    counted_at: Option<Instant>,
    bytes: usize,
    has_refused: bool,
}

impl MemberMemory {
    /// Whether there is room for a new member of this size, which is then counted.
    pub fn admit(&self, shards: &GroupShards, bytes: usize) -> bool {
        let mut estimate = self.0.lock();
        if estimate.counted_at.is_none_or(|at| at.elapsed() >= RECOUNT_AFTER) {
            let shards = shards.all();
            let sizes = shards.iter().filter_map(|it| it.peek(|it, _| it.member_bytes()).ok());
            let (bytes, counted_at) = (sizes.sum(), Some(Instant::now()));
            *estimate = Estimate { counted_at, bytes, has_refused: false };
        }
        let limit = LIMITS.member_bytes();
        let fits = estimate.bytes + bytes <= limit;
        if fits {
            estimate.bytes += bytes;
        } else if !std::mem::replace(&mut estimate.has_refused, true) {
            tracing::warn!("new members must wait: groups fill their {limit} bytes of memory");
        }
        fits
    }
}
