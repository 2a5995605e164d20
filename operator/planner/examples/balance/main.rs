//! Measures the balancer beside `kafka-reassign-partitions --generate` and the lower bound.
//! `make bench BENCH=balance` runs it. Without Kafka's directory, it leaves Kafka out.

#[path = "../../src/balance/tests/synthetic.rs"]
mod synthetic;

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use evenkeel_planner::balance::{self, Assessment, Constraints, Measure};
use evenkeel_planner::{Broker, BrokerId, Partition, Snapshot};
use synthetic::Scenario;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SCENARIOS: &[(&str, Scenario)] = &[
    ("3 grow to 4", Scenario::of(&[3], 200).joined_by(&[1])),
    ("6 grow to 9", Scenario::of(&[2, 2, 2], 1000).joined_by(&[1, 1, 1])),
    ("12 grow to 13", Scenario::of(&[4, 4, 4], 3000).joined_by(&[1])),
    ("30 grow to 36", Scenario::of(&[10, 10, 10], 10_000).joined_by(&[2, 2, 2])),
    ("10 drain to 9", Scenario::of(&[10], 2000).left_by(&[1])),
    ("12 drain to 9", Scenario::of(&[4, 4, 4], 3000).left_by(&[1, 1, 1])),
    ("racks 4/2/1 grow to 5/3/1", Scenario::of(&[4, 2, 1], 2000).joined_by(&[1, 1])),
    (
        "racks 4/3/2 grow to 5/4/2, 1 to 4 replicas",
        Scenario {
            replication_factors: &[1, 2, 3, 3, 3, 4],
            ..Scenario::of(&[4, 3, 2], 2000).joined_by(&[1, 1])
        },
    ),
    ("90 grow to 120", Scenario::of(&[30, 30, 30], 100_000).joined_by(&[10, 10, 10])),
    ("60 grow to 120", Scenario::of(&[60], 100_000).joined_by(&[60])),
    ("120 drain to 108", Scenario::of(&[40, 40, 40], 100_000).left_by(&[4, 4, 4])),
];

/// How one assignment did.
struct Score {
    /// The bytes copied, over the bytes that brokers lacked.
    copied: f64,
    /// The furthest that any broker ends from any of its fair shares, in percent.
    off: f64,
    seconds: f64,
}

/// How the balancer did on one cluster.
struct Run {
    score: Score,
    cpu_seconds: f64,
    assess_seconds: f64,
    /// The heaviest partition, as a fraction of a share.
    heaviest: f64,
    crowded_topics: usize,
    /// What planning the result again changes.
    changes_again: usize,
}

impl Run {
    fn is_even(&self) -> bool {
        self.score.off <= 5.0 && self.crowded_topics == 0
    }

    /// One partition alone takes a broker over 5% off.
    fn is_impossible(&self) -> bool {
        self.heaviest > 1.05
    }
}

