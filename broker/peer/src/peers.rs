//! Who this broker is, where the others are, and the [`Hello`] that opens a connection to one.
//!
//! Addresses are learnt anew in every run, so any of them may change while a broker is down.

use std::collections::{BTreeMap, HashMap};
use std::io::{
    self,
    ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof},
};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_disk::DataDir;
use evenkeel_host::Socket;
use evenkeel_metadata::{BrokerId, BrokerInfo, ClusterState, FormatLevel, Voter};
use evenkeel_protocol::Stream;
use evenkeel_protocol::admission::Admission;
use parking_lot::Mutex;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::handshake::{self, Channel, HandshakeError, PeerSecurity};
use crate::message::{receive, send};
use crate::previous_release;
use crate::rpc::{self, CallError, Rpc, RpcConnection};

/// The longest that a dial may take, until the other side has said who it is.
pub const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_HELLO_BYTES: usize = 4096;

/// A broker and its disk, like KIP-853's voter key. A wiped broker is another peer, so it cannot
/// vote twice in one Raft term.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    derive_more::Display,
)]
#[display("{node}/{:08x}", disk.as_fields().0)]
pub struct PeerId {
    /// The broker's id.
    pub node: BrokerId,
    /// The random id of its data directory.
    pub disk: Uuid,
}

impl From<&BrokerInfo> for PeerId {
    fn from(broker: &BrokerInfo) -> Self {
        Self { node: broker.id(), disk: broker.registration.disk }
    }
}

/// openraft's test suite for stores names its members by number.
impl From<u64> for PeerId {
    fn from(node: u64) -> Self {
        Self { node: node as BrokerId, ..Self::default() }
    }
}

impl From<Voter> for PeerId {
    fn from(voter: Voter) -> Self {
        Self { node: voter.broker, disk: voter.disk }
    }
}

impl From<PeerId> for Voter {
    fn from(peer: PeerId) -> Self {
        Self { broker: peer.node, disk: peer.disk }
    }
}

/// How a broker's process introduces itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub id: PeerId,
    pub incarnation: Uuid,
    /// The cluster that it belongs to or was told to join. `None` while it is blank.
    pub cluster_id: Option<String>,
    /// Its internal address. `None` for a lone broker.
    pub address: Option<String>,
}

/// A connection from another broker of this cluster.
pub struct Inbound {
    pub stream: Stream,
    /// `None` only on the channels where the previous release sends none.
    pub caller: Option<Hello>,
}

impl Inbound {
    /// Has `handle` answer each request, in a task of its own, until the connection ends.
    pub async fn serve<R: Rpc, F>(self, handle: impl Fn(R) -> F) -> io::Result<()>
    where
        F: Future<Output = R::Response> + Send + 'static,
    {
        match self.caller {
            Some(_) => rpc::serve(self.stream, handle).await,
            None => previous_release::serve_once(self.stream, handle).await,
        }
    }
}

/// What a dial shows of the process that was at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Liveness {
    Alive,
    /// Nothing listens there, or another process does.
    Gone,
    HangsUp,
    Unknown,
}

/// This process among the other brokers.
pub struct Peers {
    me: Hello,
    dir: Arc<DataDir>,
    security: PeerSecurity,
    /// The last `Hello` of each peer that has been met in this run.
    met: Mutex<BTreeMap<PeerId, Hello>>,
    /// Where brokers last registered: used until they have been met.
    registered: Mutex<HashMap<BrokerId, (PeerId, String)>>,
}

impl Peers {
    /// `cluster_id` is the cluster to join, which matters only while `dir` is blank.
    pub fn new(
        dir: Arc<DataDir>,
        address: Option<String>,
        cluster_id: Option<String>,
        security: PeerSecurity,
    ) -> Arc<Self> {
        let id = PeerId { node: dir.node_id(), disk: dir.disk_id() };
        let me = Hello { id, incarnation: Uuid::new_v4(), cluster_id, address };
        Arc::new(Self { me, dir, security, met: Mutex::default(), registered: Mutex::default() })
    }

