//! A random run: the seed picks the cluster, which faults it meets, and when.

use evenkeel_metadata::{BrokerId, Election, PartitionId, TRANSACTION_STATE_TOPIC};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::message::Message;
use crate::{Protocol, Setup, Talk, Violation, World};

const TOPIC: &str = "orders";
const ROUNDS: usize = 250;
/// The last two fence each other.
const TRANSACTIONAL_IDS: [&str; 4] = ["a", "b", "c", "c"];

/// What a run came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Events simulated.
    pub events: u64,
    /// Records acknowledged with `acks=all`.
    pub acknowledged: u64,
    /// Transactions begun.
    pub transactions: u64,
    /// Those whose commit was acknowledged.
    pub commits: u64,
    /// Partitions at the end.
    pub partitions: u64,
    /// Those that suffered more than their promise covers.
    pub excused: u64,
    /// Unclean elections.
    pub unclean_elections: u64,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAll,
    Stop,
    PowerCut,
    PowerCutAll,
    Wipe,
    Pause,
    StallDisk,
    Isolate,
    CutLink,
    HoldRequests,
    HoldMetadata,
    HoldReplication,
    HoldTransactions,
    NewController,
    Move,
    Cancel,
    Elect,
    DeleteRecords,
    RecreateTopic,
}

const FAULTS: &[(Fault, u32)] = &[
    (Fault::Kill, 8),
    (Fault::KillAll, 1),
    (Fault::Stop, 4),
    (Fault::PowerCut, 6),
    (Fault::PowerCutAll, 2),
    (Fault::Wipe, 3),
    (Fault::Pause, 4),
    (Fault::StallDisk, 6),
    (Fault::Isolate, 4),
    (Fault::CutLink, 6),
    (Fault::HoldRequests, 4),
    (Fault::HoldMetadata, 4),
    (Fault::HoldReplication, 4),
    (Fault::HoldTransactions, 12),
    (Fault::NewController, 2),
    (Fault::Move, 8),
    (Fault::Cancel, 3),
    (Fault::Elect, 4),
    (Fault::DeleteRecords, 1),
    (Fault::RecreateTopic, 1),
];

struct Chaos {
    world: World,
    rng: ChaCha8Rng,
    /// Each run leaves some kinds out, so that the others can pile up.
    faults: Vec<(Fault, u32)>,
    /// Whether it may destroy more copies than the minimum ISR allows for.
    reckless: bool,
    min_isr: Option<usize>,
    /// Such a run deletes nothing and is not reckless, so that every commit can be checked.
    transactional: bool,
    /// Whether it writes outside transactions too.
    plain_writes: bool,
}

/// Runs one seed to its end. With `trace`, prints every event.
pub fn run_seed(seed: u64, trace: bool) -> Result<Summary, Violation> {
    let mut rng = ChaCha8Rng::seed_from_u64(!seed);
    let brokers = rng.random_range(3..=5);
    let mut config =
        vec![("replica.lag.time.max.ms".to_owned(), rng.random_range(500..4000).to_string())];
    if rng.random_bool(0.15) {
        config.push(("log.flush.interval.messages".into(), "1".into()));
    }
    let caching = rng.random_bool(0.4);
    config.push(("write.caching".into(), caching.to_string()));
    let voters = (0..if brokers == 5 { 5 } else { 3 }).collect();
    let transactional = rng.random_bool(0.35);
    let fits = |(fault, _): &(Fault, u32)| match fault {
        Fault::DeleteRecords | Fault::RecreateTopic => !transactional,
        Fault::HoldTransactions => transactional,
        _ => true,
    };
    let mut chaos = Chaos {
        world: World::new(Setup { seed, brokers, voters, config, trace })?,
        faults: FAULTS.iter().copied().filter(fits).filter(|_| rng.random_bool(0.6)).collect(),
        reckless: !transactional && rng.random_bool(0.15),
        transactional,
        plain_writes: !transactional || rng.random_bool(0.6),
        min_isr: [None, None, Some(2), Some(2), Some(1), Some(3)][rng.random_range(0..6)],
        rng,
    };
    chaos.run()?;
    let world = chaos.world;
    Ok(Summary {
        events: world.events_made(),
        acknowledged: world.acknowledged().0,
        transactions: world.transactions().0,
        commits: world.transactions().1,
        partitions: world.metadata().partition_count() as u64,
        excused: world.excused() as u64,
        unclean_elections: world.unclean_elections,
    })
}

