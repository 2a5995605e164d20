//! Makes the replicas on this broker match the metadata: it opens, places and deletes them.

use std::collections::BTreeSet;
use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use evenkeel_disk::DataDir;
use evenkeel_host::{block_in_place, overlap};
use evenkeel_log::{Disk, FlushJob, Log, Removal};
use evenkeel_metadata::{Changes, ClusterState, Fate, PartitionId, Request, StaticConfig, TopicId};
use evenkeel_quorum::{Control, Update};
use evenkeel_replication::{Replica, log_config};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::high_watermarks::{self, HighWatermarks};
use super::opening::Opening;
use super::partition::Configs;
use super::sessions::{ConnectionClass, FollowerSession};
use super::{Partition, Replicas, polls, strays};
use crate::clock;
use crate::counts::COUNTS;

/// How often the high watermarks are saved, and logs that failed to open are tried again.
const PERIODIC_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps the lists that a start builds along the way short.
const OPENED_TOGETHER: usize = 1024;
/// These share their syncs, and several such groups wait for the disk side by side.
const CLOSED_TOGETHER: usize = 1024;

/// The one task that changes which replicas exist and what their roles are.
pub struct ReplicaManager {
    replicas: Arc<Replicas>,
    disk: Arc<dyn Disk>,
    static_config: StaticConfig,
    stopped_cleanly: bool,
    configs: FxHashMap<TopicId, Arc<Configs>>,
    /// Each with its task, which ends when it is dropped.
    sessions: FxHashMap<ConnectionClass, (Arc<FollowerSession>, JoinSet<()>)>,
    /// The marks of the last run, for logs that are yet to be opened.
    saved_marks: HighWatermarks,
    unopened: BTreeSet<PartitionId>,
    /// The last save of the high watermarks. A slow disk must not hold up changes of role.
    saving: JoinSet<()>,
    /// Whether a log has been opened or dropped since those that are set aside were last counted.
    strays_uncounted: bool,
}

