//! A partition's log on disk: segments, indexes, recovery, retention and compaction.
//!
//! A [`Log`] is plain `&mut self` and reads no clock. What is slow is a job: the log hands one out,
//! the caller runs it with no lock held, and gives the result back. A job that a truncation or a
//! deletion has overtaken does no harm.

pub mod batch;
mod checkpoint;
mod cleaner;
mod config;
mod data_dir;
mod deferred;
pub mod disk;
mod epochs;
mod error;
mod folder;
mod index;
mod journal;
mod log;
mod producers;
mod scan;
mod segment;
mod slice;

pub use batch::{BatchBuilder, CheckedBatch, Compression, Marker, Rules};
pub use config::LogConfig;
pub use data_dir::{
    Removal, StoredLog, count_strays, delete_log, list_logs, set_aside, unfinished_removals,
};
pub use disk::{Disk, OsDisk};
pub use error::{AppendError, BadRecords, BatchError, ReadError, RecordFault};
pub use journal::{Journal, Restored};
pub use log::{
    Aged, Appended, Compaction, CompactionLimits, FlushJob, Flushed, History, HistoryJob,
    JournalJob, Log, Repair, RepairData, RepairRead, Scrub, TimedOffset, WriteJob,
};
pub use producers::{AbortedTransaction, ProducerInfo};
pub use slice::Slice;
