//! What a broker's host keeps between its processes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use evenkeel_log::{Disk, MemoryDisk};
use evenkeel_metadata::{BrokerEpoch, DiskId, PartitionId};

pub(crate) const DATA_DIR: &str = "/data";

pub(crate) struct DataDir {
    pub id: DiskId,
    pub disk: MemoryDisk,
    pub clean_since: Option<BrokerEpoch>,
    pub high_watermarks: BTreeMap<PartitionId, i64>,
    pub deletions_unsynced: bool,
    /// While set, no flush job runs.
    pub stalled: bool,
}

impl DataDir {
    pub fn new(id: DiskId) -> Self {
        let disk = MemoryDisk::new();
        let made =
            disk.create_dir(Path::new(DATA_DIR)).and_then(|()| disk.sync_dir(Path::new("/")));
        made.expect("a new disk has room");
        Self {
            id,
            disk,
            clean_since: None,
            high_watermarks: BTreeMap::new(),
            deletions_unsynced: false,
            stalled: false,
        }
    }

    /// As the broker does, it first makes deletions durable.
    pub fn save_high_watermark(&mut self, id: PartitionId, high_watermark: i64) -> io::Result<()> {
        if std::mem::take(&mut self.deletions_unsynced) {
            self.disk.sync_dir(Path::new(DATA_DIR))?;
        }
        self.high_watermarks.insert(id, high_watermark);
        Ok(())
    }

    /// The broker's mark is a synced file, and so makes all the directory's entries durable.
    pub fn mark_clean(&mut self, epoch: BrokerEpoch) -> io::Result<()> {
        self.disk.sync_dir(Path::new(DATA_DIR))?;
        self.clean_since = Some(epoch);
        Ok(())
    }

    pub fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }
}
