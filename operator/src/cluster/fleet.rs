//! The pods of a cluster that the operator runs: keeps them made, and knows what state they are in.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use evenkeel_crds::{KafkaCluster, KafkaClusterStatus};
use evenkeel_planner::{BrokerId, Health};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    config::{self, DynamicConfig},
    facts::{Brokers, ClaimState, Leaving, View},
    membership::{self, Membership},
    names::{self, INTERNAL_PORT},
    objects::{Kubernetes, Objects, requested_size},
    pod::{self, Blueprint},
    pod_state::PodState,
    provision::Provision,
    status,
};
use crate::{conditions::Progress, context::Context, owned};

/// Secrets, ConfigMaps and the budget are not watched, so all is read again this often.
const REREAD_AT_REST: Duration = Duration::from_secs(30);
const REREAD_WHILE_BLOCKED: Duration = Duration::from_secs(2);

/// What is remembered between passes. All of it can be rebuilt, so the operator may die at any time.
#[derive(Default)]
pub struct Fleet {
    pub objects: Objects,
    pub brokers: Brokers,
    pub membership: Membership,
    /// What Kubernetes refused when things were last made.
    pub obstacles: Vec<Progress>,
    pub dynamic: DynamicConfig,
    /// The brokers that the cluster last knew, dead or alive.
    pub registered: BTreeSet<BrokerId>,
    /// When `objects` were read and completed, and for which generation.
    current: Option<(Instant, Option<i64>)>,
    secret: Option<String>,
}

impl Fleet {
    /// Has the next pass read the objects again.
    pub fn invalidate(&mut self) {
        self.current = None;
    }

    /// Whether the objects were read and completed lately, for this generation.
    pub fn is_current(&self, cluster: &KafkaCluster) -> bool {
        let lifetime =
            if self.obstacles.is_empty() { REREAD_AT_REST } else { REREAD_WHILE_BLOCKED };
        self.current.is_some_and(|(at, generation)| {
            generation == cluster.metadata.generation && at.elapsed() < lifetime
        })
    }

    /// Makes what [`Self::read`] has just found missing.
    pub async fn provide(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
    ) -> anyhow::Result<()> {
        let kubernetes = Kubernetes { client: &context.client, cluster };
        let mut provision =
            Provision { kubernetes, events: &context.events, obstacles: Vec::new() };
        if provision.shared(&mut self.objects, self.secret.as_deref()).await? {
            self.secret = self.objects.secret_text();
            let blueprint = self.blueprint(context, cluster);
            provision
                .brokers(&mut self.objects, &self.brokers, &self.membership, &blueprint)
                .await?;
        }
        self.obstacles = provision.obstacles;
        self.survey(cluster);
        self.current = Some((Instant::now(), cluster.metadata.generation));
        Ok(())
    }

    /// Reads the objects.
    pub async fn read(&mut self, context: &Context, cluster: &KafkaCluster) -> anyhow::Result<()> {
        self.invalidate();
        self.objects = Objects::read(Kubernetes { client: &context.client, cluster }).await?;
        self.secret = self.objects.secret_text().or(self.secret.take());
        self.survey(cluster);
        Ok(())
    }

    /// Works out `brokers` and `membership` from the objects as last read or written.
    pub fn survey(&mut self, cluster: &KafkaCluster) {
        self.brokers = self.objects.brokers(cluster, Timestamp::now());
        // One that has lost its claim and its row can still be retired.
        for id in cluster.spec.retire.iter().filter(|id| self.registered.contains(id)) {
            self.brokers.entry(*id).or_default();
        }
        let wanted = cluster.spec.brokers.unwrap_or_default().unsigned_abs() as usize;
        self.membership = membership::decide(&self.brokers, wanted, &cluster.spec.retire);
        for id in &self.membership.staying {
            self.brokers.entry(*id).or_default();
        }
    }

    /// The brokers' internal addresses and the secret that they know, or why there is no use asking.
    pub fn access(
        &self,
        context: &Context,
        cluster: &KafkaCluster,
    ) -> Result<(Vec<String>, String), String> {
        let formed = self.objects.cluster_id().is_some();
        let may_answer = |pod: &PodState| *pod == PodState::Ready || (formed && pod.runs_broker());
        match &self.secret {
            Some(secret) if self.brokers.values().any(|broker| may_answer(&broker.pod)) => {
                let address = |id| {
                    names::broker_address(
                        cluster,
                        &context.defaults.cluster_domain,
                        id,
                        INTERNAL_PORT,
                    )
                };
                Ok((self.peers().into_iter().map(address).collect(), secret.clone()))
            }
            _ => Err("no broker is ready yet".to_owned()),
        }
    }

    /// Founding waits for every peer, so a leaving broker is one only if it may have data.
    fn peers(&self) -> Vec<BrokerId> {
        let peers = self.brokers.iter().filter(|(id, broker)| {
            self.membership.staying.contains(id)
                || (broker.rack.is_some() && broker.leaving != Some(Leaving::Stopping))
        });
        peers.map(|(id, _)| *id).collect()
    }

