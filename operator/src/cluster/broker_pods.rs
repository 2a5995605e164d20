//! What is known of a cluster's pods and claims, and what a new pod would be made from.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{
    BrokerId,
    healing::Healing,
    pods::{Instances, Membership, PodState, PoolSizes, membership},
};
use k8s_openapi::jiff::Timestamp;

use super::{
    addresses,
    api::ClusterApi,
    config::DynamicConfig,
    expose::{self, ExternalEndpoint},
    objects::Objects,
    pod::PodTemplate,
    pod_state::{broker_container, protection_of},
    quorum::Recovery,
    security::{Credentials, Protection, Security, TlsStep, store_login::StoreLogin},
    spread,
};
use crate::conditions::ReadyState;

/// Secrets, ConfigMaps and the budget are not watched, so all is read again this often.
const REREAD_AT_REST: Duration = Duration::from_secs(30);
const REREAD_WHILE_BLOCKED: Duration = Duration::from_secs(2);

/// What is remembered between passes. All of it can be rebuilt, so the operator may die at any time.
#[derive(Default)]
pub struct BrokerPods {
    pub objects: Objects,
    pub brokers: Instances,
    pub membership: Membership,
    /// The outages that the status has. An attached cluster has these too.
    pub healing: Healing,
    /// How far TLS and logins are on in each pod, even one that is stopping: it may still be dialled.
    pub protections: Vec<Protection>,
    /// The logins and TLS that the cluster has. `None` while it is new.
    pub security: Option<Security>,
    /// What Kubernetes refused when things were last made.
    pub obstacles: Vec<ReadyState>,
    pub dynamic: DynamicConfig,
    pub credentials: Credentials,
    /// `None` unless the spec has an object store, and the brokers have a login to it.
    pub store_login: Option<StoreLogin>,
    /// The brokers that the cluster last knew, dead or alive.
    pub registered: BTreeSet<BrokerId>,
    /// The cluster secret, kept in case its Secret is deleted.
    pub secret: Option<String>,
    /// When `objects` were read and completed, and for which generation.
    current: Option<(Instant, Option<i64>)>,
}

