//! Makes the replicas on this broker match the metadata: it opens, places and deletes them.

use std::collections::BTreeSet;
use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use evenkeel_log::{Log, Removal};
use evenkeel_metadata::{Changes, ClusterState, Fate, PartitionId, Request, TopicId};
use evenkeel_replication::{Replica, log_config};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;

use super::fetcher::{Fetcher, Lane};
use super::marks::{self, Marks};
use super::opening::Opening;
use super::overlap::overlap;
use super::partition::Configs;
use super::{Partition, Replicas, polls, strays};
use crate::clock;
use crate::control::{Control, Update};
use crate::data_dir::DataDir;
use crate::metrics::COUNTS;
use crate::settings::Settings;

/// How often the high watermarks are saved, and logs that failed to open are tried again.
const CHORE_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps the lists that a start builds along the way short.
const OPENED_TOGETHER: usize = 1024;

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
    /// Whether a log has been opened or dropped since those that are set aside were last counted.
    strays_uncounted: bool,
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
            strays_uncounted: true,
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
        let is_start = self.replicas.applied.borrow().is_none();
        self.reconfigure(&cluster, &changes);

        let me = self.replicas.me;
        let mut changed = changes.partitions;
        if changes.everything {
            changed.extend(self.replicas.partitions.read().keys());
            changed.extend(cluster.partitions_on(me).map(|(id, _)| id));
        }
        let held_here = |id: &PartitionId| cluster.fate_of(*id, me) == Fate::Keep;
        let (held, gone): (Vec<_>, Vec<_>) = changed.into_iter().partition(held_here);
        // First, since a new topic may take over the folder names of a deleted one.
        run_in_background(gone.into_iter().filter_map(|id| self.remove(&cluster, id)).collect());
        if self.unopened.extract_if(.., |id| !held_here(id)).count() > 0 || is_start {
            self.sweep(&cluster);
        }
        if is_start {
            self.open_together(&cluster, &held);
        }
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
            self.replicas.disk.set_reserve(config.disk_reserve_bytes);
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
        let Some(placement) = cluster.partition(id) else { return };
        let Some(partition) = self.replicas.get(id).or_else(|| self.open(cluster, id)) else {
            return;
        };
        let lanes = partition.with(|replica| {
            let before = Lane::of(replica.standing());
            replica.place(placement, clock::now());
            if let Some(offsets) = replica.take_lost() {
                self.replicas.losses.report(&partition, offsets, "they are gone from this disk");
            }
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

    /// At a start the logs' files are seldom cached, and each takes several reads in a row.
    fn open_together(&mut self, cluster: &ClusterState, ids: &[PartitionId]) {
        let (disk, clean) = (self.replicas.disk.clone(), self.dir.clean_since().is_some());
        for ids in ids.chunks(OPENED_TOGETHER) {
            let openings = ids.iter().filter_map(|&id| self.prepare(cluster, id)).collect();
            for (log, opening) in overlap(openings, |it: Opening| (it.run(&disk, clean), it)) {
                self.admit(opening, log);
            }
        }
    }

    fn open(&mut self, cluster: &ClusterState, id: PartitionId) -> Option<Arc<Partition>> {
        let opening = self.prepare(cluster, id)?;
        let log = opening.run(&self.replicas.disk, self.dir.clean_since().is_some());
        self.admit(opening, log)
    }

    fn prepare(&mut self, cluster: &ClusterState, id: PartitionId) -> Option<Opening> {
        let topic = cluster.topic(id.topic)?.name.clone();
        let configs = self.configs_of(cluster, id.topic);
        let path = self.dir.path().join(format!("{topic}-{}", id.index));
        let shared = cluster.partition(id).filter(|it| it.replicas.len() > 1);
        Some(Opening { id, topic, path, configs, leader_epoch: shared.map(|it| it.leader_epoch) })
    }

    /// Makes a replica of a log that has been opened, or notes that it must be tried again.
    fn admit(&mut self, opening: Opening, log: io::Result<Log>) -> Option<Arc<Partition>> {
        let Opening { id, topic, path, configs, .. } = opening;
        self.strays_uncounted = true;
        let log = match log {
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
        let partition = Partition::new(id, topic, replica, configs, self.replicas.shared.clone());
        self.replicas.partitions.write().insert(id, partition.clone());
        Some(partition)
    }

    /// Deletes an open replica that `cluster` no longer places here, or sets it aside.
    fn remove(&mut self, cluster: &ClusterState, id: PartitionId) -> Option<Removal> {
        self.saved_marks.remove(&id);
        let partition = self.replicas.partitions.write().remove(&id)?;
        let replica = partition.take()?;
        self.change_lane(&partition, Lane::of(replica.standing()), None);
        (self.deletions_unsynced, self.strays_uncounted) = (true, true);
        let removal = if cluster.fate_of(id, self.replicas.me) == Fate::Delete {
            tracing::debug!(topic = %partition.topic, partition = id.index, "deleting a replica");
            replica.into_log().delete().map(Some)
        } else {
            replica.into_log().set_aside(strays::UNACCOUNTED).map(|()| None)
        };
        removal.inspect_err(|error| tracing::error!(topic = %partition.topic, partition = id.index, %error, "can't clear an old replica away")).ok()?
    }

    /// Does the same for the logs that are not open.
    fn sweep(&mut self, cluster: &ClusterState) {
        (self.deletions_unsynced, self.strays_uncounted) = (true, true);
        match strays::sweep(&self.replicas.disk, self.dir.path(), cluster, self.replicas.me) {
            Ok(removals) => run_in_background(removals),
            Err(error) => {
                tracing::error!(%error, "can't clear old replicas from the data directory")
            }
        }
    }

    /// While there are any they are counted again, since a person may remove them.
    fn count_strays(&mut self) {
        let (disk, strays) = (&*self.replicas.disk, &self.replicas.strays);
        if (self.strays_uncounted || strays.load(Ordering::Relaxed) > 0)
            && let Ok(count) = block_in_place(|| evenkeel_log::count_strays(disk, self.dir.path()))
        {
            strays.store(count as u64, Ordering::Relaxed);
            self.strays_uncounted = false;
        }
    }

    fn do_chores(&mut self, control: &Control) {
        if !self.unopened.is_empty() {
            let changes = Changes { partitions: self.unopened.clone(), ..Changes::default() };
            block_in_place(|| self.apply(self.replicas.state(), changes));
            self.give_up_unopened(control);
        }
        self.count_strays();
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
    fn sync_deletions(&mut self) -> io::Result<()> {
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
        let logs = partitions.values().filter_map(|p| p.take()).map(Replica::into_log).collect();
        overlap(logs, close_log).into_iter().all(|closed| closed) && self.unopened.is_empty()
    }
}

/// Returns whether all of it is safe on disk.
fn close_log(mut log: Log) -> bool {
    let closed = log.close();
    closed
        .inspect_err(
            |error| tracing::error!(path = %log.dir().display(), %error, "can't flush a log"),
        )
        .is_ok()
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
