//! The transactions' protocol between two brokers. Clients can't speak it, so none can pose as a
//! coordinator.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::BrokerId;
use evenkeel_peer::{Channel, Inbound, Rpc};
use kafka_protocol::error::{ParseResponseErrorCode, ResponseError};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::TransactionCoordinator;
use super::markers::Markers;
use super::verification::Verification;

/// Every request is answered by then, so that silence means a lost connection.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// Variants are only ever added at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum TransactionRequest {
    /// From a leader to a coordinator.
    Verify(Verification),
    /// From a coordinator to a leader.
    WriteMarkers(Markers),
}

#[derive(Serialize, Deserialize)]
pub(super) enum TransactionResponse {
    /// Kafka's error code, for the whole request.
    Refused(i16),
    /// Whether each partition is in the transaction.
    Verified { coordinator_epoch: i32, partitions: Vec<bool> },
    /// Kafka's error code, for each partition.
    MarkersWritten(Vec<i16>),
}

impl Rpc for TransactionRequest {
    type Response = TransactionResponse;
    const CHANNEL: Channel = Channel::Transactions;
    const SILENCE_LIMIT: Duration = Duration::from_secs(3);
}

impl TransactionCoordinator {
    /// Asks a broker, which may be this one. After an error, the request may still take effect.
    pub(super) async fn call(
        &self,
        to: Option<BrokerId>,
        request: TransactionRequest,
    ) -> Result<TransactionResponse, ResponseError> {
        let unreachable = ResponseError::NetworkException;
        let response = match to.ok_or(unreachable)? {
            broker if broker == self.replicas.me => self.handle(request).await,
            broker => self.links.call_broker(broker, request).await.map_err(|_| unreachable)?,
        };
        match response {
            TransactionResponse::Refused(code) => Err(code.err().unwrap_or(unreachable)),
            response => Ok(response),
        }
    }

    /// Answers another broker until its connection ends.
    pub async fn serve(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        let handle = |request: TransactionRequest| {
            let this = self.clone();
            async move { this.handle(request).await }
        };
        inbound.serve(handle).await
    }

    async fn handle(&self, request: TransactionRequest) -> TransactionResponse {
        match request {
            TransactionRequest::Verify(verification) => {
                let outcome = timeout(ANSWER_LIMIT, self.answer_verification(&verification)).await;
                match outcome.unwrap_or(Err(ResponseError::CoordinatorNotAvailable)) {
                    Ok((partitions, coordinator_epoch)) => {
                        TransactionResponse::Verified { coordinator_epoch, partitions }
                    }
                    Err(error) => TransactionResponse::Refused(error.code()),
                }
            }
            TransactionRequest::WriteMarkers(markers) => {
                TransactionResponse::MarkersWritten(self.write_markers(&markers).await)
            }
        }
    }
}
