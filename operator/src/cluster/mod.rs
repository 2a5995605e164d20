//! One pass over a KafkaCluster.
//!
//! It makes the objects that are missing, lets [`crate::plan`] observe the brokers and move replicas,
//! then restarts or removes brokers as that observation allows, and writes the status. The
//! decisions are pure functions in `membership`, `roll`, `leave`, `config`, `security`, `loss`,
//! `finalize` and `status`.

mod config;
mod expose;
mod facts;
mod finalize;
mod fleet;
mod kafka;
mod leave;
mod loss;
mod membership;
mod names;
mod nodes;
mod objects;
mod pod;
mod pod_state;
mod provision;
mod review;
mod roll;
mod security;
mod sidecar;
mod status;
mod template;
mod tend;

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::{KafkaCluster, KafkaClusterStatus, PartitionPlan, condition};
use evenkeel_planner::{Health, Observed};
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use self::{
    fleet::Fleet,
    kafka::Connector,
    objects::Kubernetes,
    pod_state::PodState,
    review::Review,
    security::{LoginStep, Users},
    tend::Tend,
};
use crate::{
    conditions::{Cause, Progress},
    context::Context,
    plan::{self, Plans, Scaling},
    worker::{Wakeup, describe_failure},
};

const PAUSE_WHILE_BUSY: Duration = Duration::from_millis(500);
/// Also the longest that the disruption budget lags behind the ISRs of a small cluster.
const PAUSE_AT_REST: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How soon a lost pod is made again while brokers are slow to answer.
const PROVIDE_EVERY: Duration = Duration::from_millis(250);

/// What is remembered of one KafkaCluster between passes.
#[derive(Default)]
pub struct Reconciler {
    plans: Plans,
    connector: Connector,
    fleet: Fleet,
    tending: tend::Memory,
    users: Users,
    /// With the generation, since an edit may be the cure and gets a new minute.
    unreachable_since: Option<(Instant, Option<i64>)>,
    failing_since: Option<Instant>,
    status_written: Option<Instant>,
}

/// What one pass works with, and what it has found so far.
struct Pass<'a> {
    context: &'a Context,
    cluster: &'a KafkaCluster,
    wakeup: &'a Wakeup,
    findings: Vec<Progress>,
    review: Review,
    /// The first error. The rest of the pass still runs, so one failing call blocks nothing else.
    failure: Option<anyhow::Error>,
}

impl Pass<'_> {
    fn note<T>(&mut self, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.get_or_insert(error)).ok()
    }

    fn stall(&mut self, reason: &str, message: String) {
        self.findings.push(Progress::Stalled(Cause::new(reason, message)));
    }

    /// Whether there are pods to look after.
    fn has_fleet(&self) -> bool {
        self.cluster.spec.attach.is_none() && self.cluster.metadata.deletion_timestamp.is_none()
    }
}

impl Reconciler {
    /// For an attached cluster that was deleted during a move, before this process began.
    pub fn winding_down() -> Self {
        Self { plans: Plans::winding_down(), ..Self::default() }
    }

    /// Whether moves were under way when the brokers were last seen.
    pub fn is_moving(&self) -> bool {
        self.plans.is_moving()
    }

    /// Runs one pass, and returns how long the next can wait if nothing changes.
    pub async fn pass(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        plans: Vec<Arc<PartitionPlan>>,
        wakeup: &Wakeup,
    ) -> anyhow::Result<Duration> {
        let started = Instant::now();
        let mut pass = Pass {
            context,
            cluster,
            wakeup,
            findings: Vec::new(),
            review: Review::default(),
            failure: None,
        };
        let admin = match self.connect(&mut pass).await {
            Ok(admin) => admin,
            Err(error) => return self.report_unconnected(pass, plans, error).await,
        };
        let admin = admin.as_deref().map_err(String::clone);
        if let Ok(admin) = admin {
            admin.locate(nodes::of(&self.fleet.brokers));
        }
        let outcome = self.run_plans(&mut pass, plans, admin.clone()).await;
        if cluster.metadata.deletion_timestamp.is_some() {
            return Ok(outcome?.requeue);
        }
        let outcome = match pass.note(outcome) {
            Some(outcome) => outcome,
            None => only_observe(admin.clone()).await,
        };

        let observed = self.check(&mut pass, &outcome.observed);
        let health = observed.map(|observed| self.health(cluster, observed));
        self.report_machines(&mut pass, observed, health.as_ref()).await;
        let kafka = admin.ok().zip(observed);
        review::losses(&mut pass, &mut self.fleet, kafka).await;
        let mut departures = Vec::new();
        if pass.has_fleet() {
            departures = self.tend(&mut pass, kafka).await;
            review::format(&mut pass, &self.fleet, kafka).await;
        }
        self.report_reach(&mut pass, &outcome.observed);
        match outcome.scaling {
            Scaling::Done => {}
            Scaling::Working(message) => {
                pass.findings.push(Progress::Progressing(Cause::new("Scaling", message)))
            }
            Scaling::Stalled { reason, message } => pass.stall(reason, message),
        }
        // Last, because a leaving broker mostly waits for one of the above.
        pass.findings.extend(departures);
        self.report_failure(&mut pass);
        let is_busy = self.write_status(&mut pass, observed, health).await?;

        // A large cluster is looked at less often, so that it takes a bounded share of the time.
        let (least, share) = if is_busy { (PAUSE_WHILE_BUSY, 1) } else { (PAUSE_AT_REST, 10) };
        let pause = (started.elapsed() * share).clamp(least, LONGEST_PAUSE).min(outcome.requeue);
        pass.failure.map_or(Ok(pause), Err)
    }

