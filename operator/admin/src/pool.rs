//! Finds the brokers, and keeps connections to them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use evenkeel_planner::BrokerId;
use evenkeel_protocol::client::{self, Connection};
use futures::{StreamExt, stream::FuturesUnordered};
use itertools::Itertools;
use kafka_protocol::{
    messages::{ApiKey, MetadataRequest, MetadataResponse},
    protocol::Request,
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{Dial, Error};

/// The limit for one request, connecting included.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// What brokers are told to wait for the controller at most, so that they answer before we give up.
pub(crate) const SERVER_TIMEOUT_MS: i32 = 10_000;

/// How long one broker has to answer a request that any can serve, before the next is asked too.
const HEDGE_AFTER: Duration = Duration::from_millis(300);

const MAX_IDLE_PER_BROKER: usize = 2;

/// A broker, or a bootstrap address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Endpoint {
    pub id: Option<BrokerId>,
    pub address: String,
}

type Idle = Arc<Mutex<HashMap<Endpoint, Vec<Connection>>>>;

pub(crate) struct Pool {
    bootstrap: Vec<String>,
    dial: Arc<dyn Dial>,
    live: Mutex<LiveBrokers>,
    idle: Idle,
    /// The requests that the broker last asked offers.
    offered: Mutex<BTreeSet<i16>>,
}

/// The live brokers, as the last Metadata response listed them.
#[derive(Default)]
struct LiveBrokers {
    addresses: BTreeMap<BrokerId, String>,
    /// The broker to ask first: the controller, unless it has stopped answering.
    preferred: Option<BrokerId>,
}

impl Pool {
    pub fn new(bootstrap: Vec<String>, dial: Arc<dyn Dial>) -> Self {
        Self {
            bootstrap,
            dial,
            live: Mutex::default(),
            idle: Idle::default(),
            offered: Mutex::default(),
        }
    }

    /// Asks who is live, and remembers the answer.
    pub async fn discover(&self) -> Result<MetadataResponse, Error> {
        let request = MetadataRequest::default().with_topics(Some(Vec::new()));
        let mut nodes = self.nodes();
        nodes.extend(
            self.bootstrap.iter().map(|address| Endpoint { id: None, address: address.clone() }),
        );
        let has_brokers = |response: &MetadataResponse| match response.brokers.is_empty() {
            true => Err(Error::NoBrokers),
            false => Ok(()),
        };
        let (_, response) = self.race(nodes, &request, has_brokers).await?;

        let address = |host: &str, port| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        let addresses: BTreeMap<_, _> =
            response.brokers.iter().map(|b| (b.node_id.0, address(&b.host, b.port))).collect();
        self.idle
            .lock()
            .retain(|node, _| node.id.is_some_and(|id| addresses.get(&id) == Some(&node.address)));
        *self.live.lock() = LiveBrokers { addresses, preferred: Some(response.controller_id.0) };
        Ok(response)
    }

    /// Whether the cluster takes this request. Ask after [`Self::discover`].
    pub fn offers(&self, key: ApiKey) -> bool {
        self.offered.lock().contains(&(key as i16))
    }

    /// The live brokers, the preferred one first.
    pub fn nodes(&self) -> Vec<Endpoint> {
        let live = self.live.lock();
        let node =
            |(&id, address): (_, &String)| Endpoint { id: Some(id), address: address.clone() };
        live.addresses.iter().map(node).sorted_by_key(|it| it.id != live.preferred).collect()
    }

    pub async fn node(&self, id: BrokerId) -> Result<Endpoint, Error> {
        let find = || self.nodes().into_iter().find(|node| node.id == Some(id));
        if find().is_none() {
            self.discover().await?;
        }
        find().ok_or(Error::BrokerDown(id))
    }

    /// Sends a read-only request for the controller to any broker, which forwards it.
    pub async fn ask_any<R: Request>(
        &self,
        request: &R,
        accept: impl Fn(&R::Response) -> Result<(), Error>,
    ) -> Result<R::Response, Error> {
        if self.nodes().is_empty() {
            self.discover().await?;
        }
        let (node, response) = self.race(self.nodes(), request, accept).await?;
        self.live.lock().preferred = node.id;
        Ok(response)
    }

