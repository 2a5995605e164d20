//! Finds out whether the metadata quorum is lost, and recovers it once that is accepted.
//!
//! A mark on the survivor's claim drives the recovery, so the operator may die at any step: every
//! pod from before the mark is deleted, and only then are new ones made. The survivor's makes itself
//! the only voter.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Context as _;
use evenkeel_crds::LostQuorum;
use evenkeel_planner::{
    BrokerId, Observed,
    lost_quorum::{Finding, Standing, assess},
    pods::{ClaimState, PodState},
};
use futures::future::join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Config, ResourceExt};
use tokio::time::timeout;

use super::{
    api::ClusterApi,
    broker_pods::BrokerPods,
    expose::bracketed,
    loss::deleted_claims,
    names::{self, HTTP_PORT},
    objects::Objects,
    pass::ClusterPass,
    volumes,
};

const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// A recovery that has begun.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub survivor: BrokerId,
    /// The term of the survivor's last entry, which also tells this recovery from any other.
    pub term: String,
}

impl Recovery {
    pub fn of(objects: &Objects) -> Option<Self> {
        objects.claims.iter().find_map(|(&survivor, claim)| {
            Some(Self { survivor, term: claim.annotations().get(names::RECOVERY)?.clone() })
        })
    }

    /// The pods that must be gone before any is made.
    pub fn older_pods<'a>(&'a self, objects: &'a Objects) -> impl Iterator<Item = &'a Pod> {
        objects
            .pods
            .values()
            .filter(|pod| pod.annotations().get(names::RECOVERY) != Some(&self.term))
    }
}

/// The loss and the partitions that it takes along, if the quorum is lost.
pub async fn investigate(
    pass: &mut ClusterPass<'_>,
    pods: &BrokerPods,
) -> Option<(LostQuorum, Vec<String>)> {
    let asking = pods.objects.pods.keys().map(async |&id| Some((id, ask(pods, id, "").await?)));
    let answers: BTreeMap<_, _> = join_all(asking).await.into_iter().flatten().collect();
    let may_have_disk = pods.brokers.iter().filter(|(id, broker)| {
        let is_held = broker.claim == ClaimState::Present || broker.pod != PodState::Missing;
        is_held && !pods.objects.claims.get(id).is_some_and(volumes::is_unused)
    });
    let silent = may_have_disk.map(|(id, _)| *id).filter(|id| !answers.contains_key(id));
    match assess(&answers, &silent.collect::<BTreeSet<_>>()) {
        Finding::NotLost => None,
        Finding::Awaits(silent) => {
            let message = format!(
                "The disks of most voters are gone. Recovery needs an answer from {} on port \
                 {HTTP_PORT}, in case of newer metadata. If a volume is gone too, delete its claim \
                 and pod, and its Node if that is dead.",
                names::list_brokers(silent)
            );
            pass.findings.insert(0, crate::conditions::ReadyState::stalled("QuorumLost", message));
            None
        }
        Finding::Lost { survivor, voters, gone } => {
            let standing = ask(pods, survivor, &gone.iter().join(",")).await?;
            let (voters, lost_brokers) = (Vec::from_iter(voters), Vec::from_iter(gone));
            let (disk, term) = (standing.disk, standing.last?.0);
            Some((LostQuorum { voters, lost_brokers, survivor, disk, term }, standing.stranded))
        }
    }
}

async fn ask(pods: &BrokerPods, id: BrokerId, without: &str) -> Option<Standing> {
    let pod = pods.objects.pods.get(&id).filter(|_| pods.brokers[&id].pod.runs_broker())?;
    let host = bracketed(pod.status.as_ref()?.pod_ip.as_ref()?);
    let client = Client::try_from(Config::new(format!("http://{host}:{HTTP_PORT}").parse().ok()?));
    let request = axum::http::Request::get(format!("/quorum?without={without}")).body(Vec::new());
    timeout(ANSWER_WITHIN, client.ok()?.request(request.ok()?)).await.ok()?.ok()
}

/// Call it only on what this very pass has found.
pub async fn begin(
    api: ClusterApi<'_>,
    pods: &mut BrokerPods,
    lost: &LostQuorum,
) -> anyhow::Result<()> {
    anyhow::ensure!(deleted_claims(pods).is_none(), "a deleted claim, which would go with its pod");
    let claim = pods.objects.claims.get_mut(&lost.survivor).context("the survivor's claim")?;
    api.annotate(claim, names::RECOVERY, Some(&lost.term.to_string())).await?;
    let message =
        format!("Restarting every broker, with the metadata of broker {}.", lost.survivor);
    api.warn("RecoveringQuorum", &message);
    pods.invalidate();
    Ok(())
}

/// Takes the next step. It ends once the brokers are back, as only then do they know what is lost.
pub async fn advance(
    api: ClusterApi<'_>,
    pods: &mut BrokerPods,
    recovery: &Recovery,
    observed: Option<&Observed>,
) -> anyhow::Result<()> {
    let older = Vec::from_iter(recovery.older_pods(&pods.objects));
    for pod in older.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
        api.delete(*pod).await?;
    }
    let cannot_start = |id: &BrokerId| {
        matches!(pods.brokers[id].pod, PodState::Unscheduled { .. } | PodState::Failing { .. })
    };
    let is_over = match observed {
        _ if !older.is_empty() => false,
        Some(seen) => {
            pods.membership.staying.iter().all(|id| seen.snapshot.is_up(*id) || cannot_start(id))
        }
        // Its disk has been wiped too.
        None => ask(pods, recovery.survivor, "").await.is_some_and(|it| it.last.is_none()),
    };
    if let Some(claim) = pods.objects.claims.get_mut(&recovery.survivor).filter(|_| is_over) {
        api.annotate(claim, names::RECOVERY, None).await?;
    }
    pods.invalidate();
    Ok(())
}
