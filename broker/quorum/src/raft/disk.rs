//! Keeps a member whose disk is bad from leading, or from standing in another's way.

use std::sync::atomic::Ordering::Relaxed;

use super::RaftNode;

impl RaftNode {
    /// A `stalled` member starts no election, since it could not store its vote. A `muted` one
    /// also sends nothing, so that the others elect another leader. Returns whether that changed.
    pub fn set_disk(&self, stalled: bool, muted: bool) -> bool {
        self.network.stalled.store(stalled || muted, Relaxed);
        self.raft.runtime_config().elect(!stalled && !muted);
        self.network.muted.swap(muted, Relaxed) != muted
    }

    pub fn is_muted(&self) -> bool {
        self.network.muted.load(Relaxed)
    }

    /// Whether the log waits for a write that has failed, and is being repeated.
    pub fn log_is_stuck(&self) -> bool {
        self.log.stuck.load(Relaxed)
    }
}
