//! `/livez`, `/readyz`, `/metrics` and `/quorum`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::get;
use evenkeel_host::ListenSocket;
use evenkeel_metadata::{BrokerId, ClusterState};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::http_listener::HttpListener;
use super::standing;
use crate::broker::Broker;
use crate::metrics;

/// How long a broker that reaches no controller holds up the containers that start after it.
const ISOLATED_AFTER: Duration = Duration::from_secs(30);

/// A page may cost a look at every replica and group, and a connection to every other broker.
static PAGES: Semaphore = Semaphore::const_new(2);

struct Probes {
    broker: Arc<Broker>,
    started: Instant,
    /// A broker that later falls behind still leads partitions, so it stays in its Service.
    was_ready: AtomicBool,
}

pub async fn serve_http(broker: Arc<Broker>, socket: ListenSocket) {
    let socket = HttpListener::new(socket, &broker.config());
    let routes = Router::new()
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape))
        .route("/quorum", get(quorum))
        .with_state(Arc::new(Probes {
            broker,
            started: Instant::now(),
            was_ready: AtomicBool::new(false),
        }));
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

async fn readyz(State(probes): State<Arc<Probes>>, uri: Uri) -> (StatusCode, String) {
    // A mesh's proxy may be one of those containers, and the network come with it.
    if uri.query() == Some("or=isolated")
        && !probes.broker.control.is_in_touch()
        && probes.started.elapsed() >= ISOLATED_AFTER
    {
        return (StatusCode::OK, "isolated\n".into());
    }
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

async fn quorum(State(probes): State<Arc<Probes>>, uri: Uri) -> impl IntoResponse {
    let ids = uri.query().and_then(|query| query.strip_prefix("without=")).unwrap_or_default();
    let ids = ids.split_terminator(',').take(1000).map(str::parse);
    let Ok(without) = ids.collect::<Result<Vec<BrokerId>, _>>() else {
        return Err((StatusCode::BAD_REQUEST, "expected ?without=ID,...\n".to_owned()));
    };
    let _turn = PAGES.acquire().await;
    match standing::describe(&probes.broker, &without).await {
        Ok(standing) => Ok(([(CONTENT_TYPE, "application/json")], standing.to_string())),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"))),
    }
}

async fn scrape(State(probes): State<Arc<Probes>>) -> impl IntoResponse {
    let mut disk = probes.broker.replicas.volume.watch();
    // Scrapes that began before a hang was found keep their turns, and this one looks at no replica.
    let _turn = tokio::select! {
        turn = PAGES.acquire() => turn.ok(),
        _ = disk.wait_for(|health| health.is_hung()) => None,
    };
    match metrics::render(&probes.broker).await {
        Ok(text) => Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text)),
        Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}
