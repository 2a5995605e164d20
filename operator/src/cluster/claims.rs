//! Makes the brokers' claims, and keeps them as the spec says.

use anyhow::Context as _;
use evenkeel_planner::Observed;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use serde_json::json;

use super::{
    api::{ClusterApi, describe, typed},
    broker_pods::BrokerPods,
    names,
    provisioner::Provisioner,
    security::Security,
};
use crate::owned::{self, Ownership};

/// Records on every claim what a KafkaCluster that is made again on them must know, and gives an
/// empty claim to each broker that stays and has none.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    pods: &mut BrokerPods,
) -> anyhow::Result<()> {
    let (api, cluster) = (provisioner.api, provisioner.api.cluster);
    let has_pods = !pods.protections.is_empty();
    let mut record = Security::to_record(&cluster.spec, pods.security, has_pods).annotations();
    record.insert(names::CONFIG_KEYS.into(), json!(pods.dynamic.to_record(cluster)).to_string());
    for claim in pods.objects.claims.values_mut() {
        if record.iter().any(|(key, value)| claim.annotations().get(key) != Some(value)) {
            let patched = api.patch(claim, json!({"metadata": {"annotations": record}})).await;
            patched.with_context(|| format!("annotating {}", describe(claim)))?;
        }
    }
    // Empty claims would take the names of those that a person restores.
    if pods.lost_cluster(cluster).is_some() {
        return Ok(());
    }
    record.insert(names::MADE_EMPTY.to_owned(), true.to_string());
    for id in &pods.membership.staying - &pods.objects.claims.keys().copied().collect() {
        let pool = pods.brokers[&id].pool.as_deref();
        let storage = cluster.storage(pool);
        record.insert(names::STORAGE_CLASS.to_owned(), storage.storage_class_name.clone());
        let mut metadata = owned::metadata(cluster, names::broker(cluster, id));
        metadata.labels = Some(names::pool_labels(cluster, id, pool));
        metadata.annotations = Some(record.clone());
        metadata.owner_references.take_if(|_| !storage.delete_claims);
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": Some(&storage.storage_class_name).filter(|name| !name.is_empty()),
            "resources": {"requests": {"storage": storage.size}},
        });
        let claim = Claim { metadata, spec: typed(spec), status: None };
        pods.objects.claims.extend(provisioner.create(&claim).await?.map(|made| (id, made)));
    }
    Ok(())
}

/// Has the KafkaCluster own the claim, or not.
pub async fn follow_delete_claims(
    provisioner: &mut Provisioner<'_>,
    claim: &mut Claim,
) -> anyhow::Result<()> {
    let (api, name) = (provisioner.api, claim.name_any());
    if api.cluster.storage(None).delete_claims {
        provisioner.adopt(claim).await?;
    } else if api.ownership(claim) == Ownership::Ours {
        let others = claim.owner_references().iter().filter(|it| it.controller != Some(true));
        let patch = json!({"metadata": {"ownerReferences": Vec::from_iter(others)}});
        api.patch(claim, patch).await.with_context(|| format!("releasing claim {name}"))?;
    }
    Ok(())
}

/// Writes the cluster's id on the claim of each broker that has joined it.
pub async fn record_cluster_id(
    api: ClusterApi<'_>,
    pods: &mut BrokerPods,
    observed: &Observed,
) -> anyhow::Result<()> {
    for (id, claim) in &mut pods.objects.claims {
        let runs = pods.brokers.get(id).is_some_and(|broker| broker.pod.runs_broker());
        // Without a controller, a broker on an empty claim still passes for its predecessor.
        let has_joined = observed.snapshot.is_up(*id) && observed.quorum.is_some();
        if runs && has_joined && observed.cluster_id.is_some() {
            api.annotate(claim, names::CLUSTER_ID, observed.cluster_id.as_deref()).await?;
        }
    }
    Ok(())
}
