//! Every setting that has an effect, and every other that a topic has in Kafka.

use super::Scope::{self, Broker, Cluster, Dynamic, Static};
use super::Setting;
use super::ValueType::{
    self, Between, Bool, GzipLevel, Int, ListOf, Long, Name, Offsets, OneOf, Ratio, Replicas, Short,
};
use crate::{FormatLevel, OLDEST_FORMAT_LEVEL};

const NEVER: Option<&str> = Some("9223372036854775807");
const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
const LEADER_SELECTOR: &str = "org.apache.kafka.common.replica.LeaderSelector";
pub(super) const RACK_AWARE_SELECTOR: &str =
    "org.apache.kafka.common.replica.RackAwareReplicaSelector";

/// The settings of topics, then those of brokers alone.
#[rustfmt::skip]
pub static SETTINGS: &[Setting] = &[
    topic("cleanup.policy", ListOf(&["compact", "delete"]), Some("delete"))
        .inherits("log.cleanup.policy", Dynamic)
        .doc("Whether old records are deleted, compacted by key, or both."),
    topic("compression.gzip.level", GzipLevel, Some("-1"))
        .inherits("compression.gzip.level", Dynamic)
        .since(2)
        .kept_on_topics()
        .doc("With `compression.type=gzip`, how hard the broker compresses batches that come otherwise: 1 to 9, or -1 for 6."),
    topic("compression.type", OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]), Some("producer"))
        .inherits("compression.type", Dynamic)
        .doc("The codec of stored batches; `producer` keeps them as sent."),
    topic("compression.zstd.level", Between(-131_072, 22), Some("3"))
        .inherits("compression.zstd.level", Dynamic)
        .since(2)
        .kept_on_topics()
        .doc("With `compression.type=zstd`, how hard the broker compresses batches that come otherwise: up to 22."),
    topic("delete.retention.ms", Long(0), Some("86400000"))
        .inherits("log.cleaner.delete.retention.ms", Dynamic)
        .doc("How long compaction keeps a tombstone."),
    topic("flush.messages", Long(1), NEVER)
        .inherits("log.flush.interval.messages", Dynamic)
        .doc("With `write.caching`, records between fsyncs. 1 syncs before every answer, to `acks=1` too."),
    topic("flush.ms", Long(0), NEVER)
        .inherits("log.flush.interval.ms", Dynamic)
        .doc("With `write.caching`, the longest that a record waits for an fsync."),
    topic("follower.replication.throttled.replicas", Replicas, Some(""))
        .doc("The replicas whose copying counts against the follower's throttle."),
    topic("index.interval.bytes", Int(0), Some("4096"))
        .inherits("log.index.interval.bytes", Dynamic)
        .doc("Bytes of log between index entries."),
    topic("leader.replication.throttled.replicas", Replicas, Some(""))
        .doc("The replicas whose serving of followers counts against the leader's throttle."),
    topic("local.retention.bytes", Long(-2), Some("-2"))
        .inherits("log.local.retention.bytes", Dynamic)
        .since(2)
        .kept_on_topics()
        .doc("The size to which a replica is cut back once its records are uploaded; -1 or -2 for no limit of its own."),
    topic("local.retention.ms", Long(-2), Some("21600000"))
        .inherits("log.local.retention.ms", Dynamic)
        .since(2)
        .kept_on_topics()
        .doc("How long uploaded records stay on the brokers too, while there is room; -1 or -2 for no limit of its own."),
    topic("max.compaction.lag.ms", Long(1), NEVER)
        .inherits("log.cleaner.max.compaction.lag.ms", Dynamic)
        .doc("The longest that a record waits for compaction."),
    topic("max.decompressed.message.bytes", Between(1, 2_147_483_639), Some("2147483639"))
        .inherits("max.decompressed.message.bytes", Dynamic)
        .since(2)
        .doc("The largest record that a producer may write in a compressed batch."),
    topic("max.message.bytes", Int(0), Some("1048588"))
        .inherits("message.max.bytes", Dynamic)
        .doc("The largest batch that a producer may write."),
    topic("message.timestamp.after.max.ms", Long(0), Some("3600000"))
        .inherits("log.message.timestamp.after.max.ms", Dynamic)
        .doc("How far a record's own time may be ahead of the broker's."),
    topic("message.timestamp.before.max.ms", Long(0), NEVER)
        .inherits("log.message.timestamp.before.max.ms", Dynamic)
        .doc("How far a record's own time may be behind the broker's."),
    topic("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), Some("CreateTime"))
        .inherits("log.message.timestamp.type", Dynamic)
        .doc("Whether records carry the producer's time or the broker's."),
    topic("min.cleanable.dirty.ratio", Ratio, Some("0.5"))
        .inherits("log.cleaner.min.cleanable.ratio", Dynamic)
        .doc("The share of a log that must be new before it is compacted."),
    topic("min.compaction.lag.ms", Long(0), Some("0"))
        .inherits("log.cleaner.min.compaction.lag.ms", Dynamic)
        .doc("How long a record is safe from compaction."),
    topic("min.insync.replicas", Int(1), None)
        .inherits("min.insync.replicas", Cluster)
        .doc("In-sync replicas that `acks=all` needs. Unset: 2 for three or more replicas, else 1."),
    topic("remote.storage.enable", Bool, None)
        .since(2)
        .kept_on_topics()
        .doc("Whether new records are uploaded, and so backed up. Unset: true in a cluster with an object store."),
    topic("retention.bytes", Long(i64::MIN), Some("-1"))
        .inherits("log.retention.bytes", Dynamic)
        .doc("The size to which a partition is cut back; -1 for no limit."),
    topic("retention.ms", Long(-1), Some("168"))
        .inherits("log.retention.ms", Dynamic)
        .aliases(&[("log.retention.minutes", MINUTE_MS), ("log.retention.hours", HOUR_MS)])
        .doc("How long records are kept; -1 for ever."),
    topic("segment.bytes", Int(1024), Some("1073741824"))
        .inherits("log.segment.bytes", Dynamic)
        .doc("The size at which a new segment begins."),
    topic("segment.jitter.ms", Long(0), Some("0"))
        .inherits("log.roll.jitter.ms", Dynamic)
        .aliases(&[("log.roll.jitter.hours", HOUR_MS)])
        .since(2)
        .kept_on_topics()
        .doc("The most that is taken off `segment.ms` for each segment, so that logs don't all begin one at once."),
    topic("segment.ms", Long(1), Some("168"))
        .inherits("log.roll.ms", Dynamic)
        .aliases(&[("log.roll.hours", HOUR_MS)])
        .doc("The age at which a new segment begins."),
    topic("unclean.leader.election.enable", Bool, Some("false"))
        .inherits("unclean.leader.election.enable", Cluster)
        .doc("Elect a replica that may lack records, rather than wait."),
    topic("write.caching", Bool, Some("false"))
        .inherits("write.caching", Dynamic)
        .since(2)
        .doc("Answer `acks=all` before the records are synced, as Kafka does. Offsets and transactions are synced anyway."),

    broker("auto.create.topics.enable", Bool, Some("true"), Static)
        .doc("Create a topic when a client first asks for it."),
    broker("auto.leader.rebalance.enable", Bool, Some("true"), Static)
        .doc("Give leadership back to preferred replicas."),
    broker("broker.heartbeat.interval.ms", Int(1), Some("250"), Static)
        .doc("The time between a broker's heartbeats to the controller."),
    broker("broker.node", Name, None, Broker)
        .since(2)
        .doc("The machine that a broker runs on. New replicas and voters avoid sharing one. Unset: a machine of its own."),
    broker("broker.session.timeout.ms", Int(1), Some("3000"), Static)
        .doc("The silence after which a broker is fenced."),
    broker("connections.max.idle.ms", Long(i64::MIN), Some("600000"), Static)
        .doc("The idle time after which a client's connection is closed; -1 for never."),
    broker("cordoned.log.dirs", ListOf(&["*"]), Some(""), Broker)
        .doc("`*` keeps new replicas and Raft votes off this broker."),
    broker("default.replication.factor", Int(1), None, Static)
        .doc("Replicas of a topic that names no number. Unset: 3, or every broker if fewer."),
    broker("delete.topic.enable", Bool, Some("true"), Static)
        .doc("Whether topics can be deleted."),
    broker("disk.reserve.bytes", Long(0), None, Dynamic)
        .doc("Free space below which writes are refused, so that metadata can still be written. Unless set, a tenth of the disk, up to 128 MiB."),
    broker("fetch.max.bytes", Int(1024), Some("57671680"), Static)
        .doc("The most that one fetch returns, beyond its first batch."),
    broker("follower.replication.throttled.rate", Long(0), NEVER, Dynamic)
        .doc("Bytes a second that a broker copies for throttled replicas."),
    broker("group.consumer.heartbeat.interval.ms", Int(1), Some("5000"), Static)
        .doc("The time between heartbeats under `group.protocol=consumer`."),
    broker("group.consumer.max.heartbeat.interval.ms", Int(1), Some("15000"), Static)
        .doc("The longest `consumer.heartbeat.interval.ms` that a group may be given."),
    broker("group.consumer.max.session.timeout.ms", Int(1), Some("60000"), Static)
        .doc("The longest `consumer.session.timeout.ms` that a group may be given."),
    broker("group.consumer.max.size", Int(1), Some("2147483647"), Static)
        .doc("The most members in a group with `group.protocol=consumer`."),
    broker("group.consumer.min.heartbeat.interval.ms", Int(1), Some("5000"), Static)
        .doc("The shortest `consumer.heartbeat.interval.ms` that a group may be given."),
    broker("group.consumer.min.session.timeout.ms", Int(1), Some("45000"), Static)
        .doc("The shortest `consumer.session.timeout.ms` that a group may be given."),
    broker("group.consumer.session.timeout.ms", Int(1), Some("45000"), Static)
        .doc("The silence after which a member with `group.protocol=consumer` is dropped."),
    broker("group.initial.rebalance.delay.ms", Int(0), Some("3000"), Static)
        .doc("How long an empty group waits for more members."),
    broker("group.max.session.timeout.ms", Int(1), Some("1800000"), Static)
        .doc("The longest session that a member may ask for."),
    broker("group.max.size", Int(1), Some("2147483647"), Static)
        .doc("The most members in one group."),
    broker("group.min.session.timeout.ms", Int(0), Some("6000"), Static)
        .doc("The shortest session that a member may ask for."),
    broker("leader.imbalance.check.interval.seconds", Long(1), Some("300"), Static)
        .doc("The time between checks of leader imbalance."),
    broker("leader.imbalance.per.broker.percentage", Int(0), Some("10"), Static)
        .doc("The imbalance above which leadership is given back."),
    broker("leader.replication.throttled.rate", Long(0), NEVER, Dynamic)
        .doc("Bytes a second that a broker serves from throttled replicas."),
    broker("log.cleaner.backoff.ms", Long(0), Some("15000"), Dynamic)
        .doc("The time between checks for a log to compact."),
    broker("log.cleaner.dedupe.buffer.size", Long(1), Some("134217728"), Dynamic)
        .doc("The most memory that compaction uses for keys."),
    broker("log.journal.min.logs", Int(0), Some("8"), Dynamic)
        .since(2)
        .doc("While this many logs are written to, they share the syncs of the journal and of checkpoints. 0 turns that off."),
    broker("log.retention.check.interval.ms", Long(1), Some("300000"), Static)
        .doc("The time between checks for segments to delete."),
    broker("log.scrub.bytes.per.second", Long(0), Some("8388608"), Dynamic)
        .doc("How fast stored records are read again to find damage. 0 turns that off."),
    broker("log.scrub.interval.ms", Long(1), Some("86400000"), Static)
        .doc("The rest between two rounds of looking for damage."),
    broker("lost.records", Offsets, None, Cluster)
        .since(2)
        .doc("Set by the controller: the partitions that lost committed records, or may have, each with the first such offset. Delete it to accept the loss."),
    broker("max.connections", Int(0), Some("2147483647"), Dynamic)
        .doc("The most client connections to one broker."),
    broker("max.groups.per.partition", Int(1), Some("20000"), Static)
        .doc("The most groups in one partition of `__consumer_offsets`."),
    broker("max.incremental.fetch.session.cache.slots", Int(0), Some("1000"), Static)
        .doc("The most fetch sessions on one broker."),
    broker("max.partitions", Int(1), Some("200000"), Cluster)
        .doc("The most partitions in the cluster."),
    broker("max.request.partition.size.limit", Int(1), Some("2000"), Static)
        .doc("The most partitions in one page of DescribeTopicPartitions."),
    broker("max.transactional.ids.per.partition", Int(1), Some("20000"), Static)
        .doc("The most transactional ids in one partition of `__transaction_state`."),
    broker("num.partitions", Int(1), Some("1"), Static)
        .doc("Partitions of a topic that names no number."),
    broker("offset.metadata.max.bytes", Int(0), Some("4096"), Static)
        .doc("The most metadata in one committed offset."),
    broker("offsets.commit.timeout.ms", Int(1), Some("5000"), Static)
        .doc("How long a commit waits for its replicas."),
    broker("offsets.retention.check.interval.ms", Long(1), Some("600000"), Static)
        .doc("The time between checks for expired offsets."),
    broker("offsets.retention.minutes", Int(1), Some("10080"), Static)
        .doc("How long an empty group's offsets are kept."),
    broker("offsets.topic.num.partitions", Int(1), Some("50"), Static)
        .doc("Partitions of `__consumer_offsets`, when it is created."),
    broker("offsets.topic.replication.factor", Short(1), Some("3"), Static)
        .doc("Replicas that `__consumer_offsets` and `__remote_segments` grow to as brokers join."),
    broker("offsets.topic.segment.bytes", Int(1024), Some("104857600"), Static)
        .doc("`segment.bytes` of `__consumer_offsets`, when it is created."),
    broker("producer.id.expiration.ms", Int(1), Some("86400000"), Dynamic)
        .doc("How long a partition remembers an idle producer."),
    broker("queued.max.request.bytes", Long(-1), Some("536870912"), Static)
        .doc("Memory for all requests over 64 KiB, up to an eighth of the broker's; -1 for that much."),
    broker("remote.upload.interval.ms", Int(100), Some("300000"), Cluster)
        .since(2)
        .doc("The longest that a record, an offset or metadata waits for its upload, unless an open transaction holds it back."),
    broker("replica.lag.time.max.ms", Long(1), Some("30000"), Static)
        .doc("How long a follower may lag before it leaves the ISR."),
    broker("replica.selector.class", OneOf(&[LEADER_SELECTOR, RACK_AWARE_SELECTOR]), None, Static)
        .doc("With Kafka's `RackAwareReplicaSelector`, consumers read from a replica in their rack."),
    broker("socket.request.max.bytes", Int(1), Some("104857600"), Static)
        .doc("The largest request."),
    broker("transaction.max.timeout.ms", Int(1), Some("900000"), Static)
        .doc("The longest `transaction.timeout.ms` that a producer may ask for."),
    broker("transaction.remove.expired.transaction.cleanup.interval.ms", Int(1), Some("3600000"), Static)
        .doc("The time between checks for expired transactional ids."),
    broker("transaction.state.log.min.isr", Int(1), None, Static)
        .doc("`min.insync.replicas` of `__transaction_state`, when it is created. Unset: as for any topic."),
    broker("transaction.state.log.num.partitions", Int(1), Some("50"), Static)
        .doc("Partitions of `__transaction_state`, when it is created."),
    broker("transaction.state.log.replication.factor", Short(1), Some("3"), Static)
        .doc("Replicas that `__transaction_state` grows to as brokers join."),
    broker("transaction.state.log.segment.bytes", Int(1024), Some("104857600"), Static)
        .doc("`segment.bytes` of `__transaction_state`, when it is created."),
    broker("transactional.id.expiration.ms", Int(1), Some("604800000"), Static)
        .doc("How long an idle transactional id is remembered."),
];

