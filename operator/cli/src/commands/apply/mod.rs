//! `apply`: runs the operator's plan loop from this process, with its record in a file.

mod dry_run;
mod journal;
mod wanted;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_admin::{PassError, PlanLoop};
use evenkeel_crds::{Moves, PartitionPlanSpec, PlanMode, Throttle, TopicState};
use evenkeel_planner::{
    Decision, Desired, FailureKind, GRACE, Mode, Observed, PlanReport, Reason, Record, State,
};
use itertools::Itertools;

use self::journal::{Journal, JournalEntry, JournalStore};
use super::status::throttles;
use crate::args::Global;
use crate::connect::LiveCluster;
use crate::progress::{MoveProgress, PlanProgress, ProgressDisplay};
use crate::{input, manifest, output};

/// Bars are redrawn at least this often.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A plan that balances needs write rates.
const RATE_WINDOW: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A PartitionPlan, or anything that `import` reads; - is standard input
    #[arg(required_unless_present = "cancel", value_hint = clap::ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Bytes a second that each broker may send, and receive, for moves: 50Mi, 50MB/s, unlimited,
    /// or auto, which rises while the cluster is well
    #[arg(long, value_name = "RATE", default_value = "auto")]
    throttle: Throttle,
    /// The most that auto gives a broker [default: 1Gi]
    #[arg(long, value_name = "RATE")]
    max_throttle: Option<Throttle>,
    /// How many moves one broker takes part in at a time
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    max_per_broker: u16,
    /// Takes the old placement from the output of kafka-reassign-partitions
    #[arg(long)]
    rollback: bool,
    /// Shows what would move, and changes nothing
    #[arg(long)]
    dry_run: bool,
    /// Takes back the running moves of an unfinished apply, and lifts its throttles
    #[arg(long, conflicts_with_all = ["dry_run", "rollback"])]
    cancel: bool,
}

pub async fn run(global: &Global, args: &Args) -> Result<ExitCode> {
    let spec = args.spec()?;
    let live = LiveCluster::connect(global).await?;
    if spec.balance.is_some() {
        live.admin.observe_with_rates(RATE_WINDOW).await.map_err(|error| live.explain(&error))?;
    }
    let Args { throttle, max_throttle, max_per_broker, .. } = *args;
    let moves = Moves { throttle, max_throttle, max_per_broker: max_per_broker.into() };
    let mut desired = wanted::desired(&spec, moves)?;
    if spec.balance.is_some() {
        desired.leader_policy = live.leader_policy.clone();
    }
    let observed =
        live.admin.observe(&desired.config_names()).await.map_err(|error| live.explain(&error))?;
    if spec.mode == PlanMode::DryRun {
        wanted::check(&spec, &observed.snapshot)?;
        return dry_run::run(global, &live.admin, &desired, &observed).await;
    }

    let journal =
        Journal::open(observed.cluster_id.as_deref().context("the cluster tells no id")?)?;
    let Some(entry) = begin(&journal, args, &spec, &observed)? else {
        output::note(
            "no apply is unfinished on this cluster, so there is nothing to cancel or wait for",
        );
        return Ok(ExitCode::SUCCESS);
    };
    let run = Run {
        live,
        desired,
        store: JournalStore { journal, entry },
        plan_loop: PlanLoop::default(),
        display: ProgressDisplay::new(global.output),
    };
    tokio::select! {
        outcome = run.follow() => outcome.map(|()| ExitCode::SUCCESS),
        _ = tokio::signal::ctrl_c() => {
            output::tell(format_args!("\nInterrupted. {UNFINISHED}"));
            Ok(ExitCode::from(130))
        }
    }
}

const UNFINISHED: &str = "Running moves go on, and their throttles stay, with nothing to watch their \
    disks. Run the same command to resume, or `apply --cancel` to take them back.";
const TAKEN_BACK: &str = "Moves that still ran were taken back, lest a copy that never ends fill its \
    disk. Run the same command again once that is fixed.";

