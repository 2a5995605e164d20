//! Gives each broker an address that outlasts its pods.
//!
//! A new pod has a new IP, and DNS caches give out the old one for half a minute. A Service's IP
//! stays, so nobody waits. A broker without one, or whose certificate lacks that name, goes by its
//! pod's name.

use std::collections::BTreeSet;

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use serde_json::json;

use super::{
    api::{ClusterApi, typed},
    broker_pods::BrokerPods,
    names::{self, CLIENT_PORT, INTERNAL_PORT},
    pod_state::broker_args,
    provisioner::Provisioner,
};
use crate::owned;

/// What brokers are dialled by.
#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    pub cluster: &'a KafkaCluster,
    pub domain: &'a str,
    /// The brokers that go by their Service.
    pub stable: &'a BTreeSet<BrokerId>,
}

impl Addresses<'_> {
    pub fn of(&self, id: BrokerId, port: i32) -> String {
        let host = if self.stable.contains(&id) { names::stable_host } else { names::broker_host };
        format!("{}:{port}", host(self.cluster, self.domain, id))
    }
}

/// The brokers that can go by their Service, with TLS or without.
pub fn stable(api: ClusterApi, pods: &BrokerPods, with_tls: bool) -> BTreeSet<BrokerId> {
    let served = pods.objects.services.iter().filter_map(|it| broker_of(api.cluster, it));
    let is_covered = |&id: &BrokerId| {
        pods.credentials.covered.contains(&names::stable_host(api.cluster, api.domain(), id))
    };
    served.filter(|id| !with_tls || is_covered(id)).collect()
}

/// Whether a pod's broker tells others its Service's name.
pub fn is_advertised(cluster: &KafkaCluster, id: BrokerId, pod: &Pod) -> bool {
    let flag = format!("--advertise={}.", names::stable_service(cluster, id));
    broker_args(pod).iter().any(|arg| arg.starts_with(&flag))
}

/// Makes the brokers' Services, and deletes those whose id won't soon be used again.
pub async fn provide(provisioner: &Provisioner<'_>, pods: &mut BrokerPods) -> anyhow::Result<()> {
    let (api, services) = (provisioner.api, &mut pods.objects.services);
    let next_id = pods.brokers.keys().last().map_or(0, |id| id + 1);
    let is_spare = |it: &mut Service| broker_of(api.cluster, it).is_some_and(|id| id > next_id);
    for service in Vec::from_iter(services.extract_if(.., is_spare)) {
        api.delete(&service).await?;
    }
    // A quota or a taken name costs only speed, so it stalls nothing.
    let mut lenient = Provisioner { obstacles: Vec::new(), ..*provisioner };
    for &id in pods.brokers.keys() {
        match services.iter_mut().find(|it| broker_of(api.cluster, it) == Some(id)) {
            Some(found) => provisioner.adopt(found).await?,
            None => services.extend(lenient.create(&service(api.cluster, id)).await?),
        }
    }
    for obstacle in lenient.obstacles {
        tracing::debug!("a broker goes by its pod's name: {}", obstacle.cause().message);
    }
    Ok(())
}

fn broker_of(cluster: &KafkaCluster, service: &Service) -> Option<BrokerId> {
    let id = service.labels().get(names::BROKER_LABEL)?.parse().ok()?;
    (service.name_any() == names::stable_service(cluster, id)).then_some(id)
}

fn service(cluster: &KafkaCluster, id: BrokerId) -> Service {
    let mut metadata = owned::metadata(cluster, names::stable_service(cluster, id));
    metadata.labels = Some(names::broker_labels(cluster, id));
    let port = |name, port| json!({"name": name, "port": port, "appProtocol": "tcp"});
    typed(json!({
        "metadata": metadata,
        "spec": {
            "selector": names::broker_labels(cluster, id),
            // Brokers must find each other to become ready.
            "publishNotReadyAddresses": true,
            "ports": [port("kafka", CLIENT_PORT), port("kafka-internal", INTERNAL_PORT)],
        },
    }))
}
