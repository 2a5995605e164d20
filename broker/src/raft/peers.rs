//! Who this broker is, where the others are, and the greeting that opens a connection to one.
//!
//! Addresses are learnt anew in every run, from greetings, so any of them may change while a
//! broker is down.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_protocol::Stream;
use evenkeel_protocol::admission::Admission;
use evenkeel_protocol::peer::{self, Channel, PeerError, PeerSecurity};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::connection::{CallError, Connection, Question};
use super::types::Member;
use crate::data_dir::DataDir;

pub const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_GREETING_BYTES: usize = 4096;

/// How a broker's process introduces itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    pub incarnation: Uuid,
    /// The cluster that it belongs to or was told to join. `None` while it is blank.
    pub cluster_id: Option<String>,
    /// Its internal address. `None` for a lone broker.
    pub address: Option<String>,
}

/// Why a connection was not opened.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("no answer within {GREETING_TIMEOUT:?}")]
    Silent,
}

/// What a look at an address shows of the process that was there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sighting {
    Alive,
    /// Nothing listens there, or another process does.
    Gone,
    Unknown,
}

/// This process among the other brokers.
pub struct Peers {
    me: Hello,
    dir: Arc<DataDir>,
    security: PeerSecurity,
    greeted: Mutex<HashMap<Member, Hello>>,
    /// Where members last registered: used until they have been met.
    registered: Mutex<HashMap<Member, String>>,
}

impl Peers {
    /// `cluster_id` is the cluster to join, which matters only while `dir` is blank.
    pub fn new(
        dir: Arc<DataDir>,
        address: Option<String>,
        cluster_id: Option<String>,
        security: PeerSecurity,
    ) -> Self {
        let member = Member { node: dir.node_id(), disk: dir.disk_id() };
        let me = Hello { member, incarnation: Uuid::new_v4(), cluster_id, address };
        Self { me, dir, security, greeted: Mutex::default(), registered: Mutex::default() }
    }

