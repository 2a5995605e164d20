//! Creates and adopts a cluster's objects, and collects what stands in the way.

use anyhow::Context as _;
use k8s_openapi::{
    api::core::v1::Secret,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{ResourceExt, api::PostParams};
use serde::Serialize;
use serde_json::json;

use super::api::{ClusterApi, describe};
use crate::{
    cache::Namespaced,
    conditions::ReadyState,
    owned::{self, MANAGER, Ownership},
};

pub struct Provisioner<'a> {
    pub api: ClusterApi<'a>,
    /// The owners that a Secret has besides the KafkaCluster.
    pub claims: &'a [OwnerReference],
    pub obstacles: Vec<ReadyState>,
}

impl Provisioner<'_> {
    pub fn stall(&mut self, reason: &str, message: String) {
        self.obstacles.push(ReadyState::stalled(reason, message));
    }

    pub fn wait_for_predecessor(&mut self, name: &str) {
        let message =
            format!("Waiting for Kubernetes to delete {name}, of the last cluster of this name.");
        self.obstacles.push(ReadyState::progressing("Starting", message));
    }

    /// Returns `None`, and notes why, if the API server refuses.
    pub async fn create<K: Namespaced + Serialize>(
        &mut self,
        new: &K,
    ) -> anyhow::Result<Option<K>> {
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), dry_run: false };
        let (what, created) = (describe(new), self.api.of().create(&params, new).await);
        match created {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                let advice = "Remove it, or give the cluster another name.";
                self.stall(
                    "Conflict",
                    format!("{what} exists and is not this cluster's. {advice}"),
                );
            }
            Err(kube::Error::Api(status)) if status.is_invalid() || status.code == 400 => {
                let text =
                    format!("Kubernetes refuses {what}; correct the spec. {}", status.message);
                self.stall("InvalidConfig", text);
            }
            Err(kube::Error::Api(status)) if status.is_forbidden() => {
                self.stall(
                    "PodNotStarting",
                    format!("Kubernetes refuses {what}: {}", status.message),
                );
            }
            other => return other.map(Some).with_context(|| format!("creating {what}")),
        }
        Ok(None)
    }

    /// Takes up what was made for a cluster of this name, and has no owner now.
    pub async fn adopt<K: Namespaced>(&self, object: &mut K) -> anyhow::Result<()> {
        if self.api.ownership(object) != Ownership::Orphan {
            return Ok(());
        }
        let all = [object.owner_references(), &owned::owner_references(self.api.cluster)].concat();
        let patched = self.api.patch(object, json!({"metadata": {"ownerReferences": all}})).await;
        patched.with_context(|| format!("taking up {}", describe(object)))
    }

    /// Adopts a Secret, and makes the claims its owners too. Kubernetes deletes an object with the
    /// last of its owners, so the passwords and keys last as long as the data that they guard.
    pub async fn keep_with_claims(&self, secret: &mut Secret) -> anyhow::Result<()> {
        self.adopt(secret).await?;
        let owners = secret.owner_references();
        let new = self.claims.iter().filter(|claim| owners.iter().all(|it| it.uid != claim.uid));
        let all: Vec<_> = owners.iter().chain(new).collect();
        if all.len() == owners.len() {
            return Ok(());
        }
        let patch = json!({"metadata": {"ownerReferences": all}});
        let patched = self.api.patch(secret, patch).await;
        patched.with_context(|| format!("making the claims own {}", describe(secret)))
    }

    /// The metadata of a new Secret, with the owners that [`Self::keep_with_claims`] gives.
    pub fn secret_metadata(&self, name: String) -> ObjectMeta {
        let mut metadata = owned::metadata(self.api.cluster, name);
        metadata.owner_references.get_or_insert_default().extend_from_slice(self.claims);
        metadata
    }
}
