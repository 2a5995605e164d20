//! Appending, as leader and as follower, and rolling to a new segment.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice};

use super::{History, Log};
use crate::batch::{self, Batch, Header, Marker, field};
use crate::folder::{FileKind, Name};
use crate::segment::Segment;
use crate::{AppendError, BatchError, CheckedBatch, checkpoint, disk};

/// A folder, its topic's id, its checkpoint and its first segment each take a block.
const NEW_FOLDER_BYTES: u64 = 16 << 10;

/// Where a producer's batch is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: i64,
    /// The offset after its last record: it is committed once the high watermark reaches this.
    pub end_offset: i64,
    /// Whether it was a retry of a batch that the log already held, perhaps not yet replicated.
    pub duplicate: bool,
    /// Its timestamp, if the topic uses `LogAppendTime`.
    pub log_append_time: Option<i64>,
}

impl Log {
    /// Gives a batch or a marker the next offsets, and writes it. After an error the log is as it was.
    pub fn append_as_leader(
        &mut self,
        batch: &CheckedBatch<'_>,
        leader_epoch: i32,
        now_ms: i64,
    ) -> Result<Appended, AppendError> {
        self.lead(batch, leader_epoch, now_ms, false)
    }

    /// Like [`Log::append_as_leader`], for a write that is answered only once it is held. Until it
    /// is durable, it may be in this process's memory alone.
    pub fn append_awaited(
        &mut self,
        batch: &CheckedBatch<'_>,
        leader_epoch: i32,
        now_ms: i64,
    ) -> Result<Appended, AppendError> {
        self.lead(batch, leader_epoch, now_ms, true)
    }

    fn lead(
        &mut self,
        batch: &CheckedBatch<'_>,
        leader_epoch: i32,
        now_ms: i64,
        is_awaited: bool,
    ) -> Result<Appended, AppendError> {
        let mut header = batch.header;
        batch::put(&mut header, field::BASE_OFFSET, self.end_offset().to_be_bytes());
        batch::put(&mut header, field::LEADER_EPOCH, leader_epoch.to_be_bytes());
        let header = Header(&header);
        let marker = Marker::read(header, &batch.body);
        if let Some(original) = self.producers.check(header, marker, self.end_offset() == 0)? {
            return Ok(Appended {
                base_offset: original.base_offset,
                end_offset: original.base_offset + i64::from(original.last_offset_delta) + 1,
                duplicate: true,
                log_append_time: header.has_log_append_time().then_some(original.max_timestamp),
            });
        }
        check_order(header, self.end_offset(), self.last_batch_epoch())?;
        self.write(
            &mut [IoSlice::new(header.0), IoSlice::new(&batch.body)],
            header.end_offset(),
            now_ms,
            is_awaited,
        )?;
        self.note_batch(header, marker, Some(now_ms));
        self.write_indexes_if_due();
        Ok(Appended {
            base_offset: header.base_offset(),
            end_offset: header.end_offset(),
            duplicate: false,
            log_append_time: header.has_log_append_time().then(|| header.max_timestamp()),
        })
    }

    /// Appends what the leader of `leader_epoch` sent, in one write, and returns how many bytes that was.
    ///
    /// A partial batch at the end is ignored. So is any batch of a later epoch, which the sender wrote
    /// over the bytes that it was sending. After an error the log holds what it did before.
    pub fn append_as_follower(
        &mut self,
        bytes: &[u8],
        leader_epoch: i32,
        now_ms: i64,
    ) -> Result<usize, AppendError> {
        self.copy(bytes, leader_epoch, now_ms, false)
    }

    /// Like [`Log::append_as_follower`], for a replica that is not in sync. The batches may be of
    /// any age, so they are dated by their timestamps, and a move makes nothing younger.
    pub fn append_catching_up(
        &mut self,
        bytes: &[u8],
        leader_epoch: i32,
        now_ms: i64,
    ) -> Result<usize, AppendError> {
        self.copy(bytes, leader_epoch, now_ms, true)
    }

    fn copy(
        &mut self,
        bytes: &[u8],
        leader_epoch: i32,
        now_ms: i64,
        is_catching_up: bool,
    ) -> Result<usize, AppendError> {
        let start_offset = self.start_offset;
        // A log's start may lie within a batch, and a leader can only send that whole.
        let straddling = Batch::parse(bytes).ok().map(|batch| batch.header).filter(|first| {
            start_offset == self.end_offset()
                && (first.base_offset()..first.end_offset()).contains(&start_offset)
                && first.base_offset() < start_offset
        });
        let mut end_offset = straddling.map_or(self.end_offset(), Header::base_offset);
        let (mut size, mut epoch, mut newest_ms) = (0, self.last_batch_epoch(), -1);
        for batch in batch::batches(bytes) {
            let batch = batch?;
            if batch.header.leader_epoch() > leader_epoch {
                break;
            }
            batch.verify()?;
            check_order(batch.header, end_offset, epoch)?;
            (end_offset, epoch) = (batch.header.end_offset(), Some(batch.header.leader_epoch()));
            size += batch.bytes().len();
            newest_ms = batch.header.max_timestamp().max(newest_ms);
        }
        if size == 0 {
            return Ok(0);
        }
        if let Some(first) = straddling {
            let mut epochs = self.epochs.clone();
            epochs.truncate_to(first.base_offset());
            let producers = self.producers.clone();
            self.restart_with(History { offset: first.base_offset(), epochs, producers })?;
        }
        let is_dated = is_catching_up && (0..now_ms).contains(&newest_ms);
        let produced_ms = if is_dated { newest_ms } else { now_ms };
        self.write(&mut [IoSlice::new(&bytes[..size])], end_offset, produced_ms, true)?;
        for batch in batch::batches(&bytes[..size]).flatten() {
            self.note_batch(batch.header, batch.marker(), (!is_catching_up).then_some(now_ms));
        }
        self.offload_to(start_offset);
        self.write_indexes_if_due();
        Ok(size)
    }

