//! Decides what a KafkaCluster's status says, and when it is worth writing.

use std::time::Duration;

use evenkeel_crds::{
    BrokerStatus, KafkaCluster, KafkaClusterStatus,
    condition::{self, Condition, LEADERS_BALANCED, READY, REPLICAS_BALANCED},
};
use evenkeel_planner::{BrokerHealth, BrokerId, GRACE, Health};
use k8s_openapi::jiff::Timestamp;

use super::{
    facts::{Broker, ClaimState, View},
    names,
    pod_state::PodState,
};
use crate::conditions::{Cause, Conditions, Progress};

const FIGURES_WHILE_BUSY: Duration = Duration::from_secs(2);
const FIGURES_AT_REST: Duration = Duration::from_secs(120);

/// A fault that tends to pass is `Progressing`, as `doing`, for its first minute.
pub fn passing(age: Duration, doing: &str, fault: &str, message: String) -> Progress {
    if age < GRACE {
        Progress::Progressing(Cause::new(doing, message))
    } else {
        Progress::Stalled(Cause::new(fault, message))
    }
}

/// What keeps a broker that should run from being ready, if anything does.
pub fn broker_progress(
    cluster: &KafkaCluster,
    id: BrokerId,
    broker: &Broker,
    view: Option<&View>,
) -> Option<Progress> {
    let name = names::broker(cluster, id);
    let starting = |message| Progress::Progressing(Cause::new("Starting", message));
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
        PodState::Missing | PodState::Finished { .. } => starting(format!("Making pod {name}.")),
        PodState::Terminating { overdue } if overdue.is_zero() => Progress::Progressing(
            Cause::new("Restarting", format!("Waiting for pod {name} to stop.")),
        ),
        PodState::Terminating { overdue } => {
            let message = format!(
                "Pod {name} is not stopping, so its node may be down. If the node is gone for good, delete the Node."
            );
            passing(*overdue, "Restarting", "BrokerDown", message)
        }
        PodState::Unscheduled { age, why } => passing(
            *age,
            "Starting",
            "PodNotStarting",
            format!("Pod {name} has no node yet. {why}"),
        ),
        PodState::Failing { cause, .. } => Progress::Stalled(cause.clone()),
        PodState::Unready { broker_running: true, .. } if is_up => {
            Progress::Progressing(Cause::new(
                "CatchingUp",
                format!("Broker {id} is live, and pod {name} is not ready yet."),
            ))
        }
        PodState::Unready { age, broker_running } => {
            let fault = if *broker_running { "BrokerDown" } else { "PodNotStarting" };
            passing(
                *age,
                "Starting",
                fault,
                format!("Pod {name} is not ready; see `kubectl describe pod {name}`."),
            )
        }
    })
}

/// The first of the gravest findings; with none, the cluster is ready.
pub fn overall(findings: Vec<Progress>, ready: String) -> Progress {
    let gravity = |progress: &Progress| match progress {
        Progress::Stalled(_) => 0,
        Progress::Progressing(_) => 1,
        Progress::Held(_) => 2,
        Progress::Ready(_) => 3,
    };
    findings
        .into_iter()
        .min_by_key(gravity)
        .unwrap_or(Progress::Ready(Cause::new("Running", ready)))
}

/// All the conditions. Without `health`, those that depend on the brokers are `Unknown`.
pub fn conditions(
    cluster: &KafkaCluster,
    progress: &Progress,
    health: Option<&Health>,
    now: Timestamp,
) -> Vec<Condition> {
    let previous = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let unknown = Cause::new("ClusterUnreachable", "The brokers can't be asked.");
    Conditions::new(previous, cluster.metadata.generation, now)
        .progress(progress)
        .safety(health.map(|health| &health.safety), &unknown)
        .verdict(LEADERS_BALANCED, health.map(|health| &health.leaders_balanced), &unknown)
        .verdict(REPLICAS_BALANCED, health.map(|health| &health.replicas_balanced), &unknown)
        .build()
}

