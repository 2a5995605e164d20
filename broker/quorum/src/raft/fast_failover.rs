//! Replaces a lost leader sooner than openraft would.
//!
//! openraft derives its election timeout, the leader's lease and the time that a voter has to
//! sync its vote from one setting, so a short one elects nobody on a slow disk. That setting is
//! left long, as the last resort. The first attempt starts here: at once if the leader's process
//! is seen to be gone, else after 300 to 400 ms of silence. A pre-vote of our own comes first, so
//! that no term is raised until a majority agrees that the leader is lost.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use evenkeel_peer::Hello;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};

use super::RaftNode;
use super::failure_detector::TICK;
use super::network::{RaftRequest, RaftResponse};
use super::types::{LogId, Vote};

const PRE_VOTE_TIMEOUT: Duration = Duration::from_millis(300);
/// More than a pre-vote takes to arrive, also on a new connection.
const TURN: Duration = Duration::from_millis(20);

impl RaftNode {
    /// The leader that this member follows, if it has fallen silent or is gone.
    pub(super) fn suspected_leader(&self) -> Option<Vote> {
        self.followed().filter(|&leader| self.detector.lock().suspects(leader))
    }

    pub(super) fn followed(&self) -> Option<Vote> {
        self.log.vote().filter(|vote| vote.won && vote.candidate != self.peers.id())
    }

    /// Answers the pre-vote of a member that has lost `leader`, and whose log ends at `last`.
    pub(super) fn grants_pre_vote(&self, leader: Vote, last: Option<LogId>) -> bool {
        // A leader that has restarted knows best that it leads no longer.
        let was_me = leader.candidate == self.peers.id()
            && self.log.vote() == Some(leader)
            && !self.raft.is_leader();
        let grants = (was_me || self.suspected_leader() == Some(leader)) && last >= self.log.last();
        if grants {
            self.detector.lock().handle_candidate(Instant::now());
        }
        grants
    }

    /// If the connection that has ended was the leader's, probes whether its process is gone.
    pub(super) async fn handle_disconnect(&self, caller: &Hello) {
        if let Some(leader) = self.followed().filter(|vote| vote.candidate == caller.id)
            && let Some(address) = &caller.address
            && self.peers.is_gone(caller.incarnation, address).await
            && self.detector.lock().handle_gone(leader)
        {
            self.leader_gone.notify_one();
        }
    }

    /// As the leader, sends heartbeats. As a follower, starts an election when they stop.
    pub async fn run_failure_detector(&self) -> Infallible {
        loop {
            let is_gone = timeout(TICK, self.leader_gone.notified()).await.is_ok();
            let Some(leader) = self.followed() else {
                self.send_heartbeats();
                continue;
            };
            self.detector.lock().handle_tick(leader);
            // The other voters learn of a death within moments, but not at the same one.
            for _ in 0..if is_gone { 5 } else { 1 } {
                // Two voters that ask each other at the same moment each leave it to the other.
                if is_gone || self.may_campaign(leader) {
                    sleep(self.turn_to_ask(leader)).await;
                }
                if self.may_campaign(leader)
                    && self.pre_vote(leader).await
                    && self.may_campaign(leader)
                {
                    tracing::info!(
                        controller = leader.candidate.node,
                        "a majority has lost the controller; starting an election"
                    );
                    self.detector.lock().handle_candidate(Instant::now());
                    self.campaign().await.ok();
                }
            }
        }
    }

    /// The voters ask in the order of their ids. Chance parts those that began to wait a turn apart.
    fn turn_to_ask(&self, leader: Vote) -> Duration {
        let (me, voters) = (self.peers.id(), self.membership().voters());
        let before = voters.iter().filter(|it| **it < me && **it != leader.candidate).count();
        TURN * before as u32 + Duration::from_millis(rand::random_range(1..5))
    }

    fn send_heartbeats(&self) {
        let Some(me) = self.leadership() else { return };
        let vote = Vote { term: me.term, candidate: me.member, won: true };
        for voter in self.membership().voters().into_iter().filter(|voter| *voter != me.member) {
            let links = self.network.urgent.clone();
            tokio::spawn(async move {
                timeout(TICK, links.call(voter, RaftRequest::Heartbeat(vote))).await
            });
        }
    }

    fn may_campaign(&self, leader: Vote) -> bool {
        self.followed() == Some(leader)
            && self.detector.lock().wants_election(leader, Instant::now())
            && !self.network.stalled.load(Ordering::Relaxed)
            && self.log.committed.get().is_reached_by(self.log.last())
    }

    async fn pre_vote(&self, vote: Vote) -> bool {
        let (me, membership, last) = (self.peers.id(), self.membership(), self.log.last());
        let mut others = membership.voters();
        if !others.remove(&me) {
            return false;
        }
        let ask = |voter| async move {
            (voter, self.network.urgent.call(voter, RaftRequest::FastPreVote { vote, last }).await)
        };
        let mut responses: FuturesUnordered<_> = others.into_iter().map(ask).collect();
        let mut granted = BTreeSet::from([me]);
        let mut awaited = membership.voters();
        awaited.remove(&vote.candidate);
        let counting = async {
            // The silent leader is asked too, but not waited for.
            while !membership.is_majority(&granted) && membership.is_majority(&awaited) {
                match responses.next().await {
                    Some((voter, Ok(RaftResponse::Yes))) => granted.insert(voter),
                    Some((voter, _)) => awaited.remove(&voter),
                    None => break,
                };
            }
        };
        timeout(PRE_VOTE_TIMEOUT, counting).await.ok();
        membership.is_majority(&granted)
    }
}
