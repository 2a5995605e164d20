//! Makes the replicas on this broker match the metadata: it opens, places and deletes them.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use evenkeel_log::{Log, Removal};
use evenkeel_metadata::{Changes, ClusterState, PartitionId, Request, Topic, TopicId};
use evenkeel_replication::{Replica, log_config};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;

use super::fetcher::{Fetcher, Lane};
use super::marks::{self, Marks};
use super::partition::Configs;
use super::{Partition, Replicas, polls};
use crate::clock;
use crate::control::{Control, Update};
use crate::data_dir::DataDir;
use crate::metrics::COUNTS;
use crate::settings::Settings;

/// How often the high watermarks are saved, and logs that failed to open are tried again.
const CHORE_INTERVAL: Duration = Duration::from_secs(5);
/// Closing a log is mostly waiting for fsync, and a disk does many of those at once.
const CLOSING_THREADS: usize = 16;

/// The one task that changes which replicas exist and what their roles are.
pub struct Keeper {
    replicas: Arc<Replicas>,
    settings: Arc<Settings>,
    dir: Arc<DataDir>,
    configs: FxHashMap<TopicId, Arc<Configs>>,
    /// Each with its task, which ends when it is dropped.
    fetchers: FxHashMap<Lane, (Arc<Fetcher>, JoinSet<()>)>,
    /// The marks of the last run, for logs that are yet to be opened.
    saved_marks: Marks,
    unopened: BTreeSet<PartitionId>,
    /// Whether a power cut might bring back a deleted log, one of the last run's too.
    deletions_unsynced: bool,
}

impl Keeper {
    pub fn new(replicas: Arc<Replicas>, settings: Arc<Settings>, dir: Arc<DataDir>) -> Self {
        Self {
            saved_marks: marks::load(dir.path()),
            replicas,
            settings,
            dir,
            configs: FxHashMap::default(),
            fetchers: FxHashMap::default(),
            unopened: BTreeSet::new(),
            deletions_unsynced: true,
        }
    }

    /// Follows `updates` until `stop`, then closes every log. Returns whether all are safe on disk.
    pub async fn run(
        mut self,
        control: Control,
        mut updates: UnboundedReceiver<Update>,
        stop: CancellationToken,
    ) -> bool {
        let polls = tokio::spawn(polls::poll_forever(self.replicas.clone(), control.clone()));
        let mut chores = tokio::time::interval(CHORE_INTERVAL);
        loop {
            tokio::select! {
                Some(Update { mut state, mut changes }) = updates.recv() => {
                    while let Ok(later) = updates.try_recv() {
                        state = later.state;
                        changes.merge(later.changes);
                    }
                    block_in_place(|| self.apply(state, changes));
                }
                _ = chores.tick() => self.do_chores(&control),
                () = stop.cancelled() => break,
            }
        }
        polls.abort();
        block_in_place(|| self.close())
    }

    fn apply(&mut self, cluster: Arc<ClusterState>, changes: Changes) {
        if self.replicas.applied.borrow().is_none() {
            self.delete_strays(&cluster);
        }
        self.reconfigure(&cluster, &changes);

        let me = self.replicas.me;
        let mut changed = changes.partitions;
        if changes.everything {
            changed.extend(self.replicas.partitions.read().keys());
            changed.extend(cluster.partitions_on(me).map(|(id, _)| id));
        }
        let held_here =
            |id: &PartitionId| cluster.partition(*id).is_some_and(|p| p.replicas.contains(&me));
        let (held, gone): (Vec<_>, Vec<_>) = changed.into_iter().partition(held_here);
        // First, since a new topic may take over the folder names of a deleted one.
        run_in_background(gone.into_iter().filter_map(|id| self.delete(id)).collect());
        let before = self.replicas.state();
        for id in held {
            self.place(&cluster, id);
            if let (Some(old), Some(new)) = (before.partition(id), cluster.partition(id)) {
                COUNTS.note_isr_change(me, old, new);
            }
        }
        self.fetchers.retain(|_, (fetcher, _)| !fetcher.is_empty());

        // The metadata first: a review that ran on the older one would be the last.
        self.replicas.applied.send_replace(Some(cluster.clone()));
        if changes.everything || changes.brokers.iter().any(|&id| cluster.is_active(id)) {
            let now = clock::now();
            for partition in self.replicas.all() {
                let _ = partition.with(|replica| replica.review_isr(now));
            }
        }
    }

