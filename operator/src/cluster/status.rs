//! Builds a KafkaCluster's status, and writes it when that is worth it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use evenkeel_crds::{
    BrokerLoad, BrokerStatus, KafkaCluster, KafkaClusterStatus,
    condition::{self, BACKED_UP, LEADERS_BALANCED, READY, REPLICAS_BALANCED},
};
use evenkeel_planner::{
    BrokerHealth, BrokerId, Health, Observed, Verdict,
    healing::Phase,
    pods::{ClaimState, PodState},
};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    api::ClusterApi,
    broker_pods::BrokerPods,
    expose, names,
    pass::ClusterPass,
    security::{Protection, Security, TlsStep},
    volumes,
};
use crate::{
    conditions::{Cause, Conditions, ReadyState, describe_failure},
    owned,
};

const FIGURES_WHILE_BUSY: Duration = Duration::from_secs(2);
const FIGURES_AT_REST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct StatusWriter {
    written: Option<Instant>,
    failing_since: Option<Instant>,
}

impl StatusWriter {
    /// Adds the pass's findings as conditions, and returns whether the cluster is `Progressing`.
    /// Without `health`, the conditions that depend on the brokers are `Unknown`.
    pub async fn write(
        &mut self,
        pass: &mut ClusterPass<'_>,
        mut status: KafkaClusterStatus,
        health: Option<&Health>,
        backed_up: Option<Verdict>,
    ) -> anyhow::Result<bool> {
        let (api, cluster) = (pass.api, pass.api.cluster);
        self.failing_since.take_if(|_| pass.failure.is_none());
        if let Some(error) = &pass.failure {
            let age = self.failing_since.get_or_insert_with(Instant::now).elapsed();
            let message = format!("The operator keeps trying: {}", describe_failure(error));
            pass.findings.push(ReadyState::transient(age, "Retrying", "CallFailing", message));
        }
        let ready = match cluster.spec.attach {
            Some(_) => "The brokers answer.",
            None => "Every broker matches the spec, and is ready.",
        };
        let progress = overall(std::mem::take(&mut pass.findings), ready);
        let (old, generation) =
            (cluster.status.clone().unwrap_or_default(), cluster.metadata.generation);
        let unknown = Cause::new("ClusterUnreachable", "The brokers can't be asked.");
        status.observed_generation = generation;
        let conditions = Conditions::new(&old.conditions, generation, Timestamp::now())
            .progress(&progress)
            .safety(health.map(|health| &health.safety), &unknown)
            .verdict(LEADERS_BALANCED, health.map(|health| &health.leaders_balanced), &unknown)
            .verdict(REPLICAS_BALANCED, health.map(|health| &health.replicas_balanced), &unknown);
        let has_store = cluster.spec.tiered_storage.is_some() || status.tiered;
        status.conditions = match backed_up.is_some() || health.is_none() && has_store {
            true => conditions.verdict(BACKED_UP, backed_up.as_ref(), &unknown).build(),
            false => conditions.build(),
        };
        if is_worth_writing(&old, &status, self.written.map_or(Duration::MAX, |at| at.elapsed())) {
            api.context.write_status(cluster, &status).await?;
            self.written = Some(Instant::now());
            announce(api, &old, &status, &progress);
        }
        Ok(matches!(progress, ReadyState::Progressing(_)))
    }
}

/// Records an Event for what a newly written status has to tell.
fn announce(api: ClusterApi, old: &KafkaClusterStatus, new: &KafkaClusterStatus, now: &ReadyState) {
    if let Some(id) = old.cluster_id.as_ref().filter(|_| new.cluster_id != old.cluster_id) {
        let message = format!(
            "The brokers are no longer those of cluster {id}, and have none of its records."
        );
        api.warn("ClusterReplaced", &message);
    }
    let [before, backed_up] = [old, new].map(|it| condition::find(&it.conditions, BACKED_UP));
    if before.is_some_and(|it| it.status == "True")
        && let Some(fault) = backed_up.filter(|it| it.status == "False")
    {
        api.warn(&fault.reason, &fault.message);
    }
    let last = condition::find(&old.conditions, READY);
    match now {
        _ if last.is_some_and(|last| last.reason == now.cause().reason) => {}
        ReadyState::Stalled(cause) => api.warn(&cause.reason, &cause.message),
        ReadyState::Ready(cause) => api.event("Ready", &cause.message),
        ReadyState::Progressing(_) | ReadyState::Held(_) => {}
    }
}

