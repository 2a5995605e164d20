//! The listeners that speak Kafka's protocol.

use evenkeel_metadata::{Address, BrokerInfo};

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
