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
    state: Mutex<State>,
    bell: Notify,
}

#[derive(Default)]
struct State {
    changed: PartitionQueue,
    has_rung: bool,
    looks_soon: bool,
}

impl Inbox {
    pub fn add(&self, id: PartitionId) {
        self.insert(id, true);
    }

    /// Adds a change that can wait for a look that has been promised.
    pub fn add_unhurried(&self, id: PartitionId) {
        self.insert(id, false);
    }

    fn insert(&self, id: PartitionId, is_urgent: bool) {
        let rings = {
            let mut state = self.state.lock();
            state.changed.insert(id);
            (is_urgent || !state.looks_soon) && !mem::replace(&mut state.has_rung, true)
        };
        if rings {
            self.bell.notify_one();
        }
    }

    /// Says that the task will drain this soon, by a timer of its own.
    pub fn promise_a_look(&self) {
        self.state.lock().looks_soon = true;
    }

    /// Returns once something has been added since the last wait. Cancel-safe.
    pub async fn wait(&self) {
        self.bell.notified().await;
    }

    /// Moves all that changed to the back of `queue`.
    pub fn drain_into(&self, queue: &mut PartitionQueue) {
        let State { changed, has_rung, looks_soon } = &mut *self.state.lock();
        (*has_rung, *looks_soon) = (false, false);
        if queue.is_empty() {
            mem::swap(changed, queue);
        } else {
            queue.extend(changed.drain(..));
        }
    }
}
