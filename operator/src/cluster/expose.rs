//! Access from outside the pod network: a Service for each broker, and one to bootstrap from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context as _;
use evenkeel_crds::{Expose, KafkaCluster, ServiceType};
use evenkeel_planner::BrokerId;
use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{Node, Pod, Service},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    api::{describe, typed},
    names::{self, CLIENT_PORT, broker_labels},
    objects::Objects,
    provisioner::Provisioner,
};
use crate::{conditions::ReadyState, owned};

/// The name of the port in pods and Services. A pod that lacks it gets no traffic from outside.
pub const PORT_NAME: &str = "kafka-external";

/// On a Service: the keys that came from `expose.annotations`, so that a removed one can be told
/// from those that controllers add.
const USERS_KEYS: &str = "evenkeel.dev/annotations";

/// How long a cloud may take to make a load balancer.
const PROVISIONING: SignedDuration = SignedDuration::from_mins(5);

/// Stands for the address of a pod's node, until the pod has one.
const NODE: &str = "{node}";

/// Where a Service is reached from outside, as `HOST:PORT`. The host may be [`NODE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalEndpoint(pub String);

impl ExternalEndpoint {
    /// `None` until a load balancer has its address.
    fn of(service: &Service) -> Option<Self> {
        let spec = service.spec.as_ref()?;
        let port = spec.ports.as_ref()?.first()?;
        if spec.type_.as_deref() == Some("NodePort") {
            return Some(Self(format!("{NODE}:{}", port.node_port?)));
        }
        let ingress = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
        let host = ingress.hostname.as_ref().or(ingress.ip.as_ref())?;
        Some(Self(format!("{}:{}", bracketed(host), port.port)))
    }

    /// The one that a pod was made for.
    pub fn of_pod(pod: &Pod) -> Option<Self> {
        pod.annotations().get(names::ENDPOINT).cloned().map(Self)
    }

    /// Its address for a broker on a node with this host.
    pub fn address(&self, node: &str) -> String {
        self.0.replace(NODE, &bracketed(node))
    }
}

/// A host as it stands before a port.
pub fn bracketed(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.to_owned() }
}

/// The host of `HOST:PORT`.
pub fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// The address of a node that reaches furthest.
pub fn node_host(node: &Node) -> Option<&str> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    let mut kinds = ["ExternalDNS", "ExternalIP", "InternalIP", "InternalDNS", "Hostname"].iter();
    let best = kinds.find_map(|kind| addresses.iter().find(|address| address.type_ == *kind));
    best.map(|address| address.address.as_str())
}

/// The endpoint of broker `id`'s Service, or with `None` of the bootstrap Service.
pub fn endpoint(
    cluster: &KafkaCluster,
    objects: &Objects,
    id: Option<BrokerId>,
) -> Option<ExternalEndpoint> {
    let (expose, name) = (cluster.spec.expose.as_ref()?, names::external_service(cluster, id));
    let service = objects.services.iter().find(|service| service.name_any() == name)?;
    let Some(host) = host(expose, id) else { return ExternalEndpoint::of(service) };
    let port = match expose.service_type {
        ServiceType::NodePort => service.spec.as_ref()?.ports.as_ref()?.first()?.node_port?,
        ServiceType::LoadBalancer => CLIENT_PORT,
    };
    Some(ExternalEndpoint(format!("{host}:{port}")))
}

/// The name that the spec gives broker `id`, or with `None` the bootstrap Service.
fn host(expose: &Expose, id: Option<BrokerId>) -> Option<String> {
    id.map_or(expose.bootstrap_host.clone(), |id| Some(with_id(expose.broker_host.as_ref()?, id)))
}

fn with_id(text: &str, id: BrokerId) -> String {
    text.replace("{id}", &id.to_string())
}

/// The addresses that brokers tell clients outside.
pub fn advertised(objects: &Objects) -> impl Iterator<Item = &String> {
    objects.pods.values().filter_map(|pod| pod.annotations().get(names::EXTERNAL_ADDRESS))
}

/// What clients outside bootstrap from. A node port is given on each node that has a broker.
pub fn bootstrap_addresses(cluster: &KafkaCluster, objects: &Objects) -> BTreeSet<String> {
    let Some(endpoint) = endpoint(cluster, objects, None) else { return BTreeSet::new() };
    advertised(objects).map(|address| endpoint.address(host_of(address))).collect()
}

/// Makes the Services of `brokers` match `expose`, and deletes the others.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    services: &mut Vec<Service>,
    brokers: &BTreeSet<BrokerId>,
    expose: Option<&Expose>,
) -> anyhow::Result<()> {
    let api = provisioner.api;
    let ids = brokers.iter().copied().map(Some).chain([None]);
    let wanted: Vec<_> = ids.filter_map(|id| Some(service(api.cluster, expose?, id))).collect();
    let is_unwanted = |found: &mut Service| {
        let wanted = wanted.iter().find(|service| service.name_any() == found.name_any());
        // A class can't be edited, and a Service with no address yet has nothing to lose.
        let is_mistaken = |wanted: &Service| {
            class(wanted).is_some_and(|it| class(found) != Some(it))
                && ExternalEndpoint::of(found).is_none()
        };
        found.annotations().contains_key(USERS_KEYS) && wanted.is_none_or(is_mistaken)
    };
    for service in services.extract_if(.., is_unwanted).collect::<Vec<_>>() {
        api.delete(&service).await?;
    }
    for wanted in wanted {
        let name = wanted.name_any();
        let Some(found) = services.iter_mut().find(|found| found.name_any() == name) else {
            services.extend(provisioner.create(&wanted).await?);
            continue;
        };
        provisioner.adopt(found).await?;
        let Some(patch) = patch(found, &wanted) else { continue };
        match api.patch(found, patch).await {
            Err(kube::Error::Api(status)) if status.is_invalid() || status.is_forbidden() => {
                let message = format!(
                    "Kubernetes refuses to change Service {name}; correct spec.expose. {}",
                    status.message
                );
                provisioner.stall("InvalidConfig", message);
            }
            other => other.with_context(|| format!("updating {}", describe(&wanted)))?,
        }
    }
    Ok(())
}

