//! The log itself. Each file beside this one adds one family of methods.

mod append;
mod cache;
mod compaction;
mod draft;
mod flush;
mod flush_job;
mod history;
mod journaled;
mod offload;
mod open;
mod read;
mod repair;
mod retention;
mod scrub;
mod truncate;

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;

pub use append::Appended;
pub use cache::Aged;
pub use compaction::{Compaction, CompactionLimits};
pub use flush_job::{FlushJob, Flushed};
pub use history::{History, HistoryJob};
pub use journaled::{JournalJob, WriteJob};
pub use read::TimedOffset;
pub use repair::{Repair, RepairData, RepairRead};
pub use scrub::Scrub;

use crate::batch::{Header, Marker};
use crate::epochs::Epochs;
use crate::folder::Folder;
use crate::producers::Producers;
use crate::segment::{Mark, Segment};
use crate::{AbortedTransaction, LogConfig, ProducerInfo, Removal};

/// How many of the last batches can be found without a system call.
const TAIL_BATCHES: usize = 128;

/// One replica's records.
#[derive(Debug)]
pub struct Log {
    folder: Arc<Folder>,
    config: LogConfig,
    /// Never empty, and each begins where the one before ends. Only the last is appended to.
    segments: Vec<Segment>,
    start_offset: i64,
    compacted_offset: i64,
    epochs: Epochs,
    producers: Producers,
    /// In the order of their markers.
    aborted: Vec<AbortedTransaction>,
    /// Where the last segment's last batches start.
    tail: VecDeque<Mark>,
    /// Bytes appended since the log was opened.
    appended_bytes: u64,
    /// How many of those [`Log::take_aged`] has given out.
    aged_bytes: u64,
    durability: flush::Durability,
    journaled: journaled::Journaled,
    files: Files,
}

/// How the folder differs from what the log holds in memory. Appends need [`Files::Ready`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Files {
    Ready,
    /// There may be bytes past the log's end, or a checkpoint that describes them.
    Overlong,
    /// All that is stored is obsolete.
    Obsolete,
    Deleted,
}

impl Log {
    pub fn dir(&self) -> &Path {
        &self.folder.dir
    }

    pub fn config(&self) -> &LogConfig {
        &self.config
    }

    /// Changes the settings, from the next append or job on.
    pub fn set_config(&mut self, config: LogConfig) {
        self.config = config;
    }

    /// The first offset that may be read from this disk.
    pub fn start_offset(&self) -> i64 {
        self.start_offset
    }

    /// The offset that the next record will get.
    pub fn end_offset(&self) -> i64 {
        self.active().end().offset
    }

