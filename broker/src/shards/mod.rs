//! Runs a coordinator for each partition of an internal topic that this broker leads.

mod load;
mod loaded;
mod shard;

use std::sync::Arc;

use evenkeel_coordinator::{Context, Machine, partition_for};
use evenkeel_metadata::{BrokerConfig, ClusterState, PartitionId, Topic};
use evenkeel_replication::Replica;
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

pub use shard::Shard;

use crate::clock;
use crate::replicas::{DiskMutex, Partition, Replicas};

/// What a machine wants done, with the shard that it came from.
pub type DueEffect<M> = (Arc<Shard<M>>, <M as Machine>::Effect);

/// The coordinators of one internal topic.
pub struct Shards<M: Machine> {
    topic: &'static str,
    create: fn(&BrokerConfig) -> M,
    replicas: Arc<Replicas>,
    shards: DiskMutex<FxHashMap<PartitionId, Arc<Shard<M>>>>,
    effects: mpsc::UnboundedSender<DueEffect<M>>,
    due_effects: tokio::sync::Mutex<mpsc::UnboundedReceiver<DueEffect<M>>>,
}

impl<M: Machine> Shards<M> {
    /// `create` makes an empty machine, each time that a partition is loaded.
    pub fn new(
        topic: &'static str,
        replicas: Arc<Replicas>,
        create: fn(&BrokerConfig) -> M,
    ) -> Arc<Self> {
        let (effects, due_effects) = mpsc::unbounded_channel();
        let (shards, due_effects) = (DiskMutex::default(), tokio::sync::Mutex::new(due_effects));
        Arc::new(Self { topic, create, replicas, shards, effects, due_effects })
    }

    /// The next effect whose records are committed.
    pub async fn next_effect(&self) -> DueEffect<M> {
        self.due_effects.lock().await.recv().await.expect("this holds a sender")
    }

    /// Loads partitions as they come to be led here, and tells them of new metadata. Never returns.
    pub async fn follow_metadata(self: Arc<Self>) {
        let mut applied = self.replicas.applied();
        loop {
            self.shards.lock().retain(|_, shard| shard.is_current());
            self.all().iter().for_each(|shard| shard.metadata_changed());
            if applied.changed().await.is_err() {
                return;
            }
        }
    }

    /// The shard of a group or a transactional id, if it is on this broker.
    pub async fn find(
        &self,
        cluster: &ClusterState,
        key: &str,
    ) -> Result<Arc<Shard<M>>, ResponseError> {
        let topic = cluster.topic_named(self.topic).ok_or(ResponseError::NotCoordinator)?;
        if self.replicas.volume.is_hung() {
            return Err(ResponseError::NotCoordinator);
        }
        let partition = self.replicas.find(cluster, home_of(topic, key)).await;
        partition.ok().and_then(|it| self.of(it)).ok_or(ResponseError::NotCoordinator)
    }

    /// The shard of one of the topic's partitions, if it is led here.
    pub fn on(&self, partition: Arc<Partition>) -> Result<Arc<Shard<M>>, ResponseError> {
        self.of(partition).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// Every shard on this broker.
    pub fn all(&self) -> Vec<Arc<Shard<M>>> {
        let cluster = self.replicas.state();
        let partitions = cluster.topic_named(self.topic).into_iter().flat_map(Topic::partitions);
        partitions.filter_map(|(id, _)| self.of(self.replicas.get(id)?)).collect()
    }

    fn of(&self, partition: Arc<Partition>) -> Option<Arc<Shard<M>>> {
        let mut shards = self.shards.lock();
        if let Some(shard) = shards.get(&partition.id).filter(|shard| shard.is_current()) {
            return Some(shard.clone());
        }
        let (id, epoch) = (partition.id, partition.read(Replica::first_leader_epoch).ok()??);
        let shard = Shard::start(
            self.replicas.clone(),
            partition,
            epoch,
            self.create,
            self.effects.clone(),
        );
        shards.insert(id, shard.clone());
        Some(shard)
    }
}

/// The partition of an internal topic that coordinates a group or a transactional id.
pub fn home_of(topic: &Topic, key: &str) -> PartitionId {
    PartitionId { topic: topic.id, index: partition_for(key, topic.partition_count()) }
}

fn context(cluster: &ClusterState) -> Context<'_> {
    let now = clock::now();
    Context { monotonic_ms: now.monotonic_ms, unix_ms: now.unix_ms, topics: cluster }
}
