//! `plan`: prints the moves that balance a cluster.

pub(super) mod disks;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use evenkeel_crds::Placement;
use evenkeel_planner::balance::{
    self, BrokerLoad, Change, Constraints, DEFAULT_TOLERANCE_PERCENT, Measure, Proposal, Rule,
    Shape, format_bytes,
};
use evenkeel_planner::disks::Relocation;
use evenkeel_planner::{Balance, BrokerId, LeaderPolicy, Observed, Snapshot, hidden_from_drain};

use crate::args::{Format, Global, RateWindow};
use crate::manifest::{self, Naming};
use crate::output::{self, count};
use crate::{connect, table};

/// Stands in for the cluster's name, which `apply` doesn't need.
const UNNAMED: &str = "kafka";

const COLUMNS: [(&str, Measure); 6] = [
    ("REPLICAS", Measure::Replicas),
    ("LEADERS", Measure::Leaders),
    ("BYTES", Measure::Bytes),
    ("WRITES", Measure::WriteRate),
    ("LEADER IN", Measure::LeaderBytesIn),
    ("LEADER OUT", Measure::LeaderBytesOut),
];

#[derive(clap::Args)]
pub struct Args {
    /// Empties these brokers, dead or alive, of every topic
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    remove_brokers: Vec<BrokerId>,
    /// Empties these log directories onto their brokers' other disks, and moves nothing else
    #[arg(long, value_name = "ID:PATH", value_delimiter = ',', value_parser = disks::log_dir, conflicts_with_all = ["remove_brokers", "topics", "tolerance"])]
    remove_log_dirs: Vec<(BrokerId, String)>,
    /// Moves only these topics for the sake of balance; a trailing * makes a name a prefix
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "*")]
    topics: Vec<String>,
    /// Leaves a cluster alone that is this near its fair shares, and brings any other within half of it
    #[arg(long, value_name = "PERCENT", default_value_t = DEFAULT_TOLERANCE_PERCENT, value_parser = clap::value_parser!(u32).range(1..=100))]
    tolerance: u32,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    window: RateWindow,
}

pub async fn run(global: &Global, args: &Args) -> Result<()> {
    let (Observed { snapshot, .. }, leader_policy) = connect::look(global, &args.window).await?;
    let (changes, relocations) = match args.remove_log_dirs.is_empty() {
        true => rebalance(&snapshot, args, leader_policy)?,
        false => (Vec::new(), disks::empty(&snapshot, &args.remove_log_dirs)?),
    };
    if !relocations.is_empty() || !args.remove_log_dirs.is_empty() {
        output::tell(disks::summary(&snapshot, &relocations));
    }
    let placements = placements(&snapshot, changes, &relocations);
    if global.cluster.is_none() && global.output != Some(Format::Json) && !placements.is_empty() {
        output::note(format_args!(
            "the plan names cluster {UNNAMED:?}; for Kubernetes, pass --cluster NAME too"
        ));
    }
    manifest::print(global, global.cluster.as_deref().unwrap_or(UNNAMED), &args.naming, &placements)
}

impl Args {
    fn chooses(&self, topic: &str) -> bool {
        self.topics.iter().any(|pattern| Balance::matches(pattern, topic))
    }
}

fn rebalance<'a>(
    snapshot: &'a Snapshot,
    args: &Args,
    leader_policy: LeaderPolicy,
) -> Result<(Vec<Change>, Vec<Relocation<'a>>)> {
    let proposal = balance::balance(snapshot, &constraints(snapshot, args, leader_policy)?);
    let hidden =
        args.remove_brokers.iter().filter_map(|&id| hidden_from_drain(snapshot, id, |_| true));
    let hidden: Vec<String> = hidden.collect();
    ensure!(
        hidden.is_empty(),
        "no plan would empty the brokers to remove:\n{}",
        output::first_few(&hidden)
    );
    let blocked: Vec<String> = (proposal.blocked.iter())
        .map(|blocked| format!("{} {}", snapshot.partitions[blocked.index].key(), blocked.cause))
        .collect();
    ensure!(
        blocked.is_empty(),
        "{} can't leave the brokers to remove; add brokers or disk, or lower the replication factor:\n{}",
        count(blocked.len(), "partition"),
        output::first_few(&blocked),
    );

    let relocations =
        disks::even_out(snapshot, &proposal.changes, args.tolerance, |it| args.chooses(it));
    output::tell(before_and_after(&proposal));
    if !proposal.changes.is_empty() || relocations.is_empty() {
        output::tell(summary(&proposal, args.tolerance));
    }
    proposal.notes.iter().for_each(output::note);
    let changed = proposal.changes.iter().map(|change| &snapshot.partitions[change.index]);
    let offline =
        Vec::from_iter(changed.filter(|it| it.leader.is_none()).map(|it| it.key().to_string()));
    if !offline.is_empty() {
        output::tell(format_args!(
            "warning: these have no leader, so they can't move until a replica is back:\n{}",
            output::first_few(&offline)
        ));
    }
    Ok((proposal.changes, relocations))
}

