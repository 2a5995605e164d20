//! The values that win, as types.
//!
//! Building a view reads every setting, so keep it until [`Changes`](crate::Changes) says that a
//! config changed.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::table::RACK_AWARE_SELECTOR;
use super::{Layers, Setting, StaticConfig, list_items};
use crate::{BrokerId, ClusterState, ConfigOwner, Topic, TopicId};

/// Enough to spread the catalog over the brokers. Each is an idle replica in a small cluster.
const CATALOG_PARTITIONS: usize = 12;

/// A topic's configs on one broker. None means no limit. The minimum ISR is not here: it is
/// stored with each partition.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    /// `cleanup.policy` has `delete`.
    pub delete: bool,
    /// `cleanup.policy` has `compact`.
    pub compact: bool,
    /// `compression.type`; None keeps the producer's.
    pub compression: Option<Compression>,
    /// `compression.gzip.level`.
    pub gzip_level: i32,
    /// `compression.zstd.level`.
    pub zstd_level: i32,
    pub delete_retention_ms: i64,
    pub flush_messages: Option<u64>,
    pub flush_ms: Option<i64>,
    /// `follower.replication.throttled.replicas`.
    pub follower_throttled_replicas: ThrottledReplicas,
    pub index_interval_bytes: u32,
    /// `leader.replication.throttled.replicas`.
    pub leader_throttled_replicas: ThrottledReplicas,
    pub max_compaction_lag_ms: Option<i64>,
    pub max_decompressed_message_bytes: u32,
    pub max_message_bytes: usize,
    /// `message.timestamp.after.max.ms`.
    pub timestamp_after_max_ms: i64,
    /// `message.timestamp.before.max.ms`.
    pub timestamp_before_max_ms: i64,
    /// `message.timestamp.type`.
    pub timestamp_type: TimestampType,
    pub min_cleanable_dirty_ratio: f64,
    pub min_compaction_lag_ms: i64,
    pub retention_bytes: Option<u64>,
    pub retention_ms: Option<i64>,
    pub segment_bytes: u64,
    pub segment_jitter_ms: i64,
    pub segment_ms: i64,
    pub write_caching: bool,
    /// Whether the brokers keep their own state in it.
    pub internal: bool,
    /// Whether its start is in the catalog, as older records may be in the object store alone.
    pub tiered: bool,
    /// `remote.storage.enable`.
    pub remote_storage: bool,
    pub local_retention_bytes: Option<u64>,
    pub local_retention_ms: Option<i64>,
}

/// One broker's configs, named as in Kafka unless a comment says otherwise. None means no limit, or not set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerConfig {
    /// `auto.create.topics.enable`.
    pub auto_create_topics: bool,
    /// `auto.leader.rebalance.enable`.
    pub auto_leader_rebalance: bool,
    /// `broker.heartbeat.interval.ms`.
    pub heartbeat_interval: Duration,
    /// `broker.session.timeout.ms`.
    pub session_timeout: Duration,
    pub connections_max_idle: Option<Duration>,
    pub default_replication_factor: Option<usize>,
    /// `delete.topic.enable`.
    pub delete_topics: bool,
    pub disk_reserve_bytes: Option<u64>,
    pub fetch_max_bytes: usize,
    /// `follower.replication.throttled.rate`.
    pub follower_throttled_rate: Option<u64>,
    pub group_consumer_heartbeat_interval: Duration,
    /// From `group.consumer.min.heartbeat.interval.ms` to its `max`.
    pub group_consumer_heartbeat_intervals_ms: RangeInclusive<i32>,
    /// From `group.consumer.min.session.timeout.ms` to its `max`.
    pub group_consumer_session_timeouts_ms: RangeInclusive<i32>,
    pub group_consumer_max_size: usize,
    pub group_consumer_session_timeout: Duration,
    pub group_initial_rebalance_delay: Duration,
    pub group_max_session_timeout: Duration,
    pub group_max_size: usize,
    pub group_min_session_timeout: Duration,
    /// `leader.imbalance.check.interval.seconds`.
    pub leader_imbalance_check_interval: Duration,
    /// `leader.imbalance.per.broker.percentage`.
    pub leader_imbalance_percent: u32,
    /// `leader.replication.throttled.rate`.
    pub leader_throttled_rate: Option<u64>,
    /// `log.cleaner.backoff.ms`.
    pub cleaner_backoff: Duration,
    /// `log.cleaner.dedupe.buffer.size`.
    pub cleaner_dedupe_buffer_bytes: usize,
    /// `log.journal.min.logs`.
    pub journal_min_logs: usize,
    /// `log.retention.check.interval.ms`.
    pub retention_check_interval: Duration,
    /// `log.scrub.bytes.per.second`.
    pub scrub_bytes_per_second: u64,
    /// `log.scrub.interval.ms`.
    pub scrub_interval: Duration,
    pub max_connections: usize,
    pub max_groups_per_partition: usize,
    /// `max.incremental.fetch.session.cache.slots`.
    pub max_fetch_sessions: usize,
    pub max_partitions: usize,
    /// `max.request.partition.size.limit`.
    pub max_partitions_per_page: usize,
    pub max_transactional_ids_per_partition: usize,
    pub num_partitions: usize,
    pub offset_metadata_max_bytes: usize,
    pub offsets_commit_timeout: Duration,
    pub offsets_retention_check_interval: Duration,
    /// `offsets.retention.minutes`.
    pub offsets_retention: Duration,
    /// `offsets.topic.*`.
    pub offsets_topic: InternalTopicConfig,
    pub producer_id_expiration: Duration,
    pub queued_max_request_bytes: Option<usize>,
    pub remote_upload_interval: Duration,
    pub replica_lag_time_max: Duration,
    pub socket_request_max_bytes: usize,
    pub transaction_max_timeout_ms: i32,
    /// `transaction.remove.expired.transaction.cleanup.interval.ms`.
    pub transactional_id_check_interval: Duration,
    /// `transaction.state.log.*`.
    pub transaction_topic: InternalTopicConfig,
    pub transactional_id_expiration: Duration,
    /// `replica.selector.class` is the rack-aware one.
    pub fetch_from_followers: bool,
}

