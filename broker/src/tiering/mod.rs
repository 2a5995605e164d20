//! Tiered storage on this broker: as a partition's leader, as the catalog's, and as the one that takes
//! backups. `docs/tiering.md` has the rules.

mod activation;
mod backup;
mod catalog;
mod leadership;
mod reads;
mod restore;
mod rpc;
mod schedule;
mod status;
mod upload;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use evenkeel_metadata::{ClusterState, PartitionId, REMOTE_SEGMENTS_TOPIC};
use evenkeel_peer::Links;
use evenkeel_quorum::Control;
use evenkeel_tier::{BlockCache, Catalog, Store};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

pub use reads::RemoteRead;

use self::leadership::Leadership;
use crate::groups::GroupShards;
use crate::memory::{Budget, LIMITS};
use crate::replicas::Replicas;
use crate::settings::Settings;
use crate::shards::Shards;
use crate::transactions::TransactionCoordinator;

/// Each holds the files of its batches open.
const UPLOADS_AT_ONCE: usize = 64;
/// After a failover, every partition that has come here is claimed.
const CLAIMS_AT_ONCE: usize = 256;

pub struct Tiering {
    settings: Arc<Settings>,
    control: Control,
    replicas: Arc<Replicas>,
    groups: Arc<GroupShards>,
    transactions: Arc<TransactionCoordinator>,
    catalog: Arc<Shards<Catalog>>,
    links: Links<rpc::TieringRequest>,
    /// Set once the cluster's id is known, if this broker has a `--remote-url`.
    store: OnceLock<(Store, Arc<BlockCache>)>,
    /// Whether that store has been seen to be the cluster's.
    is_verified: AtomicBool,
    leaderships: Mutex<FxHashMap<PartitionId, Arc<Leadership>>>,
    claims: Semaphore,
    uploads: Arc<Semaphore>,
    upload_memory: Arc<Budget>,
    notes: Mutex<status::Notes>,
}

impl Tiering {
    pub fn new(
        settings: Arc<Settings>,
        control: Control,
        replicas: Arc<Replicas>,
        groups: Arc<GroupShards>,
        transactions: Arc<TransactionCoordinator>,
    ) -> Arc<Self> {
        Arc::new(Self {
            catalog: Shards::new(REMOTE_SEGMENTS_TOPIC, replicas.clone(), |_| Catalog::default()),
            links: Links::new(replicas.peers.clone()),
            settings,
            control,
            replicas,
            groups,
            transactions,
            store: OnceLock::new(),
            is_verified: AtomicBool::new(false),
            leaderships: Mutex::default(),
            claims: Semaphore::new(CLAIMS_AT_ONCE),
            uploads: Arc::new(Semaphore::new(UPLOADS_AT_ONCE)),
            upload_memory: Budget::new(LIMITS.upload_bytes()),
            notes: Mutex::default(),
        })
    }

    /// Runs until the future is dropped. A broker without a store has its part too, in a tiered cluster.
    pub async fn run(self: Arc<Self>) {
        let tiered = async {
            self.wait_for(ClusterState::is_tiered).await;
            tokio::join!(
                self.catalog.clone().follow_metadata(),
                self.schedule_forever(),
                self.coordinate_forever(),
            );
        };
        tokio::join!(self.watch_store_forever(), tiered);
    }

    /// Whether clients must stay out, as they would see a part of the backup.
    pub fn is_restoring(&self) -> bool {
        let cluster = self.replicas.state();
        let is_due = self.settings.config.restore_from.is_some() && !cluster.is_formed();
        is_due || cluster.restore().is_some()
    }

    /// The store, if objects may be written to it.
    fn verified_store(&self) -> anyhow::Result<&Store> {
        let store = self.store.get().filter(|_| self.is_verified.load(Relaxed));
        let me = self.replicas.me;
        store
            .map(|it| &it.0)
            .with_context(|| format!("broker {me} doesn't have the cluster's store"))
    }

    fn leadership(&self, id: PartitionId) -> Option<Arc<Leadership>> {
        self.leaderships.lock().get(&id).cloned()
    }

    async fn wait_for(&self, test: impl Fn(&ClusterState) -> bool) {
        let passes = |state: &Option<Arc<ClusterState>>| state.as_deref().is_some_and(&test);
        let _ = self.replicas.applied().wait_for(passes).await;
    }
}
