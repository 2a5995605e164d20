//! The names, ports, labels and annotations of a cluster's objects.

use std::collections::BTreeMap;

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use kube::ResourceExt;

pub const CLIENT_PORT: i32 = 9092;
pub const INTERNAL_PORT: i32 = 9093;
pub const HTTP_PORT: i32 = 9094;
pub const EXTERNAL_PORT: i32 = 9095;

/// The broker's container.
pub const CONTAINER: &str = "broker";
/// The key of the cluster secret in its Secret.
pub const SECRET_KEY: &str = "secret";
/// The keys of a TLS Secret, as cert-manager names them.
pub const CERTIFICATE_KEY: &str = "tls.crt";
pub const PRIVATE_KEY: &str = "tls.key";
pub const CA_KEY: &str = "ca.crt";
/// The keys of a login's Secret.
pub const CLIENT_CA_KEY: &str = "clients.crt";
pub const ISSUER_CA_KEY: &str = "issuer.crt";
pub const PASSWORD_KEY: &str = "password";
pub const PROPERTIES_KEY: &str = "client.properties";
pub const LIBRDKAFKA_KEY: &str = "librdkafka.properties";

/// On pods and claims: the broker's id.
pub const BROKER_LABEL: &str = "evenkeel.dev/broker";
/// On those of a broker in a pool: its name.
pub const POOL_LABEL: &str = "evenkeel.dev/pool";

/// On a claim: the cluster that its broker has joined.
pub const CLUSTER_ID: &str = "evenkeel.dev/cluster-id";
/// On a claim: the operator made it, so it is no restored copy of another.
pub const MADE_EMPTY: &str = "evenkeel.dev/made-empty";
/// On a claim: `storage.storageClassName` when it was made. Its own has the default filled in.
pub const STORAGE_CLASS: &str = "evenkeel.dev/storage-class";
/// On a claim: when the operator last changed its size.
pub const RESIZED_AT: &str = "evenkeel.dev/resized-at";
/// On a claim: the cluster's logins, `SCRAM` or `None`.
pub const AUTH: &str = "evenkeel.dev/auth";
/// On a claim: whether the cluster has TLS.
pub const TLS: &str = "evenkeel.dev/tls";
/// On a claim: the keys of `spec.config` that may be set as dynamic defaults, as JSON.
pub const CONFIG_KEYS: &str = "evenkeel.dev/config-keys";
/// On a claim: its broker's rack, or "". One that was made empty and lacks this is still empty.
pub const RACK: &str = "evenkeel.dev/rack";
/// On a claim: how far its broker has got in leaving.
pub const LEAVING: &str = "evenkeel.dev/leaving";
/// On a claim: its broker could not start apart from the others. On a pod: it insists on that.
pub const SPREAD: &str = "evenkeel.dev/spread";
/// On the claim of the broker that recovers a lost quorum, and on each pod that is made meanwhile.
pub const RECOVERY: &str = "evenkeel.dev/recovery";
/// On a pod: a digest of the fields of the spec that it was made from.
pub const REVISION: &str = "evenkeel.dev/revision";
/// On a pod: the settings in its file, as JSON.
pub const CONFIG: &str = "evenkeel.dev/config";
/// On a pod: the name of the ConfigMap that it waits for.
pub const CONFIG_MAP: &str = "evenkeel.dev/config-map";
/// On a pod: the endpoint of its Service, if it listens for clients outside.
pub const ENDPOINT: &str = "evenkeel.dev/endpoint";
/// On such a pod, once it has a node: the address that it tells those clients.
pub const EXTERNAL_ADDRESS: &str = "evenkeel.dev/external-address";
/// On a pod: the versions of the Secrets that it mounts.
pub const SECRETS_VERSION: &str = "evenkeel.dev/secrets-version";

/// A broker's pod, and its claim.
pub fn broker(cluster: &KafkaCluster, id: BrokerId) -> String {
    format!("{}-{id}", cluster.name_any())
}

