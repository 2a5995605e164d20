//! Giving up the local copy of records that are in the object store.

use std::io;

use super::Log;
use crate::ReadError;
use crate::segment::Mark;

impl Log {
    /// Drops the segments below `uploaded_end` that local retention no longer covers.
    pub fn apply_local_retention(&mut self, uploaded_end: i64, now_ms: i64) -> io::Result<()> {
        let (most_ms, most_bytes) =
            (self.config.local_retention_ms, self.config.local_retention_bytes);
        // Only whole segments go, and one may stay open for far longer than these limits.
        let is_due = most_ms.is_some_and(|ms| self.active_is_older_than(ms, now_ms))
            || most_bytes.is_some_and(|bytes| self.active().size() > bytes);
        let is_uploading = uploaded_end > self.active().base_offset();
        let rolled = if is_due && is_uploading { self.roll() } else { Ok(()) };
        self.offload_to(self.kept_from(uploaded_end, most_ms, most_bytes, now_ms));
        rolled
    }

    /// The closed segments that end by `uploaded_end`: each one's newest time, end and size.
    pub fn offloadable(&self, uploaded_end: i64) -> impl Iterator<Item = (i64, i64, u64)> {
        let uploaded =
            self.sealed_segments().iter().take_while(move |it| it.end().offset <= uploaded_end);
        uploaded.map(|segment| (segment.newest_ms(0), segment.end().offset, segment.size()))
    }

    /// The first offset and the size of the segment that is appended to.
    pub fn open_segment(&self) -> (i64, u64) {
        (self.active().base_offset(), self.active().size())
    }

    /// Where the segment that holds `offset` ends.
    pub fn segment_end(&self, offset: i64) -> i64 {
        self.segments[self.segment_index(offset)].end().offset
    }

    /// The size of the batches from `offset` on.
    pub fn bytes_from(&mut self, offset: i64) -> Result<u64, ReadError> {
        let index = self.segment_index(offset);
        let before = self.floor(index, Mark { offset, position: u64::MAX })?.position;
        Ok(self.segments[index..].iter().map(|segment| segment.size()).sum::<u64>() - before)
    }
}
