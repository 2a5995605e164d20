//! What every pass shares: the API client, the caches, Events and metrics.

use std::sync::Arc;

use anyhow::Context as _;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    cache::{Caches, Managed},
    events::Events,
    metrics::Metrics,
    owned::MANAGER,
};

/// Shared by all workers.
pub struct Context {
    pub client: Client,
    pub caches: Caches,
    pub events: Events,
    pub metrics: Arc<Metrics>,
    pub defaults: Defaults,
}

/// What the operator's flags decide for every cluster.
#[derive(Clone, Debug)]
pub struct Defaults {
    /// The image for new clusters that name none.
    pub image: String,
    /// The pull policy for clusters that name no image.
    pub image_pull_policy: Option<String>,
    /// The suffix of Service names in DNS, such as `cluster.local`.
    pub cluster_domain: String,
    /// The namespaces whose attached clusters may log in with the operator's own AWS identity.
    pub identity_namespaces: Vec<String>,
}

impl Context {
    /// A context with empty caches, whose Events come from `identity`.
    pub fn new(
        client: Client,
        identity: String,
        metrics: Arc<Metrics>,
        defaults: Defaults,
    ) -> Self {
        let events = Events::start(client.clone(), identity);
        Self { client, caches: Caches::default(), events, metrics, defaults }
    }

    /// Replaces an object's status, unless it is the same or the object is gone.
    pub async fn write_status<K: Managed>(
        &self,
        object: &K,
        status: &K::Status,
    ) -> anyhow::Result<()> {
        if object.status() == Some(status) {
            return Ok(());
        }
        let name = object.name_any();
        // The uid keeps this off a new object of the same name, whose generations start again.
        let patch = Patch::Apply(json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"name": name, "uid": object.uid()},
            "status": status,
        }));
        let params = PatchParams::apply(MANAGER).force();
        let api =
            Api::<K>::namespaced(self.client.clone(), &object.namespace().unwrap_or_default());
        match api.patch_status(&name, &params, &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            written => (written.map(|object| K::cache(&self.caches).remember(object)))
                .with_context(|| format!("writing the status of {} {name}", K::kind(&()))),
        }
    }
}
