//! DescribeConfigs, ListConfigResources, IncrementalAlterConfigs and AlterConfigs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use evenkeel_e2e::client::text;
use evenkeel_metadata::config::{SETTINGS, StaticConfig, WITHOUT_EFFECT};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, ListConfigResourcesRequest, alter_configs_request,
    incremental_alter_configs_request,
};

use super::run::{Run, as_is};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

const SESSION: &str = "consumer.session.timeout.ms";
const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

const SET_ON_TOPIC: i8 = 1;

/// A config's name, an operation and a value.
type Change<'a> = (&'a str, i8, Option<&'a str>);

fn describe(kind: i8, name: &str, keys: Option<&[&str]>) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(keys.map(|keys| keys.iter().map(|key| text(key)).collect()));
    DescribeConfigsRequest::default().with_resources(vec![resource])
}

/// The configs that a topic sets itself.
pub async fn set_on_topic(to: &mut Connection, topic: &str) -> Result<BTreeMap<String, String>> {
    let answer = to.send(&describe(TOPIC, topic, None)).await?;
    let all = answer.results.into_iter().flat_map(|result| result.configs);
    let own = all.filter(|config| config.config_source == SET_ON_TOPIC);
    Ok(own.map(|it| (it.name.to_string(), it.value.unwrap_or_default().to_string())).collect())
}

fn by_name(answer: &mut DescribeConfigsResponse) {
    answer.results.iter_mut().for_each(|it| it.configs.sort_by_key(|config| config.name.clone()));
}

pub async fn describe_configs(run: &mut Run) -> Result<()> {
    run.client.create_topic_on("tuned", &[&[0]], &[("retention.ms", "5000")]).await?;
    run.client.set_broker_configs(None, &[("log.retention.ms", "7000")]).await?;
    run.client.set_broker_configs(Some(0), &[("log.retention.ms", "6000")]).await?;
    let group = incremental(GROUP, "tuned", &[set(SESSION, "50000")]);
    run.ask("a group's first config", 1, &group, as_is).await?;
    run.settle().await?;
    let retention = ["log.retention.ms", "log.retention.hours"];
    for version in run.versions::<DescribeConfigsRequest>() {
        for (case, request) in [
            (
                "a topic",
                describe(TOPIC, "tuned", Some(&["retention.ms", "segment.bytes", "no.such"])),
            ),
            ("segment.ms", describe(TOPIC, "tuned", Some(&["segment.ms"]))),
            ("a broker", describe(BROKER, "0", Some(&retention))),
            ("all brokers", describe(BROKER, "", Some(&retention))),
            ("another broker", describe(BROKER, "1", None)),
            ("a broker that is no number", describe(BROKER, "zero", None)),
            ("an unknown topic", describe(TOPIC, "missing", None)),
            ("a bad name", describe(TOPIC, "a b", None)),
            ("a group", describe(GROUP, "tuned", Some(&[SESSION, HEARTBEAT]))),
            ("a plain group", describe(GROUP, "plain", Some(&[SESSION]))),
            ("a group with no id", describe(GROUP, "", None)),
            ("another broker's loggers", describe(LOGGER, "1", None)),
            ("nobody's loggers", describe(LOGGER, "", None)),
            ("client metrics", describe(CLIENT_METRICS, "all", Some(&["no.such"]))),
        ] {
            run.ask(case, version, &request, by_name).await?;
            let case = format!("{case}, with synonyms");
            run.ask(&case, version, &request.with_include_synonyms(true), by_name).await?;
        }
    }
    // A broker must start with any server.properties that Apache Kafka starts with.
    let all = run.connection.send(&describe(BROKER, "0", None)).await?.results.remove(0).configs;
    let unknown = all.iter().map(|config| config.name.as_str()).filter(|&name| {
        let said = StaticConfig::new([(name, "1")]).map(|config| config.warnings().join(""));
        said.unwrap_or_else(|errors| errors.to_string()).to_lowercase().contains("unknown")
    });
    run.note::<DescribeConfigsRequest>("names taken for typing errors", 0, Vec::from_iter(unknown));

    let of_topic = run.connection.send(&describe(TOPIC, "tuned", None)).await?.results.remove(0);
    let names = BTreeSet::from_iter(of_topic.configs.iter().map(|config| config.name.as_str()));
    let names = Vec::from_iter(names.into_iter().filter(|name| *name != "write.caching"));
    run.note::<DescribeConfigsRequest>("the names of a topic's configs", 0, names);
    for name in
        ["node.id", "broker.id", "broker.rack", "listeners", "advertised.listeners", "log.dirs"]
    {
        let facts = all.iter().find(|config| config.name.as_str() == name).map(|it| {
            // Ports and paths differ.
            let value =
                it.value.as_ref().map(|it| if it.contains('/') { "set" } else { it.as_str() });
            (value, it.config_type, it.is_sensitive)
        });
        run.note::<DescribeConfigsRequest>(&format!("broker {name}"), 0, facts);
    }
    every_default_and_type(run).await
}

