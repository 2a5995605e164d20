//! All machines, and the time that they share.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use evenkeel_broker::{Flags, Settings};
use evenkeel_tier::Location;
use futures::FutureExt;
use parking_lot::MutexGuard;
use rand::seq::SliceRandom;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::client::Client;
use crate::history::{History, SharedHistory};
use crate::machine::{DATA_DIR, Machine, SYNC_MS};
use crate::network::{self, CLIENT_PORT, CLIENTS, HostId, INTERNAL_PORT, Network, SharedNetwork};
use crate::process::{Hardware, Process};
use crate::store::Bucket;

/// Whatever must happen once the faults are over does so within this.
pub const PATIENCE_MS: u64 = 90_000;
/// How often the disks are checked for the last acknowledged records.
const DISK_CHECK_MS: u64 = 50;

/// What makes minutes of a real cluster's upkeep pass in seconds, in logs of a few kilobytes.
const CONFIG: &[(&str, &str)] = &[
    ("auto.create.topics.enable", "false"),
    ("auto.leader.rebalance.enable", "false"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("group.min.session.timeout.ms", "1000"),
    ("log.cleaner.backoff.ms", "300"),
    ("log.retention.check.interval.ms", "300"),
    ("log.scrub.bytes.per.second", "1000000000"),
    ("log.segment.bytes", "4096"),
    ("offsets.topic.num.partitions", "1"),
    ("offsets.topic.segment.bytes", "2048"),
    ("replica.lag.time.max.ms", "5000"),
    ("transaction.state.log.num.partitions", "1"),
    ("transaction.state.log.segment.bytes", "2048"),
];

/// A cluster before it is started.
pub struct Layout {
    /// One for each broker.
    pub racks: Vec<Option<String>>,
    /// The brokers that bootstrap it. The first is its first controller.
    pub first_brokers: Vec<HostId>,
    /// Overrides [`CONFIG`].
    pub config: Vec<(String, String)>,
    /// Machines take turns of this length, so no message is faster.
    pub step_ms: u64,
    /// Whether the brokers have an object store.
    pub is_tiered: bool,
}

pub struct World {
    pub now_ms: u64,
    step_ms: u64,
    network: SharedNetwork,
    machines: Vec<Machine>,
    clients: Process,
    pub bucket: Bucket,
    pub history: SharedHistory,
}

impl World {
    pub fn new(layout: Layout) -> Self {
        let network = SharedNetwork::default();
        network.lock().latency_ms = 2 * layout.step_ms;
        network.lock().window_bytes = 64 << 10;
        let hardware = |id| Hardware {
            id,
            network: network.clone(),
            skew_ms: 0.into(),
            sync_ms: watch::Sender::new(Some(SYNC_MS)),
        };
        let machine = |id| Machine::new(hardware(id), settings(id, &layout));
        let machines: Vec<_> = (0..layout.racks.len() as HostId).map(machine).collect();
        let history = History::new(machines.iter().map(|machine| machine.disk.clone()).collect());
        let (clients, history) =
            (Process::new(Rc::new(hardware(CLIENTS)), 0), Rc::new(RefCell::new(history)));
        let (step_ms, bucket) = (layout.step_ms, Bucket::default());
        let mut world = Self { now_ms: 0, step_ms, network, machines, clients, bucket, history };
        if layout.is_tiered {
            world.use_bucket(Bucket::default());
        }
        world
    }

    /// Gives every broker this object store, from its next start on.
    pub fn use_bucket(&mut self, bucket: Bucket) {
        for Machine { settings, .. } in &mut self.machines {
            settings.remote = Some(Location::of(bucket.seen_by(settings.node_id)));
            settings.config.has_store = true;
        }
        self.history.borrow_mut().bucket = Some(bucket.clone());
        self.bucket = bucket;
    }

    /// Ends every fault of a broker's machine, and of its way to the store.
    pub fn repair(&mut self, broker: HostId) {
        self.machine(broker).repair();
        self.bucket.repair(broker);
    }

    pub fn brokers(&self) -> Range<HostId> {
        0..self.machines.len() as HostId
    }

    pub fn machine(&mut self, broker: HostId) -> &mut Machine {
        &mut self.machines[broker as usize]
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock()
    }

    pub fn start(&mut self, broker: HostId) {
        self.machines[broker as usize].start(self.now_ms);
    }

    /// A client with connections of its own.
    pub fn client(&self) -> Client {
        Client::new(self.brokers(), self.history.clone())
    }

    /// Starts a task on the clients' machine.
    pub fn spawn<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        self.clients.spawn(task)
    }

    /// Runs the world until a task has ended. `what` says what that means, should it never.
    pub fn join<T>(&mut self, what: &str, task: JoinHandle<T>) -> T {
        self.run_until(what, |_| task.is_finished());
        task.now_or_never().and_then(Result::ok).expect("a task that panics ends the run")
    }

    /// Runs the world until a new client has done `work`.
    pub fn ask<T: 'static>(
        &mut self,
        what: &str,
        work: impl AsyncFnOnce(&mut Client) -> T + 'static,
    ) -> T {
        let mut client = self.client();
        let task = self.spawn(async move { work(&mut client).await });
        self.join(what, task)
    }

    pub fn run_for(&mut self, ms: u64) {
        let end_ms = self.now_ms + ms;
        while self.now_ms < end_ms {
            self.step();
        }
    }

    pub fn run_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline_ms = self.now_ms + PATIENCE_MS;
        while !holds(self) {
            assert!(self.now_ms < deadline_ms, "it never happened that {what}");
            self.step();
        }
    }

    fn step(&mut self) {
        let (from_ms, to_ms) = (self.now_ms, self.now_ms + self.step_ms);
        self.network.lock().advance(from_ms);
        let mut order: Vec<_> = self.machines.iter_mut().collect();
        order.shuffle(&mut rand::rng());
        order.into_iter().for_each(|machine| machine.step(from_ms, to_ms));
        self.clients.step(from_ms, to_ms);
        self.now_ms = to_ms;
        if from_ms / DISK_CHECK_MS != to_ms / DISK_CHECK_MS {
            self.history.borrow().check_disks();
        }
    }
}

fn settings(id: HostId, layout: &Layout) -> Settings {
    #[derive(clap::Parser)]
    struct CommandLine {
        #[command(flatten)]
        flags: Flags,
    }
    let internal = |&id: &HostId| network::address(id, INTERNAL_PORT).to_string();
    let mut words = vec![
        "evenkeel-broker".into(),
        format!("--node-id={id}"),
        format!("--data-dir={DATA_DIR}"),
        format!("--listen={}", network::address(id, CLIENT_PORT)),
        format!("--internal-listen={}", internal(&id)),
        format!("--peers={}", Vec::from_iter(layout.first_brokers.iter().map(internal)).join(",")),
    ];
    words.extend(layout.racks[id as usize].iter().map(|rack| format!("--rack={rack}")));
    let overrides = layout.config.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let config = std::collections::BTreeMap::from_iter(CONFIG.iter().copied().chain(overrides));
    words.extend(config.iter().map(|(name, value)| format!("--set={name}={value}")));
    let flags = <CommandLine as clap::Parser>::parse_from(words).flags;
    let settings = Settings::new(flags).expect("the simulation's flags are valid");
    Settings { cluster_secret: Some("secret".into()), ..settings }
}
