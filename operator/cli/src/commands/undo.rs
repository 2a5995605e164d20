//! `undo`: prints the plan that puts back what another plan's last edit moved.

use anyhow::{Context, Result, bail, ensure};
use evenkeel_crds::{PartitionPlan, Placement, PlanMode, UndoRecord};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt};

use crate::args::{self, Global};
use crate::manifest::{self, Naming};
use crate::{kubernetes, output};

#[derive(clap::Args)]
pub struct Args {
    /// The PartitionPlan's name, alone or as `kubectl apply -o name` prints it
    #[arg(value_parser = args::plan_name_without_kind)]
    plan: String,
    #[command(flatten)]
    naming: Naming,
}

pub async fn run(global: &Global, Args { plan: name, naming }: &Args) -> Result<()> {
    let client = kubernetes::client(global).await?;
    let plan: PartitionPlan = kubernetes::get(&client, name).await?;
    ensure!(
        plan.owner_references().iter().all(|owner| owner.kind != "KafkaCluster"),
        "plan {name} is its cluster's own, and follows that: undo the edit of the KafkaCluster"
    );
    ensure!(
        plan.status.as_ref().is_some_and(|it| it.observed_generation == plan.metadata.generation),
        "the operator has not looked at the last edit of plan {name} yet; if this lasts, check that it runs"
    );
    let map_name = UndoRecord::config_map(&plan.uid().unwrap_or_default());
    let map = Api::<ConfigMap>::default_namespaced(client).get_opt(&map_name).await;
    let map = map
        .map_err(kubernetes::plain)
        .with_context(|| format!("can't read ConfigMap {map_name}"))?;
    let text = map.and_then(|map| map.data?.remove(UndoRecord::KEY));
    let record = text.map(|text| serde_json::from_str::<UndoRecord>(&text)).transpose();
    let record =
        record.with_context(|| format!("ConfigMap {map_name} is damaged"))?.unwrap_or_default();
    ensure!(
        !record.is_incomplete,
        "plan {name} moved more partitions than the operator can record"
    );
    if record.placements.is_empty() {
        bail!("there is nothing to undo: no move is recorded for the last edit of plan {name}");
    }

    if plan.spec.mode != PlanMode::Once {
        output::note(format_args!(
            "plan {name} still holds these partitions, and an older plan has its way: delete it, or \
             take them out of it, once you have saved this"
        ));
    }
    let placements = record.placements.into_iter().flat_map(|(topic, partitions)| {
        let place = move |(partition, replicas)| Placement {
            topic: topic.clone(),
            partition,
            replicas,
            log_dirs: Vec::new(),
        };
        partitions.into_iter().map(place)
    });
    manifest::print(global, &plan.spec.cluster, naming, &Vec::from_iter(placements))
}
