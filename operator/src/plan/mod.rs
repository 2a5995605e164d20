//! Carries out the PartitionPlans of one cluster: observe, decide, record, act, report.
//!
//! Nothing has a finalizer. The record outlives a deleted plan, and the next pass cancels its
//! moves, even if the operator was away when it went.

mod nodes;
mod orphan;
mod own;
mod spec;
mod status;
mod store;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use evenkeel_planner::{
    BrokerId, Decision, Desired, Event, FailureKind, GRACE, Memory, Observed, Reason, Record,
    State, decide,
};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use self::{
    nodes::NodeSettings,
    orphan::Origin,
    own::Goal,
    status::Reporter,
    store::{Store, Stored},
};
pub use self::{
    orphan::{deleted_cluster, with_unowned_record},
    status::without_cluster,
};
use crate::{
    conditions::{Cause, Progress},
    context::Context,
    worker::describe_failure,
};

/// How often a cluster is looked at while nothing happens, to notice what others do to it.
const AT_REST: Duration = Duration::from_secs(3);
const WHILE_UNREACHABLE: Duration = Duration::from_millis(500);

/// A long run starts moves in nearly every pass, which would flood its Events.
const EVENT_INTERVAL: Duration = Duration::from_secs(10);

/// What one pass works from.
pub struct Pass<'a> {
    /// The API and Events.
    pub context: &'a Context,
    /// The cluster, also while it is being deleted.
    pub cluster: &'a KafkaCluster,
    /// Every plan that names it.
    pub plans: Vec<Arc<PartitionPlan>>,
    /// The way to its brokers, or why there is none.
    pub admin: Result<&'a Admin, String>,
    /// The Kafka cluster that the claims belong to, if they say.
    pub claimed_id: Option<String>,
    /// The brokers that have or will have a pod, and stay. Empty for an attached cluster.
    pub expected: BTreeSet<BrokerId>,
    /// The brokers to drain.
    pub leaving: BTreeSet<BrokerId>,
    /// The brokers about to be restarted.
    pub stopping: BTreeSet<BrokerId>,
}

/// What one pass found.
pub struct Outcome {
    /// The cluster before this pass's steps, or why it couldn't be seen.
    pub observed: Result<Observed, String>,
    /// How far new brokers are filled and leaving ones drained.
    pub scaling: Scaling,
    /// When the next pass is due.
    pub requeue: Duration,
}

/// The state of the moves that scaling calls for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// None is left.
    Done,
    /// They are under way, or wait.
    Working(String),
    /// They can't go on.
    Stalled { reason: &'static str, message: String },
}

/// One cluster's plans, from pass to pass.
#[derive(Default)]
pub struct Plans {
    memory: Memory,
    node_settings: NodeSettings,
    store: Store,
    reporter: Reporter,
    unreachable_since: Option<Instant>,
    is_moving: bool,
    told: HashMap<(Option<String>, Option<i64>, &'static str), Instant>,
}

impl Plans {
    /// For a deleted cluster whose record lists something to undo.
    pub fn winding_down() -> Self {
        Self { is_moving: true, ..Self::default() }
    }

    /// Makes the next pass give leadership back to first replicas, if the cluster rebalances them.
    pub fn return_leaders(&mut self) {
        self.memory.return_leaders();
    }

    /// Whether a move or a throttle of ours was under way at the last decision.
    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Takes the cluster one step toward its plans. It never waits for a move.
    pub async fn pass(&mut self, mut pass: Pass<'_>) -> anyhow::Result<Outcome> {
        pass.plans.retain(|plan| plan.metadata.deletion_timestamp.is_none());
        let started = Instant::now();
        let observed = match &pass.admin {
            Ok(admin) => admin
                .observe(&spec::config_names(&pass.plans))
                .await
                .map_err(|error| (error.kind() == FailureKind::Denied, error.to_string())),
            Err(why) => Err((false, why.clone())),
        };
        let looking = started.elapsed();
        let mut outcome = match observed {
            _ if pass.cluster.metadata.deletion_timestamp.is_some() => {
                self.wind_down(&pass, observed.map_err(|(_, why)| why)).await?
            }
            Ok(observed) => self.advance(pass, observed).await?,
            Err((denied, why)) => self.report_unreachable(&pass, denied, why).await?,
        };
        // Looking at a large cluster is work for its brokers too.
        let share = if outcome.requeue < AT_REST { 1 } else { 10 };
        outcome.requeue = outcome.requeue.max((looking * share).min(GRACE / 2));
        Ok(outcome)
    }

