//! `watch`: follows a PartitionPlan that the operator carries out.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use evenkeel_crds::condition::{self, READY, STALLED};
use evenkeel_crds::{MoveStatus, PartitionPlan};
use kube::Api;

use crate::args::Global;
use crate::progress::{MoveProgress, PlanProgress, ProgressDisplay};
use crate::{kubernetes, output};

const POLL_EVERY: Duration = Duration::from_millis(500);
/// How long the API server may be away.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The PartitionPlan's name, alone or as `kubectl apply -o name` prints it
    #[arg(value_parser = crate::args::plan_name_without_kind)]
    plan: String,
}

pub async fn run(global: &Global, Args { plan: name }: &Args) -> Result<()> {
    let client = kubernetes::client(global).await?;
    let mut plan: PartitionPlan = kubernetes::get(&client, name).await?;
    let plans = Api::default_namespaced(client);
    let mut display = ProgressDisplay::new(global.output);
    let mut sizes = BTreeMap::new();
    let mut read_at = Instant::now();
    loop {
        let progress = progress(&plan, &mut sizes);
        let conditions = plan.status.as_ref().map_or(&[][..], |status| &status.conditions);
        let holding = |kind| condition::holding(conditions, kind, plan.metadata.generation);
        if holding(READY).is_some() {
            return display.finish(&progress);
        } else if let Some(stalled) = holding(STALLED) {
            display.finish(&progress)?;
            bail!("plan {name} is stalled ({}): {}", stalled.reason, stalled.message);
        }
        display.update(&progress)?;

        tokio::time::sleep(POLL_EVERY).await;
        match plans.get_opt(name).await.map_err(kubernetes::plain) {
            Ok(Some(newer)) => (plan, read_at) = (newer, Instant::now()),
            Ok(None) => bail!("plan {name} was deleted, which cancels its moves"),
            Err(_) if read_at.elapsed() < TIMEOUT => {}
            Err(error) => bail!(
                "can't read plan {name} any more; its moves go on: {}",
                output::describe(&error)
            ),
        }
    }
}

/// A status gives only what is left of a move, so `sizes` keeps the most that was seen.
fn progress(plan: &PartitionPlan, sizes: &mut BTreeMap<(String, i32), u64>) -> PlanProgress {
    let current = plan
        .status
        .as_ref()
        .filter(|status| status.observed_generation == plan.metadata.generation);
    let Some((status, ready)) =
        current.and_then(|status| Some((status, condition::find(&status.conditions, READY)?)))
    else {
        let message = "The operator has not looked at this generation yet; if this lasts, check that it runs.";
        return PlanProgress {
            reason: "Waiting".into(),
            message: message.into(),
            ..PlanProgress::default()
        };
    };
    let earlier_sizes = std::mem::take(sizes);
    let running = |running: &MoveStatus| {
        let MoveStatus { topic, partition, from, to, log_dir, reason, .. } = running.clone();
        let (key, bytes_remaining) =
            ((topic.clone(), partition), running.bytes_remaining.unsigned_abs());
        let bytes_total = bytes_remaining.max(earlier_sizes.get(&key).copied().unwrap_or(0));
        sizes.insert(key, bytes_total);
        MoveProgress { topic, partition, from, to, log_dir, bytes_total, bytes_remaining, reason }
    };
    let counts = status.partitions.unwrap_or_default();
    PlanProgress {
        reason: ready.reason.clone(),
        message: ready.message.clone(),
        in_place: counts.in_place.unsigned_abs(),
        total: counts.total.unsigned_abs(),
        bytes_remaining: status.bytes_remaining.map_or(0, i64::unsigned_abs),
        throttle_bytes_per_second: status.throttle_bytes_per_second.map(i64::unsigned_abs),
        throttle_limited_by: status.throttle_limited_by.clone(),
        seconds_remaining: status.seconds_remaining.map(i64::unsigned_abs),
        moves: status.moves.iter().map(running).collect(),
    }
}
