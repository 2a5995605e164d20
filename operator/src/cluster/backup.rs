//! Reports on the object store: whether it works, how old the backup is, and how far a restore is.

use std::time::{Duration, Instant};

use evenkeel_admin::Admin;
use evenkeel_crds::KafkaClusterStatus;
use evenkeel_planner::{
    Observed, REMOTE_SEGMENTS_TOPIC, Verdict,
    backups::{delay, judge, store_error},
};
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::pass::ClusterPass;
use crate::conditions::{ReadyState, whole_seconds};

/// Longer than brokers take to notice that a roll has given the last of them the store.
const STALLED_AFTER: Duration = Duration::from_secs(10);
/// Brokers that have not formed a cluster yet don't answer.
const RESTORE_ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// What a pass makes of brokers that are being restored, and so are not ready.
const EFFECTS_OF_A_RESTORE: [&str; 4] =
    ["Starting", "BrokerDown", "Connecting", "ClusterUnreachable"];

#[derive(Default)]
pub struct Backups {
    failing_since: Option<Instant>,
}

impl Backups {
    /// Completes `status`, and judges `BackedUp` if the brokers answered, and have or need a store.
    pub fn report(
        &mut self,
        pass: &mut ClusterPass<'_>,
        observed: Option<&Observed>,
        status: &mut KafkaClusterStatus,
    ) -> Option<Verdict> {
        let cluster = pass.api.cluster;
        let last = cluster.status.as_ref().filter(|last| last.cluster_id == status.cluster_id);
        (status.tiered, status.last_backup_time) =
            last.map(|last| (last.tiered, last.last_backup_time.clone())).unwrap_or_default();
        let Observed { snapshot, remote, .. } = observed?;
        status.tiered |= !snapshot.topic_range(REMOTE_SEGMENTS_TOPIC).is_empty();
        let newest = remote.values().filter_map(|it| it.backup_ms).max();
        let newest = newest.and_then(|ms| Timestamp::from_millisecond(ms).ok()).map(whole_seconds);
        status.last_backup_time = newest.or(status.last_backup_time.take());
        if cluster.spec.tiered_storage.is_none() && remote.is_empty() {
            return None;
        }
        // A store that has never worked is a fault of the spec. One that fails later stops nothing.
        let is_unproven = status.last_backup_time.is_none() && pass.findings.is_empty();
        let error = store_error(remote).filter(|_| is_unproven);
        let age = self.failing_for(error.is_some());
        pass.findings.extend(error.map(|message| {
            ReadyState::transient_for(STALLED_AFTER, age, "CheckingStore", "StoreFailing", message)
        }));
        let since =
            |time: Timestamp| Timestamp::now().duration_since(time).try_into().unwrap_or_default();
        Some(judge(remote, status.last_backup_time.as_ref().map(|time| since(time.0))))
    }

    /// Says how far a restore is, in place of all that is due to it.
    pub async fn report_restore(&mut self, pass: &mut ClusterPass<'_>, admin: &Admin) {
        let Ok(Ok(remote)) = timeout(RESTORE_ANSWER_LIMIT, admin.remote_status()).await else {
            return;
        };
        // Only the broker that copies has a count, which makes its text the longest.
        let steps = remote.values().filter_map(|it| it.restore.as_ref());
        let Some(step) = steps.max_by_key(|step| step.len()) else { return };
        pass.findings.retain(|it| !EFFECTS_OF_A_RESTORE.contains(&it.cause().reason.as_str()));
        let error = store_error(&remote).or_else(|| delay(&remote));
        let age = self.failing_for(error.is_some());
        let message = format!("The brokers are {step}. {}", error.unwrap_or_default());
        let message = message.trim_end().to_owned();
        pass.findings.push(ReadyState::transient_for(
            STALLED_AFTER,
            age,
            "Restoring",
            "RestoreFailing",
            message,
        ));
    }

    fn failing_for(&mut self, is_failing: bool) -> Duration {
        self.failing_since = is_failing.then(|| self.failing_since.unwrap_or_else(Instant::now));
        self.failing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}
