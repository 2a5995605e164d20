//! One seed: a random cluster under random workloads and faults, audited after each round.

use std::time::Duration;

use evenkeel_sim_disk::MemoryDisk;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::task::JoinHandle;

use crate::client::{Client, TopicPartition, rest};
use crate::faults::{FAULTS, Fault, Nemesis};
use crate::history::Cleanup;
use crate::network::HostId;
use crate::store::Bucket;
use crate::topics::Topic;
use crate::trace;
use crate::workloads::operator::{self, Operator};
use crate::workloads::transactions::{self, Protocol};
use crate::workloads::{Shift, groups, readers, writers};
use crate::world::{Layout, World};

const ROUNDS: usize = 2;
const FAULTS_IN_A_ROUND: usize = 7;
const FAULTS_IN_A_RESTORE: usize = 4;
const OLD_FORMAT_LEVEL: u16 = 1;

struct Run {
    world: World,
    nemesis: Nemesis,
    /// Each run has only some kinds, so that those come often enough to meet.
    faults: Vec<Fault>,
    topics: Vec<Topic>,
    has_groups: bool,
    caches_by_default: bool,
    /// Whether the cluster began with brokers that offer only the last release's format.
    is_upgrading: bool,
    is_tiered: bool,
}

pub fn run(seed: u64) -> World {
    let mut run = Run::new(seed);
    let mut operator = Operator::new(run.world.client());
    let (mut copy, mut bucket) = (None, run.world.bucket.clone());
    for round in 0..ROUNDS {
        trace::note(format_args!("round {round}"));
        if let Some((broker, disk)) = copy.take() {
            run.restore(broker, &disk);
        }
        let shift = Shift::default();
        let mut workloads = run.start_workloads(&shift);
        operator.throttle =
            [None, Some(2000), Some(50_000)].choose(run.random()).copied().flatten();
        let moves = operator.shuffle(run.movable(), shift.clone());
        let moves = run.world.spawn(moves);
        if run.is_upgrading && round > 0 {
            workloads.push(run.upgrade());
        }
        for _ in 0..FAULTS_IN_A_ROUND {
            run.strike();
            if run.random().random_ratio(1, 5) {
                bucket = run.world.bucket.copy();
            }
            if run.random().random_ratio(1, 20) {
                let brokers = run.world.brokers();
                let broker = run.random().random_range(brokers);
                copy = Some((broker, run.world.machine(broker).disk.copy(rand::random())));
            }
        }
        run.world.end_faults();
        shift.end();
        run.world.settle();
        workloads.into_iter().for_each(|it| run.world.join("every client has its answers", it));
        operator = run.world.join("the operator ends its pass", moves);
        let finishing = run.world.spawn(async move {
            operator.throttle = operator.throttle.map(|_| 1_000_000);
            operator.finish().await;
            operator
        });
        operator = run.world.join("the plan is ready", finishing);
        run.world.audit();
        run.check_lost_records();
        run.nemesis.lost_caches = 0;
    }
    if run.is_tiered {
        run.end_with_restore(bucket);
    }
    run.world
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let brokers = *[1, 3, 3, 3, 4, 4, 4, 4, 5, 5].choose(&mut random).expect("there are some");
        let (may_lose_a_disk, is_upgrading) =
            (brokers > 1 && random.random_ratio(2, 3), random.random_ratio(1, 5));
        let caches_by_default = !is_upgrading && random.random_ratio(1, 3);
        let internal_replicas = brokers.min(3).to_string();
        let mut config = vec![
            ("log.journal.min.logs", rand::random_range(0..3).to_string()),
            ("offsets.topic.replication.factor", internal_replicas.clone()),
            ("transaction.state.log.replication.factor", internal_replicas),
            ("replica.lag.time.max.ms", random.random_range(500..6000).to_string()),
            ("log.scrub.interval.ms", "3000".into()),
        ];
        config.extend(caches_by_default.then(|| ("write.caching", "true".into())));
        let is_tiered = random.random_ratio(1, 2);
        if is_tiered {
            let local_ms = [0, 500, 4000].choose(&mut random).expect("there are some");
            config.push(("log.local.retention.ms", local_ms.to_string()));
            config.push(("remote.upload.interval.ms", random.random_range(300..1000).to_string()));
        }
        let racks = random.random_range(0..4);
        let mut world = World::new(Layout {
            racks: (0..brokers)
                .map(|id: usize| id.checked_rem(racks).map(|rack| format!("rack-{rack}")))
                .collect(),
            first_brokers: (0..brokers.min(3) as HostId).collect(),
            config: config.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            step_ms: random.random_range(1..=4),
            is_tiered,
        });
        for broker in world.brokers() {
            if is_upgrading && (broker == 0 || random.random_ratio(1, 2)) {
                world.machine(broker).settings.format_level = OLD_FORMAT_LEVEL;
            }
        }
        let topics = choose_topics(&mut random, brokers, may_lose_a_disk, is_upgrading);
        let count = random.random_range(2..9);
        let mut faults = FAULTS.iter().copied().choose_multiple(&mut random, count);
        faults.extend(is_tiered.then_some(Fault::Store));
        trace::note(format_args!(
            "{brokers} brokers, upgrading: {is_upgrading}, tiered: {is_tiered}, {faults:?}, {topics:?}"
        ));
        world.settle();
        topics.iter().for_each(|topic| world.create(topic));
        let has_groups = random.random_ratio(1, 2);
        let nemesis = Nemesis { random, may_lose_a_disk, lost_caches: 0 };
        Self {
            world,
            nemesis,
            faults,
            topics,
            has_groups,
            caches_by_default,
            is_upgrading,
            is_tiered,
        }
    }

    fn random(&mut self) -> &mut ChaCha8Rng {
        &mut self.nemesis.random
    }

    fn client(&mut self) -> Client {
        let mut client = self.world.client();
        client.timeout = Duration::from_millis(self.random().random_range(400..5000));
        client
    }

    fn start_workloads(&mut self, shift: &Shift) -> Vec<JoinHandle<()>> {
        let mut tasks = Vec::new();
        macro_rules! start {
            ($workload:path $(, $argument:expr)*) => {{
                let workload = $workload(self.client(), $($argument,)* shift.clone());
                tasks.push(self.world.spawn(workload));
            }};
        }
        for topic in self.topics.clone() {
            if topic.name == "payments" {
                start!(transactions::transact, "first", Protocol::V1, topic.partitions().collect());
                start!(
                    transactions::transact,
                    "second",
                    Protocol::V2,
                    topic.partitions().collect()
                );
            }
            for partition in topic.partitions() {
                start!(readers::follow, partition, topic.name == "payments");
                match topic.cleanup {
                    _ if topic.name == "payments" => {}
                    Cleanup::Compact => start!(writers::write_table, partition),
                    Cleanup::Delete { .. } => {
                        start!(writers::write_carelessly, partition, -1);
                        if self.random().random_ratio(1, 2) {
                            start!(writers::delete_records, partition);
                        }
                    }
                    Cleanup::Never => {
                        start!(writers::write_in_order, partition);
                        start!(writers::write_carelessly, partition, 1);
                        start!(readers::watch_end, partition);
                    }
                }
            }
        }
        if self.has_groups {
            start!(groups::commit_as_member, "readers");
        }
        if self.random().random_ratio(1, 8) {
            // One alone makes too few entries for a broker to fall behind a snapshot.
            for _ in 0..8 {
                start!(operator::churn_metadata, "orders");
            }
        }
        tasks
    }

    /// The partitions that exist by now, with their numbers of replicas.
    fn movable(&mut self) -> Vec<(TopicPartition, usize)> {
        let view = self.world.settle();
        let internal = ["__consumer_offsets", "__transaction_state", "__remote_segments"]
            .map(|name| TopicPartition(name, 0));
        let all = self.topics.iter().flat_map(Topic::partitions).chain(internal);
        all.filter_map(|partition| Some((partition, view.of(partition)?.replicas.len()))).collect()
    }

    /// One fault, for a time on either side of the broker's timeouts.
    fn strike(&mut self) {
        let fault = *self.faults.choose(&mut self.nemesis.random).expect("there are some");
        self.nemesis.strike(&mut self.world, fault);
        let longest_ms =
            *[30, 300, 1500, 4500, 7000].choose(self.random()).expect("there are some");
        let (lasts_ms, calm_ms) = (
            self.random().random_range(longest_ms / 2..longest_ms),
            self.random().random_range(0..600),
        );
        self.world.run_for(lasts_ms);
        self.nemesis.relent(&mut self.world);
        self.world.run_for(calm_ms);
    }

    /// Puts an old copy of a disk back. Raft can make up for that only while the others are well.
    fn restore(&mut self, broker: HostId, copy: &MemoryDisk) {
        if self.nemesis.spend_a_disk(&self.world) {
            trace::note(format_args!("fault: Restore, of broker {broker}"));
            self.world.machine(broker).replace_disk(copy);
            self.world.settle();
        }
    }

    /// Loses the whole cluster, and restores it under faults from the store as it was at some time.
    fn end_with_restore(&mut self, bucket: Bucket) {
        self.world.check_for_leaks();
        let Self { world, nemesis, faults, .. } = self;
        nemesis.may_lose_a_disk = false;
        world.restore_from(bucket, |world| {
            for _ in 0..FAULTS_IN_A_RESTORE {
                world.run_for(nemesis.random.random_range(0..1500));
                nemesis.relent(world);
                let fault = *faults.choose(&mut nemesis.random).expect("there are some");
                nemesis.strike(world, fault);
            }
        });
    }

    /// Each broker takes the new release at its next start, and the level rises once all have.
    fn upgrade(&mut self) -> JoinHandle<()> {
        let level = self.world.machine(0).settings.format_level + 1;
        for broker in self.world.brokers() {
            if std::mem::replace(&mut self.world.machine(broker).settings.format_level, level)
                != level
            {
                self.world.machine(broker).stop();
                self.world.run_until("a broker stops", |world| !world.machine(broker).is_running());
                self.world.start(broker);
            }
        }
        let admin = self.world.client().admin();
        self.world.spawn(async move {
            while admin.finalize(level as i16).await.is_err() {
                rest(100..1000).await;
            }
        })
    }

    /// The cluster reports no loss of a partition whose promise holds.
    fn check_lost_records(&mut self) {
        let lost = self.world.ask("lost.records is read", async |client| {
            loop {
                match client.admin().lost_records().await {
                    Ok(lost) => return lost,
                    Err(_) => rest(100..200).await,
                }
            }
        });
        for ledger in
            self.world.history.borrow().ledgers.values().filter(|ledger| !ledger.is_excused)
        {
            let is_named =
                lost.iter().any(|item| item.starts_with(&format!("{}:", ledger.partition)));
            // With `write.caching`, the controller can't tell a kill from a power cut.
            let topic = self.topics.iter().find(|topic| topic.name == ledger.partition.0);
            let may_be = topic.and_then(|topic| topic.caching).unwrap_or(self.caches_by_default);
            assert!(
                !is_named || may_be,
                "lost.records is {lost:?}, though {} has lost nothing",
                ledger.partition
            );
        }
    }
}

