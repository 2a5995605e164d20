//! `recover`: shows what a cluster has lost, asks, and has the operator go on without it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_crds::{ACCEPT_DATA_LOSS, DataLoss, KafkaCluster, LostQuorum, condition};
use evenkeel_planner::Snapshot;
use k8s_openapi::api::core::v1::PersistentVolume;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::elect::survivors;
use crate::args::Global;
use crate::connect::LiveCluster;
use crate::output::{self, count};
use crate::{input, kubernetes};

/// A resting operator looks at a large cluster every 30 s, and may have to restart every broker.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Doesn't ask
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(global: &Global, args: &Args) -> Result<()> {
    let is_direct = !global.bootstrap_server.is_empty() || global.snapshot.is_some();
    let name = global.cluster.as_deref().filter(|_| !is_direct).context(
        "the operator does the recovery, so pass --cluster NAME, and neither --bootstrap-server nor --snapshot",
    )?;
    let client = kubernetes::client(global).await?;
    let cluster: KafkaCluster = kubernetes::get(&client, name).await?;
    ensure!(!cluster.spec.stopped, "{name} is stopped; set spec.stopped to false first");
    let Some(loss) = loss_of(&cluster) else {
        let is_awaited = ready(&cluster).is_some_and(|it| it.reason == "QuorumLost");
        ensure!(!is_awaited, "not yet. {}", state(&cluster));
        let text = format!("Nothing to recover: {name} reports no lost data. {}", state(&cluster));
        return report(global, None, &text);
    };

    if let Some(id) = &loss.cluster_id {
        show_lost_cluster(&client, &cluster, id).await;
    }
    if let Some(quorum) = &loss.quorum {
        show_lost_quorum(quorum, &loss.partitions);
        show_released_volumes(&client, &cluster).await;
    } else if !loss.partitions.is_empty() {
        show_partitions(&LiveCluster::connect(global).await?.observe().await?.snapshot, loss);
    }
    if loss.partitions.len() >= DataLoss::MOST_PARTITIONS {
        output::tell("The list ends there. Any others are reported afterwards, as another loss.");
    }
    if !loss.records.is_empty() {
        show_records(loss);
    }
    let is_accepted = args.yes || input::confirm("Accept this loss?")?;
    ensure!(is_accepted, "nothing was changed; --yes goes on without asking");

    let accept =
        json!({"metadata": {"uid": cluster.uid(), "annotations": {ACCEPT_DATA_LOSS: loss.id}}});
    let api = Api::<KafkaCluster>::default_namespaced(client.clone());
    let patched = api.patch(name, &PatchParams::default(), &Patch::Merge(accept)).await;
    patched
        .map_err(kubernetes::plain)
        .with_context(|| format!("can't annotate KafkaCluster {name}"))?;
    wait_for_the_operator(&client, name, loss).await?;
    report(global, Some(loss), &format!("The loss is accepted, and {name} goes on without it."))
}

fn loss_of(cluster: &KafkaCluster) -> Option<&DataLoss> {
    cluster.status.as_ref()?.data_loss.as_ref()
}

fn ready(cluster: &KafkaCluster) -> Option<&Condition> {
    condition::find(&cluster.status.as_ref()?.conditions, condition::READY)
}

/// What `Ready` says.
fn state(cluster: &KafkaCluster) -> &str {
    ready(cluster).map_or("The operator has not seen it yet.", |ready| &ready.message)
}

fn report(global: &Global, accepted: Option<&DataLoss>, text: &str) -> Result<()> {
    match global.output {
        Some(format) => output::print_value(&json!({ "accepted": accepted }), format),
        None => output::print(output::harmless(text)),
    }
}

async fn show_lost_cluster(client: &Client, cluster: &KafkaCluster, id: &str) {
    output::tell(format_args!(
        "No claim of cluster {id} is left.\n\
         Lost: every topic, record and group offset, and the users and ACLs that the spec doesn't list.\n\
         Survives: the CA and the passwords, and the PartitionPlans, which make their topics again."
    ));
    show_released_volumes(client, cluster).await;
    output::tell(
        "Accepting starts a new, empty cluster. Restoring the claims, from snapshots or retained volumes, \
         would bring this one back instead.",
    );
}

