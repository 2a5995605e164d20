//! Syncs the logs that writes wait for. Those that arrive during one sync share the next.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::Log;
use tokio::time::sleep;

use super::Partition;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Queues one flush. A log that then wants another queues again, so that none starves.
pub(super) fn schedule(partition: Arc<Partition>) {
    partition.shared.volume.clone().spawn_sync(async move {
        let Some(job) = partition.begin_flush() else { return };
        let flushed = partition.volume().sync_here(|| job.run()).await;
        let finish = |log: &mut Log| log.finish_flush(flushed);
        let Ok(Err(error)) = partition.with(|replica| replica.with_log(finish)) else {
            return partition.end_flush();
        };
        tracing::error!(topic = %partition.topic, partition = partition.id.index, %error, "can't flush");
        partition.shared.runtime.clone().spawn(async move {
            sleep(PAUSE_AFTER_FAILURE).await;
            partition.end_flush();
        });
    });
}
