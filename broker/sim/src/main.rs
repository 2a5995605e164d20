//! Whole brokers, as they ship, on a simulated network, disks and clocks.
//!
//! This crate has faults, workloads and a checker, and no logic of the broker's. Everything runs on
//! one thread, and follows from the seed.

// An optimised build works out the layout of a whole broker's future here.
#![recursion_limit = "256"]

mod audit;
mod backups;
mod client;
mod entropy;
mod faults;
mod history;
mod machine;
mod network;
mod process;
mod random_run;
mod runner;
mod scenarios;
mod store;
mod topics;
mod trace;
mod workloads;
mod world;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use runner::Runner;
use world::World;

const MOST_MEMORY_BYTES: u64 = 4 << 30;
/// A broker's limits on connections follow from it, so it is the same on every machine.
const OPEN_FILES: u64 = 1024;
const STACK_BYTES: usize = 64 << 20;

/// Runs whole brokers on a simulated network, disks and clocks
#[derive(Parser)]
enum Command {
    /// Play random clusters, workloads and faults
    Seeds {
        #[arg(long, default_value_t = 0)]
        first: u64,
        #[arg(long, default_value_t = u64::MAX, required_unless_present = "minutes")]
        count: u64,
        /// Start no seed after this long
        #[arg(long)]
        minutes: Option<u64>,
        #[command(flatten)]
        options: Options,
    },
    /// Play the known ways to lose data, step by step
    Scenarios {
        #[command(flatten)]
        options: Options,
    },
    /// Play one seed or scenario, and print its log (RUST_LOG=debug for more)
    Replay {
        seed_or_scenario: String,
        /// Print only how it ended
        #[arg(long)]
        quiet: bool,
    },
}

#[derive(Args)]
struct Options {
    /// How many to run at once [default: one for each core]
    #[arg(long)]
    jobs: Option<usize>,
    /// Go on after a failure
    #[arg(long)]
    keep_going: bool,
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Seeds { first, count, minutes, options } => run_all(
            (first..first.saturating_add(count)).map(|seed| seed.to_string()),
            minutes,
            &options,
        ),
        Command::Scenarios { options } => {
            run_all(scenarios::all().map(|(name, _)| name.to_owned()), None, &options)
        }
        Command::Replay { seed_or_scenario, quiet } => replay(&seed_or_scenario, !quiet),
    }
}

fn run_all(
    runs: impl Iterator<Item = String> + Send,
    minutes: Option<u64>,
    options: &Options,
) -> ExitCode {
    let jobs =
        options.jobs.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let deadline = minutes.map(|minutes| Instant::now() + Duration::from_secs(60 * minutes));
    let results = Runner { jobs, keeps_going: options.keep_going, deadline }.run(runs);
    let totals =
        Vec::from_iter(results.totals.iter().map(|(what, count)| format!("{count} {what}")));
    println!("{} passed: {}", results.passed, totals.join(", "));
    let Some(first) = results.failures.values().next() else { return ExitCode::SUCCESS };
    println!(
        "{} failed; the first: cargo run -p evenkeel-sim -- replay {first}",
        results.failures.len()
    );
    ExitCode::FAILURE
}

fn replay(name: &str, prints: bool) -> ExitCode {
    let (seed, scenario) = (name.parse().ok(), scenarios::all().find(|(known, _)| *known == name));
    if seed.is_none() && scenario.is_none() {
        eprintln!("error: {name} is neither a seed nor a scenario");
        return ExitCode::from(2);
    }
    for (resource, most) in [(Resource::Data, MOST_MEMORY_BYTES), (Resource::Nofile, OPEN_FILES)] {
        setrlimit(resource, Rlimit { current: Some(most), ..getrlimit(resource) }).ok();
    }
    let seed = seed.unwrap_or(0);
    entropy::seed(seed);
    let play = move || {
        trace::start(prints);
        let world = scenario.map_or_else(|| random_run::run(seed), |(_, play)| play());
        summarize(&world);
        // Its brokers are still running.
        std::process::exit(0)
    };
    std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(play)
        .expect("a thread can be started");
    trace::watch_for_spins()
}

fn summarize(world: &World) {
    let history = world.history.borrow();
    let counts = [
        ("simulated seconds", world.now_ms as usize / 1000),
        ("faults", trace::count("world: fault: ")),
        ("records acknowledged", history.ledgers.values().map(|it| it.acknowledged()).sum()),
        ("offsets committed", history.commits.values().map(|it| it.acknowledged()).sum()),
        ("transactions committed", history.transactions.committed()),
        ("placements planned", trace::count("the plan places")),
        ("segments repaired", trace::count("repaired a damaged segment")),
        ("snapshots installed", trace::count("installed a snapshot")),
        ("requests to the store", world.bucket.requests() as usize),
        ("clusters restored", trace::count("every disk is lost")),
        ("partitions", history.ledgers.len()),
        ("partitions excused", history.ledgers.values().filter(|it| it.is_excused).count()),
    ];
    counts.iter().for_each(|(what, count)| println!("{count} {what}"));
    println!("digest {:016x}", world.network().digest());
}