impl ReplicaManager {
    pub fn new(replicas: Arc<Replicas>, static_config: StaticConfig, dir: &DataDir) -> Self {
        Self {
            saved_marks: high_watermarks::load(dir.volume()),
            replicas,
            disk: dir.volume().clone(),
            static_config,
            stopped_cleanly: dir.clean_since().is_some(),
            configs: FxHashMap::default(),
            sessions: FxHashMap::default(),
            unopened: BTreeSet::new(),
            saving: JoinSet::new(),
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
        let mut tasks = JoinSet::new();
        tasks.spawn(polls::poll_forever(self.replicas.clone(), control.clone()));
        let (replicas, told) = (self.replicas.clone(), control.clone());
        tasks.spawn(async move { replicas.losses.tell_forever(&told, replicas.me).await });
        let mut ticks = tokio::time::interval(PERIODIC_INTERVAL);
        loop {
            tokio::select! {
                Some(Update { mut state, mut changes }) = updates.recv() => {
                    while let Ok(later) = updates.try_recv() {
                        state = later.state;
                        changes.merge(later.changes);
                    }
                    block_in_place(|| self.apply(state, changes));
                }
                _ = ticks.tick() => self.run_periodic_work(&control),
                () = stop.cancelled() => break,
            }
        }
        tasks.abort_all();
        if self.replicas.applied.borrow().is_none() {
            return false;
        }
        self.sessions.clear();
        self.saving.join_next().await;
        save_marks(self.replicas.clone()).await;
        block_in_place(|| self.close())
    }

    fn apply(&mut self, cluster: Arc<ClusterState>, changes: Changes) {
        let is_start = self.replicas.applied.borrow().is_none();
        self.replicas.departures.note_state(&cluster);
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
        self.sessions.retain(|_, (session, _)| !session.is_empty());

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
            let config = cluster.broker_config(self.replicas.me, &self.static_config);
            let now = Instant::now();
            self.replicas.leader_throttle.lock().set_rate(config.leader_throttled_rate, now);
            self.replicas.follower_throttle.lock().set_rate(config.follower_throttled_rate, now);
            self.replicas.volume.set_reserve(config.disk_reserve_bytes);
            self.replicas.shared.flushes.min_logs.store(config.journal_min_logs, Ordering::Relaxed);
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
            let topic = cluster.topic_config(topic, self.replicas.me, &self.static_config);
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
        let classes = partition.with(|replica| {
            let before = ConnectionClass::of(replica.role());
            replica.place(placement, clock::now());
            if let Some(offsets) = replica.take_lost() {
                self.replicas.losses.report(&partition, offsets, "they are gone from this disk");
            }
            (before, ConnectionClass::of(replica.role()))
        });
        if let Ok((before, after)) = classes {
            self.change_session(&partition, before, after);
        }
    }

    fn change_session(
        &mut self,
        partition: &Arc<Partition>,
        from: Option<ConnectionClass>,
        to: Option<ConnectionClass>,
    ) {
        if from == to {
            return;
        }
        if let Some((session, _)) = from.and_then(|class| self.sessions.get(&class)) {
            session.remove(partition);
        }
        let Some(class) = to else { return };
        let (session, _) = self.sessions.entry(class).or_insert_with(|| {
            let session = FollowerSession::new(class);
            let mut task = JoinSet::new();
            task.spawn(session.clone().run(self.replicas.clone()));
            (session, task)
        });
        session.add(partition);
    }

    /// At a start the logs' files are seldom cached, and each takes several reads in a row.
    fn open_together(&mut self, cluster: &ClusterState, ids: &[PartitionId]) {
        let (disk, clean) = (self.disk.clone(), self.stopped_cleanly);
        let journal = self.replicas.journal().clone();
        for ids in ids.chunks(OPENED_TOGETHER) {
            let openings = ids.iter().filter_map(|&id| self.prepare(cluster, id)).collect();
            let mut opened = overlap(openings, |it: Opening| (it.run(&disk, &journal, clean), it));
            // What they have recovered may be in the page cache alone.
            let logs = opened.iter_mut().filter_map(|(log, _)| log.as_mut().ok());
            flush_together(&self.replicas, logs, Log::flush_job);
            for (log, opening) in opened {
                self.admit(opening, log);
            }
        }
    }

    fn open(&mut self, cluster: &ClusterState, id: PartitionId) -> Option<Arc<Partition>> {
        let opening = self.prepare(cluster, id)?;
        let log = opening.run(&self.disk, self.replicas.journal(), self.stopped_cleanly);
        self.admit(opening, log)
    }

    fn prepare(&mut self, cluster: &ClusterState, id: PartitionId) -> Option<Opening> {
        let topic = cluster.topic(id.topic)?.name.clone();
        let configs = self.configs_of(cluster, id.topic);
        let path = self.replicas.volume.dir().join(format!("{topic}-{}", id.index));
        let shared = cluster.partition(id).filter(|it| it.replicas.len() > 1);
        Some(Opening { id, topic, path, configs, leader_epoch: shared.map(|it| it.leader_epoch) })
    }

    /// Makes a replica of a log that has been opened, or notes that it must be tried again.
    fn admit(&mut self, opening: Opening, log: io::Result<Log>) -> Option<Arc<Partition>> {
        let Opening { id, topic, path, configs, .. } = opening;
        self.strays_uncounted = true;
        let mut log = match log {
            Ok(log) => log,
            Err(error) => {
                if self.unopened.insert(id) {
                    tracing::error!(path = %path.display(), %error, "can't open a log; trying again");
                }
                return None;
            }
        };
        self.unopened.remove(&id);
        log.join_journal(self.replicas.journal());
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
        self.change_session(&partition, ConnectionClass::of(replica.role()), None);
        self.strays_uncounted = true;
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
        self.strays_uncounted = true;
        let (dir, was_here) =
            (self.replicas.volume.dir(), |id: &_| self.saved_marks.contains_key(id));
        strays::sweep_journal(self.replicas.journal(), cluster, self.replicas.me);
        match strays::sweep(&self.disk, dir, cluster, self.replicas.me, was_here) {
            Ok(removals) => run_in_background(removals),
            Err(error) => {
                tracing::error!(%error, "can't clear old replicas from the data directory")
            }
        }
    }

    /// While there are any they are counted again, since a person may remove them.
    fn count_strays(&mut self) {
        let (disk, strays) = (&*self.disk, &self.replicas.strays);
        if (self.strays_uncounted || strays.load(Ordering::Relaxed) > 0)
            && let Ok(count) =
                block_in_place(|| evenkeel_log::count_strays(disk, self.replicas.volume.dir()))
        {
            strays.store(count as u64, Ordering::Relaxed);
            self.strays_uncounted = false;
        }
    }

    fn run_periodic_work(&mut self, control: &Control) {
        if !self.unopened.is_empty() {
            let changes = Changes { partitions: self.unopened.clone(), ..Changes::default() };
            block_in_place(|| self.apply(self.replicas.state(), changes));
            self.give_up_unopened(control);
        }
        self.count_strays();
        self.saving.try_join_next();
        if self.saving.is_empty() && self.replicas.shared.marks_moved.swap(false, Ordering::Relaxed)
        {
            self.saving.spawn(save_marks(self.replicas.clone()));
        }
    }

    /// Leaves the ISR of logs that can't be opened, so that another replica leads and `acks=all`
    /// does not wait for this one. The next periodic round asks again if need be.
    fn give_up_unopened(&self, control: &Control) {
        let (cluster, broker) = (self.replicas.state(), self.replicas.me);
        let others_can_go_on = |id: &PartitionId| {
            cluster.partition(*id).is_some_and(|p| p.isr.len() > 1 && p.isr.contains(&broker))
        };
        let partitions: Vec<_> = self.unopened.iter().copied().filter(others_can_go_on).collect();
        if let Some(broker_epoch) = control.broker_epoch().filter(|_| !partitions.is_empty()) {
            let request = Request::ReplicasDamaged { broker, broker_epoch, partitions };
            let control = control.clone();
            tokio::spawn(async move { control.ask(request, PERIODIC_INTERVAL).await.ok() });
        }
    }

    fn close(&mut self) -> bool {
        let partitions = mem::take(&mut *self.replicas.partitions.write());
        let mut logs =
            Vec::from_iter(partitions.values().filter_map(|p| p.take()).map(Replica::into_log));
        overlap(logs.chunks_mut(CLOSED_TOGETHER).collect(), |logs: &mut [Log]| {
            flush_together(&self.replicas, logs.iter_mut(), Log::checkpoint_job)
        });
        let are_closed = overlap(logs, close_log).into_iter().all(|closed| closed);
        // What stays is replayed at the next start.
        let _ = self.replicas.journal().trim();
        are_closed && self.unopened.is_empty()
    }
}

async fn save_marks(replicas: Arc<Replicas>) {
    let volume = replicas.volume.clone();
    let save = move || {
        let mark = |p: Arc<Partition>| Some((p.id, p.read(Replica::high_watermark).ok()?));
        let marks = replicas.all().into_iter().filter_map(mark).collect();
        // Or a power cut could bring a deleted log back, to meet the mark of its successor.
        replicas.journal().sync_revocations()?;
        replicas.volume.sync_dir(replicas.volume.dir())?;
        high_watermarks::save(&replicas.volume, &marks)
    };
    if let Err(error) = volume.sync_elsewhere(save).await {
        tracing::warn!(%error, "can't save the high watermarks");
    }
}

/// Runs the logs' jobs with syncs of the whole disk, if there are many. Whatever that leaves undone
/// is left to each log's next flush.
fn flush_together<'a>(
    replicas: &Replicas,
    logs: impl Iterator<Item = &'a mut Log>,
    job_of: fn(&mut Log) -> Option<FlushJob>,
) {
    let (jobs, logs): (Vec<_>, Vec<_>) = logs.filter_map(|log| Some((job_of(log)?, log))).unzip();
    if replicas.flushes().is_crowd(jobs.len()) && replicas.journal().can_sync_disk() {
        let results = FlushJob::run_together(jobs, || replicas.journal().sync_disk());
        for (result, log) in results.into_iter().zip(logs) {
            let _ = result.map(|flushed| log.finish_flush(flushed));
        }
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
    evenkeel_host::spawn_blocking(|| {
        for error in removals.into_iter().filter_map(|removal| removal.run().err()) {
            tracing::warn!(%error, "can't remove a deleted log's files; the next start tries again");
        }
    });
}
