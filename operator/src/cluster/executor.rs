//! Carries out the actions of [`pods::decide`] in their order. It decides nothing itself.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_planner::{
    BrokerId, Observed,
    pods::{self, Action, Budget, Deletion, Facts, Leaving, Notice, View},
};
use itertools::Itertools;
use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::json;

use super::{
    admission,
    api::{ClusterApi, typed},
    broker_pods::BrokerPods,
    names,
    pod::{self, Overrides},
    provisioner::Provisioner,
};
use crate::{
    conditions::{Cause, ReadyState},
    owned,
};

/// A cordon can't be read from a dead broker, so it is set again this often in case it was lifted.
const CORDON_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// What the executor remembers between passes.
#[derive(Default)]
pub struct History {
    cordoned: BTreeMap<BrokerId, Instant>,
    /// Since when the next broker of a roll has not been allowed to stop.
    refused_since: Option<Instant>,
    /// The uids of the pods that a roll deleted, whose brokers have yet to lead again.
    restarted: Vec<Option<String>>,
}

impl History {
    /// Whether the roll has replaced pods since this was last true.
    pub fn take_restarted(&mut self, pods: &BrokerPods) -> bool {
        pods.objects.pods.values().all(|pod| !self.restarted.contains(&pod.uid()))
            && !std::mem::take(&mut self.restarted).is_empty()
    }
}

pub struct Executor<'a> {
    pub api: ClusterApi<'a>,
    pub pods: &'a mut BrokerPods,
    pub history: &'a mut History,
    /// `None` if the brokers did not answer in this pass.
    pub admin: Option<&'a Admin>,
    pub findings: &'a mut Vec<ReadyState>,
    /// The state of each leaving broker, which the status ranks below all other findings.
    pub departures: Vec<ReadyState>,
}

