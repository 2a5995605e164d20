//! Background tasks that keep logs durable, small and sound. None holds a replica's lock for long.

mod cleanup;
mod repair;
mod room;
mod scrub;
mod write_back;

use std::io;
use std::sync::Arc;

use evenkeel_log::Log;
use tokio::task::JoinSet;

pub use repair::serve_repairs;
pub use write_back::checkpoint;

use crate::replicas::{Partition, Replicas};

/// Runs them all, until the future is dropped.
pub async fn run(replicas: Arc<Replicas>) {
    replicas.opened().await;
    let mut tasks = JoinSet::new();
    tasks.spawn(write_back::save_forever(replicas.clone()));
    tasks.spawn(write_back::flush_forever(replicas.clone()));
    tasks.spawn(write_back::trim_journal_forever(replicas.clone()));
    tasks.spawn(write_back::count_busy_logs_forever(replicas.clone()));
    tasks.spawn(cleanup::expire_forever(replicas.clone()));
    tasks.spawn(cleanup::compact_forever(replicas.clone()));
    tasks.spawn(room::make_room_forever(replicas.clone()));
    tasks.spawn(scrub::scrub_forever(replicas));
    tasks.join_all().await;
}

/// Works on a partition's log under its lock.
fn with_log<T>(partition: &Arc<Partition>, work: impl FnOnce(&mut Log) -> T) -> io::Result<T> {
    let gone = |_| io::Error::new(io::ErrorKind::Interrupted, "the replica is gone");
    partition.with(|replica| replica.with_log(work)).map_err(gone)
}

/// Logs a failure to do `what`, unless the log was only deleted or truncated meanwhile.
fn log_failure<T>(partition: &Partition, what: &str, result: io::Result<T>) -> Option<T> {
    if let Some(error) = result.as_ref().err().filter(|e| e.kind() != io::ErrorKind::Interrupted) {
        let (topic, index) = (&partition.topic, partition.id.index);
        tracing::warn!(%topic, partition = index, %error, "can't {what}; trying again later");
    }
    result.ok()
}
