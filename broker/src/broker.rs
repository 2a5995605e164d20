//! The parts of a running broker that requests need.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::Guard;
use evenkeel_metadata::BrokerConfig;
use evenkeel_quorum::Control;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

use crate::access::AccessControl;
use crate::counts::{COUNTS, RequestDurations};
use crate::fetch_sessions::FetchSessions;
use crate::groups::{self, GroupShards, MemberMemory};
use crate::memory::{Charge, LIMITS, Limits, Memory};
use crate::replicas::Replicas;
use crate::settings::Settings;
use crate::tiering::Tiering;
use crate::transactions::TransactionCoordinator;

/// A running broker.
pub struct Broker {
    pub settings: Arc<Settings>,
    pub control: Control,
    pub replicas: Arc<Replicas>,
    pub groups: Arc<GroupShards>,
    pub member_memory: MemberMemory,
    pub transactions: Arc<TransactionCoordinator>,
    pub tiering: Arc<Tiering>,
    pub gate: Arc<AccessControl>,
    pub memory: Memory,
    pub fetch_sessions: FetchSessions,
    pub request_durations: RequestDurations,
    /// Cancelled once every leadership has been handed over, and connections should end.
    pub stopping: CancellationToken,
    client_connections: AtomicUsize,
    /// Beyond this, clients would take the descriptors that logs and other brokers need.
    client_descriptors: usize,
}

impl Broker {
    pub fn new(
        settings: Arc<Settings>,
        control: Control,
        replicas: Arc<Replicas>,
        request_durations: RequestDurations,
    ) -> Arc<Self> {
        let groups = groups::shards(replicas.clone());
        let transactions =
            TransactionCoordinator::new(replicas.clone(), control.clone(), groups.clone());
        Arc::new(Self {
            gate: AccessControl::new(settings.clone(), control.clone()),
            member_memory: MemberMemory::default(),
            tiering: Tiering::new(
                settings.clone(),
                control.clone(),
                replicas.clone(),
                groups.clone(),
                transactions.clone(),
            ),
            transactions,
            groups,
            memory: Memory::new(replicas.config().queued_max_request_bytes),
            settings,
            control,
            replicas,
            fetch_sessions: FetchSessions::default(),
            request_durations,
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

    /// How many may be.
    pub fn max_connections(&self) -> usize {
        self.lowest_connection_limit().0
    }

    fn lowest_connection_limit(&self) -> (usize, &'static str) {
        let fitting = LIMITS.connections(self.settings.tls.is_some());
        (self.config().max_connections, "max.connections")
            .min((self.client_descriptors, "half the limit on open files"))
            .min((fitting, "the number of connections that the memory limit allows"))
    }

    /// The size up to which a connection's request, long poll or answer needs no share of memory.
    pub fn allowance(&self) -> usize {
        LIMITS.allowance(self.client_connections())
    }

    /// Counts a client's connection against [`Self::max_connections`].
    pub fn admit(&self) -> io::Result<Admitted<'_>> {
        let before = self.client_connections.fetch_add(1, Ordering::Relaxed);
        let bytes = Limits::bytes_per_connection(self.settings.tls.is_some());
        let charge = self.memory.connections.charge(bytes);
        let admitted = Admitted { count: &self.client_connections, charge };
        let (limit, cause) = match self.lowest_connection_limit() {
            (limit, _) if before < limit && admitted.charge.is_some() => return Ok(admitted),
            (limit, _) if before < limit => (before, "the number that there is memory for now"),
            reached => reached,
        };
        COUNTS.refused_connections.inc();
        let message = format!("{cause} ({limit}) is reached");
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    }
}

/// A connection's place among `max.connections`, until it is dropped.
pub struct Admitted<'a> {
    count: &'a AtomicUsize,
    charge: Option<Charge>,
}

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Ordering::Relaxed);
    }
}
