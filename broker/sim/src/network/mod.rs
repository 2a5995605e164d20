//! TCP between simulated machines.
//!
//! A connection delivers its bytes in order or not at all. So a blocked route loses nothing: its
//! bytes arrive late, after those of newer connections, as when TCP retransmits.

mod route;
mod socket;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use evenkeel_host::Accepted;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use route::Path;
pub use route::{Route, traffic};
use socket::Endpoint;

/// A broker's machine has its broker's id.
pub type HostId = i32;
/// The machine of every client, and of the operator.
pub const CLIENTS: HostId = 200;
pub const CLIENT_PORT: u16 = 9092;
pub const INTERNAL_PORT: u16 = 9093;

pub fn address(host: HostId, port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 1, host as u8], port))
}

pub type SharedNetwork = Arc<Mutex<Network>>;

#[derive(Default)]
pub struct Network {
    now_ms: u64,
    /// The most that an ordinary delivery takes.
    pub latency_ms: u64,
    /// A writer waits while this much is unread.
    pub window_bytes: usize,
    listeners: BTreeMap<SocketAddr, (HostId, UnboundedSender<Accepted>)>,
    /// A connection's two directions have the ids `2n` and `2n + 1`.
    pipes: BTreeMap<u64, Pipe>,
    pipes_made: u64,
    /// When to deliver which pipe's next segment.
    deliveries: BTreeSet<(u64, u64)>,
    blocked: Vec<Route>,
    powerless: BTreeSet<HostId>,
    digest: DefaultHasher,
}

struct Pipe {
    path: Path,
    in_flight: VecDeque<(u64, Segment)>,
    arrived: VecDeque<u8>,
    /// In flight or arrived.
    unread_bytes: usize,
    ended: Option<End>,
    /// Stalled on its own, whatever the routes say.
    is_detained: bool,
    has_writer: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

enum Segment {
    Bytes(Vec<u8>),
    End(End),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Close,
    Reset,
}

impl Network {
    /// Delivers all that is due by `now_ms`.
    pub fn advance(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        while let Some(&(at_ms, id)) = self.deliveries.first().filter(|it| it.0 <= now_ms) {
            self.deliveries.remove(&(at_ms, id));
            self.deliver(id);
        }
    }

    /// Stands for every byte that has been sent, and when. Two runs are the same if theirs are.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    /// Stalls a route, for new connections too, until [`Self::heal`].
    pub fn block(&mut self, route: Route) {
        self.blocked.push(route);
    }

    /// Stalls the connections that a route has now. New ones get through.
    pub fn detain(&mut self, route: Route) {
        let covered = self.pipes.values_mut().filter(|pipe| route.covers(pipe.path));
        covered.for_each(|pipe| pipe.is_detained = true);
    }

    /// Ends every block, but not what is detained.
    pub fn unblock(&mut self) {
        self.blocked.clear();
    }

    /// Lets everything through again.
    pub fn heal(&mut self) {
        self.unblock();
        self.pipes.values_mut().for_each(|pipe| pipe.is_detained = false);
    }

    /// Breaks a route's connections at both ends, as a firewall that forgets them would.
    pub fn reset(&mut self, route: Route) {
        for id in self.pipes_on(route).into_iter().flat_map(|id| [id, id ^ 1]) {
            self.pipes.entry(id).and_modify(|pipe| pipe.end(End::Reset));
        }
    }

    /// The process of `host` has ended, so its kernel closes its sockets.
    pub fn end_process(&mut self, host: HostId) {
        self.listeners.retain(|_, (owner, _)| *owner != host);
        self.pipes_on(traffic().from(host)).into_iter().for_each(|id| self.close(id));
    }

    /// A machine without power sends nothing, not even a refusal. Call it before its process ends.
    pub fn set_power(&mut self, host: HostId, is_on: bool) {
        if is_on {
            self.powerless.remove(&host);
            return;
        }
        self.powerless.insert(host);
        for id in self.pipes_on(traffic().from(host)) {
            self.pipes.entry(id).and_modify(|pipe| pipe.has_writer = false);
        }
    }

    pub fn listen(&mut self, host: HostId, at: SocketAddr) -> UnboundedReceiver<Accepted> {
        let (sender, accepted) = mpsc::unbounded_channel();
        self.listeners.insert(at, (host, sender));
        accepted
    }

