//! DescribeConfigs.

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::config::{Described, Layers, Overrides, Source, ValueType};
use evenkeel_metadata::{ClusterState, ConfigResource};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::config_resources::{TOPIC, Target, target};
use super::{Outcome, code, distinct, invalid_request, message, no_such_topic, state_that, text};
use crate::call::Call;
use crate::logging;

const PASSWORD_TYPE: i8 = 9;

pub async fn handle(call: Call, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // A small request that repeated one resource could otherwise ask for a huge answer.
    let asked = distinct(request.resources, |it| (it.resource_type, it.resource_name.clone()));
    let knows_all = |state: &ClusterState| {
        let mut topics = asked.iter().filter(|(it, _)| it.resource_type == TOPIC);
        topics.all(|(it, _)| {
            // For a topic that is denied, even the time taken must not tell whether it exists.
            state.topic_named(&it.resource_name).is_some()
                || !call.may(Operation::DescribeConfigs, Resource::Topic(&it.resource_name))
        })
    };
    let state = state_that(&call, knows_all).await;
    let results = asked.into_iter().map(|(resource, _)| {
        let outcome = configs(&call, &state, &resource);
        let keys = resource.configuration_keys.unwrap_or_default();
        let wanted = (outcome.iter().flatten())
            .filter(|config| keys.is_empty() || keys.iter().any(|key| key.as_str() == config.name))
            .map(|config| row(config, request.include_synonyms, request.include_documentation));
        DescribeConfigsResult::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(wanted.collect())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn configs<'a>(
    call: &'a Call,
    state: &'a ClusterState,
    asked: &DescribeConfigsResource,
) -> Outcome<Vec<Described<'a>>> {
    let me = call.broker.settings.node_id;
    let (kind, name) = (asked.resource_type, &asked.resource_name);
    let Target::Stored(resource) = target(call, Operation::DescribeConfigs, kind, name)? else {
        let logger = |(name, level): (_, &str)| Described {
            read_only: false,
            ..Described::fact(name, Some(level.into()), Source::Logger, "")
        };
        return Ok(logging::levels().into_iter().map(logger).collect());
    };
    match resource {
        ConfigResource::Group(group) => {
            Ok(layers(call, state).describe_group(state.group_overrides(&group)))
        }
        ConfigResource::Topic(name) => {
            let topic = state.topic_named(&name).ok_or_else(|| no_such_topic(&name))?;
            let factors = topic.partitions().map(|(_, it)| it.replicas.len() - it.adding.len());
            Ok(topic_configs(call, state, topic.overrides(), factors.max().unwrap_or(1)))
        }
        ConfigResource::Cluster => Ok(layers(call, state).describe_cluster()),
        ConfigResource::Broker(id) if id == me => {
            let mut configs =
                layers(call, state).describe_broker(state.automatic_replication_factor());
            configs.extend(call.broker.settings.flags_as_configs());
            let tiering = call.broker.tiering.status().into_iter();
            configs.extend(
                tiering
                    .map(|(name, doc, value)| Described::fact(name, value, Source::Default, doc)),
            );
            Ok(configs)
        }
        // Only that broker knows what it was started with.
        ConfigResource::Broker(id) => Err(invalid_request(format!(
            "This is broker {me}: ask broker {id} for its own configs."
        ))),
    }
}

/// Every config of a topic that sets `own`, and has this replication factor.
pub(super) fn topic_configs<'a>(
    call: &'a Call,
    state: &'a ClusterState,
    own: &'a Overrides,
    replication_factor: usize,
) -> Vec<Described<'a>> {
    layers(call, state).with_topic(own).describe_topic(replication_factor)
}

fn layers<'a>(call: &'a Call, state: &'a ClusterState) -> Layers<'a> {
    let settings = &call.broker.settings;
    Layers::new(state, Some(settings.node_id), &settings.config)
}

fn row(
    config: &Described<'_>,
    with_synonyms: bool,
    with_doc: bool,
) -> DescribeConfigsResourceResult {
    let synonyms = config.synonyms.iter().filter(|_| with_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(text(synonym.name))
            .with_value(Some(text(synonym.value)))
            .with_source(synonym.source as i8)
    });
    let row = DescribeConfigsResourceResult::default()
        .with_name(text(config.name))
        .with_value(config.value.as_deref().map(text))
        .with_read_only(config.read_only)
        .with_is_sensitive(config.is_secret)
        .with_config_source(config.source as i8)
        .with_synonyms(synonyms.collect());
    if config.source == Source::Logger {
        return row;
    }
    row.with_config_type(if config.is_secret { PASSWORD_TYPE } else { type_code(config.kind) })
        .with_documentation(with_doc.then(|| text(config.doc)))
}

fn type_code(kind: Option<ValueType>) -> i8 {
    match kind {
        Some(ValueType::Bool) => 1,
        Some(ValueType::OneOf(_) | ValueType::Name) | None => 2,
        Some(ValueType::Int(_) | ValueType::Between(..) | ValueType::GzipLevel) => 3,
        Some(ValueType::Short(_)) => 4,
        Some(ValueType::Long(_)) => 5,
        Some(ValueType::Ratio) => 6,
        Some(ValueType::ListOf(_) | ValueType::Replicas | ValueType::Offsets) => 7,
    }
}
