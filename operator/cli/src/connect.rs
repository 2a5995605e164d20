//! Finds the cluster that the options name.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use evenkeel_admin::{Admin, Surroundings};
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{FailureKind, LeaderPolicy, Observed, Quorum, hidden_topics};
use evenkeel_protocol::client::{self, ClientConfig};

use crate::args::{Global, RateWindow};
use crate::{input, kubernetes, output};

/// A running cluster.
pub struct LiveCluster {
    pub admin: Admin,
    /// The KafkaCluster's, if it is reached through one.
    pub leader_policy: LeaderPolicy,
    /// What to try if it can't be reached.
    advice: String,
}

impl LiveCluster {
    pub async fn connect(global: &Global) -> Result<Self> {
        if global.snapshot.is_some() {
            bail!(
                "this command needs a running cluster, not --snapshot; pass --cluster or --bootstrap-server"
            );
        }
        if !global.bootstrap_server.is_empty() {
            let config = global.command_config.as_deref().map(command_config).transpose()?;
            let admin =
                Admin::new(global.bootstrap_server.clone(), Arc::new(config.unwrap_or_default()));
            let advice = "check --bootstrap-server, and that --command-config has the TLS and login that the listener expects";
            return Ok(Self {
                admin,
                leader_policy: LeaderPolicy::default(),
                advice: advice.into(),
            });
        }
        let Some(name) = &global.cluster else {
            bail!(
                "say which cluster: --cluster NAME, --bootstrap-server HOST:PORT, or --snapshot FILE"
            );
        };
        let client = kubernetes::client(global).await?;
        let cluster: KafkaCluster = kubernetes::get(&client, name).await?;
        Ok(Self {
            leader_policy: LeaderPolicy::from(&cluster),
            admin: kubernetes::admin(&client, cluster).await?,
            advice: format!("`kubectl describe kafkacluster {name}` says how it is doing"),
        })
    }

    pub async fn observe(&self) -> Result<Observed> {
        self.admin.observe(&BTreeSet::new()).await.map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &evenkeel_admin::Error) -> anyhow::Error {
        if let evenkeel_admin::Error::Client(client::Error::Login { .. }) = error {
            return anyhow!("{error}");
        }
        match error.kind() {
            FailureKind::Denied => anyhow!(
                "{error}; log in as a user who may describe and alter the cluster and its topics"
            ),
            _ => anyhow!("{error}; {}", self.advice),
        }
    }
}

/// Reads `--snapshot`, or else looks at the running cluster.
pub async fn look(global: &Global, window: &RateWindow) -> Result<(Observed, LeaderPolicy)> {
    if let Some(path) = &global.snapshot {
        // A file says nothing of voters, so only its partitions are judged.
        let (snapshot, quorum) = (crate::snapshot_file::read(path)?, Some(Quorum::default()));
        return Ok((Observed { snapshot, quorum, ..Observed::default() }, LeaderPolicy::default()));
    }
    let live = LiveCluster::connect(global).await?;
    Ok((look_at(&live, window).await?, live.leader_policy))
}

pub async fn look_at(live: &LiveCluster, window: &RateWindow) -> Result<Observed> {
    let observed = match Duration::from_secs(window.seconds.into()) {
        Duration::ZERO => live.observe().await?,
        window => {
            live.admin.observe_with_rates(window).await.map_err(|error| live.explain(&error))?
        }
    };
    for (id, error) in &observed.silent {
        output::tell(format_args!(
            "warning: broker {id} did not answer, so sizes may be missing: {error}"
        ));
    }
    if let Some(why) = hidden_topics(&observed.snapshot) {
        output::tell(format_args!("warning: some topics are left out: {why}"));
    }
    Ok(observed)
}

/// A file that the properties name is sought as Kafka's tools do, and then beside them.
fn command_config(path: &Path) -> Result<ClientConfig> {
    let folder = path.with_file_name("");
    let read = move |name: &str| std::fs::read(name).or_else(|_| std::fs::read(folder.join(name)));
    let surroundings = Surroundings::of_files(read).with_own_identity();
    evenkeel_admin::read_client_properties(input::read(path)?, &surroundings)
        .with_context(|| input::name(path))
}
