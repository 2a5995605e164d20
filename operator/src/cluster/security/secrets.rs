//! Reads and writes a cluster's own Secrets, by name: the operator has no right to list them.

use std::collections::BTreeMap;

use anyhow::Context as _;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;

use crate::{cluster::provisioner::Provisioner, owned::Ownership};

/// One of the cluster's Secrets, which need not exist yet.
pub struct OwnSecret {
    pub stored: Option<Secret>,
    name: String,
}

/// A key's value, or nothing.
pub fn text(secret: &Secret, key: &str) -> String {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
}

impl OwnSecret {
    /// Returns `None`, and notes why, if the name is taken.
    pub async fn open(
        provisioner: &mut Provisioner<'_>,
        name: String,
    ) -> anyhow::Result<Option<Self>> {
        let (api, mut stored) = (provisioner.api, provisioner.api.get(&name).await?);
        let Some(secret) = &mut stored else { return Ok(Some(Self { stored, name })) };
        match api.ownership(secret) {
            Ownership::Ours | Ownership::Orphan => {
                provisioner.keep_with_claims(secret).await?;
                return Ok(Some(Self { stored, name }));
            }
            Ownership::Predecessor => provisioner.wait_for_predecessor(&name),
            Ownership::Foreign => {
                let message = format!("Secret {name} exists and is not this cluster's. Remove it.");
                provisioner.stall("Conflict", message);
            }
        }
        Ok(None)
    }

    /// Makes these its only keys, and returns it. `None`, with an obstacle, if Kubernetes refuses.
    pub async fn write(
        self,
        provisioner: &mut Provisioner<'_>,
        keys: Vec<(&str, String)>,
    ) -> anyhow::Result<Option<Secret>> {
        let data: BTreeMap<_, _> =
            keys.into_iter().map(|(key, value)| (key.into(), ByteString(value.into()))).collect();
        match self.stored {
            Some(secret) if secret.data.as_ref() == Some(&data) => Ok(Some(secret)),
            Some(secret) => {
                let (api, secret) = (provisioner.api.of(), Secret { data: Some(data), ..secret });
                let replaced = api.replace(&secret.name_any(), &Default::default(), &secret).await;
                replaced.map(Some).with_context(|| format!("updating Secret {}", self.name))
            }
            None => {
                let metadata = provisioner.secret_metadata(self.name);
                provisioner
                    .create(&Secret { metadata, data: Some(data), ..Default::default() })
                    .await
            }
        }
    }
}
