//! How a leader notices that a member's log has gone back, and refills it.

use std::collections::HashMap;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use evenkeel_peer::PeerId;
use openraft::Raft;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::machine::StateMachine;
use super::types::{LogId, Types, Vote};

/// Raft may itself be waiting for the task that asks.
const ASK_TIMEOUT: Duration = Duration::from_secs(1);

/// Watches the members' answers before Raft gets them, since it takes a reversion for a bug.
#[derive(Default)]
pub struct Reversions {
    pub raft: OnceLock<Weak<Raft<Types, StateMachine>>>,
    /// The newest entry that each member has confirmed, and to which leader.
    confirmed: Mutex<HashMap<PeerId, (Vote, LogId)>>,
    /// The members that have gone back, until the controller is told.
    pub seen: Mutex<Vec<PeerId>>,
}

impl Reversions {
    /// `member` has told the leader of `vote` that it holds `last`.
    pub fn note_match(&self, member: PeerId, vote: Vote, last: Option<LogId>) {
        let mut confirmed = self.confirmed.lock();
        let before = confirmed.get(&member).filter(|it| it.0 == vote).map(|it| it.1);
        confirmed.extend(before.max(last).map(|last| (member, (vote, last))));
    }

    /// `member` has said that it lacks `entry`. Returns whether Raft may be told.
    ///
    /// The message that it answered said what is committed, so by [`super::committed`] its vote
    /// can no longer undo an entry that it has lost.
    pub async fn admit_conflict(&self, member: PeerId, vote: Vote, entry: Option<LogId>) -> bool {
        let confirmed = self.confirmed.lock().get(&member).copied();
        if !confirmed.is_some_and(|(to, last)| to == vote && entry <= Some(last)) {
            return true;
        }
        let Some(raft) = self.raft.get().and_then(Weak::upgrade) else { return false };
        let allowed = timeout(ASK_TIMEOUT, raft.trigger().allow_next_revert(&member, true)).await;
        let is_allowed = matches!(allowed, Ok(Ok(Ok(()))));
        if is_allowed && self.confirmed.lock().remove(&member).is_some() {
            self.seen.lock().push(member);
            tracing::warn!(
                "the metadata of broker {} has gone back, as on a restored disk. Until it has \
                 caught up, it can neither be elected nor elect a broker that lacks what it lost",
                member.node
            );
        }
        is_allowed
    }
}
