use std::fmt::Write;

use super::*;
use crate::{ClusterState, TopicId};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");

fn error(name: &str, value: &str) -> String {
    StaticConfig::new([(name, value)]).unwrap_err().to_string()
}

#[test]
fn a_misspelt_setting_is_an_error_that_names_the_nearest_real_one() {
    for (misspelt, real) in [
        ("log.retension.hours", "log.retention.hours"),
        ("num.io.thread", "num.io.threads"),
        ("segment.ms", "log.roll.ms"),
        ("log.retention.days", "log.retention.ms"),
        ("KAFKA_NUM_PARTITIONS", "num.partitions"),
        ("transaction.max.timout.ms", "transaction.max.timeout.ms"),
    ] {
        assert_eq!(
            error(misspelt, "1"),
            format!("Unknown setting {misspelt:?}. Did you mean {real}?")
        );
    }
}

#[test]
fn a_name_that_is_near_no_real_one_is_a_warning() {
    for name in ["confluent.support.customer.id", "confluent.balancer.enable", "port", "x"] {
        let config = StaticConfig::new([(name, "nobody")]).unwrap();
        assert_eq!(config.warnings(), [format!("{name:?} is unknown to Evenkeel, and is ignored")]);
    }
}

#[test]
fn a_name_that_only_looks_like_a_real_one_is_an_error() {
    for name in ["ｂｒｏｋｅｒ.ｒａｃｋ", "export num.partitions", ""] {
        assert!(error(name, "1").contains("only visible ASCII"), "{name}");
    }
}

#[test]
fn a_value_that_may_be_a_secret_is_not_kept() {
    let names = [
        "ssl.key.password",
        "listener.name.a.plain.sasl.jaas.config",
        "vendor.login",
        "metrics.secret",
    ];
    let config = StaticConfig::new(names.map(|name| (name, "hunter2"))).unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn a_bad_value_that_the_last_release_kept_is_passed_over() {
    let (state, none) = (ClusterState::default(), StaticConfig::default());
    let kept = SETTINGS.iter().filter(|it| it.was_kept_on_topics).filter_map(|it| it.topic_name);
    let own = kept.map(|name| (name.to_owned(), "much".to_owned())).collect();
    let layers = Layers::new(&state, None, &none);
    assert_eq!(layers.with_topic(&own).topic_config(), layers.topic_config());
}

#[test]
fn a_bad_value_is_an_error_that_says_what_is_accepted() {
    assert_eq!(
        error("num.partitions", "0"),
        "Invalid value \"0\" for num.partitions: it must be a whole number from 1 to 2147483647"
    );
    assert!(error("broker.heartbeat.interval.ms", "2000").contains("at least twice"));
}

#[test]
fn a_kafka_setting_without_meaning_here_is_a_warning() {
    let config = StaticConfig::new([("num.io.threads", "8"), ("log.dirs", "/x")]).unwrap();
    let expected = [
        "log.dirs has no effect in Evenkeel; use --data-dir",
        "num.io.threads has no effect in Evenkeel",
    ];
    assert_eq!(config.warnings(), expected);
}

#[test]
fn a_setting_that_asks_for_missing_protection_is_an_error_that_names_it() {
    for (name, asking, harmless) in [
        ("authorizer.class.name", "org.example.Authorizer", ""),
        ("security.inter.broker.protocol", "SASL_SSL", "plaintext"),
        ("sasl.enabled.mechanisms", "PLAIN", " "),
        ("ssl.keystore.location", "/keys.p12", ""),
        ("ssl.client.auth", "required", "none"),
        ("listener.name.outside.ssl.keystore.location", "/keys.p12", ""),
    ] {
        assert!(error(name, asking).starts_with(&format!("{name} asks for ")), "{name}");
        assert_eq!(StaticConfig::new([(name, harmless)]).unwrap().warnings().len(), 1, "{name}");
    }
}

#[test]
fn no_setting_is_both_in_the_table_and_said_to_have_no_effect() {
    assert!(ignored::ON_BROKERS.split_whitespace().all(|name| Setting::on_broker(name).is_none()));
    assert!(WITHOUT_EFFECT.iter().all(|it| it.topic_name.and_then(Setting::on_topic).is_none()));
}

#[test]
fn minus_one_hour_means_for_ever() {
    let config = StaticConfig::new([("log.retention.hours", "-1")]).unwrap();
    assert_eq!(ClusterState::default().topic_config(TopicId::nil(), 0, &config).retention_ms, None);
}

/// Values of a kind, oddly written, with its least and greatest among them.
fn extremes(kind: ValueType) -> Vec<String> {
    match kind {
        ValueType::Bool => vec!["TRUE".into(), " false ".into()],
        ValueType::Short(min) => vec![min.to_string(), i16::MAX.to_string()],
        ValueType::Int(min) => vec![min.to_string(), format!("+{}", i32::MAX)],
        ValueType::Long(min) => vec![format!(" {min}"), "7".into(), i64::MAX.to_string()],
        ValueType::Between(min, max) => vec![min.to_string(), format!("{max} ")],
        ValueType::GzipLevel => vec!["-1".into(), "1".into(), "9".into()],
        ValueType::Ratio => vec!["0".into(), "1e0".into()],
        ValueType::OneOf(words) => words.iter().map(|word| format!("{word} ")).collect(),
        ValueType::ListOf(words) => vec![String::new(), words.join(" , ")],
        ValueType::Replicas => vec!["*".into(), "0:1, 2:3".into()],
        ValueType::Name => vec![String::new(), " é ".into()],
        ValueType::Offsets => vec![String::new(), "t-0:0, +1".into()],
    }
}

#[test]
fn every_accepted_value_of_every_setting_can_be_read_and_changes_a_view() {
    let (state, none) = (ClusterState::default(), StaticConfig::default());
    let view = |layers: Layers<'_>| {
        let for_controller = (layers.min_isr(), layers.allows_unclean_election());
        (layers.topic_config(), layers.broker_config(), for_controller)
    };
    let plain = Layers::new(&state, None, &none);
    let has_view = |it: &&Setting| it.scope != Scope::Broker && it.kind != ValueType::Offsets;
    for setting in SETTINGS.iter().filter(has_view) {
        let names = setting.broker_names().map(|(name, _)| name).chain(setting.topic_name);
        for name in names {
            let kind = setting.kind_of(name);
            setting.default.inspect(|default| setting.kind.check(name, default).unwrap());
            let views = extremes(kind).into_iter().map(|value| {
                kind.check(name, &value).unwrap();
                let mut fixed = StaticConfig::default();
                fixed.values.insert(name.into(), value);
                view(Layers::new(&state, None, &fixed).with_topic(&fixed.values))
            });
            assert!(views.filter(|changed| *changed != view(plain)).count() > 0, "{name}");
        }
    }
}

