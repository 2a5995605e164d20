//! Writing logs back steadily, emptying the journal, and `flush.ms`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::{FlushJob, Flushed, Log};
use evenkeel_replication::Replica;
use futures::{StreamExt, stream};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep, sleep_until};

use super::repair::Repairs;
use super::{log_failure, with_log};
use crate::replicas::{Partition, Replicas};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A log that has changed gets a checkpoint within this many sweeps, each log at its own turn.
const SWEEPS_PER_TURN: u64 = 30;
/// Unless more than this have their turn in one sweep. Those that have waited longest go first.
const MOST_TURNS_AT_ONCE: usize = 1000;
/// Or as soon as a restart would have this much to read.
const MOST_UNSAVED_BYTES: u64 = 64 << 20;
/// How often a log that has reached that is looked at, until the next sweep.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// A small sync is mostly waiting, and a file system commits several together.
const SYNCS_AT_ONCE: usize = 8;
/// A sync of the whole disk takes away what `write.caching` gains, so such logs count for less.
const CACHED_LOGS_FOR_ONE: usize = 32;
/// A smaller `flush.ms` counts as this.
const SHORTEST_FLUSH_INTERVAL: Duration = Duration::from_millis(10);

/// Makes a partition's job, if it has work.
type JobOf = fn(&Arc<Partition>) -> io::Result<Option<FlushJob>>;

/// Flushes a log, saves its checkpoint, and removes the segments that it has discarded.
pub async fn checkpoint(partition: Arc<Partition>) -> io::Result<()> {
    let Some(job) = checkpoint_job(&partition)? else { return Ok(()) };
    run(&partition, job).await
}

fn checkpoint_job(partition: &Arc<Partition>) -> io::Result<Option<FlushJob>> {
    // Records that are all deleted still take up room, until their segment is closed.
    let is_hidden = |log: &mut Log| log.start_offset() == log.end_offset() && log.size_bytes() > 0;
    if with_log(partition, is_hidden)? {
        log_failure(partition, "close a segment", super::cleanup::expire(partition));
    }
    let high_watermark = partition.read(|replica| replica.high_watermark()).unwrap_or(0);
    with_log(partition, |log| {
        log.forget_decided_transactions(high_watermark);
        log.checkpoint_job()
    })
}

fn flush_job(partition: &Arc<Partition>) -> io::Result<Option<FlushJob>> {
    with_log(partition, Log::flush_job)
}

/// Looks at the logs that have changed: saves those that are due, and has damaged ones repaired.
pub(super) async fn save_forever(replicas: Arc<Replicas>) {
    let mut repairs = Repairs::new(replicas.clone());
    // The sweep in which each changed log's turn comes.
    let mut turns = FxHashMap::default();
    for sweep in 1_u64.. {
        let (mut due, mut in_turn, earlier) = (Vec::new(), Vec::new(), std::mem::take(&mut turns));
        for partition in replicas.take_unsaved() {
            // This lists it again, for as long as it has unsaved changes.
            let look =
                |log: &mut Log| (log.has_unsaved_changes(), is_urgent(log), log.is_suspect());
            let (has_changed, is_urgent, is_suspect) =
                with_log(&partition, look).unwrap_or_default();
            if is_suspect {
                repairs.start(&partition);
            }
            let place = (partition.id.topic.as_u128() as u32 as u64) + partition.id.index as u64;
            let next_turn =
                Some(sweep + (place + SWEEPS_PER_TURN - sweep % SWEEPS_PER_TURN) % SWEEPS_PER_TURN);
            match earlier.get(&partition.id).copied().or(next_turn).filter(|_| has_changed) {
                Some(_) if is_urgent => due.push(partition),
                Some(turn) if turn <= sweep => in_turn.push((turn, partition)),
                turn => turns.extend(turn.map(|turn| (partition.id, turn))),
            }
            // With very many logs, a sweep takes long enough to delay requests.
            tokio::task::coop::consume_budget().await;
        }
        in_turn.sort_by_key(|(turn, _)| *turn);
        let late = in_turn.split_off(in_turn.len().min(MOST_TURNS_AT_ONCE));
        turns.extend(late.into_iter().map(|(turn, partition)| (partition.id, turn)));
        due.extend(in_turn.into_iter().map(|(_, partition)| partition));

        let (busy, quiet): (Vec<_>, _) = due.into_iter().partition(|it| has_much_unsaved(it));
        run_all(&replicas, quiet, "save a checkpoint", checkpoint_job).await;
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

fn is_urgent(log: &Log) -> bool {
    log.needs_checkpoint() || log.bytes_since_checkpoint() >= MOST_UNSAVED_BYTES
}

/// Checkpoints free the journal's files in time, unless it fills faster than they come.
pub(super) async fn trim_journal_forever(replicas: Arc<Replicas>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let journal = replicas.journal().clone();
        if journal.wants_room() {
            let mut holders = replicas.all();
            holders.retain(|it| it.read(|replica| replica.log().needs_journal()) == Ok(true));
            run_all(&replicas, holders, "flush", flush_job).await;
        } else if journal.size_bytes() == 0 {
            continue;
        }
        if let Err(error) = replicas.volume.sync_elsewhere(move || journal.trim()).await {
            tracing::warn!(%error, "can't remove a file of the journal; the next start does");
        }
    }
}

/// The journal is used while many logs are written to within one such round.
pub(super) async fn count_busy_logs_forever(replicas: Arc<Replicas>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        replicas.flushes().end_round();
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
            run_all(&replicas, due, "flush", flush_job).await;
            let next = timers.iter().map(|(.., at)| *at).fold(now + SWEEP_INTERVAL, Instant::min);
            sleep_until(next).await;
        }
    }
}

