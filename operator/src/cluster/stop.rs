//! Carries out `spec.stopped`.

use evenkeel_planner::pods::PodState;

use super::{broker_pods::BrokerPods, loss::deleted_claims, names, pass::ClusterPass};
use crate::conditions::{Cause, ReadyState};

/// Deletes all pods at once. One by one, the last broker would be left as the only one in sync.
pub async fn reconcile(pass: &mut ClusterPass<'_>, pods: &mut BrokerPods) {
    // Such a claim would go with its pod.
    if let Some(obstacle) = deleted_claims(pods) {
        return pass.findings.push(obstacle);
    }
    let present = pods.brokers.iter().filter(|(_, broker)| broker.pod.is_present());
    let present = Vec::from_iter(present.filter_map(|(id, _)| pods.objects.pods.get(id)));
    if !present.is_empty() {
        pass.api.event("Stopping", "Deleting every broker's pod, as spec.stopped is true.");
        for pod in present {
            pass.note(pass.api.delete(pod).await);
        }
        pods.invalidate();
    }
    let left = pods.brokers.iter().filter(|(_, broker)| broker.pod != PodState::Missing);
    let overdue =
        |pod: &PodState| if let PodState::Terminating(time) = pod { Some(*time) } else { None };
    let longest = left.clone().filter_map(|(_, broker)| overdue(&broker.pod)).max();
    let left = Vec::from_iter(left.map(|(id, _)| *id));
    pass.findings.push(match left.is_empty() {
        true => {
            ReadyState::Held(Cause::new("Stopped", "spec.stopped is true, and no broker runs."))
        }
        false => {
            let message = format!("Waiting for {} to stop.", names::list_brokers(left));
            ReadyState::transient(longest.unwrap_or_default(), "Stopping", "BrokerDown", message)
        }
    });
}