impl Chaos {
    fn run(&mut self) -> Result<(), Violation> {
        let replicas = self.first_placement();
        let topic = self.world.create_topic(TOPIC, &replicas, self.min_isr)?;
        if self.transactional {
            let replicas = [self.some_replicas()];
            self.world.create_topic(TRANSACTION_STATE_TOPIC, &replicas, self.min_isr)?;
            for id in TRANSACTIONAL_IDS {
                let protocol = [Protocol::V1, Protocol::V2][self.rng.random_range(0..2)];
                self.world.add_producer(id, protocol);
            }
        }
        self.world.network.fault_chance = [0.0, 0.005, 0.05][self.rng.random_range(0..3)];
        let (harm, mend) = (self.rng.random_range(0.05..0.3), self.rng.random_range(0.1..0.5));
        for _ in 0..ROUNDS {
            let partitions: Vec<_> = self.world.metadata().partitions().map(|(id, _)| id).collect();
            if let Some(&partition) = partitions.choose(&mut self.rng) {
                if self.transactional
                    && (partition.topic != topic || !self.plain_writes || self.rng.random_bool(0.7))
                {
                    self.transact([0, 1].map(|index| PartitionId { topic, index }));
                } else {
                    self.write(partition);
                }
                if self.rng.random_bool(harm) {
                    self.harm(partition)?;
                }
            } else {
                let replicas = self.first_placement();
                self.world.begin_to_create_topic(TOPIC, &replicas, self.min_isr);
            }
            if self.rng.random_bool(mend) {
                self.mend();
            }
            // Races need short gaps, and timeouts long ones.
            let longest = [5, 30, 100, 400][self.rng.random_range(0..4)];
            self.world.run_for(self.rng.random_range(0..=longest))?;
        }
        self.world.heal()
    }

    fn write(&mut self, partition: PartitionId) {
        let records = self.rng.random_range(1..=3);
        if self.rng.random_bool(0.75) {
            self.world.produce(partition, self.rng.random_range(0..3), records);
        } else if let Some(leader) = self.world.believed_leader(partition) {
            self.world.produce_carelessly(partition, leader, records);
        }
    }

    fn transact(&mut self, partitions: [PartitionId; 2]) {
        let client = self.rng.random_range(0..TRANSACTIONAL_IDS.len());
        let records = self.rng.random_range(1..=3);
        let writes = Vec::from_iter((0..records).map(|_| partitions[self.rng.random_range(0..2)]));
        let has_begun = self.world.begin_transaction(client, &writes).is_some();
        match self.rng.random_range(0..20) {
            0..8 => self.world.commit_transaction(client),
            _ if has_begun => {}
            8..16 => self.world.abort_transaction(client, self.rng.random()),
            16 => self.world.restart_producer(client),
            _ => {}
        }
    }

    /// Keeps back one kind of message for a moment, so that it arrives after its retry.
    fn delay_transactions(&mut self) -> Result<(), Violation> {
        let kind = self.rng.random_range(0..4);
        self.world.hold(move |sent| match sent.message {
            Message::Transaction(Talk::Call(_)) => kind == 0,
            Message::Transaction(Talk::Enrolled { .. }) => kind == 1,
            Message::Transaction(Talk::Mark(..)) => kind == 2,
            Message::Transaction(Talk::Reply(..)) => kind == 3,
            _ => false,
        });
        let topic = self.world.metadata().topic_named(TOPIC).map(|it| it.id).unwrap_or_default();
        for _ in 0..4 {
            self.transact([0, 1].map(|index| PartitionId { topic, index }));
            self.world.run_for(40)?;
        }
        self.world.network.holds.pop();
        Ok(())
    }

