//! `/livez`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use evenkeel_host::ListenSocket;
use evenkeel_metadata::{BrokerId, ClusterState};
use tokio::sync::Semaphore;

use super::http_listener::HttpListener;
use crate::broker::Broker;
use crate::metrics;

struct Probes {
    broker: Arc<Broker>,
    /// A broker that later falls behind still leads partitions, so it stays in its Service.
    was_ready: AtomicBool,
}

pub async fn serve_http(broker: Arc<Broker>, socket: ListenSocket) {
    let socket = HttpListener::new(socket, &broker.config());
    let routes = Router::new()
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape))
        .with_state(Arc::new(Probes { broker, was_ready: AtomicBool::new(false) }));
    if let Err(error) = axum::serve(socket, routes).await {
        tracing::error!(%error, "the HTTP listener failed");
    }
}

/// A restart does nothing for a disk that hangs or is full, but has a failed one mounted anew.
async fn livez(State(probes): State<Arc<Probes>>) -> (StatusCode, String) {
    let health = probes.broker.replicas.volume.health();
    match health.failure.filter(|_| health.needs_restart) {
        Some(failure) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("the disk has failed: {failure}\n"))
        }
        None => (StatusCode::OK, "ok\n".into()),
    }
}

async fn readyz(State(probes): State<Arc<Probes>>) -> (StatusCode, String) {
    if !probes.was_ready.load(Ordering::Relaxed) {
        if probes.broker.tiering.is_restoring() {
            return (StatusCode::SERVICE_UNAVAILABLE, "being restored from a backup\n".into());
        }
        let cluster = probes.broker.replicas.applied().borrow().clone();
        if let Some(why) = why_not_ready(cluster.as_deref(), probes.broker.settings.node_id) {
            return (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
        }
        probes.was_ready.store(true, Ordering::Relaxed);
    }
    (StatusCode::OK, "ok\n".into())
}

fn why_not_ready(cluster: Option<&ClusterState>, me: BrokerId) -> Option<String> {
    let Some(cluster) = cluster.filter(|cluster| cluster.is_active(me)) else {
        return Some("not yet registered with the cluster".into());
    };
    let mut behind = cluster
        .partitions_on(me)
        .filter(|(_, p)| p.leader.is_some() && !p.isr.contains(&me) && !p.adding.contains(&me))
        // With every disk full, clients must still get in to read and delete.
        .filter(|(id, _)| cluster.can_store(me, id.topic));
    let first = cluster.partition_name(behind.next()?.0);
    Some(format!("catching up on {first} and {} other partitions", behind.count()))
}

async fn scrape(State(probes): State<Arc<Probes>>) -> impl IntoResponse {
    // A page costs a look at every replica and group, and a connection to every other broker.
    static SCRAPES: Semaphore = Semaphore::const_new(2);
    let mut disk = probes.broker.replicas.volume.watch();
    // Scrapes that began before a hang was found keep their turns, and this one looks at no replica.
    let _turn = tokio::select! {
        turn = SCRAPES.acquire() => turn.ok(),
        _ = disk.wait_for(|health| health.is_hung()) => None,
    };
    match metrics::render(&probes.broker).await {
        Ok(text) => Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text)),
        Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}
