//! Accepts the HTTP port's connections, within its limits.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use evenkeel_host::ListenSocket;
use evenkeel_metadata::BrokerConfig;
use evenkeel_protocol::admission::{ConnectionLimit, HttpSocket, MAX_HTTP_IDLE};

use super::listener::{accept, admit, connection_limit};

/// For [`axum::serve`].
pub struct HttpListener {
    socket: ListenSocket,
    limit: ConnectionLimit,
    max_idle: Duration,
}

impl HttpListener {
    pub fn new(socket: ListenSocket, config: &BrokerConfig) -> Self {
        let max_idle = config.connections_max_idle.unwrap_or(MAX_HTTP_IDLE).min(MAX_HTTP_IDLE);
        Self { socket, limit: connection_limit(), max_idle }
    }
}

impl axum::serve::Listener for HttpListener {
    type Io = HttpSocket;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (HttpSocket, SocketAddr) {
        let (socket, from) = accept(&mut self.socket).await;
        (HttpSocket::new(socket, admit(&self.limit, from), self.max_idle), from)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_address()
    }
}
