//! Carries out the PartitionPlans of one cluster: observe, decide, record, act, report.
//!
//! Nothing has a finalizer. The record outlives a deleted plan, and the next pass cancels its
//! moves, even if the operator was away when it went.

mod nodes;
mod origin;
mod orphan;
mod own;
mod pass;
mod recorder;
mod spec;
mod status;
mod store;
mod undo;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_admin::{Admin, PlanLoop};
use evenkeel_crds::PartitionPlan;
use evenkeel_planner::{Desired, Event, FailureKind, GRACE, Observed, Reason};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use self::{
    nodes::NodeSettings,
    own::Goal,
    recorder::{Recorder, has_rates_left},
    status::Reporter,
    store::ConfigMapStore,
    undo::UndoRecords,
};
pub use self::{
    orphan::{deleted_cluster, with_unowned_record},
    pass::{PlanInput, PlanOutput},
    status::without_cluster,
};
use crate::{
    conditions::{Cause, ReadyState, describe_failure},
    context::Context,
};

/// How often a cluster is looked at while nothing happens, to notice what others do to it.
const AT_REST: Duration = Duration::from_secs(3);
const WHILE_UNREACHABLE: Duration = Duration::from_millis(500);

/// The least time between two Events about one plan's moves, which start in nearly every pass.
const EVENT_INTERVAL: Duration = Duration::from_secs(10);

/// One cluster's plans, from pass to pass.
#[derive(Default)]
pub struct Plans {
    plan_loop: PlanLoop,
    node_settings: NodeSettings,
    store: ConfigMapStore,
    undo: UndoRecords,
    reporter: Reporter,
    unreachable_since: Option<Instant>,
    is_moving: bool,
    /// When an Event was last published, by plan, generation and reason.
    published: HashMap<(Option<String>, Option<i64>, &'static str), Instant>,
}

impl Plans {
    /// For a deleted cluster whose record lists something to undo.
    pub fn winding_down() -> Self {
        Self { is_moving: true, ..Self::default() }
    }

    /// Makes the next pass give leadership back to first replicas, if the cluster rebalances them.
    pub fn return_leaders(&mut self) {
        self.plan_loop.return_leaders();
    }

    /// Whether a move or a throttle of ours was under way at the last decision.
    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Takes the cluster one step toward its plans. It never waits for a move.
    pub async fn pass(&mut self, mut input: PlanInput<'_>) -> anyhow::Result<PlanOutput> {
        input.plans.retain(|plan| plan.metadata.deletion_timestamp.is_none());
        let started = Instant::now();
        let observed = match &input.admin {
            Ok(admin) => (self.plan_loop)
                .observe(admin, &spec::config_names(&input.plans), spec::revisions(&input.plans))
                .await
                .map(|observed| (*admin, observed))
                .map_err(|error| (error.kind() == FailureKind::Denied, error.to_string())),
            Err(why) => Err((false, why.clone())),
        };
        let looking = started.elapsed();
        let mut outcome = match observed {
            _ if input.cluster.metadata.deletion_timestamp.is_some() => {
                self.wind_down(&input, observed.map_err(|(_, why)| why)).await?
            }
            Ok((admin, observed)) => self.advance(input, admin, observed).await?,
            Err((denied, why)) => self.report_unreachable(&input, denied, why).await?,
        };
        // Observing a large cluster loads its brokers, so the pause grows with the time it took.
        let share = if outcome.requeue < AT_REST { 1 } else { 10 };
        outcome.requeue = outcome.requeue.max((looking * share).min(GRACE / 2));
        Ok(outcome)
    }

