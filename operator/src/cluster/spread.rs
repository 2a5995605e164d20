//! Keeps brokers on nodes and in racks of their own, wherever that can be had.
//!
//! Autoscalers ignore preferences, so a pod with no volume yet insists. If no node is on its way,
//! it is made again with only a preference, and its claim is marked as crowded. When a free node
//! appears, one more broker starts there, and the crowded one is drained.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_crds::{PartitionPlan, PlanMode};
use evenkeel_planner::{
    BrokerId,
    pods::{Leaving, PodState},
};
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolumeClaim as Claim, Pod},
    events::v1::Event,
};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::json;

use super::{api::ClusterApi, broker_pods::BrokerPods, names, nodes, pod, pod::PodTemplate};

/// Autoscalers answer a pending pod within about ten seconds.
const AWAIT_ANSWER: Duration = Duration::from_secs(20);
const AWAIT_NEW_NODE: Duration = Duration::from_secs(600);
/// The reasons of the Events by which cluster-autoscaler and Karpenter promise a node.
const PROMISES: [&str; 2] = ["TriggeredScaleUp", "Nominated"];
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_secs(10);
const NODES_LOOKED_AT: u32 = 200;

/// The values of [`names::SPREAD`] on a claim: it awaits room, its replacement starts, or it stays.
const CROWDED: &str = "crowded";
const MOVING: &str = "moving";
const SETTLED: &str = "settled";

/// Whether a broker is to start beside this claim's, and take its place.
pub fn is_moving(claim: &Claim) -> bool {
    mark(claim) == Some(MOVING)
}

fn mark(claim: &Claim) -> Option<&str> {
    claim.annotations().get(names::SPREAD).map(String::as_str)
}

/// Has a new pod insist, unless its claim has a volume, which decides where it can run.
pub async fn insist(api: ClusterApi<'_>, pod: &mut Pod, claim: &Claim, template: &PodTemplate<'_>) {
    let has_volume = claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_some());
    if has_volume || mark(claim).is_some() {
        return;
    }
    let nodes = Api::<Node>::all(api.context.client.clone());
    // Until Kubernetes taints a dead node, a demand could leave the pod no other place.
    for name in &template.lost_nodes {
        if !nodes.get_opt(name).await.is_ok_and(|node| node.is_none_or(is_tainted_as_dead)) {
            return;
        }
    }
    // A constraint bars every node that lacks its label.
    let mut rack_label = api.cluster.spec.effective_rack_label();
    if let Some(label) = rack_label {
        let params = ListParams::default().labels(label).limit(1);
        let labelled = nodes.list_metadata(&params).await;
        rack_label.take_if(|_| !labelled.is_ok_and(|found| !found.items.is_empty()));
    }
    pod::insist_on_spreading(pod, template, rack_label);
}

fn is_tainted_as_dead(node: Node) -> bool {
    let dead = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];
    nodes::taints(&node).any(|taint| dead.contains(&taint.key.as_str()))
}

/// What is remembered between passes.
#[derive(Default)]
pub struct Spreader {
    looked_for_room: Option<Instant>,
}

impl Spreader {
    /// `is_whole` says that every broker that stays is ready and live.
    pub async fn reconcile(
        &mut self,
        api: ClusterApi<'_>,
        pods: &mut BrokerPods,
        plans: &[Arc<PartitionPlan>],
        is_whole: bool,
    ) -> anyhow::Result<()> {
        let marked = |wanted| {
            let claims =
                pods.membership.staying.iter().map(|id| (*id, pods.objects.claims.get(id)));
            claims.filter(move |(_, claim)| claim.and_then(mark) == Some(wanted)).map(|(id, _)| id)
        };
        let (moving, crowded) = (marked(MOVING).next(), Vec::from_iter(marked(CROWDED)));
        if let Some(id) = overdue(api, pods, moving.is_some()).await {
            return match moving {
                Some(moving) => set_mark(api, pods, moving, SETTLED).await,
                None => stop_insisting(api, pods, id).await,
            };
        }
        let is_calm = is_whole
            && pods.membership.leaving.is_empty()
            && !pods.healing.has_moved_replicas()
            && !api.cluster.spec.suspend;
        if let Some(id) = moving.filter(|_| is_calm) {
            // In one write, so that the broker too many is this one.
            let marks = json!({names::SPREAD: SETTLED, names::LEAVING: Leaving::Draining.as_str()});
            let claim = pods.objects.claims.get_mut(&id).context("it was just found")?;
            api.patch(claim, json!({"metadata": {"annotations": marks}})).await?;
            pods.refresh(api.cluster);
            pods.invalidate();
        }
        let is_due = self.looked_for_room.is_none_or(|at| at.elapsed() >= LOOK_FOR_ROOM_EVERY);
        if moving.is_none() && is_calm && is_due && api.cluster.spec.heals_after().is_some() {
            self.looked_for_room = Some(Instant::now());
            for id in crowded.into_iter().filter(|id| !is_named(plans, *id)) {
                if has_better_node(api, pods, id).await? {
                    let message =
                        format!("Broker {id} is crowded, so a new one starts on a free node.");
                    api.event("Spreading", &message);
                    return set_mark(api, pods, id, MOVING).await;
                }
            }
        }
        Ok(())
    }
}

