//! What a handler knows about the request that it answers.

use std::net::SocketAddr;
use std::sync::Arc;

use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use crate::access::{Meter, Rights};
use crate::broker::Broker;
use crate::memory::Share;
use crate::settings::Listener;

/// One request's circumstances.
#[derive(Clone)]
pub struct Call {
    pub broker: Arc<Broker>,
    pub version: i16,
    pub listener: Listener,
    /// Shares the request's memory: copy it to keep it.
    pub client_id: StrBytes,
    pub peer_address: SocketAddr,
    /// Whether the client has named itself as librdkafka, or as a binding of it.
    pub is_librdkafka: bool,
    pub rights: Rights,
    /// For a Produce or a Fetch, if a quota applies.
    pub meter: Option<Arc<Meter>>,
    /// The memory that the request is handled in. One that parks must give it back first.
    pub share: Option<Arc<Share>>,
}

impl Call {
    /// Whether the client may do this. For what is left out of an answer, rather than refused.
    pub fn may(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.rights.allow(operation, resource)
    }

    /// Refuses, with the resource's own error, unless the client may do this. Ask before looking
    /// the resource up, or the answer tells whether it exists.
    pub fn require(
        &self,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<(), ResponseError> {
        if self.may(operation, resource) {
            Ok(())
        } else {
            Err(self.rights.deny(operation, resource))
        }
    }

    /// Counts bytes against the client's quota, and gives the answer's `throttle_time_ms`.
    pub fn charge(&self, bytes: usize) -> i32 {
        self.meter.as_ref().map_or(0, |meter| meter.charge(bytes))
    }
}
