//! Prints PartitionPlans, and placements as Kafka's reassignment JSON.

use anyhow::{Result, bail};
use evenkeel_crds::{MAX_REPLICAS, Placement, PlanMode, yaml};
use serde::Serialize;
use serde_json::{Value, json};

use crate::args::{Format, Global};
use crate::output;

/// `kubectl apply` keeps a copy of an object in an annotation, which holds 256KiB.
const ITEMS_IN_A_PLAN: usize = 2000;
const BYTES_IN_A_PLAN: usize = 240_000;

/// The name given to printed plans.
#[derive(clap::Args)]
pub struct Naming {
    /// The plan's name [default: the cluster's, and a digest of the placements]
    #[arg(long, value_parser = crate::args::plan_name)]
    name: Option<String>,
}

pub fn print(
    global: &Global,
    cluster: &str,
    naming: &Naming,
    placements: &[Placement],
) -> Result<()> {
    if global.output == Some(Format::Json) {
        return output::print(reassignment_json(placements)?);
    }
    let name = match &naming.name {
        Some(name) => name.clone(),
        None => format!("{cluster}-{:08x}", digest(&placements)? as u32),
    };
    check_replicas(placements)?;
    print_plans(&plans(global, cluster, &name, PlanMode::Once, "partitions", placements))
}

pub fn check_replicas(placements: &[Placement]) -> Result<()> {
    if let Some(Placement { topic, partition, .. }) =
        placements.iter().find(|p| p.replicas.len() > MAX_REPLICAS)
    {
        bail!(
            "{topic}-{partition} has more than the {MAX_REPLICAS} replicas that a PartitionPlan holds; use -o json and `kubectl evenkeel apply`"
        );
    }
    Ok(())
}

/// As many plans as it takes to list `items` under the spec's `field`.
pub fn plans(
    global: &Global,
    cluster: &str,
    name: &str,
    mode: PlanMode,
    field: &str,
    items: &[impl Serialize],
) -> Vec<Value> {
    let parts = split(items);
    if parts.len() > 1 {
        output::note(format_args!(
            "printed {0} plans, {name}-1 to {name}-{0}, since kubectl applies none larger",
            parts.len()
        ));
    }
    let plan = |(number, part)| {
        let mut plan = json!({
            "apiVersion": "evenkeel.dev/v1alpha1",
            "kind": "PartitionPlan",
            "metadata": {"name": if parts.len() > 1 { format!("{name}-{number}") } else { name.to_owned() }},
            "spec": {"cluster": cluster, "mode": mode, field: part},
        });
        if let Some(namespace) = &global.namespace {
            plan["metadata"]["namespace"] = namespace.as_str().into();
        }
        plan
    };
    (1..).zip(&parts).map(plan).collect()
}

pub fn print_plans(plans: &[Value]) -> Result<()> {
    for (at, plan) in plans.iter().enumerate() {
        let separator = if at > 0 { "---\n" } else { "" };
        output::print(format_args!("{separator}{}", yaml::to_string(plan)?.trim_end()))?;
    }
    Ok(())
}

/// What `kafka-reassign-partitions --execute` reads.
pub fn reassignment_json(partitions: &[Placement]) -> Result<String> {
    #[derive(Serialize)]
    struct Entry<'a> {
        topic: &'a str,
        partition: i32,
        replicas: &'a [i32],
        #[serde(skip_serializing_if = "<[String]>::is_empty")]
        log_dirs: &'a [String],
    }
    #[derive(Serialize)]
    struct File<'a> {
        version: u32,
        partitions: Vec<Entry<'a>>,
    }
    let entries = partitions.iter().map(|Placement { topic, partition, replicas, log_dirs }| {
        Entry { topic, partition: *partition, replicas, log_dirs }
    });
    Ok(serde_json::to_string(&File { version: 1, partitions: entries.collect() })?)
}

/// Tells one value from another, the same way in every release.
pub fn digest(value: &impl Serialize) -> Result<u64> {
    let hash = ring::digest::digest(&ring::digest::SHA256, &serde_json::to_vec(value)?);
    Ok(hash.as_ref()[..8].iter().fold(0, |digest, &byte| digest << 8 | u64::from(byte)))
}

fn split<T: Serialize>(mut rest: &[T]) -> Vec<&[T]> {
    let mut parts = Vec::new();
    while !rest.is_empty() {
        let mut bytes = 0;
        let fits = |item: &&T| {
            bytes += serde_json::to_string(item).map_or(0, |json| json.len() + 1);
            bytes <= BYTES_IN_A_PLAN
        };
        let count = rest.iter().take(ITEMS_IN_A_PLAN).take_while(fits).count();
        let (part, after) = rest.split_at(count.max(1));
        parts.push(part);
        rest = after;
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_are_split_at_2000_partitions_and_sooner_with_long_names() {
        let lengths = |name_length: usize| {
            let placement = |partition| Placement {
                topic: "t".repeat(name_length),
                partition,
                replicas: vec![1, 2, 3],
                log_dirs: Vec::new(),
            };
            let placements: Vec<_> = (0..2001).map(placement).collect();
            split(&placements).iter().map(|part| part.len()).collect::<Vec<_>>()
        };
        assert_eq!(lengths(10), [2000, 1]);
        // Each of these takes nearly 300 bytes.
        assert_eq!(lengths(249), [808, 806, 387]);
    }
}
