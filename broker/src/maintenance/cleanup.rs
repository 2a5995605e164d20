//! Retention and compaction.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::CompactionLimits;
use evenkeel_replication::Replica;
use tokio::time::{Instant, sleep};

use super::{blocking, checkpoint, complain, tend};
use crate::broker::Broker;
use crate::clock;
use crate::memory::LIMITS;
use crate::replicas::Partition;

/// What a key costs compaction at worst, while its table grows.
const BYTES_PER_KEY: usize = 90;
/// Shorter intervals count as this, so that no setting makes a busy loop.
const SHORTEST_REST: Duration = Duration::from_millis(10);
/// A rest is taken in steps of this, so that a shorter setting needn't wait for the old one to end.
const LONGEST_NAP: Duration = Duration::from_secs(1);

pub(super) async fn expire_forever(broker: Arc<Broker>) {
    loop {
        let partitions = broker.replicas.all();
        let _ = blocking(move || {
            for partition in &partitions {
                complain(partition, "apply retention", expire(partition));
            }
            Ok(())
        })
        .await;
        let interval = broker.config().retention_check_interval;
        sleep(interval.max(SHORTEST_REST)).await;
    }
}

/// Applies retention to a log, and closes its last segment if that is old or wholly deleted.
pub(super) fn expire(partition: &Arc<Partition>) -> io::Result<()> {
    let expire = |replica: &mut Replica| {
        let high_watermark = replica.high_watermark();
        replica.tend_log(|log| log.expire(high_watermark, clock::now().unix_ms))
    };
    partition.with(expire).unwrap_or(Ok(()))
}

/// Compacts one log at a time, so that one setting bounds the memory.
pub(super) async fn compact_forever(broker: Arc<Broker>) {
    loop {
        let mut partitions = broker.replicas.all();
        partitions.retain(|partition| partition.configs().log.compact);
        let key_bytes = broker.config().cleaner_dedupe_buffer_bytes;
        let max_keys = key_bytes.min(LIMITS.compaction_key_bytes()) / BYTES_PER_KEY;
        let passes = blocking(move || {
            let pass =
                |p: &&Arc<Partition>| complain(p, "compact", compact(p, max_keys)) == Some(true);
            Ok(partitions.iter().filter(pass).count())
        });
        if passes.await.unwrap_or(0) > 0 {
            continue;
        }
        let began = Instant::now();
        let rest = || broker.config().cleaner_backoff.max(SHORTEST_REST);
        while let Some(left) = rest().checked_sub(began.elapsed()) {
            sleep(left.min(LONGEST_NAP)).await;
        }
    }
}

/// Makes one pass if one is due, and says whether it got anywhere.
fn compact(partition: &Arc<Partition>, max_keys: usize) -> io::Result<bool> {
    // It rolls an old segment, without which an idle log would never be compacted to its end.
    expire(partition)?;
    if tend(partition, |log| log.needs_checkpoint())? {
        checkpoint(partition)?;
    }
    let begin = |replica: &mut Replica| {
        let limits = CompactionLimits {
            high_watermark: replica.high_watermark(),
            compacted_everywhere: replica.compacted_everywhere(),
            max_keys,
        };
        let before = replica.log().compacted_offset();
        replica.tend_log(|log| log.compaction_job(limits, clock::now().unix_ms)).zip(Some(before))
    };
    let Ok(Some((mut job, before))) = partition.with(begin) else { return Ok(false) };
    loop {
        job.run();
        if !tend(partition, |log| log.finish_compaction(&mut job))?? {
            break;
        }
    }
    drop(job);
    checkpoint(partition)?;
    let (after, size_bytes) = tend(partition, |log| (log.compacted_offset(), log.size_bytes()))?;
    let (topic, index) = (&partition.topic, partition.id.index);
    tracing::debug!(%topic, partition = index, below_offset = after, size_bytes, "compacted");
    Ok(after > before)
}