fn choose_topics(
    random: &mut ChaCha8Rng,
    brokers: usize,
    has_spare_copies: bool,
    is_upgrading: bool,
) -> Vec<Topic> {
    let topic = |random: &mut ChaCha8Rng, name, partitions| {
        let count = if has_spare_copies { 3 } else { random.random_range(1..=brokers.min(3)) };
        let mut place = |_| {
            let mut replicas = (0..brokers as HostId).choose_multiple(random, count);
            replicas.shuffle(random);
            replicas
        };
        let replicas = (0..partitions).map(&mut place).collect();
        let min_isr = if has_spare_copies { 2 } else { random.random_range(1..=count) };
        // The older format has no such config, and never caches.
        let caching = (!is_upgrading).then_some(false);
        Topic { name, replicas, min_isr, cleanup: Cleanup::Never, caching, is_unclean: false }
    };
    let retention = Cleanup::Delete { retention_ms: 3000, segment_ms: 1000 };
    let mut others = vec![
        Topic { cleanup: Cleanup::Compact, ..topic(random, "table", 1) },
        Topic { cleanup: retention, ..topic(random, "events", 1) },
        // It takes the brokers' default for `write.caching`, which transactions must ignore.
        Topic { caching: None, ..topic(random, "payments", 2) },
        Topic { is_unclean: true, min_isr: 1, ..topic(random, "metrics", 1) },
    ];
    if has_spare_copies && !is_upgrading {
        others.push(Topic { caching: Some(true), ..topic(random, "clicks", 1) });
    }
    others.retain(|_| random.random_ratio(2, 5));
    others.push(topic(random, "orders", 1));
    others
}
