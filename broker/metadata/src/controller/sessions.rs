//! Which brokers are alive. None of this is stored: a new controller starts every clock afresh.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use super::brokers::Contender;
use super::{Controller, Notice, Output, RequestId};
use crate::{BrokerEpoch, BrokerId, BrokerInfo, Reply, Voter, VoterCandidate, choose_voters};

/// A broker that sends heartbeats, but applies no metadata for this long, counts as silent. It
/// would never learn what it leads.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// Ticks that are closer than this never count as a pause, however short the session.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Sessions {
    by_broker: BTreeMap<BrokerId, Session>,
    last_tick: Instant,
    pub contenders: Vec<Contender>,
}

#[derive(Debug)]
struct Session {
    heard: Instant,
    up: bool,
    /// The version that shows it fenced. An earlier heartbeat may come from a dead process.
    must_reach: u64,
    applied: u64,
    progressed: Instant,
}

impl Sessions {
    pub fn new(now: Instant) -> Self {
        Self { by_broker: BTreeMap::new(), last_tick: now, contenders: Vec::new() }
    }

    /// Starts a broker's clock, as of the metadata `version`.
    pub fn start(&mut self, broker: BrokerId, up: bool, version: u64, now: Instant) {
        let session = Session { heard: now, up, must_reach: version, applied: 0, progressed: now };
        self.by_broker.insert(broker, session);
    }

    pub fn remove(&mut self, broker: BrokerId) {
        self.by_broker.remove(&broker);
    }
}

impl Controller {
    /// A connection to a broker closed, or was probed, and a new one was refused. The epoch is
    /// the one that the broker had before the dial, so that its next process is not blamed.
    pub fn handle_refused(&mut self, broker: BrokerId, broker_epoch: BrokerEpoch, now: Instant) {
        self.now = now;
        if self.check_epoch(broker, broker_epoch).is_ok() {
            self.fence_dead(broker, "it refuses connections");
        }
    }

    /// Raft's committed voters have changed. While a broker's old disk is a voter, the broker
    /// stays fenced: being back in sync must mean that the quorum is whole again too.
    pub fn handle_voters(&mut self, voters: BTreeSet<Voter>) {
        self.voters = voters;
    }

    /// The voters that Raft should have, given those last passed to [`Controller::handle_voters`].
    pub fn wanted_voters(&self) -> BTreeSet<Voter> {
        let state = self.state();
        let registered = state.brokers().map(|broker| VoterCandidate {
            voter: Voter { broker: broker.id(), disk: broker.registration.disk },
            rack: broker.registration.rack.clone(),
            node: state.node_of(broker.id()).map(String::from),
            cordoned: state.is_cordoned(broker.id()),
            down_for: self
                .sessions
                .by_broker
                .get(&broker.id())
                .and_then(|session| {
                    (!session.up || broker.stopping).then(|| self.now.duration_since(session.heard))
                })
                .max(self.disk_unusable_for(broker.id())),
        });
        let awaited = |id| state.cluster_id().is_none() || state.awaited_voters().contains(&id);
        let initial_voters = (self.voters.iter())
            .filter(|voter| awaited(voter.broker) && state.broker(voter.broker).is_none())
            .map(|&voter| VoterCandidate {
                voter,
                rack: None,
                node: None,
                cordoned: false,
                down_for: None,
            });
        choose_voters(&self.voters, &registered.chain(initial_voters).collect::<Vec<_>>(), self.id)
    }

    pub(super) fn heartbeat(&mut self, request_id: RequestId, id: BrokerId, applied: u64) {
        self.draft.at_once(Output::Reply { request_id, reply: Reply::Done, version: 0 });
        let Some(session) = self.sessions.by_broker.get_mut(&id) else { return };
        if applied > session.applied || applied >= self.draft.committed_version() {
            session.applied = session.applied.max(applied);
            session.progressed = self.now;
        }
        let caught_up = applied >= session.must_reach;
        if self.now.duration_since(session.progressed) > STUCK_AFTER || !(session.up || caught_up) {
            return;
        }
        session.heard = self.now;
        session.up = true;
        let may_return = |b: &BrokerInfo| b.fenced && !b.stopping && !self.old_disk_is_voter(b);
        if caught_up && self.state().broker(id).is_some_and(may_return) {
            self.unfence(id);
        }
    }

    fn old_disk_is_voter(&self, broker: &BrokerInfo) -> bool {
        (self.voters.iter()).any(|v| v.broker == broker.id() && v.disk != broker.registration.disk)
    }

    /// Restarts every session: a controller that is new, or was paused, may have missed heartbeats.
    pub(super) fn restart_sessions(&mut self) {
        let state = self.state().clone();
        for broker in state.brokers() {
            let (id, broker_epoch) = (broker.id(), broker.epoch);
            self.sessions.start(id, !broker.fenced, self.draft.version(), self.now);
            if !broker.fenced && id != self.id {
                self.draft.at_once(Output::Probe { broker: id, broker_epoch });
            }
        }
        self.sessions.contenders.iter_mut().for_each(|contender| contender.since = self.now);
    }

    pub(super) fn expire_sessions(&mut self) {
        let timeout = self.config.session_timeout;
        let last_tick = mem::replace(&mut self.sessions.last_tick, self.now);
        if self.now.duration_since(last_tick) > SHORTEST_PAUSE.max(timeout / 2) {
            self.restart_sessions();
        }
        let silent: Vec<_> = (self.sessions.by_broker.iter())
            .filter(|(_, session)| session.up && self.now.duration_since(session.heard) > timeout)
            .map(|(&id, _)| id)
            .collect();
        for id in silent {
            self.fence_dead(id, "it has gone silent");
        }
        self.settle_contenders();
    }

    /// Whether a process is believed to be running under this id.
    pub(super) fn is_up(&self, id: BrokerId) -> bool {
        self.sessions.by_broker.get(&id).is_some_and(|session| session.up)
    }

    fn fence_dead(&mut self, id: BrokerId, cause: &'static str) {
        let unexpected = self.state().is_active(id);
        self.fence(id);
        if unexpected {
            self.draft.notice(Notice::Fenced { broker: id, cause });
        }
    }

    pub(super) fn end_session(&mut self, id: BrokerId) {
        if let Some(session) = self.sessions.by_broker.get_mut(&id) {
            session.up = false;
            session.must_reach = self.draft.version();
        }
    }
}
