//! Finds the attached clusters that were deleted during a move while no operator ran.
//!
//! Such a cluster's record stays, and says how to reach its brokers.

use std::time::Duration;

use evenkeel_crds::{KafkaCluster, KafkaClusterSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{origin::secret_uid, store};
use crate::{
    cache::Key,
    conditions::describe_failure,
    owned::{self, MANAGER},
};

const RETRY_AFTER: Duration = Duration::from_secs(30);

/// The clusters, in one namespace or in all, whose record has no owner.
pub async fn with_unowned_record(client: &Client, namespace: Option<&str>) -> Vec<Key> {
    let api: Api<ConfigMap> = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let ours = ListParams::default().labels(&format!("{}={MANAGER}", owned::MANAGED_BY_LABEL));
    let maps = loop {
        match api.list_metadata(&ours).await {
            Ok(maps) => break maps,
            Err(error) => tracing::warn!(%error, "can't list the records of moves; retrying"),
        }
        tokio::time::sleep(RETRY_AFTER).await;
    };
    let unowned = maps.iter().filter(|map| map.owner_references().is_empty());
    let cluster = unowned.filter_map(|map| {
        let name = map.labels().get(owned::CLUSTER_LABEL)?.clone();
        (map.name_any() == store::name_for(&name)).then(|| Key { name, ..Key::of(map) })
    });
    cluster.collect()
}

/// A stand-in for a cluster that doesn't exist, if its record has something to undo.
pub async fn deleted_cluster(client: &Client, key: &Key) -> Option<KafkaCluster> {
    let found = read(client, key).await.inspect_err(|error| {
        let why = describe_failure(error);
        tracing::warn!(cluster = %key, "a deleted cluster's moves may be left; apply it again: {why}");
    });
    found.ok()?
}

async fn read(client: &Client, key: &Key) -> anyhow::Result<Option<KafkaCluster>> {
    let mut cluster = KafkaCluster::new(&key.name, KafkaClusterSpec::default());
    cluster.metadata.namespace = Some(key.namespace.clone());
    let Some(origin) = store::peek(client, &cluster).await?.origin else { return Ok(None) };
    anyhow::ensure!(
        origin.is_genuine(secret_uid(client, key, &origin.attach).await?.as_deref()),
        "Secret {} is not the one that its moves were started with",
        origin.attach.secret_name
    );
    (cluster.spec.attach, cluster.spec.moves) = (Some(origin.attach), origin.moves);
    Ok(Some(cluster))
}
