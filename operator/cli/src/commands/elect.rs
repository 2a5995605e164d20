//! `elect`: gives leadership back to preferred replicas, or revives leaderless partitions.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use evenkeel_planner::balance::format_bytes;
use evenkeel_planner::{BrokerId, Partition, Snapshot};
use serde::Serialize;

use crate::args::Global;
use crate::connect::LiveCluster;
use crate::input;
use crate::output::{self, count};

/// How long the brokers get to show an election that the controller accepted.
const SETTLING: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// Only this topic's partitions
    #[arg(long)]
    topic: Option<String>,
    /// Only this partition of the topic
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<i32>,
    /// Revives leaderless partitions from replicas that are not in sync, which can lose records; asks first
    #[arg(long)]
    unclean: bool,
    /// Doesn't ask
    #[arg(long, short, requires = "unclean")]
    yes: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Election {
    topic: String,
    partition: i32,
    previous_leader: Option<BrokerId>,
    leader: Option<BrokerId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub async fn run(global: &Global, args: &Args) -> Result<()> {
    let live = LiveCluster::connect(global).await?;
    let snapshot = live.observe().await?.snapshot;
    let wanting: Vec<&Partition> =
        chosen(&snapshot, args)?.iter().filter(|p| !args.is_content(p)).collect();
    let mut elections: Vec<Election> = (wanting.iter())
        .map(|partition| Election {
            topic: partition.topic.clone(),
            partition: partition.partition,
            previous_leader: partition.leader,
            leader: partition.leader,
            error: obstacle(&snapshot, partition, args.unclean),
        })
        .collect();

    let (possible, mut running): (Vec<&Partition>, Vec<&mut Election>) = wanting
        .into_iter()
        .zip(&mut elections)
        .filter(|(_, election)| election.error.is_none())
        .unzip();
    if args.unclean && !possible.is_empty() {
        confirm(&snapshot, &possible, args.yes)?;
    }
    let keys: Vec<_> = possible.iter().map(|partition| partition.key()).collect();
    for (election, outcome) in running.iter_mut().zip(live.admin.elect(&keys, args.unclean).await) {
        election.error = outcome.err().map(|failure| failure.message);
    }
    running.retain(|election| election.error.is_none());
    settle(&live, args, running).await?;
    report(global, args, &elections)
}

impl Args {
    /// A moving partition's first replica may not hold it yet.
    fn is_content(&self, partition: &Partition) -> bool {
        match self.unclean {
            true => partition.leader.is_some(),
            false => {
                partition.is_moving() || partition.leader == partition.replicas.first().copied()
            }
        }
    }
}

fn chosen<'a>(snapshot: &'a Snapshot, args: &Args) -> Result<&'a [Partition]> {
    let Some(topic) = &args.topic else { return Ok(&snapshot.partitions) };
    let all = &snapshot.partitions[snapshot.topic_range(topic)];
    ensure!(!all.is_empty(), "there is no topic {topic:?}");
    let Some(index) = args.partition else { return Ok(all) };
    match snapshot.partition(topic, index) {
        Some(partition) => Ok(std::slice::from_ref(partition)),
        None => {
            bail!("topic {topic} has partitions 0 to {}, and no partition {index}", all.len() - 1)
        }
    }
}

fn obstacle(snapshot: &Snapshot, partition: &Partition, unclean: bool) -> Option<String> {
    let first = *partition.replicas.first()?;
    if unclean {
        let is_hopeless = !partition.replicas.iter().any(|&id| snapshot.is_up(id));
        is_hopeless.then(|| {
            format!("none of brokers {} runs; start one", output::list(&partition.replicas))
        })
    } else if !snapshot.is_up(first) {
        Some(format!("its preferred broker {first} is down"))
    } else {
        (!partition.is_in_sync(first))
            .then(|| format!("its preferred broker {first} is not in sync"))
    }
}

fn confirm(snapshot: &Snapshot, partitions: &[&Partition], is_confirmed: bool) -> Result<()> {
    output::tell(
        "An unclean election loses, for good, every record that only the stopped brokers hold:",
    );
    for partition in partitions {
        output::tell(format_args!("  {}: {}", partition.key(), survivors(snapshot, partition)));
    }
    output::tell("Starting a broker that was last in sync instead would lose nothing.");
    let question = format!("Elect a leader for {} anyway?", count(partitions.len(), "partition"));
    ensure!(
        is_confirmed || input::confirm(&question)?,
        "nothing was elected; --yes goes on without asking"
    );
    Ok(())
}

/// What each replica of a leaderless partition holds.
pub fn survivors(snapshot: &Snapshot, partition: &Partition) -> String {
    let (up, down): (Vec<BrokerId>, Vec<BrokerId>) =
        partition.replicas.iter().partition(|&&id| snapshot.is_up(id));
    let holds = |id: &BrokerId| {
        let bytes = partition.bytes_held_on(*id);
        format!("broker {id} holds {}", format_bytes(bytes))
    };
    let running = (!up.is_empty()).then(|| output::list(up.iter().map(holds)));
    let stopped =
        (!down.is_empty()).then(|| format!("stopped, and may hold more: {}", output::list(down)));
    Vec::from_iter(running.into_iter().chain(stopped)).join("; ")
}

/// Waits until the brokers show the new leaders, so that what is printed is so.
async fn settle(live: &LiveCluster, args: &Args, mut pending: Vec<&mut Election>) -> Result<()> {
    let deadline = Instant::now() + SETTLING;
    while !pending.is_empty() && Instant::now() < deadline {
        let observed = live.observe().await?;
        pending.retain_mut(|election| {
            let now = observed.snapshot.partition(&election.topic, election.partition);
            election.leader = now.and_then(|partition| partition.leader);
            now.is_some_and(|partition| {
                !args.is_content(partition) || observed.disputed.contains(&partition.key())
            })
        });
        if !pending.is_empty() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    for election in pending {
        election.error = Some("the controller agreed, but the brokers don't show it yet".into());
    }
    Ok(())
}

fn report(global: &Global, args: &Args, elections: &[Election]) -> Result<()> {
    let name = |election: &Election| format!("{}-{}", election.topic, election.partition);
    let broker = |id: Option<BrokerId>| id.map_or("no broker".into(), |id| format!("broker {id}"));
    match global.output {
        Some(format) => {
            output::print_value(&serde_json::json!({ "elections": elections }), format)?
        }
        None if elections.is_empty() && args.unclean => {
            output::print("Nothing to elect: none is without a leader.")?
        }
        None if elections.is_empty() => {
            output::print("Nothing to elect: preferred replicas lead already.")?
        }
        None => {
            for won in elections.iter().filter(|election| election.error.is_none()) {
                output::print(format_args!(
                    "{}: {} leads, where {} did",
                    name(won),
                    broker(won.leader),
                    broker(won.previous_leader)
                ))?;
            }
        }
    }
    let failure =
        |election: &Election| Some(format!("{}: {}", name(election), election.error.as_ref()?));
    let failures: Vec<String> = elections.iter().filter_map(failure).collect();
    ensure!(
        failures.is_empty(),
        "no election for {}; run this again once that has passed:\n{}",
        count(failures.len(), "partition"),
        output::first_few(&failures),
    );
    Ok(())
}
