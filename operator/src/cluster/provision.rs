//! Makes what a cluster lacks: its Secret, Services, claims, pods and their ConfigMaps.
//!
//! Nothing here deletes anything, or needs a broker to answer.

use std::collections::BTreeMap;

use anyhow::Context as _;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{KafkaCluster, bytes};
use evenkeel_planner::BrokerId;
use k8s_openapi::{
    api::core::v1::{Node, PersistentVolumeClaim, Secret, Service},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::{
    expose::{self, Endpoint},
    facts::{Brokers, ClaimState, Leaving},
    membership::Membership,
    names::{self, CLIENT_PORT, HTTP_PORT, INTERNAL_PORT},
    objects::{Kind, Kubernetes, Objects, describe, requested_size, typed},
    pod::{self, Blueprint},
    pod_state::{PodState, node_of},
};
use crate::{
    conditions::{Cause, Progress},
    events::Events,
    owned::{self, Ownership, ownership},
};

/// One round of making things, and what stood in its way.
pub struct Provision<'a> {
    pub kubernetes: Kubernetes<'a>,
    pub events: &'a Events,
    /// The owners that a Secret has besides the KafkaCluster.
    pub claims: &'a [OwnerReference],
    pub obstacles: Vec<Progress>,
}

impl<'a> Provision<'a> {
    fn cluster(&self) -> &'a KafkaCluster {
        self.kubernetes.cluster
    }

    pub fn waiting_for_predecessor(name: &str) -> Progress {
        let message =
            format!("Waiting for Kubernetes to delete {name}, of the last cluster of this name.");
        Progress::Progressing(Cause::new("Starting", message))
    }

    /// Makes what all brokers share, and returns whether pods can be made.
    ///
    /// A Secret that was deleted is put back as `known_secret`, since running brokers still use that.
    pub async fn shared(
        &mut self,
        objects: &mut Objects,
        known_secret: Option<&str>,
    ) -> anyhow::Result<bool> {
        let cluster = self.cluster();
        let claims = objects.claims.values().map(Resource::meta);
        let mut needed = claims
            .chain(objects.services.iter().map(Resource::meta))
            .chain(objects.secret.iter().map(Resource::meta));
        if let Some(old) = needed.find(|meta| ownership(cluster, meta) == Ownership::Predecessor) {
            self.obstacles
                .push(Self::waiting_for_predecessor(old.name.as_deref().unwrap_or_default()));
            return Ok(false);
        }
        match &mut objects.secret {
            Some(secret) => self.keep_with_claims(secret).await?,
            missing => {
                let metadata = self.secret_metadata(names::secret(cluster));
                *missing = self.create(&secret(metadata, known_secret)).await?;
            }
        }
        for wanted in services(cluster) {
            let Some(service) =
                objects.services.iter_mut().find(|found| found.name_any() == wanted.name_any())
            else {
                objects.services.extend(self.create(&wanted).await?);
                continue;
            };
            self.adopt(service).await?;
            let selector =
                |service: &Service| service.spec.as_ref().and_then(|spec| spec.selector.clone());
            if selector(service) != selector(&wanted) {
                service.spec.get_or_insert_default().selector = selector(&wanted);
                let replaced = self
                    .kubernetes
                    .api()
                    .replace(&wanted.name_any(), &Default::default(), service)
                    .await;
                *service = replaced.with_context(|| format!("repairing {}", describe(&wanted)))?;
            }
        }
        let headless = names::headless_service(cluster);
        Ok(objects.secret.is_some()
            && objects.services.iter().any(|service| service.name_any() == headless))
    }

    /// Writes the annotations of `record` on every claim, and gives an empty one to each broker in `missing`.
    pub async fn claims(
        &mut self,
        objects: &mut Objects,
        missing: Vec<BrokerId>,
        record: BTreeMap<String, String>,
    ) -> anyhow::Result<()> {
        for claim in objects.claims.values_mut() {
            if record.iter().any(|(key, value)| claim.annotations().get(key) != Some(value)) {
                let patch = json!({"metadata": {"annotations": record}});
                let patched = self.kubernetes.patch(claim, patch).await;
                patched.with_context(|| format!("annotating {}", describe(claim)))?;
            }
        }
        for id in missing {
            let made = self.create(&claim(self.cluster(), id, record.clone())).await?;
            objects.claims.extend(made.map(|claim| (id, claim)));
        }
        Ok(())
    }

    /// Gives a pod to each broker that has a claim, and has not been stopped for good.
    pub async fn brokers(
        &mut self,
        objects: &mut Objects,
        brokers: &Brokers,
        membership: &Membership,
        blueprint: &Blueprint<'_>,
    ) -> anyhow::Result<()> {
        for &id in membership.staying.union(&membership.leaving) {
            let broker = brokers.get(&id).cloned().unwrap_or_default();
            let stays = membership.staying.contains(&id);
            // A pod made now would hold on to a deleted claim, or mount someone else's.
            let usable = broker.claim != ClaimState::Terminating
                && broker.leaving != Some(Leaving::Stopping);
            let Some(claim) = objects.claims.get_mut(&id).filter(|_| usable) else { continue };
            self.maintain_claim(claim, stays).await?;
            match broker.pod {
                PodState::Missing => self.create_pod(objects, blueprint, id).await?,
                PodState::Terminating { .. } | PodState::Finished { .. } => {}
                _ => self.maintain_pod(objects, id).await?,
            }
        }
        Ok(())
    }

    async fn create_pod(
        &mut self,
        objects: &mut Objects,
        blueprint: &Blueprint<'_>,
        id: BrokerId,
    ) -> anyhow::Result<()> {
        // An invalid template is reported where the pods are compared with it.
        let Ok(pod) = blueprint.pod(id, rand::random()) else { return Ok(()) };
        if let Some(pod) = self.create(&pod).await? {
            self.events.normal(
                self.cluster(),
                "PodCreated",
                &format!("Created pod {}.", pod.name_any()),
            );
            objects.pods.insert(id, pod);
        }
        Ok(())
    }

    /// Once a pod has a node its rack and address are known, and it gets the ConfigMap that it is waiting for.
    async fn maintain_pod(&mut self, objects: &mut Objects, id: BrokerId) -> anyhow::Result<()> {
        let (Some(pod), Some(claim)) = (objects.pods.get_mut(&id), objects.claims.get_mut(&id))
        else {
            return Ok(());
        };
        self.adopt(pod).await?;
        let missing = pod
            .annotations()
            .get(names::CONFIG_MAP)
            .filter(|name| !objects.config_maps.contains(*name));
        let (Some(name), Some(node)) = (missing.cloned(), node_of(pod)) else { return Ok(()) };
        let found = Api::<Node>::all(self.kubernetes.client.clone()).get_opt(node).await;
        let found = found.with_context(|| format!("reading node {node}"))?;
        let rack = self.rack_of(node, found.as_ref());
        if let Some(endpoint) = Endpoint::of_pod(pod) {
            let address =
                endpoint.address(found.as_ref().and_then(expose::node_host).unwrap_or(node));
            self.kubernetes.annotate(pod, names::EXTERNAL_ADDRESS, Some(&address)).await?;
        }
        // First, so that a claim without this mark is known to be blank.
        self.kubernetes
            .annotate(claim, names::RACK, Some(rack.as_deref().unwrap_or_default()))
            .await?;
        let config_map = pod::config_map(self.cluster(), pod, name, rack.as_deref());
        objects.config_maps.extend(self.create(&config_map).await?.map(|made| made.name_any()));
        Ok(())
    }

    fn rack_of(&self, node: &str, found: Option<&Node>) -> Option<String> {
        let label = self.cluster().spec.effective_rack_label()?;
        let rack = found
            .and_then(|node| node.labels().get(label).cloned())
            .filter(|rack| !rack.is_empty());
        if rack.is_none() && self.cluster().spec.rack_label.is_some() {
            let message = format!("Node {node} has no label {label}, so its brokers have no rack.");
            self.events.warning(self.cluster(), "NoRack", &message);
        }
        rack
    }

    /// Follows `deleteClaims` and `size`.
    async fn maintain_claim(
        &mut self,
        claim: &mut PersistentVolumeClaim,
        stays: bool,
    ) -> anyhow::Result<()> {
        let (cluster, name) = (self.cluster(), claim.name_any());
        let storage = cluster.spec.storage.clone().unwrap_or_default();
        if storage.delete_claims {
            self.adopt(claim).await?;
        } else if ownership(cluster, claim.meta()) == Ownership::Ours {
            let others: Vec<_> = claim
                .owner_references()
                .iter()
                .filter(|owner| owner.controller != Some(true))
                .collect();
            let patch = json!({"metadata": {"ownerReferences": others}});
            self.kubernetes
                .patch(claim, patch)
                .await
                .with_context(|| format!("releasing claim {name}"))?;
        }

        let is_bound =
            claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        let is_smaller = requested_size(claim)
            .is_some_and(|(_, has)| bytes::parse(&storage.size).is_ok_and(|wanted| has < wanted));
        if !(stays && is_bound && is_smaller) {
            return Ok(());
        }
        match self
            .kubernetes
            .patch(claim, json!({"spec": {"resources": {"requests": {"storage": storage.size}}}}))
            .await
        {
            Ok(()) => self.events.normal(
                cluster,
                "VolumeGrowing",
                &format!("Claim {name} now asks for {}.", storage.size),
            ),
            Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_invalid() => {
                let message = format!(
                    "Claim {name} can't grow to {}; allow expansion in its StorageClass, or set storage.size back. {}",
                    storage.size, status.message
                );
                self.obstacles.push(Progress::Stalled(Cause::new("VolumeNotGrowing", message)));
            }
            Err(error) => return Err(error).with_context(|| format!("growing claim {name}")),
        }
        Ok(())
    }

    /// Takes up what was made for a cluster of this name, and has no owner now.
    pub async fn adopt<K: Kind>(&self, object: &mut K) -> anyhow::Result<()> {
        if ownership(self.cluster(), object.meta()) != Ownership::Orphan {
            return Ok(());
        }
        let owners = [object.owner_references(), &owned::owner_references(self.cluster())].concat();
        let patched =
            self.kubernetes.patch(object, json!({"metadata": {"ownerReferences": owners}})).await;
        patched.with_context(|| format!("taking up {}", describe(object)))
    }

    /// Takes up a Secret, and makes the claims its owners too. Kubernetes deletes an object with the
    /// last of its owners, so the passwords and keys last as long as the data that they guard.
    pub async fn keep_with_claims(&self, secret: &mut Secret) -> anyhow::Result<()> {
        self.adopt(secret).await?;
        let owners = secret.owner_references();
        let new = self.claims.iter().filter(|claim| owners.iter().all(|it| it.uid != claim.uid));
        let all: Vec<_> = owners.iter().chain(new).collect();
        if all.len() == owners.len() {
            return Ok(());
        }
        let patch = json!({"metadata": {"ownerReferences": all}});
        let patched = self.kubernetes.patch(secret, patch).await;
        patched.with_context(|| format!("making the claims own {}", describe(secret)))
    }

    /// The metadata of a new Secret, with the owners that [`Self::keep_with_claims`] gives.
    pub fn secret_metadata(&self, name: String) -> ObjectMeta {
        let mut metadata = owned::metadata(self.cluster(), name);
        metadata.owner_references.get_or_insert_default().extend_from_slice(self.claims);
        metadata
    }

    /// Returns `None`, and notes why, if the API server refuses.
    pub async fn create<K: Kind>(&mut self, object: &K) -> anyhow::Result<Option<K>> {
        let what = describe(object);
        let cause = match self.kubernetes.create(object).await {
            Ok(created) => return Ok(Some(created)),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Cause::new(
                "Conflict",
                format!(
                    "{what} exists and is not this cluster's. Remove it, or give the cluster another name."
                ),
            ),
            Err(kube::Error::Api(status)) if status.is_invalid() || status.code == 400 => {
                Cause::new(
                    "InvalidConfig",
                    format!("Kubernetes refuses {what}; correct the spec. {}", status.message),
                )
            }
            Err(kube::Error::Api(status)) if status.is_forbidden() => Cause::new(
                "PodNotStarting",
                format!("Kubernetes refuses {what}: {}", status.message),
            ),
            Err(error) => return Err(error).with_context(|| format!("creating {what}")),
        };
        self.obstacles.push(Progress::Stalled(cause));
        Ok(None)
    }
}