/// The harness sets these for Apache Kafka alone, and Kafka sets the minimum ISR by itself.
const SET_FOR_THE_TEST: &[&str] = &[
    "broker.heartbeat.interval.ms",
    "group.initial.rebalance.delay.ms",
    "log.cleaner.dedupe.buffer.size",
    "min.insync.replicas",
    "offsets.topic.num.partitions",
    "offsets.topic.replication.factor",
];

async fn every_default_and_type(run: &mut Run) -> Result<()> {
    let of_topic = SETTINGS.iter().chain(WITHOUT_EFFECT);
    let of_topic = of_topic.filter_map(|it| Some((TOPIC, "tuned", it.topic_name?)));
    let of_broker = SETTINGS.iter().flat_map(|it| it.broker_names()).map(|it| (BROKER, "0", it.0));
    for (kind, name, key) in
        of_topic.chain(of_broker).filter(|it| !SET_FOR_THE_TEST.contains(&it.2))
    {
        let mut answer = run.connection.send(&describe(kind, name, Some(&[key]))).await?;
        let config = answer.results.remove(0).configs.pop();
        let facts = config.map(|it| (it.value, it.config_source, it.config_type, it.read_only));
        let owner = if kind == TOPIC { "topic" } else { "broker" };
        run.note::<DescribeConfigsRequest>(&format!("{owner} {key}"), 0, facts);
    }
    Ok(())
}

