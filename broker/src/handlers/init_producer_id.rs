//! InitProducerId, for idempotent producers.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};

use crate::call::Call;

pub async fn handle(call: Call, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match new_id(&call, &request).await {
        Ok(id) => response.with_producer_id(ProducerId(id)).with_producer_epoch(0),
        Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
    }
}

async fn new_id(call: &Call, request: &InitProducerIdRequest) -> Result<i64, ResponseError> {
    let half_an_identity = (*request.producer_id == -1) != (request.producer_epoch == -1);
    if half_an_identity || request.transactional_id.is_some() {
        return Err(ResponseError::InvalidRequest);
    }
    let broker = &call.broker;
    let id = broker.producer_ids.next(broker.settings.node_id, &broker.control).await;
    id.ok_or(ResponseError::CoordinatorLoadInProgress)
}
