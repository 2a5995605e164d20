//! The part of a pass that needs the brokers' word: restarts, removals and the disruption budget.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use k8s_openapi::{
    api::{core::v1::Pod, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{ResourceExt, api::PostParams};
use serde_json::json;

use super::{
    facts::{ClaimState, Leaving, View},
    fleet::Fleet,
    kafka,
    leave::{self, Situation, Step},
    names,
    objects::{Kubernetes, typed},
    pod::Blueprint,
    provision::Provision,
    roll::{self, Roll},
    status,
    template::Template,
};
use crate::{
    conditions::{Cause, Progress},
    context::Context,
    owned,
};

/// A cordon can't be read from a dead broker, so it is set again this often in case it was lifted.
const CORDON_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// What is remembered between passes.
#[derive(Default)]
pub struct Memory {
    cordoned: Vec<(BrokerId, Instant)>,
    refused_since: Option<Instant>,
    /// The uids of the pods that a roll deleted, whose brokers have yet to lead again.
    restarted: Vec<Option<String>>,
}

impl Memory {
    /// Whether the roll has replaced pods since this was last true.
    pub fn take_restarted(&mut self, fleet: &Fleet) -> bool {
        let all_replaced =
            fleet.objects.pods.values().all(|pod| !self.restarted.contains(&pod.uid()));
        all_replaced && !std::mem::take(&mut self.restarted).is_empty()
    }
}

/// One round, and what it found.
pub struct Tend<'a> {
    pub context: &'a Context,
    pub cluster: &'a KafkaCluster,
    pub fleet: &'a mut Fleet,
    pub memory: &'a mut Memory,
    /// The connection and what it showed, if the cluster answered.
    pub kafka: Option<(&'a Admin, &'a View)>,
    pub findings: &'a mut Vec<Progress>,
}

