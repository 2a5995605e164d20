//! Local retention gives way when the disk fills: the oldest records that are uploaded go first.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::disk::Space;
use evenkeel_replication::Replica;
use tokio::task::consume_budget;
use tokio::time::sleep;

use super::{checkpoint, log_failure};
use crate::replicas::Replicas;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// A fifth of the disk is kept free, up to this.
const MOST_KEPT_FREE_BYTES: u64 = 50 << 30;
/// A smaller segment is not closed early: each costs an upload, and frees little.
const LEAST_CLOSED_BYTES: u64 = 4 << 20;

pub(super) async fn make_room_forever(replicas: Arc<Replicas>) {
    let _ =
        replicas.applied().wait_for(|state| state.as_ref().is_some_and(|it| it.is_tiered())).await;
    loop {
        sleep(LOOK_INTERVAL).await;
        let volume = replicas.volume.clone();
        if let Ok(Some((space, _))) = evenkeel_host::spawn_blocking(move || volume.usage()).await {
            make_room(&replicas, space).await;
        }
    }
}

async fn make_room(replicas: &Replicas, space: Space) {
    let kept_free = (space.total_bytes / 5).min(MOST_KEPT_FREE_BYTES);
    let mut missing = kept_free.saturating_sub(space.usable_bytes);
    if missing == 0 {
        return;
    }
    let mut partitions = replicas.all();
    partitions.retain(|it| {
        it.configs().topic.remote_storage && it.configs().log.tiered && !it.configs().log.compact
    });
    let mut segments = Vec::new();
    for partition in &partitions {
        let list = |replica: &Replica| {
            // A log can only be cut from its start, whatever its records' times.
            let mut newest_ms = i64::MIN;
            for (ms, end, bytes) in replica.log().offloadable(replica.uploaded_end()) {
                newest_ms = newest_ms.max(ms);
                segments.push((newest_ms, end, bytes, partition.clone()));
            }
        };
        let _ = partition.read(list);
        consume_budget().await;
    }
    segments.sort_by_key(|&(newest_ms, end, ..)| (newest_ms, end));
    for (_, end, bytes, partition) in segments {
        let offload = |replica: &mut Replica| {
            let end = end.min(replica.uploaded_end());
            replica.with_log(|log| log.offload_to(end));
        };
        let _ = partition.with(offload);
        log_failure(&partition, "drop an uploaded segment", checkpoint(partition.clone()).await);
        missing = missing.saturating_sub(bytes);
        if missing == 0 {
            return;
        }
    }
    let least_bytes = LEAST_CLOSED_BYTES.min(space.total_bytes / 1000);
    for partition in &partitions {
        let close = |replica: &mut Replica| {
            // Nothing is gained while earlier segments wait for the store.
            let (base_offset, bytes) = replica.log().open_segment();
            let is_worthwhile = bytes >= least_bytes && replica.uploaded_end() >= base_offset;
            if is_worthwhile { replica.with_log(|log| log.roll()) } else { Ok(()) }
        };
        log_failure(partition, "close a segment", partition.with(close).unwrap_or(Ok(())));
        consume_budget().await;
    }
}