    pub fn id(&self) -> PeerId {
        self.me.id
    }

    pub fn hello(&self) -> Hello {
        let cluster_id = self.dir.cluster_id().or_else(|| self.me.cluster_id.clone());
        Hello { cluster_id, ..self.me.clone() }
    }

    /// Whether `other` is known to belong to another cluster.
    pub fn is_foreign(&self, other: &Hello) -> bool {
        let ours = self.hello().cluster_id;
        ours.is_some() && other.cluster_id.is_some() && ours != other.cluster_id
    }

    pub fn address(&self, peer: PeerId) -> Option<String> {
        let met = self.met.lock().get(&peer).and_then(|hello| hello.address.clone());
        met.or_else(|| {
            let (id, address) = self.registered.lock().get(&peer.node).cloned()?;
            (id == peer).then_some(address)
        })
    }

    /// The brokers that have been met in this run, and belong to a cluster.
    pub fn met_in_a_cluster(&self) -> Vec<Hello> {
        self.met.lock().values().filter(|hello| hello.cluster_id.is_some()).cloned().collect()
    }

    /// Takes the brokers' addresses from the metadata.
    pub fn note_registrations(&self, cluster: &ClusterState) {
        let entry = |broker: &BrokerInfo| {
            let address = broker.registration.internal_address.as_ref()?;
            Some((broker.id(), (broker.into(), address.to_string())))
        };
        *self.registered.lock() = cluster.brokers().filter_map(entry).collect();
    }

    /// The peer that is registered under a broker's id.
    pub fn registered_as(&self, broker: BrokerId) -> Result<PeerId, CallError> {
        let unknown = || CallError::NotSent(format!("broker {broker} has no internal address"));
        self.registered.lock().get(&broker).map(|(id, _)| *id).ok_or_else(unknown)
    }

    pub(crate) fn format_level(&self) -> FormatLevel {
        self.dir.format_level()
    }

    /// Opens a connection to `peer`, and to no other broker that has taken over its address.
    pub async fn open(
        self: &Arc<Self>,
        peer: PeerId,
        channel: Channel,
    ) -> Result<Stream, CallError> {
        self.open_at(self.format_level(), peer, channel).await
    }

    pub(crate) async fn open_at(
        self: &Arc<Self>,
        level: FormatLevel,
        peer: PeerId,
        channel: Channel,
    ) -> Result<Stream, CallError> {
        let failed = |reason: String| CallError::NotSent(format!("broker {}: {reason}", peer.node));
        let address = self.address(peer).ok_or_else(|| failed("no address is known".into()))?;
        if channel == Channel::Raft && self.hello().cluster_id.is_none() {
            return Err(failed("the cluster has no id yet".into()));
        }
        let dialled = self.dial(level, &address, channel, Some(peer)).await;
        let (stream, hello) = dialled.map_err(|error| failed(format!("{address}: {error}")))?;
        hello.iter().for_each(|hello| self.learn(hello));
        match hello {
            Some(hello) if hello.id != peer || self.is_foreign(&hello) => {
                Err(failed(format!("another broker or disk answers at {address}")))
            }
            _ => Ok(stream),
        }
    }

    /// Connects to whoever is at `address`, as a broker must before it knows its cluster.
    pub async fn meet<R: Rpc>(
        self: &Arc<Self>,
        address: &str,
    ) -> Result<(RpcConnection<R>, Hello), HandshakeError> {
        let (stream, hello) = self.dial(self.format_level(), address, R::CHANNEL, None).await?;
        let hello = hello.ok_or_else(|| io::Error::other("it did not say who it is"))?;
        self.learn(&hello);
        Ok((RpcConnection::new(stream), hello))
    }

    /// Whether the process `incarnation` is gone from `address`.
    pub async fn is_gone(&self, incarnation: Uuid, address: &str) -> bool {
        // A mesh's proxy accepts in a dead process's place, and then hangs up.
        let mut always_hangs_up = true;
        // A dying process may close its listener a moment after its connections.
        for pause_ms in [1, 5, 25, 100] {
            match self.probe(incarnation, address).await {
                Liveness::HangsUp => {}
                Liveness::Unknown => always_hangs_up = false,
                liveness => return liveness == Liveness::Gone,
            }
            sleep(Duration::from_millis(pause_ms)).await;
        }
        always_hangs_up
    }

