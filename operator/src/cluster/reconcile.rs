//! One pass over a KafkaCluster.
//!
//! It makes the objects that are missing, lets [`crate::plan`] observe the brokers and move replicas,
//! then restarts or removes brokers as that observation allows, and writes the status.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use evenkeel_planner::{
    BrokerId, Health, LeaderPolicy, Observed,
    pods::{PodState, View},
};
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::{
    api::ClusterApi,
    backup::Backups,
    broker_pods::BrokerPods,
    claims,
    executor::{Executor, History},
    expose, format_level,
    healing::{Healer, Review},
    kafka::Connector,
    loss, nodes,
    pass::ClusterPass,
    provision, readiness,
    security::{LoginStep, Security, Users},
    spread::Spreader,
    status::{self, StatusWriter},
    stop,
};
use crate::{
    conditions::{ReadyState, describe_failure},
    context::Context,
    plan::{self, PlanInput, PlanOutput, Plans},
};

const PAUSE_WHILE_BUSY: Duration = Duration::from_millis(500);
/// Also the longest that the disruption budget lags behind the ISRs of a small cluster.
const PAUSE_AT_REST: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How soon a lost pod is made again while brokers are slow to answer.
const PROVISION_EVERY: Duration = Duration::from_millis(250);

/// What is remembered of one KafkaCluster between passes.
#[derive(Default)]
pub struct Reconciler {
    pub plans: Plans,
    connector: Connector,
    pods: BrokerPods,
    history: History,
    healer: Healer,
    spreader: Spreader,
    users: Users,
    backups: Backups,
    /// With the generation, since an edit may be the cure and gets a new minute.
    unreachable_since: Option<(Instant, Option<i64>)>,
    status: StatusWriter,
    /// While replicas move, when the pods and the status are next seen to.
    review_at: Option<Instant>,
}

impl Reconciler {
    /// For an attached cluster that was deleted during a move, before this process began.
    pub fn winding_down() -> Self {
        Self { plans: Plans::winding_down(), ..Self::default() }
    }