/// The labels of a broker's pod and claim.
pub fn broker_labels(cluster: &KafkaCluster, id: BrokerId) -> BTreeMap<String, String> {
    let mut labels = crate::owned::labels(&cluster.name_any());
    labels.insert(BROKER_LABEL.to_owned(), id.to_string());
    labels
}

/// The same, with the broker's pool.
pub fn pool_labels(
    cluster: &KafkaCluster,
    id: BrokerId,
    pool: Option<&str>,
) -> BTreeMap<String, String> {
    let mut labels = broker_labels(cluster, id);
    labels.extend(pool.map(|pool| (POOL_LABEL.to_owned(), pool.to_owned())));
    labels
}

/// The Service that gives one broker an address which outlasts its pods.
pub fn stable_service(cluster: &KafkaCluster, id: BrokerId) -> String {
    format!("{}-broker", broker(cluster, id))
}

/// That Service's name in DNS.
pub fn stable_host(cluster: &KafkaCluster, domain: &str, id: BrokerId) -> String {
    service_host(cluster, &stable_service(cluster, id), domain)
}

/// The Secret that brokers read the certificate for clients outside from.
pub fn external_certificates(cluster: &KafkaCluster) -> String {
    format!("{}-external-certs", cluster.name_any())
}

/// The Secret that brokers read the CAs of clients, and of their tokens' issuer, from.
pub fn authorities(cluster: &KafkaCluster) -> String {
    format!("{}-login-cas", cluster.name_any())
}

/// The headless Service that gives each broker its name in DNS.
pub fn headless_service(cluster: &KafkaCluster) -> String {
    format!("{}-brokers", cluster.name_any())
}

/// The Secret by which brokers know each other and the operator.
pub fn secret(cluster: &KafkaCluster) -> String {
    format!("{}-cluster-secret", cluster.name_any())
}

/// The Secret that brokers read their certificate from. `NAME-tls` is left for the user's own.
pub fn certificates(cluster: &KafkaCluster) -> String {
    format!("{}-broker-certs", cluster.name_any())
}

/// The Secret with the operator's CA, which no pod mounts.
pub fn authority(cluster: &KafkaCluster) -> String {
    format!("{}-cluster-ca", cluster.name_any())
}

/// The Secret that brokers take the object store's login from.
pub fn store_login(cluster: &KafkaCluster) -> String {
    format!("{}-broker-store", cluster.name_any())
}

/// The Secret of the user `admin`.
pub fn admin(cluster: &KafkaCluster) -> String {
    format!("{}-admin", cluster.name_any())
}

/// The Secret of one of `spec.users`.
pub fn user(cluster: &KafkaCluster, name: &str) -> String {
    format!("{}-user-{name}", cluster.name_any())
}

/// The Service by which clients outside reach a broker, or with `None` any.
pub fn external_service(cluster: &KafkaCluster, id: Option<BrokerId>) -> String {
    format!("{}-external", id.map_or_else(|| cluster.name_any(), |id| broker(cluster, id)))
}

/// The name in DNS of one broker's pod.
pub fn broker_host(cluster: &KafkaCluster, domain: &str, id: BrokerId) -> String {
    let service = service_host(cluster, &headless_service(cluster), domain);
    format!("{}.{service}", broker(cluster, id))
}

/// Every broker's names as patterns, and the short names by which pods reach the cluster.
pub fn aliases(cluster: &KafkaCluster, domain: &str) -> Vec<String> {
    let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
    let mut hosts = vec![
        format!("*.{}", service_host(cluster, &headless_service(cluster), domain)),
        service_host(cluster, "*", domain),
        format!("{name}.{namespace}.svc"),
        name.clone(),
        "localhost".to_owned(),
        "127.0.0.1".to_owned(),
    ];
    // No host's name ends in a number, so every certificate would seem to lack it, and be renewed.
    if !namespace.bytes().all(|byte| byte.is_ascii_digit()) {
        hosts.push(format!("{name}.{namespace}"));
    }
    hosts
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
