use std::io::IoSlice;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use evenkeel_log::batch::batches;
use evenkeel_log::*;
use evenkeel_sim_disk::MemoryDisk;

pub const TOPIC_ID: [u8; 16] = [7; 16];
pub const DIR: &str = "/data/orders-0";

/// A record's offset, key and value.
pub type Row = (i64, String, Option<String>);

/// A log with its disk, a leader epoch and a clock.
pub struct Rig {
    pub disk: MemoryDisk,
    pub log: Log,
    pub journal: Arc<Journal>,
    pub epoch: i32,
    pub now_ms: i64,
    /// Whether its appends may wait in memory.
    pub defers: bool,
}

impl Deref for Rig {
    type Target = Log;
    fn deref(&self) -> &Log {
        &self.log
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Log {
        &mut self.log
    }
}

/// Segments of about five small batches, with an index entry for every other.
pub fn small() -> LogConfig {
    LogConfig { segment_bytes: 400, index_interval_bytes: 100, ..LogConfig::default() }
}

pub fn compacted() -> LogConfig {
    LogConfig {
        compact: true,
        delete: false,
        delete_retention_ms: 100,
        min_cleanable_dirty_ratio: 0.0,
        ..small()
    }
}

pub fn open(disk: &MemoryDisk, config: LogConfig, clean: bool) -> Log {
    Log::open(Arc::new(disk.clone()), Path::new(DIR), TOPIC_ID, config, clean).unwrap()
}

/// The journal of a process that starts on `disk`.
pub fn journal_of(disk: &MemoryDisk) -> Arc<Journal> {
    static STARTS: AtomicU64 = AtomicU64::new(0);
    let vouchers = STARTS.fetch_add(1, Ordering::Relaxed) << 32;
    let journal = Journal::new(Arc::new(disk.clone()), Path::new("/data"), vouchers);
    journal.replay(|all| all.iter().try_for_each(|it| it.sync(disk))).unwrap();
    journal.enable();
    journal.set_memory(1 << 20);
    journal.set_crowded(true);
    journal.into()
}

pub fn batch_of(
    mut builder: BatchBuilder,
    timestamp: i64,
    rows: &[(&str, Option<&str>)],
) -> CheckedBatch<'static> {
    for (key, value) in rows {
        builder.push(timestamp, Some(key.as_bytes()), value.map(str::as_bytes));
    }
    builder.finish()
}

pub fn plain() -> BatchBuilder {
    BatchBuilder::new(Compression::None)
}

impl Rig {
    pub fn new(config: LogConfig) -> Self {
        let disk = MemoryDisk::new();
        disk.create_dir(Path::new("/data")).and_then(|()| disk.sync_dir(Path::new("/"))).unwrap();
        let (log, journal) = (open(&disk, config, false), journal_of(&disk));
        let mut rig = Self { log, journal, disk, epoch: 1, now_ms: 1000, defers: false };
        rig.reopen(false);
        rig
    }

    /// Opens the log again, in the same process.
    pub fn reopen(&mut self, clean: bool) {
        self.log = open(&self.disk, *self.config(), clean);
        self.log.join_journal(&self.journal);
    }

    pub fn append(&mut self, batch: &CheckedBatch<'_>) -> Result<Appended, AppendError> {
        let append = if self.defers { Log::append_awaited } else { Log::append_as_leader };
        append(&mut self.log, batch, self.epoch, self.now_ms)
    }

    pub fn put(&mut self, key: &str, value: Option<&str>) -> i64 {
        self.append(&batch_of(plain(), self.now_ms, &[(key, value)])).unwrap().base_offset
    }

    /// Appends one-record batches whose keys are their offsets.
    pub fn fill(&mut self, count: usize) {
        for _ in 0..count {
            self.put(&format!("{:04}", self.end_offset()), Some("value"));
        }
    }

    /// Appends an idempotent producer's batch of two records.
    pub fn produce(&mut self, id: i64, epoch: i16, sequence: i32) -> Result<Appended, AppendError> {
        let rows = [("a", Some("1")), ("b", Some("2"))];
        self.append(&batch_of(plain().producer(id, epoch, sequence), self.now_ms, &rows))
    }

    pub fn put_in_transaction(&mut self, id: i64, key: &str, value: &str) -> i64 {
        let sequence = self.producer(id).map_or(0, |producer| producer.last_sequence + 1);
        let builder = plain().producer(id, 0, sequence).transactional();
        self.append(&batch_of(builder, self.now_ms, &[(key, Some(value))])).unwrap().base_offset
    }

    pub fn end_transaction(&mut self, producer_id: i64, commit: bool) -> i64 {
        let marker = Marker { producer_id, producer_epoch: 0, coordinator_epoch: 1, commit };
        self.append(&CheckedBatch::marker(marker, self.now_ms)).unwrap().base_offset
    }