    /// The size of all segments, without their indexes.
    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(Segment::size).sum()
    }

    /// Bytes appended since the log was opened.
    pub fn appended_bytes(&self) -> u64 {
        self.appended_bytes
    }

    /// Each leader epoch that has batches, with its first offset. Offloading forgets none.
    pub fn epoch_starts(&self) -> &[(i32, i64)] {
        self.epochs.starts()
    }

    /// The leader epoch of the last batch, even if retention has since removed it.
    pub fn last_batch_epoch(&self) -> Option<i32> {
        self.epochs.last()
    }

    /// Notes that this replica leads from the log's end on. It does no I/O.
    pub fn begin_epoch(&mut self, epoch: i32) {
        self.epochs.begin(epoch);
    }

    /// The largest known epoch that is not above `epoch`, and the offset at which it ends. If all
    /// are above it, this is `epoch` itself and the start of the earliest (KIP-279).
    pub fn end_of_epoch(&self, epoch: i32) -> (i32, i64) {
        self.epochs.end_of(epoch, self.end_offset())
    }

    /// The leader epoch that `offset` lies in.
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.epochs.at(offset, self.end_offset())
    }

    /// The producers that have written here and not expired, by id.
    pub fn producers(&self) -> impl Iterator<Item = ProducerInfo> {
        self.producers.iter()
    }

    pub fn producer(&self, id: i64) -> Option<ProducerInfo> {
        self.producers.get(id)
    }

    /// The last stable offset (KIP-98): `read_committed` consumers see only what lies below it.
    pub fn stable_offset(&self, high_watermark: i64) -> i64 {
        // An open transaction may begin below the log's start, or above the high watermark.
        let first = self.producers.first_unstable_offset(high_watermark);
        first.map_or(high_watermark, |first| first.max(self.start_offset).min(high_watermark))
    }

    /// Frees what is kept of the transactions that ended below `high_watermark`. Call it now and then.
    pub fn forget_decided_transactions(&mut self, high_watermark: i64) {
        self.producers.forget_decided(high_watermark);
    }

    /// The aborted transactions that overlap the offsets `from..below`, by first offset.
    pub fn aborted_between(&self, from: i64, below: i64) -> Vec<AbortedTransaction> {
        let mut found = Vec::new();
        for aborted in &self.aborted[self.aborted.partition_point(|a| a.marker_offset < from)..] {
            if aborted.first_offset < below {
                found.push(*aborted);
            }
            if aborted.stable_offset >= below {
                break;
            }
        }
        found.sort_unstable_by_key(|aborted| aborted.first_offset);
        found
    }

    /// Frees the log's name at once, and leaves it empty and refusing appends.
    pub fn delete(&mut self) -> io::Result<Removal> {
        if self.files == Files::Deleted {
            return Ok(Removal::nothing(&self.folder.disk));
        }
        self.cancel_jobs();
        self.folder.end();
        self.abandon_journal();
        self.clear(self.end_offset());
        self.files = Files::Deleted;
        crate::delete_log(&self.folder.disk, &self.folder.dir)
    }

    /// Closes the log, and [sets it aside](crate::set_aside).
    pub fn set_aside(mut self, why: &str) -> io::Result<()> {
        let closed = self.close();
        self.folder.end();
        self.abandon_journal();
        self.cancel_jobs();
        crate::set_aside(&*self.folder.disk, &self.folder.dir, why).and(closed)
    }

    /// Runs after every change but an append. These hold whatever the disk has lost or damaged.
    fn assert_invariants(&self) {
        let (start, end) = (self.start_offset, self.end_offset());
        let flushed = self.durability.flushed.end_offset;
        assert!(
            (self.segments[0].base_offset()..=end).contains(&start),
            "start {start}, end {end}"
        );
        assert!(flushed <= end, "flushed to {flushed}, past the end at {end}");
        debug_assert!(self.compacted_offset <= end && self.durability.saved.end_offset <= end);
        debug_assert!(self.segments.windows(2).all(|s| s[0].end().offset == s[1].base_offset()));
        debug_assert!(self.aborted.is_sorted_by_key(|aborted| aborted.marker_offset));
    }

    fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    /// The index of the segment that `offset` lies in, or of the nearest.
    fn segment_index(&self, offset: i64) -> usize {
        self.segments.partition_point(|segment| segment.base_offset() <= offset).saturating_sub(1)
    }

    /// Takes in a batch that is now at the end of the last segment's file. `now_ms` is `None` if
    /// it was produced at some earlier time, for which its timestamp then stands.
    fn note_batch(&mut self, header: Header<'_>, marker: Option<Marker>, now_ms: Option<i64>) {
        if self.tail.len() == TAIL_BATCHES {
            self.tail.pop_front();
        }
        self.tail.push_back(self.active().end());
        let interval = self.config.index_interval_bytes;
        let segment = self.active_mut();
        segment.note_batch(header, interval);
        let produced_ms = now_ms.or(Some(header.max_timestamp()).filter(|&ms| ms >= 0));
        segment.summary.first_append_ms = segment.summary.first_append_ms.or(produced_ms);
        segment.summary.last_append_ms = now_ms;
        self.epochs.note_batch(header.leader_epoch(), header.base_offset());
        let epoch_start = self.epochs.start_at(header.base_offset());
        self.aborted.extend(self.producers.apply(header, marker, epoch_start, now_ms));
        if header.is_transactional() {
            self.durability.uncached_end = header.end_offset();
        }
        self.appended_bytes += header.size() as u64;
        self.durability.version += 1;
    }

    fn has_damage(&self) -> bool {
        self.segments.iter().any(|segment| segment.summary.damaged_at.is_some())
    }

    /// Stops serving a segment from `at` on.
    fn mark_damaged(&mut self, index: usize, at: Mark) {
        self.durability.lost_from = self.lost_from();
        let segment = &mut self.segments[index];
        if segment.summary.damaged_at.is_none_or(|known| at.position < known.position) {
            let path = self.folder.path(segment.file.name);
            tracing::error!(segment = %path.display(), at.offset, at.position, "a segment is damaged");
            segment.summary.damaged_at = Some(at);
            self.tail.clear();
            self.durability.version += 1;
        }
    }
}
