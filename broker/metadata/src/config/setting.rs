//! What a row of the table says, and the checking of values against it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::{SETTINGS, ThrottledReplicas, WITHOUT_EFFECT, ignored};
use crate::error::refuse;
use crate::lost_records::LostRecords;
use crate::{ApiError, ClusterState, ConfigOwner, FormatLevel};

/// A Kafka string holds no more.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;
const MAX_NAME_BYTES: usize = 255;

/// One setting, under all its names.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Its name on a topic, if a topic can set it.
    pub topic_name: Option<&'static str>,
    /// Its name on a broker, if a broker can set it.
    pub broker_name: Option<&'static str>,
    /// Static names in coarser units, with the size of each unit. The first that is set wins.
    pub aliases: &'static [(&'static str, i64)],
    pub kind: ValueType,
    /// In the unit of the last alias, if it has any. None where `doc` says how it is derived.
    pub default: Option<&'static str>,
    /// How `broker_name` can be set.
    pub scope: Scope,
    /// The format level from which it can be set while the cluster runs.
    pub since: FormatLevel,
    /// Whether the last release kept it on topics, unchecked and without effect. They then take it
    /// below that level too, and a stored value may be invalid.
    pub was_kept_on_topics: bool,
    pub doc: &'static str,
}

/// How a broker config can be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only at start.
    Static,
    /// Also while running, for one broker or as the default for all.
    Dynamic,
    /// Also while running, but only for all brokers at once.
    Cluster,
    /// Also while running, but only for one broker.
    Broker,
}

/// The values that a setting accepts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    Bool,
    /// 16 bits, from this minimum.
    Short(i64),
    /// 32 bits, from this minimum.
    Int(i64),
    /// 32 bits, from the first to the second.
    Between(i64, i64),
    /// From 1 to 9, or -1.
    GzipLevel,
    /// 64 bits, from this minimum.
    Long(i64),
    /// From 0 to 1.
    Ratio,
    OneOf(&'static [&'static str]),
    /// Any of these, separated by commas.
    ListOf(&'static [&'static str]),
    /// `partition:broker` pairs separated by commas, or `*`.
    Replicas,
    /// One line of text.
    Name,
    /// `topic-partition:offset` items separated by commas, and `+N` for those left out.
    Offsets,
}

impl ValueType {
    /// Whether values can be appended to it and subtracted from it.
    pub fn is_list(self) -> bool {
        matches!(self, Self::ListOf(_) | Self::Replicas | Self::Offsets)
    }

    /// What it accepts, in words.
    pub fn expects(self) -> String {
        match self {
            Self::Bool => "true or false".into(),
            Self::Short(min) => format!("a whole number from {min} to {}", i16::MAX),
            Self::Int(min) => format!("a whole number from {min} to {}", i32::MAX),
            Self::Between(min, max) => format!("a whole number from {min} to {max}"),
            Self::GzipLevel => "a whole number from 1 to 9, or -1".into(),
            Self::Long(i64::MIN) => "a whole number".into(),
            Self::Long(min) => format!("a whole number of at least {min}"),
            Self::Ratio => "a number from 0 to 1".into(),
            Self::OneOf(words) => format!("one of {}", words.join(", ")),
            Self::ListOf(words) => format!("a list of: {}", words.join(", ")),
            Self::Replicas => "a list of partition:broker pairs, or *".into(),
            Self::Name => format!("one line of at most {MAX_NAME_BYTES} bytes"),
            Self::Offsets => "a list of topic-partition:offset items".into(),
        }
    }

