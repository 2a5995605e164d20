//! Reads and changes the settings of topics and brokers.

use std::collections::BTreeMap;

use evenkeel_planner::BrokerId;
use kafka_protocol::{
    messages::{
        DescribeConfigsRequest, IncrementalAlterConfigsRequest, TopicName,
        describe_configs_request::DescribeConfigsResource,
        describe_configs_response::DescribeConfigsResult,
        incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig},
    },
    protocol::StrBytes,
};

use crate::{Admin, Error, error::check};

const SET: i8 = 0;
const DELETE: i8 = 1;

/// One setting, as a broker describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    /// `None` if it has no value, or a secret one.
    pub value: Option<String>,
    /// Where the value comes from.
    pub source: ConfigSource,
    /// It can change only with a restart.
    pub read_only: bool,
}

/// Where a setting's value comes from, the strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    /// Set on the topic.
    Topic,
    /// Set on the broker, while it runs.
    Broker,
    /// Set on all brokers, while they run.
    Cluster,
    /// In the broker's file.
    Static,
    /// Not set.
    Default,
}

#[derive(Clone, Copy)]
pub(crate) enum ConfigResource<'a> {
    Topic(&'a str),
    /// `None` is the default for all brokers.
    Broker(Option<BrokerId>),
}

impl ConfigResource<'_> {
    fn type_and_name(self) -> (i8, StrBytes) {
        match self {
            Self::Topic(name) => (2, text(name)),
            Self::Broker(id) => (4, id.map(|id| id.to_string()).unwrap_or_default().into()),
        }
    }
}

impl Admin {
    /// A broker's settings, or with `None` those that are set for all brokers.
    pub async fn broker_configs(
        &self,
        broker: Option<BrokerId>,
    ) -> Result<BTreeMap<String, ConfigEntry>, Error> {
        let request = describe([ConfigResource::Broker(broker)], None);
        let response = match broker {
            Some(id) => self.pool.ask(&self.pool.node(id).await?, &request).await?,
            None => self.pool.ask_any(&request, |_| Ok(())).await?,
        };
        entries(response.results.first().ok_or(Error::Incomplete)?)
    }

    /// Sets a broker's settings, or with `None` those of all brokers. A value of `None` deletes.
    pub async fn alter_broker_configs(
        &self,
        broker: Option<BrokerId>,
        changes: &BTreeMap<String, Option<String>>,
    ) -> Result<(), Error> {
        self.alter_broker(broker, changes, false).await
    }

    pub(crate) async fn alter_broker(
        &self,
        broker: Option<BrokerId>,
        changes: &BTreeMap<String, Option<String>>,
        validate_only: bool,
    ) -> Result<(), Error> {
        let changes = changes.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
        let request = IncrementalAlterConfigsRequest::default()
            .with_validate_only(validate_only)
            .with_resources(vec![alteration(ConfigResource::Broker(broker), changes)]);
        // Kafka takes a broker's settings only from that broker. Evenkeel takes a dead one's too.
        let node = match broker {
            Some(id) => self.pool.node(id).await.ok(),
            None => None,
        };
        let response = match node {
            Some(node) => self.pool.ask(&node, &request).await?,
            None => self.pool.ask_controller(&request).await?,
        };
        let result = response.responses.first().ok_or(Error::Incomplete)?;
        check(result.error_code, result.error_message.as_ref())
    }
}

/// Asks for the named settings, or for all.
pub(crate) fn describe<'a>(
    resources: impl IntoIterator<Item = ConfigResource<'a>>,
    names: Option<&[&str]>,
) -> DescribeConfigsRequest {
    let names: Option<Vec<_>> = names.map(|names| names.iter().copied().map(text).collect());
    let resources = resources.into_iter().map(ConfigResource::type_and_name).map(|(kind, name)| {
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(names.clone())
    });
    DescribeConfigsRequest::default().with_resources(resources.collect())
}

pub(crate) fn entries(
    result: &DescribeConfigsResult,
) -> Result<BTreeMap<String, ConfigEntry>, Error> {
    check(result.error_code, result.error_message.as_ref())?;
    let entries = result.configs.iter().map(|config| {
        let source = match config.config_source {
            1 => ConfigSource::Topic,
            2 => ConfigSource::Broker,
            3 => ConfigSource::Cluster,
            4 => ConfigSource::Static,
            _ => ConfigSource::Default,
        };
        let value = config.value.as_ref().map(ToString::to_string);
        (config.name.to_string(), ConfigEntry { value, source, read_only: config.read_only })
    });
    Ok(entries.collect())
}

pub(crate) fn alteration<'a>(
    resource: ConfigResource,
    changes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> AlterConfigsResource {
    let (kind, name) = resource.type_and_name();
    let configs = changes.into_iter().map(|(name, value)| {
        AlterableConfig::default()
            .with_name(text(name))
            .with_config_operation(if value.is_some() { SET } else { DELETE })
            .with_value(value.map(text))
    });
    AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(name)
        .with_configs(configs.collect())
}

pub(crate) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}
