//! Runs many seeds or scenarios, each in a process of its own.
//!
//! tokio seeds each runtime from a counter of the process, so only the first run in one replays.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use parking_lot::Mutex;

/// The totals of the runs that passed, and the output of those that did not.
#[derive(Default)]
pub struct Results {
    pub passed: usize,
    pub totals: BTreeMap<String, u64>,
    /// With each one's position among the runs.
    pub failures: BTreeMap<usize, String>,
}

pub struct Runner {
    pub jobs: usize,
    pub keeps_going: bool,
    /// No run starts after this.
    pub deadline: Option<Instant>,
}

impl Runner {
    /// Each of `runs` is a seed, or a scenario's name.
    pub fn run(&self, runs: impl Iterator<Item = String> + Send) -> Results {
        let (runs, results) = (Mutex::new(runs.enumerate()), Mutex::<Results>::default());
        let has_failed = AtomicBool::new(false);
        let work = || {
            while (self.keeps_going || !has_failed.load(Relaxed))
                && self.deadline.is_none_or(|deadline| Instant::now() < deadline)
                && let Some((position, name)) = { runs.lock().next() }
            {
                let outcome = run_one(&name);
                let mut results = results.lock();
                match outcome {
                    Ok(summary) => results.add(&summary),
                    Err(why) => {
                        has_failed.store(true, Relaxed);
                        eprintln!("{name} failed at {why}");
                        results.failures.insert(position, name);
                    }
                }
            }
        };
        thread::scope(|scope| (0..self.jobs).for_each(|_| drop(scope.spawn(work))));
        results.into_inner()
    }
}

impl Results {
    /// A summary has a line for each count: its number, and what it counts.
    fn add(&mut self, summary: &str) {
        self.passed += 1;
        for (count, what) in summary.lines().filter_map(|line| line.split_once(' ')) {
            if let Ok(count) = count.parse::<u64>() {
                *self.totals.entry(what.to_owned()).or_default() += count;
            }
        }
    }
}

fn run_one(name: &str) -> Result<String, String> {
    let program = std::env::current_exe().map_err(|error| error.to_string())?;
    let output = Command::new(program).args(["replay", "--quiet", name]).output();
    let output = output.map_err(|error| format!("its start: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    match output.status.code() {
        Some(0) => Ok(text),
        Some(_) => Err(text),
        None => {
            Err(format!("an unknown time, with {}: it may have run out of memory", output.status))
        }
    }
}