    async fn advance(
        &mut self,
        mut input: PlanInput<'_>,
        admin: &Admin,
        observed: Arc<Observed>,
    ) -> anyhow::Result<PlanOutput> {
        self.unreachable_since = None;
        let (context, cluster) = (input.context, input.cluster);
        let loaded = match wrong_cluster(input.claimed_id.as_deref(), &observed) {
            Some(message) => Err(message),
            None => {
                let loaded = self.store.load(context, cluster, &observed).await;
                self.or_report(context, &input.plans, loaded).await?
            }
        };
        let mut stored = match loaded {
            Ok(stored) => stored,
            Err(message) => {
                let progress = ReadyState::stalled(Reason::Conflict, message);
                self.reporter.report_all(context, &input.plans, &progress).await?;
                let scaling = Some(progress);
                return Ok(PlanOutput { observed: Ok(observed), scaling, requeue: AT_REST });
            }
        };
        // Before any topic is created. A failure holds up `Ready`, but no move.
        let nodes_set = self.node_settings.apply(admin, &observed).await;
        // An empty broker stays among the leaving, where it causes no move.
        let paused = input.healing.paused(Some(&observed), &cluster.spec.retire);
        input.leaving.retain(|&id| !paused.contains(&id) || observed.snapshot.replicas_on(id) == 0);
        let mut goal = Goal::new(&input, &observed, &mut stored);
        let obstacle = goal.keep_plan(context, cluster, &mut input.plans).await;
        goal.obstacle = self.or_report(context, &input.plans, obstacle).await?;
        spec::sort_by_age(&mut input.plans, &mut stored.seniority);
        let desired = spec::desired(&input, &goal);
        let mut recorder = Recorder {
            input: &input,
            store: &mut self.store,
            undo: &mut self.undo,
            stored,
            goal,
            is_moving: &mut self.is_moving,
            scaling: None,
            unmet: Vec::new(),
        };
        let decision = self.plan_loop.advance(admin, &desired, &observed, &mut recorder).await;
        let Recorder { scaling, unmet, .. } = recorder;
        // No step is taken without the record, and a plan that needs one must not stay `Ready`.
        let decision = self.or_report(context, &unmet, decision).await?;
        let unset = nodes_set.err().map(|error| format!("Setting broker.node: {error}"));
        let scaling = scaling.or_else(|| own::working(unset?));

        decision.events.iter().for_each(|event| self.publish(&input, event));
        self.reporter.report(context, &input.plans, &decision.plans).await?;
        let requeue = decision.again_in.map_or(AT_REST, |again| again.min(AT_REST));
        Ok(PlanOutput { observed: Ok(observed), scaling, requeue })
    }

    /// Returns `result`. An error ends the pass, so it is first shown in the status of `plans`.
    async fn or_report<T>(
        &mut self,
        context: &Context,
        plans: &[Arc<PartitionPlan>],
        result: anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let message = format!("The operator keeps trying: {}", describe_failure(&error));
        let progress = ReadyState::progressing("Retrying", message);
        self.reporter.report_all(context, plans, &progress).await?;
        Err(error)
    }

    fn publish(&mut self, input: &PlanInput, event: &Event) {
        let is_about = |plan: &&Arc<PartitionPlan>| event.plan == Some(spec::id(plan));
        let plan = input.plans.iter().find(is_about);
        let generation = plan.and_then(|plan| plan.metadata.generation);
        self.published.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
        let key = (event.plan.clone(), generation, event.reason);
        let (events, reason, message) = (&input.context.events, event.reason, &event.message);
        if event.reason.starts_with("Moves") && self.published.contains_key(&key) {
            return tracing::debug!(reason, "{message}");
        }
        self.published.insert(key, Instant::now());
        match (plan, event.warning) {
            (Some(plan), true) => events.warning(&**plan, reason, message),
            (Some(plan), false) => events.normal(&**plan, reason, message),
            (None, true) => events.warning(input.cluster, reason, message),
            (None, false) => events.normal(input.cluster, reason, message),
        }
    }

    async fn report_unreachable(
        &mut self,
        input: &PlanInput<'_>,
        denied: bool,
        why: String,
    ) -> anyhow::Result<PlanOutput> {
        self.unreachable_since.take_if(|_| input.is_provisioning);
        let since = *self.unreachable_since.get_or_insert_with(Instant::now);
        let name = input.cluster.name_any();
        let cause = match denied {
            true => Cause::new(
                Reason::NotAuthorized,
                format!(
                    "Cluster {name} refuses the operator ({why}); correct its login or its ACLs"
                ),
            ),
            false => Cause::new(
                Reason::ClusterUnreachable,
                format!(
                    "Cluster {name} can't be reached ({why}); see `kubectl describe ekc {name}`"
                ),
            ),
        };
        let is_persistent =
            since.elapsed() >= GRACE || (denied && input.cluster.spec.attach.is_some());
        let progress =
            if is_persistent { ReadyState::Stalled(cause) } else { ReadyState::Progressing(cause) };
        let stays_ready = |plan: &_| !is_persistent && spec::stays_ready(input.cluster, plan);
        self.reporter.report_unseen(input.context, &input.plans, &progress, stays_ready).await?;
        Ok(PlanOutput {
            scaling: own::working(format!("Waiting for the brokers: {why}")),
            observed: Err(why),
            requeue: if is_persistent { AT_REST } else { WHILE_UNREACHABLE },
        })
    }

