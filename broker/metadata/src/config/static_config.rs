//! The configs that a broker was started with.

use super::setting::nearest;
use super::{Layers, Overrides, Setting, ignored};
use crate::ClusterState;
use crate::lost_records::LOST_RECORDS;

/// A broker's checked `server.properties`. The default sets nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StaticConfig {
    pub(super) values: Overrides,
    warnings: Vec<String>,
    /// Whether it has an object store.
    pub has_store: bool,
    /// The cluster whose backup a new one starts with.
    pub restore_from: Option<String>,
}

/// A setting that a broker cannot start with.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("Unknown setting {name:?}. Did you mean {nearest}?")]
    Unknown { name: String, nearest: &'static str },
    #[error("{0}")]
    Invalid(String),
}

impl StaticConfig {
    /// Checks names and values. Of two values for one name, the later counts.
    pub fn new(
        settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, ConfigError> {
        let given: Overrides = settings.into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        let mut config = Self::default();
        for (name, value) in given {
            if name == LOST_RECORDS {
                return Err(ConfigError::Invalid(format!("{name} is the controller's to set")));
            } else if let Some(setting) = Setting::on_broker(&name) {
                setting.kind_of(&name).check(&name, &value).map_err(ConfigError::Invalid)?;
                config.values.insert(name, value);
            } else if let Some(protection) = ignored::missing_protection(&name, &value) {
                return Err(ConfigError::Invalid(format!(
                    "{name} asks for {protection}, which Evenkeel would not provide; remove the \
                     setting to run without"
                )));
            } else if let Some(advice) = ignored::on_broker(&name) {
                config.warnings.push(format!("{name} has no effect in Evenkeel{advice}"));
            } else {
                return Err(ConfigError::Unknown { nearest: nearest(&name, false), name });
            }
        }
        let broker = Layers::new(&ClusterState::default(), None, &config).broker_config();
        if broker.heartbeat_interval * 2 > broker.session_timeout {
            return Err(ConfigError::Invalid(format!(
                "broker.session.timeout.ms ({}) must be at least twice \
                 broker.heartbeat.interval.ms ({})",
                broker.session_timeout.as_millis(),
                broker.heartbeat_interval.as_millis()
            )));
        }
        Ok(config)
    }

    /// Its `broker.node`.
    pub fn node(&self) -> Option<&str> {
        self.values.get("broker.node").map(String::as_str)
    }

    /// One line for each Kafka setting that was given, and has no effect here.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
