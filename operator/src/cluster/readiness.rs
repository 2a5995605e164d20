//! Says what keeps each broker from being ready.

use std::time::Duration;

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{
    BrokerId,
    pods::{ClaimState, Instance, PodState, View},
};

use super::{broker_pods::BrokerPods, names};
use crate::conditions::ReadyState;

/// How long a cloud may take to add a node, attach a volume and pull an image.
const PROVISIONING: Duration = Duration::from_secs(300);

/// A finding for each broker that is not ready. A leaving one matters only if it won't stop, and
/// healing has not given it up.
pub fn unready(cluster: &KafkaCluster, pods: &BrokerPods, view: Option<&View>) -> Vec<ReadyState> {
    let given_up = pods.healing.given_up();
    let matter = pods.brokers.iter().filter(|(id, broker)| {
        let is_stuck = matches!(broker.pod, PodState::Terminating(overdue) if !overdue.is_zero());
        pods.membership.staying.contains(id)
            || (is_stuck && broker.is_stopping() && !given_up.contains(id))
    });
    let progress =
        |(id, broker): (&BrokerId, _)| of(&names::broker(cluster, *id), *id, broker, view);
    matter.filter_map(progress).collect()
}

/// Whether a broker waits for its node, volume or image, and has time left.
pub fn is_provisioning(pods: &BrokerPods) -> bool {
    pods.membership.staying.iter().any(|id| match pods.brokers[id].pod {
        PodState::Unscheduled { age, .. } | PodState::Unready { age, broker_running: false } => {
            age < PROVISIONING
        }
        _ => false,
    })
}

/// `name` is that of the broker's pod and claim.
fn of(name: &str, id: BrokerId, broker: &Instance, view: Option<&View>) -> Option<ReadyState> {
    let starting = |message| ReadyState::progressing("Starting", message);
    let slow = |age, fault, message| ReadyState::transient(age, "Starting", fault, message);
    let provisioning = |age, message| {
        ReadyState::transient_for(PROVISIONING, age, "Starting", "PodNotStarting", message)
    };
    let is_up = view.is_some_and(|view| view.is_up(id));
    Some(match &broker.pod {
        // A ready pod whose broker is fenced is about to turn unready, or to be heard from again.
        PodState::Ready if view.is_some() && !is_up => {
            starting(format!("Waiting for broker {id} to be seen live."))
        }
        PodState::Ready => return None,
        PodState::Missing if broker.claim == ClaimState::Terminating => {
            starting(format!("Waiting for the old claim {name} to go."))
        }
        PodState::Missing | PodState::Finished(_) => starting(format!("Making pod {name}.")),
        PodState::Terminating(overdue) if overdue.is_zero() => {
            ReadyState::progressing("Restarting", format!("Waiting for pod {name} to stop."))
        }
        PodState::Terminating(overdue) => {
            let message = format!(
                "Pod {name} is not stopping, so its node may be down. If the node is gone for good, delete the Node."
            );
            ReadyState::transient(*overdue, "Restarting", "BrokerDown", message)
        }
        // No node mends that: its class is missing, or makes no volume.
        PodState::Unscheduled { age, why }
            if why.contains("unbound immediate PersistentVolumeClaims") =>
        {
            let message = format!(
                "Claim {name} has no volume. Check storage.storageClassName, and see `kubectl describe pvc {name}`."
            );
            slow(*age, "PodNotStarting", message)
        }
        PodState::Unscheduled { age, why } => {
            provisioning(*age, format!("Pod {name} has no node yet. {why}"))
        }
        PodState::Failing { reason, message, .. } => ReadyState::stalled(reason, message),
        PodState::Unready { broker_running: true, .. } if is_up => {
            let message = format!("Broker {id} is live, and pod {name} is not ready yet.");
            ReadyState::progressing("CatchingUp", message)
        }
        PodState::Unready { age, broker_running } => {
            let message = format!("Pod {name} is not ready; see `kubectl describe pod {name}`.");
            match broker_running {
                true => slow(*age, "BrokerDown", message),
                false => provisioning(*age, message),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use evenkeel_planner::{Broker, GRACE, Observed};

    use super::*;

    fn view(is_up: bool) -> View {
        let mut observed = Observed::default();
        observed.snapshot.brokers.push(Broker { down: !is_up, ..Broker::default() });
        View::of(&observed)
    }

    fn progress(pod: PodState, view: Option<&View>) -> Option<ReadyState> {
        of("demo-0", 0, &Instance { pod, ..Instance::default() }, view)
    }

    #[test]
    fn a_new_node_may_take_minutes_and_a_missing_class_may_not() {
        let after = |age, why: &str| progress(PodState::Unscheduled { age, why: why.into() }, None);
        assert!(matches!(after(GRACE * 2, "no disk"), Some(ReadyState::Progressing(_))));
        let message = "Pod demo-0 has no node yet. no disk";
        assert_eq!(
            after(PROVISIONING, "no disk"),
            Some(ReadyState::stalled("PodNotStarting", message))
        );
        let unbound = after(GRACE, "pod has unbound immediate PersistentVolumeClaims");
        assert!(matches!(unbound, Some(ReadyState::Stalled(_))));
    }

    #[test]
    fn catching_up_never_stalls_however_long_it_takes() {
        let pod = PodState::Unready { age: GRACE * 100, broker_running: true };
        assert!(matches!(
            progress(pod.clone(), Some(&view(true))),
            Some(ReadyState::Progressing(_))
        ));
        assert!(matches!(progress(pod, Some(&view(false))), Some(ReadyState::Stalled(_))));
    }

    #[test]
    fn a_ready_pod_is_not_enough_while_its_broker_is_fenced() {
        assert_eq!(progress(PodState::Ready, Some(&view(true))), None);
        assert!(progress(PodState::Ready, Some(&view(false))).is_some());
    }
}