/// Kafka's topic configs that have no meaning here, each with why. Applications set them and tools
/// read them, so they are checked, kept and shown.
#[rustfmt::skip]
pub static WITHOUT_EFFECT: &[Setting] = &[
    topic("compression.lz4.level", Between(1, 17), Some("9"))
        .doc("The broker's LZ4 has one level."),
    topic("errors.deadletterqueue.group.enable", Bool, Some("false"))
        .doc("There are no share groups."),
    topic("file.delete.delay.ms", Long(0), Some("60000"))
        .doc("A segment's file goes once a checkpoint has dropped it, and reads that have it open finish."),
    topic("preallocate", Bool, Some("false"))
        .doc("A segment's file takes only the room of its records."),
    topic("remote.copy.lag.bytes", Long(-1), Some("-1"))
        .doc("Uploads are also the backup, so they follow `remote.upload.interval.ms`."),
    topic("remote.copy.lag.ms", Long(-1), Some("0"))
        .doc("Uploads are also the backup, so they follow `remote.upload.interval.ms`."),
    topic("remote.log.copy.disable", Bool, Some("false"))
        .doc("`remote.storage.enable=false` stops uploads and keeps what is uploaded."),
    topic("remote.log.delete.on.disable", Bool, Some("false"))
        .doc("Only retention and DeleteRecords delete what is uploaded."),
    topic("segment.index.bytes", Int(4), Some("10485760"))
        .doc("An index grows with its segment, and never ends one."),
];

type Text = &'static str;

const fn topic(name: Text, kind: ValueType, default: Option<Text>) -> Setting {
    Setting { topic_name: Some(name), broker_name: None, ..broker(name, kind, default, Static) }
}

const fn broker(name: Text, kind: ValueType, default: Option<Text>, scope: Scope) -> Setting {
    Setting {
        topic_name: None,
        broker_name: Some(name),
        aliases: &[],
        kind,
        default,
        scope,
        since: OLDEST_FORMAT_LEVEL,
        was_kept_on_topics: false,
        doc: "",
    }
}

impl Setting {
    const fn inherits(self, name: Text, scope: Scope) -> Self {
        Self { broker_name: Some(name), scope, ..self }
    }

    const fn aliases(self, aliases: &'static [(Text, i64)]) -> Self {
        Self { aliases, ..self }
    }

    const fn kept_on_topics(self) -> Self {
        Self { was_kept_on_topics: true, ..self }
    }

    /// For a setting that the release before does not know.
    const fn since(self, since: FormatLevel) -> Self {
        Self { since, ..self }
    }

    const fn doc(self, doc: Text) -> Self {
        Self { doc, ..self }
    }
}
