//! Apache Kafka's settings that have no effect here. Knowing them tells them from typing errors.

/// Topic configs for record formats that Kafka 4 dropped. Older applications still set them.
pub(super) const RETIRED_ON_TOPICS: &str = "message.downconversion.enable message.format.version";

/// Broker configs that tune Kafka's threads, buffers and files.
const TUNING: &str = "
    background.threads log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size
    log.cleaner.threads log.index.size.max.bytes log.preallocate
    log.segment.delete.delay.ms num.io.threads num.network.threads
    num.recovery.threads.per.data.dir num.replica.fetchers
    replica.alter.log.dirs.io.max.bytes.per.second";

/// Other broker configs.
pub(super) const ON_BROKERS: &str = "
    advertised.listeners alter.config.policy.class.name authorizer.class.name auto.include.jmx.reporter
    background.threads broker.id broker.id.generation.enable broker.rack client.quota.callback.class
    compression.lz4.level config.providers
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
    log.segment.delete.delay.ms max.connection.creation.rate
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
    follower.fetch.last.tiered.offset.enable";

/// Whole families of broker configs.
const PREFIXES: &str = "
    add.partitions.to.txn. alter.log.dirs. controller. errors.deadletterqueue. group.consumer.
    group.coordinator. group.share. group.streams. log.remote. metadata. metrics. quota.window.
    replication.quota. share. transaction. unstable.";

/// More families, in which a value may be a password or a key.
const SECRET_PREFIXES: &str = "
    config.providers. delegation.token. kafka.metrics. listener.name. password.encoder. remote.
    sasl. security. ssl. zookeeper.";

fn begins(prefixes: &str, name: &str) -> bool {
    prefixes.split_whitespace().any(|prefix| name.starts_with(prefix))
}

fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

pub(super) fn is_retired_on_topics(name: &str) -> bool {
    lists(RETIRED_ON_TOPICS, name)
}

/// Whether a broker config's value can be shown. That of an unknown one can't, as in Kafka.
pub(super) fn is_public(name: &str) -> bool {
    let sounds_secret = ["password", "secret", "token"].iter().any(|word| name.contains(word));
    lists(ON_BROKERS, name) || begins(PREFIXES, name) && !sounds_secret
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
        "ssl.client.auth" if value.eq_ignore_ascii_case("required") => {
            Some("client certificates by a trust store, rather than by --tls-client-ca")
        }
        "security.inter.broker.protocol" if !value.eq_ignore_ascii_case("PLAINTEXT") => {
            Some("TLS or SASL between brokers")
        }
        _ => None,
    }
}

/// If this is one of Kafka's broker configs: what to use instead, or nothing.
pub(super) fn on_broker(name: &str) -> Option<&'static str> {
    let known = lists(ON_BROKERS, name) || begins(PREFIXES, name) || begins(SECRET_PREFIXES, name);
    known.then_some(match name {
        "node.id" | "broker.id" => "; use --node-id",
        "broker.rack" => "; use --rack",
        "log.dir" | "log.dirs" => "; use --data-dir",
        "listeners" => "; use --listen",
        "advertised.listeners" => "; use --advertise",
        "zookeeper.connect" => "; brokers find each other by --peers",
        _ => "",
    })
}