    /// Runs one pass, and returns how long the next can wait if nothing changes.
    pub async fn pass(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        plans: Vec<Arc<PartitionPlan>>,
        objects_changed: &AtomicBool,
    ) -> anyhow::Result<Duration> {
        let (started, api) = (Instant::now(), ClusterApi { context, cluster });
        let mut pass = ClusterPass { api, objects_changed, findings: Vec::new(), failure: None };
        self.healer.resume(cluster, &mut self.pods);
        let admin = match self.connect(&mut pass).await {
            Ok(admin) => admin,
            Err(error) => return self.report_unconnected(pass, plans, error).await,
        };
        if cluster.spec.stopped && pass.runs_pods() {
            return self.keep_stopped(pass, plans).await;
        }
        let admin = admin.as_deref().map_err(String::clone);
        if let Ok(admin) = admin {
            admin.locate(self.pods.nodes());
            admin.weigh(cluster.weights(self.pods.pools()));
        }
        let output = self.run_plans(&mut pass, plans.clone(), admin.clone()).await;
        if pass.is_deleted() {
            return Ok(output?.requeue);
        }
        let output = match pass.note(output) {
            Some(output) => output,
            None => only_observe(admin.clone()).await,
        };

        let mut observed = output.observed.as_deref().ok();
        // Waves of moves follow each other faster than all the rest need be looked at.
        let is_between_waves = observed.is_some_and(|it| it.focus.is_some());
        let since_plans = Instant::now();
        if is_between_waves && self.review_at.is_some_and(|at| since_plans < at) {
            return pass.failure.map_or(Ok(output.requeue), Err);
        }
        let claimed_id = self.pods.objects.cluster_id();
        if let Some(message) = observed.and_then(|it| plan::wrong_cluster(claimed_id, it)) {
            pass.stall("Conflict", message);
            observed = None;
        }
        let imbalance = cluster.spec.leader_rebalance.imbalance_percent.unsigned_abs();
        let tolerance = cluster.spec.balance.tolerance_percent.unsigned_abs();
        let leaving = self.leaving(cluster);
        let policy = LeaderPolicy::from(cluster);
        let health = observed
            .map(|it| evenkeel_planner::health(it, imbalance, tolerance, &leaving, &policy));
        let review = self.healer.review(&mut pass, &self.pods, observed).await;
        // Dead nodes and disks come before the trouble that they cause.
        self.report_hardware(&mut pass, observed, health.as_ref(), &review).await;
        pass.findings.extend(review.progress(cluster));
        let kafka = admin.ok().zip(observed);
        let loss = loss::reconcile(&mut pass, &mut self.pods, kafka).await;
        let (mut departures, mut format) = Default::default();
        if pass.runs_pods() {
            departures = self.reconcile_brokers(&mut pass, &plans, kafka).await;
            format = format_level::reconcile(&mut pass, &self.pods.objects, kafka).await;
        }
        self.report_reach(&mut pass, &output.observed);
        self.report_restore(&mut pass).await;
        pass.findings.extend(output.scaling);
        // Last, because a leaving broker mostly waits for one of the above.
        pass.findings.extend(departures);
        pass.findings.extend(review.remark());

        let mut status = match cluster.spec.attach {
            Some(_) => status::of_attached(cluster, observed, health.as_ref()),
            None => status::of_pods(api, &self.pods, health.as_ref()),
        };
        (status.data_loss, status.healing) = (loss.status(), review.status());
        status.cluster_id.take_if(|_| loss.starts_afresh());
        (status.format_level, status.pending_upgrade) = (format.level, format.pending);
        let backed_up = self.backups.report(&mut pass, observed, &mut status);
        let is_busy = self.status.write(&mut pass, status, health.as_ref(), backed_up).await?;
        let is_busy = review.commit(api, &mut self.pods) || is_busy;

        self.review_at = Some(Instant::now() + (since_plans.elapsed() * 10).max(PAUSE_WHILE_BUSY));
        // A large cluster is looked at less often, so that it takes a bounded share of the time.
        let (least, share) = if is_busy { (PAUSE_WHILE_BUSY, 1) } else { (PAUSE_AT_REST, 10) };
        let pause = (started.elapsed() * share).clamp(least, LONGEST_PAUSE).min(output.requeue);
        pass.failure.map_or(Ok(pause), Err)
    }

    async fn report_hardware(
        &self,
        pass: &mut ClusterPass<'_>,
        observed: Option<&Observed>,
        health: Option<&Health>,
        review: &Review,
    ) {
        let (client, ignored) = (&pass.api.context.client, review.taken_care_of());
        let mut found =
            pass.note(nodes::progress(client, &self.pods, observed, &ignored).await).flatten();
        let disks = health.iter().flat_map(|health| &health.disk_faults);
        let disks =
            disks.filter(|(id, _)| !ignored.contains(id)).map(|(_, text)| format!("{text}."));
        let disks = Vec::from_iter(disks).join(" ");
        if !matches!(found, Some(ReadyState::Stalled(_))) && !disks.is_empty() {
            found = Some(ReadyState::stalled("DiskFailed", disks));
        }
        if let Some(ReadyState::Stalled(cause)) = &mut found {
            cause.message.extend(review.outlook(pass.api.cluster).map(|text| format!(" {text}")));
        }
        pass.findings.extend(found);
    }

    /// Makes the missing objects, and returns a client of the brokers or why there is none.
    async fn connect(
        &mut self,
        pass: &mut ClusterPass<'_>,
    ) -> anyhow::Result<Result<Arc<Admin>, String>> {
        let api = pass.api;
        if let Some(attach) = &api.cluster.spec.attach {
            let admin = self.connector.attach(api, attach).await?;
            return Ok(admin.inspect_err(|why| pass.stall("InvalidConfig", format!("{why}."))));
        }
        if pass.take_objects_changed() || !self.pods.is_current(api.cluster) || pass.is_deleted() {
            self.pods.read(api).await?;
            if pass.runs_pods() {
                pass.note(provision::run(api, &mut self.pods).await);
            }
        }
        self.pods.refresh(api.cluster);
        Ok(self.connector.connect_to_pods(api, &self.pods))
    }

