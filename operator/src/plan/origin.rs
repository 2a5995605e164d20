//! How to reach an attached cluster's brokers, kept beside its record for after its deletion.

use anyhow::Context as _;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{Attach, KafkaCluster, Moves};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, ResourceExt};
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::cache::Key;

/// What it takes to wind an attached cluster down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub attach: Attach,
    pub moves: Moves,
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
    pub fn is_genuine(&self, secret_uid: Option<&str>) -> bool {
        let is_signed = |uid| self.signature == Some(sign(uid, &self.attach));
        self.attach.secret_name.is_empty() || secret_uid.is_some_and(is_signed)
    }
}

/// The key is the Secret's uid, which only its readers know.
fn sign(secret_uid: &str, attach: &Attach) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret_uid.as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, attach.bootstrap_servers.as_bytes()))
}

pub(super) async fn secret_uid(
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
