//! Opens the store, turns tiering on once every broker has the same one, and notices when it recovers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail};
use evenkeel_metadata::{ClusterState, REMOTE_SEGMENTS_TOPIC, Reply, Request, TopicId};
use evenkeel_tier::{BlockCache, Key, Store, StoreError};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Tiering;
use crate::memory::LIMITS;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);

/// Fails unless the broker's store has the marker with this id.
#[derive(Serialize, Deserialize)]
pub(super) struct FindMarker(TopicId);

impl FindMarker {
    pub async fn handle(self, tiering: &Tiering) -> anyhow::Result<()> {
        let me = tiering.replicas.me;
        let (store, _) =
            tiering.store.get().with_context(|| format!("broker {me} has no --remote-url"))?;
        match store.get(&Key::Marker(self.0)).await {
            Err(missing @ StoreError::Missing(_)) => {
                bail!(
                    "the --remote-url of broker {me} is not the cluster's store, or that was emptied: {missing}"
                )
            }
            found => Ok(found.map(drop)?),
        }
    }
}

impl Tiering {
    pub(super) async fn watch_store_forever(self: &Arc<Self>) {
        let Some(location) = self.settings.remote.clone() else { return };
        self.wait_for(ClusterState::is_formed).await;
        let cluster = self.replicas.state();
        if self.settings.config.restore_from.is_some()
            && cluster.restore().is_none()
            && !cluster.is_tiered()
        {
            tracing::warn!(
                "--restore-from is ignored: a broker that lacks it has formed the cluster"
            );
        }
        let store = Store::new(location, cluster.cluster_id().unwrap_or_default());
        drop(cluster);
        let cache = BlockCache::new(store.clone(), LIMITS.remote_read_bytes() as u64);
        self.store.get_or_init(|| (store.clone(), cache.clone()));

        let (mut has_passed, mut marker) = (false, None);
        loop {
            if !has_passed || store.failure().is_some() {
                has_passed = store.probe(self.replicas.me).await.is_ok();
                // A share that was away may have come back as an empty folder.
                self.is_verified.store(false, Relaxed);
            }
            if has_passed && !self.is_verified.load(Relaxed) {
                let outcome = self.verify(&store, &mut marker).await;
                self.note_obstacle(outcome.err());
            }
            cache.drop_idle();
            if self.replicas.state().is_tiered() {
                sleep(LOOK_INTERVAL).await;
            } else {
                let _ = timeout(LOOK_INTERVAL, self.wait_for(ClusterState::is_tiered)).await;
            }
        }
    }

    async fn verify(
        self: &Arc<Self>,
        store: &Store,
        marker: &mut Option<TopicId>,
    ) -> anyhow::Result<()> {
        let cluster = self.replicas.state();
        cluster.require_format_level(2, "Tiered storage")?;
        if let Some(catalog) = cluster.topic_named(REMOTE_SEGMENTS_TOPIC) {
            FindMarker(catalog.id).handle(self).await?;
            self.is_verified.store(true, Relaxed);
            self.wake_all();
        } else if self.control.is_in_control() {
            self.activate(&cluster, store, marker).await.context("tiering has not begun")?;
        }
        Ok(())
    }

    /// A broker that can't read what another has offloaded would stop its consumers once it leads.
    async fn activate(
        self: &Arc<Self>,
        cluster: &ClusterState,
        store: &Store,
        marker: &mut Option<TopicId>,
    ) -> anyhow::Result<()> {
        let id = marker.unwrap_or_else(TopicId::new_v4);
        if marker.is_none() {
            store.put(&Key::Marker(id), Vec::new()).await?;
            *marker = Some(id);
        }
        let live = Vec::from_iter(cluster.brokers().filter(|it| it.is_active()).map(|it| it.id()));
        try_join_all(live.into_iter().map(|broker| self.call(broker, FindMarker(id)))).await?;
        self.ask_controller(Request::StartTiering(id)).await
    }

    pub(super) async fn ask_controller(&self, request: Request) -> anyhow::Result<()> {
        match self.control.ask(request, CONTROLLER_TIMEOUT).await? {
            Reply::Refused(refusal) => Err(refusal.into()),
            _ => Ok(()),
        }
    }
}
