//! Reads and writes a cluster's own Secrets, by name: the operator has no right to list them.

use std::collections::BTreeMap;

use anyhow::Context as _;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Resource, ResourceExt};

use crate::{
    cluster::provision::Provision,
    conditions::{Cause, Progress},
    owned::{Ownership, ownership},
};

/// One of the cluster's Secrets, which need not exist yet.
pub struct OwnSecret {
    stored: Option<Secret>,
    name: String,
}

/// A key's value, or nothing.
pub fn text(secret: &Secret, key: &str) -> String {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
}

/// Anyone's Secret.
pub async fn read(provision: &Provision<'_>, name: &str) -> anyhow::Result<Option<Secret>> {
    let found = provision.kubernetes.api().get_opt(name).await;
    found.with_context(|| format!("reading Secret {name}"))
}

/// Deletes a Secret, if it is the cluster's.
pub async fn delete(provision: &Provision<'_>, name: &str) -> anyhow::Result<()> {
    let kubernetes = provision.kubernetes;
    match read(provision, name).await? {
        Some(secret) if ownership(kubernetes.cluster, secret.meta()) != Ownership::Foreign => {
            kubernetes.delete(&secret).await
        }
        _ => Ok(()),
    }
}

impl OwnSecret {
    /// Returns `None`, and notes why, if the name is taken.
    pub async fn open(provision: &mut Provision<'_>, name: String) -> anyhow::Result<Option<Self>> {
        let mut stored = read(provision, &name).await?;
        let Some(secret) = &mut stored else { return Ok(Some(Self { stored, name })) };
        let obstacle = match ownership(provision.kubernetes.cluster, secret.meta()) {
            Ownership::Ours | Ownership::Orphan => {
                provision.keep_with_claims(secret).await?;
                return Ok(Some(Self { stored, name }));
            }
            Ownership::Predecessor => Provision::waiting_for_predecessor(&name),
            Ownership::Foreign => Progress::Stalled(Cause::new(
                "Conflict",
                format!("Secret {name} exists and is not this cluster's. Remove it."),
            )),
        };
        provision.obstacles.push(obstacle);
        Ok(None)
    }

    pub fn stored(&self) -> Option<&Secret> {
        self.stored.as_ref()
    }

    /// Makes these its only keys, and returns it. `None`, with an obstacle, if Kubernetes refuses.
    pub async fn write(
        self,
        provision: &mut Provision<'_>,
        keys: Vec<(&str, String)>,
    ) -> anyhow::Result<Option<Secret>> {
        let data: BTreeMap<_, _> =
            keys.into_iter().map(|(key, value)| (key.into(), ByteString(value.into()))).collect();
        match self.stored {
            Some(secret) if secret.data.as_ref() == Some(&data) => Ok(Some(secret)),
            Some(secret) => {
                let (api, secret) =
                    (provision.kubernetes.api(), Secret { data: Some(data), ..secret });
                let replaced = api.replace(&secret.name_any(), &Default::default(), &secret).await;
                replaced.map(Some).with_context(|| format!("updating Secret {}", self.name))
            }
            None => {
                let metadata = provision.secret_metadata(self.name);
                provision.create(&Secret { metadata, data: Some(data), ..Default::default() }).await
            }
        }
    }
}