    /// What is known of pods and claims may be old or missing, so only the conditions change.
    async fn report_unconnected(
        &mut self,
        mut pass: ClusterPass<'_>,
        plans: Vec<Arc<PartitionPlan>>,
        error: anyhow::Error,
    ) -> anyhow::Result<Duration> {
        let why = describe_failure(pass.failure.insert(error));
        // `pass` keeps the first error, so those of the calls below would add nothing.
        let _ = self.run_plans(&mut pass, plans, Err(why)).await;
        if !pass.is_deleted() {
            let status = pass.api.cluster.status.clone().unwrap_or_default();
            let _ = self.status.write(&mut pass, status, None, None).await;
        }
        pass.failure.map_or(Ok(PAUSE_AT_REST), Err)
    }

    /// The status keeps all else, which is what the brokers start again with.
    async fn keep_stopped(
        &mut self,
        mut pass: ClusterPass<'_>,
        plans: Vec<Arc<PartitionPlan>>,
    ) -> anyhow::Result<Duration> {
        stop::reconcile(&mut pass, &mut self.pods).await;
        let output = self.run_plans(&mut pass, plans, Err("spec.stopped is true".into())).await;
        pass.note(output);
        let mut status = pass.api.cluster.status.clone().unwrap_or_default();
        status.ready_brokers = status::of_pods(pass.api, &self.pods, None).ready_brokers;
        let is_busy = self.status.write(&mut pass, status, None, None).await?;
        pass.failure.map_or(Ok(if is_busy { PAUSE_WHILE_BUSY } else { PAUSE_AT_REST }), Err)
    }

    async fn run_plans(
        &mut self,
        pass: &mut ClusterPass<'_>,
        plans: Vec<Arc<PartitionPlan>>,
        admin: Result<&Admin, String>,
    ) -> anyhow::Result<PlanOutput> {
        let (ClusterApi { context, cluster }, brokers) = (pass.api, &self.pods.brokers);
        let stopping = brokers.iter().filter(|(_, it)| matches!(it.pod, PodState::Terminating(_)));
        let input = PlanInput {
            context,
            cluster,
            plans,
            admin,
            claimed_id: self.pods.objects.cluster_id().map(str::to_owned),
            expected: self.pods.membership.staying.clone(),
            is_provisioning: readiness::is_provisioning(&self.pods),
            leaving: self.leaving(cluster),
            healing: self.pods.healing.clone(),
            stopping: stopping.map(|(id, _)| *id).collect(),
        };
        let mut running = pin!(self.plans.pass(input));
        loop {
            if let Ok(output) = timeout(PROVISION_EVERY, &mut running).await {
                return output;
            }
            // The broker that is being waited for may be one whose pod waits for us.
            if pass.runs_pods()
                && pass.take_objects_changed()
                && pass.note(self.pods.read(pass.api).await).is_some()
            {
                pass.note(provision::run(pass.api, &mut self.pods).await);
            }
        }
    }

    fn leaving(&self, cluster: &KafkaCluster) -> BTreeSet<BrokerId> {
        match cluster.spec.attach {
            Some(_) => {
                cluster.spec.retire.iter().copied().chain(self.pods.healing.given_up()).collect()
            }
            None => self.pods.membership.leaving.clone(),
        }
    }