impl<'a> Tend<'a> {
    fn kubernetes(&self) -> Kubernetes<'a> {
        Kubernetes { client: &self.context.client, cluster: self.cluster }
    }

    fn view(&self) -> Option<&'a View> {
        self.kafka.map(|(_, view)| view)
    }

    fn announce(&self, reason: &str, message: String) {
        self.context.events.normal(self.cluster, reason, &message);
    }

    /// Takes every step that is due, and returns the state of each leaving broker. `cluster_id` is
    /// the one that the brokers gave.
    pub async fn run(&mut self, cluster_id: Option<&str>) -> anyhow::Result<Vec<Progress>> {
        self.mark_claims(cluster_id).await?;
        for id in roll::finished(&self.fleet.brokers) {
            self.delete_pod(id, "it has ended, and will not run again").await?;
        }
        self.keep_reprieved().await?;
        self.roll().await?;
        self.memory.cordoned.retain(|(_, at)| at.elapsed() < CORDON_AGAIN_AFTER);
        let mut departures = Vec::new();
        for id in self.fleet.membership.leaving.clone() {
            departures.extend(self.leave(id).await?);
        }
        Ok(departures)
    }

    /// Writes the cluster's id on the claim of each broker that has joined it.
    async fn mark_claims(&mut self, cluster_id: Option<&str>) -> anyhow::Result<()> {
        let (kubernetes, Some(view), Some(_)) = (self.kubernetes(), self.view(), cluster_id) else {
            return Ok(());
        };
        for (id, claim) in &mut self.fleet.objects.claims {
            let runs = self.fleet.brokers.get(id).is_some_and(|broker| broker.pod.runs_broker());
            if runs && view.is_up(*id) {
                kubernetes.annotate(claim, names::CLUSTER_ID, cluster_id).await?;
            }
        }
        Ok(())
    }

    async fn roll(&mut self) -> anyhow::Result<()> {
        let blueprint = self.fleet.blueprint(self.context, self.cluster);
        let outdated = self.fleet.outdated(&blueprint);
        let invalid = Template::parse(&self.cluster.spec).err();
        let is_held = self.cluster.spec.suspend || invalid.is_some();
        self.findings
            .extend(invalid.map(|why| Progress::Stalled(Cause::new("InvalidConfig", why))));
        // Closed before any pod is deleted, so that no eviction comes on top of a restart.
        self.write_budget(!is_held && !outdated.is_empty()).await?;

        // Until the brokers have said which settings are dynamic, any of them looks like a restart.
        let view = self.view().filter(|_| self.fleet.dynamic.is_known(self.cluster));
        let step = roll::next(&self.fleet.brokers, &outdated, view);
        let refused_since = self.memory.refused_since.take();
        let left = format!("Still to restart: {}.", names::list_brokers(outdated.iter().copied()));
        let finding = match step {
            Roll::Done => return Ok(()),
            _ if is_held => {
                Progress::Held(Cause::new("Suspended", format!("spec.suspend is true. {left}")))
            }
            Roll::Refused { id, why } => {
                let since =
                    self.memory.refused_since.insert(refused_since.unwrap_or_else(Instant::now));
                let message = format!("Broker {id} can't stop yet: {why}. {left}");
                status::passing(since.elapsed(), "Restarting", "BelowMinIsr", message)
            }
            Roll::Wait => Progress::Progressing(Cause::new("Restarting", left)),
            Roll::Restart { .. } | Roll::RestartDown(_) => match self.rehearse(&blueprint).await? {
                Some(refusal) => Progress::Stalled(refusal),
                None => {
                    self.restart(view.is_some()).await?;
                    Progress::Progressing(Cause::new("Restarting", left))
                }
            },
        };
        self.findings.push(finding);
        Ok(())
    }

    /// Asks whether Kubernetes would take a new pod, before a good one is deleted for it.
    async fn rehearse(&self, blueprint: &Blueprint<'_>) -> anyhow::Result<Option<Cause>> {
        let mut pod = blueprint.pod(0, 0).map_err(anyhow::Error::msg)?;
        pod.metadata.generate_name =
            pod.metadata.name.take().map(|_| format!("{}-", self.cluster.name_any()));
        let params = PostParams { dry_run: true, field_manager: None };
        match self.kubernetes().api::<Pod>().create(&params, &pod).await {
            Ok(_) => Ok(None),
            // The old pod's share of a quota is free by the time the new one is made.
            Err(kube::Error::Api(status)) if status.message.contains("exceeded quota") => Ok(None),
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                // Without the made-up name, which would be new on every pass.
                let why =
                    status.message.split_once("\" ").map_or(&*status.message, |(_, rest)| rest);
                let message = format!("No broker is restarted, because its new pod {why}");
                Ok(Some(Cause::new("InvalidConfig", message)))
            }
            Err(error) => Err(error).context("trying out a new pod"),
        }
    }

    /// Looks at pods and brokers once more, since this pass may have been long, and acts on that.
    async fn restart(&mut self, may_ask: bool) -> anyhow::Result<()> {
        let view = match self.kafka.filter(|_| may_ask) {
            Some((admin, _)) => Some(kafka::look_again(admin).await?),
            None => None,
        };
        self.fleet.read(self.context, self.cluster).await?;
        let outdated = self.fleet.outdated(&self.fleet.blueprint(self.context, self.cluster));
        let ids = match roll::next(&self.fleet.brokers, &outdated, view.as_ref()) {
            Roll::RestartDown(ids) => ids,
            Roll::Restart { id, unprotected } => {
                if let Some(what) = unprotected {
                    let message = format!("While broker {id} restarts, {what}.");
                    self.context.events.warning(self.cluster, "RestartUnprotected", &message);
                }
                vec![id]
            }
            Roll::Done | Roll::Wait | Roll::Refused { .. } => Vec::new(),
        };
        for id in ids {
            self.delete_pod(id, "it does not match the spec").await?;
            self.memory.restarted.extend(self.fleet.objects.pods.get(&id).map(ResourceExt::uid));
        }
        Ok(())
    }

    /// The broker hands over its leaderships, losing no write, when the kubelet tells it to stop.
    async fn delete_pod(&mut self, id: BrokerId, why: &str) -> anyhow::Result<()> {
        self.fleet.invalidate();
        let kubernetes = self.kubernetes();
        if let Some(pod) = self.fleet.objects.pods.get_mut(&id) {
            kubernetes.delete(pod).await?;
            // Or this pass would report the old pod's failure as the new generation's.
            pod.metadata.deletion_timestamp = Some(Time(Timestamp::MAX));
            let message = format!("Deleted pod {}: {why}.", pod.name_any());
            self.announce("PodDeleted", message);
        }
        self.fleet.survey(self.cluster);
        Ok(())
    }

    async fn write_budget(&mut self, restarting: bool) -> anyhow::Result<()> {
        let budget = roll::budget(&self.fleet.brokers, self.view(), restarting);
        let wanted: PodDisruptionBudget = typed(json!({
            "metadata": owned::metadata(self.cluster, self.cluster.name_any()),
            "spec": {
                "selector": {"matchLabels": owned::labels(&self.cluster.name_any())},
                "minAvailable": budget.min_available,
                "unhealthyPodEvictionPolicy": if budget.evict_unready { "AlwaysAllow" } else { "IfHealthyBudget" },
            },
        }));
        let kubernetes = self.kubernetes();
        match &mut self.fleet.objects.budget {
            Some(found)
                if found.spec == wanted.spec
                    && found.owner_references() == wanted.owner_references() => {}
            Some(found) => {
                let patch = json!({"metadata": {"ownerReferences": wanted.owner_references()}, "spec": wanted.spec});
                kubernetes.patch(found, patch).await.context("updating the disruption budget")?;
            }
            missing => {
                let mut provision = Provision {
                    kubernetes,
                    events: &self.context.events,
                    claims: &[],
                    obstacles: Vec::new(),
                };
                *missing = provision.create(&wanted).await?;
                self.findings.extend(provision.obstacles);
            }
        }
        Ok(())
    }

    /// Lifts the cordon of a draining broker that the spec wants again.
    async fn keep_reprieved(&mut self) -> anyhow::Result<()> {
        let is_marked = |id: &BrokerId| self.fleet.brokers[id].leaving.is_some();
        let reprieved: BTreeSet<_> =
            self.fleet.membership.staying.iter().copied().filter(is_marked).collect();
        let Some((admin, view)) = self.kafka else { return Ok(()) };
        for id in reprieved {
            self.memory.cordoned.retain(|(cordoned, _)| *cordoned != id);
            if view.brokers.contains_key(&id) {
                admin
                    .cordon(id, false)
                    .await
                    .with_context(|| format!("lifting the cordon of broker {id}"))?;
            }
            self.mark(id, None).await?;
            self.announce("BrokerKept", format!("Broker {id} stays after all."));
        }
        Ok(())
    }

    async fn leave(&mut self, id: BrokerId) -> anyhow::Result<Option<Progress>> {
        let Some(broker) =
            self.fleet.brokers.get(&id).filter(|_| self.fleet.membership.leaving.contains(&id))
        else {
            return Ok(None);
        };
        if self.cluster.spec.suspend {
            let message = format!("spec.suspend is true. Broker {id} is still to leave.");
            return Ok(Some(Progress::Held(Cause::new("Suspended", message))));
        }
        let situation = Situation {
            membership: &self.fleet.membership,
            view: self.view(),
            formed: self.fleet.objects.cluster_id().is_some(),
            cordoned: self.memory.cordoned.iter().any(|(cordoned, _)| *cordoned == id),
        };
        let step = leave::next(id, broker, situation);
        let message = match &step {
            Step::Wait(what) => format!("Broker {id} is leaving, and waits for {what}."),
            _ => format!("Broker {id} is leaving."),
        };
        match (step, self.kafka) {
            (Step::Mark(phase), _) => {
                self.mark(id, Some(phase)).await?;
                self.announce("BrokerLeaving", format!("Broker {id} is {}.", phase.as_str()));
            }
            (Step::DeletePod, _) => self.delete_pod(id, "its broker is empty, and leaving").await?,
            (Step::Cordon, Some((admin, _))) => {
                admin.cordon(id, true).await.with_context(|| format!("cordoning broker {id}"))?;
                self.memory.cordoned.push((id, Instant::now()));
            }
            (Step::Remove, Some((admin, _))) => {
                // The last look before data is deleted, taken after the pod was seen to be gone.
                let view = kafka::look_again(admin).await?;
                if leave::next(id, broker, Situation { view: Some(&view), ..situation })
                    == Step::Remove
                {
                    admin
                        .unregister(id)
                        .await
                        .with_context(|| format!("unregistering broker {id}"))?;
                    self.delete_claim(id).await?;
                }
            }
            (Step::Discard, _) => self.delete_claim(id).await?,
            (Step::Wait(_) | Step::Cordon | Step::Remove, _) => {}
        }
        Ok(Some(Progress::Progressing(Cause::new("RemovingBroker", message))))
    }

    async fn mark(&mut self, id: BrokerId, phase: Option<Leaving>) -> anyhow::Result<()> {
        let kubernetes = self.kubernetes();
        if let Some(claim) = self.fleet.objects.claims.get_mut(&id) {
            kubernetes.annotate(claim, names::LEAVING, phase.map(Leaving::as_str)).await?;
        }
        self.fleet.survey(self.cluster);
        Ok(())
    }

    async fn delete_claim(&mut self, id: BrokerId) -> anyhow::Result<()> {
        self.fleet.invalidate();
        self.fleet.registered.remove(&id);
        self.memory.cordoned.retain(|(cordoned, _)| *cordoned != id);
        if let Some(claim) = self
            .fleet
            .objects
            .claims
            .get(&id)
            .filter(|_| self.fleet.brokers[&id].claim == ClaimState::Present)
        {
            self.kubernetes().delete(claim).await?;
        }
        self.announce("BrokerRemoved", format!("Removed broker {id} and its claim."));
        Ok(())
    }
}
