//! A topic's configs, as its logs take them.

use evenkeel_log::LogConfig;
use evenkeel_log::batch::Compression as Codec;
use evenkeel_metadata::config::{Compression, TimestampType};
use evenkeel_metadata::{BrokerConfig, TopicConfig};

pub fn log_config(topic: &TopicConfig, broker: &BrokerConfig) -> LogConfig {
    LogConfig {
        segment_bytes: topic.segment_bytes.try_into().unwrap_or(u32::MAX),
        segment_ms: topic.segment_ms,
        segment_jitter_ms: topic.segment_jitter_ms,
        index_interval_bytes: topic.index_interval_bytes,
        max_message_bytes: topic.max_message_bytes.try_into().unwrap_or(u32::MAX),
        compression: topic.compression.map(|compression| match compression {
            Compression::Uncompressed => Codec::None,
            Compression::Gzip => Codec::Gzip,
            Compression::Snappy => Codec::Snappy,
            Compression::Lz4 => Codec::Lz4,
            Compression::Zstd => Codec::Zstd,
        }),
        compression_level: match topic.compression {
            Some(Compression::Gzip) => Some(topic.gzip_level),
            Some(Compression::Zstd) => Some(topic.zstd_level),
            _ => None,
        },
        max_decompressed_record_bytes: topic.max_decompressed_message_bytes,
        log_append_time: topic.timestamp_type == TimestampType::LogAppendTime,
        timestamp_before_max_ms: topic.timestamp_before_max_ms,
        timestamp_after_max_ms: topic.timestamp_after_max_ms,
        delete: topic.delete,
        compact: topic.compact,
        retention_ms: topic.retention_ms,
        retention_bytes: topic.retention_bytes,
        tiered: topic.tiered,
        local_retention_ms: topic.local_retention_ms,
        local_retention_bytes: topic.local_retention_bytes,
        delete_retention_ms: topic.delete_retention_ms,
        min_compaction_lag_ms: topic.min_compaction_lag_ms,
        max_compaction_lag_ms: topic.max_compaction_lag_ms.unwrap_or(i64::MAX),
        min_cleanable_dirty_ratio: topic.min_cleanable_dirty_ratio,
        write_caching: topic.write_caching && !topic.internal,
        uses_reserve: topic.internal,
        flush_messages: topic.flush_messages.and_then(|n| n.try_into().ok()).unwrap_or(i64::MAX),
        flush_ms: topic.flush_ms.unwrap_or(i64::MAX),
        producer_expiration_ms: broker.producer_id_expiration.as_millis() as i64,
    }
}
