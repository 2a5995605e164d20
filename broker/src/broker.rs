//! The parts of a running broker that requests need.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::Guard;
use evenkeel_metadata::BrokerConfig;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

use crate::access::Gate;
use crate::call::Listener;
use crate::control::Control;
use crate::groups::{self, GroupShards};
use crate::handlers::fetch::Sessions;
use crate::metrics::COUNTS;
use crate::net::MemoryBudget;
use crate::producer_ids::ProducerIds;
use crate::replicas::Replicas;
use crate::settings::Settings;
use crate::transactions::Coordinators;

/// A running broker.
pub struct Broker {
    pub settings: Arc<Settings>,
    pub control: Control,
    pub replicas: Arc<Replicas>,
    pub groups: GroupShards,
    pub transactions: Coordinators,
    pub gate: Gate,
    pub request_memory: Arc<MemoryBudget>,
    pub fetch_sessions: Sessions,
    pub producer_ids: ProducerIds,
    /// Cancelled once every leadership has been handed over, and connections should end.
    pub stopping: CancellationToken,
    client_connections: AtomicUsize,
    /// Beyond this, clients would take the descriptors that logs and other brokers need.
    client_descriptors: usize,
}

impl Broker {
    pub fn new(settings: Arc<Settings>, control: Control, replicas: Arc<Replicas>) -> Arc<Self> {
        Arc::new(Self {
            gate: Gate::new(&settings),
            groups: groups::shards(replicas.clone()),
            transactions: Coordinators::new(replicas.clone(), &control),
            request_memory: MemoryBudget::new(replicas.config().queued_max_request_bytes),
            settings,
            control,
            replicas,
            fetch_sessions: Sessions::default(),
            producer_ids: ProducerIds::default(),
            stopping: CancellationToken::new(),
            client_connections: AtomicUsize::new(0),
            client_descriptors: (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2)
                as usize,
        })
    }

    /// This broker's configs, dynamic ones included. Don't hold it across an `await`.
    pub fn config(&self) -> Guard<Arc<BrokerConfig>> {
        self.replicas.config()
    }

    /// How many clients are connected.
    pub fn client_connections(&self) -> usize {
        self.client_connections.load(Ordering::Relaxed)
    }

    /// How many may be: `max.connections`, or half the limit on open files if that is less.
    pub fn max_connections(&self) -> usize {
        self.config().max_connections.min(self.client_descriptors)
    }

    /// Counts a connection against `max.connections`. The internal listener is exempt, so that a
    /// crowded broker can still be operated.
    pub fn admit(&self, listener: Listener) -> io::Result<Option<Admitted<'_>>> {
        if listener == Listener::Internal {
            return Ok(None);
        }
        let before = self.client_connections.fetch_add(1, Ordering::Relaxed);
        let admitted = Admitted(&self.client_connections);
        let limit = self.max_connections();
        if before < limit {
            return Ok(Some(admitted));
        }
        COUNTS.refused_connections.inc();
        let cause = if limit < self.client_descriptors {
            "max.connections"
        } else {
            "half the limit on open files"
        };
        let message = format!("{cause} ({limit}) is reached");
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    }
}

/// A connection's place among `max.connections`, until it is dropped.
pub struct Admitted<'a>(&'a AtomicUsize);

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
