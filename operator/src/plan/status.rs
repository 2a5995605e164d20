//! Writes plans' statuses: a change of state at once, figures now and then, and else nothing.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_crds::{
    BrokerPreview, MoveStatus, PartitionCounts, PartitionPlan, PartitionPlanStatus, PlanMode,
    PlanProblem, PlanSummary,
    condition::{self, AVAILABLE, LEADERS_BALANCED, READY, REPLICATED},
};
use evenkeel_planner::{MoveReport, PlanReport, Reason, State, balance::format_bytes};
use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::spec;
use crate::{
    conditions::{Cause, Conditions, ReadyState, whole_seconds},
    context::Context,
};

const FIGURES_WHILE_BUSY: Duration = Duration::from_secs(2);
const FIGURES_AT_REST: Duration = Duration::from_secs(180);
const WRITES_AT_ONCE: usize = 8;

/// One `kubectl apply` may create a plan a moment before its cluster.
const CLUSTER_MAY_FOLLOW: Duration = Duration::from_secs(5);

/// Remembers when each plan's status was last written, by uid.
#[derive(Default)]
pub(super) struct Reporter(HashMap<String, Instant>);

struct StatusUpdate<'a> {
    plan: &'a PartitionPlan,
    progress: ReadyState,
    status: PartitionPlanStatus,
}

/// Reports on plans whose cluster doesn't exist. Returns when to do so again.
pub async fn without_cluster(
    context: &Context,
    plans: &[Arc<PartitionPlan>],
) -> anyhow::Result<Duration> {
    let now = Timestamp::now();
    let updates = plans.iter().map(|plan| {
        let message = format!(
            "There is no KafkaCluster {} in this namespace; create it, or a plan that names another",
            plan.spec.cluster
        );
        let cause = Cause::new(Reason::ClusterNotFound, message);
        let age = plan.creation_timestamp().map(|at| now.duration_since(at.0).unsigned_abs());
        match age.is_some_and(|age| age < CLUSTER_MAY_FOLLOW) {
            true => StatusUpdate::without_figures(plan, ReadyState::Progressing(cause), now),
            false => StatusUpdate::without_figures(plan, ReadyState::Stalled(cause), now),
        }
    });
    Reporter::default().write(context, updates.collect()).await?;
    Ok(CLUSTER_MAY_FOLLOW / 2)
}

impl Reporter {
    pub async fn report(
        &mut self,
        context: &Context,
        plans: &[Arc<PartitionPlan>],
        reports: &[PlanReport],
    ) -> anyhow::Result<()> {
        let now = Timestamp::now();
        let updates =
            plans.iter().zip(reports).map(|(plan, report)| StatusUpdate::new(plan, report, now));
        self.write(context, updates.collect()).await
    }

    /// Gives every plan the same `progress`, when the cluster can't be evaluated.
    pub async fn report_all(
        &mut self,
        context: &Context,
        plans: &[Arc<PartitionPlan>],
        progress: &ReadyState,
    ) -> anyhow::Result<()> {
        self.report_unseen(context, plans, progress, |_| false).await
    }

    /// The same, but a plan that `stays_ready` remains ready, with its partitions' conditions unknown.
    pub async fn report_unseen(
        &mut self,
        context: &Context,
        plans: &[Arc<PartitionPlan>],
        progress: &ReadyState,
        stays_ready: impl Fn(&PartitionPlan) -> bool,
    ) -> anyhow::Result<()> {
        let now = Timestamp::now();
        let updates = plans.iter().map(|plan| match stays_ready(plan) {
            true => StatusUpdate::still_ready(plan, progress.cause(), now),
            false => StatusUpdate::without_figures(plan, progress.clone(), now),
        });
        self.write(context, updates.collect()).await
    }

