//! Raft, reduced to its promise, and the real controller on top of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use evenkeel_metadata::{BrokerId, Changes, ClusterState, Controller, Entry, Notice, Output};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::message::{Envelope, Message};
use crate::world::{Event, World};

/// How long the voters do without a leader before they elect one.
const ELECTION_TIMEOUT_MS: u64 = 300;
/// How often a leader repeats itself to brokers that have heard everything.
const REMINDER_MS: u64 = 1000;

pub(crate) struct Quorum {
    voters: Vec<BrokerId>,
    term: u64,
    leader: Option<BrokerId>,
    last_led_ms: u64,
    /// The state at each version, and how it differs from the one before.
    history: Vec<(ClusterState, Changes)>,
    /// Each with its term. One that was cut off goes on until it hears of a later term.
    controllers: BTreeMap<BrokerId, (u64, Controller)>,
    /// Only differences from this are ever used.
    origin: Instant,
}

impl Quorum {
    pub fn new(voters: Vec<BrokerId>) -> Self {
        let history = vec![Default::default()];
        Self {
            voters,
            term: 0,
            leader: None,
            last_led_ms: 0,
            history,
            controllers: BTreeMap::new(),
            origin: Instant::now(),
        }
    }

    pub fn committed(&self) -> &ClusterState {
        &self.history[self.history.len() - 1].0
    }

    pub fn leader(&self) -> Option<BrokerId> {
        self.leader
    }

    /// The state at `version`, and all that changed since `known`.
    pub fn catch_up(&self, known: u64, version: u64) -> (ClusterState, Changes) {
        let mut changes = Changes::default();
        for (_, later) in &self.history[known as usize + 1..=version as usize] {
            changes.merge(later.clone());
        }
        (self.history[version as usize].0.clone(), changes)
    }

    /// Ends a broker's controller, unless it is of `term` or later.
    pub fn depose(&mut self, broker: BrokerId, term: u64) {
        self.controllers.retain(|&id, (own, _)| id != broker || *own >= term);
    }
}

impl World {
    fn reaches_majority(&self, broker: BrokerId) -> bool {
        let voters = &self.quorum.voters;
        let reached = voters
            .iter()
            .filter(|&&voter| self.is_running(voter) && self.network.connects(broker, voter));
        self.is_running(broker) && reached.count() > voters.len() / 2
    }

    pub(crate) fn tick_quorum(&mut self) {
        let leader = self.quorum.leader.filter(|id| self.quorum.controllers.contains_key(id));
        if leader.is_some_and(|leader| self.reaches_majority(leader)) {
            self.quorum.last_led_ms = self.now_ms;
            self.spread_metadata();
        } else if self.now_ms >= self.quorum.last_led_ms + ELECTION_TIMEOUT_MS {
            self.elect_controller();
        }
        for id in Vec::from_iter(self.quorum.controllers.keys().copied()) {
            self.with_controller(id, Controller::handle_tick);
        }
    }

    pub(crate) fn elect_controller(&mut self) {
        let able: Vec<_> =
            self.quorum.voters.iter().copied().filter(|&id| self.reaches_majority(id)).collect();
        let Some(&leader) = able.choose(&mut self.rng) else { return };
        let quorum = &mut self.quorum;
        (quorum.term, quorum.leader, quorum.last_led_ms) =
            (quorum.term + 1, Some(leader), self.now_ms);
        let now = quorum.origin + Duration::from_millis(self.now_ms);
        let controller =
            Controller::new(leader, quorum.committed().clone(), self.config.clone(), now);
        quorum.controllers.insert(leader, (quorum.term, controller));
        self.trace(format_args!("broker {leader} is the controller"));
        self.spread_metadata();
    }

    fn spread_metadata(&mut self) {
        let Some(from) = self.quorum.leader else { return };
        let (term, version) = (self.quorum.term, self.quorum.committed().version());
        for to in self.brokers() {
            let is_current = |p: &crate::process::Process| {
                p.cluster.version() == version && p.controller == Some((term, from))
            };
            if self
                .process(to)
                .is_some_and(|p| !is_current(p) || self.now_ms.is_multiple_of(REMINDER_MS))
            {
                self.send(Envelope { from, to, message: Message::Metadata { term, version } });
            }
        }
    }

    /// Gives a message to the broker's controller, if it has one.
    pub(crate) fn tell_controller(&mut self, Envelope { from, to, message }: Envelope) {
        self.with_controller(to, |controller, now| match message {
            Message::Request(request) => controller.handle_request(0, request, now),
            Message::LogAnswer(answer) => controller.handle_log_answer(from, answer, now),
            Message::Refused(epoch) => controller.handle_refused(from, epoch, now),
            _ => {}
        });
    }

    /// An entry may still commit after its proposer has died, but not after a new term began.
    pub(crate) fn commit(&mut self, proposer: BrokerId, term: u64, entry: Entry) {
        if term != self.quorum.term {
            return;
        }
        let is_dead = self.quorum.controllers.get(&proposer).is_none_or(|(own, _)| *own != term);
        if !is_dead && !self.reaches_majority(proposer) {
            return self.schedule(50, Event::Commit(proposer, term, entry));
        }
        let mut state = self.quorum.committed().clone();
        let Ok(changes) = state.apply(&entry) else {
            return self
                .fail("the controller proposed an entry for a version that is not the newest");
        };
        self.trace(format_args!("committed {:?}", entry.records));
        self.checker.note_metadata(&state, &changes);
        self.quorum.history.push((state, changes));
        if !is_dead {
            self.with_controller(proposer, Controller::handle_committed);
            self.spread_metadata();
        }
    }

    fn with_controller(&mut self, id: BrokerId, call: impl FnOnce(&mut Controller, Instant)) {
        let (now, is_running) =
            (self.quorum.origin + Duration::from_millis(self.now_ms), self.is_running(id));
        let Some((term, controller)) = self.quorum.controllers.get_mut(&id).filter(|_| is_running)
        else {
            return;
        };
        call(controller, now);
        let (term, outputs) = (*term, Vec::from_iter(std::iter::from_fn(|| controller.poll())));
        for output in outputs {
            match output {
                Output::Propose(entry) => {
                    let delay = self.rng.random_range(1..=20);
                    self.schedule(delay, Event::Commit(id, term, entry));
                }
                Output::QueryLogs { broker, query } => {
                    self.send(Envelope { from: id, to: broker, message: Message::LogQuery(query) })
                }
                Output::Probe { broker, broker_epoch } => {
                    self.refuse_if_gone(broker, broker_epoch, id)
                }
                Output::Notice(notice) => {
                    self.unclean_elections +=
                        u64::from(matches!(notice, Notice::UncleanElection { .. }));
                    self.trace(format_args!("{notice}"));
                }
                Output::Reply { .. } => {}
            }
        }
    }
}