fn default(setting: &Setting) -> String {
    match (setting.default, setting.aliases.last()) {
        (None, _) => "unset".into(),
        (Some(""), _) => "empty".into(),
        (Some(value), _) if value == i64::MAX.to_string() => "no limit".into(),
        (Some(value), Some(_)) => format!("{value} hours"),
        (Some(value), None) => format!("`{value}`"),
    }
}

fn tables() -> String {
    let mut text = String::from("## Topic configs\n\n");
    text += "| Name | Default | Broker's default for it | Meaning |\n|---|---|---|---|\n";
    for setting in SETTINGS {
        let Some(name) = setting.topic_name else { continue };
        let inherits: Vec<_> =
            setting.broker_names().map(|(name, _)| format!("`{name}`")).collect();
        let (default, inherits) = (default(setting), inherits.join(", "));
        writeln!(text, "| `{name}` | {default} | {inherits} | {} |", setting.doc).unwrap();
    }
    text += "\n## Topic configs without effect\n\n";
    text += "These are checked, kept and shown. The `remote.` ones take only their defaults.\n\n";
    text += "| Name | Default | Why it has no meaning here |\n|---|---|---|\n";
    for setting in WITHOUT_EFFECT {
        let (name, default) = (setting.topic_name.unwrap(), default(setting));
        writeln!(text, "| `{name}` | {default} | {} |", setting.doc).unwrap();
    }
    text +=
        "\n## Broker configs\n\n| Name | Default | While running | Meaning |\n|---|---|---|---|\n";
    for setting in SETTINGS.iter().filter(|setting| setting.topic_name.is_none()) {
        let scope = match setting.scope {
            Scope::Static => "no",
            Scope::Dynamic => "yes",
            Scope::Cluster => "for all brokers",
            Scope::Broker => "for one broker",
        };
        let (name, default) = (setting.broker_name.unwrap(), default(setting));
        writeln!(text, "| `{name}` | {default} | {scope} | {} |", setting.doc).unwrap();
    }
    text
}

#[test]
fn the_docs_list_every_setting_as_the_table_has_it() {
    let page = std::fs::read_to_string(DOCS).unwrap();
    let (prose, _) = page.split_once("## Topic configs\n").unwrap();
    let expected = format!("{prose}{}", tables());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(DOCS, expected).unwrap();
    }
    assert!(page == expected, "stale: run UPDATE_DOCS=1 cargo test -p evenkeel-metadata docs");
    assert!(ignored::RETIRED_ON_TOPICS.split_whitespace().all(|name| prose.contains(name)));
}
