//! Syncs the logs that writes wait for. Those that arrive during one sync share the next.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use evenkeel_log::Log;
use tokio::runtime::{Builder, Runtime};

use super::Partition;

/// A small sync is mostly waiting, and a file system commits several together.
const SYNCS_AT_ONCE: usize = 32;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Threads of their own, so that syncs neither queue behind other blocking work nor crowd it out.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    let threads = builder.max_blocking_threads(SYNCS_AT_ONCE).thread_name("flush").build();
    threads.expect("a runtime with no drivers needs nothing from the system")
});

/// Queues one flush. A log that then wants another queues again, so that none starves.
pub(super) fn schedule(partition: Arc<Partition>) {
    THREADS.spawn_blocking(move || {
        let Some(job) = partition.begin_flush() else { return };
        let flushed = job.run();
        let finish = |log: &mut Log| log.finish_flush(flushed);
        if let Ok(Err(error)) = partition.with(|replica| replica.tend_log(finish)) {
            let (topic, index) = (&partition.topic, partition.id.index);
            tracing::error!(%topic, partition = index, %error, "can't flush");
            std::thread::sleep(PAUSE_AFTER_FAILURE);
        }
        partition.end_flush();
    });
}