impl Args {
    fn spec(&self) -> Result<PartitionPlanSpec> {
        let Some(file) = self.file.as_ref().filter(|_| !self.cancel) else {
            return Ok(PartitionPlanSpec {
                mode: PlanMode::Cancel,
                ..PartitionPlanSpec::default()
            });
        };
        let spec = input::reassignment(file, self.rollback)?.spec;
        Ok(if self.dry_run { PartitionPlanSpec { mode: PlanMode::DryRun, ..spec } } else { spec })
    }
}

/// Resumes the journal's entry, or saves a rollback file and starts a new one.
fn begin(
    journal: &Journal,
    args: &Args,
    spec: &PartitionPlanSpec,
    observed: &Observed,
) -> Result<Option<JournalEntry>> {
    let (earlier, digest) = (journal.read()?, wanted::digest(spec)?);
    let Some(file) = args.file.as_deref().filter(|_| spec.mode == PlanMode::Once) else {
        return Ok(earlier);
    };
    if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.digest == digest) {
        output::note(format_args!("resuming the unfinished apply of {}", earlier.file));
        return Ok(Some(earlier.clone()));
    }
    wanted::check(spec, &observed.snapshot)?;
    if let Some(earlier) = earlier.as_ref().filter(|earlier| {
        !earlier.is_finished() && earlier.record.has_work_to_undo(&observed.snapshot)
    }) {
        output::note(format_args!(
            "this replaces the unfinished apply of {}, whose running moves are taken back unless they fit",
            earlier.file
        ));
    }

    let absent = spec.topics.iter().filter(|topic| topic.state == Some(TopicState::Absent));
    for topic in absent.filter(|topic| !observed.snapshot.topic_range(&topic.name).is_empty()) {
        output::note(format_args!(
            "this deletes topic {}, for which there is no way back",
            topic.name
        ));
    }
    let before = wanted::rollback(spec, &observed.snapshot);
    let rollback = (!before.is_empty())
        .then(|| save_rollback(file, &manifest::reassignment_json(&before)?))
        .transpose()?;
    if let Some(path) = &rollback {
        output::note(format_args!("saved the way back in {}", path.display()));
    }
    let record = earlier.map_or_else(Record::default, |earlier| earlier.record);
    let entry = JournalEntry::new(digest, input::name(file), rollback, record);
    journal.write(&entry)?;
    Ok(Some(entry))
}

/// Saves the rollback file beside `file` if it can, and else in the working directory.
fn save_rollback(file: &Path, json: &str) -> Result<PathBuf> {
    let is_plain_file = !input::is_stdin(file) && file.is_file() && !file.starts_with("/dev");
    let beside = is_plain_file.then(|| journal::save_rollback(&file.with_extension(""), json).ok());
    (beside.flatten().map_or_else(|| journal::save_rollback(Path::new("evenkeel"), json), Ok))
        .context("nothing was moved, because the way back can't be saved; run this in a directory that you can write to")
}

struct Run {
    live: LiveCluster,
    desired: Desired,
    store: JournalStore,
    plan_loop: PlanLoop,
    display: ProgressDisplay,
}

impl Run {
    async fn follow(mut self) -> Result<()> {
        let mut last_moving = Instant::now();
        // Why the moves are being taken back, if nobody asked for that.
        let mut given_up = None;
        loop {
            let (observed, decision) = self.pass().await?;
            for event in decision.events.iter().filter(|event| event.warning) {
                self.display.tell(format_args!("warning: {}", event.message));
            }
            let report = &decision.plans[0];
            let has_leftovers = decision.record.has_work_to_undo(&observed.snapshot);
            let is_at_rest = decision.steps.is_empty() && !has_leftovers;
            let is_moving = report.moves.iter().any(|running| running.reason.is_none());
            if is_moving {
                last_moving = Instant::now();
            }
            // An election may itself be what is stuck, so it is not awaited for ever.
            let is_electing = decision.record.awaits_election(&observed.snapshot)
                && last_moving.elapsed() < GRACE;
            match report.state {
                State::Ready | State::Held(_) if is_at_rest => {
                    let Some(why) = given_up else { return self.finish(report, &observed) };
                    self.warn_of_rates_left();
                    self.display.finish(&progress(report))?;
                    bail!("{why}\n{TAKEN_BACK}");
                }
                // A stalled plan ends `apply` only once the moves that can finish have finished.
                State::Stalled(reason)
                    if decision.steps.is_empty() && !is_moving && !is_electing =>
                {
                    let why = format!("stalled ({reason}): {}", report.message);
                    let mode = &mut self.desired.plans[0].mode;
                    // Left alone, such a copy grows until its disk is full.
                    if report.moves.iter().any(|it| it.is_outrun) && *mode != Mode::Cancel {
                        (*mode, given_up) = (Mode::Cancel, Some(why));
                        continue;
                    }
                    if !has_leftovers {
                        self.warn_of_rates_left();
                    }
                    self.display.finish(&progress(report))?;
                    let advice = if has_leftovers {
                        UNFINISHED
                    } else {
                        "Run the same command again once that is fixed."
                    };
                    bail!("{}\n{advice}", given_up.into_iter().chain([why]).join("\n"));
                }
                _ => self.display.update(&progress(report))?,
            }
            tokio::time::sleep(decision.again_in.unwrap_or(LONGEST_PAUSE).min(LONGEST_PAUSE)).await;
        }
    }

