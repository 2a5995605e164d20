//! `/metrics`, `/livez` and `/readyz`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use tokio::net::TcpListener;

use crate::metrics::Metrics;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// True once the API server has answered. A standby is ready too, or an upgrade would never end.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    /// Makes `/readyz` succeed from now on.
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn status(&self) -> StatusCode {
        if self.0.load(Ordering::Relaxed) {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

/// Serves until the process ends.
pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>, readiness: Readiness) {
    let routes = Router::new()
        .route("/metrics", get(async move || ([(CONTENT_TYPE, OPENMETRICS)], metrics.encode())))
        .route("/livez", get(async || StatusCode::OK))
        .route("/readyz", get(async move || readiness.status()));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "the HTTP listener failed");
    }
}
