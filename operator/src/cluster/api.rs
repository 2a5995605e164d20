//! The API server, within one cluster's namespace.

use anyhow::Context as _;
use evenkeel_crds::KafkaCluster;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    cache::Namespaced,
    context::Context,
    owned::{self, MANAGER, Ownership, ownership},
};

#[derive(Clone, Copy)]
pub struct ClusterApi<'a> {
    pub context: &'a Context,
    pub cluster: &'a KafkaCluster,
}

impl<'a> ClusterApi<'a> {
    pub fn of<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.context.client.clone(), &self.cluster.namespace().unwrap_or_default())
    }

    /// The suffix of Service names in DNS.
    pub fn domain(&self) -> &'a str {
        &self.context.defaults.cluster_domain
    }

    /// Records an Event on the KafkaCluster.
    pub fn event(&self, reason: &str, message: &str) {
        self.context.events.normal(self.cluster, reason, message);
    }

    pub fn warn(&self, reason: &str, message: &str) {
        self.context.events.warning(self.cluster, reason, message);
    }

    pub fn ownership<K: Namespaced>(&self, object: &K) -> Ownership {
        ownership(self.cluster, object.meta())
    }

    /// The object of this name, whoever owns it.
    pub async fn get<K: Namespaced>(&self, name: &str) -> anyhow::Result<Option<K>> {
        self.of().get_opt(name).await.with_context(|| format!("reading {} {name}", K::kind(&())))
    }

    /// The object of this name, unless it is someone else's.
    pub async fn get_own<K: Namespaced>(&self, name: String) -> kube::Result<Option<K>> {
        Ok(self.of().get_opt(&name).await?.filter(|it| self.ownership(it) != Ownership::Foreign))
    }

    pub async fn list_own<K: Namespaced>(&self) -> kube::Result<Vec<K>> {
        let params = ListParams::default().labels(&owned::selector(&self.cluster.name_any()));
        let mut items = self.of::<K>().list(&params).await?.items;
        items.retain(|item| self.ownership(item) != Ownership::Foreign);
        items.iter_mut().for_each(|item| item.meta_mut().managed_fields = None);
        Ok(items)
    }

    /// A merge patch of this very object, not of a later one with its name.
    pub async fn patch<K: Namespaced>(&self, object: &mut K, mut patch: Value) -> kube::Result<()> {
        patch["metadata"]["uid"] = json!(object.uid());
        let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        *object = self.of().patch(&object.name_any(), &params, &Patch::Merge(patch)).await?;
        Ok(())
    }

    /// Sets an annotation, or with `None` removes it.
    pub async fn annotate<K: Namespaced>(
        &self,
        object: &mut K,
        key: &str,
        value: Option<&str>,
    ) -> anyhow::Result<()> {
        if object.annotations().get(key).map(String::as_str) == value {
            return Ok(());
        }
        let patched = self.patch(object, json!({"metadata": {"annotations": {key: value}}})).await;
        patched.with_context(|| format!("annotating {}", describe(object)))
    }

    /// Deletes this very object, with its grace period.
    pub async fn delete<K: Namespaced>(&self, object: &K) -> anyhow::Result<()> {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: object.uid(), resource_version: None });
        match self.of::<K>().delete(&object.name_any(), &params).await {
            Err(kube::Error::Api(it)) if it.is_not_found() || it.is_conflict() => Ok(()),
            other => other.map(drop).with_context(|| format!("deleting {}", describe(object))),
        }
    }
}

/// `Pod demo-0`.
pub fn describe<K: Namespaced>(object: &K) -> String {
    format!("{} {}", K::kind(&()), object.name_any())
}

/// Builds a Kubernetes type from a literal in this crate, which reads like the YAML people know.
pub fn typed<T: DeserializeOwned>(literal: Value) -> T {
    serde_json::from_value(literal).expect("a literal has the shape of its type")
}