/// The shape of an internal topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InternalTopicConfig {
    pub partitions: usize,
    /// With fewer brokers, each has a replica.
    pub replication_factor: usize,
    pub segment_bytes: u64,
    pub min_isr: Option<usize>,
}

impl BrokerConfig {
    /// The settings of the topic with this name, if it is an internal one.
    pub fn internal_topic(&self, name: &str) -> Option<InternalTopicConfig> {
        match name {
            crate::CONSUMER_OFFSETS_TOPIC => Some(self.offsets_topic),
            crate::TRANSACTION_STATE_TOPIC => Some(self.transaction_topic),
            crate::REMOTE_SEGMENTS_TOPIC => Some(InternalTopicConfig {
                partitions: self.offsets_topic.partitions.min(CATALOG_PARTITIONS),
                ..self.offsets_topic
            }),
            _ => None,
        }
    }
}

/// A codec that a topic's batches are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Uncompressed,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

/// Whose clock stamps a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// The replicas of one topic that a throttle applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThrottledReplicas {
    All,
    /// Partition indexes, each with a broker.
    Listed(Arc<BTreeSet<(i32, BrokerId)>>),
}

impl ThrottledReplicas {
    pub fn contains(&self, index: i32, broker: BrokerId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(index, broker)),
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        if text.trim() == "*" {
            return Some(Self::All);
        }
        let number = |text: &str| text.parse().ok().filter(|&number: &i32| number >= 0);
        let pairs = list_items(text).map(|item| {
            let (index, broker) = item.split_once(':')?;
            number(index).zip(number(broker))
        });
        pairs.collect::<Option<_>>().map(|pairs| Self::Listed(Arc::new(pairs)))
    }
}

impl ClusterState {
    /// A topic's configs on a broker. A topic that does not exist has the broker's defaults.
    pub fn topic_config(
        &self,
        topic: TopicId,
        broker: BrokerId,
        fixed: &StaticConfig,
    ) -> TopicConfig {
        let own = self.overrides(ConfigOwner::Topic(topic));
        let config = Layers::new(self, Some(broker), fixed).with_topic(own).topic_config();
        let internal = self.topic(topic).is_some_and(Topic::is_internal);
        TopicConfig { internal, tiered: config.tiered && !internal, ..config }
    }

    /// A broker's configs, given those that it was started with.
    pub fn broker_config(&self, broker: BrokerId, fixed: &StaticConfig) -> BrokerConfig {
        Layers::new(self, Some(broker), fixed).broker_config()
    }

    /// The replication factor where `default.replication.factor` is not set.
    pub fn automatic_replication_factor(&self) -> usize {
        self.brokers().filter(|broker| !self.is_cordoned(broker.id())).count().clamp(1, 3)
    }