    /// What new pods are made from.
    pub fn blueprint<'a>(&self, context: &'a Context, cluster: &'a KafkaCluster) -> Blueprint<'a> {
        let named = Some(cluster.spec.image.clone()).filter(|image| !image.is_empty());
        Blueprint {
            cluster,
            defaults: &context.defaults,
            image: named.unwrap_or_else(|| self.pinned_image(context, cluster)),
            config: config::for_file(&cluster.spec.config, &self.dynamic.keys(cluster)),
            peers: self.peers(),
            cluster_id: self.objects.cluster_id().map(str::to_owned),
            ipv6: self.objects.is_ipv6(),
        }
    }

    /// The operator's image when the cluster was made. Its pods tell, if the status was lost.
    fn pinned_image(&self, context: &Context, cluster: &KafkaCluster) -> String {
        let recorded = cluster.status.as_ref().and_then(|status| status.image.clone());
        let mut pods = self
            .objects
            .pods
            .iter()
            .filter(|(id, _)| self.brokers.get(id).is_some_and(|b| b.pod.is_present()));
        let running = pods.find_map(|(_, pod)| pod::broker_container(pod)?.image.clone());
        recorded
            .or(running.filter(|_| cluster.spec.image.is_empty()))
            .unwrap_or_else(|| context.defaults.image.clone())
    }

    /// The brokers whose pods must restart to match `blueprint`. A leaving one is spared while it runs.
    pub fn outdated(&self, blueprint: &Blueprint) -> BTreeSet<BrokerId> {
        let (revision, dynamic) = (blueprint.revision(), self.dynamic.keys(blueprint.cluster));
        let founding = blueprint.cluster_id.is_none()
            && self.brokers.values().all(|b| b.pod != PodState::Ready);
        let outdated = self.objects.pods.iter().filter(|(id, pod)| {
            let Some(broker) = self.brokers.get(id).filter(|broker| broker.pod.is_present()) else {
                return false;
            };
            let is_failing = matches!(broker.pod, PodState::Failing { .. });
            if founding && !blueprint.joins_alike(pod) {
                return true;
            }
            // No dynamic setting reaches a broker that refuses its file.
            let file = pod::config_of(pod);
            let differs = pod.annotations().get(names::REVISION) != Some(&revision)
                || config::needs_restart(&file, &blueprint.cluster.spec.config, &dynamic)
                || (is_failing && file != blueprint.config);
            differs && (is_failing || self.membership.staying.contains(id))
        });
        outdated.map(|(id, _)| *id).collect()
    }

    /// What keeps each broker from being ready. A leaving one matters only if it won't stop.
    pub fn progress(&self, cluster: &KafkaCluster, view: Option<&View>) -> Vec<Progress> {
        let matter = self.brokers.iter().filter(|(id, broker)| {
            let is_stuck =
                matches!(broker.pod, PodState::Terminating { overdue } if !overdue.is_zero());
            self.membership.staying.contains(id)
                || (is_stuck && broker.leaving == Some(Leaving::Stopping))
        });
        matter
            .filter_map(|(id, broker)| status::broker_progress(cluster, *id, broker, view))
            .collect()
    }

    /// The parts of the status that are about pods and claims.
    pub fn status(
        &self,
        context: &Context,
        cluster: &KafkaCluster,
        health: Option<&Health>,
    ) -> KafkaClusterStatus {
        // A row makes its broker come back after losing pod and claim, so it goes before they do.
        let listed = self.brokers.iter().filter(|(id, broker)| {
            let is_gone = broker.claim == ClaimState::Missing && !self.registered.contains(id);
            self.membership.staying.contains(id)
                || !(is_gone || broker.leaving == Some(Leaving::Stopping))
        });
        let brokers = listed.map(|(id, _)| status::row(cluster, *id, health)).collect();
        let ready = self.brokers.values().filter(|broker| broker.pod == PodState::Ready).count();
        let largest =
            self.objects.claims.values().filter_map(requested_size).max_by_key(|(_, bytes)| *bytes);
        KafkaClusterStatus {
            bootstrap_servers: Some(names::bootstrap_address(
                cluster,
                &context.defaults.cluster_domain,
            )),
            cluster_id: self.objects.cluster_id().map(str::to_owned),
            image: Some(self.pinned_image(context, cluster)),
            dynamic_config: self.dynamic.keys(cluster).into_iter().collect(),
            storage_size: largest.map(|(size, _)| size.to_owned()),
            broker_count: Some(self.brokers.len() as i32),
            ready_brokers: Some(format!("{ready}/{}", self.brokers.len())),
            selector: Some(owned::selector(&cluster.name_any())),
            brokers,
            ..Default::default()
        }
    }
}
