//! A cluster in which a scenario can do as it likes with four brokers, and keep its controller.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use evenkeel_peer::Channel;
use tokio::task::JoinHandle;

use crate::client::{Client, Placement, TopicPartition, View, rest};
use crate::faults::block_both_ways;
use crate::history::log_end;
use crate::network::{HostId, traffic};
use crate::topics::Topic;
use crate::workloads::operator::Operator;
use crate::workloads::writers::{Producer, write_once};
use crate::world::{Layout, World};

pub const A: HostId = 0;
pub const B: HostId = 1;
pub const C: HostId = 2;
pub const D: HostId = 3;
/// With the next two it is a majority of the voters. They hold no replica.
pub const CONTROLLER: HostId = 4;
const BROKERS: HostId = 7;
pub const ORDERS: TopicPartition = TopicPartition("orders", 0);
const CATALOG: TopicPartition = TopicPartition("__remote_segments", 0);
/// Long enough for every message that can arrive to do so, and too short for any timeout.
pub const MOMENT_MS: u64 = 200;

pub struct Stage {
    pub world: World,
    /// The brokers that are asked for metadata.
    informants: std::ops::Range<HostId>,
}

impl Deref for Stage {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Stage {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Stage {
    /// With [`ORDERS`] on A, B and C, and a minimum ISR of 2.
    pub fn new() -> Self {
        Self::with(&Topic::on("orders", &[A, B, C]), &[])
    }

    pub fn with(topic: &Topic, config: &[(&str, &str)]) -> Self {
        Self::build(BROKERS, CONTROLLER, topic, config, false)
    }

    /// With an object store, and the catalog on the controller and its companions. Unless `config` says
    /// otherwise, records are uploaded within half a second, and then leave the disks.
    pub fn tiered(topic: &Topic, config: &[(&str, &str)]) -> Self {
        let quick = [("remote.upload.interval.ms", "500"), ("log.local.retention.ms", "0")];
        let mut stage = Self::build(BROKERS, CONTROLLER, topic, &[&quick, config].concat(), true);
        stage.until_seen_by(CONTROLLER, "tiering has begun", |view| view.of(CATALOG).is_some());
        stage.move_to(CATALOG, &[CONTROLLER, CONTROLLER + 1, CONTROLLER + 2]);
        stage
    }

    /// Only A, B and C, which are the voters too. A is the controller.
    pub fn of_three(topic: &Topic, config: &[(&str, &str)]) -> Self {
        Self::build(3, A, topic, config, false)
    }

    fn build(
        brokers: HostId,
        controller: HostId,
        topic: &Topic,
        config: &[(&str, &str)],
        is_tiered: bool,
    ) -> Self {
        let mut world = World::new(Layout {
            racks: vec![None; brokers as usize],
            first_brokers: (controller..brokers).collect(),
            config: config
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string()))
                .collect(),
            step_ms: 2,
            is_tiered,
        });
        world.settle();
        world.create(topic);
        world.settle();
        Self { world, informants: controller..brokers }
    }

    /// A client that asks only the controller's companions for metadata.
    pub fn client(&self) -> Client {
        Client::new(self.informants.clone(), self.history.clone())
    }

