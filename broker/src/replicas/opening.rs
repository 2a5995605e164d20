//! Opening one replica's log, on any thread.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use evenkeel_log::{Disk, Journal, Log};
use evenkeel_metadata::PartitionId;

use super::partition::Configs;

/// All that it takes to open a log.
pub(super) struct Opening {
    pub id: PartitionId,
    pub topic: Arc<str>,
    pub path: PathBuf,
    pub configs: Arc<Configs>,
    /// The partition's leader epoch, if it has other replicas. A log with a later one was written
    /// under metadata that has been forgotten, and following one of them would cut it.
    pub leader_epoch: Option<i32>,
}

impl Opening {
    /// `clean` says that the broker closed every log when it last stopped. It blocks.
    pub fn run(&self, disk: &Arc<dyn Disk>, journal: &Journal, clean: bool) -> io::Result<Log> {
        let topic_id = self.id.topic.into_bytes();
        journal.restore(&self.path)?;
        let open = || Log::open(disk.clone(), &self.path, topic_id, self.configs.log, clean);
        let log = open()?;
        if self.leader_epoch.is_some_and(|epoch| log.last_batch_epoch() > Some(epoch)) {
            log.set_aside("it has records of a leader epoch that the metadata has not reached")?;
            return open();
        }
        Ok(log)
    }
}
