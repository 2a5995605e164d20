//! Runs seeds of the simulation, or replays one.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;
use evenkeel_sim::{Summary, Violation, run_seed};

/// Runs the broker's metadata, replication and log code under random faults
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    seeds: u64,

    /// The first of them
    #[arg(long, default_value_t = 0)]
    first: u64,

    /// Run this seed alone, and print every event
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "first"])]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let Arguments { seeds, first, replay } = Arguments::parse();
    let outcome = match replay {
        Some(seed) => run_seed(seed, true).map(|summary| vec![summary]),
        None => run_on_all_cores(first, first.saturating_add(seeds)),
    };
    match outcome {
        Ok(runs) => {
            let total = |field: fn(&Summary) -> u64| runs.iter().map(field).sum::<u64>();
            println!(
                "{} seeds kept every promise: {} events, {} records acknowledged, {} of {} transactions committed, {} of {} partitions excused, {} unclean elections",
                runs.len(),
                total(|run| run.events),
                total(|run| run.acknowledged),
                total(|run| run.commits),
                total(|run| run.transactions),
                total(|run| run.excused),
                total(|run| run.partitions),
                total(|run| run.unclean_elections),
            );
            ExitCode::SUCCESS
        }
        Err(violation) => {
            eprintln!(
                "{violation}\nreplay it with: cargo run -p evenkeel-sim -- --replay {}",
                violation.seed
            );
            ExitCode::FAILURE
        }
    }
}

/// Stops at a violation, and returns that of the lowest seed.
fn run_on_all_cores(first: u64, end: u64) -> Result<Vec<Summary>, Violation> {
    let next = AtomicU64::new(first);
    let work = || -> Result<Vec<Summary>, Violation> {
        let seeds = std::iter::from_fn(|| {
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < end)
        });
        let run = |seed| {
            let panicked = |_| Err(Violation { seed, at_ms: 0, what: "it panicked".into() });
            std::panic::catch_unwind(|| run_seed(seed, false)).unwrap_or_else(panicked)
        };
        seeds.map(run).collect::<Result<_, _>>().inspect_err(|_| next.store(end, Ordering::Relaxed))
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("panics are caught")).collect()
    });
    match results
        .iter()
        .filter_map(|result| result.as_ref().err())
        .min_by_key(|violation| violation.seed)
    {
        Some(violation) => Err(violation.clone()),
        None => Ok(results.into_iter().flatten().flatten().collect()),
    }
}