    /// One plan's failure doesn't keep the others from being written.
    async fn write(
        &mut self,
        context: &Context,
        mut updates: Vec<StatusUpdate<'_>>,
    ) -> anyhow::Result<()> {
        self.0.retain(|_, at| at.elapsed() < FIGURES_AT_REST);
        updates.retain(|update| {
            let since = self.0.get(&spec::id(update.plan)).map_or(Duration::MAX, Instant::elapsed);
            update.pause().is_some_and(|pause| since >= pause)
        });
        self.0.extend(updates.iter().map(|update| (spec::id(update.plan), Instant::now())));
        let writes: Vec<_> = updates.iter().map(|update| update.write(context)).collect();
        let results: Vec<_> = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        results.into_iter().collect()
    }
}

impl<'a> StatusUpdate<'a> {
    fn new(plan: &'a PartitionPlan, report: &PlanReport, now: Timestamp) -> Self {
        let cause = Cause::new(report.reason(), &report.message);
        let progress = match report.state {
            State::Ready => ReadyState::Ready(cause),
            State::Progressing(_) => ReadyState::Progressing(cause),
            State::Held(_) => ReadyState::Held(cause),
            State::Stalled(_) => ReadyState::Stalled(cause),
        };
        let leaders = match &report.without_preferred_leader {
            None => Cause::new("FirstReplicasLead", "Every partition is led by its first replica"),
            Some(partitions) => Cause::new(
                "OthersLead",
                format!(
                    "{partitions}: the first replica doesn't lead; once it is in sync, \
                     leaderRebalance or `kubectl evenkeel elect` elects it"
                ),
            ),
        };
        let counts = report.partitions;
        let problems = report.problems.iter().filter(|_| plan.spec.mode == PlanMode::DryRun);
        let problems = problems.map(|(reason, message)| PlanProblem {
            reason: reason.to_string(),
            message: message.clone(),
        });
        let brokers = report.brokers.iter().map(|it| BrokerPreview {
            id: it.id,
            before: it.before.into(),
            after: it.after.into(),
        });
        let status = PartitionPlanStatus {
            observed_generation: plan.metadata.generation,
            conditions: conditions(plan, &progress, now)
                .safety(Some(&report.safety), progress.cause())
                .set(LEADERS_BALANCED, Some(report.without_preferred_leader.is_none()), &leaders)
                .build(),
            partitions: Some(PartitionCounts {
                total: signed(counts.total()),
                in_place: signed(counts.in_place),
                moving: signed(counts.moving),
                waiting: signed(counts.waiting),
            }),
            bytes_remaining: Some(signed(report.bytes_remaining)),
            seconds_remaining: report.time_remaining.map(|left| signed(left.as_secs())),
            throttle_bytes_per_second: report.throttle.map(signed),
            throttle_limited_by: report.limiter.map(|(id, why)| format!("broker {id} {why}")),
            moves: report.moves.iter().map(|report| move_status(report, now)).collect(),
            problems: problems.collect(),
            brokers: brokers.collect(),
            summary: Some(PlanSummary {
                in_place: format!("{}/{}", counts.in_place, counts.total()),
                left: (report.bytes_remaining > 0).then(|| format_bytes(report.bytes_remaining)),
                eta: report.time_remaining.map(rough),
            }),
        };
        Self { plan, progress, status }
    }

    fn without_figures(plan: &'a PartitionPlan, progress: ReadyState, now: Timestamp) -> Self {
        if spec::is_finished(plan) {
            return Self::still_ready(plan, progress.cause(), now);
        }
        let unknown = Cause::new(&progress.cause().reason, "");
        let status = PartitionPlanStatus {
            observed_generation: plan.metadata.generation,
            conditions: conditions(plan, &progress, now)
                .safety(None, &unknown)
                .set(LEADERS_BALANCED, None, &unknown)
                .build(),
            ..PartitionPlanStatus::default()
        };
        Self { plan, progress, status }
    }

    /// A ready plan whose partitions can't be seen, for the cause `unknown`.
    fn still_ready(plan: &'a PartitionPlan, unknown: &Cause, now: Timestamp) -> Self {
        let message =
            format!("In place when last seen; writes may be refused. {}", unknown.message);
        let progress = ReadyState::Ready(Cause::new("InPlace", message));
        let status = PartitionPlanStatus {
            conditions: conditions(plan, &progress, now)
                .safety(None, unknown)
                .set(LEADERS_BALANCED, None, unknown)
                .build(),
            ..plan.status.clone().unwrap_or_default()
        };
        Self { plan, progress, status }
    }