/// What to report while a Service waits for its load balancer.
pub fn progress(objects: &Objects, now: Timestamp) -> Option<ReadyState> {
    let pending = objects.services.iter().find(|service| {
        service.annotations().contains_key(USERS_KEYS) && ExternalEndpoint::of(service).is_none()
    })?;
    let name = pending.name_any();
    let message = format!(
        "Service {name} has no address yet; see `kubectl describe service {name}`. Without load \
         balancers, use spec.expose.type NodePort."
    );
    let is_late = pending.creation_timestamp().is_some_and(|made| now > made.0 + PROVISIONING);
    Some(match is_late {
        true => ReadyState::stalled("NoExternalAddress", message),
        false => ReadyState::progressing("Exposing", message),
    })
}

fn service(cluster: &KafkaCluster, expose: &Expose, id: Option<BrokerId>) -> Service {
    let mut metadata = owned::metadata(cluster, names::external_service(cluster, id));
    let mut annotations = expose.annotations.clone();
    annotations.extend(match id {
        Some(id) => {
            expose.broker_annotations.iter().map(|(k, v)| (k.clone(), with_id(v, id))).collect()
        }
        None => expose.bootstrap_annotations.clone(),
    });
    annotations.insert(USERS_KEYS.to_owned(), annotations.keys().join(","));
    metadata.annotations = Some(annotations);
    let selector =
        id.map_or_else(|| owned::labels(&cluster.name_any()), |id| broker_labels(cluster, id));
    // A broker's node port is dialled on its own node, so the client's address need not be hidden.
    let is_local = id.is_some()
        && expose.service_type == ServiceType::NodePort
        && expose.broker_host.is_none();
    typed(json!({
        "metadata": metadata,
        "spec": {
            "type": expose.service_type,
            "loadBalancerClass": expose.load_balancer_class,
            "selector": selector,
            "externalTrafficPolicy": if is_local { "Local" } else { "Cluster" },
            // A broker may lead some partitions while it still catches up on others.
            "publishNotReadyAddresses": id.is_some(),
            "ports": [{"name": PORT_NAME, "port": CLIENT_PORT, "targetPort": PORT_NAME}],
        },
    }))
}

fn class(service: &Service) -> Option<&String> {
    service.spec.as_ref()?.load_balancer_class.as_ref()
}

/// The merge patch that makes `found` as wanted, and keeps its node port and others' annotations.
fn patch(found: &Service, wanted: &Service) -> Option<Value> {
    let earlier = found.annotations().get(USERS_KEYS).into_iter().flat_map(|keys| keys.split(','));
    let mut annotations: BTreeMap<_, _> = earlier.map(|key| (key, None)).collect();
    annotations.extend(wanted.annotations().iter().map(|(key, value)| (&**key, Some(value))));
    annotations.retain(|key, value| found.annotations().get(*key) != *value);
    let routing = |service: &Service| {
        let spec = service.spec.clone().unwrap_or_default();
        let mut routing =
            json!({"type": spec.type_, "externalTrafficPolicy": spec.external_traffic_policy});
        // Left out, it is a webhook's to set.
        if class(wanted).is_some() {
            routing["loadBalancerClass"] = json!(spec.load_balancer_class);
        }
        routing
    };
    (!annotations.is_empty() || routing(found) != routing(wanted))
        .then(|| json!({"metadata": {"annotations": annotations}, "spec": routing(wanted)}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service_for(expose: &str) -> Service {
        let cluster = KafkaCluster::new("demo", Default::default());
        service(&cluster, &evenkeel_crds::yaml::from_str(expose).unwrap(), Some(0))
    }

    #[test]
    fn an_annotation_that_left_the_spec_goes_and_a_controllers_stays() {
        let mut found = service_for("annotations: {old: a, same: b}");
        found.annotations_mut().insert("cloud".into(), "c".into());
        assert_eq!(patch(&found, &service_for("annotations: {old: a, same: b}")), None);
        let patch = patch(&found, &service_for("annotations: {same: b}")).unwrap();
        assert_eq!(patch["metadata"]["annotations"], json!({"old": null, USERS_KEYS: "same"}));
    }

    #[test]
    fn a_load_balancer_has_no_endpoint_until_it_has_an_address() {
        let mut service = service_for("type: LoadBalancer");
        assert_eq!(ExternalEndpoint::of(&service), None);
        service.status = typed(json!({"loadBalancer": {"ingress": [{"ip": "fd00::1"}]}}));
        let address = ExternalEndpoint::of(&service).unwrap().address("unused");
        assert_eq!((&*address, host_of(&address)), ("[fd00::1]:9092", "fd00::1"));
    }

    #[test]
    fn a_nodes_public_address_comes_before_its_private_one() {
        let node: Node = typed(json!({"status": {"addresses": [
            {"type": "InternalIP", "address": "10.0.0.1"},
            {"type": "ExternalIP", "address": "192.0.2.1"},
        ]}}));
        assert_eq!(node_host(&node), Some("192.0.2.1"));
    }
}