    /// Takes back what is under way on an attached cluster, for a minute at most. Our own brokers
    /// stop with their cluster.
    async fn wind_down(
        &mut self,
        input: &PlanInput<'_>,
        observed: Result<(&Admin, Arc<Observed>), String>,
    ) -> anyhow::Result<PlanOutput> {
        let (context, cluster) = (input.context, input.cluster);
        let deleted_at = cluster.metadata.deletion_timestamp.as_ref().map(|time| time.0);
        let waited = deleted_at.map(|at| Timestamp::now().duration_since(at).unsigned_abs());
        let overdue = waited.is_some_and(|waited| waited >= GRACE);
        if overdue {
            if std::mem::take(&mut self.is_moving) && cluster.spec.attach.is_some() {
                let message = "Moves or throttles could not be taken back within a minute; check \
                               the brokers with kafka-reassign-partitions --list and kafka-configs";
                context.events.warning(cluster, "MovesAbandoned", message);
            }
        } else if let (Ok((admin, seen)), Some(_)) = (&observed, &cluster.spec.attach) {
            self.undo_moves(input, admin, seen).await?;
        }
        without_cluster(context, &input.plans).await?;
        let requeue = if self.is_moving { WHILE_UNREACHABLE / 2 } else { AT_REST };
        Ok(PlanOutput { observed: observed.map(|(_, seen)| seen), scaling: None, requeue })
    }

    /// Cancels our moves and lifts our throttles. That adds nothing to undo, so the record is kept
    /// in memory: its ConfigMap, and the right to read it, may be deleted already.
    async fn undo_moves(
        &mut self,
        input: &PlanInput<'_>,
        admin: &Admin,
        seen: &Observed,
    ) -> anyhow::Result<()> {
        let (context, cluster) = (input.context, input.cluster);
        self.store.trust_memory();
        let mut stored = self.store.load(context, cluster, seen).await?.unwrap_or_default();
        if !self.is_moving && !stored.record.has_work_to_undo(&seen.snapshot) {
            return Ok(());
        }
        let desired = Desired::from(cluster.spec.moves);
        let Ok(_) = self.plan_loop.advance(admin, &desired, seen, &mut stored.record).await;
        self.is_moving = stored.record.has_work_to_undo(&seen.snapshot);
        let left = stored.record.undo_by_hand().filter(|_| has_rates_left(&stored.record, seen));
        self.store.keep_in_memory(stored);
        match left {
            _ if self.is_moving => {}
            None => self.store.discard(context, cluster).await,
            Some(to_undo) => {
                let message = format!(
                    "A broker that is down keeps its throttle. Once it is back, apply the cluster \
                     again, or use kafka-configs to {to_undo}"
                );
                context.events.warning(cluster, "MovesAbandoned", &message);
            }
        }
        Ok(())
    }
}

/// A message if the brokers belong to another Kafka cluster than the claims do. Such brokers must
/// be left alone.
pub fn wrong_cluster(claimed: Option<&str>, observed: &Observed) -> Option<String> {
    let (claimed, seen) = claimed.zip(observed.cluster_id.as_deref())?;
    (claimed != seen).then(|| {
        format!(
            "The brokers belong to cluster {seen}, but the claims to {claimed}. Were volumes swapped or restored?"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brokers_are_the_wrong_ones_only_if_both_ids_are_known_and_differ() {
        let observed = Observed { cluster_id: Some("b".to_owned()), ..Observed::default() };
        let message = wrong_cluster(Some("a"), &observed).unwrap();
        assert!(message.contains("cluster b, but the claims to a"), "{message}");
        assert_eq!(wrong_cluster(Some("b"), &observed), None);
        assert_eq!(wrong_cluster(None, &observed), None);
        assert_eq!(wrong_cluster(Some("a"), &Observed::default()), None);
    }
}
