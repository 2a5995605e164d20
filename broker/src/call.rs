//! What a handler knows about the request that it answers.

use std::net::SocketAddr;
use std::sync::Arc;

use evenkeel_metadata::{Address, BrokerInfo};
use kafka_protocol::protocol::StrBytes;

use crate::broker::Broker;

/// The listener that a connection came in on. Answers name brokers by their address on the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Client,
    /// Like `Client` in all but its addresses.
    External,
    Internal,
}

impl Listener {
    /// Where a broker has this listener.
    pub fn address_of(self, broker: &BrokerInfo) -> Option<&Address> {
        match self {
            Self::Client => Some(&broker.registration.client_address),
            Self::External => broker.registration.external_address.as_ref(),
            Self::Internal => broker.registration.internal_address.as_ref(),
        }
    }
}

/// One request's circumstances.
#[derive(Clone)]
pub struct Call {
    pub broker: Arc<Broker>,
    pub version: i16,
    pub listener: Listener,
    /// Shares the request's memory: copy it to keep it.
    pub client_id: StrBytes,
    pub peer_address: SocketAddr,
}
