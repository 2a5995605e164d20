//! A cluster's Kubernetes objects, read from the API server and never from a cache.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context as _;
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{
    BrokerId,
    pods::{ClaimState, Instances, Leaving, PodState},
};
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::{apis::meta::v1::OwnerReference, util::intstr::IntOrString},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt, core::PartialObjectMeta};

use super::{
    api::ClusterApi,
    names,
    pod_state::{self, node_of, protection_of},
    security::Protection,
};
use crate::owned::{Ownership, ownership};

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
    pub async fn read(api: ClusterApi<'_>) -> anyhow::Result<Self> {
        let (pods, claims, services, config_maps, secret, budget) = tokio::try_join!(
            api.list_own(),
            api.list_own(),
            api.list_own(),
            api.list_own::<PartialObjectMeta<ConfigMap>>(),
            api.get_own(names::secret(api.cluster)),
            api.get_own(api.cluster.name_any()),
        )
        .context("reading the cluster's objects")?;
        let (pods, claims) = (by_broker(api.cluster, pods), by_broker(api.cluster, claims));
        let config_maps = config_maps.iter().map(ResourceExt::name_any).collect();
        Ok(Self { pods, claims, services, config_maps, secret, budget })
    }

    /// The brokers that have a claim or a pod, and those in the status: one whose claim and pod were
    /// deleted together comes back under its own id.
    pub fn brokers(&self, cluster: &KafkaCluster, now: Timestamp) -> Instances {
        let mut brokers = Instances::new();
        for row in cluster.status.iter().flat_map(|status| &status.brokers) {
            let broker = brokers.entry(row.id).or_default();
            (broker.rack, broker.node) = (row.rack.clone(), row.node.clone());
            broker.pool.clone_from(&row.pool);
        }
        for (id, claim) in &self.claims {
            let broker = brokers.entry(*id).or_default();
            broker.claim =
                if is_undeleted(claim) { ClaimState::Present } else { ClaimState::Terminating };
            broker.rack = claim.annotations().get(names::RACK).cloned().or(broker.rack.take());
            if !claim.annotations().contains_key(names::MADE_EMPTY) {
                // It may have been restored, with data, so it counts as used.
                broker.rack.get_or_insert_default();
            }
            broker.pool = claim.labels().get(names::POOL_LABEL).cloned();
            let mark = claim.annotations().get(names::LEAVING).map(String::as_str);
            let mut phases = [Leaving::Draining, Leaving::Stopping].into_iter();
            broker.leaving = phases.find(|phase| Some(phase.as_str()) == mark);
        }
        for (id, pod) in &self.pods {
            let broker = brokers.entry(*id).or_default();
            broker.node = node_of(pod).map(str::to_owned).or(broker.node.take());
            broker.pod = pod_state::of(pod, now);
            if broker.pod.is_present() && ownership(cluster, pod.meta()) == Ownership::Predecessor {
                broker.pod = PodState::Terminating(Default::default());
            }
        }
        brokers
    }

    /// The id of the cluster whose data the claims hold. Once the last such claim is going, and its
    /// pod too, there is none.
    pub fn cluster_id(&self) -> Option<&str> {
        let has_pod = |id| self.pods.get(id).is_some_and(is_undeleted);
        let in_use = self.claims.iter().filter(|(id, claim)| is_undeleted(*claim) || has_pod(*id));
        let mut votes = BTreeMap::<&str, usize>::new();
        for id in in_use.filter_map(|(_, claim)| claim.annotations().get(names::CLUSTER_ID)) {
            *votes.entry(id).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, count)| *count).map(|(id, _)| id)
    }

    /// How far TLS and logins are on in each pod but a predecessor's.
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
        let staying = self.claims.values().filter(|claim| is_undeleted(*claim));
        staying.filter_map(|claim| claim.owner_ref(&())).collect()
    }

    /// The cluster secret, as brokers read it from their file.
    pub fn secret_text(&self) -> Option<String> {
        let bytes = self.secret.as_ref()?.data.as_ref()?.get(names::SECRET_KEY)?;
        Some(String::from_utf8_lossy(&bytes.0).trim().to_owned())
    }

    /// The `minAvailable` of the disruption budget.
    pub fn min_available(&self) -> Option<i32> {
        let written = self.budget.as_ref()?.spec.as_ref()?.min_available.as_ref()?;
        if let IntOrString::Int(count) = written { Some(*count) } else { None }
    }

    /// Whether pods are addressed by IPv6 first.
    pub fn is_ipv6(&self) -> bool {
        let first_family =
            |service: &Service| service.spec.as_ref()?.ip_families.as_ref()?.first().cloned();
        self.services.iter().find_map(first_family).is_some_and(|family| family == "IPv6")
    }
}

fn by_broker<K: Resource>(cluster: &KafkaCluster, items: Vec<K>) -> BTreeMap<BrokerId, K> {
    let with_id = |item: K| {
        let id = item.labels().get(names::BROKER_LABEL)?.parse().ok().filter(|id| *id >= 0)?;
        (item.name_any() == names::broker(cluster, id)).then_some((id, item))
    };
    items.into_iter().filter_map(with_id).collect()
}

fn is_undeleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::api::typed;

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