impl Executor<'_> {
    /// Takes every step that is due, and returns the departures.
    pub async fn run(mut self, seen: Option<(&Observed, View)>) -> anyhow::Result<Vec<ReadyState>> {
        self.history.cordoned.retain(|_, at| at.elapsed() < CORDON_AGAIN_AFTER);
        let invalid = Overrides::fault(self.api.cluster);
        self.findings.extend(invalid.map(|why| ReadyState::stalled("InvalidConfig", why)));
        let mut queue = VecDeque::from(pods::decide(self.facts(seen)));
        if !queue.iter().any(|action| matches!(action, Action::Report(Notice::RollRefused(..)))) {
            self.history.refused_since = None;
        }
        while let Some(action) = queue.pop_front() {
            queue = self.execute(action).await?.into_iter().chain(queue).collect();
        }
        Ok(self.departures)
    }

    fn facts(&self, seen: Option<(&Observed, View)>) -> Facts {
        let (observed, view) = seen.unzip();
        let (pods, cluster, template) =
            (&self.pods, self.api.cluster, self.pods.template(self.api));
        Facts {
            brokers: pods.brokers.clone(),
            membership: pods.membership.clone(),
            view,
            drift: pods
                .objects
                .pods
                .iter()
                .map(|(&id, pod)| (id, template.drift(id, pod)))
                .collect(),
            cordoned: self.history.cordoned.keys().copied().collect(),
            formed: pods.objects.cluster_id().is_some(),
            knows_dynamic_config: pods.dynamic.is_known(cluster),
            template_is_invalid: Overrides::fault(cluster).is_some()
                || pods.lacks_store_login(cluster),
            suspended: cluster.spec.suspend,
            given_up: pods.healing.given_up(),
            paused: pods.healing.paused(observed, &cluster.spec.retire),
        }
    }

    /// Returns the actions that this one leads to.
    async fn execute(&mut self, action: Action) -> anyhow::Result<Vec<Action>> {
        let (api, admin) = (self.api, self.admin.context("the brokers did not answer"));
        match action {
            Action::SetBudget(budget) => self.set_budget(budget).await?,
            Action::DryRun(then) if self.admits_new_pods().await? => return Ok(then),
            Action::DryRun(_) => {}
            Action::Report(notice) => self.report(notice),
            Action::LookAgain(intent) => {
                let mut observed = None;
                if let Ok(admin) = admin {
                    let looked = admin.observe(&BTreeSet::new()).await;
                    observed = Some(looked.context("looking at the brokers again")?);
                }
                self.pods.read(api).await?;
                let seen = observed.as_ref().map(|observed| (observed, View::of(observed)));
                return Ok(pods::confirm(intent, &self.facts(seen)));
            }
            Action::DeletePod(id, why) => self.delete_pod(id, why).await?,
            Action::Mark(id, phase) => {
                let phase = phase.map(Leaving::as_str);
                if let Some(claim) = self.pods.objects.claims.get_mut(&id) {
                    api.annotate(claim, names::LEAVING, phase).await?;
                }
                self.pods.refresh(api.cluster);
                match phase {
                    Some(phase) => api.event("BrokerLeaving", &format!("Broker {id} is {phase}.")),
                    None => api.event("BrokerKept", &format!("Broker {id} stays after all.")),
                }
            }
            Action::Cordon(id, on) => {
                self.history.cordoned.remove(&id);
                let doing = if on { "cordoning" } else { "lifting the cordon of" };
                admin?.cordon(id, on).await.with_context(|| format!("{doing} broker {id}"))?;
                self.history.cordoned.extend(on.then(|| (id, Instant::now())));
            }
            Action::Unregister(id) => {
                admin?
                    .unregister(id)
                    .await
                    .with_context(|| format!("unregistering broker {id}"))?;
            }
            Action::DeleteClaim(id) => {
                self.pods.invalidate();
                self.pods.registered.remove(&id);
                self.history.cordoned.remove(&id);
                let claim = self.pods.objects.claims.get(&id);
                if let Some(claim) = claim.filter(|it| it.metadata.deletion_timestamp.is_none()) {
                    api.delete(claim).await?;
                }
                api.event("BrokerRemoved", &format!("Removed broker {id} and its claim."));
            }
        }
        Ok(Vec::new())
    }

    fn report(&mut self, notice: Notice) {
        let left = |ids| format!("Still to restart: {}.", names::list_brokers(ids));
        let held = |what| {
            ReadyState::Held(Cause::new("Suspended", format!("spec.suspend is true. {what}")))
        };
        match notice {
            Notice::Rolling(ids) => {
                self.findings.push(ReadyState::progressing("Restarting", left(ids)))
            }
            Notice::RollSuspended(ids) => self.findings.push(held(left(ids))),
            Notice::RollRefused(ids, id, why) => {
                let age = self.history.refused_since.get_or_insert_with(Instant::now).elapsed();
                let text = format!("Broker {id} can't stop yet: {why}. {}", left(ids));
                self.findings.push(ReadyState::transient(age, "Restarting", "BelowMinIsr", text));
            }
            Notice::Unprotected(id, what) => {
                self.api
                    .warn("RestartUnprotected", &format!("While broker {id} restarts, {what}."));
            }
            Notice::LeavingSuspended(id) => {
                self.departures.push(held(format!("Broker {id} is still to leave.")))
            }
            Notice::Leaving(id, awaited) => {
                let waits =
                    awaited.map(|what| format!(", and waits for {what}")).unwrap_or_default();
                let message = format!("Broker {id} is leaving{waits}.");
                self.departures.push(ReadyState::progressing("RemovingBroker", message));
            }
        }
    }

    /// Asks whether Kubernetes would take each pool's new pod, before a good one is deleted for it.
    async fn admits_new_pods(&mut self) -> anyhow::Result<bool> {
        let staying = self.pods.pools().filter(|(id, _)| self.pods.membership.staying.contains(id));
        for id in Vec::from_iter(staying.unique_by(|(_, pool)| *pool).map(|(id, _)| id)) {
            if !self.admits_new_pod(id).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn admits_new_pod(&mut self, id: BrokerId) -> anyhow::Result<bool> {
        let mut pod =
            pod::manifest(&self.pods.template(self.api), id, 0).map_err(anyhow::Error::msg)?;
        match admission::admit(self.api, &mut pod).await {
            // The old pod's share of a quota is free by the time the new one is made.
            Err(kube::Error::Api(status)) if status.message.contains("exceeded quota") => Ok(true),
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                // Without the generated name, which would be new on every pass.
                let why = status.message.split_once("\" ").map_or(&*status.message, |it| it.1);
                let message = format!("No broker is restarted, because its new pod {why}");
                self.findings.push(ReadyState::stalled("InvalidConfig", message));
                Ok(false)
            }
            other => other.map(|()| true).context("trying out a new pod"),
        }
    }

    /// The broker hands over its leaderships, losing no write, when the kubelet tells it to stop.
    async fn delete_pod(&mut self, id: BrokerId, why: Deletion) -> anyhow::Result<()> {
        self.pods.invalidate();
        let pod = self.pods.objects.pods.get_mut(&id);
        if let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            self.api.delete(pod).await?;
            // Or this pass would report the old pod's failure as the new generation's.
            pod.metadata.deletion_timestamp = Some(Time(Timestamp::MAX));
            self.history.restarted.extend((why == Deletion::Outdated).then(|| pod.uid()));
            let why = match why {
                Deletion::Finished => "it has ended, and will not run again",
                Deletion::Outdated => "it does not match the spec",
                Deletion::Drained => "its broker is empty, and leaving",
            };
            self.api.event("PodDeleted", &format!("Deleted pod {}: {why}.", pod.name_any()));
        }
        self.pods.refresh(self.api.cluster);
        Ok(())
    }

    async fn set_budget(&mut self, budget: Budget) -> anyhow::Result<()> {
        let (api, name) = (self.api, self.api.cluster.name_any());
        let wanted: PodDisruptionBudget = typed(json!({
            "metadata": owned::metadata(api.cluster, name.clone()),
            "spec": {
                "selector": {"matchLabels": owned::labels(&name)},
                "minAvailable": budget.min_available,
                "unhealthyPodEvictionPolicy": if budget.evict_unready { "AlwaysAllow" } else { "IfHealthyBudget" },
            },
        }));
        let owners = wanted.owner_references();
        match &mut self.pods.objects.budget {
            Some(found) if found.spec == wanted.spec && found.owner_references() == owners => {}
            Some(found) => {
                let patch = json!({"metadata": {"ownerReferences": owners}, "spec": wanted.spec});
                api.patch(found, patch).await.context("updating the disruption budget")?;
            }
            missing => {
                let mut provisioner = Provisioner { api, claims: &[], obstacles: Vec::new() };
                *missing = provisioner.create(&wanted).await?;
                self.findings.extend(provisioner.obstacles);
            }
        }
        Ok(())
    }
}