fn main() -> Result<()> {
    let kafka = std::env::args_os().nth(1).map(PathBuf::from);
    println!(
        "| Brokers | Partitions | Even | Too hot | Copied, median (worst) | Off, worst \
         | Seconds, worst (CPU) | Kafka: copied | Kafka: off | Kafka: seconds |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    let mut assess_seconds: f64 = 0.0;
    for (name, scenario) in SCENARIOS {
        let scenario = &scenario.skewed();
        let seeds = if scenario.partitions < 100_000 { 20 } else { 3 };
        let mut runs =
            (0..seeds).map(|seed| evenkeel(scenario, seed)).collect::<Result<Vec<_>>>()?;
        runs.sort_by(|a, b| a.score.copied.total_cmp(&b.score.copied));
        let worst = |figure: fn(&Run) -> f64| runs.iter().map(figure).fold(0.0, f64::max);
        assess_seconds = assess_seconds.max(worst(|run| run.assess_seconds));
        let theirs = kafka.as_ref().map(|kafka| generate(kafka, scenario)).transpose()?;
        println!(
            "| {name} | {} | {} of {seeds} | {} | {:.2} ({:.2}) | {:.1}% | {:.2} ({:.2}) | {} |",
            scenario.partitions,
            runs.iter().filter(|run| run.is_even()).count(),
            runs.iter().filter(|run| run.is_impossible()).count(),
            runs[runs.len() / 2].score.copied,
            worst(|run| run.score.copied),
            worst(|run| if run.is_impossible() { 0.0 } else { run.score.off }),
            worst(|run| run.score.seconds),
            worst(|run| run.cpu_seconds),
            theirs.map_or("| |".into(), |Score { copied, off, seconds }| {
                format!("{copied:.1} | {off:.0}% | {seconds:.2}")
            }),
        );
        if runs.iter().any(|run| run.changes_again > 0) {
            return Err(format!("{name}: planning the result again changes it").into());
        }
    }
    println!(
        "\nNo second plan changed anything. Assessing took at most {assess_seconds:.2} s of CPU."
    );
    Ok(())
}

fn evenkeel(scenario: &Scenario, seed: u64) -> Result<Run> {
    let (mut snapshot, drain) = scenario.build(seed);
    let constraints = Constraints { drain, ..Constraints::everything(&snapshot) };
    let start = Instant::now();
    let (proposal, cpu_seconds) = with_cpu_seconds(|| balance::balance(&snapshot, &constraints))?;
    let score = Score {
        seconds: start.elapsed().as_secs_f64(),
        copied: proposal.bytes_to_copy() as f64 / proposal.before.bytes_lacking(),
        off: furthest_off(&proposal.after),
    };
    for change in proposal.changes {
        snapshot.partitions[change.index].replicas = change.replicas;
    }
    let assess =
        || balance::assess(&snapshot, constraints.tolerance_percent, &constraints.leader_policy);
    let run = Run {
        score,
        cpu_seconds,
        assess_seconds: with_cpu_seconds(assess)?.1,
        heaviest: heaviest(&snapshot, &proposal.after),
        crowded_topics: proposal.after.crowded_topics.len(),
        changes_again: balance::balance(&snapshot, &constraints).changes.len(),
    };
    if !run.is_even() || run.score.copied > 1.05 {
        eprintln!(
            "{:?}, seed {seed}: copied {:.2}, off {:.1}%, {} crowded; one partition is {:.0}% of a share",
            scenario.racks,
            run.score.copied,
            run.score.off,
            run.crowded_topics,
            100.0 * run.heaviest,
        );
    }
    Ok(run)
}

/// Unlike the clock, this thread's time on a core leaves out what else the machine does.
fn with_cpu_seconds<T>(work: impl FnOnce() -> T) -> Result<(T, f64)> {
    let nanoseconds = || -> Result<f64> {
        let fields = std::fs::read_to_string("/proc/thread-self/schedstat")?;
        Ok(fields.split(' ').next().unwrap_or_default().parse()?)
    };
    let start = nanoseconds()?;
    let result = work();
    Ok((result, (nanoseconds()? - start) / 1e9))
}

/// Runs Kafka's code on the scenario's first cluster.
fn generate(kafka: &Path, scenario: &Scenario) -> Result<Score> {
    let (mut snapshot, drain) = scenario.build(0);
    let mut java = Command::new(kafka.join("bin/java"))
        .env("CLASSPATH", kafka.join("libs/*"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/balance/Generate.java"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    java.stdin.take().ok_or("no pipe")?.write_all(describe(&snapshot, &drain)?.as_bytes())?;
    let output = String::from_utf8(java.wait_with_output()?.stdout)?;
    let mut lines = output.lines();
    let seconds = lines.next().ok_or("Generate.java printed nothing")?.parse()?;

    let only_measure =
        Constraints { rules: Vec::new(), drain, ..Constraints::everything(&snapshot) };
    let lacking = balance::balance(&snapshot, &only_measure).before.bytes_lacking();
    let mut copied = 0;
    for (partition, line) in snapshot.partitions.iter_mut().zip(lines) {
        let replicas =
            line.split(' ').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
        let new = replicas.iter().filter(|id| !partition.replicas.contains(id)).count();
        copied += partition.size_bytes * new as u64;
        partition.replicas = replicas;
    }
    let off = furthest_off(&balance::balance(&snapshot, &only_measure).before);
    Ok(Score { copied: copied as f64 / lacking, off, seconds })
}

fn describe(snapshot: &Snapshot, drain: &BTreeSet<BrokerId>) -> Result<String> {
    let mut text = String::new();
    for Broker { id, rack, .. } in snapshot.brokers.iter().filter(|b| !drain.contains(&b.id)) {
        writeln!(text, "broker {id} {}", rack.as_deref().unwrap_or_default())?;
    }
    for Partition { topic, partition, replicas, .. } in &snapshot.partitions {
        let ids: Vec<String> = replicas.iter().map(BrokerId::to_string).collect();
        writeln!(text, "partition {topic} {partition} {}", ids.join(" "))?;
    }
    Ok(text)
}

/// The largest or hottest partition, as a fraction of the smallest fair share.
fn heaviest(snapshot: &Snapshot, assessment: &Assessment) -> f64 {
    let most = |weigh: fn(&Partition) -> u64| {
        snapshot.partitions.iter().map(weigh).max().unwrap_or(0) as f64
    };
    let (bytes, rate) = (most(|p| p.size_bytes), most(|p| p.bytes_in_per_second));
    let heaviest = [
        (Measure::Bytes, bytes),
        (Measure::WriteRate, rate),
        (Measure::LeaderBytesIn, rate),
        (Measure::LeaderBytesOut, most(|p| p.bytes_out_per_second)),
    ];
    let staying = assessment.brokers.iter().filter(|broker| broker.replicas.fair > 0.0);
    let fractions =
        staying.flat_map(|b| heaviest.map(|(measure, most)| most / b.load(measure).fair));
    fractions.fold(0.0, f64::max)
}

fn furthest_off(assessment: &Assessment) -> f64 {
    let loads = assessment.brokers.iter().flat_map(|broker| Measure::ALL.map(|m| broker.load(m)));
    loads.map(|load| load.deviation_percent().abs()).fold(0.0, f64::max)
}
