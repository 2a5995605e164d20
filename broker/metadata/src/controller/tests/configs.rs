use super::*;
use crate::config::{Layers, Source};

#[test]
fn the_topic_beats_the_broker_which_beats_the_cluster_which_beats_the_file() {
    let mut cluster =
        Cluster::with(2, &[("log.retention.hours", "2"), ("log.retention.minutes", "1")]);
    cluster.create(topic("t")).unwrap();
    let retention = |cluster: &Cluster| {
        [0, 1]
            .map(|broker| cluster.state.topic_config(P.topic, broker, &cluster.fixed).retention_ms)
    };
    assert_eq!(retention(&cluster), [Some(60_000); 2]);
    cluster.set(ConfigResource::Cluster, "log.retention.ms", "3").unwrap();
    cluster.set(ConfigResource::Broker(1), "log.retention.ms", "2").unwrap();
    assert_eq!(retention(&cluster), [Some(3), Some(2)]);
    cluster.set(topic_t(), "retention.ms", "-1").unwrap();
    assert_eq!(retention(&cluster), [None; 2]);

    let own = cluster.state.overrides(ConfigOwner::Topic(P.topic));
    let all =
        Layers::new(&cluster.state, Some(1), &cluster.fixed).with_topic(own).describe_topic(2);
    let described = all.iter().find(|config| config.name == "retention.ms").unwrap();
    let synonyms: Vec<_> = described.synonyms.iter().map(|it| (it.value, it.source)).collect();
    let expected = [
        ("-1", Source::Topic),
        ("2", Source::Broker),
        ("3", Source::Cluster),
        ("1", Source::Static),
        ("2", Source::Static),
        ("168", Source::Default),
    ];
    assert_eq!(synonyms, expected);
}

#[test]
fn the_minimum_isr_follows_its_config_and_is_capped_at_the_replicas() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.set(ConfigResource::Cluster, "min.insync.replicas", "5").unwrap();
    cluster.kill(2);
    assert_eq!((cluster.p().min_isr, &cluster.p().eligible[..]), (3, &[2][..]));
    cluster.set(topic_t(), "min.insync.replicas", "1").unwrap();
    assert_eq!((cluster.p().min_isr, &cluster.p().eligible[..]), (1, &[][..]));
}

#[test]
fn a_new_controller_applies_the_minimum_isr_that_it_was_started_with() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.fixed = StaticConfig::new([("min.insync.replicas", "3")]).unwrap();
    cluster.fail_over();
    assert_eq!(cluster.p().min_isr, 3);
}

#[test]
fn lists_can_be_appended_to_and_subtracted_from() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    for (operation, expected) in [
        (ConfigOperation::Append("compact, delete".into()), "delete,compact"),
        (ConfigOperation::Subtract("delete".into()), "compact"),
    ] {
        cluster.alter(topic_t(), "cleanup.policy", operation).unwrap();
        assert_eq!(
            cluster.state.overrides(ConfigOwner::Topic(P.topic))["cleanup.policy"],
            expected
        );
    }
    let outcome = cluster.alter(topic_t(), "retention.ms", ConfigOperation::Append("1".into()));
    assert_eq!(outcome, Err(ResponseError::InvalidConfig));
}

#[test]
fn a_resources_changes_are_made_all_or_not_at_all() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    cluster.set(topic_t(), "segment.ms", "1").unwrap();
    let mut replace = |configs: &[(&str, &str)], validate_only| {
        let set = |&(name, value): &(&str, &str)| (name.into(), ConfigOperation::Set(value.into()));
        let operations = configs.iter().map(set).collect();
        let resources = vec![AlterConfig { resource: topic_t(), replace: true, operations }];
        let outcome = cluster.ask_one(Request::AlterConfigs { resources, validate_only });
        let names = cluster.state.overrides(ConfigOwner::Topic(P.topic)).keys();
        (outcome.is_ok(), names.cloned().collect::<String>())
    };
    let lags = [("min.compaction.lag.ms", "2"), ("max.compaction.lag.ms", "1")];
    assert_eq!(replace(&lags, false), (false, "segment.ms".into()));
    assert_eq!(replace(&[("flush.ms", "1")], true), (true, "segment.ms".into()));
    assert_eq!(replace(&[("flush.ms", "1")], false), (true, "flush.ms".into()));
}

#[test]
fn a_config_is_refused_where_it_could_not_take_effect() {
    use ConfigResource::Broker;
    let mut cluster = Cluster::with_partition(1, &[0]);
    for (resource, name, value) in [
        (Broker(0), "log.retention.hours", "1"),
        (Broker(0), "min.insync.replicas", "1"),
        (Broker(0), "ssl.keystore.password", "secret"),
        (Broker(9), "log.retention.ms", "1"),
        (ConfigResource::Cluster, "cordoned.log.dirs", "*"),
        (topic_t(), "remote.storage.enable", "true"),
        (topic_t(), "remote.log.copy.disable", "true"),
        (topic_t(), "remote.copy.lag.ms", "1000"),
        (ConfigResource::Group("g".into()), "share.session.timeout.ms", "50000"),
        (ConfigResource::Group("g".repeat(1025)), "consumer.session.timeout.ms", "50000"),
        (topic_t(), "leader.replication.throttled.replicas", "0:1,*"),
    ] {
        assert!(cluster.set(resource, name, value).is_err(), "{name}");
    }
}

#[test]
fn kafkas_harmless_tuning_is_kept_with_a_warning() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    cluster.set(topic_t(), "segment.index.bytes", "1024").unwrap();
    assert_eq!(
        cluster.notices.last(),
        Some(&Notice::ConfigWithoutEffect("segment.index.bytes".into()))
    );
}