    /// Applies settings and users, restarts and removes brokers, and returns the leaving ones' states.
    async fn reconcile_brokers(
        &mut self,
        pass: &mut ClusterPass<'_>,
        plans: &[Arc<PartitionPlan>],
        kafka: Option<(&Admin, &Observed)>,
    ) -> Vec<ReadyState> {
        let (api, (admin, observed)) = (pass.api, kafka.unzip());
        let view = observed.map(View::of);
        if let Some((admin, view)) = admin.zip(view.as_ref()) {
            // The brokers may have bootstrapped a new cluster, which has neither settings nor users.
            if self.pods.objects.cluster_id().is_none() {
                self.pods.dynamic.expire();
                self.users = Users::default();
            }
            self.pods.registered = view.brokers.keys().copied().collect();
            let applied = self.pods.dynamic.apply(api, admin, view.controller).await;
            pass.note(applied.context("applying spec.config"));
            pass.note(self.apply_users(api, admin).await.context("applying spec.users"));
        }
        if let Some(why) = self.pods.dynamic.refusal(api.cluster) {
            pass.stall("InvalidConfig", format!("The brokers refuse spec.config: {why}"));
        }
        pass.findings.extend(self.pods.obstacles.iter().cloned());

        let (pods, history, findings) = (&mut self.pods, &mut self.history, &mut pass.findings);
        let executed = async {
            if let Some(observed) = observed {
                claims::record_cluster_id(api, pods, observed).await?;
            }
            let departures = Vec::new();
            Executor { api, pods, history, admin, findings, departures }
                .run(observed.zip(view.clone()))
                .await
        };
        let executed = executed.await;
        let departures = pass.note(executed).unwrap_or_default();

        let unready = readiness::unready(api.cluster, &self.pods, view.as_ref());
        let is_whole = unready.is_empty() && view.is_some_and(|view| view.agreed);
        if is_whole && self.history.take_restarted(&self.pods) {
            self.plans.return_leaders();
        }
        pass.findings.extend(unready);
        pass.note(self.spreader.reconcile(api, &mut self.pods, plans, is_whole).await);
        pass.findings.extend(expose::progress(&self.pods.objects, Timestamp::now()));
        departures
    }

    /// Brokers keep users even while logins are off, so these are there before any is asked for.
    async fn apply_users(&mut self, api: ClusterApi<'_>, admin: &Admin) -> anyhow::Result<()> {
        let wanted = Security::protection(&api.cluster.spec, self.pods.security);
        if self.pods.protections.iter().chain([&wanted]).all(|it| it.login == LoginStep::Off) {
            return Ok(());
        }
        for user in self.users.apply(admin, api.cluster, &self.pods.credentials.passwords).await? {
            let message = format!("User {user} has no password and no grants any more.");
            api.event("UserRemoved", &message);
            self.pods.credentials.discard(api.cluster, user);
            self.pods.invalidate();
        }
        Ok(())
    }

    /// No broker is ready until the restore ends, so nothing else in a pass reaches or changes them.
    async fn report_restore(&mut self, pass: &mut ClusterPass<'_>) {
        let store = pass.api.cluster.spec.tiered_storage.as_ref();
        if store.is_some_and(|store| !store.restore_from.is_empty())
            && self.pods.objects.cluster_id().is_none()
            && self.pods.brokers.values().any(|broker| broker.pod.runs_broker())
            && let Ok(admin) = self.connector.connect_to_any(pass.api, &self.pods)
        {
            self.backups.report_restore(pass, &admin).await;
        }
    }

    fn report_reach(
        &mut self,
        pass: &mut ClusterPass<'_>,
        observed: &Result<Arc<Observed>, String>,
    ) {
        let generation = pass.api.cluster.metadata.generation;
        let is_expected = observed.is_ok() || readiness::is_provisioning(&self.pods);
        self.unreachable_since.take_if(|(_, then)| is_expected || *then != generation);
        if let Err(why) = observed {
            let age =
                self.unreachable_since.get_or_insert((Instant::now(), generation)).0.elapsed();
            let text = format!("The brokers can't be reached: {why}");
            pass.findings.push(ReadyState::transient(
                age,
                "Connecting",
                "ClusterUnreachable",
                text,
            ));
        }
    }
}

/// Stands in for a failed pass over the plans, so that pods are still reconciled.
async fn only_observe(admin: Result<&Admin, String>) -> PlanOutput {
    let observed = async { admin?.observe(&BTreeSet::new()).await.map_err(|it| it.to_string()) };
    PlanOutput { observed: observed.await.map(Arc::new), scaling: None, requeue: PAUSE_AT_REST }
}