    fn reconfigure(&mut self, cluster: &ClusterState, changes: &Changes) {
        let all = changes.everything || changes.broker_configs;
        if all {
            let config = cluster.broker_config(self.replicas.me, &self.settings.config);
            let now = Instant::now();
            self.replicas.leader_throttle.lock().set_rate(config.leader_throttled_rate, now);
            self.replicas.follower_throttle.lock().set_rate(config.follower_throttled_rate, now);
            self.replicas.config.store(Arc::new(config));
        }
        let stale: Vec<_> = if all {
            self.configs.keys().copied().collect()
        } else {
            changes.topic_configs.union(&changes.topics).copied().collect()
        };
        for id in stale {
            let (Some(_), Some(topic)) = (self.configs.remove(&id), cluster.topic(id)) else {
                continue;
            };
            let configs = self.configs_of(cluster, id);
            for partition in topic.partitions().filter_map(|(id, _)| self.replicas.get(id)) {
                partition.configure(configs.clone(), self.max_lag_ms());
            }
        }
    }

    fn configs_of(&mut self, cluster: &ClusterState, topic: TopicId) -> Arc<Configs> {
        let resolve = || {
            let topic = cluster.topic_config(topic, self.replicas.me, &self.settings.config);
            Arc::new(Configs { log: log_config(&topic, &self.replicas.config()), topic })
        };
        self.configs.entry(topic).or_insert_with(resolve).clone()
    }

    fn max_lag_ms(&self) -> u64 {
        self.replicas.config().replica_lag_time_max.as_millis() as u64
    }

    fn place(&mut self, cluster: &ClusterState, id: PartitionId) {
        let (Some(topic), Some(placement)) = (cluster.topic(id.topic), cluster.partition(id))
        else {
            return;
        };
        let Some(partition) = self.replicas.get(id).or_else(|| self.open(cluster, topic, id))
        else {
            return;
        };
        let lanes = partition.with(|replica| {
            let before = Lane::of(replica.standing());
            replica.place(placement, clock::now());
            (before, Lane::of(replica.standing()))
        });
        if let Ok((before, after)) = lanes {
            self.change_lane(&partition, before, after);
        }
    }

    fn change_lane(&mut self, partition: &Arc<Partition>, from: Option<Lane>, to: Option<Lane>) {
        if from == to {
            return;
        }
        if let Some((fetcher, _)) = from.and_then(|lane| self.fetchers.get(&lane)) {
            fetcher.remove(partition);
        }
        let Some(lane) = to else { return };
        let (fetcher, _) = self.fetchers.entry(lane).or_insert_with(|| {
            let fetcher = Fetcher::new(lane);
            let mut task = JoinSet::new();
            task.spawn(fetcher.clone().run(self.replicas.clone()));
            (fetcher, task)
        });
        fetcher.add(partition);
    }

    fn open(
        &mut self,
        cluster: &ClusterState,
        topic: &Topic,
        id: PartitionId,
    ) -> Option<Arc<Partition>> {
        let configs = self.configs_of(cluster, topic.id);
        let path = self.dir.path().join(format!("{}-{}", topic.name, id.index));
        let clean = self.dir.clean_since().is_some();
        let start_over = configs.log.compact && self.is_newcomer(cluster, id);
        if start_over {
            self.saved_marks.remove(&id);
        }
        let disk = self.replicas.disk.clone();
        let opened = Log::open(disk, &path, topic.id.into_bytes(), configs.log, clean);
        let log = match opened.and_then(|log| if start_over { emptied(log) } else { Ok(log) }) {
            Ok(log) => log,
            Err(error) => {
                if self.unopened.insert(id) {
                    tracing::error!(path = %path.display(), %error, "can't open a log; trying again");
                }
                return None;
            }
        };
        self.unopened.remove(&id);
        let high_watermark = self.saved_marks.remove(&id).unwrap_or(0);
        let replica = Replica::new(self.replicas.me, log, high_watermark, self.max_lag_ms());
        let partition =
            Partition::new(id, topic.name.clone(), replica, configs, self.replicas.shared.clone());
        self.replicas.partitions.write().insert(id, partition.clone());
        Some(partition)
    }

    /// Whether a move is adding this replica, and no election counts on what it holds.
    fn is_newcomer(&self, cluster: &ClusterState, id: PartitionId) -> bool {
        let me = self.replicas.me;
        cluster.partition(id).is_some_and(|p| {
            let holders = [&p.isr, &p.eligible, &p.last_known_eligible];
            p.adding.contains(&me) && !holders.iter().any(|list| list.contains(&me))
        })
    }

    fn delete(&mut self, id: PartitionId) -> Option<Removal> {
        self.unopened.remove(&id);
        self.saved_marks.remove(&id);
        let partition = self.replicas.partitions.write().remove(&id)?;
        let replica = partition.take()?;
        self.change_lane(&partition, Lane::of(replica.standing()), None);
        tracing::debug!(topic = %partition.topic, partition = id.index, "deleting a replica");
        let removal = replica.into_log().delete();
        self.deletions_unsynced = true;
        removal.inspect_err(|error| tracing::error!(topic = %partition.topic, partition = id.index, %error, "can't delete a log")).ok()
    }

