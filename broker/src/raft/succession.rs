//! Replaces a lost leader sooner than openraft would.
//!
//! openraft derives its election timeout, the leader's lease and the time that a voter has to
//! sync its vote from one setting, so a short one elects nobody on a slow disk. That setting is
//! left long, as the last resort. The first attempt starts here: at once if the leader's process
//! is seen to be gone, else after 300 to 400 ms of silence. As with a pre-vote, a majority must
//! agree that the leader is lost before any term is raised.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};

use super::Node;
use super::network::{Answer, Message};
use super::peers::Hello;
use super::types::{Position, Vote};

/// The time between a leader's pulses to the other voters.
const BEAT: Duration = Duration::from_millis(100);
/// Silence is counted in beats that this thread was awake for, so its own pause counts as one.
const BEATS_TO_AGREE: u32 = 3;
const BEATS_TO_STAND: u32 = 4;
const CANVASS_TIMEOUT: Duration = Duration::from_millis(300);
/// How long a voter that backed another leaves the field to it.
const DEFERENCE: Duration = Duration::from_millis(200);

/// What a follower knows of its leader's health.
#[derive(Default)]
pub struct Suspicion {
    /// The vote that the rest is about.
    leader: Option<Vote>,
    silent_beats: u32,
    defer_until: Option<Instant>,
}

impl Suspicion {
    /// Notes a sign of life, unless it is from a leader that has been replaced.
    pub fn hear(&mut self, leader: Vote) {
        if self.leader.map(Vote::rank) <= Some(leader.rank()) {
            *self = Self { leader: Some(leader), ..Self::default() };
        }
    }
}

impl Node {
    /// The vote for the leader that this member follows, if it has fallen silent or is gone.
    pub(super) fn lost_leader(&self) -> Option<Vote> {
        let vote = self.followed()?;
        let suspicion = self.suspicion.lock();
        (suspicion.leader == Some(vote) && suspicion.silent_beats >= BEATS_TO_AGREE).then_some(vote)
    }

    fn followed(&self) -> Option<Vote> {
        self.log.vote().filter(|vote| vote.won && vote.candidate != self.peers.member())
    }

    /// Answers a canvass by a member whose log ends at `last`.
    pub(super) fn would_elect(&self, lost: Vote, last: Option<Position>) -> bool {
        // A leader that has restarted knows best that it leads no longer.
        let was_me = lost.candidate == self.peers.member()
            && self.log.vote() == Some(lost)
            && !self.raft.is_leader();
        let agrees = (was_me || self.lost_leader() == Some(lost)) && last >= self.log.last();
        if agrees {
            self.suspicion.lock().defer_until = Some(Instant::now() + DEFERENCE);
        }
        agrees
    }

    /// If the connection was the leader's, looks whether its process is gone.
    pub(super) async fn lost_connection(&self, caller: &Hello) {
        let Some(vote) = self.followed().filter(|vote| vote.candidate == caller.member) else {
            return;
        };
        let Some(address) = &caller.address else { return };
        if self.peers.is_gone(caller.incarnation, address).await {
            let mut suspicion = self.suspicion.lock();
            if suspicion.leader == Some(vote) {
                suspicion.silent_beats = suspicion.silent_beats.max(BEATS_TO_STAND);
                self.leader_gone.notify_one();
            }
        }
    }

    /// Watches the leader and stands for election when it is lost, or as the leader shows life.
    pub async fn watch_leader(&self) -> Infallible {
        loop {
            let gone = timeout(BEAT, self.leader_gone.notified()).await.is_ok();
            let Some(vote) = self.followed() else {
                self.pulse();
                continue;
            };
            {
                let mut suspicion = self.suspicion.lock();
                if suspicion.leader != Some(vote) {
                    suspicion.hear(vote);
                }
                suspicion.silent_beats = suspicion.silent_beats.saturating_add(1);
            }
            // The other voters learn of a death within moments, but not at the same one.
            for _ in 0..if gone { 5 } else { 1 } {
                if gone {
                    sleep(Duration::from_millis(rand::random_range(1..15))).await;
                }
                if self.may_stand(vote) && self.canvass(vote).await && self.may_stand(vote) {
                    tracing::info!(
                        controller = vote.candidate.node,
                        "a majority has lost the controller; standing for election"
                    );
                    self.suspicion.lock().defer_until = Some(Instant::now() + DEFERENCE);
                    self.stand().await.ok();
                }
            }
        }
    }

    fn pulse(&self) {
        let Some(reign) = self.reign() else { return };
        let vote = Vote { term: reign.term, candidate: reign.member, won: true };
        for voter in self.seats().voters().into_iter().filter(|voter| *voter != reign.member) {
            let links = self.network.urgent.clone();
            tokio::spawn(
                async move { timeout(BEAT, links.call(voter, Message::Pulse(vote))).await },
            );
        }
    }

    fn may_stand(&self, lost: Vote) -> bool {
        let still_lost = self.lost_leader() == Some(lost);
        let is_complete = self.log.committed.get().is_reached_by(self.log.last());
        let suspicion = self.suspicion.lock();
        still_lost
            && !self.network.stalled.load(Ordering::Relaxed)
            && is_complete
            && suspicion.silent_beats >= BEATS_TO_STAND
            && suspicion.defer_until.is_none_or(|until| until <= Instant::now())
    }

    async fn canvass(&self, vote: Vote) -> bool {
        let (me, seats, last) = (self.peers.member(), self.seats(), self.log.last());
        let mut others = seats.voters();
        if !others.remove(&me) {
            return false;
        }
        let ask = |voter| async move {
            (voter, self.network.urgent.call(voter, Message::Canvass { vote, last }).await)
        };
        let mut answers: FuturesUnordered<_> = others.into_iter().map(ask).collect();
        let mut supporters = BTreeSet::from([me]);
        let mut awaited = seats.voters();
        awaited.remove(&vote.candidate);
        let counting = async {
            // The silent leader is asked too, but not waited for.
            while !seats.is_majority(&supporters) && seats.is_majority(&awaited) {
                match answers.next().await {
                    Some((voter, Ok(Answer::Yes))) => supporters.insert(voter),
                    Some((voter, _)) => awaited.remove(&voter),
                    None => break,
                };
            }
        };
        timeout(CANVASS_TIMEOUT, counting).await.ok();
        seats.is_majority(&supporters)
    }
}
