//! The pods of a cluster that the operator runs: keeps them made, and knows what state they are in.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_crds::{KafkaCluster, KafkaClusterStatus};
use evenkeel_planner::{BrokerId, Health};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    config::{self, DynamicConfig},
    expose::{self, Endpoint},
    facts::{Brokers, ClaimState, Leaving, View},
    kafka::Access,
    membership::{self, Membership},
    names::{self, INTERNAL_PORT},
    nodes,
    objects::{Kubernetes, Objects, requested_size},
    pod::{self, Blueprint},
    pod_state::{PodState, has_ready_broker},
    provision::Provision,
    security::{Credentials, Hosts, Protection, Security, TlsStep},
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
    pub credentials: Credentials,
    /// The brokers that the cluster last knew, dead or alive.
    pub registered: BTreeSet<BrokerId>,
    /// When `objects` were read and completed, and for which generation.
    current: Option<(Instant, Option<i64>)>,
    secret: Option<String>,
    /// The logins and TLS that the cluster has. `None` while it is new.
    security: Option<Security>,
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
        }) && !self.credentials.are_stale()
    }

    /// Makes what [`Self::read`] has just found missing.
    pub async fn provide(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
    ) -> anyhow::Result<()> {
        let kubernetes = Kubernetes { client: &context.client, cluster };
        let claims = &self.objects.claims_as_owners();
        let mut provision =
            Provision { kubernetes, events: &context.events, claims, obstacles: Vec::new() };
        if provision.shared(&mut self.objects, self.secret.as_deref()).await? {
            self.secret = self.objects.secret_text();
            // Lost pods return even while a Service or a Secret can't be written.
            let prepared = self.prepare(&mut provision, context).await;
            let blueprint = self.blueprint(context, cluster);
            if self.credentials.suffice_for(blueprint.protection) || !self.objects.pods.is_empty() {
                let (missing, record) = (self.claims_to_make(cluster), self.record(cluster));
                let claimed = provision.claims(&mut self.objects, missing, record).await;
                provision
                    .brokers(&mut self.objects, &self.brokers, &self.membership, &blueprint)
                    .await?;
                claimed?;
            }
            prepared?;
        }
        self.obstacles = provision.obstacles;
        self.survey(cluster);
        self.current = Some((Instant::now(), cluster.metadata.generation));
        Ok(())
    }

    /// The cluster that the status names, if no claim of it is left.
    pub fn lost_cluster<'a>(&self, cluster: &'a KafkaCluster) -> Option<&'a str> {
        let reported = cluster.status.as_ref()?.cluster_id.as_deref();
        reported.filter(|_| self.objects.cluster_id().is_none())
    }

    /// The cluster that new pods must join. Only with none do they found one.
    fn cluster_id(&self, cluster: &KafkaCluster) -> Option<String> {
        self.objects.cluster_id().or(self.lost_cluster(cluster)).map(str::to_owned)
    }

    /// A lost cluster gets no empty claims, which would take the names of restored ones.
    fn claims_to_make(&self, cluster: &KafkaCluster) -> Vec<BrokerId> {
        let lacks_one = |id: &BrokerId| !self.objects.claims.contains_key(id);
        let missing = self.membership.staying.iter().copied().filter(lacks_one);
        missing.filter(|_| self.lost_cluster(cluster).is_none()).collect()
    }

    /// What the claims remember for a KafkaCluster that is made again on them.
    fn record(&self, cluster: &KafkaCluster) -> BTreeMap<String, String> {
        let has_pods = !self.objects.protections(cluster).is_empty();
        let mut record = Security::to_record(&cluster.spec, self.security, has_pods).annotations();
        let keys = serde_json::json!(self.dynamic.to_record(cluster));
        record.insert(names::CONFIG_KEYS.to_owned(), keys.to_string());
        record
    }

    /// How far TLS and logins are to be on.
    pub fn wanted_protection(&self, cluster: &KafkaCluster) -> Protection {
        Protection::wanted(&cluster.spec, self.security)
    }

    /// Makes the Services and Secrets that `expose`, `tls` and `auth` call for.
    async fn prepare(
        &mut self,
        provision: &mut Provision<'_>,
        context: &Context,
    ) -> anyhow::Result<()> {
        let kubernetes = provision.kubernetes;
        let (cluster, domain) = (kubernetes.cluster, &context.defaults.cluster_domain);
        let ids = &self.membership.staying | &self.membership.leaving;
        let refusal = Security::refusal(&cluster.spec, self.security);
        let way_in = cluster.spec.expose.as_ref().filter(|_| refusal.is_none());
        provision.obstacles.extend(refusal);
        expose::provide(provision, &mut self.objects.services, &ids, way_in).await?;

        let bootstrap = names::bootstrap_address(cluster, domain);
        let outside = expose::bootstrap_addresses(cluster, &self.objects);
        let dialled = expose::advertised(&self.objects).chain(&outside).chain([&bootstrap]);
        let clients: BTreeSet<_> = dialled.map(|at| expose::host_of(at).to_owned()).collect();
        let hosts = Hosts {
            brokers: ids.iter().map(|id| names::broker_host(cluster, domain, *id)).collect(),
            clients: clients.into_iter().collect(),
            courtesy: names::other_hosts(cluster, domain),
        };
        let running = self.objects.protections(cluster);
        self.credentials.provide(provision, &running, self.security, hosts, &bootstrap).await?;

        // A kubelet refreshes a pod's Secrets when the pod changes, and otherwise within minutes.
        let version = Some(self.credentials.mounted_version.as_str()).filter(|v| !v.is_empty());
        for pod in self.objects.pods.values_mut() {
            if pod.metadata.deletion_timestamp.is_none() {
                kubernetes.annotate(pod, names::SECRETS_VERSION, version).await?;
            }
        }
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
        let running = self.objects.protections(cluster);
        self.security = Security::existing(cluster, self.objects.claims.values(), &running);
        self.dynamic.recorded = self.objects.config_keys();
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

    /// The way to the brokers' internal listeners, or why there is no use asking.
    pub fn access(&self, context: &Context, cluster: &KafkaCluster) -> Result<Access, String> {
        let trust = match self.least_protection(cluster).tls >= TlsStep::Dial {
            true => Some(self.credentials.trust.clone().ok_or("their CA is not known")?),
            false => None,
        };
        let formed = self.objects.cluster_id().is_some();
        // Not a ready pod: an application beside the broker may be waiting for its user to be made.
        let may_answer = |(id, pod): (&BrokerId, _)| {
            self.brokers.get(id).is_some_and(|broker| broker.pod.runs_broker())
                && (formed || has_ready_broker(pod))
        };
        match &self.secret {
            Some(secret) if self.objects.pods.iter().any(may_answer) => {
                let address = |id| {
                    names::broker_address(
                        cluster,
                        &context.defaults.cluster_domain,
                        id,
                        INTERNAL_PORT,
                    )
                };
                let addresses = self.peers().into_iter().map(address).collect();
                Ok(Access { addresses, secret: secret.clone(), trust })
            }
            _ => Err("no broker is ready yet".to_owned()),
        }
    }

    /// How far TLS and logins are on in every pod.
    fn least_protection(&self, cluster: &KafkaCluster) -> Protection {
        Protection::least(&self.objects.protections(cluster))
    }

    /// What a new pod runs. A switch doesn't go on while a Secret that it needs is missing.
    fn next_protection(&self, cluster: &KafkaCluster) -> Protection {
        let running = self.objects.protections(cluster);
        let next = self.wanted_protection(cluster).approach(&running);
        match running.is_empty() || self.credentials.suffice_for(next) {
            true => next,
            false => Protection::least(&running),
        }
    }

    /// The way in opens only once TLS and logins are as the spec wants them, and then stays open,
    /// though never on a pod that falls back a step for want of a Secret.
    fn endpoints(&self, cluster: &KafkaCluster, next: Protection) -> BTreeMap<BrokerId, Endpoint> {
        let wanted = self.wanted_protection(cluster);
        let mut open = self.objects.pods.values().filter(|pod| Endpoint::of_pod(pod).is_some());
        let stays_open = open.any(|open| !next.falls_back(pod::protection_of(open), wanted));
        if !stays_open && next != wanted {
            return BTreeMap::new();
        }
        let endpoint = |id: &BrokerId| {
            // While a load balancer is on its way, a restart would gain nothing.
            let kept = || Endpoint::of_pod(self.objects.pods.get(id)?);
            let found = expose::endpoint(cluster, &self.objects, Some(*id)).or_else(kept);
            Some((*id, found.filter(|_| cluster.spec.expose.is_some())?))
        };
        self.brokers.keys().filter_map(endpoint).collect()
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
        let protection = self.next_protection(cluster);
        Blueprint {
            cluster,
            defaults: &context.defaults,
            image: named.unwrap_or_else(|| self.pinned_image(context, cluster)),
            config: config::for_file(&cluster.spec.config, &self.dynamic.keys(cluster)),
            peers: self.peers(),
            cluster_id: self.cluster_id(cluster),
            ipv6: self.objects.is_ipv6(),
            protection,
            endpoints: self.endpoints(cluster, protection),
            nodes: nodes::of(&self.brokers),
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

    /// The brokers whose pods must restart to match `blueprint`. A leaving one is spared while it runs,
    /// and so is one that would lose its claim.
    pub fn outdated(&self, blueprint: &Blueprint) -> BTreeSet<BrokerId> {
        let (revision, dynamic) = (blueprint.revision(), self.dynamic.keys(blueprint.cluster));
        let founding = blueprint.cluster_id.is_none()
            && self.brokers.values().all(|b| b.pod != PodState::Ready);
        let outdated = self.objects.pods.iter().filter(|(id, pod)| {
            let Some(broker) = self.brokers.get(id).filter(|broker| broker.pod.is_present()) else {
                return false;
            };
            if broker.pod_holds_deleted_claim() {
                return false;
            }
            let is_failing = matches!(broker.pod, PodState::Failing { .. });
            if founding && !blueprint.joins_alike(pod) {
                return true;
            }
            // Even a leaving broker, which would hold up the switch for as long as it drains.
            let lags = pod::protection_of(pod) != blueprint.protection;
            if lags && broker.leaving != Some(Leaving::Stopping) {
                return true;
            }
            // No dynamic setting reaches a broker that refuses its file.
            let file = pod::config_of(pod);
            let differs = pod.annotations().get(names::REVISION) != Some(&revision)
                || config::needs_restart(&file, &blueprint.cluster.spec.config, &dynamic)
                || Endpoint::of_pod(pod).as_ref() != blueprint.endpoints.get(id)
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
        let outside = Vec::from_iter(expose::bootstrap_addresses(cluster, &self.objects));
        let takes_tls = self.least_protection(cluster).tls != TlsStep::Off;
        KafkaClusterStatus {
            external_bootstrap_servers: Some(outside.join(",")).filter(|list| !list.is_empty()),
            ca_certificate: self.credentials.trust.clone().filter(|_| takes_tls),
            users: self.credentials.users(cluster).into_iter().collect(),
            bootstrap_servers: Some(names::bootstrap_address(
                cluster,
                &context.defaults.cluster_domain,
            )),
            cluster_id: self.cluster_id(cluster),
            auth: self.security.map(Security::auth),
            tls: self.security.map(|security| security.tls),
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