/// The first of the most severe findings; with none, the cluster is ready.
fn overall(findings: Vec<ReadyState>, ready: &str) -> ReadyState {
    let rank = |progress: &ReadyState| match progress {
        ReadyState::Stalled(_) => 0,
        ReadyState::Progressing(_) => 1,
        ReadyState::Held(_) => 2,
        ReadyState::Ready(_) => 3,
    };
    match findings.into_iter().min_by_key(rank) {
        None => ReadyState::Ready(Cause::new("Running", ready)),
        Some(ReadyState::Ready(Cause { reason, message })) => {
            ReadyState::Ready(Cause::new(reason, format!("{ready} {message}")))
        }
        Some(finding) => finding,
    }
}

/// The status of a cluster that the operator runs, but for its conditions.
pub fn of_pods(api: ClusterApi, pods: &BrokerPods, health: Option<&Health>) -> KafkaClusterStatus {
    let cluster = api.cluster;
    // A broker with a row returns even without pod and claim, so a leaving one loses its row first.
    let listed = pods.brokers.iter().filter(|(id, broker)| {
        let is_gone = broker.claim == ClaimState::Missing && !pods.registered.contains(id);
        pods.membership.staying.contains(id) || !(is_gone || broker.is_stopping())
    });
    let brokers = listed
        .map(|(id, broker)| BrokerStatus { pool: broker.pool.clone(), ..row(cluster, *id, health) })
        .collect();
    let pools = BTreeSet::from_iter(pods.pools().map(|(_, pool)| pool));
    let ready = pods.brokers.values().filter(|broker| broker.pod == PodState::Ready).count();
    // The pod and claim of a rebuilt broker may stay for as long as its node is away.
    let rebuilt = pods.healing.brokers_in(&[Phase::Rebuilt]);
    let count = pods.brokers.keys().filter(|id| !rebuilt.contains(id)).count();
    let outside = Vec::from_iter(expose::bootstrap_addresses(cluster, &pods.objects));
    let takes_tls = Protection::least(&pods.protections).tls != TlsStep::Off;
    KafkaClusterStatus {
        external_bootstrap_servers: Some(outside.join(",")).filter(|list| !list.is_empty()),
        ca_certificate: pods.credentials.trust.clone().filter(|_| takes_tls),
        users: pods.credentials.users(cluster).into_iter().collect(),
        bootstrap_servers: Some(names::bootstrap_address(cluster, api.domain())),
        cluster_id: pods.cluster_id(cluster),
        auth: pods.security.map(Security::auth),
        tls: pods.security.map(|security| security.tls),
        image: Some(pods.pinned_image(api)),
        dynamic_config: pods.dynamic.keys(cluster).into_iter().collect(),
        storage_size: volumes::granted_size(&pods.objects).map(str::to_owned),
        broker_count: Some(count as i32),
        ready_brokers: Some(format!("{ready}/{count}")),
        selector: Some(owned::selector(&cluster.name_any())),
        pools: pools.into_iter().filter_map(|name| cluster.pool(name).cloned()).collect(),
        brokers,
        ..Default::default()
    }
}

