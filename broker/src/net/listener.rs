//! Accepts connections, and gives each to the part of the broker that speaks its protocol.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use evenkeel_metadata::Address;
use evenkeel_wire::peer::{self, Channel, Protocol};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::{connection, handshake};
use crate::broker::Broker;
use crate::call::Listener;
use crate::replicas;

const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// Accepting fails while descriptors are short, and would otherwise spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Opens a listening socket. `flag` names it in the error.
pub async fn bind(address: &Address, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address.to_string())
        .await
        .with_context(|| format!("can't listen on {address} ({flag})"))
}

/// Serves `socket` until the future is dropped.
pub async fn accept_forever(broker: Arc<Broker>, socket: TcpListener, listener: Listener) {
    loop {
        match socket.accept().await {
            Ok((socket, peer_address)) => {
                let broker = broker.clone();
                tokio::spawn(async move {
                    if let Err(error) = route(broker, socket, peer_address, listener).await {
                        report(peer_address, &error);
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "can't accept a connection");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn route(
    broker: Arc<Broker>,
    mut socket: TcpStream,
    peer_address: SocketAddr,
    listener: Listener,
) -> io::Result<()> {
    let protocol = match listener {
        Listener::Client | Listener::External => Protocol::Kafka,
        Listener::Internal => timeout(FIRST_BYTE_TIMEOUT, peer::classify(&mut socket)).await??,
    };
    match protocol {
        Protocol::Kafka => {
            // Before the handshake, which costs memory and time too.
            let _admitted = broker.admit(listener)?;
            let stream = handshake::open(&broker, socket).await?;
            connection::serve(broker.clone(), stream, peer_address, listener).await
        }
        Protocol::Peer(Channel::Replication) => {
            replicas::serve_follower(broker.replicas.clone(), socket).await
        }
        Protocol::Peer(Channel::Repair) => crate::maintenance::donate(&broker, socket).await,
        Protocol::Peer(Channel::Transactions) => crate::transactions::serve(broker, socket).await,
        Protocol::Peer(Channel::Ends) => crate::metrics::tell_ends(&broker, socket).await,
        Protocol::Peer(channel) => {
            broker.control.accept(channel, socket.into_std()?);
            Ok(())
        }
    }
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