/// A broker whose pod has insisted for long enough.
async fn overdue(api: ClusterApi<'_>, pods: &BrokerPods, is_optional: bool) -> Option<BrokerId> {
    for (id, pod) in &pods.objects.pods {
        let PodState::Unscheduled { age, why } = &pods.brokers[id].pod else { continue };
        let is_in_the_way = is_optional || why.contains("topology spread constraints");
        if pod.annotations().contains_key(names::SPREAD)
            && is_in_the_way
            && *age >= AWAIT_ANSWER
            && (*age >= AWAIT_NEW_NODE || !is_promised_a_node(api, pod).await)
        {
            return Some(*id);
        }
    }
    None
}

async fn is_promised_a_node(api: ClusterApi<'_>, pod: &Pod) -> bool {
    for reason in PROMISES {
        let fields = format!("regarding.uid={},reason={reason}", pod.uid().unwrap_or_default());
        let events = api.of::<Event>().list_metadata(&ListParams::default().fields(&fields)).await;
        if events.is_ok_and(|events| !events.items.is_empty()) {
            return true;
        }
    }
    false
}

async fn stop_insisting(
    api: ClusterApi<'_>,
    pods: &mut BrokerPods,
    id: BrokerId,
) -> anyhow::Result<()> {
    // Healing spreads the replacement of a lost broker by itself.
    let mark = if pods.healing.has_moved_replicas() { SETTLED } else { CROWDED };
    set_mark(api, pods, id, mark).await?;
    api.delete(&pods.objects.pods[&id]).await?;
    let message = format!("No node or rack is free for broker {id}, so it may share one.");
    api.event("BrokerCrowded", &message);
    Ok(())
}

async fn set_mark(
    api: ClusterApi<'_>,
    pods: &mut BrokerPods,
    id: BrokerId,
    mark: &str,
) -> anyhow::Result<()> {
    if let Some(claim) = pods.objects.claims.get_mut(&id) {
        api.annotate(claim, names::SPREAD, Some(mark)).await?;
    }
    pods.refresh(api.cluster);
    pods.invalidate();
    Ok(())
}

/// Whether a plan needs this very broker, whose drain would therefore stall.
fn is_named(plans: &[Arc<PartitionPlan>], id: BrokerId) -> bool {
    plans.iter().map(|plan| &plan.spec).filter(|spec| spec.mode != PlanMode::Once).any(|spec| {
        spec.partitions.iter().any(|placement| placement.replicas.contains(&id))
            || spec.topics.iter().any(|topic| topic.only_brokers.contains(&id))
    })
}

/// Whether a node that its pod selects is free: any, if it shares its node, or else one in a rack
/// with no broker, if it shares its rack.
async fn has_better_node(
    api: ClusterApi<'_>,
    pods: &BrokerPods,
    id: BrokerId,
) -> anyhow::Result<bool> {
    let (broker, others) = (&pods.brokers[&id], pods.brokers.iter().filter(|it| *it.0 != id));
    let Some(spec) = pods.objects.pods.get(&id).and_then(|pod| pod.spec.as_ref()) else {
        return Ok(false);
    };
    let selected = spec.node_selector.iter().flatten();
    let mut labels = Vec::from_iter(selected.map(|(key, value)| format!("{key}={value}")));
    if others.clone().all(|(_, other)| other.node != broker.node) {
        let racks = BTreeSet::from_iter(others.filter_map(|(_, other)| other.rack.as_deref()));
        let label = api.cluster.spec.effective_rack_label();
        let Some(label) =
            label.filter(|_| broker.rack.as_deref().is_some_and(|it| racks.contains(it)))
        else {
            return Ok(false);
        };
        labels.push(format!("{label},{label} notin ({})", Vec::from_iter(racks).join(",")));
    }
    let params = ListParams::default().labels(&labels.join(",")).limit(NODES_LOOKED_AT);
    let listed = Api::<Node>::all(api.context.client.clone()).list(&params).await;
    let tolerated = Vec::from_iter(spec.tolerations.iter().flatten().map(|it| it.key.as_ref()));
    Ok(listed.context("listing nodes")?.items.iter().any(|node| {
        nodes::is_free(node, pods)
            && nodes::taints(node)
                .all(|it| it.effect == "PreferNoSchedule" || tolerated.contains(&Some(&it.key)))
    }))
}