fn show_lost_quorum(quorum: &LostQuorum, partitions: &[String]) {
    let (lost, voters) = (output::list(&quorum.lost_brokers), output::list(&quorum.voters));
    output::tell(format_args!(
        "The voters were brokers {voters}, and the disks of {lost} are gone.\n\
         Survives: the metadata of broker {}, which is the newest, and every replica on the other disks.\n\
         May be lost: the last changes of metadata, if they reached only the lost disks. If one of them \
         shrank an ISR, so are the records written to that partition since.",
        quorum.survivor
    ));
    match partitions {
        [] => output::tell("Lost: no partition. Each has a replica that was in sync."),
        _ => output::tell(format_args!(
            "Lost: every replica that was in sync, of {}. Each goes on with what is left, perhaps nothing:",
            count(partitions.len(), "partition")
        )),
    }
    partitions.iter().for_each(|name| output::tell(format_args!("  {name}")));
    output::tell(
        "Accepting restarts every broker. The lost disks must then never return: if you can restore \
         their claims, do that instead.",
    );
}

async fn show_released_volumes(client: &Client, cluster: &KafkaCluster) {
    match released_volumes(client, cluster).await {
        Ok(volumes) if volumes.is_empty() => {}
        Ok(volumes) => output::tell(format_args!(
            "These volumes remain, and may still hold the records:\n{}",
            output::first_few(&volumes)
        )),
        Err(error) => output::note(format_args!("can't look for volumes that remain: {error}")),
    }
}

/// The volumes that Kubernetes keeps, of the cluster's former claims.
async fn released_volumes(client: &Client, cluster: &KafkaCluster) -> Result<Vec<String>> {
    let all = Api::<PersistentVolume>::all(client.clone()).list(&ListParams::default()).await;
    let describe = |volume: &PersistentVolume| {
        volume.status.as_ref().filter(|status| status.phase.as_deref() != Some("Bound"))?;
        let spec = volume.spec.as_ref()?;
        let claim = spec.claim_ref.as_ref().filter(|it| it.namespace == cluster.namespace())?;
        let (owner, broker) = claim.name.as_deref()?.rsplit_once('-')?;
        let is_retained = spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain");
        (is_retained && owner == cluster.name_any() && broker.parse::<u32>().is_ok())
            .then(|| format!("{}, of broker {broker}", volume.name_any()))
    };
    Ok(all.map_err(kubernetes::plain)?.iter().filter_map(describe).collect())
}

fn show_partitions(snapshot: &Snapshot, loss: &DataLoss) {
    output::tell(format_args!(
        "Every replica that was in sync is gone for {}. What survives:",
        count(loss.partitions.len(), "partition")
    ));
    for name in &loss.partitions {
        let found = name
            .rsplit_once('-')
            .and_then(|(topic, index)| snapshot.partition(topic, index.parse().ok()?));
        let left = found.map_or("its topic is deleted".into(), |it| survivors(snapshot, it));
        output::tell(format_args!("  {name}: {left}"));
    }
    output::tell(
        "Accepting elects the most complete replica that runs, and loses for good every record that it lacks.",
    );
}

fn show_records(loss: &DataLoss) {
    output::tell(
        "Committed records are, or may be, lost already. Those before these offsets survive:",
    );
    for item in &loss.records {
        match item.rsplit_once(':') {
            Some((partition, offset)) => output::tell(format_args!("  {partition}: {offset}")),
            None => output::tell(format_args!("  {item} more, which the controller's log names")),
        }
    }
    output::tell("Accepting clears this list, and changes no record.");
}

async fn wait_for_the_operator(client: &Client, name: &str, accepted: &DataLoss) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let cluster: KafkaCluster = kubernetes::get(client, name).await?;
        match loss_of(&cluster) {
            None => return Ok(()),
            Some(loss) if loss.id != accepted.id => {
                bail!("{name} now reports another loss, which is not accepted; run this again")
            }
            Some(_) if Instant::now() >= deadline => bail!(
                "the loss is accepted, but the operator has not finished; check that it runs. {}",
                state(&cluster)
            ),
            Some(_) => tokio::time::sleep(Duration::from_millis(250)).await,
        }
    }
}