    pub fn flush(&mut self) -> std::io::Result<()> {
        self.log.flush_job().map_or(Ok(()), |job| self.log.finish_flush(job.run()))
    }

    /// Makes all records durable as a busy broker does: by the journal, unless only a flush can.
    pub fn flush_by_journal(&mut self) -> std::io::Result<()> {
        let Some(job) = self.journal_job() else { return self.flush() };
        self.run_journal_job(job)
    }

    pub fn run_journal_job(&mut self, job: JournalJob) -> std::io::Result<()> {
        let mut jobs = [job];
        let written = self.journal.write(&mut jobs);
        jobs.into_iter().for_each(|job| _ = self.finish_journal(job));
        written
    }

    pub fn checkpoint(&mut self) -> std::io::Result<()> {
        self.log.checkpoint_job().map_or(Ok(()), |job| self.log.finish_flush(job.run()))
    }

    /// Opens the log again, as after `kill -9`.
    pub fn restart(&mut self) {
        self.journal = journal_of(&self.disk);
        self.reopen(false);
    }

    pub fn restart_cleanly(&mut self) {
        self.close().unwrap();
        self.journal = journal_of(&self.disk);
        self.reopen(true);
    }

    pub fn power_cut(&mut self, seed: u64) {
        self.disk.power_cut(seed);
        self.restart();
    }

    /// Closes the last segment, by letting it grow old for a moment.
    pub fn roll(&mut self) -> std::io::Result<()> {
        let config = *self.config();
        self.set_config(LogConfig { segment_ms: 0, delete: false, ..config });
        let result = self.log.expire(0, self.now_ms);
        self.set_config(config);
        result
    }

    /// One pass of compaction between two checkpoints; false if none was due.
    pub fn compact_within(&mut self, limits: CompactionLimits) -> std::io::Result<bool> {
        self.checkpoint()?;
        let Some(mut job) = self.log.compaction_job(limits, self.now_ms) else { return Ok(false) };
        loop {
            job.run();
            if !self.finish_compaction(&mut job)? {
                return self.checkpoint().map(|()| true);
            }
        }
    }

    pub fn limits(&self) -> CompactionLimits {
        CompactionLimits {
            high_watermark: self.end_offset(),
            compacted_everywhere: i64::MAX,
            max_keys: 1000,
        }
    }

    pub fn compact(&mut self) -> bool {
        self.compact_within(self.limits()).unwrap()
    }

    pub fn bytes_from(&mut self, mut offset: i64) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some(slice) = self.read(offset, i64::MAX, 1 << 20, true).unwrap() {
            bytes.extend(slice.to_vec().unwrap());
            offset = slice.next_offset;
        }
        assert_eq!(offset, self.end_offset(), "a reader reaches the end");
        bytes
    }

    /// The users' records, aborted or not.
    pub fn rows(&mut self) -> Vec<Row> {
        let start = self.start_offset();
        rows_in(&self.bytes_from(start)).into_iter().filter(|row| row.0 >= start).collect()
    }

    pub fn offsets(&mut self) -> Vec<i64> {
        self.rows().into_iter().map(|row| row.0).collect()
    }

    /// A new replica, filled from this one.
    pub fn replica(&mut self) -> Self {
        let (mut follower, start) = (Self::new(*self.config()), self.start_offset());
        follower.restart_at(start).unwrap();
        while let Some(slice) = self.read(follower.end_offset(), i64::MAX, 200, true).unwrap() {
            follower
                .log
                .append_as_follower(&slice.to_vec().unwrap(), self.epoch, self.now_ms)
                .unwrap();
        }
        Self { epoch: self.epoch, now_ms: self.now_ms, ..follower }
    }

    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        let entries = self.disk.list(Path::new(DIR)).unwrap().into_iter();
        entries.filter(|e| e.name.ends_with(suffix)).map(|e| Path::new(DIR).join(e.name)).collect()
    }

    pub fn flip_bits(&self, path: &Path, position: u64, mask: u8) {
        let (file, mut byte) = (self.disk.open(path).unwrap(), [0]);
        file.read_at(&mut byte, position).unwrap();
        file.write_at(&mut [IoSlice::new(&[byte[0] ^ mask])], position).unwrap();
    }
}

pub fn rows_in(bytes: &[u8]) -> Vec<Row> {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let mut rows = Vec::new();
    for batch in batches(bytes).map(Result::unwrap) {
        batch.verify().unwrap();
        let mut records = batch.records().unwrap();
        while let Some(record) =
            records.next_record().unwrap().filter(|_| !batch.header.is_control())
        {
            rows.push((record.offset, text(record.key.unwrap()), record.value.map(text)));
        }
    }
    rows
}

pub fn row(offset: i64, key: &str, value: Option<&str>) -> Row {
    (offset, key.to_owned(), value.map(str::to_owned))
}