    /// Deletes the logs that were moved away, or whose topic was deleted, while this broker was down.
    fn delete_strays(&self, cluster: &ClusterState) {
        let (disk, dir) = (&self.replicas.disk, self.dir.path());
        let find = || -> std::io::Result<Vec<Removal>> {
            let mut removals = evenkeel_log::unfinished_removals(disk, dir)?;
            for stored in evenkeel_log::list_logs(&**disk, dir)? {
                let placed = cluster.partition_named(&stored.topic, stored.partition);
                let is_held = placed.is_some_and(|(_, p)| p.replicas.contains(&self.replicas.me));
                // A folder that names no topic id may be someone else's.
                if !is_held && stored.topic_id.is_some() {
                    tracing::info!(path = %stored.path.display(), "deleting a replica that this broker no longer holds");
                    removals.push(evenkeel_log::delete_log(disk, &stored.path)?);
                }
            }
            Ok(removals)
        };
        match find() {
            Ok(removals) => run_in_background(removals),
            Err(error) => {
                tracing::error!(%error, "can't clear old replicas from the data directory")
            }
        }
    }

    fn do_chores(&mut self, control: &Control) {
        if !self.unopened.is_empty() {
            let changes = Changes { partitions: self.unopened.clone(), ..Changes::default() };
            block_in_place(|| self.apply(self.replicas.state(), changes));
            self.give_up_unopened(control);
        }
        if self.replicas.shared.marks_moved.swap(false, Ordering::Relaxed) {
            block_in_place(|| self.save_marks());
        }
    }

    /// Leaves the ISR of logs that can't be opened, so that another replica leads and `acks=all`
    /// does not wait for this one. The next round of chores asks again if need be.
    fn give_up_unopened(&self, control: &Control) {
        let (cluster, broker) = (self.replicas.state(), self.replicas.me);
        let others_can_go_on = |id: &PartitionId| {
            cluster.partition(*id).is_some_and(|p| p.isr.len() > 1 && p.isr.contains(&broker))
        };
        let partitions: Vec<_> = self.unopened.iter().copied().filter(others_can_go_on).collect();
        if let Some(broker_epoch) = control.broker_epoch().filter(|_| !partitions.is_empty()) {
            let request = Request::ReplicasDamaged { broker, broker_epoch, partitions };
            let control = control.clone();
            tokio::spawn(async move { control.ask(request, CHORE_INTERVAL).await.ok() });
        }
    }

    fn save_marks(&mut self) {
        let mark = |p: Arc<Partition>| Some((p.id, p.read(Replica::high_watermark).ok()?));
        let marks = self.replicas.all().into_iter().filter_map(mark).collect();
        if let Err(error) =
            self.sync_deletions().and_then(|()| marks::save(self.dir.path(), &marks))
        {
            tracing::warn!(%error, "can't save the high watermarks");
        }
    }

    /// A deleted log that came back must not meet the mark of the one that took its name.
    fn sync_deletions(&mut self) -> std::io::Result<()> {
        if self.deletions_unsynced {
            std::fs::File::open(self.dir.path())?.sync_all()?;
            self.deletions_unsynced = false;
        }
        Ok(())
    }

    fn close(&mut self) -> bool {
        if self.replicas.applied.borrow().is_none() {
            return false;
        }
        self.fetchers.clear();
        self.save_marks();
        let partitions = mem::take(&mut *self.replicas.partitions.write());
        let mut logs: Vec<_> =
            partitions.values().filter_map(|p| p.take()).map(Replica::into_log).collect();
        let share = logs.len().div_ceil(CLOSING_THREADS).max(1);
        let all_closed = std::thread::scope(|scope| {
            let threads: Vec<_> =
                logs.chunks_mut(share).map(|logs| scope.spawn(|| close_all(logs))).collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()).sum::<usize>()
        }) == logs.len();
        all_closed && self.unopened.is_empty()
    }
}

/// A compacted log that a newcomer finds may date from before a move took it away. Tombstones did
/// not wait for it since, so it may hold values that the other replicas have deleted.
fn emptied(mut log: Log) -> std::io::Result<Log> {
    if log.end_offset() > 0 {
        tracing::info!(path = %log.dir().display(), "copying a compacted log again from its start");
        log.restart_at(0)?;
    }
    Ok(log)
}

/// Returns how many were closed.
fn close_all(logs: &mut [Log]) -> usize {
    let close = |log: &mut Log| {
        log.close().inspect_err(
            |error| tracing::error!(path = %log.dir().display(), %error, "can't flush a log"),
        )
    };
    logs.iter_mut().map(close).filter(Result::is_ok).count()
}

fn run_in_background(removals: Vec<Removal>) {
    if removals.is_empty() {
        return;
    }
    tokio::task::spawn_blocking(|| {
        for error in removals.into_iter().filter_map(|removal| removal.run().err()) {
            tracing::warn!(%error, "can't remove a deleted log's files; the next start tries again");
        }
    });
}