    fn write(
        &mut self,
        parts: &mut [IoSlice<'_>],
        end_offset: i64,
        now_ms: i64,
        is_awaited: bool,
    ) -> io::Result<()> {
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        self.settle()?;
        let keep =
            if self.config.uses_reserve { disk::Reserve::Half } else { disk::Reserve::Whole };
        let is_new = !self.durability.rooted && self.active().size() == 0;
        let room_bytes = bytes + if is_new { NEW_FOLDER_BYTES } else { 0 };
        self.folder.disk.admit(room_bytes, keep)?;
        let active = self.active();
        if active.size() + bytes > self.config.segment_bytes.min(i32::MAX as u32).into()
            || end_offset - active.base_offset() > i32::MAX.into()
            || active.summary.damaged_at.is_some()
            || self.active_is_older_than(self.config.segment_ms, now_ms)
        {
            self.roll()?;
        }
        let defers = is_awaited && self.may_defer(bytes);
        let active = self.segments.last_mut().expect("a log has a segment");
        self.durability.renames += u64::from(active.size() == 0);
        if defers {
            self.folder.defer(active.file.name, active.size(), parts, room_bytes);
            self.durability.uncached_end = end_offset;
            return Ok(());
        }
        let file = match active.size() {
            0 => active.file.create(&self.folder)?,
            _ => active.file.get(&self.folder)?,
        };
        file.write_at(parts, active.size()).inspect_err(|_| {
            // A part may have been written. If it can't be cut off now, the next append tries again.
            self.files = super::Files::Overlong;
            let _ = self.settle();
        })
    }

    fn write_indexes_if_due(&mut self) {
        let is_deferring = self.folder.has_deferred(self.active().file.name);
        let is_due = |active: &&mut Segment| active.indexes_are_due(is_deferring);
        if let Some(active) = self.segments.last_mut().filter(is_due) {
            let _ = active.write_indexes(&self.folder);
        }
    }

    pub(super) fn active_is_older_than(&self, age_ms: i64, now_ms: i64) -> bool {
        let age_ms = age_ms - self.jitter_ms(age_ms);
        self.active()
            .summary
            .first_append_ms
            .is_some_and(|first| now_ms.saturating_sub(first) >= age_ms)
    }

    /// How much sooner the active segment rolls. A hash stands in for chance, so that the answer
    /// stays the same for as long as the segment is active, also over a restart.
    fn jitter_ms(&self, age_ms: i64) -> i64 {
        let most_ms = self.config.segment_jitter_ms.min(age_ms);
        if most_ms <= 0 {
            return 0;
        }
        let mut hasher = DefaultHasher::new();
        (self.folder.dir.file_name(), self.active().base_offset()).hash(&mut hasher);
        (hasher.finish() % most_ms as u64) as i64
    }

    /// Starts a new segment, unless the last one is empty.
    pub fn roll(&mut self) -> io::Result<()> {
        if self.active().size() == 0 {
            return Ok(());
        }
        self.settle()?;
        let (folder, base_offset) = (self.folder.clone(), self.end_offset());
        folder.write_deferred()?;
        let mut next = Segment::empty(base_offset);
        next.file.create(&folder)?;
        let _ = self.active_mut().write_indexes(&folder);
        self.push_segment(next);
        Ok(())
    }

    pub(super) fn push_segment(&mut self, next: Segment) {
        assert_eq!(next.base_offset(), self.end_offset(), "segments are contiguous");
        self.save_producers();
        self.segments.push(next);
        self.journaled.is_founding = false;
        self.tail.clear();
        self.durability.renames += 1;
        self.durability.version += 1;
    }

    /// For a segment that begins at the log's end. Without this file, a truncation only has further
    /// to replay.
    pub(super) fn save_producers(&self) {
        let path = self.folder.path(Name::Segment(self.end_offset(), FileKind::Producers));
        let _ = disk::write_new(&*self.folder.disk, &path, &checkpoint::encode(&self.producers));
    }
}

fn check_order(
    header: Header<'_>,
    end_offset: i64,
    last_epoch: Option<i32>,
) -> Result<(), BatchError> {
    if header.base_offset() < end_offset
        || header.last_offset_delta() < 0
        || header.end_offset() == i64::MAX
    {
        return Err(BatchError::Invalid("its offsets don't follow the log's end"));
    }
    if Some(header.leader_epoch()) < last_epoch {
        return Err(BatchError::Invalid("its leader epoch is older than the log's last"));
    }
    Ok(())
}
