//! This broker's replicas, and the tasks that keep them in step with their peers.

mod departures;
mod flush;
mod high_watermarks;
mod inbox;
mod leader_offsets;
mod lock;
mod losses;
mod manager;
mod opening;
mod partition;
mod polls;
mod sessions;
mod strays;
mod throttle;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use evenkeel_disk::{DataDir, Volume};
use evenkeel_log::Journal;
use evenkeel_metadata::{BrokerConfig, BrokerId, ClusterState, LogReport, PartitionId};
use evenkeel_peer::Peers;
use evenkeel_quorum::LogReports;
use evenkeel_replication::Replica;
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

pub use high_watermarks::a_log_is_missing;
pub use inbox::PartitionQueue;
pub use lock::DiskMutex;
pub use manager::ReplicaManager;
pub use partition::Partition;
pub use sessions::serve_follower;

use crate::settings::Settings;
use throttle::Throttle;

/// How long a request waits for its replica to catch up with the metadata.
const APPLY_WAIT: Duration = Duration::from_secs(2);

/// The replicas on this broker.
pub struct Replicas {
    pub me: BrokerId,
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    pub losses: losses::Losses,
    pub departures: departures::Departures,
    /// How many logs in the data directory are set aside.
    pub strays: AtomicU64,
    leader_links: leader_offsets::LeaderLinks,
    partitions: RwLock<FxHashMap<PartitionId, Arc<Partition>>>,
    /// The metadata that every replica has taken in. `None` until the logs are open.
    applied: watch::Sender<Option<Arc<ClusterState>>>,
    config: ArcSwap<BrokerConfig>,
    shared: Arc<partition::Shared>,
    leader_throttle: Mutex<Throttle>,
    follower_throttle: Mutex<Throttle>,
}

impl Replicas {
    /// None yet: a [`ReplicaManager`] opens them as the metadata says.
    pub fn new(settings: &Settings, dir: &DataDir, peers: Arc<Peers>) -> Arc<Self> {
        let volume = dir.volume().clone();
        let config = ClusterState::default().broker_config(settings.node_id, &settings.config);
        dir.journal().set_memory(crate::memory::LIMITS.deferred_bytes() as u64);
        Arc::new(Self {
            me: settings.node_id,
            leader_links: leader_offsets::LeaderLinks::new(&peers),
            peers,
            volume: volume.clone(),
            losses: <_>::default(),
            departures: <_>::default(),
            strays: <_>::default(),
            partitions: RwLock::default(),
            applied: watch::Sender::new(None),
            config: ArcSwap::from_pointee(config),
            shared: Arc::new(partition::Shared::new(volume, dir.journal().clone())),
            leader_throttle: Mutex::new(Throttle::new(Instant::now())),
            follower_throttle: Mutex::new(Throttle::new(Instant::now())),
        })
    }

    /// This broker's configs, dynamic ones included.
    pub fn config(&self) -> Guard<Arc<BrokerConfig>> {
        self.config.load()
    }

    pub fn flushes(&self) -> &flush::Flushes {
        &self.shared.flushes
    }

    /// The tiered partitions that have changed while they were led here.
    pub fn tiered_leaders(&self) -> &inbox::Inbox {
        &self.shared.tiered_leaders
    }

    pub fn journal(&self) -> &Arc<Journal> {
        &self.shared.flushes.journal
    }

    /// The replica of a partition, if it is open here.
    pub fn get(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.partitions.read().get(&id).cloned()
    }

    /// Every open replica, in no order.
    pub fn all(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().cloned().collect()
    }

    /// The replicas that were opened, or worked on while their logs had unsaved changes, since the last call.
    pub fn take_unsaved(&self) -> Vec<Arc<Partition>> {
        let listed = std::mem::take(&mut *self.shared.unsaved.lock());
        listed.iter().filter_map(Weak::upgrade).inspect(|p| p.left_unsaved_list()).collect()
    }

    /// The replica that a request means, once it has taken in what `cluster` says of it.
    pub async fn find(
        &self,
        cluster: &ClusterState,
        id: PartitionId,
    ) -> Result<Arc<Partition>, ResponseError> {
        let placement = cluster.partition(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
        if !placement.replicas.contains(&self.me) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let current = self.get(id).filter(|p| p.epoch() >= placement.partition_epoch);
        if self.volume.is_hung() {
            // It may never take in more metadata, so it may no longer lead whatever it believes.
            return current.filter(|p| !p.is_stuck()).ok_or(ResponseError::NotLeaderOrFollower);
        }
        if let Some(partition) = current {
            return Ok(partition);
        }
        let _ = timeout(APPLY_WAIT, self.caught_up(cluster.version())).await;
        self.get(id).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// Like [`Self::find`], by a topic's name.
    pub async fn find_named(
        &self,
        cluster: &ClusterState,
        topic: &str,
        index: i32,
    ) -> Result<Arc<Partition>, ResponseError> {
        let topic = cluster.topic_named(topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
        self.find(cluster, PartitionId { topic: topic.id, index }).await
    }

    /// Waits until every replica has taken in this version of the metadata, or a later one.
    pub async fn caught_up(&self, version: u64) {
        let reached = |state: &Option<Arc<ClusterState>>| {
            state.as_ref().is_some_and(|s| s.version() >= version)
        };
        let _ = self.applied.subscribe().wait_for(reached).await;
    }

    /// Waits until the broker is registered, and its logs are open.
    pub async fn opened(&self) {
        self.caught_up(0).await;
    }

    /// Changes each time that the replicas have taken in new metadata. `None` until they are open.
    pub fn applied(&self) -> watch::Receiver<Option<Arc<ClusterState>>> {
        self.applied.subscribe()
    }

    /// The metadata that every replica has taken in.
    pub fn state(&self) -> Arc<ClusterState> {
        self.applied.borrow().clone().unwrap_or_default()
    }
}

impl LogReports for Replicas {
    fn report(
        self: Arc<Self>,
        at_least_version: u64,
        partitions: Vec<PartitionId>,
    ) -> BoxFuture<'static, Vec<(PartitionId, LogReport)>> {
        async move {
            self.caught_up(at_least_version).await;
            if partitions.is_empty() {
                return Vec::new();
            }
            let report = move |id| Some((id, self.get(id)?.read(Replica::report).ok()?));
            // This runs on Raft's thread, and a replica's lock may be held by a call that hangs.
            let reports = move || partitions.into_iter().filter_map(report).collect();
            evenkeel_host::spawn_blocking(reports).await.unwrap_or_default()
        }
        .boxed()
    }
}
