//! Reads what Kubernetes says of a broker's pod.

use std::time::Duration;

use evenkeel_crds::Config;
use evenkeel_planner::pods::PodState;
use k8s_openapi::{
    api::core::v1::{Container, ContainerStatus, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    names::{self, CONTAINER},
    security::Protection,
};

/// The broker's exit code when it refuses its settings.
const BAD_SETTINGS_EXIT_CODE: i32 = 2;
/// In the broker's last words when its disk keeps it from starting.
const BAD_DISK: &str = "cannot use the data directory";

/// An application with no probe is ready as it starts, so it counts only once it has stayed up this long.
const SETTLING: Duration = Duration::from_secs(10);

/// Where a pod is in its life.
pub fn of(pod: &Pod, now: Timestamp) -> PodState {
    let since = |time: Option<&Time>| {
        time.and_then(|time| now.duration_since(time.0).try_into().ok()).unwrap_or_default()
    };
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        return PodState::Terminating(since(Some(deadline)));
    }
    let age = since(pod.metadata.creation_timestamp.as_ref());
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    if matches!(phase, Some("Failed" | "Succeeded")) {
        return PodState::Finished(age);
    }
    if node_of(pod).is_none() {
        let why = condition(pod, "PodScheduled").and_then(|condition| condition.message.clone());
        return PodState::Unscheduled { age, why: why.unwrap_or_default() };
    }
    if condition(pod, "Ready").is_some_and(|condition| condition.status == "True") {
        let statuses = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        let uptime = |it: &ContainerStatus| {
            since(it.state.as_ref().and_then(|it| it.running.as_ref()?.started_at.as_ref()))
        };
        return match statuses.filter(|it| it.name != CONTAINER).map(uptime).min() {
            Some(age) if age < SETTLING => PodState::Unready { age, broker_running: true },
            _ => PodState::Ready,
        };
    }
    let broker_running =
        broker_status(pod).is_some_and(|it| it.state.iter().any(|it| it.running.is_some()));
    match containers(pod).find_map(|container| failure(&pod.name_any(), container)) {
        Some((reason, message)) => PodState::Failing { reason, message, broker_running },
        None => {
            // Not by `Ready`, which changes for a dead node too: its pod would seem to be starting.
            let changed =
                condition(pod, "ContainersReady").and_then(|it| it.last_transition_time.as_ref());
            PodState::Unready { age: changed.map_or(age, |time| since(Some(time))), broker_running }
        }
    }
}

/// The node that a pod is bound to.
pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// The broker's container, sidecar or not.
pub fn broker_container(pod: &Pod) -> Option<&Container> {
    let spec = pod.spec.as_ref()?;
    let mut all = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    all.find(|container| container.name == CONTAINER)
}

pub fn broker_args(pod: &Pod) -> &[String] {
    broker_container(pod).and_then(|container| container.args.as_deref()).unwrap_or_default()
}

/// How far TLS and logins are on in a pod.
pub fn protection_of(pod: &Pod) -> Protection {
    Protection::in_args(broker_args(pod))
}

