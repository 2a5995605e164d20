//! Kafka's topic, broker and group configs: which exist, what they accept, and which value wins.
//!
//! To add one, add its row to `table.rs`, and its field to a view in `views.rs`.

mod groups;
mod ignored;
mod resolve;
mod setting;
mod static_config;
mod table;
#[cfg(test)]
mod tests;
mod views;

use std::collections::BTreeMap;

pub use groups::GroupConfig;
pub(crate) use groups::check_group;
pub use resolve::{Described, Layers, Source, Synonym};
pub use setting::{Scope, Setting, ValueType};
pub(crate) use setting::{check_dynamic, list_items};
pub use static_config::{ConfigErrors, StaticConfig};
pub use table::{SETTINGS, WITHOUT_EFFECT};
pub use views::{
    BrokerConfig, Compression, InternalTopicConfig, ThrottledReplicas, TimestampType, TopicConfig,
};

/// Configs that were set, by name, as they were written.
pub type Overrides = BTreeMap<String, String>;