    pub(super) fn check(self, name: &str, value: &str) -> Result<(), String> {
        let text = value.trim();
        let within = |min, max| text.parse::<i64>().is_ok_and(|n| (min..=max).contains(&n));
        let accepted = match self {
            Self::Bool => ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word)),
            Self::Short(min) => within(min, i16::MAX.into()),
            Self::Int(min) => within(min, i32::MAX.into()),
            Self::Between(min, max) => within(min, max),
            Self::GzipLevel => within(1, 9) || within(-1, -1),
            Self::Long(min) => within(min, i64::MAX),
            Self::Ratio => text.parse::<f64>().is_ok_and(|n| (0.0..=1.0).contains(&n)),
            Self::OneOf(words) => words.contains(&text),
            Self::ListOf(words) => list_items(text).all(|item| words.contains(&item)),
            Self::Replicas => ThrottledReplicas::parse(text).is_some(),
            Self::Name => text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control),
            Self::Offsets => LostRecords::parse(text).is_some(),
        };
        if accepted {
            return Ok(());
        }
        Err(format!("Invalid value {value:?} for {name}: it must be {}", self.expects()))
    }

    /// A checked value as Kafka shows it.
    pub(super) fn normalize(self, value: &str) -> String {
        let text = value.trim();
        let normal = match self {
            Self::Bool => Some(text.to_ascii_lowercase()),
            Self::Short(_) | Self::Int(_) | Self::Between(..) | Self::GzipLevel | Self::Long(_) => {
                text.parse::<i64>().ok().map(|number| number.to_string())
            }
            Self::Ratio => text.parse::<f64>().ok().map(|number| format!("{number:?}")),
            Self::OneOf(_) | Self::Name => None,
            Self::ListOf(_) | Self::Replicas | Self::Offsets => {
                Some(Vec::from_iter(list_items(text)).join(","))
            }
        };
        normal.unwrap_or_else(|| text.to_owned())
    }
}

/// The items of a comma-separated list.
pub(crate) fn list_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

type ByName = LazyLock<BTreeMap<&'static str, &'static Setting>>;

static ON_TOPICS: ByName =
    LazyLock::new(|| SETTINGS.iter().filter_map(|row| Some((row.topic_name?, row))).collect());

static ON_BROKERS: ByName = LazyLock::new(|| {
    SETTINGS.iter().flat_map(|row| row.broker_names().map(move |(name, _)| (name, row))).collect()
});

impl Setting {
    pub fn on_topic(name: &str) -> Option<&'static Self> {
        ON_TOPICS.get(name).copied()
    }

    /// The setting that a broker knows by this name or alias.
    pub fn on_broker(name: &str) -> Option<&'static Self> {
        ON_BROKERS.get(name).copied()
    }

    /// The setting that `owner` knows by this name.
    pub(crate) fn of(owner: ConfigOwner, name: &str) -> Option<&'static Self> {
        match owner {
            ConfigOwner::Topic(_) => Self::on_topic(name),
            _ => Self::on_broker(name),
        }
    }

    /// Its names on a broker, strongest first, each with the size of its unit.
    pub fn broker_names(&self) -> impl Iterator<Item = (&'static str, i64)> {
        self.broker_name.map(|name| (name, 1)).into_iter().chain(self.aliases.iter().copied())
    }

    /// What one of its names accepts. Kafka's aliases are 32 bits wide.
    pub fn kind_of(&self, name: &str) -> ValueType {
        match self.kind {
            ValueType::Long(min) if self.is_alias(name) => ValueType::Int(min.max(i32::MIN.into())),
            kind => kind,
        }
    }

    /// How one of its broker names can be set.
    pub fn scope_of(&self, name: &str) -> Scope {
        if self.is_alias(name) { Scope::Static } else { self.scope }
    }

    fn is_alias(&self, name: &str) -> bool {
        self.aliases.iter().any(|&(alias, _)| alias == name)
    }
}

/// The real name that a misspelt one stands for, if any is near.
pub(super) fn nearest(name: &str, on_topic: bool) -> Option<&'static str> {
    const MOST_EDITS: usize = 4;
    // The variables of Kafka's container images spell a name like KAFKA_LOG_DIRS.
    let name = String::from_iter(name.chars().take(100)).to_lowercase().replace(['_', '-'], ".");
    let name = name.strip_prefix("kafka.").unwrap_or(&name);
    // Kafka's own name for the same setting on the other kind of resource is the best guess.
    let (counterpart, names): (_, Vec<_>) = match on_topic {
        true => (
            Setting::on_broker(name).and_then(|setting| setting.topic_name),
            SETTINGS.iter().chain(WITHOUT_EFFECT).filter_map(|it| it.topic_name).collect(),
        ),
        false => (
            Setting::on_topic(name).and_then(|setting| setting.broker_name),
            ON_BROKERS.keys().copied().chain(ignored::ON_BROKERS.split_whitespace()).collect(),
        ),
    };
    counterpart.or_else(|| closest(name, names, (name.len() / 4).min(MOST_EDITS)))
}

