//! A log's settings.

use crate::batch::Compression;

const DAY_MS: i64 = 24 * 60 * 60 * 1000;

/// The topic configs that a log obeys. Names and defaults are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogConfig {
    pub segment_bytes: u32,
    pub segment_ms: i64,
    pub segment_jitter_ms: i64,
    pub index_interval_bytes: u32,
    /// `max.message.bytes`: the largest batch, as stored.
    pub max_message_bytes: u32,
    /// `compression.type`; `None` is `producer`.
    pub compression: Option<Compression>,
    /// `compression.gzip.level` or `compression.zstd.level`, for that codec.
    pub compression_level: Option<i32>,
    /// `max.decompressed.message.bytes`: the largest record in a compressed batch.
    pub max_decompressed_record_bytes: u32,
    /// Whether `message.timestamp.type` is `LogAppendTime`.
    pub log_append_time: bool,
    /// `message.timestamp.before.max.ms`
    pub timestamp_before_max_ms: i64,
    /// `message.timestamp.after.max.ms`
    pub timestamp_after_max_ms: i64,
    /// Whether `cleanup.policy` has `delete`.
    pub delete: bool,
    /// Whether `cleanup.policy` has `compact`.
    pub compact: bool,
    /// `retention.ms`; `None` is -1.
    pub retention_ms: Option<i64>,
    /// `retention.bytes`; `None` is -1.
    pub retention_bytes: Option<u64>,
    /// Whether older records may be in the object store. Retention is then the leader's to apply, to
    /// both tiers at once, and [`crate::Log::expire`] drops nothing.
    pub tiered: bool,
    /// `local.retention.ms`; `None` is no limit.
    pub local_retention_ms: Option<i64>,
    /// `local.retention.bytes`; `None` is no limit.
    pub local_retention_bytes: Option<u64>,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
    /// `write.caching`: records outside transactions count as held before they are synced.
    pub write_caching: bool,
    /// Whether appends may use half of the disk's reserve, as those of the internal topics do.
    pub uses_reserve: bool,
    /// `flush.messages`. The log only carries it, for whoever runs its flush jobs.
    pub flush_messages: i64,
    /// `flush.ms`. The log only carries it, for whoever runs its flush jobs.
    pub flush_ms: i64,
    /// The broker's `producer.id.expiration.ms`.
    pub producer_expiration_ms: i64,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self {
            segment_bytes: 1 << 30,
            segment_ms: 7 * DAY_MS,
            segment_jitter_ms: 0,
            index_interval_bytes: 4096,
            max_message_bytes: (1 << 20) + 12,
            compression: None,
            compression_level: None,
            max_decompressed_record_bytes: u32::MAX,
            log_append_time: false,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: 60 * 60 * 1000,
            delete: true,
            compact: false,
            retention_ms: Some(7 * DAY_MS),
            retention_bytes: None,
            tiered: false,
            local_retention_ms: None,
            local_retention_bytes: None,
            delete_retention_ms: DAY_MS,
            min_compaction_lag_ms: 0,
            max_compaction_lag_ms: i64::MAX,
            min_cleanable_dirty_ratio: 0.5,
            write_caching: false,
            uses_reserve: false,
            flush_messages: i64::MAX,
            flush_ms: i64::MAX,
            producer_expiration_ms: DAY_MS,
        }
    }
}
