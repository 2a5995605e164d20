//! Finding batches by offset and by time.

use super::Log;
use crate::batch::{Header, NO_TIMESTAMP};
use crate::folder::Report;
use crate::scan::{SEEK_BYTES, ScanError, Scanner};
use crate::segment::Mark;
use crate::{ReadError, Slice};

/// What was appended within this many bytes of the end is taken to be in the page cache.
pub(super) const RECENT_BYTES: u64 = 32 << 20;

/// A record found by its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: i64,
    pub timestamp: i64,
    pub leader_epoch: i32,
}

impl Log {
    /// Whole batches from the one that holds `offset`, or the next one if compaction removed that.
    ///
    /// They lie below `below_offset` and in one segment, and fit in `max_bytes`, except that
    /// `at_least_one_batch` returns a first batch of any size. `None` if there are none.
    pub fn read(
        &mut self,
        offset: i64,
        below_offset: i64,
        max_bytes: usize,
        at_least_one_batch: bool,
    ) -> Result<Option<Slice>, ReadError> {
        if offset < self.start_offset || offset > self.end_offset() {
            return Err(ReadError::OutOfRange);
        }
        if offset >= below_offset.min(self.end_offset()) {
            return Ok(None);
        }
        self.take_reports();
        let index = self.segment_index(offset);
        if let Some(at) = self.segments[index].summary.damaged_at.filter(|at| offset >= at.offset) {
            return Err(ReadError::Damaged { offset: at.offset });
        }
        let start = self.floor(index, Mark { offset, position: u64::MAX })?;
        let position = start.position.saturating_add(max_bytes as u64);
        let mut end = self.floor(index, Mark { offset: below_offset, position })?;
        if end.position <= start.position && at_least_one_batch {
            end = Some(self.next_mark(index, start)?)
                .filter(|next| next.offset <= below_offset)
                .unwrap_or(start);
        }
        if end.position <= start.position {
            return Ok(None);
        }
        // Summing stops early, so that a long log costs no more than a short one.
        let behind = self.segments[index..].iter().try_fold(0, |sum, segment| {
            Some(sum + segment.size())
                .filter(|sum| sum - start.position <= RECENT_BYTES.min(self.appended_bytes))
        });
        let segment = &mut self.segments[index];
        let verified = start.position >= segment.verified_from;
        let report = Report {
            generation: self.durability.generation,
            base_offset: segment.base_offset(),
            at: start,
        };
        let (file, held_bytes) =
            self.folder.view(&mut segment.file, start.position..end.position)?;
        Ok(Some(Slice {
            file,
            held_bytes: held_bytes as usize,
            position: start.position,
            len: (end.position - start.position) as usize,
            next_offset: end.offset,
            recent: verified && behind.is_some(),
            is_verified: verified,
            origin: Some((self.folder.clone(), report)),
        }))
    }

    /// The first record below `below_offset` whose timestamp is `timestamp` or later. It reads from disk.
    pub fn offset_for_time(
        &mut self,
        timestamp: i64,
        below_offset: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let offsets = self.start_offset..below_offset;
        for index in self.segment_index(offsets.start)..=self.segment_index(offsets.end) {
            let segment = &mut self.segments[index];
            if segment.size() == 0 || segment.summary.max_timestamp < timestamp {
                continue;
            }
            let mut found = None;
            let scanner =
                segment.seek_time(&self.folder, timestamp, self.config.index_interval_bytes);
            let result = scanner.and_then(|scanner| {
                visit_times(scanner, &offsets, timestamp, |record| {
                    found = Some(record);
                    None
                })
            });
            self.or_damaged(index, result)?;
            if found.is_some() {
                return Ok(found);
            }
            self.require_sound(index, below_offset)?;
        }
        Ok(None)
    }

    /// The first record below `below_offset` that has the highest timestamp. It reads from disk.
    pub fn offset_of_max_time(
        &mut self,
        below_offset: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let offsets = self.start_offset..below_offset;
        let mut highest = NO_TIMESTAMP;
        for index in self.segment_index(offsets.start)..=self.segment_index(offsets.end) {
            let segment = &mut self.segments[index];
            let summary = &segment.summary;
            if summary.max_timestamp <= highest {
                continue;
            }
            if summary.base_offset >= offsets.start && summary.max_timestamp_offset < offsets.end {
                highest = summary.max_timestamp;
                continue;
            }
            // The segment's own highest may be out of bounds, so the rest has to be looked at.
            let result =
                segment.scan(&self.folder, segment.start(), SEEK_BYTES).and_then(|scanner| {
                    visit_times(scanner, &offsets, highest + 1, |record| {
                        highest = record.timestamp;
                        highest.checked_add(1)
                    })
                });
            self.or_damaged(index, result)?;
            self.require_sound(index, below_offset)?;
        }
        if highest == NO_TIMESTAMP {
            return Ok(None);
        }
        self.offset_for_time(highest, below_offset)
    }

