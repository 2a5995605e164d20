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
    state: Mutex<Changed>,
    notify: Notify,
}

#[derive(Default)]
struct Changed {
    changed: PartitionQueue,
    has_notified: bool,
    has_timer: bool,
}

impl Inbox {
    pub fn add(&self, id: PartitionId) {
        self.insert(id, true);
    }

    /// Like [`Self::add`], but does not wake the task if it has set a timer for its next drain.
    pub fn add_lazily(&self, id: PartitionId) {
        self.insert(id, false);
    }

    fn insert(&self, id: PartitionId, is_urgent: bool) {
        let notifies = {
            let mut state = self.state.lock();
            state.changed.insert(id);
            (is_urgent || !state.has_timer) && !mem::replace(&mut state.has_notified, true)
        };
        if notifies {
            self.notify.notify_one();
        }
    }

    /// Notes that the task has set a timer for its next drain.
    pub fn note_timer(&self) {
        self.state.lock().has_timer = true;
    }

    /// Returns once something has been added since the last wait. Cancel-safe.
    pub async fn wait(&self) {
        self.notify.notified().await;
    }

    /// Moves all that changed to the back of `queue`.
    pub fn drain_into(&self, queue: &mut PartitionQueue) {
        let Changed { changed, has_notified, has_timer } = &mut *self.state.lock();
        (*has_notified, *has_timer) = (false, false);
        if queue.is_empty() {
            mem::swap(changed, queue);
        } else {
            queue.extend(changed.drain(..));
        }
    }
}
