//! What the cluster knows of a broker.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BrokerEpoch, BrokerId, DiskId, FormatLevel};

/// Where a listener is reached.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// What a starting broker says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub id: BrokerId,
    pub disk: DiskId,
    /// Random for each process, so that a retry can be told from a restart.
    pub incarnation: Uuid,
    pub rack: Option<String>,
    pub client_address: Address,
    /// For clients in another network.
    pub external_address: Option<Address>,
    /// None for a broker that has no internal listener, and so is alone.
    pub internal_address: Option<Address>,
    /// The newest level that it supports.
    pub format_level: FormatLevel,
    /// The epoch in which it last shut down with everything flushed.
    pub clean_since: Option<BrokerEpoch>,
}

/// A registered broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerInfo {
    pub registration: Registration,
    pub epoch: BrokerEpoch,
    /// Dead, silent, or not heard from since it registered. It leads nothing and is in no ISR.
    pub fenced: bool,
    /// It has begun to shut down. Only a new registration undoes this.
    pub stopping: bool,
}

impl BrokerInfo {
    /// Its `node.id`.
    pub fn id(&self) -> BrokerId {
        self.registration.id
    }

    /// Its `broker.rack`.
    pub fn rack(&self) -> Option<&str> {
        self.registration.rack.as_deref()
    }

    /// Whether it may be elected, or join an ISR.
    pub fn is_active(&self) -> bool {
        !self.fenced && !self.stopping
    }
}

/// What is wrong with a broker's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskFault {
    /// It is down to its reserve, which only the internal topics may use.
    Full,
    /// It fails, hangs, or has no room for anything.
    Unusable,
}

/// What a broker says of its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskReport {
    Sound,
    /// It has stalled, or has only just recovered. It neither gives partitions up nor takes them.
    Doubtful,
    Bad(DiskFault),
}
