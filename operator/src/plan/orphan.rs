//! Finds the attached clusters that were deleted during a move while no operator ran.
//!
//! Such a cluster's record stays, and says how to reach its brokers.

use std::time::Duration;

use anyhow::Context as _;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{Attach, KafkaCluster, KafkaClusterSpec, Moves};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client, ResourceExt, api::ListParams};
use ring::hmac;
use serde::{Deserialize, Serialize};

use super::store;
use crate::{
    cache::Key,
    conditions::describe_failure,
    owned::{self, MANAGER},
};

const RETRY_AFTER: Duration = Duration::from_secs(30);

/// What it takes to wind an attached cluster down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    attach: Attach,
    moves: Moves,
    /// Ties the addresses to the Secret. Otherwise whoever may write a ConfigMap could have a login
    /// sent to a server of theirs.
    signature: Option<String>,
}

impl Origin {
    /// `None` unless the cluster is attached. `known` saves reading the Secret.
    pub async fn of(
        client: &Client,
        cluster: &KafkaCluster,
        known: Option<Self>,
    ) -> anyhow::Result<Option<Self>> {
        let Some(attach) = cluster.spec.attach.clone() else { return Ok(None) };
        let signature = match known.filter(|known| known.attach == attach) {
            Some(known) => known.signature,
            None => {
                secret_uid(client, &Key::of(cluster), &attach).await?.map(|uid| sign(&uid, &attach))
            }
        };
        Ok(Some(Self { attach, moves: cluster.spec.moves, signature }))
    }

    /// Whether the addresses may be dialled, given the uid of the Secret as it is now.
    fn is_genuine(&self, secret_uid: Option<&str>) -> bool {
        let is_signed = |uid| self.signature == Some(sign(uid, &self.attach));
        self.attach.secret_name.is_empty() || secret_uid.is_some_and(is_signed)
    }
}

/// The key is the Secret's uid, which only its readers know.
fn sign(secret_uid: &str, attach: &Attach) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret_uid.as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, attach.bootstrap_servers.as_bytes()))
}

async fn secret_uid(
    client: &Client,
    cluster: &Key,
    attach: &Attach,
) -> anyhow::Result<Option<String>> {
    let name = &attach.secret_name;
    if name.is_empty() {
        return Ok(None);
    }
    let found = Api::<Secret>::namespaced(client.clone(), &cluster.namespace).get_opt(name).await;
    Ok(found.with_context(|| format!("reading Secret {name}"))?.and_then(|secret| secret.uid()))
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_sent_only_to_the_addresses_that_it_was_used_for() {
        let attach = Attach { bootstrap_servers: "kafka:9092".into(), secret_name: "login".into() };
        let origin =
            Origin { signature: Some(sign("uid", &attach)), attach, moves: Moves::default() };
        assert!(origin.is_genuine(Some("uid")));
        assert!(!origin.is_genuine(Some("another")) && !origin.is_genuine(None));
        assert!(!Origin { signature: None, ..origin.clone() }.is_genuine(Some("uid")));
        let mut edited = origin;
        edited.attach.bootstrap_servers = "elsewhere:9092".into();
        assert!(!edited.is_genuine(Some("uid")));
    }
}
