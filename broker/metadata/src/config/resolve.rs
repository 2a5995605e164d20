//! Which value wins (KIP-226): the topic's, the broker's, the cluster's, the static, the default.

use super::{Overrides, SETTINGS, Scope, Setting, StaticConfig, ValueType, WITHOUT_EFFECT};
use crate::partition::min_isr;
use crate::{BrokerId, ClusterState, ConfigOwner};

static NOTHING: Overrides = Overrides::new();
const NO_EFFECT: &str = "Has no effect in Evenkeel.";

/// Where a value was set, numbered as in Kafka's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    Cluster = 3,
    Static = 4,
    Default = 5,
    Logger = 6,
    Group = 8,
}

/// One of the values that compete for a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synonym<'a> {
    pub name: &'a str,
    pub value: &'a str,
    pub source: Source,
}

/// A config as DescribeConfigs shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Described<'a> {
    pub name: &'a str,
    pub value: Option<String>,
    pub source: Source,
    pub read_only: bool,
    /// Whether it has a value that is not shown.
    pub is_secret: bool,
    /// None for a config that was accepted, but has no effect.
    pub kind: Option<ValueType>,
    pub doc: &'static str,
    /// Strongest first.
    pub synonyms: Vec<Synonym<'a>>,
}

impl<'a> Described<'a> {
    /// A value that no config competes for, and that no request changes.
    pub fn fact(name: &'a str, value: Option<String>, source: Source, doc: &'static str) -> Self {
        let (kind, synonyms) = (Some(ValueType::Name), Vec::new());
        Self { name, value, source, read_only: true, is_secret: false, kind, doc, synonyms }
    }
}

/// Every place in which a value can be set, as one broker sees them.
#[derive(Clone, Copy, Debug)]
pub struct Layers<'a> {
    topic: &'a Overrides,
    broker: &'a Overrides,
    cluster: &'a Overrides,
    fixed: &'a StaticConfig,
    pub(super) is_tiered: bool,
}

impl<'a> Layers<'a> {
    /// The layers of a broker, or with None, those that all brokers share.
    pub fn new(state: &'a ClusterState, broker: Option<BrokerId>, fixed: &'a StaticConfig) -> Self {
        Self {
            topic: &NOTHING,
            broker: broker.map_or(&NOTHING, |id| state.overrides(ConfigOwner::Broker(id))),
            cluster: state.overrides(ConfigOwner::Cluster),
            fixed,
            is_tiered: state.is_tiered(),
        }
    }

    /// The same layers, under a topic's own configs.
    pub fn with_topic(self, topic: &'a Overrides) -> Self {
        Self { topic, ..self }
    }

