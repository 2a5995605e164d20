//! Reads what Kubernetes says of a broker's pod.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::names::CONTAINER;
use crate::conditions::Cause;

/// The broker's exit code when it refuses its settings.
const BAD_SETTINGS_EXIT_CODE: i32 = 2;
/// In the broker's last words when its disk keeps it from starting.
const BAD_DISK: &str = "cannot use the data directory";

/// Where a pod is in its life.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PodState {
    #[default]
    Missing,
    /// It has been deleted; `overdue` is the time since its grace period ended.
    Terminating {
        overdue: Duration,
    },
    /// It was evicted by its node or has ended, and will not run again.
    Finished {
        age: Duration,
    },
    /// No node has been found for it.
    Unscheduled {
        age: Duration,
        why: String,
    },
    /// A container can't start, or keeps exiting.
    Failing {
        cause: Cause,
        broker_running: bool,
    },
    /// It is starting or catching up, or its node has gone quiet.
    Unready {
        age: Duration,
        broker_running: bool,
    },
    Ready,
}

impl PodState {
    pub fn of(pod: &Pod, now: Timestamp) -> Self {
        let since = |time: Option<&Time>| {
            time.and_then(|time| now.duration_since(time.0).try_into().ok()).unwrap_or_default()
        };
        if let Some(deadline) = &pod.metadata.deletion_timestamp {
            return Self::Terminating { overdue: since(Some(deadline)) };
        }
        let age = since(pod.metadata.creation_timestamp.as_ref());
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        if matches!(phase, Some("Failed" | "Succeeded")) {
            return Self::Finished { age };
        }
        if node_of(pod).is_none() {
            let why =
                condition(pod, "PodScheduled").and_then(|condition| condition.message.clone());
            return Self::Unscheduled { age, why: why.unwrap_or_default() };
        }
        let ready = condition(pod, "Ready");
        if ready.is_some_and(|condition| condition.status == "True") {
            return Self::Ready;
        }
        let broker_running = containers(pod).any(|container| {
            container.name == CONTAINER
                && container.state.as_ref().is_some_and(|state| state.running.is_some())
        });
        match containers(pod).find_map(|container| failure(&pod.name_any(), container)) {
            Some(cause) => Self::Failing { cause, broker_running },
            None => {
                let changed = ready.and_then(|condition| condition.last_transition_time.as_ref());
                Self::Unready { age: changed.map_or(age, |time| since(Some(time))), broker_running }
            }
        }
    }

    /// Whether there is a pod that has not been deleted.
    pub fn is_present(&self) -> bool {
        !matches!(self, Self::Missing | Self::Terminating { .. })
    }

    /// Whether, as far as Kubernetes knows, a broker runs in a pod that is to stay.
    pub fn runs_broker(&self) -> bool {
        matches!(
            self,
            Self::Ready
                | Self::Failing { broker_running: true, .. }
                | Self::Unready { broker_running: true, .. }
        )
    }
}

/// The node that a pod is bound to.
pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// Whether the broker is ready, though an application beside it may not be.
pub fn has_ready_broker(pod: &Pod) -> bool {
    containers(pod).any(|container| container.name == CONTAINER && container.ready)
}

/// The statuses of all its containers.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter().flat_map(|s| [&s.init_container_statuses, &s.container_statuses]);
    lists.flatten().flatten()
}

fn failure(pod: &str, container: &ContainerStatus) -> Option<Cause> {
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
            return Some(Cause::new("PodNotStarting", message));
        }
        None => state.terminated.as_ref().filter(|exit| exit.exit_code != 0)?,
    };
    let output = exit.message.as_deref().unwrap_or_default();
    let last_lines: Vec<_> =
        output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let said = last_lines[last_lines.len().saturating_sub(3)..].join(" ");
    if name == CONTAINER && last_lines.last().is_some_and(|line| line.contains(BAD_DISK)) {
        let message =
            format!("The broker in pod {pod} can't use its disk; mend or replace it. {said}");
        return Some(Cause::new("DiskFailed", message));
    }
    if name == CONTAINER && exit.exit_code == BAD_SETTINGS_EXIT_CODE {
        let message =
            format!("The broker in pod {pod} refuses its settings; correct spec.config. {said}");
        return Some(Cause::new("InvalidConfig", message));
    }
    // One exit is a restart. The kubelet tries again at once, and that usually works.
    (container.restart_count > 0).then(|| {
        let reason = exit.reason.as_deref().unwrap_or("Error");
        let message = format!(
            "Container {name} of pod {pod} keeps exiting ({reason}, code {}); see `kubectl logs {pod} -c {name}`. {said}",
            exit.exit_code
        );
        Cause::new("PodNotStarting", message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn state(list: &str, mut container: Value) -> PodState {
        container["name"] = CONTAINER.into();
        let pod = json!({"metadata": {"name": "demo-0"}, "spec": {"nodeName": "n"}, "status": {list: [container]}});
        PodState::of(&serde_json::from_value(pod).unwrap(), Timestamp::UNIX_EPOCH)
    }

    fn cause(container: Value) -> Option<Cause> {
        match state("containerStatuses", container) {
            PodState::Failing { cause, .. } => Some(cause),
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
    fn a_sidecar_broker_is_seen_to_run() {
        assert!(state("initContainerStatuses", json!({"state": {"running": {}}})).runs_broker());
    }
}