fn incremental(kind: i8, name: &str, changes: &[Change<'_>]) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let configs = changes.iter().map(|&(name, operation, value)| {
        AlterableConfig::default()
            .with_name(text(name))
            .with_config_operation(operation)
            .with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configs(configs.collect());
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}

const fn set<'a>(name: &'a str, value: &'a str) -> Change<'a> {
    (name, SET, Some(value))
}

const THROTTLED: &str = "leader.replication.throttled.replicas";

/// Each case's name, resource type, resource name and changes.
#[rustfmt::skip]
const CHANGES: &[(&str, i8, &str, &[Change<'_>])] = &[
    ("plain", TOPIC, "tuned", &[set("segment.ms", " 60000 "), set("unclean.leader.election.enable", "TRUE")]),
    ("throttled replicas", TOPIC, "tuned", &[set(THROTTLED, "0:1, 0:2")]),
    ("nothing", TOPIC, "tuned", &[]),
    ("bad throttled replicas", TOPIC, "tuned", &[set(THROTTLED, "0-1")]),
    ("not a number", TOPIC, "tuned", &[set("retention.ms", "soon"), set("flush.ms", "1")]),
    ("too small", TOPIC, "tuned", &[set("min.insync.replicas", "0")]),
    ("too large", TOPIC, "tuned", &[set("max.message.bytes", "2147483648")]),
    ("a small segment", TOPIC, "tuned", &[set("segment.bytes", "1024")]),
    ("lags that conflict", TOPIC, "tuned", &[set("min.compaction.lag.ms", "2"), set("max.compaction.lag.ms", "1")]),
    ("an unknown name", TOPIC, "tuned", &[set("no.such.config", "1")]),
    ("a name twice", TOPIC, "tuned", &[set("flush.ms", "1"), set("flush.ms", "2")]),
    ("a null value", TOPIC, "tuned", &[("flush.ms", SET, None)]),
    ("an unknown topic", TOPIC, "missing", &[set("flush.ms", "1")]),
    ("an unknown type", 99, "tuned", &[set("flush.ms", "1")]),
    ("levels and jitter", TOPIC, "tuned", &[set("compression.gzip.level", "9"), set("compression.zstd.level", "-5"), set("segment.jitter.ms", "10")]),
    ("gzip at level 0", TOPIC, "tuned", &[set("compression.gzip.level", "0")]),
    ("zstd past its levels", TOPIC, "tuned", &[set("compression.zstd.level", "23")]),
    ("without effect", TOPIC, "tuned", &[set("preallocate", "true"), set("remote.copy.lag.ms", "0")]),
    ("a bad value without effect", TOPIC, "tuned", &[set("preallocate", "much")]),
    ("a group", GROUP, "changed", &[set(SESSION, "60000"), set(HEARTBEAT, "6000")]),
    ("a short session", GROUP, "changed", &[set(SESSION, "44999")]),
    ("a long heartbeat interval", GROUP, "changed", &[set(HEARTBEAT, "15001")]),
    ("a group's bad value", GROUP, "changed", &[set(SESSION, "soon")]),
    ("a group's unknown name", GROUP, "changed", &[set("no.such.config", "1")]),
    ("a share group's config", GROUP, "changed", &[set("share.session.timeout.ms", "50000")]),
    ("a group with no id", GROUP, "", &[set(SESSION, "50000")]),
    ("a logger", LOGGER, "0", &[set("root", "INFO")]),
    ("an unknown logger", LOGGER, "0", &[set("no.such.logger", "INFO")]),
    ("an unknown level", LOGGER, "0", &[set("root", "info")]),
    ("another broker's logger", LOGGER, "1", &[set("root", "INFO")]),
    ("a throttle", BROKER, "0", &[set("leader.replication.throttled.rate", "1000000000")]),
    ("all brokers", BROKER, "", &[set("message.max.bytes", "1048588"), set("min.insync.replicas", "1")]),
    ("a bad broker value", BROKER, "0", &[set("log.retention.ms", "soon")]),
    ("a static config", BROKER, "0", &[set("log.retention.hours", "1")]),
    ("an unknown broker config", BROKER, "0", &[set("no.such.config", "1")]),
    ("Kerberos", BROKER, "0", &[set("sasl.kerberos.min.time.before.relogin", "58000")]),
    ("min ISR on one broker", BROKER, "0", &[set("min.insync.replicas", "1")]),
    ("another broker", BROKER, "1", &[set("log.retention.ms", "6000")]),
    ("an unknown broker", BROKER, "9", &[set("log.retention.ms", "6000")]),
    ("a broker that is no number", BROKER, "zero", &[]),
];

#[rustfmt::skip]
const INCREMENTAL_CHANGES: &[(&str, i8, &str, &[Change<'_>])] = &[
    ("append", TOPIC, "tuned", &[("cleanup.policy", APPEND, Some("compact")), (THROTTLED, APPEND, Some("0:1,0:0"))]),
    ("subtract", TOPIC, "tuned", &[(THROTTLED, SUBTRACT, Some("0:1,5:5"))]),
    ("append to a number", TOPIC, "tuned", &[("flush.ms", APPEND, Some("1"))]),
    ("delete", TOPIC, "tuned", &[("segment.bytes", DELETE, None), ("flush.ms", DELETE, None)]),
    ("delete an unknown name", TOPIC, "tuned", &[("no.such.config", DELETE, None)]),
    ("delete a group's config", GROUP, "changed", &[(HEARTBEAT, DELETE, None)]),
    ("append to a group's number", GROUP, "changed", &[(SESSION, APPEND, Some("1"))]),
    ("delete the root logger", LOGGER, "0", &[("root", DELETE, None)]),
    ("append to a logger", LOGGER, "0", &[("root", APPEND, Some("INFO"))]),
    ("delete the log-dir throttle", BROKER, "0", &[("replica.alter.log.dirs.io.max.bytes.per.second", DELETE, None)]),
];

pub async fn incremental_alter_configs(run: &mut Run) -> Result<()> {
    for version in run.versions::<IncrementalAlterConfigsRequest>() {
        for (case, kind, name, changes) in CHANGES.iter().chain(INCREMENTAL_CHANGES) {
            run.ask(case, version, &incremental(*kind, name, changes), as_is).await?;
        }
        let mut request = incremental(TOPIC, "tuned", &[set("flush.ms", "1")]);
        run.ask("validate only", version, &request.clone().with_validate_only(true), as_is).await?;
        request.resources.extend(request.resources.clone());
        run.ask("a resource twice", version, &request, as_is).await?;
        run.settle().await?;
        let set = set_on_topic(&mut run.connection, "tuned").await?;
        run.note::<IncrementalAlterConfigsRequest>("what is set afterwards", version, set);
        let group = describe(GROUP, "changed", Some(&[SESSION, HEARTBEAT]));
        run.ask(&format!("a group after changes at {version}"), 4, &group, by_name).await?;
        let root = describe(LOGGER, "0", Some(&["root"]));
        run.ask(&format!("a logger after changes at {version}"), 4, &root, by_name).await?;
    }
    Ok(())
}

pub async fn list_config_resources(run: &mut Run) -> Result<()> {
    let cases: [(&str, i16, &[i8]); 6] = [
        ("everything", 0, &[]),
        ("topics and groups", 1, &[TOPIC, GROUP]),
        ("brokers and loggers", 1, &[BROKER, LOGGER, BROKER]),
        ("client metrics", 1, &[CLIENT_METRICS]),
        ("an unknown type", 1, &[TOPIC, 64]),
        ("no type", 1, &[0]),
    ];
    for version in run.versions::<ListConfigResourcesRequest>() {
        for (case, _, types) in cases.into_iter().filter(|case| case.1 <= version) {
            let request = ListConfigResourcesRequest::default().with_resource_types(types.into());
            run.ask(case, version, &request, |answer| {
                answer
                    .config_resources
                    .sort_by_key(|it| (it.resource_type, it.resource_name.clone()));
            })
            .await?;
        }
    }
    Ok(())
}

pub async fn alter_configs(run: &mut Run) -> Result<()> {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    for version in run.versions::<AlterConfigsRequest>() {
        for (case, kind, name, changes) in CHANGES.iter().rev() {
            let configs = changes.iter().map(|&(name, _, value)| {
                AlterableConfig::default().with_name(text(name)).with_value(value.map(text))
            });
            let resource = AlterConfigsResource::default()
                .with_resource_type(*kind)
                .with_resource_name(text(name))
                .with_configs(configs.collect());
            let request = AlterConfigsRequest::default().with_resources(vec![resource]);
            run.ask(case, version, &request, as_is).await?;
        }
        run.settle().await?;
        let set = set_on_topic(&mut run.connection, "tuned").await?;
        run.note::<AlterConfigsRequest>("what is set afterwards", version, set);
    }
    Ok(())
}