    async fn advance(&mut self, mut pass: Pass<'_>, observed: Observed) -> anyhow::Result<Outcome> {
        self.unreachable_since = None;
        let (context, cluster) = (pass.context, pass.cluster);
        let loaded = match wrong_cluster(pass.claimed_id.as_deref(), &observed) {
            Some(message) => Err(message),
            None => {
                let loaded = self.store.load(context, cluster, &observed).await;
                self.or_report(context, &pass.plans, loaded).await?
            }
        };
        let mut stored = match loaded {
            Ok(stored) => stored,
            Err(message) => {
                let reason = Reason::Conflict.as_str();
                let progress = Progress::Stalled(Cause::new(reason, &message));
                self.reporter.report_all(context, &pass.plans, &progress).await?;
                let scaling = Scaling::Stalled { reason, message };
                return Ok(Outcome { observed: Ok(observed), scaling, requeue: AT_REST });
            }
        };
        // Before any topic is created. A failure holds up `Ready`, but no move.
        let told = match pass.admin {
            Ok(admin) => self.node_settings.apply(admin, &observed).await,
            Err(_) => Ok(()),
        };
        let goal = Goal::new(&pass, &observed, &mut stored);
        let own_plan = goal.keep_plan(context, cluster, &mut pass.plans).await;
        let own_plan = self.or_report(context, &pass.plans, own_plan).await?;
        spec::sort_by_age(&mut pass.plans, &mut stored.seniority);
        let desired = spec::desired(&pass, &goal);
        let (decision, observed) = self.decide(desired, observed, stored.record.clone()).await?;

        let own_report = own_plan.map(|()| {
            let mut reports = pass.plans.iter().zip(&decision.plans);
            reports.find(|(plan, _)| own::is_own(cluster, plan)).map(|(_, report)| report)
        });
        let scaling = match (goal.judge(own_report, &observed, &mut stored), told) {
            (Scaling::Done, Err(error)) => {
                Scaling::Working(format!("Setting broker.node: {error}"))
            }
            (scaling, _) => scaling,
        };
        stored.record = decision.record.clone();
        let recorded = self.save(context, cluster, stored, &observed).await;
        // No step is taken without the record, and a plan that needs one must not stay `Ready`.
        let reports = pass.plans.iter().zip(&decision.plans);
        let unmet: Vec<_> = reports
            .filter(|(_, report)| report.state != State::Ready)
            .map(|(plan, _)| Arc::clone(plan))
            .collect();
        self.or_report(context, &unmet, recorded).await?;

        self.act(&pass, &decision).await;
        decision.events.iter().for_each(|event| self.tell(&pass, event));
        self.reporter.report(context, &pass.plans, &decision.plans).await?;
        let requeue = decision.again_in.map_or(AT_REST, |again| again.min(AT_REST));
        Ok(Outcome { observed: Ok(observed), scaling, requeue })
    }

    async fn save(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        mut stored: Stored,
        observed: &Observed,
    ) -> anyhow::Result<()> {
        let has_leftovers = self.is_moving || has_rates_left(&stored.record, observed);
        let known = stored.origin.take();
        if has_leftovers {
            stored.origin = Origin::of(&context.client, cluster, known).await?;
        }
        self.store.save(context, cluster, stored, has_leftovers).await
    }

    /// Passes a result on. An error ends the pass, so it is first shown in the status of `plans`.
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
        let progress = Progress::Progressing(Cause::new("Retrying", message));
        self.reporter.report_all(context, plans, &progress).await?;
        Err(error)
    }

    /// Balancing a large cluster takes a second or so, which other clusters must not wait for.
    async fn decide(
        &mut self,
        desired: Desired,
        observed: Observed,
        record: Record,
    ) -> anyhow::Result<(Decision, Observed)> {
        let mut memory = std::mem::take(&mut self.memory);
        let deciding = tokio::task::spawn_blocking(move || {
            (decide(&desired, &observed, &record, &mut memory, Instant::now()), observed, memory)
        });
        let (decision, observed, memory) = deciding.await.context("deciding the next steps")?;
        self.memory = memory;
        self.is_moving = decision.record.has_work_to_undo(&observed.snapshot);
        Ok((decision, observed))
    }

    async fn act(&mut self, pass: &Pass<'_>, decision: &Decision) {
        let Ok(admin) = pass.admin else { return };
        let results = admin.apply(&decision.steps).await;
        for (step, result) in decision.steps.iter().zip(&results) {
            tracing::debug!(cluster = pass.cluster.name_any(), ?step, ?result, "took a step");
        }
        self.memory.learn(&decision.steps, &results, Instant::now());
    }

    fn tell(&mut self, pass: &Pass, event: &Event) {
        let is_about = |plan: &&Arc<PartitionPlan>| event.plan == Some(spec::id(plan));
        let plan = pass.plans.iter().find(is_about);
        let generation = plan.and_then(|plan| plan.metadata.generation);
        self.told.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
        let key = (event.plan.clone(), generation, event.reason);
        let (events, reason, message) = (&pass.context.events, event.reason, &event.message);
        if event.reason.starts_with("Moves") && self.told.contains_key(&key) {
            return tracing::debug!(reason, "{message}");
        }
        self.told.insert(key, Instant::now());
        match (plan, event.warning) {
            (Some(plan), true) => events.warning(&**plan, reason, message),
            (Some(plan), false) => events.normal(&**plan, reason, message),
            (None, true) => events.warning(pass.cluster, reason, message),
            (None, false) => events.normal(pass.cluster, reason, message),
        }
    }