/// A broker's row: as the cluster describes it, or else as it last was.
pub fn row(cluster: &KafkaCluster, id: BrokerId, health: Option<&Health>) -> BrokerStatus {
    let last = cluster.status.iter().flat_map(|status| &status.brokers).find(|row| row.id == id);
    let last = last.cloned().unwrap_or(BrokerStatus { id, ..Default::default() });
    let figure = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
    let fresh = |broker: &BrokerHealth| BrokerStatus {
        id,
        rack: broker.rack.clone().or(last.rack.clone()),
        node: broker.node.clone().or(last.node.clone()),
        replicas: figure(broker.replicas as u64),
        leaders: figure(broker.leaders as u64),
        bytes: figure(broker.bytes),
        imbalance_percent: broker.imbalance_percent as i32,
    };
    health
        .and_then(|health| health.brokers.iter().find(|broker| broker.id == id))
        .map_or(last.clone(), fresh)
}

/// Changes of state are written at once, and figures that drift only now and then.
pub fn is_worth_writing(
    old: &KafkaClusterStatus,
    new: &KafkaClusterStatus,
    since_last: Duration,
) -> bool {
    let at_rest = condition::holding(&new.conditions, READY, new.observed_generation).is_some();
    let without_figures = |status: &KafkaClusterStatus| {
        let mut status = status.clone();
        status.conditions.iter_mut().for_each(|condition| condition.message.clear());
        for row in &mut status.brokers {
            row.bytes = 0;
            if !at_rest {
                (row.replicas, row.leaders, row.imbalance_percent) = (0, 0, 0);
            }
        }
        status
    };
    // The message of a fault names brokers and partitions, which must not lag by minutes.
    let is_reworded = old.conditions != new.conditions;
    let pause = if at_rest && !is_reworded { FIGURES_AT_REST } else { FIGURES_WHILE_BUSY };
    let is_due = since_last >= pause;
    old != new && (is_due || without_figures(old) != without_figures(new))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::facts::healthy;

    fn progress(pod: PodState, view: Option<&View>) -> Option<Progress> {
        broker_progress(
            &KafkaCluster::new("demo", Default::default()),
            0,
            &Broker { pod, ..Broker::ready() },
            view,
        )
    }

    #[test]
    fn a_pod_without_a_node_stalls_after_a_minute() {
        let after =
            |age| progress(PodState::Unscheduled { age, why: "no disk".into() }, None).unwrap();
        assert!(matches!(after(GRACE / 2), Progress::Progressing(_)));
        let message = "Pod demo-0 has no node yet. no disk";
        assert_eq!(after(GRACE), Progress::Stalled(Cause::new("PodNotStarting", message)));
    }

    #[test]
    fn catching_up_never_stalls_however_long_it_takes() {
        let pod = PodState::Unready { age: GRACE * 100, broker_running: true };
        assert!(matches!(
            progress(pod.clone(), Some(&healthy(1).1)),
            Some(Progress::Progressing(_))
        ));
        assert!(matches!(progress(pod, Some(&healthy(0).1)), Some(Progress::Stalled(_))));
    }

    #[test]
    fn a_ready_pod_is_not_enough_while_its_broker_is_fenced() {
        assert_eq!(progress(PodState::Ready, Some(&healthy(1).1)), None);
        assert!(progress(PodState::Ready, Some(&healthy(0).1)).is_some());
    }

    #[test]
    fn the_first_stall_is_reported_over_any_progress() {
        let cause = |reason| Cause::new(reason, "");
        let findings = vec![
            Progress::Progressing(cause("A")),
            Progress::Stalled(cause("B")),
            Progress::Stalled(cause("C")),
        ];
        assert_eq!(overall(findings, String::new()), Progress::Stalled(cause("B")));
    }

    #[test]
    fn growing_logs_alone_are_written_only_every_few_minutes() {
        let cluster = KafkaCluster::new("demo", Default::default());
        let conditions =
            conditions(&cluster, &overall(Vec::new(), String::new()), None, Timestamp::UNIX_EPOCH);
        let status = |bytes, leaders| KafkaClusterStatus {
            conditions: conditions.clone(),
            brokers: vec![BrokerStatus { bytes, leaders, ..Default::default() }],
            ..Default::default()
        };
        assert!(!is_worth_writing(&status(1, 1), &status(2, 1), FIGURES_AT_REST / 2));
        assert!(is_worth_writing(&status(1, 1), &status(2, 1), FIGURES_AT_REST));
        assert!(is_worth_writing(&status(1, 1), &status(1, 2), Duration::ZERO));
        assert!(!is_worth_writing(&status(1, 1), &status(1, 1), FIGURES_AT_REST));
    }
}
