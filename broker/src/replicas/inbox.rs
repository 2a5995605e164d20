//! The set of partitions that a task must look at. It is why an idle partition costs nothing.

use std::mem;

use evenkeel_metadata::PartitionId;
use indexmap::IndexSet;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::sync::Notify;

/// Partitions in the order in which they were first added.
pub type PartitionQueue = IndexSet<PartitionId, FxBuildHasher>;

/// Partitions that changed since one task last looked.
#[derive(Default)]
pub struct Inbox {
    changed: Mutex<PartitionQueue>,
    bell: Notify,
}

impl Inbox {
    pub fn add(&self, id: PartitionId) {
        let was_empty = {
            let mut changed = self.changed.lock();
            changed.insert(id) && changed.len() == 1
        };
        if was_empty {
            self.bell.notify_one();
        }
    }

    /// Returns once something has been added since the last wait. Cancel-safe.
    pub async fn wait(&self) {
        self.bell.notified().await;
    }

    /// Moves all that changed to the back of `queue`.
    pub fn drain_into(&self, queue: &mut PartitionQueue) {
        let mut changed = self.changed.lock();
        if queue.is_empty() {
            mem::swap(&mut *changed, queue);
        } else {
            queue.extend(changed.drain(..));
        }
    }
}
