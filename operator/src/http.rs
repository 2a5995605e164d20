//! `/metrics`, `/livez` and `/readyz`.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
    serve::Listener,
};
use evenkeel_protocol::admission::{ConnectionLimit, HttpSocket, MAX_HTTP_IDLE};
use tokio::net::TcpListener;

use crate::metrics::Metrics;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MAX_CONNECTIONS: usize = 32;

/// A port that strangers can't fill so that probes fail.
struct Limited(TcpListener, ConnectionLimit);

impl Listener for Limited {
    type Io = HttpSocket;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (HttpSocket, SocketAddr) {
        let (socket, from) = Listener::accept(&mut self.0).await;
        (HttpSocket::new(socket, self.1.admit(from.ip()).0, MAX_HTTP_IDLE), from)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

/// Serves until the process ends. `ready` is to be true once the API server has answered. A standby
/// is ready too, or an upgrade would never end.
pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>, ready: Arc<AtomicBool>) {
    let readiness = async move || match ready.load(Ordering::Relaxed) {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    let routes = Router::new()
        .route("/metrics", get(async move || ([(CONTENT_TYPE, OPENMETRICS)], metrics.encode())))
        .route("/livez", get(async || StatusCode::OK))
        .route("/readyz", get(readiness));
    let listener = Limited(listener, ConnectionLimit::new(MAX_CONNECTIONS));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "the HTTP listener failed");
    }
}