    /// How long after the last write this one is worth making, if at all.
    fn pause(&self) -> Option<Duration> {
        let (old, new) = match &self.plan.status {
            Some(old) if *old == self.status => return None,
            Some(old) => (old, &self.status),
            None => return Some(Duration::ZERO),
        };
        if key_fields(old).ne(key_fields(new)) {
            return Some(Duration::ZERO);
        }
        let is_unwell =
            new.conditions.iter().any(|it| it.type_ == REPLICATED && it.status == "False");
        if spec::is_finished(self.plan) && !is_unwell {
            return None;
        }
        let in_flight = self.plan.spec.mode != PlanMode::DryRun
            && !(old.moves.is_empty() && new.moves.is_empty());
        let ready = matches!(self.progress, ReadyState::Ready(_));
        let reworded = (!ready || is_unwell) && old.conditions != new.conditions;
        let busy = old.partitions != new.partitions
            || old.problems != new.problems
            || reworded
            || (in_flight && !ready);
        Some(if busy || old.moves.len() != new.moves.len() {
            FIGURES_WHILE_BUSY
        } else {
            FIGURES_AT_REST
        })
    }

    async fn write(&self, context: &Context) -> anyhow::Result<()> {
        context.write_status(self.plan, &self.status).await?;
        let Cause { reason, message } = self.progress.cause();
        let before =
            self.plan.status.as_ref().and_then(|old| condition::find(&old.conditions, READY));
        let news = before.is_none_or(|before| {
            before.reason != *reason || before.observed_generation != self.plan.metadata.generation
        });
        let available = condition::find(&self.status.conditions, AVAILABLE);
        match self.progress {
            ReadyState::Stalled(_) => context.events.warning(self.plan, reason, message),
            ReadyState::Ready(_) if news && available.is_some_and(|it| it.status == "False") => {
                context.events.warning(self.plan, reason, message)
            }
            ReadyState::Ready(_) | ReadyState::Held(_) if news => {
                context.events.normal(self.plan, reason, message)
            }
            _ => {}
        }
        Ok(())
    }
}

fn conditions<'a>(
    plan: &'a PartitionPlan,
    progress: &ReadyState,
    now: Timestamp,
) -> Conditions<'a> {
    let previous = plan.status.as_ref().map_or(&[][..], |status| &status.conditions);
    Conditions::new(previous, plan.metadata.generation, now).progress(progress)
}

/// The fields that scripts wait for. A change to one is written at once.
fn key_fields(
    status: &PartitionPlanStatus,
) -> impl Iterator<Item = (&str, &str, &str, Option<i64>)> {
    (status.conditions.iter()).map(|c| (&*c.type_, &*c.status, &*c.reason, c.observed_generation))
}

fn move_status(report: &MoveReport, now: Timestamp) -> MoveStatus {
    let last_progress = report.since_progress.and_then(|since| now.checked_sub(since).ok());
    MoveStatus {
        topic: report.partition.topic.clone(),
        partition: report.partition.partition,
        from: report.from.clone(),
        to: report.to.clone(),
        log_dir: report.log_dir.clone(),
        bytes_remaining: signed(report.bytes_remaining),
        last_progress_time: last_progress.map(whole_seconds),
        reason: report.reason.clone(),
    }
}