fn secret(metadata: ObjectMeta, known: Option<&str>) -> Secret {
    let text = known
        .map_or_else(|| BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()), str::to_owned);
    Secret {
        metadata,
        immutable: Some(true),
        string_data: Some([(names::SECRET_KEY.to_owned(), text)].into()),
        ..Default::default()
    }
}

fn services(cluster: &KafkaCluster) -> [Service; 2] {
    let selector = owned::labels(&cluster.name_any());
    let client_port = json!({"name": "kafka", "port": CLIENT_PORT});
    let bootstrap = json!({
        "metadata": owned::metadata(cluster, cluster.name_any()),
        "spec": {"selector": selector, "ports": [client_port]},
    });
    // Brokers must find each other to become ready.
    let headless = json!({
        "metadata": owned::metadata(cluster, names::headless_service(cluster)),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": selector,
            "ports": [
                client_port,
                {"name": "kafka-internal", "port": INTERNAL_PORT},
                {"name": "broker-http", "port": HTTP_PORT},
            ],
        },
    });
    [bootstrap, headless].map(typed)
}

fn claim(
    cluster: &KafkaCluster,
    id: BrokerId,
    mut annotations: BTreeMap<String, String>,
) -> PersistentVolumeClaim {
    annotations.insert(names::MADE_EMPTY.to_owned(), true.to_string());
    let storage = cluster.spec.storage.clone().unwrap_or_default();
    let metadata = ObjectMeta {
        labels: Some(pod::broker_labels(cluster, id)),
        annotations: Some(annotations),
        owner_references: storage.delete_claims.then(|| owned::owner_references(cluster)),
        ..owned::metadata(cluster, names::broker(cluster, id))
    };
    typed(json!({
        "metadata": metadata,
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": Some(storage.storage_class_name).filter(|name| !name.is_empty()),
            "resources": {"requests": {"storage": storage.size}},
        },
    }))
}
