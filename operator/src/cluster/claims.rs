//! Makes the brokers' claims, and keeps them as the spec says.

use anyhow::Context as _;
use evenkeel_crds::bytes;
use evenkeel_planner::Observed;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use serde_json::json;

use super::{
    api::{ClusterApi, describe, typed},
    broker_pods::BrokerPods,
    names,
    objects::requested_size,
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
    let storage = cluster.spec.storage.clone().unwrap_or_default();
    for id in &pods.membership.staying - &pods.objects.claims.keys().copied().collect() {
        let mut metadata = owned::metadata(cluster, names::broker(cluster, id));
        metadata.labels = Some(names::broker_labels(cluster, id));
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

/// Follows `deleteClaims`, and `size` if the broker stays.
pub async fn update(
    provisioner: &mut Provisioner<'_>,
    claim: &mut Claim,
    stays: bool,
) -> anyhow::Result<()> {
    let (api, name) = (provisioner.api, claim.name_any());
    let storage = api.cluster.spec.storage.clone().unwrap_or_default();
    if storage.delete_claims {
        provisioner.adopt(claim).await?;
    } else if api.ownership(claim) == Ownership::Ours {
        let others = claim.owner_references().iter().filter(|it| it.controller != Some(true));
        let patch = json!({"metadata": {"ownerReferences": Vec::from_iter(others)}});
        api.patch(claim, patch).await.with_context(|| format!("releasing claim {name}"))?;
    }

    let size = &storage.size;
    let is_bound = claim.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Bound"));
    let is_smaller = requested_size(claim)
        .is_some_and(|(_, has)| bytes::parse(size).is_ok_and(|wanted| has < wanted));
    if !(stays && is_bound && is_smaller) {
        return Ok(());
    }
    match api.patch(claim, json!({"spec": {"resources": {"requests": {"storage": size}}}})).await {
        Ok(()) => api.event("VolumeGrowing", &format!("Claim {name} now asks for {size}.")),
        Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_invalid() => {
            let message = format!(
                "Claim {name} can't grow to {size}; allow expansion in its StorageClass, or set storage.size back. {}",
                status.message
            );
            provisioner.stall("VolumeNotGrowing", message);
        }
        Err(error) => return Err(error).with_context(|| format!("growing claim {name}")),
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
        if runs && observed.snapshot.is_up(*id) && observed.cluster_id.is_some() {
            api.annotate(claim, names::CLUSTER_ID, observed.cluster_id.as_deref()).await?;
        }
    }
    Ok(())
}
