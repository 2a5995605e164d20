//! Retention and compaction.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::CompactionLimits;
use evenkeel_replication::Replica;
use tokio::task::consume_budget;
use tokio::time::{Instant, sleep};

use super::{checkpoint, log_failure, with_log};
use crate::clock;
use crate::memory::LIMITS;
use crate::replicas::{Partition, Replicas};

/// What a key costs compaction at worst, while its table grows.
const BYTES_PER_KEY: usize = 90;
/// Shorter intervals count as this, so that no setting makes a busy loop.
const SHORTEST_REST: Duration = Duration::from_millis(10);
/// A rest is taken in steps of this, so that a shorter setting needn't wait for the old one to end.
const LONGEST_NAP: Duration = Duration::from_secs(1);

pub(super) async fn expire_forever(replicas: Arc<Replicas>) {
    loop {
        for partition in replicas.all() {
            log_failure(&partition, "apply retention", expire(&partition));
            consume_budget().await;
        }
        let interval = replicas.config().retention_check_interval;
        sleep(interval.max(SHORTEST_REST)).await;
    }
}

/// Applies retention to a log, and closes its last segment if that is old or wholly deleted.
pub(super) fn expire(partition: &Arc<Partition>) -> io::Result<()> {
    let expire = |replica: &mut Replica| {
        let (high_watermark, uploaded_end) = (replica.high_watermark(), replica.uploaded_end());
        let now_ms = clock::now().unix_ms;
        replica.with_log(|log| {
            let expired = log.expire(high_watermark, now_ms);
            let offloads = log.config().tiered && !log.config().compact;
            if offloads {
                log.apply_local_retention(uploaded_end, now_ms).and(expired)
            } else {
                expired
            }
        })
    };
    partition.with(expire).unwrap_or(Ok(()))
}

/// Compacts one log at a time, so that one setting bounds the memory.
pub(super) async fn compact_forever(replicas: Arc<Replicas>) {
    loop {
        let mut partitions = replicas.all();
        partitions.retain(|partition| partition.configs().log.compact);
        let key_bytes = replicas.config().cleaner_dedupe_buffer_bytes;
        let max_keys = key_bytes.min(LIMITS.compaction_key_bytes()) / BYTES_PER_KEY;
        let mut has_advanced = false;
        for partition in &partitions {
            has_advanced |=
                log_failure(partition, "compact", compact(partition, max_keys).await) == Some(true);
            consume_budget().await;
        }
        drop(partitions);
        if has_advanced {
            continue;
        }
        let began = Instant::now();
        let rest = || replicas.config().cleaner_backoff.max(SHORTEST_REST);
        while began.elapsed() < rest() {
            sleep(rest().saturating_sub(began.elapsed()).min(LONGEST_NAP)).await;
        }
    }
}

/// Makes one pass if one is due, and says whether it got anywhere.
async fn compact(partition: &Arc<Partition>, max_keys: usize) -> io::Result<bool> {
    // It rolls an old segment, without which an idle log would never be compacted to its end.
    expire(partition)?;
    if with_log(partition, |log| log.needs_checkpoint())? {
        checkpoint(partition.clone()).await?;
    }
    let begin = |replica: &mut Replica| {
        if replica.compaction_pause(clock::now()).is_some() {
            return None;
        }
        let limits = CompactionLimits {
            high_watermark: replica.high_watermark(),
            compacted_everywhere: replica.compacted_everywhere(),
            max_keys,
        };
        let before = replica.log().compacted_offset();
        replica.with_log(|log| log.compaction_job(limits, clock::now().unix_ms)).zip(Some(before))
    };
    let Ok(Some((mut job, before))) = partition.with(begin) else { return Ok(false) };
    loop {
        let run = move || {
            job.run();
            Ok(job)
        };
        job = partition.volume().sync_elsewhere(run).await?;
        if !with_log(partition, |log| log.finish_compaction(&mut job))?? {
            break;
        }
    }
    drop(job);
    checkpoint(partition.clone()).await?;
    let (after, size_bytes) =
        with_log(partition, |log| (log.compacted_offset(), log.size_bytes()))?;
    let (topic, index) = (&partition.topic, partition.id.index);
    tracing::debug!(%topic, partition = index, below_offset = after, size_bytes, "compacted");
    Ok(after > before)
}
