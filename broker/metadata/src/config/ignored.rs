//! Apache Kafka's settings that have no effect here. Knowing them tells them from typing errors.

/// Topic configs that only tune Kafka's storage. Applications set them, so they are kept and shown.
pub(super) const ON_TOPICS: &str = "
    compression.gzip.level compression.lz4.level compression.zstd.level file.delete.delay.ms
    message.downconversion.enable message.format.version
    preallocate segment.index.bytes segment.jitter.ms";

/// Broker configs that tune Kafka's threads, buffers and files.
const TUNING: &str = "
    background.threads log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size
    log.cleaner.threads log.index.size.max.bytes log.preallocate log.roll.jitter.ms
    log.segment.delete.delay.ms num.io.threads num.network.threads
    num.recovery.threads.per.data.dir num.replica.fetchers
    replica.alter.log.dirs.io.max.bytes.per.second";

/// Other broker configs.
pub(super) const ON_BROKERS: &str = "
    advertised.listeners alter.config.policy.class.name authorizer.class.name auto.include.jmx.reporter
    background.threads broker.id broker.id.generation.enable broker.rack client.quota.callback.class
    compression.gzip.level compression.lz4.level compression.zstd.level config.providers
    connection.failed.authentication.delay.ms connections.max.reauth.ms control.plane.listener.name
    controlled.shutdown.enable controlled.shutdown.max.retries controlled.shutdown.retry.backoff.ms
    create.topic.policy.class.name delete.records.purgatory.purge.interval.requests
    early.start.listeners fetch.purgatory.purge.interval.requests initial.broker.registration.timeout.ms
    inter.broker.listener.name inter.broker.protocol.version listener.security.protocol.map listeners
    log.cleaner.enable log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size
    log.cleaner.io.max.bytes.per.second log.cleaner.threads log.dir log.dir.failure.timeout.ms log.dirs
    log.flush.offset.checkpoint.interval.ms log.flush.scheduler.interval.ms
    log.flush.start.offset.checkpoint.interval.ms log.index.size.max.bytes log.initial.task.delay.ms
    log.message.downconversion.enable
    log.message.format.version log.message.timestamp.difference.max.ms log.preallocate
    log.roll.jitter.hours log.roll.jitter.ms log.segment.delete.delay.ms max.connection.creation.rate
    max.connections.per.ip max.connections.per.ip.overrides metric.reporters node.id num.io.threads
    num.network.threads num.recovery.threads.per.data.dir num.replica.alter.log.dirs.threads
    num.replica.fetchers offsets.commit.required.acks offsets.load.buffer.size
    offsets.topic.compression.codec principal.builder.class process.roles
    producer.id.expiration.check.interval.ms producer.purgatory.purge.interval.requests
    queued.max.requests replica.alter.log.dirs.io.max.bytes.per.second replica.fetch.backoff.ms
    replica.fetch.max.bytes replica.fetch.min.bytes replica.fetch.response.max.bytes
    replica.fetch.wait.max.ms replica.high.watermark.checkpoint.interval.ms
    replica.socket.receive.buffer.bytes replica.socket.timeout.ms request.timeout.ms
    reserved.broker.max.id server.max.startup.time.ms socket.connection.setup.timeout.max.ms
    socket.connection.setup.timeout.ms socket.listen.backlog.size socket.receive.buffer.bytes
    socket.send.buffer.bytes super.users allow.everyone.if.no.acl.found telemetry.max.bytes
    unclean.leader.election.interval.ms
    follower.fetch.last.tiered.offset.enable max.decompressed.message.bytes";

/// Whole families of broker configs.
const PREFIXES: &str = "
    add.partitions.to.txn. alter.log.dirs. config.providers. controller. delegation.token.
    group.consumer. group.coordinator. group.share. group.streams. kafka.metrics. listener.name.
    metadata. metrics. password.encoder. quota.window. remote. replication.quota. sasl. security.
    share. ssl. transaction. unstable. zookeeper. errors.deadletterqueue. log.remote.";

fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

pub(super) fn on_topic(name: &str, value: &str) -> bool {
    let switches = "remote.log.copy.disable remote.log.delete.on.disable";
    lists(ON_TOPICS, name) || (lists(switches, name) && value.trim().eq_ignore_ascii_case("false"))
}

pub(super) fn is_tuning(name: &str) -> bool {
    lists(TUNING, name)
}

/// The protection that this broker config asks for, if it is one that Evenkeel lacks.
pub(super) fn missing_protection(name: &str, value: &str) -> Option<&'static str> {
    let for_one_listener = name.strip_prefix("listener.name.").and_then(|it| it.split_once('.'));
    let value = value.trim();
    match for_one_listener.map_or(name, |(_, setting)| setting) {
        _ if value.is_empty() => None,
        "authorizer.class.name" => {
            Some("ACLs from a class, rather than from --admin-password-file")
        }
        "sasl.enabled.mechanisms" => {
            Some("a choice of SASL mechanisms, rather than those of --admin-password-file")
        }
        "ssl.keystore.location" => Some("TLS from a key store, rather than from --tls-cert"),
        "ssl.client.auth" if value.eq_ignore_ascii_case("required") => Some("client certificates"),
        "security.inter.broker.protocol" if !value.eq_ignore_ascii_case("PLAINTEXT") => {
            Some("TLS or SASL between brokers")
        }
        _ => None,
    }
}

/// If this is one of Kafka's broker configs: what to use instead, or nothing.
pub(super) fn on_broker(name: &str) -> Option<&'static str> {
    let known = lists(ON_BROKERS, name) || PREFIXES.split_whitespace().any(|p| name.starts_with(p));
    known.then_some(match name {
        "node.id" | "broker.id" => "; use --node-id",
        "broker.rack" => "; use --rack",
        "log.dir" | "log.dirs" => "; use --data-dir",
        "listeners" => "; use --listen",
        "advertised.listeners" => "; use --advertise",
        _ => "",
    })
}
