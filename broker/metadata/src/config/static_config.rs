//! The configs that a broker was started with.

use std::collections::BTreeMap;

use super::setting::{nearest, slip_of};
use super::{Layers, Overrides, Setting, ignored};
use crate::ClusterState;
use crate::lost_records::LOST_RECORDS;

/// A broker's checked `server.properties`. The default sets nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StaticConfig {
    pub(super) values: Overrides,
    /// The other names that were given, each with its value unless that may be a secret.
    pub(super) without_effect: BTreeMap<String, Option<String>>,
    warnings: Vec<String>,
    /// Whether it has an object store.
    pub has_store: bool,
    /// The cluster whose backup a new one starts with.
    pub restore_from: Option<String>,
}

/// Every setting that a broker cannot start with, each with its cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ConfigErrors(pub Vec<String>);

impl std::fmt::Display for ConfigErrors {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0[..] {
            [only] => out.write_str(only),
            all => write!(out, "{} settings are wrong:\n  {}", all.len(), all.join("\n  ")),
        }
    }
}

impl StaticConfig {
    /// Checks names and values. Of two values for one name, the later counts.
    pub fn new(
        settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, ConfigErrors> {
        let given: Overrides = settings.into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        let mut config = Self::default();
        let mut errors: Vec<_> =
            given.into_iter().filter_map(|(name, value)| config.take(name, value).err()).collect();
        let broker = Layers::new(&ClusterState::default(), None, &config).broker_config();
        if broker.heartbeat_interval * 2 > broker.session_timeout {
            errors.push(format!(
                "broker.session.timeout.ms ({}) must be at least twice \
                 broker.heartbeat.interval.ms ({})",
                broker.session_timeout.as_millis(),
                broker.heartbeat_interval.as_millis()
            ));
        }
        if errors.is_empty() { Ok(config) } else { Err(ConfigErrors(errors)) }
    }

    fn take(&mut self, name: String, value: String) -> Result<(), String> {
        if name == LOST_RECORDS {
            return Err(format!("{name} is the controller's to set"));
        }
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(
                "{name:?} is no setting: a name has only visible ASCII characters"
            ));
        }
        if let Some(setting) = Setting::on_broker(&name) {
            setting.kind_of(&name).check(&name, &value)?;
            self.values.insert(name, value);
            return Ok(());
        }
        if let Some(protection) = ignored::missing_protection(&name, &value) {
            return Err(format!(
                "{name} asks for {protection}, which Evenkeel would not provide; remove the \
                 setting to run without"
            ));
        }
        let advice = ignored::on_broker(&name);
        let meant = if advice.is_some() { slip_of(&name) } else { nearest(&name, false) };
        if let Some(real) = meant {
            return Err(format!("Unknown setting {name:?}. Did you mean {real}?"));
        }
        // Vendors and plug-ins have names of their own, which Kafka passes over too.
        self.warnings.push(match advice {
            Some(advice) => format!("{name} has no effect in Evenkeel{advice}"),
            None => format!("{name:?} is unknown to Evenkeel, and is ignored"),
        });
        self.show(name, value);
        Ok(())
    }

    /// Has DescribeConfigs show a setting that is not in the table.
    pub fn show(&mut self, name: String, value: String) {
        let value = ignored::is_public(&name).then_some(value);
        self.without_effect.insert(name, value);
    }

    /// Its `broker.node`.
    pub fn node(&self) -> Option<&str> {
        self.values.get("broker.node").map(String::as_str)
    }

    /// One line for each setting that was given, and has no effect here.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
