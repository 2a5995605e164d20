//! Finds the nodes that have died under brokers, and those that are back.
//!
//! Kubernetes takes most of a minute to call a node unready, and its pods read as ready until then.
//! The brokers notice within seconds, and one missed renewal of the node's Lease confirms it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context as _;
use evenkeel_planner::{BrokerId, Observed, healing::Outage, pods::PodState};
use futures::future::try_join_all;
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Node, Taint},
    },
    jiff::{SignedDuration, Timestamp},
};
use kube::{Api, Client, api::ListParams};

use super::{api::ClusterApi, broker_pods::BrokerPods, names, pod_state::node_of};
use crate::conditions::ReadyState;

const LEASE_NAMESPACE: &str = "kube-node-lease";
/// A kubelet renews its Lease four times within the Lease's duration.
const RENEWALS: i32 = 4;
const LATE_RENEWAL: SignedDuration = SignedDuration::from_secs(3);

/// What Kubernetes says of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NodeState {
    Ready,
    /// It still counts as ready, but its kubelet has missed a renewal.
    Quiet,
    NotReady,
    Deleted,
}

/// A broker whose pod is bound to a node.
#[derive(Clone, Copy)]
struct HostedBroker {
    id: BrokerId,
    pod_is_ready: bool,
    state: Liveness,
}

/// What the cluster says of a broker.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Liveness {
    Answers,
    /// It doesn't answer, but has not been seen to be fenced.
    Silent,
    Fenced,
}

pub async fn get(client: &Client, name: &str) -> anyhow::Result<Option<Node>> {
    Api::all(client.clone()).get_opt(name).await.with_context(|| format!("reading node {name}"))
}

/// Whether the zone where a broker ran, or without zones its node, has a node that works and that
/// runs no broker.
pub async fn has_free_node(
    api: ClusterApi<'_>,
    pods: &BrokerPods,
    outage: &Outage,
) -> anyhow::Result<bool> {
    let client = &api.context.client;
    let nodes =
        match (api.cluster.spec.effective_rack_label().zip(outage.rack.as_ref()), &outage.node) {
            (Some((label, rack)), _) => {
                let params = ListParams::default().labels(&format!("{label}={rack}")).match_any();
                let listed = Api::<Node>::all(client.clone()).list(&params).await;
                listed.with_context(|| format!("listing the nodes of {rack}"))?.items
            }
            (None, Some(node)) => Vec::from_iter(get(client, node).await?),
            (None, None) => Vec::new(),
        };
    Ok(nodes.iter().any(|node| is_free(node, pods)))
}

pub fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten())
}

/// Whether a node works, and runs no broker.
pub fn is_free(node: &Node, pods: &BrokerPods) -> bool {
    // Kubernetes taints a node that is cordoned, not ready or under pressure.
    pods.brokers.values().all(|broker| broker.node != node.metadata.name)
        && state(Some(node), None, Timestamp::now()) == NodeState::Ready
        && !taints(node).any(|taint| taint.key.starts_with("node.kubernetes.io/"))
}

/// Names each dead node with its brokers, but for the `ignored` ones. It asks Kubernetes only about
/// nodes with a broker in trouble.
pub async fn progress(
    client: &Client,
    pods: &BrokerPods,
    observed: Option<&Observed>,
    ignored: &BTreeSet<BrokerId>,
) -> anyhow::Result<Option<ReadyState>> {
    let mut nodes = BTreeMap::<&str, Vec<HostedBroker>>::new();
    for (&id, pod) in &pods.objects.pods {
        let Some(node) = node_of(pod).filter(|_| !ignored.contains(&id)) else { continue };
        let pod_is_ready = pods.brokers.get(&id).is_some_and(|it| it.pod == PodState::Ready);
        let state = match observed {
            Some(seen) if !seen.snapshot.is_up(id) => Liveness::Fenced,
            Some(seen) if !seen.silent.contains_key(&id) => Liveness::Answers,
            _ => Liveness::Silent,
        };
        nodes.entry(node).or_default().push(HostedBroker { id, pod_is_ready, state });
    }
    let is_well = |it: &HostedBroker| it.pod_is_ready && it.state == Liveness::Answers;
    nodes.retain(|_, brokers| !brokers.iter().all(is_well));
    let states = try_join_all(nodes.keys().map(|name| read(client, name))).await?;
    let found =
        nodes.iter().zip(states).map(|((name, brokers), state)| (*name, state, &brokers[..]));
    Ok(judge(found))
}

async fn read(client: &Client, name: &str) -> anyhow::Result<NodeState> {
    let leases = Api::<Lease>::namespaced(client.clone(), LEASE_NAMESPACE);
    let (node, lease) = tokio::join!(get(client, name), leases.get_opt(name));
    // The Lease only makes the news come sooner, so a Role that leaves it out is no error.
    Ok(state(node?.as_ref(), lease.ok().flatten().as_ref(), Timestamp::now()))
}