fn signed(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// As kubectl prints ages: `6s`, `4m10s`, `3h5m`, `12d`.
fn rough(time: Duration) -> String {
    match time.as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ 3600..172_800 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_planner::{Counts, Safety, Verdict};

    use super::*;

    fn report(state: State, bytes_remaining: u64) -> PlanReport {
        let moving = usize::from(matches!(state, State::Progressing(_)));
        let in_flight = MoveReport {
            partition: evenkeel_planner::PartitionKey::new("orders", 0),
            from: vec![0],
            to: vec![1],
            log_dir: None,
            bytes_total: bytes_remaining,
            bytes_remaining,
            since_progress: None,
            reason: None,
            is_outrun: false,
        };
        let good = Verdict { holds: Some(true), reason: "Good", message: String::new() };
        PlanReport {
            safety: Safety {
                available: good.clone(),
                replicated: good.clone(),
                fault_tolerant: good,
            },
            state,
            message: String::new(),
            partitions: Counts { in_place: 6 - moving, moving, waiting: 0 },
            bytes_remaining,
            time_remaining: (moving > 0).then_some(Duration::from_secs(6)),
            throttle: None,
            limiter: None,
            moves: vec![in_flight; moving],
            without_preferred_leader: None,
            problems: Vec::new(),
            origins: Vec::new(),
            brokers: Vec::new(),
        }
    }

    /// The pause before `next` is written, on a plan whose status shows `first`.
    fn pause(
        mode: PlanMode,
        first: &PlanReport,
        next: &PlanReport,
        edited: bool,
    ) -> Option<Duration> {
        let mut plan = PartitionPlan::new("orders", Default::default());
        (plan.spec.mode, plan.metadata.generation) = (mode, Some(1));
        plan.status = Some(StatusUpdate::new(&plan, first, Timestamp::UNIX_EPOCH).status);
        plan.metadata.generation = Some(1 + i64::from(edited));
        StatusUpdate::new(&plan, next, Timestamp::now()).pause()
    }

    #[test]
    fn a_plan_at_rest_is_not_written_until_it_is_edited() {
        let ready = report(State::Ready, 0);
        assert_eq!(pause(PlanMode::Keep, &ready, &ready, false), None);
        assert_eq!(pause(PlanMode::Keep, &ready, &ready, true), Some(Duration::ZERO));
    }

    #[test]
    fn news_is_written_at_once_and_figures_wait() {
        let moving = |bytes| report(State::Progressing(Reason::Moving), bytes);
        let dry = |bytes| report(State::Held(Reason::DryRun), bytes);
        assert_eq!(
            pause(PlanMode::Keep, &moving(9), &report(State::Ready, 0), false),
            Some(Duration::ZERO)
        );
        assert_eq!(pause(PlanMode::Keep, &moving(9), &moving(8), false), Some(FIGURES_WHILE_BUSY));
        assert_eq!(pause(PlanMode::DryRun, &dry(8), &dry(9), false), Some(FIGURES_AT_REST));
    }

    #[test]
    fn a_finished_once_plan_stays_ready_whatever_happens_but_vouches_only_for_what_is_seen() {
        let (mut plan, now) = (PartitionPlan::new("orders", Default::default()), Timestamp::now());
        plan.spec.mode = PlanMode::Once;
        plan.status = Some(StatusUpdate::new(&plan, &report(State::Ready, 0), now).status);
        let mut refusing = report(State::Ready, 0);
        refusing.safety.available.holds = Some(false);
        let lost = ReadyState::Stalled(Cause::new("ClusterNotFound", ""));
        for (update, reason, available) in [
            (StatusUpdate::new(&plan, &refusing, now), "WritesRefused", "False"),
            (StatusUpdate::without_figures(&plan, lost, now), "InPlace", "Unknown"),
        ] {
            let find = |kind| condition::find(&update.status.conditions, kind).unwrap();
            assert_eq!((&*find(READY).status, &*find(READY).reason), ("True", reason));
            assert_eq!(
                (&*find(AVAILABLE).status, update.pause()),
                (available, Some(Duration::ZERO))
            );
        }
    }

    #[test]
    fn the_columns_show_what_is_in_place_and_what_is_left() {
        let plan = PartitionPlan::new("orders", Default::default());
        let moving = report(State::Progressing(Reason::Moving), 310 << 20);
        let summary = StatusUpdate::new(&plan, &moving, Timestamp::now()).status.summary.unwrap();
        assert_eq!(
            (&*summary.in_place, summary.left.as_deref(), summary.eta.as_deref()),
            ("5/6", Some("310MiB"), Some("6s"))
        );
        assert_eq!(
            [250, 11_100, 1_100_000].map(|s| rough(Duration::from_secs(s))),
            ["4m10s", "3h5m", "12d"]
        );
    }
}
