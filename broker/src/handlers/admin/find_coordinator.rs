//! FindCoordinator. The first one creates the coordinators' topic.

use std::sync::Arc;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ApiError, CONSUMER_OFFSETS_TOPIC, ClusterState, TRANSACTION_STATE_TOPIC};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};

use super::{
    Outcome, code, invalid_request, is_listed, message, metadata, permit, text, topic_name,
};
use crate::call::Call;
use crate::shards::home_of;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const FIRST_BATCH_VERSION: i16 = 4;

pub async fn handle(call: Call, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let topic = match request.key_type {
        GROUP => Ok(CONSUMER_OFFSETS_TOPIC),
        TRANSACTION => Ok(TRANSACTION_STATE_TOPIC),
        other => Err(invalid_request(format!("There are no coordinators of type {other}."))),
    };
    let permitted = |key: &str| {
        let is_group = request.key_type == GROUP;
        let resource = if is_group { Resource::Group(key) } else { Resource::TransactionalId(key) };
        permit(&call, Operation::Describe, resource)
    };
    let is_any_permitted = match call.version {
        FIRST_BATCH_VERSION.. => request.coordinator_keys.iter().any(|key| permitted(key).is_ok()),
        _ => permitted(&request.key).is_ok(),
    };
    let state = match topic {
        Ok(topic) if is_any_permitted => state_with(&call, topic).await,
        _ => call.broker.control.state(),
    };
    let find = |key: &str| {
        let found =
            permitted(key).and(topic.clone()).and_then(|topic| find(&call, &state, topic, key));
        let (error_code, error_message) = (code(&found), message(&found));
        let nobody = || Coordinator::default().with_node_id((-1).into()).with_port(-1);
        found
            .unwrap_or_else(|_| nobody())
            .with_error_code(error_code)
            .with_error_message(error_message)
    };
    if call.version >= FIRST_BATCH_VERSION {
        let found = request.coordinator_keys.into_iter().map(|key| find(&key).with_key(key));
        return FindCoordinatorResponse::default().with_coordinators(found.collect());
    }
    let found = find(&request.key);
    FindCoordinatorResponse::default()
        .with_error_code(found.error_code)
        .with_error_message(found.error_message)
        .with_node_id(found.node_id)
        .with_host(found.host)
        .with_port(found.port)
}

/// This broker's state, once it has tried to create an internal topic that is missing.
pub async fn state_with(call: &Call, topic: &str) -> Arc<ClusterState> {
    if call.broker.control.state().topic_named(topic).is_none() {
        metadata::auto_create(call, &[&topic_name(topic)]).await;
    }
    call.broker.control.state()
}

fn find(call: &Call, state: &ClusterState, topic: &str, key: &str) -> Outcome<Coordinator> {
    let unavailable = |why| ApiError::new(ResponseError::CoordinatorNotAvailable, why);
    let topic = state
        .topic_named(topic)
        .ok_or_else(|| unavailable(format!("{topic} is being created.")))?;
    let home = home_of(topic, key);
    let leader =
        state.partition(home).and_then(|it| it.leader).filter(|&id| is_listed(call, state, id));
    let (id, address) = leader
        .and_then(|id| Some((id, call.listener.address_of(state.broker(id)?)?)))
        .ok_or_else(|| unavailable(format!("{} has no leader.", state.partition_name(home))))?;
    Ok(Coordinator::default()
        .with_node_id(id.into())
        .with_host(text(&address.host))
        .with_port(address.port.into()))
}
