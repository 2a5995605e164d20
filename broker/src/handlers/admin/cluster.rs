//! DescribeCluster and UnregisterBroker.

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ApiError, Request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, UnregisterBrokerRequest,
    UnregisterBrokerResponse,
};

use super::{
    DEFAULT_TIMEOUT, Forwarder, cluster_operations, code, controller_id, message, permit, text,
};
use crate::call::Call;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub async fn describe(call: Call, request: DescribeClusterRequest) -> DescribeClusterResponse {
    if request.endpoint_type != BROKER_ENDPOINTS {
        let refusal = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => ApiError::new(
                ResponseError::MismatchedEndpointType,
                "Evenkeel has no separate controllers: connect to it as to a broker.",
            ),
            other => ApiError::new(
                ResponseError::UnsupportedEndpointType,
                format!("There is no endpoint type {other}."),
            ),
        };
        return DescribeClusterResponse::default()
            .with_error_code(refusal.code())
            .with_error_message(Some(text(&refusal.message)));
    }
    let state = call.broker.control.state();
    let shown = state.brokers().filter(|broker| request.include_fenced_brokers || !broker.fenced);
    let brokers = shown.filter_map(|broker| {
        let address = call.listener.address_of(broker)?;
        let row = DescribeClusterBroker::default()
            .with_broker_id(broker.id().into())
            .with_host(text(&address.host))
            .with_port(address.port.into())
            .with_rack(broker.rack().map(text))
            .with_is_fenced(broker.fenced);
        Some(row)
    });
    let mut response = DescribeClusterResponse::default()
        .with_cluster_id(text(state.cluster_id().unwrap_or_default()))
        .with_controller_id(controller_id(&call, &state))
        .with_brokers(brokers.collect());
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = cluster_operations(&call);
    }
    response
}

pub async fn unregister(call: Call, request: UnregisterBrokerRequest) -> UnregisterBrokerResponse {
    let forwarder = Forwarder::within(&call, DEFAULT_TIMEOUT);
    let outcome = match permit(&call, Operation::Alter, Resource::Cluster) {
        Ok(()) => forwarder.ask(Request::Unregister(request.broker_id.0)).await,
        Err(denial) => Err(denial),
    };
    UnregisterBrokerResponse::default()
        .with_error_code(code(&outcome))
        .with_error_message(message(&outcome))
}