    fn pipes_on(&self, route: Route) -> Vec<u64> {
        self.pipes.iter().filter(|(_, pipe)| route.covers(pipe.path)).map(|(id, _)| *id).collect()
    }

    fn is_blocked(&self, path: Path) -> bool {
        self.powerless.contains(&path.to) || self.blocked.iter().any(|route| route.covers(path))
    }

    pub fn latency(&self) -> u64 {
        rand::random_range(1..=self.latency_ms * if rand::random_ratio(1, 200) { 20 } else { 1 })
    }

    fn send(&mut self, id: u64, segment: Segment) {
        let at_ms = self.now_ms + self.latency();
        let Some(pipe) = self.pipes.get_mut(&id) else { return };
        if let Segment::Bytes(bytes) = &segment {
            (self.now_ms, id, bytes).hash(&mut self.digest);
            pipe.unread_bytes += bytes.len();
        }
        if pipe.in_flight.is_empty() {
            self.deliveries.insert((at_ms, id));
        }
        pipe.in_flight.push_back((at_ms, segment));
    }

    fn close(&mut self, id: u64) {
        if self.pipes.get_mut(&id).is_some_and(|pipe| std::mem::take(&mut pipe.has_writer)) {
            self.send(id, Segment::End(End::Close));
        }
        self.forget_if_done(id);
    }

    fn forget_if_done(&mut self, id: u64) {
        if [id, id ^ 1].iter().all(|id| self.pipes.get(id).is_none_or(|pipe| !pipe.has_writer)) {
            self.pipes.remove(&id);
            self.pipes.remove(&(id ^ 1));
        }
    }

    fn deliver(&mut self, id: u64) {
        let Some(pipe) = self.pipes.get(&id) else { return };
        if pipe.is_detained || self.is_blocked(pipe.path) {
            self.deliveries.insert((self.now_ms + rand::random_range(20..150), id));
            return;
        }
        let has_reader = self.pipes.get(&(id ^ 1)).is_some_and(|back| back.has_writer);
        let Some(pipe) = self.pipes.get_mut(&id) else { return };
        while let Some((_, segment)) = pipe.in_flight.pop_front_if(|it| it.0 <= self.now_ms) {
            match segment {
                Segment::Bytes(bytes) if pipe.ended.is_none() => pipe.arrived.extend(bytes),
                Segment::Bytes(_) => {}
                Segment::End(end) => pipe.end(end),
            }
        }
        pipe.reader.take().into_iter().for_each(Waker::wake);
        self.deliveries.extend(pipe.in_flight.front().map(|(at_ms, _)| (*at_ms, id)));
        if !has_reader && pipe.ended.is_none() {
            // A kernel answers bytes for a socket that it doesn't have with a reset.
            pipe.end(End::Reset);
            self.send(id ^ 1, Segment::End(End::Reset));
        }
    }
}

impl Pipe {
    fn end(&mut self, end: End) {
        self.ended.get_or_insert(end);
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }
}

/// One attempt to connect. `None` if it or its answer is lost.
pub fn dial(shared: &SharedNetwork, from: HostId, at: SocketAddr) -> Option<io::Result<Endpoint>> {
    let std::net::IpAddr::V4(ip) = at.ip() else {
        return Some(Err(ErrorKind::AddrNotAvailable.into()));
    };
    let (mut network, to) = (shared.lock(), HostId::from(ip.octets()[3]));
    let there = Path { from, to, carries_requests: true, channel: None };
    let back = Path { from: to, to: from, carries_requests: false, channel: None };
    if network.is_blocked(there) || network.is_blocked(back) {
        return None;
    }
    let listener =
        network.listeners.get(&at).map(|(_, it)| it.clone()).filter(|it| !it.is_closed());
    let Some(listener) = listener else { return Some(Err(ErrorKind::ConnectionRefused.into())) };
    let id = network.pipes_made;
    network.pipes_made += 2;
    for (id, path) in [(id, there), (id + 1, back)] {
        let (in_flight, arrived, unread_bytes, ended, is_detained, reader, writer) =
            Default::default();
        let has_writer = true;
        let pipe = Pipe {
            path,
            in_flight,
            arrived,
            unread_bytes,
            ended,
            is_detained,
            has_writer,
            reader,
            writer,
        };
        network.pipes.insert(id, pipe);
    }
    drop(network);
    listener.send((Box::new(Endpoint::new(shared, id + 1)), address(from, id as u16))).ok();
    Some(Ok(Endpoint::new(shared, id)))
}