async fn run(partition: &Arc<Partition>, job: FlushJob) -> io::Result<()> {
    finish(partition, partition.volume().sync_elsewhere(|| Ok(job.run())).await?)
}

fn finish(partition: &Arc<Partition>, flushed: Flushed) -> io::Result<()> {
    let aged = with_log(partition, |log| log.finish_flush(flushed).map(|()| log.take_aged()))??;
    // Little but compaction reads a follower's older records, so leaders get that memory.
    if !aged.is_empty()
        && !partition.configs().log.compact
        && partition.read(Replica::is_leader) == Ok(false)
    {
        evenkeel_host::spawn_blocking(|| aged.evict());
    }
    Ok(())
}

/// Many logs share syncs of the whole disk. Few, and those that meet trouble there, sync by themselves.
async fn run_all(
    replicas: &Arc<Replicas>,
    partitions: Vec<Arc<Partition>>,
    what: &'static str,
    job_of: JobOf,
) {
    let cached = partitions.iter().filter(|it| it.configs().log.write_caching).count();
    let is_crowd = replicas.journal().can_sync_disk()
        && replicas.flushes().is_crowd(partitions.len() - cached + cached / CACHED_LOGS_FOR_ONE);
    for group in partitions.chunks(MOST_TURNS_AT_ONCE) {
        let (mut left, journal) = (group.to_vec(), replicas.journal().clone());
        if is_crowd {
            let work = move || Ok(run_together(left, what, job_of, || journal.sync_disk()));
            left = replicas.volume.sync_elsewhere(work).await.unwrap_or_default();
        }
        let each = |partition: Arc<Partition>| async move {
            if let Some(Some(job)) = log_failure(&partition, what, job_of(&partition)) {
                log_failure(&partition, what, run(&partition, job).await);
            }
        };
        stream::iter(left).for_each_concurrent(SYNCS_AT_ONCE, each).await;
    }
}

/// Returns the partitions that it has left undone. It blocks.
fn run_together(
    partitions: Vec<Arc<Partition>>,
    what: &str,
    job_of: JobOf,
    sync_disk: impl FnMut() -> bool,
) -> Vec<Arc<Partition>> {
    let with_job = |it: Arc<Partition>| Some((job_of(&it).ok()??, it));
    let (jobs, mut partitions): (_, Vec<_>) = partitions.into_iter().filter_map(with_job).unzip();
    let mut results = FlushJob::run_together(jobs, sync_disk).into_iter();
    partitions.retain(|partition| {
        let done = results.next().flatten();
        done.map(|flushed| log_failure(partition, what, finish(partition, flushed))).is_none()
    });
    partitions
}