    async fn probe(&self, incarnation: Uuid, address: &str) -> Liveness {
        match self.dial(self.format_level(), address, Channel::Control, None).await {
            Ok((_, Some(hello))) if hello.incarnation == incarnation => Liveness::Alive,
            Ok(_) | Err(HandshakeError::Refused) => Liveness::Gone,
            Err(HandshakeError::Io(error))
                if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) =>
            {
                Liveness::HangsUp
            }
            Err(_) => Liveness::Unknown,
        }
    }

    async fn dial(
        &self,
        level: FormatLevel,
        address: &str,
        channel: Channel,
        wanted: Option<PeerId>,
    ) -> Result<(Stream, Option<Hello>), HandshakeError> {
        let dialling = async {
            let mut connection = handshake::dial(address, channel, level, &self.security).await?;
            if previous_release::lacks_hello(&connection, channel) {
                return Ok((connection.stream, None));
            }
            send(&mut connection.stream, &(self.hello(), wanted)).await?;
            let hello = receive(&mut connection.stream, MAX_HELLO_BYTES).await?;
            Ok((connection.stream, Some(hello)))
        };
        let silent = || Err(HandshakeError::TimedOut(HELLO_TIMEOUT));
        timeout(HELLO_TIMEOUT, dialling).await.unwrap_or_else(|_| silent())
    }

    /// Completes a connection that [`classify`](crate::classify) found to be of `channel`. `None` if
    /// the caller is to be told no more than who this broker is.
    pub async fn accept(
        self: &Arc<Self>,
        channel: Channel,
        socket: Socket,
        mut admission: Admission,
    ) -> io::Result<Option<Inbound>> {
        if let Some(socket) = socket.tcp() {
            // Or a caller whose machine vanished would hold this connection for good.
            sockopt::set_socket_keepalive(socket, true)?;
            sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
        }
        let connection =
            admission.unless_evicted(handshake::accept(socket, &self.security)).await??;
        drop(admission);
        if previous_release::lacks_hello(&connection, channel) {
            return Ok(Some(Inbound { stream: connection.stream, caller: None }));
        }
        let mut stream = connection.stream;
        let (caller, wanted): (Hello, Option<PeerId>) =
            timeout(5 * HELLO_TIMEOUT, receive(&mut stream, MAX_HELLO_BYTES)).await??;
        let is_welcome =
            !self.is_foreign(&caller) && (channel == Channel::Control || wanted == Some(self.id()));
        if is_welcome && channel == Channel::Raft && self.dir.cluster_id().is_none() {
            // A cluster has made this disk a member. That is recorded before its first entry.
            let cluster_id = caller.cluster_id.as_deref();
            let cluster_id = cluster_id.ok_or(io::Error::other("Raft without a cluster"))?;
            self.dir.join_cluster(cluster_id).map_err(io::Error::other)?;
        }
        self.learn(&caller);
        send(&mut stream, &self.hello()).await?;
        Ok(is_welcome.then_some(Inbound { stream, caller: Some(caller) }))
    }

    fn learn(self: &Arc<Self>, hello: &Hello) {
        if self.is_foreign(hello) {
            return;
        }
        let mut met = self.met.lock();
        match met.get(&hello.id).cloned() {
            // A broker on a copy of a disk must not draw Raft away from the living original.
            Some(Hello { incarnation, address: Some(old), .. })
                if hello.address.as_ref() != Some(&old) =>
            {
                let (peers, hello) = (self.clone(), hello.clone());
                tokio::spawn(async move {
                    if peers.probe(incarnation, &old).await != Liveness::Alive {
                        peers.met.lock().insert(hello.id, hello);
                    }
                });
            }
            _ => drop(met.insert(hello.id, hello.clone())),
        }
    }
}
