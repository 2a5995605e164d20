//! The hosts, the clock, and the loop that runs one event at a time.

mod admin;
mod faults;
mod healing;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use evenkeel_metadata::{
    BrokerId, ClusterState, DiskId, Entry, PartitionId, Request, StaticConfig,
};
use evenkeel_replication::{Acks, Now, Replica};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::checker::Checker;
use crate::clients::Clients;
use crate::disk::DataDir;
use crate::message::{Envelope, Message};
use crate::network::Network;
use crate::process::{Fallible, Process, Step};
use crate::quorum::Quorum;
use crate::transactions::{Atomicity, Producers, Talk};

const QUORUM_TICK_MS: u64 = 100;
const BROKER_TICK_MS: u64 = 250;
const SYNC_MS: u64 = 5;
/// How long, in simulated time, anything that should happen may take.
const PATIENCE_MS: u64 = 120_000;

/// What a world begins with.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Decides every delay and fault.
    pub seed: u64,
    /// How many brokers there are.
    pub brokers: BrokerId,
    /// Those that may be the controller.
    pub voters: Vec<BrokerId>,
    /// Every broker's static configs.
    pub config: Vec<(String, String)>,
    /// Whether to print every event.
    pub trace: bool,
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The seed that shows it.
    pub seed: u64,
    /// When, on the simulated clock.
    pub at_ms: u64,
    /// What went wrong.
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {} at {} ms: {}", self.seed, self.at_ms, self.what)
    }
}

impl std::error::Error for Violation {}

pub(crate) enum Event {
    Arrival(Envelope),
    Commit(BrokerId, u64, Entry),
    BrokerTick(BrokerId),
    /// Another chance for a sync that something waits for.
    Sync(BrokerId),
    QuorumTick,
}

struct Host {
    dir: DataDir,
    process: Option<Process>,
    /// Without power a host is silent. With it and no process, it refuses connections.
    powered: bool,
    /// What has arrived for a paused process.
    paused: Option<Vec<Envelope>>,
}

/// A cluster, its clients, and the checker that watches them.
pub struct World {
    setup: Setup,
    hosts: Vec<Host>,
    events: BTreeMap<(u64, u64), Event>,
    events_made: u64,
    violation: Option<Violation>,
    pub(crate) now_ms: u64,
    pub(crate) rng: ChaCha8Rng,
    pub(crate) config: StaticConfig,
    pub(crate) network: Network,
    pub(crate) quorum: Quorum,
    pub(crate) checker: Checker,
    pub(crate) clients: Clients,
    pub(crate) producers: Producers,
    pub(crate) atomicity: Atomicity,
    pub(crate) unclean_elections: u64,
}

impl World {
    /// Starts every broker, and waits until the cluster has formed.
    pub fn new(setup: Setup) -> Result<Self, Violation> {
        let mut rng = ChaCha8Rng::seed_from_u64(setup.seed);
        let host = |_| Host {
            dir: DataDir::new(DiskId::from_u128(rng.random())),
            process: None,
            powered: true,
            paused: None,
        };
        let config = StaticConfig::new(setup.config.clone());
        let mut world = Self {
            hosts: (0..setup.brokers).map(host).collect(),
            events: BTreeMap::new(),
            events_made: 0,
            violation: None,
            now_ms: 0,
            rng,
            config: config.map_err(|error| Violation {
                seed: setup.seed,
                at_ms: 0,
                what: error.to_string(),
            })?,
            network: Network::default(),
            quorum: Quorum::new(setup.voters.clone()),
            checker: Checker::default(),
            clients: Clients::default(),
            producers: Producers::default(),
            atomicity: Atomicity::default(),
            unclean_elections: 0,
            setup,
        };
        for id in world.brokers() {
            world.start(id);
            let phase = world.rng.random_range(0..BROKER_TICK_MS);
            world.schedule(phase, Event::BrokerTick(id));
        }
        world.schedule(QUORUM_TICK_MS, Event::QuorumTick);
        world.elect_controller();
        world.request(Request::Found {
            cluster_id: "simulated".into(),
            founders: world.brokers().collect(),
        });
        world.run_until("the cluster forms", |world| world.metadata().is_formed())?;
        Ok(world)
    }

    /// The ids of all brokers.
    pub fn brokers(&self) -> Range<BrokerId> {
        0..self.setup.brokers
    }

    /// The committed metadata.
    pub fn metadata(&self) -> &ClusterState {
        self.quorum.committed()
    }

    /// A running or paused broker's replica.
    pub fn replica(&self, broker: BrokerId, id: PartitionId) -> Option<&Replica> {
        Some(&self.process(broker)?.replicas.get(&id)?.replica)
    }

    /// Lets time pass.
    pub fn run_for(&mut self, ms: u64) -> Result<(), Violation> {
        let until_ms = self.now_ms + ms;
        while self.events.first_key_value().is_some_and(|((at_ms, _), _)| *at_ms <= until_ms) {
            self.step()?;
        }
        self.now_ms = until_ms;
        self.violation.clone().map_or(Ok(()), Err)
    }

    /// Runs until `done`, and fails if that takes minutes.
    pub fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<(), Violation> {
        let until_ms = self.now_ms + PATIENCE_MS;
        while !done(self) {
            if self.now_ms > until_ms {
                self.fail(format_args!("waited in vain until {what}"));
            }
            self.step()?;
        }
        Ok(())
    }