impl BrokerPods {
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
        }) && !self.credentials.are_stale()
    }

    pub async fn read(&mut self, api: ClusterApi<'_>) -> anyhow::Result<()> {
        self.invalidate();
        self.objects = Objects::read(api).await?;
        self.secret = self.objects.secret_text().or(self.secret.take());
        self.refresh(api.cluster);
        Ok(())
    }

    /// Notes that all which was missing has been made, but for what met these obstacles.
    pub fn provisioned(&mut self, cluster: &KafkaCluster, obstacles: Vec<ReadyState>) {
        self.obstacles = obstacles;
        self.refresh(cluster);
        self.current = Some((Instant::now(), cluster.metadata.generation));
    }

    /// Works out all that follows from the objects, as last read or written.
    pub fn refresh(&mut self, cluster: &KafkaCluster) {
        self.brokers = self.objects.brokers(cluster, Timestamp::now());
        self.protections = self.objects.protections(cluster);
        self.security =
            Security::existing(cluster, self.objects.claims.values(), &self.protections);
        self.dynamic.recorded = self.objects.config_keys();
        // A broker that has lost its claim and its row in the status can still be retired.
        let given_up = self.healing.given_up();
        for id in
            cluster.spec.retire.iter().chain(&given_up).filter(|id| self.registered.contains(id))
        {
            self.brokers.entry(*id).or_default();
        }
        let wanted = self.pool_sizes(cluster);
        self.membership = membership(&self.brokers, wanted, &cluster.spec.retire, &self.healing);
        for (id, pool) in &self.membership.new {
            self.brokers.entry(*id).or_default().pool.clone_from(pool);
        }
    }

    fn pool_sizes(&self, cluster: &KafkaCluster) -> PoolSizes {
        let pools = cluster.spec.pools.iter().map(|pool| (Some(pool.name.clone()), pool.brokers));
        let all = pools.chain([(None, cluster.spec.brokers.unwrap_or_default())]);
        let mut sizes: PoolSizes =
            all.map(|(pool, size)| (pool, size.unsigned_abs() as usize)).collect();
        for (id, _) in self.objects.claims.iter().filter(|(_, claim)| spread::is_moving(claim)) {
            let pool = self.brokers[id].pool.clone();
            sizes.entry(pool).and_modify(|size| *size += usize::from(*size > 0));
        }
        sizes
    }

    /// Each broker's pool.
    pub fn pools(&self) -> impl Iterator<Item = (BrokerId, Option<&str>)> {
        self.brokers.iter().map(|(id, broker)| (*id, broker.pool.as_deref()))
    }

    /// The cluster that the status names, if no claim of it is left.
    pub fn lost_cluster<'a>(&self, cluster: &'a KafkaCluster) -> Option<&'a str> {
        let reported = cluster.status.as_ref()?.cluster_id.as_deref();
        reported.filter(|_| self.objects.cluster_id().is_none())
    }

    /// The cluster that new pods must join. Only with none do they bootstrap one.
    pub fn cluster_id(&self, cluster: &KafkaCluster) -> Option<String> {
        self.objects.cluster_id().or(self.lost_cluster(cluster)).map(str::to_owned)
    }

    /// Whether a new pod would lack the object store that the spec has.
    pub fn lacks_store_login(&self, cluster: &KafkaCluster) -> bool {
        cluster.spec.tiered_storage.is_some() && self.store_login.is_none()
    }

    /// The node of each broker that has had one.
    pub fn nodes(&self) -> BTreeMap<BrokerId, String> {
        self.brokers.iter().filter_map(|(id, broker)| Some((*id, broker.node.clone()?))).collect()
    }

    /// Bootstrap waits for every peer, so a leaving broker is one only if it may have data.
    pub fn peers(&self) -> Vec<BrokerId> {
        let peers = self.brokers.iter().filter(|(id, broker)| {
            self.membership.staying.contains(id) || (broker.rack.is_some() && !broker.is_stopping())
        });
        peers.map(|(id, _)| *id).collect()
    }

    /// The operator's image when the cluster was made. Its pods tell, if the status was lost.
    pub fn pinned_image(&self, ClusterApi { context, cluster }: ClusterApi) -> String {
        let recorded = cluster.status.as_ref().and_then(|status| status.image.clone());
        let mut present = self.brokers.iter().filter(|(_, broker)| broker.pod.is_present());
        let running =
            present.find_map(|(id, _)| broker_container(self.objects.pods.get(id)?)?.image.clone());
        let pinned = recorded.or(running.filter(|_| cluster.spec.image.is_empty()));
        pinned.unwrap_or_else(|| context.defaults.image.clone())
    }

    pub fn template<'a>(&self, api: ClusterApi<'a>) -> PodTemplate<'a> {
        let (cluster, running) = (api.cluster, &self.protections);
        let named = Some(cluster.spec.image.clone()).filter(|image| !image.is_empty());
        // A switch of TLS or logins doesn't go on while a Secret that it needs is missing.
        let wanted = Security::protection(&cluster.spec, self.security);
        let mut protection = wanted.approach(running);
        if !running.is_empty() && !self.credentials.suffice_for(protection) {
            protection = Protection::least(running);
        }
        PodTemplate {
            cluster,
            defaults: &api.context.defaults,
            image: named.unwrap_or_else(|| self.pinned_image(api)),
            dynamic_keys: self.dynamic.keys(cluster),
            peers: self.peers(),
            cluster_id: self.cluster_id(cluster),
            ipv6: self.objects.is_ipv6(),
            protection,
            store: cluster.spec.tiered_storage.as_ref().zip(self.store_login.clone()),
            endpoints: self.endpoints(cluster, protection, wanted),
            has_external_certificate: self.credentials.has_external,
            authorities: self.credentials.authorities.clone(),
            stable: addresses::stable(api, self, protection.tls != TlsStep::Off),
            pools: self.pools().filter_map(|(id, pool)| Some((id, pool?.to_owned()))).collect(),
            recovery: Recovery::of(&self.objects),
            leaving: self.membership.leaving.clone(),
            nodes: self.nodes(),
            lost_nodes: self.lost_nodes(cluster),
        }
    }

    /// Kubernetes goes on scheduling to a dead node for most of a minute.
    fn lost_nodes(&self, cluster: &KafkaCluster) -> BTreeSet<String> {
        let given_up =
            self.healing.given_up().into_iter().map(|id| &self.healing.outages[&id].node);
        let retired = cluster.spec.retire.iter().filter_map(|id| self.brokers.get(id));
        let down = retired.filter(|it| it.pod != PodState::Ready).map(|it| &it.node);
        given_up.chain(down).flatten().cloned().collect()
    }

    /// The external listener opens only once TLS and logins are as the spec wants them, and then
    /// stays open, though never on a pod that falls back a step for want of a Secret.
    fn endpoints(
        &self,
        cluster: &KafkaCluster,
        next: Protection,
        wanted: Protection,
    ) -> BTreeMap<BrokerId, ExternalEndpoint> {
        let mut open =
            self.objects.pods.values().filter(|pod| ExternalEndpoint::of_pod(pod).is_some());
        let stays_open = open.any(|open| !next.falls_back(protection_of(open), wanted));
        let is_open = cluster.spec.expose.is_some() && (stays_open || next == wanted);
        let endpoint = |id: &BrokerId| {
            // While a load balancer is on its way, a restart would gain nothing.
            let kept = || ExternalEndpoint::of_pod(self.objects.pods.get(id)?);
            Some((*id, expose::endpoint(cluster, &self.objects, Some(*id)).or_else(kept)?))
        };
        self.brokers.keys().filter(|_| is_open).filter_map(endpoint).collect()
    }
}
