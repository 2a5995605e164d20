//! Makes durable the records that writes wait for. Those that arrive during one sync share the next.
//!
//! While few logs wait, each syncs its own segment, and nothing is written twice. While many do,
//! those with little to sync share one sync of the journal.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use evenkeel_log::{Journal, JournalJob, Log};
use evenkeel_replication::{Replica, ReplicaRole};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Partition;
use super::partition::Shared;
use crate::counts::COUNTS;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The flushes of one disk.
pub(super) struct Flushes {
    pub journal: Arc<Journal>,
    /// `log.journal.min.logs`.
    pub min_logs: AtomicUsize,
    waiting: AtomicUsize,
    /// For the journal's next write. `Some` while a thread writes to it.
    queue: Mutex<Option<Vec<Waiting>>>,
}

impl Flushes {
    pub fn new(journal: Arc<Journal>) -> Self {
        let (min_logs, waiting, queue) = Default::default();
        Self { journal, min_logs, waiting, queue }
    }
}

/// A partition that counts as waiting for the disk.
struct Waiting(Arc<Partition>);

impl Waiting {
    fn end(self) -> Arc<Partition> {
        self.0.shared.flushes.waiting.fetch_sub(1, Relaxed);
        self.0
    }
}

/// Queues one flush. A log that then wants another queues again, so that none starves.
pub(super) fn schedule(partition: &Arc<Partition>, replica: &Replica) {
    let (shared, waiting) = (&partition.shared, Waiting(partition.clone()));
    let others = shared.flushes.waiting.fetch_add(1, Relaxed);
    // A copy's throttle is what its disk is meant to write.
    let uses_journal = (1..=others + 1).contains(&shared.flushes.min_logs.load(Relaxed))
        && shared.flushes.journal.is_open()
        && !matches!(replica.role(), ReplicaRole::Follower { in_sync: false, .. });
    if !(uses_journal && replica.log().can_journal()) {
        return sync_segment(waiting, uses_journal);
    }
    let mut queue = shared.flushes.queue.lock();
    if queue.is_none() {
        shared.volume.spawn_sync(write_journal(shared.clone()));
    }
    queue.get_or_insert_default().push(waiting);
}

fn sync_segment(waiting: Waiting, joins_journal: bool) {
    waiting.0.shared.volume.clone().spawn_sync(async move {
        let (partition, journal) = (&waiting.0, &waiting.0.shared.flushes.journal);
        let begin = |log: &mut Log| {
            if joins_journal {
                // Without that it only goes on syncing by itself.
                let _ = log.join_journal(journal);
            }
            log.flush_job()
        };
        let Some(job) = partition.begin_flush(begin) else { return drop(waiting.end()) };
        let flushed = partition.volume().sync_here(|| job.run()).await;
        let finished = partition.with(|replica| replica.with_log(|log| log.finish_flush(flushed)));
        let partition = waiting.end();
        let Ok(Err(error)) = finished else { return partition.end_flush() };
        tracing::error!(topic = %partition.topic, partition = partition.id.index, %error, "can't flush");
        partition.shared.runtime.clone().spawn(async move {
            sleep(PAUSE_AFTER_FAILURE).await;
            partition.end_flush();
        });
    });
}

/// Runs until the queue is empty. Whatever the journal can't do is left to the log's own sync.
async fn write_journal(shared: Arc<Shared>) {
    let Flushes { journal, queue, .. } = &shared.flushes;
    let next = || {
        let mut queue = queue.lock();
        let taken = queue.take().filter(|it| !it.is_empty());
        *queue = taken.is_some().then(Vec::new);
        taken
    };
    while let Some(queued) = next() {
        let (mut jobs, mut owners): (Vec<JournalJob>, Vec<Waiting>) = Default::default();
        for waiting in queued {
            match waiting.0.read(|replica| replica.log().journal_job()).ok().flatten() {
                Some(job) => {
                    jobs.push(job);
                    owners.push(waiting);
                }
                None => sync_segment(waiting, true),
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
        for (waiting, job) in owners.into_iter().zip(jobs) {
            match waiting.0.with(|replica| replica.with_log(|log| log.finish_journal(job))) {
                Ok(false) => sync_segment(waiting, false),
                _ => waiting.end().end_flush(),
            }
        }
    }
}