    /// Sends a change to the controller. Another broker is tried only if nothing was sent.
    pub async fn ask_controller<R: Request>(&self, request: &R) -> Result<R::Response, Error> {
        if self.nodes().is_empty() {
            self.discover().await?;
        }
        let mut outcome = Err(Error::NoBrokers);
        for node in self.nodes() {
            outcome = self.ask(&node, request).await;
            if !matches!(outcome, Err(Error::Client(client::Error::Connect { .. }))) {
                break;
            }
        }
        outcome
    }

    pub async fn ask<R: Request>(
        &self,
        node: &Endpoint,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.ask_within(REQUEST_TIMEOUT, node, request).await
    }

    pub async fn ask_within<R: Request>(
        &self,
        limit: Duration,
        node: &Endpoint,
        request: &R,
    ) -> Result<R::Response, Error> {
        let asking = async {
            if let Some(mut connection) = self.take_idle(node) {
                match send(&mut connection, request).await {
                    // The broker may have closed it while it was idle. Every request can be repeated.
                    Err(client::Error::Disconnected { .. }) => self.idle.lock().remove(node),
                    outcome => {
                        self.note_offers(&connection);
                        keep(&self.idle, node, connection);
                        return Ok(outcome?);
                    }
                };
            }
            let mut connection = self.connect(node).await?;
            self.note_offers(&connection);
            let outcome = send(&mut connection, request).await;
            keep(&self.idle, node, connection);
            Ok(outcome?)
        };
        let slow = |_| Error::Slow { address: node.address.clone(), waited: limit };
        timeout(limit, asking).await.map_err(slow)?
    }

    /// Asks one broker after another without waiting for the slow. Returns the first acceptable
    /// response, or else the first error that is not transient.
    async fn race<R: Request>(
        &self,
        nodes: Vec<Endpoint>,
        request: &R,
        accept: impl Fn(&R::Response) -> Result<(), Error>,
    ) -> Result<(Endpoint, R::Response), Error> {
        let mut waiting = nodes.into_iter();
        let mut running = FuturesUnordered::new();
        let mut error = Error::NoBrokers;
        loop {
            running.extend(waiting.next().map(|node| async move {
                let outcome = self.ask(&node, request).await;
                (node, outcome)
            }));
            let finished = tokio::select! {
                biased;
                finished = running.next() => finished,
                () = sleep(HEDGE_AFTER), if waiting.len() > 0 => continue,
            };
            let Some((node, outcome)) = finished else { return Err(error) };
            match outcome.and_then(|response| accept(&response).map(|()| response)) {
                Ok(response) => return Ok((node, response)),
                Err(next) if error.kind() == evenkeel_planner::FailureKind::Transient => {
                    error = next
                }
                Err(_) => {}
            }
        }
    }

    fn note_offers(&self, connection: &Connection) {
        let mut offered = self.offered.lock();
        if !offered.iter().eq(connection.versions().keys()) {
            *offered = connection.versions().keys().copied().collect();
        }
    }

    fn take_idle(&self, node: &Endpoint) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let connections = idle.get_mut(node)?;
        // A new one logs in with a new token.
        connections.retain(|connection| !connection.is_expiring());
        connections.pop()
    }

    /// Dials in a task of its own. If the caller gives up, a slow login still serves the next one.
    async fn connect(&self, node: &Endpoint) -> Result<Connection, Error> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let (dial, idle, target) = (Arc::clone(&self.dial), Arc::clone(&self.idle), node.clone());
        tokio::spawn(async move {
            if let Ok(outcome) = timeout(REQUEST_TIMEOUT, dial.dial(&target.address)).await
                && let Err(Ok(connection)) = sender.send(outcome)
            {
                keep(&idle, &target, connection);
            }
        });
        let slow = |_| Error::Slow { address: node.address.clone(), waited: REQUEST_TIMEOUT };
        Ok(receiver.await.map_err(slow)??)
    }
}

async fn send<R: Request>(
    connection: &mut Connection,
    request: &R,
) -> Result<R::Response, client::Error> {
    // Version 6 has the names in another field, and Kafka before 2.8 lacks it.
    match connection.version_of::<R>() {
        Some(6..) if R::KEY == ApiKey::DeleteTopics as i16 => connection.send_at(5, request).await,
        _ => connection.send(request).await,
    }
}

fn keep(idle: &Idle, node: &Endpoint, connection: Connection) {
    let mut idle = idle.lock();
    let connections = idle.entry(node.clone()).or_default();
    if !connection.is_broken() && connections.len() < MAX_IDLE_PER_BROKER {
        connections.push(connection);
    }
}