    /// Whether a broker is kept from new replicas and from voting.
    pub fn is_cordoned(&self, broker: BrokerId) -> bool {
        let dirs = self.overrides(ConfigOwner::Broker(broker)).get("cordoned.log.dirs");
        dirs.is_some_and(|dirs| list_items(dirs).next().is_some())
    }
}

impl Layers<'_> {
    pub(crate) fn topic_config(self) -> TopicConfig {
        let read = TypedLayers { layers: self, lookup: Setting::on_topic };
        let policy: String = read.get("cleanup.policy");
        let replicas = |name| {
            ThrottledReplicas::parse(&read.get::<String>(name)).expect("checked when it was set")
        };
        TopicConfig {
            delete: list_items(&policy).any(|item| item == "delete"),
            compact: list_items(&policy).any(|item| item == "compact"),
            compression: match read.get::<String>("compression.type").as_str() {
                "uncompressed" => Some(Compression::Uncompressed),
                "gzip" => Some(Compression::Gzip),
                "snappy" => Some(Compression::Snappy),
                "lz4" => Some(Compression::Lz4),
                "zstd" => Some(Compression::Zstd),
                _ => None,
            },
            timestamp_type: match read.get::<String>("message.timestamp.type").as_str() {
                "LogAppendTime" => TimestampType::LogAppendTime,
                _ => TimestampType::CreateTime,
            },
            gzip_level: read.get("compression.gzip.level"),
            zstd_level: read.get("compression.zstd.level"),
            delete_retention_ms: read.get("delete.retention.ms"),
            flush_messages: read.limit("flush.messages"),
            flush_ms: read.limit("flush.ms"),
            follower_throttled_replicas: replicas("follower.replication.throttled.replicas"),
            index_interval_bytes: read.get("index.interval.bytes"),
            leader_throttled_replicas: replicas("leader.replication.throttled.replicas"),
            max_compaction_lag_ms: read.limit("max.compaction.lag.ms"),
            max_decompressed_message_bytes: read.get("max.decompressed.message.bytes"),
            max_message_bytes: read.get("max.message.bytes"),
            timestamp_after_max_ms: read.get("message.timestamp.after.max.ms"),
            timestamp_before_max_ms: read.get("message.timestamp.before.max.ms"),
            min_cleanable_dirty_ratio: read.get("min.cleanable.dirty.ratio"),
            min_compaction_lag_ms: read.get("min.compaction.lag.ms"),
            retention_bytes: read.limit("retention.bytes"),
            retention_ms: read.limit("retention.ms"),
            segment_bytes: read.get("segment.bytes"),
            segment_jitter_ms: read.get("segment.jitter.ms"),
            segment_ms: read.get("segment.ms"),
            write_caching: read.get("write.caching"),
            internal: false,
            tiered: self.is_tiered,
            remote_storage: read.text("remote.storage.enable").is_none_or(|it| it == "true"),
            local_retention_bytes: read.limit("local.retention.bytes"),
            local_retention_ms: read.limit("local.retention.ms"),
        }
    }

    /// `min.insync.replicas`, if it is set anywhere.
    pub(crate) fn min_isr(self) -> Option<usize> {
        TypedLayers { layers: self, lookup: Setting::on_topic }.limit("min.insync.replicas")
    }

    pub(crate) fn allows_unclean_election(self) -> bool {
        TypedLayers { layers: self, lookup: Setting::on_topic }
            .get("unclean.leader.election.enable")
    }

    pub(crate) fn broker_config(self) -> BrokerConfig {
        let read = TypedLayers { layers: self, lookup: Setting::on_broker };
        BrokerConfig {
            auto_create_topics: read.get("auto.create.topics.enable"),
            auto_leader_rebalance: read.get("auto.leader.rebalance.enable"),
            heartbeat_interval: read.millis("broker.heartbeat.interval.ms"),
            session_timeout: read.millis("broker.session.timeout.ms"),
            connections_max_idle: read.limit("connections.max.idle.ms").map(Duration::from_millis),
            default_replication_factor: read.limit("default.replication.factor"),
            delete_topics: read.get("delete.topic.enable"),
            disk_reserve_bytes: read.text("disk.reserve.bytes").and_then(|n| n.parse().ok()),
            fetch_max_bytes: read.get("fetch.max.bytes"),
            follower_throttled_rate: read.limit("follower.replication.throttled.rate"),
            group_consumer_heartbeat_interval: read.millis("group.consumer.heartbeat.interval.ms"),
            group_consumer_heartbeat_intervals_ms: RangeInclusive::new(
                read.get("group.consumer.min.heartbeat.interval.ms"),
                read.get("group.consumer.max.heartbeat.interval.ms"),
            ),
            group_consumer_session_timeouts_ms: RangeInclusive::new(
                read.get("group.consumer.min.session.timeout.ms"),
                read.get("group.consumer.max.session.timeout.ms"),
            ),
            group_consumer_max_size: read.get("group.consumer.max.size"),
            group_consumer_session_timeout: read.millis("group.consumer.session.timeout.ms"),
            group_initial_rebalance_delay: read.millis("group.initial.rebalance.delay.ms"),
            group_max_session_timeout: read.millis("group.max.session.timeout.ms"),
            group_max_size: read.get("group.max.size"),
            group_min_session_timeout: read.millis("group.min.session.timeout.ms"),
            leader_imbalance_check_interval: Duration::from_secs(
                read.get("leader.imbalance.check.interval.seconds"),
            ),
            leader_imbalance_percent: read.get("leader.imbalance.per.broker.percentage"),
            leader_throttled_rate: read.limit("leader.replication.throttled.rate"),
            cleaner_backoff: read.millis("log.cleaner.backoff.ms"),
            cleaner_dedupe_buffer_bytes: read.get("log.cleaner.dedupe.buffer.size"),
            journal_min_logs: read.get("log.journal.min.logs"),
            retention_check_interval: read.millis("log.retention.check.interval.ms"),
            scrub_bytes_per_second: read.get("log.scrub.bytes.per.second"),
            scrub_interval: read.millis("log.scrub.interval.ms"),
            max_connections: read.get("max.connections"),
            max_groups_per_partition: read.get("max.groups.per.partition"),
            max_fetch_sessions: read.get("max.incremental.fetch.session.cache.slots"),
            max_partitions: read.get("max.partitions"),
            max_partitions_per_page: read.get("max.request.partition.size.limit"),
            max_transactional_ids_per_partition: read.get("max.transactional.ids.per.partition"),
            num_partitions: read.get("num.partitions"),
            offset_metadata_max_bytes: read.get("offset.metadata.max.bytes"),
            offsets_commit_timeout: read.millis("offsets.commit.timeout.ms"),
            offsets_retention_check_interval: read.millis("offsets.retention.check.interval.ms"),
            offsets_retention: Duration::from_mins(read.get("offsets.retention.minutes")),
            offsets_topic: InternalTopicConfig {
                partitions: read.get("offsets.topic.num.partitions"),
                replication_factor: read.get("offsets.topic.replication.factor"),
                segment_bytes: read.get("offsets.topic.segment.bytes"),
                min_isr: None,
            },
            producer_id_expiration: read.millis("producer.id.expiration.ms"),
            queued_max_request_bytes: read.limit("queued.max.request.bytes"),
            remote_upload_interval: read.millis("remote.upload.interval.ms"),
            replica_lag_time_max: read.millis("replica.lag.time.max.ms"),
            socket_request_max_bytes: read.get("socket.request.max.bytes"),
            transaction_max_timeout_ms: read.get("transaction.max.timeout.ms"),
            transactional_id_check_interval: read
                .millis("transaction.remove.expired.transaction.cleanup.interval.ms"),
            transaction_topic: InternalTopicConfig {
                partitions: read.get("transaction.state.log.num.partitions"),
                replication_factor: read.get("transaction.state.log.replication.factor"),
                segment_bytes: read.get("transaction.state.log.segment.bytes"),
                min_isr: read.limit("transaction.state.log.min.isr"),
            },
            transactional_id_expiration: read.millis("transactional.id.expiration.ms"),
            fetch_from_followers: read.text("replica.selector.class").as_deref()
                == Some(RACK_AWARE_SELECTOR),
        }
    }
}

struct TypedLayers<'a> {
    layers: Layers<'a>,
    lookup: fn(&str) -> Option<&'static Setting>,
}

impl TypedLayers<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.layers.value((self.lookup)(name).expect("views read only what the table has"))
    }

    fn get<T: FromStr>(&self, name: &str) -> T {
        let value = self.text(name).and_then(|text| text.parse().ok());
        value.expect("it has a default, and every other value was checked when it was set")
    }

    fn millis(&self, name: &str) -> Duration {
        Duration::from_millis(self.get(name))
    }

    /// Kafka writes "no limit" as a negative number, or as the largest.
    fn limit<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        let number: i64 = self.text(name)?.parse().ok()?;
        (0..i64::MAX).contains(&number).then(|| number.try_into().ok())?
    }
}
