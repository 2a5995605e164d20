//! Retention: rolling and deleting old segments, and expiring idle producers.

use std::io;

use super::{Files, Log};
use crate::LogConfig;
use crate::segment::Segment;

impl Log {
    /// Rolls an old segment, drops those that retention no longer covers, and forgets idle producers.
    ///
    /// Nothing at or past `high_watermark` is dropped. The files go with the next checkpoint job.
    pub fn expire(&mut self, high_watermark: i64, now_ms: i64) -> io::Result<()> {
        if self.files == Files::Deleted {
            return Ok(());
        }
        let config = self.config;
        for segment in self.segments.iter_mut().filter(|segment| segment.size() > 0) {
            // What has no date yet, or one in the future, is dated now. A restart must keep that.
            let summary = &mut segment.summary;
            let known = (summary.first_append_ms, summary.last_append_ms);
            summary.first_append_ms = Some(known.0.map_or(now_ms, |first| first.min(now_ms)));
            summary.last_append_ms.get_or_insert(now_ms);
            if known != (summary.first_append_ms, summary.last_append_ms) {
                self.durability.version += 1;
            }
        }
        if self.producers.expire(now_ms, config.producer_expiration_ms) {
            self.durability.version += 1;
        }
        self.producers.forget_old_batches(now_ms, self.end_offset());
        let keep_from = if config.tiered { 0 } else { self.retained_from(high_watermark, now_ms) };
        let max_age_ms = match config.compact {
            true => config.segment_ms.min(config.max_compaction_lag_ms),
            false => config.segment_ms,
        };
        let all_expired = keep_from.max(self.start_offset) == self.end_offset();
        // On a full disk the roll may fail, and older segments must go all the more.
        let rolled = if all_expired || self.active_is_older_than(max_age_ms, now_ms) {
            self.roll()
        } else {
            Ok(())
        };
        self.advance_start(keep_from);
        self.discard_hidden_segments();
        rolled
    }

    /// Whether a checkpoint job would free files, or let compaction go on.
    pub fn needs_checkpoint(&self) -> bool {
        let saved = self.durability.saved;
        self.files != Files::Deleted
            && (saved.discards < self.durability.discards
                || saved.start_offset < self.start_offset
                || saved.compacted_offset < self.compacted_offset
                || saved.active_base_offset < self.active().base_offset())
    }

    /// Where the log would start by `retention.ms` and `retention.bytes`, were it the only tier.
    pub fn retained_from(&self, high_watermark: i64, now_ms: i64) -> i64 {
        let LogConfig { delete, retention_ms, retention_bytes, .. } = self.config;
        let below = if delete { high_watermark } else { -1 };
        self.kept_from(below, retention_ms, retention_bytes, now_ms)
    }

    /// Where the log starts without the first segments that end by `below` and pass either limit.
    pub(super) fn kept_from(
        &self,
        below: i64,
        most_ms: Option<i64>,
        most_bytes: Option<u64>,
        now_ms: i64,
    ) -> i64 {
        let mut size = self.size_bytes();
        let expired = self.segments.iter().take_while(|segment| {
            size -= segment.size();
            let too_old = |limit| now_ms.saturating_sub(segment.newest_ms(now_ms)) > limit;
            segment.end().offset <= below
                && (most_ms.is_some_and(too_old) || most_bytes.is_some_and(|limit| size >= limit))
        });
        expired.last().map_or(self.start_offset, |segment| segment.end().offset)
    }
}

impl Segment {
    /// The time that the segment's age counts from.
    pub(super) fn newest_ms(&self, now_ms: i64) -> i64 {
        match self.summary.max_timestamp {
            ..0 => self.summary.last_append_ms.unwrap_or(now_ms),
            timestamp => timestamp,
        }
    }
}
