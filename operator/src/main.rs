//! `evenkeel-operator`: flags, logs, and the Lease that decides whether this process works.

use std::{
    io::IsTerminal,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context as _;
use clap::{Parser, ValueEnum};
use evenkeel_operator::{
    context::{Context, Defaults},
    http,
    lease::Lease,
    metrics::Metrics,
    watch,
};
use kube::{Client, Config, config::KubeConfigOptions};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::EnvFilter;

/// Runs KafkaClusters, and keeps their replicas and leaders where PartitionPlans say.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// The image for new clusters that name none
    #[arg(long, value_name = "IMAGE")]
    broker_image: String,

    /// The pull policy that goes with --broker-image
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    broker_image_pull_policy: Option<String>,

    /// Watch only these namespaces [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    namespaces: Vec<String>,

    /// Attached clusters in these namespaces may log in to MSK with the operator's own identity
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    workload_identity_namespaces: Vec<String>,

    /// The suffix of Service names in DNS
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,

    /// Serve /metrics, /livez and /readyz on this port [default: closed]
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,

    /// In a pod: its address. The HTTP port then opens on every address of that family, not only on
    /// loopback
    #[arg(long, value_name = "IP", env = "POD_IP")]
    pod_ip: Option<IpAddr>,

    /// The Lease, in the operator's own namespace, that its replicas compete for
    #[arg(long, value_name = "NAME", default_value = "evenkeel-operator")]
    lease_name: String,

    /// This process's name in the Lease and in Events [default: random]
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    identity: Option<String>,

    /// Outside a pod: the kubeconfig context to use. The current one is never assumed
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// The form of log lines; RUST_LOG sets their level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

// The Lease is renewed on the main thread, so a long computation on a worker can't cost it.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    start_logs(flags.log_format);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let client = connect(flags.context.clone()).await?;
    let (metrics, ready) = (Arc::new(Metrics::default()), Arc::new(AtomicBool::new(false)));
    if let Some(port) = flags.http_port {
        let address = match flags.pod_ip {
            None => SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
            Some(IpAddr::V4(_)) => (Ipv4Addr::UNSPECIFIED, port).into(),
            Some(IpAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, port).into(),
        };
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("listening on {address}"))?;
        tokio::spawn(http::serve(listener, metrics.clone(), ready.clone()));
    }

    let identity =
        flags.identity.unwrap_or_else(|| format!("operator-{:08x}", rand::random::<u32>()));
    let defaults = Defaults {
        image: flags.broker_image,
        image_pull_policy: flags.broker_image_pull_policy,
        cluster_domain: flags.cluster_domain,
        identity_namespaces: flags.workload_identity_namespaces,
    };
    let mut lease = Lease::new(client.clone(), flags.lease_name, identity.clone());
    let work = async {
        loop {
            lease.acquire(|| ready.store(true, Ordering::Relaxed)).await;
            metrics.set_leader(true);
            let context =
                Context::new(client.clone(), identity.clone(), metrics.clone(), defaults.clone());
            tokio::select! {
                () = lease.hold() => tracing::warn!("lost the Lease; standing by"),
                error = watch::run(Arc::new(context), &flags.namespaces) => return error,
            }
            metrics.set_leader(false);
        }
    };
    let result = tokio::select! {
        error = work => Err(error),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    lease.release().await;
    result
}

fn start_logs(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

async fn connect(context: Option<String>) -> anyhow::Result<Client> {
    let config = match context {
        None => Config::incluster()
            .context("not running in a pod; name a kubeconfig context with --context")?,
        context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
            .await
            .context("reading the kubeconfig")?,
    };
    Client::try_from(config).context("setting up the Kubernetes client")
}
