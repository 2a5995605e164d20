//! What every pass shares: the API client, the caches, Events and metrics.

use std::sync::Arc;

use anyhow::Context as _;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    cache::{Cache, Managed},
    events::Events,
    metrics::Metrics,
};

/// The name under which the operator owns fields and reports Events.
pub const MANAGER: &str = "evenkeel-operator";

/// Shared by all workers.
pub struct Context {
    /// The Kubernetes API.
    pub client: Client,
    /// Every watched KafkaCluster.
    pub clusters: Cache<KafkaCluster>,
    /// Every watched PartitionPlan.
    pub plans: Cache<PartitionPlan>,
    /// Where Events go.
    pub events: Events,
    /// What `/metrics` serves.
    pub metrics: Arc<Metrics>,
    /// What the operator's flags decide for every cluster.
    pub defaults: Defaults,
}

/// What a KafkaCluster doesn't say.
#[derive(Clone, Debug)]
pub struct Defaults {
    /// The image for new clusters that name none.
    pub image: String,
    /// The pull policy for clusters that name no image.
    pub image_pull_policy: Option<String>,
    /// The suffix of Service names in DNS, such as `cluster.local`.
    pub cluster_domain: String,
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
        Self {
            client,
            clusters: Cache::default(),
            plans: Cache::default(),
            events,
            metrics,
            defaults,
        }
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
        let written = self.api_of(object).patch_status(&name, &params, &patch).await;
        self.remember(written)
            .with_context(|| format!("writing the status of {} {name}", K::kind(&())))
    }

    fn api_of<K: Managed>(&self, object: &K) -> Api<K> {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }

    fn remember<K: Managed>(&self, written: kube::Result<K>) -> kube::Result<()> {
        match written {
            Ok(object) => K::cache(self).remember(object),
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
