//! `export`: prints the cluster's topics as PartitionPlans that change nothing.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use evenkeel_crds::{ConfigValue, Placement, PlanMode, TopicSpec};
use evenkeel_planner::{
    Balance, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, Partition, Snapshot,
};
use itertools::Itertools;
use serde_json::json;

use crate::args::{self, Format, Global, RateWindow};
use crate::connect::{self, LiveCluster};
use crate::{manifest, output};

#[derive(clap::Args)]
pub struct Args {
    /// Only these topics; a trailing * makes a name a prefix [default: all but those that begin with __]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    topics: Vec<String>,
    /// Also pins each partition to its brokers, where scaling and healing then leave it
    #[arg(long)]
    placements: bool,
    /// What the plans' names begin with [default: the cluster's]
    #[arg(long, value_parser = args::plan_name)]
    name: Option<String>,
}

pub async fn run(global: &Global, args: &Args) -> Result<()> {
    let cluster =
        global.cluster.as_deref().context("plans name their KafkaCluster: pass --cluster NAME")?;
    let live = LiveCluster::connect(global).await?;
    let snapshot = connect::look_at(&live, &RateWindow { seconds: 0 }).await?.snapshot;
    let names = chosen(&snapshot, &args.topics)?;
    let mut configs = live.admin.topic_overrides(&names).await.map_err(|it| live.explain(&it))?;

    let (mut topics, mut placements) = (Vec::new(), Vec::new());
    for name in names {
        let partitions = &snapshot.partitions[snapshot.topic_range(name)];
        // Its replicas are neither the old ones nor the new.
        if let Some(moving) = partitions.iter().find(|it| it.is_moving()) {
            let is_resized = moving.adding.len() != moving.removing.len();
            ensure!(
                !args.placements && !is_resized,
                "{} is moving; export it afterwards",
                moving.key()
            );
        }
        let config = configs.remove(name).with_context(|| format!("no answer on topic {name}"))?;
        let config = config.with_context(|| format!("can't read the configs of topic {name}"))?;
        topics.push(topic(name, partitions, config));
        placements.extend(partitions.iter().filter(|_| args.placements).map(|it| Placement {
            topic: it.topic.clone(),
            partition: it.partition,
            replicas: it.replicas.clone(),
            log_dirs: Vec::new(),
        }));
    }
    manifest::check_replicas(&placements)?;

    let name = |kind| format!("{}-{kind}", args.name.as_deref().unwrap_or(cluster));
    let keep = PlanMode::Keep;
    let mut plans = manifest::plans(global, cluster, &name("topics"), keep, "topics", &topics);
    plans.extend(manifest::plans(
        global,
        cluster,
        &name("placements"),
        keep,
        "partitions",
        &placements,
    ));
    if plans.is_empty() {
        output::note("the cluster has no topics to export");
    }
    match global.output {
        Some(Format::Json) => output::print_value(
            &json!({"apiVersion": "v1", "kind": "List", "items": plans}),
            Format::Json,
        ),
        _ => manifest::print_plans(&plans),
    }
}

fn chosen<'a>(snapshot: &'a Snapshot, patterns: &[String]) -> Result<Vec<&'a str>> {
    let all = || snapshot.partitions.iter().map(|it| it.topic.as_str()).dedup();
    let matches = |pattern: &str, name: &str| {
        Balance::matches(pattern, name) && (pattern.starts_with("__") || !name.starts_with("__"))
    };
    let patterns = Vec::from_iter(patterns.iter().map(|pattern| pattern.trim()));
    if let Some(unused) = patterns.iter().find(|pattern| !all().any(|name| matches(pattern, name)))
    {
        bail!("no topic matches {unused}");
    }
    let patterns = if patterns.is_empty() { vec!["*"] } else { patterns };
    Ok(all().filter(|name| patterns.iter().any(|pattern| matches(pattern, name))).collect())
}

fn topic(name: &str, partitions: &[Partition], mut config: BTreeMap<String, String>) -> TopicSpec {
    // These belong to a move, and a plan may not set them.
    config.retain(|key, _| key != LEADER_THROTTLED_REPLICAS && key != FOLLOWER_THROTTLED_REPLICAS);
    let factor = partitions.iter().map(Partition::replication_factor).all_equal_value();
    TopicSpec {
        name: name.to_owned(),
        partitions: partitions.len().try_into().ok(),
        replication_factor: factor.ok().and_then(|factor| factor.try_into().ok()),
        config: config.into_iter().map(|(key, value)| (key, ConfigValue(value))).collect(),
        ..TopicSpec::default()
    }
}