    /// Makes the missing objects, and returns a client of the brokers or why there is none.
    async fn connect(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<Result<Arc<Admin>, String>> {
        let Pass { context, cluster, .. } = *pass;
        if let Some(attach) = &cluster.spec.attach {
            let admin = self
                .connector
                .attach(Kubernetes { client: &context.client, cluster }, attach)
                .await?;
            return Ok(admin.inspect_err(|why| pass.stall("InvalidConfig", format!("{why}."))));
        }
        if pass.wakeup.take_objects_changed() {
            self.fleet.invalidate();
        }
        if !self.fleet.is_current(cluster) || !pass.has_fleet() {
            self.fleet.read(context, cluster).await?;
            if pass.has_fleet() {
                pass.note(self.fleet.provide(context, cluster).await);
            }
        }
        self.fleet.survey(cluster);
        let access = self.fleet.access(context, cluster);
        Ok(access.and_then(|access| self.connector.with_secret(access)))
    }

    /// What is known of pods and claims may be old or missing, so only the conditions change.
    async fn report_unconnected(
        &mut self,
        mut pass: Pass<'_>,
        plans: Vec<Arc<PartitionPlan>>,
        error: anyhow::Error,
    ) -> anyhow::Result<Duration> {
        let why = describe_failure(&error);
        pass.failure = Some(error);
        let outcome = self.run_plans(&mut pass, plans, Err(why)).await;
        pass.note(outcome);
        if pass.cluster.metadata.deletion_timestamp.is_none() {
            self.report_failure(&mut pass);
            let status = pass.cluster.status.clone().unwrap_or_default();
            let progress = status::overall(std::mem::take(&mut pass.findings), String::new());
            let written = self.publish(pass.context, pass.cluster, status, &progress, None).await;
            pass.note(written);
        }
        pass.failure.map_or(Ok(PAUSE_AT_REST), Err)
    }

    async fn run_plans(
        &mut self,
        pass: &mut Pass<'_>,
        plans: Vec<Arc<PartitionPlan>>,
        admin: Result<&Admin, String>,
    ) -> anyhow::Result<plan::PlanOutput> {
        let Pass { context, cluster, .. } = *pass;
        let stopping = self
            .fleet
            .brokers
            .iter()
            .filter(|(_, broker)| matches!(broker.pod, PodState::Terminating { .. }));
        let request = plan::PlanInput {
            context,
            cluster,
            plans,
            admin,
            claimed_id: self.fleet.objects.cluster_id().map(str::to_owned),
            expected: self.fleet.membership.staying.clone(),
            leaving: self.leaving(cluster),
            stopping: stopping.map(|(id, _)| *id).collect(),
        };
        let mut running = pin!(self.plans.pass(request));
        loop {
            if let Ok(outcome) = timeout(PROVIDE_EVERY, &mut running).await {
                return outcome;
            }
            // The broker that is being waited for may be one whose pod waits for us.
            if pass.has_fleet() && pass.wakeup.take_objects_changed() {
                let read = self.fleet.read(context, cluster).await;
                if pass.note(read).is_some() {
                    pass.note(self.fleet.provide(context, cluster).await);
                }
            }
        }
    }

    fn leaving(&self, cluster: &KafkaCluster) -> BTreeSet<i32> {
        match cluster.spec.attach {
            Some(_) => cluster.spec.retire.iter().copied().collect(),
            None => self.fleet.membership.leaving.clone(),
        }
    }

    /// The observation, unless there is none or it is of another cluster than the claims'.
    fn check<'a>(
        &self,
        pass: &mut Pass<'_>,
        observed: &'a Result<Observed, String>,
    ) -> Option<&'a Observed> {
        let observed = observed.as_ref().ok()?;
        if let Some(message) = plan::wrong_cluster(self.fleet.objects.cluster_id(), observed) {
            pass.stall("Conflict", message);
            return None;
        }
        Some(observed)
    }

    /// Returns what the leaving brokers are waiting for.
    async fn tend(
        &mut self,
        pass: &mut Pass<'_>,
        kafka: Option<(&Admin, &Observed)>,
    ) -> Vec<Progress> {
        let Pass { context, cluster, .. } = *pass;
        let mut seen = None;
        if let Some((admin, observed)) = kafka {
            let view = kafka::view(observed);
            if self.fleet.objects.cluster_id().is_none() {
                self.fleet.dynamic.expire();
                self.users = Users::default();
            }
            self.fleet.registered = view.brokers.keys().copied().collect();
            let changed = self
                .fleet
                .dynamic
                .apply(admin, &view, cluster)
                .await
                .context("applying spec.config");
            if let Some(keys) = pass.note(changed).filter(|keys| !keys.is_empty()) {
                context.events.normal(
                    cluster,
                    "ConfigApplied",
                    &format!("Changed {} with no restart.", keys.join(", ")),
                );
            }
            self.apply_users(pass, admin).await;
            seen = Some((admin, view));
        }
        if let Some(why) = self.fleet.dynamic.refusal(cluster) {
            pass.stall("InvalidConfig", format!("The brokers refuse spec.config: {why}"));
        }
        pass.findings.extend(self.fleet.obstacles.iter().cloned());

        let cluster_id = kafka.and_then(|(_, observed)| observed.cluster_id.as_deref());
        let kafka = seen.as_ref().map(|(admin, view)| (*admin, view));
        let (fleet, memory, findings) = (&mut self.fleet, &mut self.tending, &mut pass.findings);
        let tended =
            Tend { context, cluster, fleet, memory, kafka, findings }.run(cluster_id).await;
        let departures = pass.note(tended).unwrap_or_default();

        let unready = self.fleet.progress(cluster, kafka.map(|(_, view)| view));
        let is_whole = unready.is_empty() && kafka.is_some_and(|(_, view)| view.agreed);
        if is_whole && self.tending.take_restarted(&self.fleet) {
            self.plans.return_leaders();
        }
        pass.findings.extend(unready);
        pass.findings.extend(expose::progress(&self.fleet.objects, Timestamp::now()));
        departures
    }

    /// Brokers keep users even while logins are off, so these are there before any is asked for.
    async fn apply_users(&mut self, pass: &mut Pass<'_>, admin: &Admin) {
        let Pass { context, cluster, .. } = *pass;
        let mut steps = self.fleet.objects.protections(cluster);
        steps.push(self.fleet.wanted_protection(cluster));
        if steps.iter().all(|step| step.login == LoginStep::Off) {
            return;
        }
        let applied = self.users.apply(admin, cluster, &self.fleet.credentials.passwords).await;
        for user in pass.note(applied.context("applying spec.users")).into_iter().flatten() {
            let message = format!("User {user} has no password and no grants any more.");
            context.events.normal(cluster, "UserRemoved", &message);
            self.fleet.credentials.discard(cluster, user);
            self.fleet.invalidate();
        }
    }

    fn health(&self, cluster: &KafkaCluster, observed: &Observed) -> Health {
        let imbalance = cluster.spec.leader_rebalance.imbalance_percent.unsigned_abs();
        let tolerance = cluster.spec.balance.tolerance_percent.unsigned_abs();
        evenkeel_planner::health(observed, imbalance, tolerance, &self.leaving(cluster))
    }

    /// Dead nodes and disks come before the trouble that they cause.
    async fn report_machines(
        &self,
        pass: &mut Pass<'_>,
        observed: Option<&Observed>,
        health: Option<&Health>,
    ) {
        let found = nodes::progress(&pass.context.client, &self.fleet, observed).await;
        let found = pass.note(found).flatten();
        pass.findings.extend(found);
        if let Some(health) = health.filter(|health| !health.disk_faults.is_empty()) {
            pass.stall("DiskFailed", format!("{}.", health.disk_faults.join(". ")));
        }
    }

    fn report_reach(&mut self, pass: &mut Pass<'_>, observed: &Result<Observed, String>) {
        let generation = pass.cluster.metadata.generation;
        let earlier = self.unreachable_since.take().filter(|(_, then)| *then == generation);
        let since = earlier.map_or_else(Instant::now, |(since, _)| since);
        if let Err(why) = observed {
            self.unreachable_since = Some((since, generation));
            let message = format!("The brokers can't be reached: {why}");
            pass.findings.push(status::passing(
                since.elapsed(),
                "Connecting",
                "ClusterUnreachable",
                message,
            ));
        }
    }

    fn report_failure(&mut self, pass: &mut Pass<'_>) {
        let since = self.failing_since.take().unwrap_or_else(Instant::now);
        if let Some(error) = &pass.failure {
            self.failing_since = Some(since);
            let message = format!("The operator keeps trying: {}", describe_failure(error));
            pass.findings.push(status::passing(
                since.elapsed(),
                "Retrying",
                "CallFailing",
                message,
            ));
        }
    }

    /// Returns whether the cluster is `Progressing`.
    async fn write_status(
        &mut self,
        pass: &mut Pass<'_>,
        observed: Option<&Observed>,
        health: Option<Health>,
    ) -> anyhow::Result<bool> {
        let Pass { context, cluster, .. } = *pass;
        let spec = &cluster.spec;
        let (mut status, ready) = match &spec.attach {
            Some(_) => (attached_status(cluster, observed, health.as_ref()), "The brokers answer."),
            None => (
                self.fleet.status(context, cluster, health.as_ref()),
                "Every broker matches the spec, and is ready.",
            ),
        };
        pass.review.add_to(&mut status);
        let progress = status::overall(std::mem::take(&mut pass.findings), ready.to_owned());
        self.publish(context, cluster, status, &progress, health.as_ref()).await?;
        Ok(matches!(progress, Progress::Progressing(_)))
    }

    /// Adds the conditions to a status, and writes it if that is worth it.
    async fn publish(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        mut status: KafkaClusterStatus,
        progress: &Progress,
        health: Option<&Health>,
    ) -> anyhow::Result<()> {
        status.observed_generation = cluster.metadata.generation;
        status.conditions = status::conditions(cluster, progress, health, Timestamp::now());

        let old = cluster.status.clone().unwrap_or_default();
        if status::is_worth_writing(
            &old,
            &status,
            self.status_written.map_or(Duration::MAX, |at| at.elapsed()),
        ) {
            context.write_status(cluster, &status).await?;
            self.status_written = Some(Instant::now());
            announce(context, cluster, &old, &status, progress);
        }
        Ok(())
    }
}

