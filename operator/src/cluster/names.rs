//! The names, ports, labels and annotations of a cluster's objects.

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use kube::ResourceExt;

pub const CLIENT_PORT: i32 = 9092;
pub const INTERNAL_PORT: i32 = 9093;
pub const HTTP_PORT: i32 = 9094;

/// The broker's container.
pub const CONTAINER: &str = "broker";
/// The key of the cluster secret in its Secret.
pub const SECRET_KEY: &str = "secret";

/// On pods and claims: the broker's id.
pub const BROKER_LABEL: &str = "evenkeel.dev/broker";

/// On a claim: the cluster that its broker has joined.
pub const CLUSTER_ID: &str = "evenkeel.dev/cluster-id";
/// On a claim: its broker's rack, or "". No broker can have run on a claim that lacks it.
pub const RACK: &str = "evenkeel.dev/rack";
/// On a claim: how far its broker has got in leaving.
pub const LEAVING: &str = "evenkeel.dev/leaving";
/// On a pod: a digest of the fields of the spec that it was made from.
pub const REVISION: &str = "evenkeel.dev/revision";
/// On a pod: the settings in its file, as JSON.
pub const CONFIG: &str = "evenkeel.dev/config";
/// On a pod: the name of the ConfigMap that it waits for.
pub const CONFIG_MAP: &str = "evenkeel.dev/config-map";

/// A broker's pod, and its claim.
pub fn broker(cluster: &KafkaCluster, id: BrokerId) -> String {
    format!("{}-{id}", cluster.name_any())
}

/// The headless Service that gives each broker its name in DNS.
pub fn headless_service(cluster: &KafkaCluster) -> String {
    format!("{}-brokers", cluster.name_any())
}

/// The Secret by which brokers know each other and the operator.
pub fn secret(cluster: &KafkaCluster) -> String {
    format!("{}-cluster-secret", cluster.name_any())
}

/// Where one broker listens on `port`.
pub fn broker_address(cluster: &KafkaCluster, domain: &str, id: BrokerId, port: i32) -> String {
    let service = service_host(cluster, &headless_service(cluster), domain);
    format!("{}.{service}:{port}", broker(cluster, id))
}

/// What clients set `bootstrap.servers` to.
pub fn bootstrap_address(cluster: &KafkaCluster, domain: &str) -> String {
    format!("{}:{CLIENT_PORT}", service_host(cluster, &cluster.name_any(), domain))
}

fn service_host(cluster: &KafkaCluster, service: &str, domain: &str) -> String {
    format!("{service}.{}.svc.{domain}", cluster.namespace().unwrap_or_default())
}

/// `broker 2`, or `brokers 2, 3`.
pub fn list_brokers(ids: impl IntoIterator<Item = BrokerId>) -> String {
    let ids: Vec<_> = ids.into_iter().map(|id| id.to_string()).collect();
    format!("broker{} {}", if ids.len() == 1 { "" } else { "s" }, ids.join(", "))
}
