//! A broker's life: it starts its parts, serves until it is told to stop, and stops them in order.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use evenkeel_disk::{DataDir, Volume};
use evenkeel_host::ListenSocket;
use evenkeel_metadata::Registration;
use evenkeel_peer::Peers;
use evenkeel_quorum::{Control, ControlConfig};
use futures::{FutureExt, Stream, StreamExt};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::broker::Broker;
use crate::counts::RequestDurations;
use crate::memory::LIMITS;
use crate::replicas::{ReplicaManager, Replicas, a_log_is_missing};
use crate::settings::{Listener, Settings};
use crate::{handlers, maintenance, net};

/// After the handover, clients get this long to hear where their partitions went.
const REDIRECT_TIME: Duration = Duration::from_millis(100);
/// The longest wait for connections to send the answers that they owe.
const DRAIN_TIME: Duration = Duration::from_millis(500);

/// Runs a broker on `volume` until the first of `signals`, or until it can't go on. A second signal
/// cuts the handover short.
pub async fn serve(
    settings: Settings,
    volume: Arc<Volume>,
    mut signals: impl Stream<Item = ()> + Unpin,
) -> anyhow::Result<()> {
    let settings = Arc::new(settings);
    // Before the data directory, whose mark of a clean stop is gone once it has been opened.
    let sockets = Sockets::bind(&settings).await?;
    let dir = Arc::new(open_data_dir(&settings, volume)?);
    dir.volume().monitor(net::hang_up_on_clients).context("can't watch the disk")?;

    let address = settings.internal_advertise.as_ref().map(ToString::to_string);
    let peers =
        Peers::new(dir.clone(), address, settings.cluster_id.clone(), settings.peer_security());
    let replicas = Replicas::new(&settings, &dir, peers.clone());
    let config = control_config(&settings, &dir, &peers);
    let (control, updates) = Control::start(config, dir.clone(), peers, replicas.clone()).await?;
    let close_logs = CancellationToken::new();
    let manager = ReplicaManager::new(replicas.clone(), settings.config.clone(), &dir);
    let mut manager = tokio::spawn(manager.run(control.clone(), updates, close_logs.clone()));

    let durations = RequestDurations::new(handlers::SERVED.iter().map(|(key, _)| *key));
    let broker = Broker::new(settings, control.clone(), replicas.clone(), durations);
    let mut tasks = sockets.serve(&broker);
    tasks.spawn(announce(broker.clone()));
    tasks.spawn(broker.gate.clone().run());
    tasks.spawn(broker.groups.clone().follow_metadata());
    tasks.spawn(broker.transactions.clone().run());
    tasks.spawn(broker.tiering.clone().run());
    tasks.spawn(maintenance::run(replicas));

    let outcome = tokio::select! {
        _ = signals.next() => Ok(()),
        error = control.failed() => Err(error),
        ended = &mut manager => anyhow::bail!("the replica manager ended: {ended:?}"),
    };
    if outcome.is_ok() {
        tracing::info!("stopping: handing over leaderships");
        tokio::select! {
            () = hand_over(&broker) => {}
            _ = signals.next() => tracing::warn!("told again: stopping without a handover"),
        }
    }
    broker.stopping.cancel();
    drain(&broker).await;

    close_logs.cancel();
    if let (Ok(true), Some(epoch)) = (manager.await, control.broker_epoch()) {
        dir.mark_clean(epoch).context("can't mark the data directory as cleanly stopped")?;
    }
    control.stop().await;
    tracing::info!("stopped");
    outcome
}

fn open_data_dir(settings: &Settings, volume: Arc<Volume>) -> anyhow::Result<DataDir> {
    let mut dir = DataDir::open(volume, settings.node_id, settings.cluster_id.as_deref())?;
    // The replica would come back empty, and still count as holding every committed record.
    if dir.clean_since().is_some()
        && a_log_is_missing(dir.volume()).context("can't list the logs")?
    {
        tracing::warn!("a partition's folder is gone; this broker must catch up as after a crash");
        dir.mark_unclean();
    }
    if let Some(term) = settings.recover_quorum_at {
        evenkeel_quorum::recover_quorum_once(&dir, term)?;
    }
    Ok(dir)
}

fn control_config(settings: &Settings, dir: &DataDir, peers: &Peers) -> ControlConfig {
    let registration = Registration {
        id: settings.node_id,
        disk: dir.disk_id(),
        incarnation: peers.hello().incarnation,
        rack: settings.rack.clone(),
        client_address: settings.advertise.clone(),
        external_address: settings.external_advertise.clone(),
        internal_address: settings.internal_advertise.clone(),
        format_level: settings.format_level,
        clean_since: dir.clean_since(),
    };
    let first_peers = settings.peers.iter().map(ToString::to_string).collect();
    ControlConfig { registration, first_peers, static_config: settings.config.clone() }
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

struct Sockets {
    client: ListenSocket,
    external: Option<ListenSocket>,
    internal: Option<ListenSocket>,
    http: Option<ListenSocket>,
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
            tasks.spawn(net::serve_http(broker.clone(), socket));
        }
        tasks
    }
}
