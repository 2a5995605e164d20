//! A cluster's Kubernetes objects, read from the API server and never from a cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use anyhow::Context as _;
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::PartialObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    facts::{Broker, Brokers, ClaimState, Leaving},
    names,
    pod::protection_of,
    pod_state::{PodState, node_of},
    security::Protection,
};
use crate::{
    context::MANAGER,
    owned::{self, Ownership, ownership},
};

/// A kind of object that a cluster has.
pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
{
}

/// Builds a Kubernetes type from a literal in this crate, which reads like the YAML people know.
pub fn typed<T: DeserializeOwned>(literal: Value) -> T {
    serde_json::from_value(literal).expect("a literal has the shape of its type")
}

/// The API server, within one cluster's namespace.
#[derive(Clone, Copy)]
pub struct Kubernetes<'a> {
    pub client: &'a Client,
    pub cluster: &'a KafkaCluster,
}

impl Kubernetes<'_> {
    pub fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.cluster.namespace().unwrap_or_default())
    }

    pub async fn create<K: Kind>(&self, object: &K) -> kube::Result<K> {
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), dry_run: false };
        self.api().create(&params, object).await
    }

    /// A merge patch of this very object, not of a later one with its name.
    pub async fn patch<K: Kind>(&self, object: &mut K, mut patch: Value) -> kube::Result<()> {
        patch["metadata"]["uid"] = json!(object.uid());
        let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        *object = self.api().patch(&object.name_any(), &params, &Patch::Merge(patch)).await?;
        Ok(())
    }

    /// Sets an annotation, or with `None` removes it.
    pub async fn annotate<K: Kind>(
        &self,
        object: &mut K,
        key: &str,
        value: Option<&str>,
    ) -> anyhow::Result<()> {
        if object.annotations().get(key).map(String::as_str) == value {
            return Ok(());
        }
        let patched = self.patch(object, json!({"metadata": {"annotations": {key: value}}})).await;
        patched.with_context(|| format!("annotating {}", describe(object)))
    }

    /// Deletes this very object, with its grace period.
    pub async fn delete<K: Kind>(&self, object: &K) -> anyhow::Result<()> {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: object.uid(), resource_version: None });
        match self.api::<K>().delete(&object.name_any(), &params).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {
                Ok(())
            }
            other => other.map(drop).with_context(|| format!("deleting {}", describe(object))),
        }
    }

    async fn list<K: Kind>(&self) -> kube::Result<Vec<K>> {
        let params = ListParams::default().labels(&owned::selector(&self.cluster.name_any()));
        let mut items = self.api::<K>().list(&params).await?.items;
        items.retain(|item| ownership(self.cluster, item.meta()) != Ownership::Foreign);
        items.iter_mut().for_each(|item| item.meta_mut().managed_fields = None);
        Ok(items)
    }

    async fn by_broker<K: Kind>(&self) -> kube::Result<BTreeMap<BrokerId, K>> {
        let with_id = |item: K| {
            let id = item.labels().get(names::BROKER_LABEL)?.parse().ok().filter(|id| *id >= 0)?;
            (item.name_any() == names::broker(self.cluster, id)).then_some((id, item))
        };
        Ok(self.list().await?.into_iter().filter_map(with_id).collect())
    }

    async fn get<K: Kind>(&self, name: String) -> kube::Result<Option<K>> {
        let object = self.api::<K>().get_opt(&name).await?;
        Ok(object.filter(|object| ownership(self.cluster, object.meta()) != Ownership::Foreign))
    }
}

/// `Pod demo-0`.
pub fn describe<K: Kind>(object: &K) -> String {
    format!("{} {}", K::kind(&()), object.name_any())
}

/// What exists for one cluster. Other people's objects are left out, whatever their names.
#[derive(Default)]
pub struct Objects {
    pub pods: BTreeMap<BrokerId, Pod>,
    pub claims: BTreeMap<BrokerId, PersistentVolumeClaim>,
    pub services: Vec<Service>,
    pub config_maps: BTreeSet<String>,
    pub secret: Option<Secret>,
    pub budget: Option<PodDisruptionBudget>,
}

impl Objects {
    pub async fn read(kubernetes: Kubernetes<'_>) -> anyhow::Result<Self> {
        let cluster = kubernetes.cluster;
        let (pods, claims, services, config_maps, secret, budget) = tokio::try_join!(
            kubernetes.by_broker(),
            kubernetes.by_broker(),
            kubernetes.list(),
            kubernetes.list::<PartialObjectMeta<ConfigMap>>(),
            kubernetes.get(names::secret(cluster)),
            kubernetes.get(cluster.name_any()),
        )
        .context("reading the cluster's objects")?;
        let config_maps = config_maps.iter().map(ResourceExt::name_any).collect();
        Ok(Self { pods, claims, services, config_maps, secret, budget })
    }

