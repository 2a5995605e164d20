//! What has configs: ListConfigResources, and the resources that the other requests name.

use std::collections::BTreeSet;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{BrokerInfo, ConfigResource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_config_resources_response::ConfigResource as Listed;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::{Outcome, invalid_request, is_listed, permit};
use crate::call::Call;

pub(super) const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

/// Before it, the request was ListClientMetricsResources (KIP-1142).
const FIRST_TYPED_VERSION: i16 = 1;

pub(super) enum Target {
    /// Its configs are in the metadata.
    Stored(ConfigResource),
    /// This broker's, which last until it stops.
    Loggers,
}

/// The resource that a request names by type and name, if the client may do this to it.
pub(super) fn target(call: &Call, operation: Operation, kind: i8, name: &str) -> Outcome<Target> {
    let guarded = match kind {
        TOPIC => Resource::Topic(name),
        GROUP => Resource::Group(name),
        _ => Resource::Cluster,
    };
    permit(call, operation, guarded)?;
    let me = call.broker.settings.node_id;
    let id = || {
        name.parse()
            .map_err(|_| invalid_request(format!("A broker's id is a number, not {name:?}.")))
    };
    Ok(Target::Stored(match kind {
        TOPIC => ConfigResource::Topic(name.to_owned()),
        BROKER if name.is_empty() => ConfigResource::Cluster,
        BROKER => ConfigResource::Broker(id()?),
        BROKER_LOGGER if id()? == me => return Ok(Target::Loggers),
        BROKER_LOGGER => {
            let why = format!("This is broker {me}: ask broker {name} for its own loggers.");
            return Err(invalid_request(why));
        }
        GROUP if name.is_empty() => return Err(invalid_request("The group id is empty.")),
        GROUP => ConfigResource::Group(name.to_owned()),
        CLIENT_METRICS => return Err(invalid_request("Evenkeel collects no client metrics.")),
        _ => return Err(invalid_request(format!("There is no resource type {kind}."))),
    }))
}

pub async fn list(call: Call, request: ListConfigResourcesRequest) -> ListConfigResourcesResponse {
    let response = ListConfigResourcesResponse::default();
    if let Err(error) = call.require(Operation::DescribeConfigs, Resource::Cluster) {
        return response.with_error_code(error.code());
    }
    let kinds = match &request.resource_types[..] {
        _ if call.version < FIRST_TYPED_VERSION => BTreeSet::from([CLIENT_METRICS]),
        [] => BTreeSet::from([TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP]),
        kinds => kinds.iter().copied().collect(),
    };
    let state = call.broker.control.state();
    let mut listed = Vec::new();
    for kind in kinds {
        let names: Vec<String> = match kind {
            TOPIC => state.topics().map(|topic| topic.name.to_string()).collect(),
            BROKER | BROKER_LOGGER => (state.brokers().map(BrokerInfo::id))
                .filter(|&id| is_listed(&call, &state, id))
                .map(|id| id.to_string())
                .collect(),
            CLIENT_METRICS => Vec::new(),
            GROUP => state.configured_groups().cloned().collect(),
            _ => return response.with_error_code(ResponseError::UnsupportedVersion.code()),
        };
        let row = |name: String| {
            Listed::default().with_resource_type(kind).with_resource_name(name.into())
        };
        listed.extend(names.into_iter().map(row));
    }
    response.with_config_resources(listed)
}
