//! Makes durable the records that writes wait for. Those that arrive during one sync share the next.
//!
//! While few logs are written to, each syncs its own segment, and nothing is written twice. While
//! many are, those with little to sync share one sync of the journal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use evenkeel_log::{Journal, JournalJob, Log, WriteJob};
use evenkeel_replication::Replica;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Partition;
use super::partition::Shared;
use crate::counts::COUNTS;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The flushes of one disk.
pub struct Flushes {
    pub journal: Arc<Journal>,
    /// `log.journal.min.logs`.
    pub(super) min_logs: AtomicUsize,
    round: AtomicU64,
    /// How many logs have wanted a flush in this round.
    logs: AtomicUsize,
    /// For the journal's next write. `Some` while a thread writes to it.
    queue: Mutex<Option<Vec<Arc<Partition>>>>,
    is_writing_deferred: AtomicBool,
}

impl Flushes {
    pub(super) fn new(journal: Arc<Journal>) -> Self {
        let (min_logs, logs, queue, is_writing_deferred) = Default::default();
        Self { journal, min_logs, round: 1.into(), logs, queue, is_writing_deferred }
    }

    /// Whether so many logs are enough to share their syncs.
    pub fn is_crowd(&self, logs: usize) -> bool {
        (1..=logs).contains(&self.min_logs.load(Relaxed))
    }

    /// Begins to count anew the logs that are in use.
    pub fn end_round(&self) {
        self.round.fetch_add(1, Relaxed);
        self.journal.set_crowded(self.is_crowd(self.logs.swap(0, Relaxed)));
    }

    fn count(&self, last_round: &mut u64) {
        let round = self.round.load(Relaxed);
        if std::mem::replace(last_round, round) != round
            && self.is_crowd(self.logs.fetch_add(1, Relaxed) + 1)
        {
            self.journal.set_crowded(true);
        }
    }
}

/// Queues one flush. A log that then wants another queues again, so that none starves.
pub(super) fn schedule(partition: &Arc<Partition>, replica: &Replica, last_round: &mut u64) {
    let (shared, flushes) = (&partition.shared, &partition.shared.flushes);
    flushes.count(last_round);
    // A copy's throttle is what its disk is meant to write.
    let is_throttled = replica.awaits_throttled_sync(i64::MAX);
    if is_throttled || !flushes.journal.is_wanted() || !replica.log().can_journal() {
        return sync_segment(partition.clone());
    }
    let mut queue = flushes.queue.lock();
    if queue.is_none() {
        shared.volume.spawn_sync(write_journal(shared.clone()));
    }
    queue.get_or_insert_default().push(partition.clone());
}

fn sync_segment(partition: Arc<Partition>) {
    partition.shared.volume.clone().spawn_sync(async move {
        let Some(job) = partition.begin_flush(Log::flush_job) else { return };
        let flushed = partition.volume().sync_here(|| job.run()).await;
        let finished = partition.with(|replica| replica.with_log(|log| log.finish_flush(flushed)));
        let Ok(Err(error)) = finished else { return partition.end_flush() };
        tracing::error!(topic = %partition.topic, partition = partition.id.index, %error, "can't flush");
        partition.shared.runtime.clone().spawn(async move {
            sleep(PAUSE_AFTER_FAILURE).await;
            partition.end_flush();
        });
    });
}

/// Runs until the queue is empty. Whatever the journal can't do is left to the log's own sync. A
/// partition whose lock waits for the disk is left to another thread, and holds up no other.
async fn write_journal(shared: Arc<Shared>) {
    let Flushes { journal, queue, .. } = &shared.flushes;
    let next = || {
        let mut queue = queue.lock();
        let taken = queue.take().filter(|it| !it.is_empty());
        *queue = taken.is_some().then(Vec::new);
        taken
    };
    while let Some(queued) = next() {
        let (mut jobs, mut owners): (Vec<JournalJob>, Vec<Arc<Partition>>) = Default::default();
        for partition in queued {
            if partition.is_stuck() {
                shared.volume.spawn_sync(async move { partition.end_flush() });
            } else if let Ok(Some(job)) = partition.with(|it| it.with_log(Log::journal_job)) {
                jobs.push(job);
                owners.push(partition);
            } else {
                sync_segment(partition);
            }
        }
        if jobs.is_empty() {
            continue;
        }
        match shared.volume.sync_here(|| journal.write(&mut jobs)).await {
            Ok(()) => {
                COUNTS.journal_syncs.inc();
                COUNTS.journal_entries.inc_by(jobs.len() as u64);
            }
            Err(error) => {
                tracing::warn!(%error, "can't write the journal, so each log syncs by itself")
            }
        }
        let mut writes = Vec::new();
        for (partition, job) in owners.into_iter().zip(jobs) {
            if partition.is_stuck() {
                shared.volume.spawn_sync(async move { drop(finish_journal(partition, job)) });
            } else {
                writes.extend(finish_journal(partition, job));
            }
        }
        write_deferred(&shared, writes);
    }
}

fn finish_journal(partition: Arc<Partition>, job: JournalJob) -> Option<WriteJob> {
    let finish = |log: &mut Log| log.finish_journal(job).then(|| log.write_job());
    let Ok(Some(write)) = partition.with(|replica| replica.with_log(finish)) else {
        sync_segment(partition);
        return None;
    };
    partition.end_flush();
    write
}

/// On one thread at most. A log that is passed over asks again with its next append.
fn write_deferred(shared: &Arc<Shared>, writes: Vec<WriteJob>) {
    if !writes.is_empty() && !shared.flushes.is_writing_deferred.swap(true, Relaxed) {
        let shared = shared.clone();
        shared.volume.clone().spawn_sync(async move {
            writes.into_iter().for_each(WriteJob::run);
            shared.flushes.is_writing_deferred.store(false, Relaxed);
        });
    }
}
