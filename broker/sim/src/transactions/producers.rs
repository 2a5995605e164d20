//! Transactional producers. Each has one request out at a time, and sends it again until it is answered.

use std::collections::{BTreeMap, VecDeque};

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_metadata::PartitionId;

use super::{Ask, Call, Talk, home};
use crate::message::{CLIENT, Envelope, Message};
use crate::world::World;

const RETRY_MS: u64 = 300;

#[derive(Default)]
pub(crate) struct Producers {
    clients: Vec<Client>,
    /// Whether the first generation's EndTxn may arrive after its retry, which can tear a transaction.
    late_ends: bool,
}

struct Client {
    transactional_id: &'static str,
    protocol: Protocol,
    producer: Option<Producer>,
    sequences: BTreeMap<PartitionId, i32>,
    /// Until it is ended or given up.
    transaction: Option<u32>,
    plan: VecDeque<Ask>,
    /// With when it was last sent.
    pending: Option<(Call, u64)>,
    calls_made: u64,
    /// Writes below this number can no longer arrive, as if their connection had been reset.
    reset_below: u64,
}

impl Client {
    fn is_ending(&self) -> bool {
        let asks = self.pending.iter().map(|(call, _)| &call.ask).chain(&self.plan);
        asks.into_iter().any(|ask| matches!(ask, Ask::End { .. }))
    }

    fn restart(&mut self) {
        (self.transaction, self.pending, self.plan) = (None, None, [Ask::Init].into());
    }

    /// An unanswered write may still land, so a first-generation client takes a new epoch.
    fn abort(&mut self, keep_epoch: bool) {
        self.plan = [Ask::End { commit: false }].into();
        if keep_epoch {
            self.reset_below = self.calls_made + 1;
        } else if self.pending.is_some() && self.protocol == Protocol::V1 {
            self.plan.push_back(Ask::Init);
        }
        self.pending = None;
    }
}

impl Producers {
    /// Whether a request is lost on arrival.
    pub fn drops(&self, call: &Call) -> bool {
        let client = &self.clients[call.client];
        match call.ask {
            Ask::Write { .. } => call.number < client.reset_below,
            Ask::End { .. } if call.protocol == Protocol::V1 && !self.late_ends => {
                client.pending.is_none_or(|(pending, _)| pending != *call)
            }
            _ => false,
        }
    }

    pub fn are_idle(&self) -> bool {
        self.clients.iter().all(|client| client.pending.is_none())
    }
}

impl World {
    /// Starts a transactional producer, and gives its number.
    pub fn add_producer(&mut self, transactional_id: &'static str, protocol: Protocol) -> usize {
        let client = self.producers.clients.len();
        self.producers.clients.push(Client {
            transactional_id,
            protocol,
            producer: None,
            sequences: BTreeMap::new(),
            transaction: None,
            plan: [Ask::Init].into(),
            pending: None,
            calls_made: 0,
            reset_below: 0,
        });
        self.call_next(client);
        client
    }

    /// Lets the first generation's EndTxn arrive late, against which nothing protects it.
    pub fn allow_late_ends(&mut self) {
        self.producers.late_ends = true;
    }

    /// Whether a producer has had every answer.
    pub fn is_idle(&self, client: usize) -> bool {
        self.producers.clients[client].pending.is_none()
    }

    /// Has an idle producer that has no transaction begin one, with a record for each of `partitions`.
    pub fn begin_transaction(&mut self, client: usize, partitions: &[PartitionId]) -> Option<u32> {
        let state = &mut self.producers.clients[client];
        if state.transaction.is_some() || state.pending.is_some() {
            return None;
        }
        let transaction = self.atomicity.begin(partitions.len());
        state.transaction = Some(transaction);
        for (nth, &partition) in (0..).zip(partitions) {
            if state.protocol == Protocol::V1 {
                state.plan.push_back(Ask::Add(partition));
            }
            state.plan.push_back(Ask::Write { partition, sequence: 0, record: (transaction, nth) });
        }
        self.call_next(client);
        Some(transaction)
    }

    /// Has a producer commit, once its writes are acknowledged.
    pub fn commit_transaction(&mut self, client: usize) {
        let state = &mut self.producers.clients[client];
        if state.transaction.is_some() && !state.is_ending() {
            state.plan.push_back(Ask::End { commit: true });
            self.call_next(client);
        }
    }

    /// Has a producer abort at once. With `keep_epoch`, it uses an unanswered write's sequence again.
    pub fn abort_transaction(&mut self, client: usize, keep_epoch: bool) {
        let state = &mut self.producers.clients[client];
        if state.transaction.is_some() && !state.is_ending() {
            state.abort(keep_epoch);
            self.call_next(client);
        }
    }

    /// Replaces a producer by a new process, which knows only the transactional id.
    pub fn restart_producer(&mut self, client: usize) {
        let state = &mut self.producers.clients[client];
        state.producer = None;
        state.restart();
        self.call_next(client);
    }

    pub(crate) fn answer_producer(&mut self, call: Call, outcome: Option<Producer>) {
        let state = &mut self.producers.clients[call.client];
        if state.pending.is_none_or(|(pending, _)| pending != call) {
            return;
        }
        match (call.ask, outcome) {
            (Ask::Add(_) | Ask::Write { .. }, None) => state.abort(false),
            (Ask::End { .. }, None) => state.restart(),
            (Ask::Init, None) => {
                state.producer = None;
                state.restart();
            }
            (Ask::Write { partition, sequence, .. }, Some(_)) => {
                state.sequences.insert(partition, sequence + 1);
            }
            (Ask::End { commit }, Some(_)) => {
                if let Some(transaction) = state.transaction.take().filter(|_| commit) {
                    self.atomicity.note_committed(transaction);
                }
            }
            (Ask::Init | Ask::Add(_), Some(_)) => {}
        }
        if outcome.is_some() && outcome != state.producer {
            state.producer = outcome;
            state.sequences.clear();
        }
        state.pending = None;
        self.call_next(call.client);
    }

    pub(crate) fn retry_calls(&mut self) {
        let pending = self.producers.clients.iter().filter_map(|client| client.pending);
        let overdue = pending.filter(|(_, sent_ms)| sent_ms + RETRY_MS <= self.now_ms);
        for (call, _) in Vec::from_iter(overdue) {
            self.call(call);
        }
    }

    fn call_next(&mut self, client: usize) {
        let state = &mut self.producers.clients[client];
        if state.pending.is_some() {
            return;
        }
        let Some(mut ask) = state.plan.pop_front() else { return };
        match (&mut ask, state.transaction) {
            (Ask::Write { partition, sequence, .. }, _) => {
                *sequence = state.sequences.get(partition).copied().unwrap_or(0);
            }
            (Ask::End { commit: true }, Some(transaction)) => {
                self.atomicity.note_committing(transaction);
            }
            _ => {}
        }
        state.calls_made += 1;
        let Client { transactional_id, protocol, producer, calls_made: number, .. } = *state;
        self.call(Call { client, number, transactional_id, protocol, producer, ask });
    }

    fn call(&mut self, call: Call) {
        self.producers.clients[call.client].pending = Some((call, self.now_ms));
        let partition = match call.ask {
            Ask::Write { partition, .. } => Some(partition),
            _ => home(self.metadata()),
        };
        if let Some(to) = partition.and_then(|id| self.believed_leader(id)) {
            let message = Message::Transaction(Talk::Call(call));
            self.send(Envelope { from: CLIENT, to, message });
        }
    }
}