/// Records an Event for what a newly written status has to tell.
fn announce(
    context: &Context,
    cluster: &KafkaCluster,
    old: &KafkaClusterStatus,
    new: &KafkaClusterStatus,
    progress: &Progress,
) {
    if let Some(id) = old.cluster_id.as_ref().filter(|_| new.cluster_id != old.cluster_id) {
        let message = format!(
            "The brokers are no longer those of cluster {id}, and have none of its records."
        );
        context.events.warning(cluster, "ClusterReplaced", &message);
    }
    let last = condition::find(&old.conditions, condition::READY);
    if last.is_some_and(|last| last.reason == progress.cause().reason) {
        return;
    }
    match progress {
        Progress::Stalled(cause) => context.events.warning(cluster, &cause.reason, &cause.message),
        Progress::Ready(cause) => context.events.normal(cluster, "Ready", &cause.message),
        Progress::Progressing(_) | Progress::Held(_) => {}
    }
}

/// Stands in for a failed pass over the plans, so that pods are still tended and the status says why.
async fn only_observe(admin: Result<&Admin, String>) -> plan::PlanOutput {
    let observed = match admin {
        Ok(admin) => admin.observe(&BTreeSet::new()).await.map_err(|error| error.to_string()),
        Err(why) => Err(why),
    };
    plan::PlanOutput { observed, scaling: Scaling::Done, requeue: PAUSE_AT_REST }
}

/// The brokers of a cluster that runs elsewhere, as last seen.
fn attached_status(
    cluster: &KafkaCluster,
    observed: Option<&Observed>,
    health: Option<&Health>,
) -> KafkaClusterStatus {
    let mut status = cluster.status.clone().unwrap_or_default();
    status.bootstrap_servers =
        cluster.spec.attach.as_ref().map(|attach| attach.bootstrap_servers.clone());
    if let Some(observed) = observed {
        let brokers = &observed.snapshot.brokers;
        let live = brokers.iter().filter(|broker| !broker.down).count();
        status.cluster_id = observed.cluster_id.clone();
        status.broker_count = Some(brokers.len() as i32);
        status.ready_brokers = Some(format!("{live}/{}", brokers.len()));
        status.brokers =
            brokers.iter().map(|broker| status::row(cluster, broker.id, health)).collect();
    }
    status
}
