//! The work that keeps logs durable, small and sound. None of it holds a replica's lock for long.

mod cleanup;
mod repair;
mod scrub;
mod write_back;

use std::io;
use std::sync::Arc;

use evenkeel_log::Log;
use tokio::task::JoinSet;

pub use repair::donate;
pub use write_back::checkpoint;

use crate::broker::Broker;
use crate::replicas::Partition;

/// Runs every chore, until the future is dropped.
pub async fn run(broker: Arc<Broker>) {
    broker.replicas.opened().await;
    let mut chores = JoinSet::new();
    chores.spawn(write_back::save_forever(broker.clone()));
    chores.spawn(write_back::flush_forever(broker.clone()));
    chores.spawn(cleanup::expire_forever(broker.clone()));
    chores.spawn(cleanup::compact_forever(broker.clone()));
    chores.spawn(scrub::scrub_forever(broker.clone()));
    chores.spawn(async move {
        broker.replicas.losses.tell_forever(&broker.control, broker.settings.node_id).await;
    });
    chores.join_all().await;
}

/// Runs `work` on a thread that may wait for the disk.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Works on a partition's log under its lock.
fn tend<T>(partition: &Arc<Partition>, work: impl FnOnce(&mut Log) -> T) -> io::Result<T> {
    let gone = |_| io::Error::new(io::ErrorKind::Interrupted, "the replica is gone");
    partition.with(|replica| replica.tend_log(work)).map_err(gone)
}

/// Logs a chore's failure, unless the log was only deleted or truncated under it.
fn complain<T>(partition: &Partition, chore: &str, result: io::Result<T>) -> Option<T> {
    if let Some(error) = result.as_ref().err().filter(|e| e.kind() != io::ErrorKind::Interrupted) {
        let (topic, index) = (&partition.topic, partition.id.index);
        tracing::warn!(%topic, partition = index, %error, "can't {chore}; trying again later");
    }
    result.ok()
}
