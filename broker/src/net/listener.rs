//! Accepts connections, and gives each to the part of the broker that speaks its protocol.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use evenkeel_host::{ListenSocket, Socket};
use evenkeel_metadata::Address;
use evenkeel_peer::Channel;
use evenkeel_protocol::admission::{Admission, ConnectionLimit};
use futures::TryFutureExt;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{connection, handshake};
use crate::broker::Broker;
use crate::counts::COUNTS;
use crate::memory::LIMITS;
use crate::settings::Listener;
use crate::{maintenance, replicas};

const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// Accepting fails while descriptors are short, and would otherwise spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Opens a listening socket. `flag` names it in the error.
pub async fn bind(address: &Address, flag: &str) -> anyhow::Result<ListenSocket> {
    ListenSocket::bind(&address.to_string())
        .await
        .with_context(|| format!("can't listen on {address} ({flag})"))
}

/// Serves `socket` until the future is dropped.
pub async fn accept_forever(broker: Arc<Broker>, mut socket: ListenSocket, listener: Listener) {
    let (strangers, operators) = (connection_limit(), Arc::new(connection_limit()));
    loop {
        let (socket, from) = accept(&mut socket).await;
        let broker = broker.clone();
        if listener == Listener::Internal {
            let admission = admit(&strangers, from);
            spawn(from, route(broker, socket, from, admission, operators.clone()));
        } else {
            spawn(from, serve_client(broker, socket, from, listener));
        }
    }
}

pub(super) async fn accept(socket: &mut ListenSocket) -> (Socket, SocketAddr) {
    loop {
        match socket.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "can't accept a connection");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// For the internal and HTTP ports. Clients and logs leave a sixth of the descriptors.
pub(super) fn connection_limit() -> ConnectionLimit {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 32;
    ConnectionLimit::new(LIMITS.strangers().min(descriptors as usize).max(8))
}

pub(super) fn admit(limit: &ConnectionLimit, from: SocketAddr) -> Admission {
    let (admission, has_evicted) = limit.admit(from.ip());
    if has_evicted {
        COUNTS.evicted_connections.inc();
    }
    admission
}

fn spawn(from: SocketAddr, serving: impl Future<Output = io::Result<()>> + Send + 'static) {
    tokio::spawn(serving.unwrap_or_else(move |error| report(from, &error)));
}

async fn serve_client(
    broker: Arc<Broker>,
    socket: Socket,
    from: SocketAddr,
    listener: Listener,
) -> io::Result<()> {
    if broker.tiering.is_restoring() {
        return Err(io::Error::other("the cluster is being restored from a backup"));
    }
    // Before the handshake, which costs memory and time too.
    let _admitted = broker.admit()?;
    if let Some((socket, bytes)) =
        socket.tcp().zip(LIMITS.socket_buffer_bytes(broker.client_connections()))
    {
        sockopt::set_socket_recv_buffer_size(socket, bytes)?;
        sockopt::set_socket_send_buffer_size(socket, bytes)?;
    }
    let stream = handshake::open(&broker, socket, listener).await?;
    connection::serve(broker.clone(), stream, from, listener, None).await
}

/// A connection to the internal port keeps its `admission` until it proves the cluster secret.
async fn route(
    broker: Arc<Broker>,
    mut socket: Socket,
    from: SocketAddr,
    mut admission: Admission,
    operators: Arc<ConnectionLimit>,
) -> io::Result<()> {
    let classifying = timeout(FIRST_BYTE_TIMEOUT, evenkeel_peer::classify(&mut socket));
    let Some(channel) = admission.unless_evicted(classifying).await??? else {
        return serve_operator(broker, socket, from, admission, &operators).await;
    };
    let replicas = broker.replicas.clone();
    let accept = async |socket, admission| {
        let accepted = broker.replicas.peers.accept(channel, socket, admission).await?;
        accepted.ok_or_else(|| io::Error::other("it meant another broker or cluster"))
    };
    match channel {
        Channel::Raft | Channel::Control => broker.control.serve(channel, socket, admission).await,
        Channel::Replication => {
            replicas::serve_follower(replicas, accept(socket, admission).await?.stream).await
        }
        Channel::Repair => {
            maintenance::serve_repairs(replicas, accept(socket, admission).await?).await
        }
        Channel::HighWatermarks => {
            replicas.serve_high_watermarks(accept(socket, admission).await?).await
        }
        Channel::OffsetRanges => {
            replicas.serve_offset_ranges(accept(socket, admission).await?).await
        }
        Channel::Tiering => broker.tiering.clone().serve(accept(socket, admission).await?).await,
        Channel::Transactions => {
            broker.transactions.clone().serve(accept(socket, admission).await?).await
        }
    }
}

/// Serves Kafka's protocol on the internal port. A login moves the connection to `operators`.
async fn serve_operator(
    broker: Arc<Broker>,
    socket: Socket,
    from: SocketAddr,
    mut admission: Admission,
    operators: &ConnectionLimit,
) -> io::Result<()> {
    let (on_login, logged_in) = oneshot::channel();
    let mut serving = pin!(async {
        let stream = handshake::open(&broker, socket, Listener::Internal).await?;
        connection::serve(broker.clone(), stream, from, Listener::Internal, Some(on_login)).await
    });
    tokio::select! {
        ended = admission.unless_evicted(&mut serving) => return ended?,
        Ok(()) = logged_in => {}
    }
    admission = admit(operators, from);
    admission.unless_evicted(serving).await?
}

/// Connections break all the time; only what the other side did wrong deserves a warning.
fn report(peer: SocketAddr, error: &io::Error) {
    match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied => {
            tracing::warn!(%peer, %error, "closed a connection");
        }
        _ => tracing::debug!(%peer, %error, "a connection ended"),
    }
}