/// The settings that a pod was made with.
pub fn config_of(pod: &Pod) -> Config {
    let annotation = pod.annotations().get(names::CONFIG);
    annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

pub fn broker_status(pod: &Pod) -> Option<&ContainerStatus> {
    containers(pod).find(|container| container.name == CONTAINER)
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter().flat_map(|s| [&s.init_container_statuses, &s.container_statuses]);
    lists.flatten().flatten()
}

/// The reason and the message, if a container can't start or keeps exiting.
fn failure(pod: &str, container: &ContainerStatus) -> Option<(&'static str, String)> {
    let (name, state) = (&container.name, container.state.as_ref()?);
    let waiting = state.waiting.as_ref();
    let exit = match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ContainerCreating" | "PodInitializing") => return None,
        Some("CrashLoopBackOff") => container.last_state.as_ref()?.terminated.as_ref()?,
        Some(reason) => {
            let detail = waiting.and_then(|waiting| waiting.message.as_deref()).unwrap_or_default();
            let message = format!(
                "Container {name} of pod {pod} can't start with image {}; correct the spec. {reason}: {detail}",
                container.image
            );
            return Some(("PodNotStarting", message));
        }
        None => state.terminated.as_ref().filter(|exit| exit.exit_code != 0)?,
    };
    let output = exit.message.as_deref().unwrap_or_default();
    let last_lines: Vec<_> =
        output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let said = last_lines[last_lines.len().saturating_sub(3)..].join(" ");
    if name == CONTAINER && last_lines.last().is_some_and(|line| line.contains(BAD_DISK)) {
        let message =
            format!("The broker in pod {pod} can't use its disk; repair or replace it. {said}");
        return Some(("DiskFailed", message));
    }
    if name == CONTAINER && exit.exit_code == BAD_SETTINGS_EXIT_CODE {
        let message =
            format!("The broker in pod {pod} refuses its settings; correct spec.config. {said}");
        return Some(("InvalidConfig", message));
    }
    // One exit is a restart. The kubelet tries again at once, and that usually works.
    (container.restart_count > 0).then(|| {
        let reason = exit.reason.as_deref().unwrap_or("Error");
        let message = format!(
            "Container {name} of pod {pod} keeps exiting ({reason}, code {}); see `kubectl logs {pod} -c {name}`. {said}",
            exit.exit_code
        );
        ("PodNotStarting", message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conditions::Cause;
    use serde_json::{Value, json};

    fn state(list: &str, mut container: Value) -> PodState {
        container["name"] = CONTAINER.into();
        let pod = json!({"metadata": {"name": "demo-0"}, "spec": {"nodeName": "n"}, "status": {list: [container]}});
        of(&serde_json::from_value(pod).unwrap(), Timestamp::UNIX_EPOCH)
    }

    fn cause(container: Value) -> Option<Cause> {
        match state("containerStatuses", container) {
            PodState::Failing { reason, message, .. } => Some(Cause::new(reason, message)),
            _ => None,
        }
    }

    #[test]
    fn a_missing_image_is_a_failure_and_a_slow_start_is_not() {
        let waiting =
            |reason| cause(json!({"image": "nope:1", "state": {"waiting": {"reason": reason}}}));
        assert_eq!(waiting("ContainerCreating"), None);
        let cause = waiting("ImagePullBackOff").unwrap();
        assert!(cause.reason == "PodNotStarting" && cause.message.contains("nope:1"));
    }

    #[test]
    fn refused_settings_are_reported_in_the_brokers_words() {
        let exit = json!({"exitCode": BAD_SETTINGS_EXIT_CODE, "message": "unknown setting lg.x\n"});
        let cause = cause(json!({"state": {"terminated": exit}})).unwrap();
        assert!(cause.reason == "InvalidConfig" && cause.message.ends_with("unknown setting lg.x"));
    }

    #[test]
    fn a_broker_that_exits_for_its_disk_is_a_failed_disk_at_once() {
        let exit =
            json!({"exitCode": 1, "message": format!("error: {BAD_DISK} /data: I/O error\n")});
        let cause = cause(json!({"state": {"terminated": exit}})).unwrap();
        assert!(cause.reason == "DiskFailed" && cause.message.ends_with("/data: I/O error"));
    }

    #[test]
    fn one_crash_is_a_restart_and_more_are_a_failure() {
        let crashed = |count| {
            cause(json!({"restartCount": count, "state": {"terminated": {"exitCode": 137}}}))
        };
        assert_eq!(crashed(0), None);
        assert_eq!(crashed(1).unwrap().reason, "PodNotStarting");
    }

    #[test]
    fn a_dead_nodes_pod_is_as_old_as_its_containers_say() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let conditions = json!([
            {"type": "Ready", "status": "False", "lastTransitionTime": Time(at(90))},
            {"type": "ContainersReady", "status": "True", "lastTransitionTime": Time(at(10))},
        ]);
        let pod = json!({"spec": {"nodeName": "n"}, "status": {"conditions": conditions}});
        let state = of(&serde_json::from_value(pod).unwrap(), at(100));
        assert!(matches!(state, PodState::Unready { age, .. } if age.as_secs() == 90), "{state:?}");
    }

    #[test]
    fn a_sidecar_broker_is_seen_to_run() {
        assert!(state("initContainerStatuses", json!({"state": {"running": {}}})).runs_broker());
    }
}