    /// The last boundary in a segment that is past neither `limit.offset` nor `limit.position`.
    pub(super) fn floor(&mut self, index: usize, limit: Mark) -> Result<Mark, ReadError> {
        let within = |mark: &Mark| mark.offset <= limit.offset && mark.position <= limit.position;
        let is_active = index + 1 == self.segments.len();
        let segment = &mut self.segments[index];
        if within(&segment.sound_end()) {
            return Ok(segment.sound_end());
        }
        if is_active && let Some(last) = self.tail.partition_point(within).checked_sub(1) {
            return Ok(self.tail[last]);
        }
        if limit.offset <= segment.base_offset() {
            return Ok(segment.start());
        }
        match segment.floor(&self.folder, limit, self.config.index_interval_bytes) {
            // What lies before the damage can still be served.
            Err(ScanError::Bad(at)) => {
                self.mark_damaged(index, at);
                if at.offset <= limit.offset && limit.position == u64::MAX {
                    return Err(ReadError::Damaged { offset: at.offset });
                }
                self.floor(index, limit)
            }
            result => self.or_damaged(index, result),
        }
    }

    /// The end of the batch at `start`.
    fn next_mark(&mut self, index: usize, start: Mark) -> Result<Mark, ReadError> {
        if index + 1 == self.segments.len()
            && let Ok(found) = self.tail.binary_search_by_key(&start.position, |mark| mark.position)
        {
            return Ok(self.tail.get(found + 1).copied().unwrap_or(self.active().end()));
        }
        let result = self.segments[index].scan(&self.folder, start, 0).and_then(|mut scanner| {
            if let Some(header) = scanner.header()? {
                scanner.skip(Header(&header));
            }
            Ok(scanner.at())
        });
        self.or_damaged(index, result)
    }

    fn require_sound(&self, index: usize, below_offset: i64) -> Result<(), ReadError> {
        let damage = self.segments[index].summary.damaged_at.filter(|at| at.offset < below_offset);
        damage.map_or(Ok(()), |at| Err(ReadError::Damaged { offset: at.offset }))
    }

    pub(super) fn or_damaged<T>(
        &mut self,
        index: usize,
        result: Result<T, ScanError>,
    ) -> Result<T, ReadError> {
        result.map_err(|error| match error {
            ScanError::Io(error) => error.into(),
            ScanError::Bad(at) => {
                self.mark_damaged(index, at);
                ReadError::Damaged { offset: at.offset }
            }
        })
    }

    /// Learns of the damage that readers have found.
    pub(super) fn take_reports(&mut self) {
        let report = self.folder.reported.lock().take();
        if let Some(report) =
            report.filter(|report| report.generation == self.durability.generation)
            && let Ok(index) =
                self.segments.binary_search_by_key(&report.base_offset, |s| s.base_offset())
        {
            self.mark_damaged(index, report.at);
        }
    }
}

/// Shows `visit` the first record within `offsets` that reaches `timestamp`, and goes on for as long
/// as it returns another time to look for.
fn visit_times(
    mut scanner: Scanner,
    offsets: &std::ops::Range<i64>,
    mut timestamp: i64,
    mut visit: impl FnMut(TimedOffset) -> Option<i64>,
) -> Result<(), ScanError> {
    while let Some(header) = scanner.header()? {
        let (header, at) = (Header(&header), scanner.at());
        if header.base_offset() >= offsets.end {
            break;
        }
        if header.max_timestamp() >= timestamp && header.end_offset() > offsets.start {
            let mut records = scanner.batch(header)?.records().map_err(|_| ScanError::Bad(at))?;
            while let Some(record) = records.next_record().map_err(|_| ScanError::Bad(at))? {
                if record.timestamp >= timestamp && offsets.contains(&record.offset) {
                    let found = TimedOffset {
                        offset: record.offset,
                        timestamp: record.timestamp,
                        leader_epoch: header.leader_epoch(),
                    };
                    let Some(next) = visit(found) else { return Ok(()) };
                    timestamp = next;
                }
            }
        }
        scanner.skip(header);
    }
    Ok(())
}