    pub(crate) fn events_made(&self) -> u64 {
        self.events_made
    }

    pub(crate) fn process(&self, id: BrokerId) -> Option<&Process> {
        self.hosts[id as usize].process.as_ref()
    }

    pub(crate) fn is_running(&self, id: BrokerId) -> bool {
        self.process(id).is_some() && self.hosts[id as usize].paused.is_none()
    }

    pub(crate) fn schedule(&mut self, delay_ms: u64, event: Event) {
        self.events_made += 1;
        self.events.insert((self.now_ms + delay_ms, self.events_made), event);
    }

    pub(crate) fn send(&mut self, envelope: Envelope) {
        let delays = self.network.delays(&envelope, &mut self.rng);
        for (delay, envelope) in delays.iter().zip(std::iter::repeat_n(envelope, delays.len())) {
            self.schedule(*delay, Event::Arrival(envelope));
        }
    }

    pub(crate) fn trace(&self, what: fmt::Arguments<'_>) {
        if self.setup.trace {
            println!("{:>7} {what}", self.now_ms);
        }
    }

    pub(crate) fn fail(&mut self, what: impl ToString) {
        self.violation.get_or_insert(Violation {
            seed: self.setup.seed,
            at_ms: self.now_ms,
            what: what.to_string(),
        });
    }

    fn step(&mut self) -> Result<(), Violation> {
        let ((at_ms, _), event) = self.events.pop_first().expect("ticks never end");
        self.now_ms = at_ms;
        match event {
            Event::Arrival(envelope) => self.deliver(envelope),
            Event::Commit(proposer, term, entry) => self.commit(proposer, term, entry),
            Event::BrokerTick(id) => {
                self.schedule(BROKER_TICK_MS, Event::BrokerTick(id));
                self.drive(id, Process::tick);
            }
            Event::Sync(id) => self.drive(id, |_, _| Ok(())),
            Event::QuorumTick => {
                self.schedule(QUORUM_TICK_MS, Event::QuorumTick);
                self.tick_quorum();
                self.retry_writes();
                self.retry_calls();
            }
        }
        if let Err(error) = self.checker.check_electable(self.quorum.committed()) {
            self.fail(error);
        }
        self.violation.clone().map_or(Ok(()), Err)
    }

    fn deliver(&mut self, envelope: Envelope) {
        let (from, to) = (envelope.from, envelope.to);
        match envelope.message {
            Message::Transaction(Talk::Reply(call, outcome)) => {
                self.trace(format_args!("{from} -> {to}: {outcome:?} for {call:?}"));
                return self.answer_producer(call, outcome);
            }
            Message::Transaction(Talk::Call(call)) if self.producers.drops(&call) => return,
            _ => {}
        }
        let host = &mut self.hosts[to as usize];
        let Some(process) = &mut host.process else { return };
        if let Some(backlog) = &mut host.paused {
            return backlog.push(envelope);
        }
        let known = process.cluster.version();
        match envelope.message {
            Message::Metadata { term, version } => {
                process.controller = process.controller.max(Some((term, from)));
                self.quorum.depose(to, term);
                if version > known {
                    self.trace(format_args!("broker {to} applies version {version}"));
                    let (cluster, changes) = self.quorum.catch_up(known, version);
                    self.drive(to, |process, step| process.apply(cluster, changes, step));
                }
            }
            Message::Request(_) | Message::LogAnswer(_) | Message::Refused(_) => {
                self.tell_controller(envelope)
            }
            message => {
                self.trace(format_args!("{from} -> {to}: {message:?}"));
                self.drive(to, |process, step| process.receive(from, message, step));
            }
        }
    }

    /// Runs one step of a process, sends what it says, and checks what it did.
    fn drive(&mut self, id: BrokerId, work: impl FnOnce(&mut Process, &mut Step<'_>) -> Fallible) {
        let Host { dir, process: Some(process), paused: None, .. } = &mut self.hosts[id as usize]
        else {
            return;
        };
        let now =
            Now { monotonic_ms: self.now_ms, unix_ms: 1_700_000_000_000 + self.now_ms as i64 };
        let (outbox, acknowledged) = (Vec::new(), Vec::new());
        let mut step =
            Step { now, rng: &mut self.rng, config: &self.config, dir, outbox, acknowledged };
        let run = || -> Fallible<bool> {
            work(process, &mut step)?;
            if process.is_displaced() {
                return Ok(true);
            }
            process.settle(&mut step)?;
            self.checker.inspect(id, process, self.quorum.committed())?;
            if self.checker.ledgers.values().all(|ledger| !ledger.excused) {
                self.atomicity.read_from(process)?;
            }
            for (write, offset) in step.acknowledged.drain(..) {
                self.clients.note_acknowledged(write);
                if write.acks == Acks::All {
                    self.checker.check_acknowledged(write, offset)?;
                }
            }
            process.finish_stopping(&mut step)
        };
        let (ended, outbox) = (run(), step.outbox);
        if !dir.stalled && process.replicas.values().any(|held| held.replica.wants_flush()) {
            self.schedule(SYNC_MS, Event::Sync(id));
        }
        outbox.into_iter().for_each(|envelope| self.send(envelope));
        match ended {
            Ok(true) => self.kill(id),
            Ok(false) => {}
            Err(error) => self.fail(error),
        }
    }
}
