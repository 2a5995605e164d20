//! A broker's life: it starts its parts, serves until it is told to stop, and stops them in order.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use evenkeel_log::OsDisk;
use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::broker::Broker;
use crate::call::Listener;
use crate::control::Control;
use crate::data_dir::DataDir;
use crate::disk::DiskMonitor;
use crate::memory::{LIMITS, limit_arenas};
use crate::replicas::{Keeper, Replicas, a_log_is_missing};
use crate::settings::Settings;
use crate::{http, net};

/// After the handover, clients get this long to hear where their partitions went.
const REDIRECT_TIME: Duration = Duration::from_millis(100);
/// The longest wait for connections to send the answers that they owe.
const DRAIN_TIME: Duration = Duration::from_millis(500);
/// More open segment files than this gain nothing.
const MOST_OPEN_LOG_FILES: u64 = 16_384;

/// Runs a broker until SIGTERM or SIGINT, or until it can't go on.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    limit_arenas();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = LIMITS.threads() {
        runtime.worker_threads(threads);
    }
    let runtime = runtime.enable_all().thread_name("broker").build()?;
    let result = runtime.block_on(serve(Arc::new(settings)));
    // What still runs, such as removing a deleted log, is safe to cut off.
    runtime.shutdown_background();
    result
}

async fn serve(settings: Arc<Settings>) -> anyhow::Result<()> {
    let mut signals = StopSignals::new()?;
    // Before the data directory, whose mark of a clean stop is gone once it has been opened.
    let sockets = Sockets::bind(&settings).await?;
    let dir = Arc::new(open_data_dir(&settings)?);

    let disk = OsDisk::new(descriptors_for_logs()).waiting_by(|call| block_in_place(call));
    let monitor = DiskMonitor::start(Arc::new(disk), dir.path(), net::hang_up_on_clients)
        .context("can't watch the disk")?;
    let replicas = Replicas::new(&settings, monitor.clone());
    let (control, updates) =
        Control::start(settings.clone(), dir.clone(), monitor, Arc::new(replicas.clone()))?;
    let close_logs = CancellationToken::new();
    let keeper = Keeper::new(replicas.clone(), settings.clone(), dir.clone());
    let mut keeper = tokio::spawn(keeper.run(control.clone(), updates, close_logs.clone()));
    let broker = Broker::new(settings, control.clone(), replicas);
    let mut tasks = sockets.serve(&broker);
    tasks.spawn(announce(broker.clone()));
    tasks.spawn(crate::access::run(broker.clone()));
    tasks.spawn(crate::groups::run(broker.clone()));
    tasks.spawn(crate::transactions::run(broker.clone()));
    tasks.spawn(crate::maintenance::run(broker.clone()));

    let outcome = tokio::select! {
        () = signals.next() => Ok(()),
        error = control.failed() => Err(error),
        ended = &mut keeper => anyhow::bail!("the replicas' keeper ended: {ended:?}"),
    };
    if outcome.is_ok() {
        tracing::info!("stopping: handing over leaderships");
        tokio::select! {
            () = hand_over(&broker) => {}
            () = signals.next() => tracing::warn!("told again: stopping without a handover"),
        }
    }
    broker.stopping.cancel();
    drain(&broker).await;

    close_logs.cancel();
    if let (Ok(true), Some(epoch)) = (keeper.await, control.broker_epoch()) {
        dir.mark_clean(epoch).context("can't mark the data directory as cleanly stopped")?;
    }
    control.stop().await;
    tracing::info!("stopped");
    outcome
}

fn open_data_dir(settings: &Settings) -> anyhow::Result<DataDir> {
    let mut dir = DataDir::open(settings)?;
    // The replica would come back empty, and still count as holding every committed record.
    if dir.clean_since().is_some() && a_log_is_missing(dir.path()).context("can't list the logs")? {
        tracing::warn!("a partition's folder is gone; this broker must catch up as after a crash");
        dir.distrust();
    }
    Ok(dir)
}

async fn announce(broker: Arc<Broker>) {
    broker.replicas.opened().await;
    let cluster = broker.control.state();
    tracing::info!(
        node_id = broker.settings.node_id,
        cluster_id = cluster.cluster_id(),
        address = %broker.settings.advertise,
        memory_limit_bytes = LIMITS.bytes,
        "serving"
    );
}

async fn hand_over(broker: &Broker) {
    broker.control.hand_over().await;
    if broker.client_connections() > 0 {
        sleep(REDIRECT_TIME).await;
    }
}

async fn drain(broker: &Broker) {
    let deadline = Instant::now() + DRAIN_TIME;
    while broker.client_connections() > 0 && Instant::now() < deadline {
        sleep(Duration::from_millis(5)).await;
    }
}

/// Raises the limit on open files as far as allowed, and leaves most of it to connections.
fn descriptors_for_logs() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (allowed / 3).clamp(16, MOST_OPEN_LOG_FILES) as usize
}

struct Sockets {
    client: TcpListener,
    external: Option<TcpListener>,
    internal: Option<TcpListener>,
    http: Option<TcpListener>,
}

impl Sockets {
    async fn bind(settings: &Settings) -> anyhow::Result<Self> {
        let client = net::bind(&settings.listen, "--listen").await?;
        let bind_if_given = async |address: &Option<_>, flag| match address {
            Some(address) => net::bind(address, flag).await.map(Some),
            None => Ok(None),
        };
        Ok(Self {
            client,
            external: bind_if_given(&settings.external_listen, "--external-listen").await?,
            internal: bind_if_given(&settings.internal_listen, "--internal-listen").await?,
            http: bind_if_given(&settings.http_listen, "--http-listen").await?,
        })
    }

    /// The listeners close when the result is dropped.
    fn serve(self, broker: &Arc<Broker>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        let external = self.external.map(|socket| (socket, Listener::External));
        for (socket, listener) in [(self.client, Listener::Client)].into_iter().chain(external) {
            let clients = net::accept_forever(broker.clone(), socket, listener);
            tasks.spawn(broker.stopping.clone().run_until_cancelled_owned(clients).map(drop));
        }
        if let Some(socket) = self.internal {
            tasks.spawn(net::accept_forever(broker.clone(), socket, Listener::Internal));
        }
        if let Some(socket) = self.http {
            tasks.spawn(http::serve(broker.clone(), socket));
        }
        tasks
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