    fn first_placement(&mut self) -> [Vec<BrokerId>; 2] {
        let first = self.some_replicas();
        let second = first.iter().map(|id| (id + 1) % self.world.brokers().end).collect();
        [first, second]
    }

    fn some_replicas(&mut self) -> Vec<BrokerId> {
        let mut brokers: Vec<_> = self.world.brokers().collect();
        brokers.shuffle(&mut self.rng);
        brokers.truncate([1, 2, 3, 3, 3, 3, 3, 4][self.rng.random_range(0..8)]);
        brokers
    }

    fn harm(&mut self, partition: PartitionId) -> Result<(), Violation> {
        let Ok(&(fault, _)) = self.faults.choose_weighted(&mut self.rng, |(_, weight)| *weight)
        else {
            return Ok(());
        };
        let (anyone, other) = (
            self.rng.random_range(self.world.brokers()),
            self.rng.random_range(self.world.brokers()),
        );
        let placement = self.world.partition(partition);
        let victim = placement.leader.filter(|_| self.rng.random_bool(0.4)).unwrap_or(anyone);
        let may_lose =
            self.reckless || self.world.checker.can_afford_loss(victim, self.world.metadata());
        let target = self.some_replicas();
        let world = &mut self.world;
        match fault {
            Fault::PowerCut if may_lose || !world.has_cached_writes() => world.cut_power(victim),
            Fault::PowerCutAll if self.reckless || !world.has_cached_writes() => {
                world.brokers().for_each(|id| world.cut_power(id));
            }
            Fault::Wipe if may_lose => world.wipe(victim),
            Fault::Kill | Fault::PowerCut | Fault::Wipe => world.kill(victim),
            Fault::KillAll | Fault::PowerCutAll => world.brokers().for_each(|id| world.kill(id)),
            Fault::Stop => world.stop(victim),
            Fault::Pause => world.pause(victim),
            Fault::StallDisk => world.stall_disk(victim),
            Fault::Isolate => world.isolate(victim),
            Fault::CutLink if victim != other => world.cut_link(victim, other),
            Fault::CutLink => {}
            Fault::HoldRequests => world.hold(move |sent| {
                sent.from == victim
                    && matches!(
                        sent.message,
                        Message::Request(evenkeel_metadata::Request::AlterPartitions { .. })
                    )
            }),
            Fault::HoldMetadata => world.hold(move |sent| {
                sent.to == victim && matches!(sent.message, Message::Metadata { .. })
            }),
            Fault::HoldReplication => world.hold(move |sent| {
                sent.to == anyone
                    && matches!(sent.message, Message::Answer(..) | Message::Position(..))
            }),
            Fault::HoldTransactions => self.delay_transactions()?,
            Fault::NewController => world.elect_controller(),
            Fault::Move => world.reassign(partition, Some(target)),
            Fault::Cancel => world.reassign(partition, None),
            Fault::Elect if self.reckless && placement.leader.is_none() => {
                world.elect(partition, Election::Unclean)
            }
            Fault::Elect => world.elect(partition, Election::Preferred),
            Fault::DeleteRecords => world.delete_records(partition, self.rng.random_range(0..200)),
            Fault::RecreateTopic => world.delete_topic(partition.topic),
        }
        Ok(())
    }

    fn mend(&mut self) {
        match self.rng.random_range(0..10) {
            0 => self.world.mend_links(),
            1 => self.world.release(),
            2 => self.world.stop_holding(),
            _ => {
                let id = self.rng.random_range(self.world.brokers());
                self.world.resume(id);
                self.world.start(id);
            }
        }
    }
}
