//! Where a pod would rather run, and where a new broker's must.

use std::collections::BTreeSet;

use evenkeel_planner::BrokerId;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::template::PodTemplate;
use crate::{
    cluster::{api::typed, names},
    owned,
};

const NODE_LABEL: &str = "kubernetes.io/hostname";
/// Fewer nodes or racks than this tolerate no failure, so an autoscaler is asked for more.
const LEAST_DOMAINS: i32 = 3;

/// The pods of the brokers that stay, and of those that are lost. Until Kubernetes taints a dead
/// node, it would otherwise seem the one place that is free.
fn siblings(template: &PodTemplate) -> Value {
    let is_lost = |id| template.nodes.get(id).is_some_and(|it| template.lost_nodes.contains(it));
    let ids = template.leaving.iter().filter(|id| !is_lost(id));
    let ids = Vec::from_iter(ids.map(ToString::to_string));
    let others = json!([{"key": names::BROKER_LABEL, "operator": "NotIn", "values": ids}]);
    json!({
        "matchLabels": owned::labels(&template.cluster.name_any()),
        "matchExpressions": (!ids.is_empty()).then_some(others),
    })
}

/// Adds the preferences, which keep no pod from running.
pub fn prefer_spreading(spec: &mut PodSpec, template: &PodTemplate, id: BrokerId) {
    let siblings = siblings(template);
    spec.topology_spread_constraints = template.cluster.spec.effective_rack_label().map(|label| {
        typed(json!([{"topologyKey": label, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": siblings}]))
    });
    // Not a second spread constraint: the scheduler scores none on a node without a rack label.
    spec.affinity = typed(json!({
        "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{
            "weight": 100,
            "podAffinityTerm": {"topologyKey": NODE_LABEL, "labelSelector": siblings},
        }]},
        "nodeAffinity": away_from_others(template, id),
    }));
}

/// A preference against the other brokers' nodes. Pod anti-affinity alone can be outscored by an
/// idle node in a smaller zone. A lost broker's node counts twice, as it may still pass for ready.
fn away_from_others(template: &PodTemplate, id: BrokerId) -> Option<Value> {
    let stays = |other: &BrokerId| *other != id && !template.leaving.contains(other);
    let others = template.nodes.iter().filter(|(other, _)| stays(other)).map(|(_, node)| node);
    let term = |nodes: BTreeSet<&String>| {
        let fields = Vec::from_iter(nodes.into_iter().map(|node| not_on(node)));
        json!({"weight": 100, "preference": {"matchFields": fields}})
    };
    let avoided =
        [others.chain(&template.lost_nodes).collect(), BTreeSet::from_iter(&template.lost_nodes)];
    let terms: Vec<_> = avoided.into_iter().filter(|nodes| !nodes.is_empty()).map(term).collect();
    (!terms.is_empty()).then(|| json!({"preferredDuringSchedulingIgnoredDuringExecution": terms}))
}

/// Turns the preference into a demand, unless the pod's template has constraints of its own.
pub fn insist_on_spreading(pod: &mut Pod, template: &PodTemplate, rack_label: Option<&str>) {
    let cluster = template.cluster;
    let pool = cluster.pool(pod.labels().get(names::POOL_LABEL).map(String::as_str));
    let mut templates =
        pool.map(|it| &it.pod_template).into_iter().chain([&cluster.spec.pod_template]);
    if templates
        .any(|it| it.get("spec").is_some_and(|it| !it["topologySpreadConstraints"].is_null()))
    {
        return;
    }
    let over = |label| {
        typed(json!({
            "topologyKey": label,
            "maxSkew": 1,
            "minDomains": LEAST_DOMAINS,
            "whenUnsatisfiable": "DoNotSchedule",
            // Kubernetes taints a dead node, which then counts as no place at all.
            "nodeTaintsPolicy": "Honor",
            "labelSelector": siblings(template),
        }))
    };
    let labels = BTreeSet::from_iter(rack_label.into_iter().chain([NODE_LABEL]));
    pod.spec.get_or_insert_default().topology_spread_constraints =
        Some(labels.into_iter().map(over).collect());
    pod.annotations_mut().insert(names::SPREAD.to_owned(), "insists".to_owned());
}

/// A field's requirement takes one value only.
fn not_on(node: &str) -> Value {
    json!({"key": "metadata.name", "operator": "NotIn", "values": [node]})
}
