//! The faults of a random run.

use evenkeel_peer::Channel;
use evenkeel_sim_disk::MemoryDisk;
use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand_chacha::ChaCha8Rng;

use crate::history::damage_a_batch;
use crate::machine::DISK_BYTES;
use crate::network::{CLIENTS, HostId, Route, traffic};
use crate::store::STORE_FAULTS;
use crate::trace;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    KillAll,
    Stop,
    Pause,
    PowerCut,
    PowerCutAll,
    /// The disk stops in the middle of some work, and the power goes a moment later.
    PowerCutMidWrite,
    Isolate,
    /// Cuts a broker off from the others, while clients still reach it.
    IsolateFromBrokers,
    Split,
    BlockOneWay,
    BlockChannel,
    /// Stalls open connections, so that their messages arrive after their retries.
    Delay,
    Reset,
    /// Every change fails, and the cache keeps what it had.
    DiskErrors,
    /// Syncs fail, and the cache then takes their pages for written.
    SyncErrors,
    DiskFull,
    DiskHangs,
    DiskSlow,
    ClockStep,
    /// One broker's requests to the object store go wrong, or all brokers'.
    Store,
    /// This and the next lose synced records, so at most one comes between two audits.
    Wipe,
    Rot,
}

use Fault::*;

pub const FAULTS: &[Fault] = &[
    Kill,
    KillAll,
    Stop,
    Pause,
    PowerCut,
    PowerCutAll,
    PowerCutMidWrite,
    Isolate,
    IsolateFromBrokers,
    Split,
    BlockOneWay,
    BlockChannel,
    Delay,
    Reset,
    DiskErrors,
    SyncErrors,
    DiskFull,
    DiskHangs,
    DiskSlow,
    ClockStep,
    Wipe,
    Rot,
];
const CHANNELS: [Channel; 5] = [
    Channel::Raft,
    Channel::Control,
    Channel::Replication,
    Channel::Transactions,
    Channel::Tiering,
];
const MOST_SKEW_MS: i64 = 1500;

/// Strikes a world, and keeps its history told of what the promises no longer cover.
pub struct Nemesis {
    pub random: ChaCha8Rng,
    /// Whether every partition has a copy to spare.
    pub may_lose_a_disk: bool,
    /// How many brokers have lost their page cache since the last audit.
    pub lost_caches: usize,
}

impl Nemesis {
    pub fn strike(&mut self, world: &mut World, fault: Fault) {
        let (victim, other) = (self.broker(world), self.broker(world));
        trace::note(format_args!("fault: {fault:?}, of broker {victim} (and {other})"));
        match fault {
            Kill => world.machine(victim).kill(),
            KillAll => world.brokers().for_each(|broker| world.machine(broker).kill()),
            Stop => world.machine(victim).stop(),
            Pause => world.machine(victim).set_paused(true),
            PowerCut => self.cut_power(world, victim),
            PowerCutAll => world.brokers().for_each(|broker| self.cut_power(world, broker)),
            PowerCutMidWrite => {
                world.machine(victim).may_fail = true;
                world.machine(victim).disk.fail_from(self.random.random_range(0..40));
                world.run_for(self.random.random_range(20..300));
                self.cut_power(world, victim);
            }
            Isolate => block_both_ways(world, victim, world.brokers().chain([CLIENTS])),
            IsolateFromBrokers => block_both_ways(world, victim, world.brokers()),
            Split => {
                let others = || world.brokers().filter(|&it| it != victim && it != other);
                [victim, other].into_iter().for_each(|it| block_both_ways(world, it, others()));
            }
            BlockOneWay => world.network().block(self.route(victim, other)),
            BlockChannel => {
                let channel = *CHANNELS.choose(&mut self.random).expect("there are some");
                world.network().block(self.route(victim, other).on(channel));
            }
            Delay => world.network().detain(self.route(victim, other)),
            Reset => world.network().reset(self.route(victim, other)),
            SyncErrors => {
                world.machine(victim).may_fail = true;
                world.machine(victim).disk.fail_syncs();
            }
            DiskErrors => {
                world.machine(victim).may_fail = true;
                world.machine(victim).disk.fail_device_from(self.random.random_range(0..10));
            }
            DiskFull => {
                let free_bytes =
                    [0, 300, DISK_BYTES / 30, DISK_BYTES / 14].choose(&mut self.random).copied();
                world.machine(victim).may_fail = true;
                world.machine(victim).disk.fill(free_bytes);
            }
            DiskHangs => world.machine(victim).set_sync_ms(None),
            DiskSlow => world.machine(victim).set_sync_ms(Some(self.random.random_range(20..400))),
            ClockStep => {
                world.history.borrow_mut().most_skew_ms = MOST_SKEW_MS;
                world
                    .machine(victim)
                    .hardware
                    .skew_ms
                    .set(self.random.random_range(-MOST_SKEW_MS..=MOST_SKEW_MS));
            }
            Store => {
                let fault = *STORE_FAULTS.choose(&mut self.random).expect("there are some");
                trace::note(format_args!("the store {fault:?}"));
                let victims =
                    if self.random.random() { world.brokers() } else { victim..victim + 1 };
                victims.for_each(|broker| world.bucket.set_fault(broker, fault));
            }
            Wipe if self.spend_a_disk(world) => {
                world.machine(victim).replace_disk(&MemoryDisk::new())
            }
            Rot if self.spend_a_disk(world) => {
                let partition =
                    world.history.borrow().ledgers.keys().copied().choose(&mut self.random);
                if let Some(partition) = partition {
                    damage_a_batch(&world.machine(victim).disk, partition);
                    world.history.borrow_mut().ledger(partition).has_rotted = true;
                }
            }
            Wipe | Rot => {}
        }
    }

    /// Ends some of the faults so far.
    pub fn relent(&mut self, world: &mut World) {
        if self.random.random_ratio(1, 2) {
            trace::note("the network heals");
            world.network().heal();
        }
        for broker in world.brokers() {
            if self.random.random_ratio(2, 3) {
                world.repair(broker);
                world.start(broker);
            }
        }
    }

    /// Whether a disk may lose synced records now. If so, the history expects it.
    pub fn spend_a_disk(&mut self, world: &World) -> bool {
        let may = self.may_lose_a_disk && world.history.borrow().lost_disks == 0;
        if may {
            world.history.borrow_mut().lost_disks = 1;
            self.lose_cache(world);
        }
        may
    }

    fn cut_power(&mut self, world: &mut World, broker: HostId) {
        self.lose_cache(world);
        world.machine(broker).cut_power();
    }

    /// `write.caching` survives fewer such losses than the minimum ISR, which is two.
    fn lose_cache(&mut self, world: &World) {
        self.lost_caches += 1;
        for ledger in world.history.borrow_mut().ledgers.values_mut() {
            ledger.is_excused |= ledger.promise.durable_copies == 0 && self.lost_caches > 1;
        }
    }

    fn broker(&mut self, world: &World) -> HostId {
        self.random.random_range(world.brokers())
    }

    fn route(&mut self, victim: HostId, other: HostId) -> Route {
        let routes = [
            traffic().from(victim),
            traffic().to(victim),
            traffic().from(victim).to(other),
            traffic().from(victim).requests(),
            traffic().to(victim).requests(),
            traffic().from(victim).responses(),
        ];
        *routes.choose(&mut self.random).expect("there are some")
    }
}

pub fn block_both_ways(world: &World, one: HostId, others: impl Iterator<Item = HostId>) {
    for other in others {
        world.network().block(traffic().from(one).to(other));
        world.network().block(traffic().from(other).to(one));
    }
}
