//! IncrementalAlterConfigs, and the older AlterConfigs, which replaces all of a resource's configs.

use std::collections::BTreeSet;

use evenkeel_metadata::access::Operation;
use evenkeel_metadata::{AlterConfig, ConfigOperation, ConfigResource, Request};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::config_resources::{Target, target};
use super::{DEFAULT_TIMEOUT, Forwarder, Outcome, code, invalid_request, message};
use crate::call::Call;
use crate::logging;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// One resource of either request.
struct Asked {
    kind: i8,
    name: StrBytes,
    /// Each config's name, operation and value.
    configs: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub async fn incremental(
    call: Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let asked = request.resources.into_iter().map(|it| Asked {
        kind: it.resource_type,
        name: it.resource_name,
        configs: it.configs.into_iter().map(|c| (c.name, c.config_operation, c.value)).collect(),
    });
    let outcomes = alter(&call, asked.collect(), false, request.validate_only).await;
    let rows = outcomes.into_iter().map(|(asked, outcome)| {
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.kind)
            .with_resource_name(asked.name)
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    IncrementalAlterConfigsResponse::default().with_responses(rows.collect())
}

pub async fn replace(call: Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let asked = request.resources.into_iter().map(|it| Asked {
        kind: it.resource_type,
        name: it.resource_name,
        configs: it.configs.into_iter().map(|c| (c.name, SET, c.value)).collect(),
    });
    let outcomes = alter(&call, asked.collect(), true, request.validate_only).await;
    let rows = outcomes.into_iter().map(|(asked, outcome)| {
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.kind)
            .with_resource_name(asked.name)
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    AlterConfigsResponse::default().with_responses(rows.collect())
}

async fn alter(
    call: &Call,
    asked: Vec<Asked>,
    replace: bool,
    validate_only: bool,
) -> Vec<(Asked, Outcome)> {
    let mut seen = BTreeSet::new();
    let keys = asked.iter().map(|it| (it.kind, it.name.as_str()));
    let repeated: BTreeSet<_> = keys.filter(|&key| !seen.insert(key)).collect();
    let checked = asked.iter().map(|it| match repeated.contains(&(it.kind, it.name.as_str())) {
        true => Err(invalid_request("The request names this resource more than once.")),
        false => change(call, it, replace, validate_only),
    });
    let checked: Vec<_> = checked.collect();
    let is_done: Vec<_> = checked.iter().map(|it| matches!(it, Ok(None))).collect();
    let for_controller = checked.into_iter().filter_map(Result::transpose).collect();
    let mut answers = Forwarder::within(call, DEFAULT_TIMEOUT)
        .ask_checked(for_controller, |resources| Request::AlterConfigs { resources, validate_only })
        .await
        .into_iter();
    let outcomes =
        is_done.into_iter().filter_map(|it| if it { Some(Ok(())) } else { answers.next() });
    asked.into_iter().zip(outcomes).collect()
}

/// What the controller must do for a resource. `None` if it has been done here.
fn change(
    call: &Call,
    asked: &Asked,
    replace: bool,
    validate_only: bool,
) -> Outcome<Option<AlterConfig>> {
    let mut seen = BTreeSet::new();
    let operations = asked.configs.iter().map(|(name, operation, value)| {
        if !seen.insert(name.as_str()) {
            return Err(invalid_request(format!("The request names {name} more than once.")));
        }
        let operation = match (*operation, value.as_deref().map(String::from)) {
            (DELETE, _) => ConfigOperation::Delete,
            (_, None) => return Err(invalid_request(format!("{name} has no value."))),
            (SET, Some(value)) => ConfigOperation::Set(value),
            (APPEND, Some(value)) => ConfigOperation::Append(value),
            (SUBTRACT, Some(value)) => ConfigOperation::Subtract(value),
            (other, _) => return Err(invalid_request(format!("There is no operation {other}."))),
        };
        Ok((name.to_string(), operation))
    });
    let operations = operations.collect::<Outcome<_>>()?;
    let resource = match target(call, Operation::AlterConfigs, asked.kind, &asked.name)? {
        Target::Stored(resource) => resource,
        Target::Loggers if replace => {
            return Err(invalid_request("Loggers are changed by IncrementalAlterConfigs."));
        }
        Target::Loggers => return logging::alter(operations, validate_only).map(|()| None),
    };
    if let ConfigResource::Group(_) = resource {
        // A controller of the release before could not even read the request.
        call.broker.control.state().require_format_level(2, "A group's config")?;
    }
    Ok(Some(AlterConfig { resource, replace, operations }))
}