    /// Retries for as long as an election or a restart may take.
    async fn pass(&mut self) -> Result<(Arc<Observed>, Decision)> {
        let deadline = Instant::now() + GRACE;
        loop {
            match self.plan_loop.pass(&self.live.admin, &self.desired, &mut self.store).await {
                Ok(passed) => return Ok(passed),
                Err(PassError::Store(error)) => return Err(error),
                Err(PassError::Observe(error)) => ensure!(
                    error.kind() == FailureKind::Transient && Instant::now() < deadline,
                    "{}\n{UNFINISHED}",
                    self.live.explain(&error)
                ),
            }
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
    }

    /// Kafka changes a broker's settings only while that broker runs.
    fn warn_of_rates_left(&self) {
        for id in self.store.entry.record.throttled_brokers() {
            self.display.tell(format_args!(
                "warning: broker {id} is down or has no disk, and keeps its throttle rates. Once it is back, \
                 `kubectl evenkeel apply --cancel` or the next `apply` on this machine lifts them. \
                 If it is gone for good, delete {}",
                self.store.journal.path().display()
            ));
        }
    }

    fn finish(self, report: &PlanReport, observed: &Observed) -> Result<()> {
        self.warn_of_rates_left();
        let mut progress = progress(report);
        if self.desired.plans[0].placements.is_empty() && self.desired.plans[0].mode == Mode::Cancel
        {
            progress.reason = Reason::Cancelled.to_string();
            progress.message =
                "Running moves were taken back, and throttles lifted; finished moves stay".into();
        }
        self.display.finish(&progress)?;
        if let Some(path) = &self.store.entry.rollback {
            output::note(format_args!("to go back, apply {}", path.display()));
        }
        let idle = throttles::idle(observed);
        if !idle.is_empty() {
            output::note(format_args!("these are not this apply's:\n{}", output::first_few(&idle)));
        }
        // A paused plan goes on later, with the same rollback file.
        if report.state == State::Held(Reason::Paused) {
            Ok(())
        } else if self.store.entry.record.throttled_brokers().next().is_some() {
            self.store.journal.write(&self.store.entry.finished())
        } else {
            self.store.journal.remove()
        }
    }
}

fn progress(report: &PlanReport) -> PlanProgress {
    let moves = report.moves.iter().cloned().map(|running| MoveProgress {
        topic: running.partition.topic,
        partition: running.partition.partition,
        from: running.from,
        to: running.to,
        log_dir: running.log_dir,
        bytes_total: running.bytes_total,
        bytes_remaining: running.bytes_remaining,
        reason: running.reason,
    });
    PlanProgress {
        reason: report.reason(),
        message: report.message.clone(),
        in_place: report.partitions.in_place as u64,
        total: report.partitions.total() as u64,
        bytes_remaining: report.bytes_remaining,
        throttle_bytes_per_second: report.throttle,
        throttle_limited_by: report.limiter.map(|(id, why)| format!("broker {id} {why}")),
        seconds_remaining: report.time_remaining.map(|time| time.as_secs_f64().ceil() as u64),
        moves: moves.collect(),
    }
}