/// The brokers of a cluster that runs elsewhere, as last seen.
pub fn of_attached(
    cluster: &KafkaCluster,
    observed: Option<&Observed>,
    health: Option<&Health>,
) -> KafkaClusterStatus {
    let mut status = cluster.status.clone().unwrap_or_default();
    status.bootstrap_servers =
        cluster.spec.attach.as_ref().map(|attach| attach.bootstrap_servers.clone());
    if let Some(observed) = observed {
        let brokers = &observed.snapshot.brokers;
        let live = brokers.iter().filter(|broker| !broker.down).count();
        status.cluster_id = observed.cluster_id.clone();
        status.service = observed.capabilities.service.map(|service| service.to_string());
        status.capabilities = observed.capabilities.status();
        status.broker_count = Some(brokers.len() as i32);
        status.ready_brokers = Some(format!("{live}/{}", brokers.len()));
        status.brokers = brokers.iter().map(|broker| row(cluster, broker.id, health)).collect();
    }
    status
}

/// A broker's row: as the cluster describes it, or else as it last was.
fn row(cluster: &KafkaCluster, id: BrokerId, health: Option<&Health>) -> BrokerStatus {
    let last = cluster.status.iter().flat_map(|status| &status.brokers).find(|row| row.id == id);
    let last = last.cloned().unwrap_or(BrokerStatus { id, ..Default::default() });
    let fresh = |broker: &BrokerHealth| BrokerStatus {
        id,
        rack: broker.rack.clone().or(last.rack.clone()),
        node: broker.node.clone().or(last.node.clone()),
        pool: None,
        load: broker.holding.into(),
        imbalance_percent: broker.imbalance_percent as i32,
    };
    let seen = health.and_then(|health| health.brokers.iter().find(|broker| broker.id == id));
    seen.map_or(last.clone(), fresh)
}

/// Changes of state are written at once, and figures that drift only now and then.
fn is_worth_writing(
    old: &KafkaClusterStatus,
    new: &KafkaClusterStatus,
    since_last: Duration,
) -> bool {
    let at_rest = condition::holding(&new.conditions, READY, new.observed_generation).is_some();
    let without_figures = |status: &KafkaClusterStatus| {
        let mut status = status.clone();
        status.conditions.iter_mut().for_each(|condition| condition.message.clear());
        status.last_backup_time.iter_mut().for_each(|time| time.0 = Timestamp::UNIX_EPOCH);
        for row in &mut status.brokers {
            let BrokerLoad { replicas, leaders, .. } = std::mem::take(&mut row.load);
            match at_rest {
                true => (row.load.replicas, row.load.leaders) = (replicas, leaders),
                false => row.imbalance_percent = 0,
            }
        }
        status
    };
    // The message of a fault names brokers and partitions, which must not lag by minutes.
    let is_reworded = old.conditions != new.conditions;
    let has_new_backup = old.last_backup_time != new.last_backup_time;
    let pause = if at_rest && !is_reworded && !has_new_backup {
        FIGURES_AT_REST
    } else {
        FIGURES_WHILE_BUSY
    };
    let is_due = since_last >= pause;
    old != new && (is_due || without_figures(old) != without_figures(new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stall_is_reported_over_any_progress() {
        let cause = |reason| Cause::new(reason, "");
        let findings = vec![
            ReadyState::Progressing(cause("A")),
            ReadyState::Stalled(cause("B")),
            ReadyState::Stalled(cause("C")),
        ];
        assert_eq!(overall(findings, ""), ReadyState::Stalled(cause("B")));
    }

    #[test]
    fn growing_logs_alone_are_written_only_every_few_minutes() {
        let ready = overall(Vec::new(), "");
        let conditions = Conditions::new(&[], None, Timestamp::UNIX_EPOCH).progress(&ready).build();
        let status = |bytes, leaders| KafkaClusterStatus {
            conditions: conditions.clone(),
            brokers: vec![BrokerStatus {
                load: BrokerLoad { bytes, leaders, ..Default::default() },
                ..Default::default()
            }],
            ..Default::default()
        };
        assert!(!is_worth_writing(&status(1, 1), &status(2, 1), FIGURES_AT_REST / 2));
        assert!(is_worth_writing(&status(1, 1), &status(2, 1), FIGURES_AT_REST));
        assert!(is_worth_writing(&status(1, 1), &status(1, 2), Duration::ZERO));
        assert!(!is_worth_writing(&status(1, 1), &status(1, 1), FIGURES_AT_REST));
    }
}
