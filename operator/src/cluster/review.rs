//! The part of a pass that looks at the cluster's data as a whole: what is lost, and its format level.

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::KafkaClusterStatus;
use evenkeel_planner::Observed;
use k8s_openapi::jiff::Timestamp;

use super::{
    Pass,
    finalize::{self, Format, Situation},
    fleet::Fleet,
    loss::{self, Found, Loss},
};

/// What it has for the status.
#[derive(Default)]
pub struct Review {
    loss: Loss,
    format: Format,
}

impl Review {
    pub fn add_to(&self, status: &mut KafkaClusterStatus) {
        status.data_loss = self.loss.status();
        status.cluster_id.take_if(|_| self.loss.starts_afresh());
        status.format_level = self.format.level;
        status.pending_upgrade.clone_from(&self.format.pending);
    }
}

/// Reports what is lost or about to be, ahead of any other finding, and acts on an acceptance.
pub(super) async fn losses(
    pass: &mut Pass<'_>,
    fleet: &mut Fleet,
    kafka: Option<(&Admin, &Observed)>,
) {
    let Pass { context, cluster, .. } = *pass;
    let found = match (fleet.lost_cluster(cluster).filter(|_| pass.has_fleet()), kafka) {
        (Some(id), _) => Found::NoClaims(id.to_owned()),
        (None, Some((admin, observed))) => Found::ask(admin, observed).await,
        (None, None) => Found::Unknown,
    };
    let loss = Loss::decide(cluster, &found, rand::random());
    let mut obstacle = None;
    if let (Loss::Accepted(_), Some((admin, _))) = (&loss, kafka) {
        obstacle = found.recover(admin).await.err().map(|error| format!("{error:#}"));
    }
    if loss.starts_afresh() {
        fleet.invalidate();
    }
    loss.announce_end(&context.events, cluster);

    let mut at_risk = fleet.membership.staying.clone();
    at_risk.retain(|id| fleet.brokers.get(id).is_some_and(|it| it.pod_holds_deleted_claim()));
    let findings =
        loss.progress(cluster, obstacle).into_iter().chain(loss::deleted_claims(at_risk));
    pass.findings.splice(..0, findings);
    pass.review.loss = loss;
}

/// Raises the format level once that is due. Any finding so far, such as a roll, is ill health.
pub(super) async fn format(pass: &mut Pass<'_>, fleet: &Fleet, kafka: Option<(&Admin, &Observed)>) {
    let Pass { context, cluster, .. } = *pass;
    let levels = match kafka.filter(|(_, seen)| seen.silent.is_empty() && pass.failure.is_none()) {
        Some((admin, _)) => {
            let levels = admin.format_levels().await;
            levels.inspect_err(|error| tracing::debug!(%error, "no format levels")).ok()
        }
        None => None,
    };
    let situation = Situation {
        levels,
        is_healthy: pass.findings.is_empty()
            && kafka.is_none_or(|(_, observed)| finalize::is_healthy(observed)),
        pods_digest: finalize::pods_digest(fleet.objects.pods.values()),
    };
    let (format, due) = finalize::decide(cluster, situation, Timestamp::now());
    pass.review.format = format;
    if let Some((level, (admin, _))) = due.zip(kafka)
        && pass.note(admin.finalize(level).await.context("raising the format level")).is_some()
    {
        let message =
            format!("Format level {level} is final. The brokers can't be rolled back now.");
        context.events.normal(cluster, "UpgradeFinalized", &message);
        pass.review.format = Format { level: Some(level.into()), pending: None };
    }
}