    /// Every value that is set for a setting, strongest first, each with the size of its unit.
    fn candidates(self, setting: &'static Setting) -> impl Iterator<Item = (Synonym<'a>, i64)> {
        let is_valid =
            |value: &&String| !setting.was_kept_on_topics || setting.kind.check("", value).is_ok();
        let find = move |layer: &'a Overrides, source, name, unit| {
            layer.get(name).filter(is_valid).map(|value| (Synonym { name, value, source }, unit))
        };
        let layers = [
            (self.broker, Source::Broker),
            (self.cluster, Source::Cluster),
            (&self.fixed.values, Source::Static),
        ];
        let own = setting.topic_name.and_then(|name| find(self.topic, Source::Topic, name, 1));
        let inherited = setting.broker_names().flat_map(move |(name, unit)| {
            layers.into_iter().filter_map(move |(layer, source)| find(layer, source, name, unit))
        });
        let weakest = setting.broker_names().last().or(setting.topic_name.map(|name| (name, 1)));
        let default = weakest
            .zip(setting.default)
            .map(|((name, unit), value)| (Synonym { name, value, source: Source::Default }, unit));
        own.into_iter().chain(inherited).chain(default)
    }

    /// The value that wins, in the setting's own unit.
    pub(crate) fn value(self, setting: &'static Setting) -> Option<String> {
        let (winner, unit) = self.candidates(setting).next()?;
        Some(match winner.value.trim().parse::<i64>() {
            Ok(number) if unit > 1 => number.saturating_mul(unit).max(-1).to_string(),
            _ => setting.kind.normalize(winner.value),
        })
    }

    /// Every config of a topic with this many replicas, by name.
    pub fn describe_topic(self, replication_factor: usize) -> Vec<Described<'a>> {
        let known = SETTINGS.iter().chain(WITHOUT_EFFECT).filter_map(|setting| {
            let synonyms: Vec<_> = self.candidates(setting).map(|(synonym, _)| synonym).collect();
            Some(Described {
                name: setting.topic_name?,
                value: self.value(setting).or_else(|| {
                    (setting.topic_name == Some("remote.storage.enable"))
                        .then(|| self.is_tiered.to_string())
                }),
                source: synonyms.first().map_or(Source::Default, |first| first.source),
                read_only: false,
                is_secret: false,
                kind: Some(setting.kind),
                doc: setting.doc,
                synonyms,
            })
        });
        let own = without_effect(self.topic, Source::Topic, Setting::on_topic);
        finish(known.chain(own), replication_factor)
    }

    /// Every config of the broker, by name, in a cluster with this automatic replication factor.
    pub fn describe_broker(self, replication_factor: usize) -> Vec<Described<'a>> {
        let known = SETTINGS.iter().flat_map(|setting| {
            setting.broker_names().map(move |(name, _)| self.describe_on_broker(setting, name))
        });
        let own = without_effect(self.broker, Source::Broker, Setting::on_broker);
        let shared = without_effect(self.cluster, Source::Cluster, Setting::on_broker);
        let fixed = self.fixed.without_effect.iter().map(|(name, value)| Described {
            is_secret: value.is_none(),
            kind: None,
            ..Described::fact(name, value.clone(), Source::Static, NO_EFFECT)
        });
        finish(known.chain(own).chain(shared).chain(fixed), replication_factor)
    }

    /// The configs that are set as the default for every broker.
    pub fn describe_cluster(self) -> Vec<Described<'a>> {
        let mut all = Self { broker: &NOTHING, ..self }.describe_broker(1);
        all.retain(|config| self.cluster.contains_key(config.name));
        all.iter_mut().for_each(|config| config.synonyms.truncate(1));
        all
    }

    pub(super) fn describe_on_broker(
        self,
        setting: &'static Setting,
        name: &'static str,
    ) -> Described<'a> {
        let weaker: Vec<_> = setting.broker_names().skip_while(|it| it.0 != name).collect();
        let synonyms: Vec<_> = (self.candidates(setting).map(|(synonym, _)| synonym))
            .filter(|synonym| weaker.iter().any(|it| it.0 == synonym.name))
            .collect();
        let own = synonyms.iter().find(|synonym| synonym.name == name);
        Described {
            name,
            value: own.map(|own| setting.kind.normalize(own.value)),
            source: own.map_or(Source::Default, |own| own.source),
            read_only: setting.scope_of(name) == Scope::Static,
            is_secret: false,
            kind: Some(setting.kind_of(name)),
            doc: setting.doc,
            synonyms,
        }
    }
}

fn without_effect<'a>(
    layer: &'a Overrides,
    source: Source,
    known: fn(&str) -> Option<&'static Setting>,
) -> impl Iterator<Item = Described<'a>> {
    layer.iter().filter(move |(name, _)| known(name).is_none()).map(move |(name, value)| {
        Described {
            name,
            value: Some(value.clone()),
            source,
            read_only: false,
            is_secret: false,
            kind: None,
            doc: NO_EFFECT,
            synonyms: vec![Synonym { name, value, source }],
        }
    })
}

/// Sorts the configs, and fills in the defaults that follow from the replication factor.
fn finish<'a>(
    configs: impl Iterator<Item = Described<'a>>,
    replication_factor: usize,
) -> Vec<Described<'a>> {
    let mut configs: Vec<_> = configs.collect();
    configs.sort_by_key(|config| config.name);
    configs.dedup_by_key(|config| config.name);
    for config in configs.iter_mut().filter(|config| config.value.is_none()) {
        config.value = match config.name {
            "default.replication.factor" => Some(replication_factor.to_string()),
            "min.insync.replicas" => Some(min_isr(None, replication_factor).to_string()),
            _ => None,
        };
    }
    configs
}
