//! Writing logs back steadily, emptying the journal, and `flush.ms`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::{FlushJob, Log};
use evenkeel_replication::Replica;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::repair::Repairs;
use super::{log_failure, with_log};
use crate::replicas::{Partition, Replicas};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A log that has changed gets a checkpoint within this many sweeps, each log at its own turn.
const SWEEPS_PER_TURN: u64 = 30;
/// Or as soon as a restart would have this much to read.
const MOST_UNSAVED_BYTES: u64 = 64 << 20;
/// How often a log that has reached that is looked at, until the next sweep.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// A small sync is mostly waiting, and a file system commits several together.
const SYNCS_AT_ONCE: usize = 8;
/// A smaller `flush.ms` counts as this.
const SHORTEST_FLUSH_INTERVAL: Duration = Duration::from_millis(10);

/// Flushes a log, saves its checkpoint, and removes the segments that it has discarded.
pub async fn checkpoint(partition: Arc<Partition>) -> io::Result<()> {
    let partition = &partition;
    // Records that are all deleted still take up room, until their segment is closed.
    let is_hidden = |log: &mut Log| log.start_offset() == log.end_offset() && log.size_bytes() > 0;
    if with_log(partition, is_hidden)? {
        log_failure(partition, "close a segment", super::cleanup::expire(partition));
    }
    let high_watermark = partition.read(|replica| replica.high_watermark()).unwrap_or(0);
    let job = with_log(partition, |log| {
        log.forget_decided_transactions(high_watermark);
        log.checkpoint_job()
    });
    let Some(job) = job? else { return Ok(()) };
    run(partition, job).await?;
    // Little but compaction reads a follower's older records, so leaders get that memory.
    let aged = with_log(partition, Log::take_aged)?;
    if !partition.configs().log.compact && partition.read(Replica::is_leader) == Ok(false) {
        evenkeel_host::spawn_blocking(|| aged.evict());
    }
    Ok(())
}

/// Looks at the logs that have changed: saves those that are due, and has damaged ones repaired.
pub(super) async fn save_forever(replicas: Arc<Replicas>) {
    let mut repairs = Repairs::new(replicas.clone());
    for sweep in 1.. {
        let mut due = replicas.take_unsaved();
        due.retain(|partition| {
            let turn = (partition.id.topic.as_u128() as u32 as u64) + partition.id.index as u64;
            let has_turn = turn % SWEEPS_PER_TURN == sweep % SWEEPS_PER_TURN;
            // This lists it again, for as long as it has unsaved changes.
            let look = with_log(partition, |log| (is_due(log, has_turn), log.is_suspect()));
            let (is_due, is_suspect) = look.unwrap_or_default();
            if is_suspect {
                repairs.start(partition);
            }
            is_due
        });
        let (busy, quiet): (Vec<_>, _) = due.into_iter().partition(|it| has_much_unsaved(it));
        for_each(quiet, "save a checkpoint", checkpoint).await;
        keep_up_with(&busy, Instant::now() + SWEEP_INTERVAL).await;
    }
}

/// A log that grows at full speed would otherwise gather a gigabyte between two sweeps.
async fn keep_up_with(busy: &[Arc<Partition>], until: Instant) {
    while !busy.is_empty() && Instant::now() + BUSY_INTERVAL < until {
        // One at a time: each fills the disk's queue, and an append may wait for its own log's sync.
        for partition in busy.iter().filter(|it| has_much_unsaved(it)) {
            log_failure(partition, "save a checkpoint", checkpoint(partition.clone()).await);
        }
        sleep(BUSY_INTERVAL).await;
    }
    sleep_until(until).await;
}

fn has_much_unsaved(partition: &Partition) -> bool {
    partition.read(|replica| replica.log().bytes_since_checkpoint() >= MOST_UNSAVED_BYTES)
        == Ok(true)
}

fn is_due(log: &Log, has_turn: bool) -> bool {
    log.has_unsaved_changes()
        && (has_turn
            || log.needs_checkpoint()
            || log.bytes_since_checkpoint() >= MOST_UNSAVED_BYTES)
}

/// Checkpoints free the journal's files in time, unless it fills faster than they come.
pub(super) async fn trim_journal_forever(replicas: Arc<Replicas>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let journal = replicas.journal().clone();
        if journal.wants_room() {
            let mut holders = replicas.all();
            holders.retain(|it| it.read(|replica| replica.log().needs_journal()) == Ok(true));
            for_each(holders, "flush", flush).await;
        } else if journal.size_bytes() == 0 {
            continue;
        }
        if let Err(error) = replicas.volume.sync_elsewhere(move || journal.trim()).await {
            tracing::warn!(%error, "can't remove a file of the journal; the next start does");
        }
    }
}

/// Flushes the logs that have a `flush.ms`, that often.
pub(super) async fn flush_forever(replicas: Arc<Replicas>) {
    let mut applied = replicas.applied();
    loop {
        applied.mark_unchanged();
        let start = Instant::now();
        let schedule = |partition: Arc<Partition>| {
            let interval = Duration::from_millis(partition.configs().topic.flush_ms? as u64);
            Some((partition, interval.max(SHORTEST_FLUSH_INTERVAL), start))
        };
        let mut timers: Vec<_> = replicas.all().into_iter().filter_map(schedule).collect();
        // The list costs a look at every replica, so it serves for a sweep at least.
        while start.elapsed() < SWEEP_INTERVAL || !applied.has_changed().unwrap_or(false) {
            let (now, mut due) = (Instant::now(), Vec::new());
            for (partition, interval, at) in timers.iter_mut().filter(|(.., at)| *at <= now) {
                *at = now + *interval;
                let is_dirty = |log: &Log| log.flushed_offset() < log.end_offset();
                if partition.read(|replica| is_dirty(replica.log())) == Ok(true) {
                    due.push(partition.clone());
                }
            }
            for_each(due, "flush", flush).await;
            let next = timers.iter().map(|(.., at)| *at).fold(now + SWEEP_INTERVAL, Instant::min);
            sleep_until(next).await;
        }
    }
}

async fn flush(partition: Arc<Partition>) -> io::Result<()> {
    let Some(job) = with_log(&partition, Log::flush_job)? else { return Ok(()) };
    run(&partition, job).await
}

async fn run(partition: &Arc<Partition>, job: FlushJob) -> io::Result<()> {
    let flushed = partition.volume().sync_elsewhere(|| Ok(job.run())).await?;
    with_log(partition, |log| log.finish_flush(flushed))?
}

async fn for_each<F: Future<Output = io::Result<()>>>(
    partitions: Vec<Arc<Partition>>,
    what: &'static str,
    work: fn(Arc<Partition>) -> F,
) {
    let each = |partition: Arc<Partition>| async move {
        log_failure(&partition, what, work(partition.clone()).await);
    };
    stream::iter(partitions).for_each_concurrent(SYNCS_AT_ONCE, each).await;
}
