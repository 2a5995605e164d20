//! Raises the format level once that is due. The hour of health is kept in the status, so it outlasts
//! the operator.

use anyhow::Context as _;
use evenkeel_admin::{Admin, FormatLevels};
use evenkeel_crds::{Finalize, KafkaCluster, PendingUpgrade};
use evenkeel_planner::Observed;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::{objects::Objects, pass::ClusterPass, pod::digest, pod_state::broker_status};
use crate::conditions::whole_seconds;

const HEALTHY_FOR: SignedDuration = SignedDuration::from_hours(1);

/// What one pass has seen.
struct FormatFacts {
    /// `None` unless every live broker answered.
    levels: Option<FormatLevels>,
    /// Whether the pass found nothing amiss in what it could see.
    is_healthy: bool,
    /// Changes whenever a broker restarts, comes or goes.
    pods_digest: String,
}

/// Where the cluster stands, for its status.
#[derive(Default)]
pub struct FormatStatus {
    pub level: Option<i32>,
    pub pending: Option<PendingUpgrade>,
}

/// Any finding of the pass so far, such as a roll, counts as ill health.
pub async fn reconcile(
    pass: &mut ClusterPass<'_>,
    objects: &Objects,
    kafka: Option<(&Admin, &Observed)>,
) -> FormatStatus {
    let mut levels = None;
    if let Some((admin, _)) = kafka.filter(|(_, it)| it.silent.is_empty() && pass.failure.is_none())
    {
        let asked = admin.format_levels().await;
        levels = asked.inspect_err(|error| tracing::debug!(%error, "no format levels")).ok();
    }
    let is_healthy = pass.findings.is_empty() && kafka.is_none_or(|(_, it)| is_healthy(it));
    let restarts = |pod| broker_status(pod).map(|broker| broker.restart_count);
    let pods = objects.pods.values().map(|pod| json!([pod.uid(), restarts(pod)]));
    let facts = FormatFacts { levels, is_healthy, pods_digest: digest(&pods.collect()) };
    let (format, due) = decide(pass.api.cluster, facts, Timestamp::now());
    if let Some((level, (admin, _))) = due.zip(kafka)
        && pass.note(admin.finalize(level).await.context("raising the format level")).is_some()
    {
        let text = format!("Format level {level} is final. The brokers can't be rolled back now.");
        pass.api.event("UpgradeFinalized", &text);
        return FormatStatus { level: Some(level.into()), pending: None };
    }
    format
}

/// Returns the status, and the level to finalize now.
fn decide(
    cluster: &KafkaCluster,
    seen: FormatFacts,
    now: Timestamp,
) -> (FormatStatus, Option<i16>) {
    let status = cluster.status.as_ref();
    let before = status.and_then(|status| status.pending_upgrade.as_ref());
    let (level, next) = match seen.levels {
        Some(FormatLevels { finalized, supported }) => {
            (Some(finalized.into()), (supported > finalized).then_some(supported.into()))
        }
        None => (status.and_then(|it| it.format_level), before.map(|it| it.format_level)),
    };
    let Some(format_level) = next else { return (FormatStatus { level, pending: None }, None) };

    let healthy_since = before
        .filter(|it| it.format_level == format_level && it.pods_digest == seen.pods_digest)
        .and_then(|it| it.healthy_since.clone())
        .or(seen.levels.map(|_| whole_seconds(now)))
        .filter(|_| seen.is_healthy);
    let spec = &cluster.spec;
    let is_due = spec.upgrade.unwrap_or_default().finalize == Finalize::Auto
        && !spec.suspend
        && healthy_since.as_ref().is_some_and(|since| now.duration_since(since.0) >= HEALTHY_FOR);
    let pending = PendingUpgrade { format_level, healthy_since, pods_digest: seen.pods_digest };
    let due = seen.levels.filter(|_| is_due).map(|levels| levels.supported);
    (FormatStatus { level, pending: Some(pending) }, due)
}

/// Whether every broker is live, and every replica in sync but those that a move is adding.
fn is_healthy(observed: &Observed) -> bool {
    let snapshot = &observed.snapshot;
    observed.silent.is_empty()
        && snapshot.brokers.iter().all(|broker| !broker.down)
        && snapshot.partitions.iter().all(|partition| {
            partition.leader.is_some()
                && partition.out_of_sync.iter().all(|id| partition.adding.contains(id))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPGRADED: Option<FormatLevels> = Some(FormatLevels { finalized: 1, supported: 2 });

    /// A minute, the levels, whether all is well, and the pods.
    type Look = (i64, Option<FormatLevels>, bool, &'static str);

    /// The minute of the first finalization. Nothing but the status is carried between passes.
    fn finalized_at(spec: &str, looks: &[Look]) -> Option<i64> {
        let mut cluster = KafkaCluster::new("demo", evenkeel_crds::yaml::from_str(spec).unwrap());
        looks.iter().find_map(|&(minute, levels, is_healthy, pods)| {
            let seen = FormatFacts { levels, is_healthy, pods_digest: pods.to_owned() };
            let (format, due) =
                decide(&cluster, seen, Timestamp::from_second(60 * minute).unwrap());
            let status = cluster.status.get_or_insert_default();
            (status.format_level, status.pending_upgrade) = (format.level, format.pending);
            due.map(|_| minute)
        })
    }

    fn well(minute: i64) -> Look {
        (minute, UPGRADED, true, "a")
    }

    #[test]
    fn only_auto_finalizes_and_only_after_an_hour() {
        let looks = [0, 59, 60, 600].map(well);
        assert_eq!(finalized_at("{}", &looks), Some(60));
        assert_eq!(finalized_at("upgrade: {finalize: Manual}", &looks), None);
        assert_eq!(finalized_at("suspend: true", &looks), None);
    }

    #[test]
    fn a_fault_a_rollback_or_a_missed_restart_starts_the_hour_again() {
        let old_broker = Some(FormatLevels { finalized: 1, supported: 1 });
        for fault in [
            (30, UPGRADED, false, "a"),
            (30, None, false, "a"),
            (30, old_broker, true, "a"),
            (30, UPGRADED, true, "b"),
        ] {
            let looks = [well(0), fault, well(31), well(90), well(91)];
            assert_eq!(finalized_at("{}", &looks), Some(91), "{fault:?}");
        }
    }

    #[test]
    fn a_pass_that_reaches_no_broker_neither_finalizes_nor_starts_or_ends_the_hour() {
        let blind = |minute| (minute, None, true, "a");
        assert_eq!(finalized_at("{}", &[well(0), blind(60), well(61)]), Some(61));
        let looks = [(0, UPGRADED, false, "a"), blind(1), well(61), well(121)];
        assert_eq!(finalized_at("{}", &looks), Some(121));
    }
}