fn placements(
    snapshot: &Snapshot,
    changes: Vec<Change>,
    relocations: &[Relocation],
) -> Vec<Placement> {
    let mut replicas = BTreeMap::from_iter(
        relocations.iter().map(|it| (it.at, snapshot.partitions[it.at].replicas.clone())),
    );
    replicas.extend(changes.into_iter().map(|change| (change.index, change.replicas)));
    let paths = BTreeMap::from_iter(relocations.iter().map(|it| ((it.at, it.broker), it.to)));
    let placement = |(at, replicas): (usize, _)| {
        let key = snapshot.partitions[at].key();
        Placement { topic: key.topic, partition: key.partition, replicas, log_dirs: Vec::new() }
            .in_log_dirs(|id| paths.get(&(at, id)).copied())
    };
    replicas.into_iter().map(placement).collect()
}

fn constraints<'a>(
    snapshot: &Snapshot,
    args: &Args,
    leader_policy: LeaderPolicy,
) -> Result<Constraints<'a>> {
    if let Some(unknown) = args.remove_brokers.iter().find(|&&id| snapshot.broker(id).is_none()) {
        let known = output::list(snapshot.brokers.iter().map(|broker| broker.id));
        bail!("there is no broker {unknown} to remove; the brokers are {known}");
    }
    for pattern in args.topics.iter().filter(|&pattern| pattern != "*") {
        let is_used =
            snapshot.partitions.iter().any(|partition| Balance::matches(pattern, &partition.topic));
        ensure!(is_used, "no topic matches {pattern:?}; check --topics");
    }
    let rules = snapshot.partitions.iter().map(|partition| {
        let is_chosen = args.chooses(&partition.topic);
        if is_chosen { Rule::Balance(Shape::default()) } else { Rule::Repair(Shape::default()) }
    });
    Ok(Constraints {
        rules: rules.collect(),
        drain: args.remove_brokers.iter().copied().collect(),
        tolerance_percent: args.tolerance,
        leader_policy,
    })
}

fn before_and_after(proposal: &Proposal) -> String {
    let row = |(before, after): (&BrokerLoad, &BrokerLoad)| {
        let change = |measure: Measure| {
            let [was, is] =
                [before, after].map(|broker| measure.format(broker.load(measure).actual));
            table::change(was, is)
        };
        let figures = COLUMNS.map(|(_, measure)| change(measure));
        [after.id.to_string(), after.rack.clone().unwrap_or("-".into())]
            .into_iter()
            .chain(figures)
            .collect()
    };
    let rows: Vec<_> =
        proposal.before.brokers.iter().zip(&proposal.after.brokers).map(row).collect();
    let header = ["BROKER", "RACK"].into_iter().chain(COLUMNS.map(|(title, _)| title));
    table::render(&Vec::from_iter(header), &rows, 2)
}

fn summary(proposal: &Proposal, tolerance: u32) -> String {
    if !proposal.changes.is_empty() {
        format!(
            "\n{} to change, copying {}; brokers lack {} of their fair shares.",
            count(proposal.changes.len(), "partition"),
            format_bytes(proposal.bytes_to_copy()),
            format_bytes(proposal.before.bytes_lacking() as u64),
        )
    } else if proposal.after.is_balanced() {
        format!("\nNothing to change: every broker is within {tolerance}% of its fair share.")
    } else {
        "\nNothing to change: no move would help enough.".into()
    }
}