/// The setting with an effect that a name in one of Kafka's open families is a slip away from.
pub(super) fn slip_of(name: &str) -> Option<&'static str> {
    closest(name, ON_BROKERS.keys().copied().filter(|real| real.len().abs_diff(name.len()) < 2), 1)
}

fn closest(
    name: &str,
    names: impl IntoIterator<Item = &'static str>,
    most_edits: usize,
) -> Option<&'static str> {
    let distances = names.into_iter().map(|real| (strsim::damerau_levenshtein(name, real), real));
    distances.min().filter(|(edits, _)| *edits <= most_edits).map(|(_, real)| real)
}

fn suggestion(name: &str, on_topic: bool) -> String {
    nearest(name, on_topic).map(|real| format!(" Did you mean {real}?")).unwrap_or_default()
}

fn check_on_topic(name: &str, value: &str) -> Result<bool, ApiError> {
    let idle = WITHOUT_EFFECT.iter().find(|it| it.topic_name == Some(name));
    let Some(setting) = Setting::on_topic(name).or(idle) else {
        if ignored::is_retired_on_topics(name) {
            return Ok(false);
        }
        refuse!(InvalidConfig, "Unknown topic config name: {name}.{}", suggestion(name, true));
    };
    if let Err(problem) = setting.kind.check(name, value) {
        refuse!(InvalidConfig, "{problem}.");
    }
    // Whoever sets one of these counts on what becomes of the uploaded records.
    if let Some(default) = idle.and_then(|it| it.default).filter(|_| name.starts_with("remote."))
        && setting.kind.normalize(value) != default
    {
        refuse!(InvalidConfig, "In Evenkeel, {name} can only be {default}. {}", setting.doc);
    }
    Ok(idle.is_none())
}

/// Checks a config that is set while the cluster runs. False means that it is Kafka's, and
/// harmless, but has no effect here.
pub(crate) fn check_dynamic(
    state: &ClusterState,
    owner: ConfigOwner,
    name: &str,
    value: &str,
) -> Result<bool, ApiError> {
    if value.len() > MAX_VALUE_BYTES {
        refuse!(InvalidConfig, "The value of {name} is longer than {MAX_VALUE_BYTES} bytes.");
    }
    let was_kept = |it: &Setting| it.was_kept_on_topics && matches!(owner, ConfigOwner::Topic(_));
    if let Some(setting) = Setting::of(owner, name).filter(|it| !was_kept(it)) {
        state.require_format_level(setting.since, name)?;
    }
    if let ConfigOwner::Topic(_) = owner {
        return check_on_topic(name, value);
    }
    let Some(setting) = Setting::on_broker(name) else {
        if ignored::is_tuning(name) {
            return Ok(false);
        }
        if ignored::on_broker(name).is_some() {
            refuse!(InvalidRequest, "{name} has no meaning in Evenkeel.");
        }
        refuse!(InvalidConfig, "Unknown broker config name: {name}.{}", suggestion(name, false));
    };
    match (setting.scope_of(name), owner) {
        (Scope::Static, _) => {
            refuse!(InvalidRequest, "Cannot update {name} dynamically: it is read at start.")
        }
        (Scope::Cluster, ConfigOwner::Broker(_)) => {
            refuse!(InvalidConfig, "{name} can be set for all brokers, but not for one.")
        }
        (Scope::Broker, ConfigOwner::Cluster) => {
            refuse!(InvalidRequest, "{name} can be set for one broker, but not for all.")
        }
        _ => match setting.kind.check(name, value) {
            Ok(()) => Ok(true),
            Err(problem) => refuse!(InvalidRequest, "{problem}."),
        },
    }
}