    /// The brokers that have a claim or a pod, and those in the status: one whose claim and pod were
    /// deleted together comes back under its own id.
    pub fn brokers(&self, cluster: &KafkaCluster, now: Timestamp) -> Brokers {
        let rows = cluster.status.iter().flat_map(|status| &status.brokers);
        let mut brokers: Brokers = rows
            .map(|row| {
                (
                    row.id,
                    Broker { rack: row.rack.clone(), node: row.node.clone(), ..Default::default() },
                )
            })
            .collect();
        for (id, claim) in &self.claims {
            let broker = brokers.entry(*id).or_default();
            let deleted = claim.metadata.deletion_timestamp.is_some();
            broker.claim = if deleted { ClaimState::Terminating } else { ClaimState::Present };
            broker.rack = claim.annotations().get(names::RACK).cloned().or(broker.rack.take());
            if !claim.annotations().contains_key(names::MADE_EMPTY) {
                // It may have been restored, with data, so it counts as used.
                broker.rack.get_or_insert_default();
            }
            broker.leaving =
                claim.annotations().get(names::LEAVING).and_then(|text| Leaving::parse(text));
        }
        for (id, pod) in &self.pods {
            let broker = brokers.entry(*id).or_default();
            broker.node = node_of(pod).map(str::to_owned).or(broker.node.take());
            broker.pod = match PodState::of(pod, now) {
                state
                    if state.is_present()
                        && ownership(cluster, pod.meta()) == Ownership::Predecessor =>
                {
                    PodState::Terminating { overdue: Default::default() }
                }
                state => state,
            };
        }
        brokers
    }

    /// The id of the cluster whose data the claims hold. Once the last such claim is going, and its
    /// pod too, there is none.
    pub fn cluster_id(&self) -> Option<&str> {
        let has_pod =
            |id| self.pods.get(id).is_some_and(|pod| pod.metadata.deletion_timestamp.is_none());
        let in_use = self
            .claims
            .iter()
            .filter(|(id, claim)| claim.metadata.deletion_timestamp.is_none() || has_pod(*id));
        let mut votes = BTreeMap::<&str, usize>::new();
        for id in in_use.filter_map(|(_, claim)| claim.annotations().get(names::CLUSTER_ID)) {
            *votes.entry(id).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, count)| *count).map(|(id, _)| id)
    }

    /// How far TLS and logins are on in each pod, even one that is stopping: it may still be dialled.
    pub fn protections(&self, cluster: &KafkaCluster) -> Vec<Protection> {
        let is_ours = |pod: &&Pod| ownership(cluster, pod.meta()) != Ownership::Predecessor;
        self.pods.values().filter(is_ours).map(protection_of).collect()
    }

    /// The keys of `spec.config` that the claims list.
    pub fn config_keys(&self) -> BTreeSet<String> {
        let lists = self.claims.values().filter_map(|it| it.annotations().get(names::CONFIG_KEYS));
        lists.flat_map(|list| serde_json::from_str::<Vec<_>>(list).unwrap_or_default()).collect()
    }

    /// The claims as owners of a Secret, which then lasts as long as any of them.
    pub fn claims_as_owners(&self) -> Vec<OwnerReference> {
        let staying = self.claims.values().filter(|it| it.metadata.deletion_timestamp.is_none());
        staying.filter_map(|claim| claim.owner_ref(&())).collect()
    }

    /// The cluster secret, as brokers read it from their file.
    pub fn secret_text(&self) -> Option<String> {
        let bytes = self.secret.as_ref()?.data.as_ref()?.get(names::SECRET_KEY)?;
        Some(String::from_utf8_lossy(&bytes.0).trim().to_owned())
    }

    /// Whether pods are addressed by IPv6 first.
    pub fn is_ipv6(&self) -> bool {
        let first_family =
            |service: &Service| service.spec.as_ref()?.ip_families.as_ref()?.first().cloned();
        self.services.iter().find_map(first_family).is_some_and(|family| family == "IPv6")
    }
}

/// The size that a claim asks for, as written and in bytes.
pub fn requested_size(claim: &PersistentVolumeClaim) -> Option<(&str, u64)> {
    let size = &claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0;
    Some((size, evenkeel_crds::bytes::parse(size).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(cluster_id: Option<&str>, deleted: bool) -> PersistentVolumeClaim {
        let annotations: BTreeMap<_, _> =
            cluster_id.map(|id| (names::CLUSTER_ID, id)).into_iter().collect();
        let deleted = deleted.then_some("2026-01-01T00:00:00Z");
        typed(json!({"metadata": {"annotations": annotations, "deletionTimestamp": deleted}}))
    }

    #[test]
    fn the_cluster_id_lasts_as_long_as_any_of_its_data() {
        let mut objects = Objects::default();
        objects.claims.extend([(0, claim(None, false)), (1, claim(Some("id"), true))]);
        objects.pods.insert(1, Pod::default());
        assert_eq!(objects.cluster_id(), Some("id"));
        objects.pods.clear();
        assert_eq!(objects.cluster_id(), None);
    }

    #[test]
    fn only_a_claim_that_the_operator_made_can_be_known_to_be_empty() {
        let (mut objects, mut made) = (Objects::default(), claim(None, false));
        made.annotations_mut().insert(names::MADE_EMPTY.into(), "true".into());
        objects.claims.extend([(0, made), (1, claim(None, false))]);
        let cluster = KafkaCluster::new("demo", Default::default());
        let brokers = objects.brokers(&cluster, Timestamp::UNIX_EPOCH);
        assert_eq!([0, 1].map(|id| brokers[&id].rack.is_none()), [true, false]);
    }

    #[test]
    fn a_broker_whose_claim_and_pod_were_deleted_keeps_its_id() {
        let mut cluster = KafkaCluster::new("demo", Default::default());
        let row = evenkeel_crds::BrokerStatus { id: 2, ..Default::default() };
        cluster.status.get_or_insert_default().brokers.push(row);
        assert_eq!(
            Vec::from_iter(Objects::default().brokers(&cluster, Timestamp::UNIX_EPOCH).into_keys()),
            [2]
        );
    }
}