    pub fn member(&self) -> Member {
        self.me.member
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

    pub fn address(&self, member: Member) -> Option<String> {
        let greeted = self.greeted.lock().get(&member).and_then(|hello| hello.address.clone());
        greeted.or_else(|| self.registered.lock().get(&member).cloned())
    }

    /// The brokers that have been met in this run, and belong to a cluster.
    pub fn met_in_a_cluster(&self) -> Vec<Hello> {
        self.greeted.lock().values().filter(|hello| hello.cluster_id.is_some()).cloned().collect()
    }

    pub fn set_registered(&self, addresses: HashMap<Member, String>) {
        *self.registered.lock() = addresses;
    }

    /// Connects to whoever is at `address`. Raft is served there only by the member `wanted`.
    pub async fn dial<Q: Question>(
        self: &Arc<Self>,
        address: &str,
        wanted: Option<Member>,
    ) -> Result<(Connection<Q>, Hello), DialError> {
        let (stream, hello) = self.greet(address, Q::CHANNEL, wanted).await?;
        self.learn(&hello);
        Ok((Connection::new(stream), hello))
    }

    async fn look_for(&self, incarnation: Uuid, address: &str) -> Sighting {
        match self.greet(address, Channel::Control, None).await {
            Ok((_, hello)) if hello.incarnation == incarnation => Sighting::Alive,
            Ok(_) | Err(DialError::Peer(PeerError::Refused)) => Sighting::Gone,
            Err(_) => Sighting::Unknown,
        }
    }

    /// Whether the process `incarnation` is certainly gone from `address`.
    pub async fn is_gone(&self, incarnation: Uuid, address: &str) -> bool {
        // A dying process may close its listener a moment after its connections.
        for pause_ms in [1, 5, 25, 100] {
            match self.look_for(incarnation, address).await {
                Sighting::Unknown => sleep(Duration::from_millis(pause_ms)).await,
                sighting => return sighting == Sighting::Gone,
            }
        }
        false
    }

    async fn greet(
        &self,
        address: &str,
        channel: Channel,
        wanted: Option<Member>,
    ) -> Result<(Stream, Hello), DialError> {
        let greeting = async {
            let mut stream =
                peer::dial(address, channel, self.dir.format_level(), &self.security).await?;
            peer::send(&mut stream, &(self.hello(), wanted)).await?;
            let hello = peer::receive(&mut stream, MAX_GREETING_BYTES).await?;
            Ok((stream, hello))
        };
        timeout(GREETING_TIMEOUT, greeting).await.unwrap_or(Err(DialError::Silent))
    }

    /// Returns a greeting. `None` if the caller is to be told no more than who this broker is.
    pub async fn accept(
        self: &Arc<Self>,
        channel: Channel,
        socket: TcpStream,
        mut admission: Admission,
    ) -> anyhow::Result<Option<(Stream, Hello)>> {
        // Or a caller whose machine vanished would hold this connection for good.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))?;
        let mut stream = admission.unless_evicted(peer::accept(socket, &self.security)).await??;
        drop(admission);
        let greeting = peer::receive(&mut stream, MAX_GREETING_BYTES);
        let (caller, wanted): (Hello, Option<Member>) =
            timeout(5 * GREETING_TIMEOUT, greeting).await??;
        let welcome = !self.is_foreign(&caller)
            && (channel != Channel::Raft || wanted == Some(self.member()));
        if welcome && channel == Channel::Raft && self.dir.cluster_id().is_none() {
            // A cluster has made this disk a member. That is recorded before its first entry.
            let cluster_id = caller.cluster_id.as_deref();
            self.dir.join_cluster(cluster_id.ok_or(io::Error::other("Raft without a cluster"))?)?;
        }
        self.learn(&caller);
        peer::send(&mut stream, &self.hello()).await?;
        Ok(welcome.then_some((stream, caller)))
    }

    fn learn(self: &Arc<Self>, hello: &Hello) {
        if self.is_foreign(hello) {
            return;
        }
        let mut greeted = self.greeted.lock();
        match greeted.get(&hello.member).cloned() {
            // A broker on a copy of a disk must not draw Raft away from the living original.
            Some(Hello { incarnation, address: Some(old), .. })
                if hello.address.as_ref() != Some(&old) =>
            {
                let (peers, hello) = (self.clone(), hello.clone());
                tokio::spawn(async move {
                    if peers.look_for(incarnation, &old).await != Sighting::Alive {
                        peers.greeted.lock().insert(hello.member, hello);
                    }
                });
            }
            _ => drop(greeted.insert(hello.member, hello.clone())),
        }
    }
}

type Dialling<Q> = Shared<BoxFuture<'static, Result<Connection<Q>, CallError>>>;

/// Connections to members, each opened when first needed and again after it ends.
pub struct Links<Q: Question> {
    peers: Arc<Peers>,
    links: Mutex<HashMap<Member, Dialling<Q>>>,
}

impl<Q: Question> Links<Q> {
    pub fn new(peers: Arc<Peers>) -> Self {
        Self { peers, links: Mutex::default() }
    }

    pub async fn call(&self, member: Member, question: Q) -> Result<Q::Answer, CallError> {
        self.link(member).await?.call(question).await
    }

    fn link(&self, member: Member) -> Dialling<Q> {
        let usable = |link: &Dialling<Q>| match link.clone().now_or_never() {
            Some(dialled) => dialled.is_ok_and(|connection| !connection.is_closed()),
            None => true,
        };
        let mut links = self.links.lock();
        if let Some(link) = links.get(&member).filter(|link| usable(link)) {
            return link.clone();
        }
        links.retain(|_, link| usable(link));
        // In a task, because a heartbeat's caller waits for less time than a dial may take.
        let task = tokio::spawn(open(self.peers.clone(), member));
        let ended = |error: tokio::task::JoinError| Err(CallError::NotSent(error.to_string()));
        let link = task.map(move |dialled| dialled.unwrap_or_else(ended)).boxed().shared();
        links.insert(member, link.clone());
        link
    }
}

async fn open<Q: Question>(peers: Arc<Peers>, member: Member) -> Result<Connection<Q>, CallError> {
    let failed = |reason: String| CallError::NotSent(format!("broker {}: {reason}", member.node));
    let address = peers.address(member).ok_or_else(|| failed("no address is known".into()))?;
    if Q::CHANNEL == Channel::Raft && peers.hello().cluster_id.is_none() {
        return Err(failed("the cluster has no id yet".into()));
    }
    match peers.dial(&address, Some(member)).await {
        Ok((connection, hello)) if hello.member == member && !peers.is_foreign(&hello) => {
            Ok(connection)
        }
        Ok(_) => Err(failed(format!("another broker or disk answers at {address}"))),
        Err(error) => Err(failed(format!("{address}: {error}"))),
    }
}