fn state(node: Option<&Node>, lease: Option<&Lease>, now: Timestamp) -> NodeState {
    let Some(node) = node else { return NodeState::Deleted };
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if conditions.any(|it| it.type_ == "Ready" && it.status != "True") {
        return NodeState::NotReady;
    }
    let is_overdue = lease.and_then(|lease| {
        let spec = lease.spec.as_ref()?;
        let period = SignedDuration::from_secs((spec.lease_duration_seconds? / RENEWALS).into());
        Some(now.duration_since(spec.renew_time.as_ref()?.0) > period + LATE_RENEWAL)
    });
    if is_overdue == Some(true) { NodeState::Quiet } else { NodeState::Ready }
}

fn judge<'a>(
    nodes: impl Iterator<Item = (&'a str, NodeState, &'a [HostedBroker])>,
) -> Option<ReadyState> {
    let (mut dead, mut suspect) = (Vec::new(), Vec::new());
    for (name, state, hosted) in nodes {
        let brokers = names::list_brokers(hosted.iter().map(|it| it.id));
        // A late Lease alone may be a clock that is off. But a kubelet that runs would not go on
        // calling a pod ready whose broker doesn't answer.
        let is_unnoticed = hosted.iter().any(|it| it.pod_is_ready)
            && hosted.iter().all(|it| it.state != Liveness::Answers);
        let all_fenced = hosted.iter().all(|it| it.state == Liveness::Fenced);
        match state {
            NodeState::Deleted => dead.push(format!("Node {name} is deleted, with {brokers}.")),
            _ if state == NodeState::NotReady || (state == NodeState::Quiet && is_unnoticed) => {
                dead.push(format!("Node {name} is down, with {brokers}."));
            }
            _ if is_unnoticed && all_fenced => {
                suspect
                    .push(format!("Node {name} may be down: there is no answer from {brokers}."));
            }
            _ => {}
        }
    }
    if !dead.is_empty() {
        let advice = "Bring it back. If it is gone for good, delete the Node, and replace or retire \
                      its brokers.";
        let message = format!("{} {advice}", [dead, suspect].concat().join(" "));
        return Some(ReadyState::stalled("NodeDown", message));
    }
    (!suspect.is_empty()).then(|| ReadyState::progressing("BrokerDown", suspect.join(" ")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::api::typed;

    fn judged(state: NodeState, answers: [bool; 2]) -> Option<ReadyState> {
        let hosted = |id, answers| {
            let state = if answers { Liveness::Answers } else { Liveness::Fenced };
            HostedBroker { id, pod_is_ready: true, state }
        };
        judge([("n2", state, &[hosted(1, answers[0]), hosted(3, answers[1])][..])].into_iter())
    }

    #[test]
    fn a_dead_node_is_named_with_all_its_brokers_from_first_to_last() {
        let Some(ReadyState::Progressing(first)) = judged(NodeState::Ready, [false; 2]) else {
            panic!("the node was not suspected");
        };
        assert_eq!(first.message, "Node n2 may be down: there is no answer from brokers 1, 3.");
        for state in [NodeState::Quiet, NodeState::NotReady, NodeState::Deleted] {
            let Some(ReadyState::Stalled(cause)) = judged(state, [false; 2]) else {
                panic!("{state:?} did not stall");
            };
            assert!(
                cause.reason == "NodeDown" && cause.message.contains("brokers 1, 3"),
                "{cause:?}"
            );
        }
    }

    #[test]
    fn a_late_lease_kills_no_node_whose_broker_answers_or_is_known_to_restart() {
        assert_eq!(judged(NodeState::Ready, [false, true]), None);
        assert_eq!(judged(NodeState::Quiet, [false, true]), None);
        let restarting = HostedBroker { id: 1, pod_is_ready: false, state: Liveness::Fenced };
        assert_eq!(judge([("n2", NodeState::Quiet, &[restarting][..])].into_iter()), None);
    }

    #[test]
    fn a_node_is_quiet_once_it_has_missed_a_renewal() {
        let node =
            |ready| typed(json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}));
        let spec = json!({"leaseDurationSeconds": 40, "renewTime": "1970-01-01T00:00:00.000000Z"});
        let lease = typed(json!({"spec": spec}));
        let at = |ready, second| {
            state(Some(&node(ready)), Some(&lease), Timestamp::from_second(second).unwrap())
        };
        assert_eq!(
            [at("True", 11), at("True", 14), at("Unknown", 0)],
            [NodeState::Ready, NodeState::Quiet, NodeState::NotReady]
        );
    }
}