    pub fn ask<T: 'static>(
        &mut self,
        what: &str,
        work: impl AsyncFnOnce(Client) -> T + 'static,
    ) -> T {
        let client = self.client();
        let task = self.spawn(async move { work(client).await });
        self.join(what, task)
    }

    /// Writes records one by one with `acks=all`, and waits for each answer.
    pub fn commit(&mut self, records: usize) {
        self.ask("writes are acknowledged", async move |client| {
            let mut producer = Producer::new(client, ORDERS).await;
            for _ in 0..records {
                producer.write(&producer.new_records(1)).await;
            }
        });
    }

    /// Commits records that B and C hold, but whose high watermark they don't hear of until
    /// [`Self::heal`].
    pub fn commit_unannounced(&mut self, records: usize, followers: &[HostId]) {
        let end = self.log_end(A) + records as i64;
        let client = self.client();
        let writing = self.spawn(async move {
            let mut producer = Producer::new(client, ORDERS).await;
            producer.write(&producer.new_records(records)).await;
        });
        followers.iter().for_each(|&it| self.machine(it).set_sync_ms(None));
        self.run_until("the followers have the records", |world| {
            followers.iter().all(|&it| log_end(&world.machine(it).disk, ORDERS) == Some(end))
        });
        self.starve(followers);
        followers.iter().for_each(|&it| self.machine(it).repair());
        self.join("the write is acknowledged", writing);
    }

    /// Sends one record to `broker` with `acks=all`, once. The task says if it was acknowledged.
    pub fn attempt(&mut self, broker: HostId) -> JoinHandle<bool> {
        let mut client = self.client();
        client.timeout = Duration::from_secs(60);
        let attempt = self.spawn(async move { write_once(&mut client, broker, ORDERS, -1).await });
        self.run_for(MOMENT_MS);
        attempt
    }

    /// Writes to `broker` with `acks=1`.
    pub fn scribble(&mut self, broker: HostId, records: usize) {
        self.ask("writes with acks=1 are acknowledged", async move |mut client| {
            for _ in 0..records {
                assert!(write_once(&mut client, broker, ORDERS, 1).await, "broker {broker} leads");
            }
        });
        self.run_for(MOMENT_MS);
    }

    /// Stops all copying to these brokers, until [`Self::heal`].
    pub fn starve(&self, brokers: &[HostId]) {
        for &broker in brokers {
            self.network().block(traffic().to(broker).on(Channel::Replication).responses());
        }
    }

    /// Cuts a broker off from all others. Clients still reach it.
    pub fn isolate(&self, broker: HostId) {
        block_both_ways(self, broker, self.brokers());
    }

    pub fn heal(&self) {
        self.network().heal();
    }

    pub fn kill(&mut self, broker: HostId) {
        self.machine(broker).kill();
    }

    /// SIGTERM, and the wait for its end.
    pub fn stop(&mut self, broker: HostId) {
        self.machine(broker).stop();
        self.run_until("a broker stops", |world| !world.machine(broker).is_running());
    }

    /// Where a broker's log of [`ORDERS`] ends; 0 if it has no folder.
    pub fn log_end(&mut self, broker: HostId) -> i64 {
        log_end(&self.machine(broker).disk, ORDERS).unwrap_or(0)
    }

    /// Runs until `broker`'s metadata passes a test.
    pub fn until_seen_by(
        &mut self,
        broker: HostId,
        what: &str,
        test: impl Fn(&View) -> bool + 'static,
    ) -> View {
        self.ask(what, async move |mut client| {
            loop {
                match client.view_of(broker).await.filter(&test) {
                    Some(view) => return view,
                    None => rest(10..11).await,
                }
            }
        })
    }

    /// Runs until the controller's placement of [`ORDERS`] passes a test.
    pub fn until(&mut self, what: &str, test: impl Fn(&Placement) -> bool + 'static) -> Placement {
        let view = self.until_seen_by(self.informants.start, what, move |view| {
            view.of(ORDERS).is_some_and(&test)
        });
        view.of(ORDERS).cloned().expect("it passed the test")
    }

    pub fn placement(&mut self) -> Placement {
        self.until("the controller answers", |_| true)
    }

    pub fn until_led_by(&mut self, leader: HostId) {
        self.until(&format!("broker {leader} leads"), move |it| it.leader == Some(leader));
        self.run_for(MOMENT_MS / 2);
    }

    pub fn until_isr(&mut self, isr: &'static [HostId]) {
        self.until(&format!("the ISR is {isr:?}"), move |it| it.isr == isr);
        self.run_for(MOMENT_MS / 2);
    }

    /// Has the operator's plan loop move a partition. The task ends when the plan is ready.
    pub fn begin_move(&mut self, partition: TopicPartition, replicas: &[HostId]) -> JoinHandle<()> {
        let mut operator = Operator::new(self.client());
        operator.place(partition, replicas.to_vec());
        self.spawn(async move { operator.finish().await })
    }

    pub fn move_to(&mut self, partition: TopicPartition, replicas: &[HostId]) {
        let moving = self.begin_move(partition, replicas);
        self.join("a plan is ready", moving);
    }

    /// Sends AlterPartitionReassignments for [`ORDERS`] as a person would, whoever is down. `None`
    /// cancels. Returns whether the controller agreed.
    pub fn reassign(&mut self, replicas: Option<&[HostId]>) -> bool {
        let replicas = replicas.map(<[_]>::to_vec);
        self.ask("a reassignment is answered", async move |mut client| {
            client.reassign(ORDERS, replicas).await
        })
    }

    /// Ends all faults, audits the cluster, and expects this many records in [`ORDERS`].
    pub fn end_with(mut self, records: i64) -> World {
        self.end_faults();
        self.audit();
        let leader = self.placement().leader.expect("the audit has found a leader");
        assert_eq!(self.log_end(leader), records, "the number of records at the end");
        self.world
    }
}