    async fn report_unreachable(
        &mut self,
        pass: &Pass<'_>,
        denied: bool,
        why: String,
    ) -> anyhow::Result<Outcome> {
        let since = *self.unreachable_since.get_or_insert_with(Instant::now);
        let name = pass.cluster.name_any();
        let cause = match denied {
            true => Cause::new(
                Reason::NotAuthorized.as_str(),
                format!(
                    "Cluster {name} refuses the operator ({why}); correct its login or its ACLs"
                ),
            ),
            false => Cause::new(
                Reason::ClusterUnreachable.as_str(),
                format!(
                    "Cluster {name} can't be reached ({why}); see `kubectl describe ekc {name}`"
                ),
            ),
        };
        let lasting = since.elapsed() >= GRACE || (denied && pass.cluster.spec.attach.is_some());
        if lasting {
            self.reporter.report_all(pass.context, &pass.plans, &Progress::Stalled(cause)).await?;
        } else {
            let stays_ready = |plan: &PartitionPlan| spec::stays_ready(pass.cluster, plan);
            let progress = Progress::Progressing(cause);
            self.reporter.report_unseen(pass.context, &pass.plans, &progress, stays_ready).await?;
        }
        Ok(Outcome {
            scaling: Scaling::Working(format!("Waiting for the brokers: {why}")),
            observed: Err(why),
            requeue: if lasting { AT_REST } else { WHILE_UNREACHABLE },
        })
    }

    /// Takes back what is under way on an attached cluster, for a minute at most. Our own brokers
    /// stop with their cluster.
    async fn wind_down(
        &mut self,
        pass: &Pass<'_>,
        observed: Result<Observed, String>,
    ) -> anyhow::Result<Outcome> {
        let (context, cluster) = (pass.context, pass.cluster);
        let deleted_at = cluster.metadata.deletion_timestamp.as_ref().map(|time| time.0);
        let waited = deleted_at.map(|at| Timestamp::now().duration_since(at).unsigned_abs());
        let overdue = waited.is_some_and(|waited| waited >= GRACE);
        if overdue {
            if std::mem::take(&mut self.is_moving) && cluster.spec.attach.is_some() {
                let message = "Moves or throttles could not be taken back within a minute; check \
                               the brokers with kafka-reassign-partitions --list and kafka-configs";
                context.events.warning(cluster, "MovesAbandoned", message);
            }
        } else if let (Ok(seen), Some(_)) = (&observed, &cluster.spec.attach) {
            self.take_back(pass, seen).await?;
        }
        without_cluster(context, &pass.plans).await?;
        let requeue = if self.is_moving { WHILE_UNREACHABLE / 2 } else { AT_REST };
        Ok(Outcome { observed, scaling: Scaling::Done, requeue })
    }

    /// That adds nothing to undo, so the record needn't be stored. It may well be deleted already,
    /// and with it the right to read it.
    async fn take_back(&mut self, pass: &Pass<'_>, seen: &Observed) -> anyhow::Result<()> {
        let (context, cluster) = (pass.context, pass.cluster);
        self.store.trust_memory();
        let stored = self.store.load(context, cluster, seen).await?.unwrap_or_default();
        if !self.is_moving && !stored.record.has_work_to_undo(&seen.snapshot) {
            return Ok(());
        }
        let throttle = cluster.spec.moves.throttle.bytes_per_second();
        let desired = Desired { throttle, ..Desired::default() };
        let (decision, _) = self.decide(desired, seen.clone(), stored.record.clone()).await?;
        self.act(pass, &decision).await;
        let left =
            decision.record.undo_by_hand().filter(|_| has_rates_left(&decision.record, seen));
        self.store.keep_in_memory(Stored { record: decision.record, ..stored });
        match left {
            _ if self.is_moving => {}
            None => self.store.discard(context, cluster).await,
            Some(chores) => {
                let message = format!(
                    "A broker that is down keeps its throttle. Once it is back, apply the cluster \
                     again, or use kafka-configs to {chores}"
                );
                context.events.warning(cluster, "MovesAbandoned", &message);
            }
        }
        Ok(())
    }
}

/// Whether a broker that may yet return has a rate of ours.
fn has_rates_left(record: &Record, observed: &Observed) -> bool {
    record.throttled_brokers().any(|id| observed.snapshot.broker(id).is_some())
}

/// Says so if the brokers that answered are not those of the claims. Nothing may be done to them.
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
