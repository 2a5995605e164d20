//! The controller with a Raft that commits at once, and brokers that do as each test says.

mod access;
mod brokers;
mod configs;
mod disks;
mod elections;
mod format;
mod leaders;
mod losses;
mod moves;
mod properties;
mod tiering;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use uuid::Uuid;

use crate::*;

/// The first partition of the first topic that a test creates.
const P: PartitionId = PartitionId { topic: Uuid::from_u128(1), index: 0 };

const TICK: Duration = Duration::from_millis(50);

type Outcome = Result<(), ResponseError>;

struct Cluster {
    controller: Controller,
    /// What has been committed.
    state: ClusterState,
    fixed: StaticConfig,
    now: Instant,
    /// The brokers that send heartbeats and answer queries.
    running: BTreeSet<BrokerId>,
    /// Running brokers that leave queries unanswered.
    slow: BTreeSet<BrokerId>,
    /// What each broker reports for every partition. Absent means an empty log.
    logs: BTreeMap<BrokerId, LogReport>,
    replies: BTreeMap<RequestId, Reply>,
    queries: Vec<(BrokerId, LogQuery)>,
    probes: Vec<BrokerId>,
    notices: Vec<Notice>,
    serial: u64,
}

impl Cluster {
    fn new(brokers: i32) -> Self {
        Self::with(brokers, &[])
    }

    fn with(brokers: i32, settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::bootstrapped(brokers, settings);
        (0..brokers).for_each(|id| cluster.start(id));
        cluster
    }

    /// A cluster whose initial voters have yet to register.
    fn bootstrapped(brokers: i32, settings: &[(&str, &str)]) -> Self {
        let (state, now) = (ClusterState::default(), Instant::now());
        let fixed = StaticConfig::new(settings.iter().copied()).unwrap();
        let mut cluster = Self {
            controller: Controller::new(0, state.clone(), fixed.clone(), now),
            state,
            fixed,
            now,
            running: <_>::default(),
            slow: <_>::default(),
            logs: <_>::default(),
            replies: <_>::default(),
            queries: <_>::default(),
            probes: <_>::default(),
            notices: <_>::default(),
            serial: 0,
        };
        cluster.ask(Request::Bootstrap {
            cluster_id: "c".into(),
            initial_voters: (0..brokers).collect(),
        });
        cluster
    }

    /// A cluster with one topic, `t`, of one partition, [`P`].
    fn with_partition(brokers: i32, replicas: &[BrokerId]) -> Self {
        let mut cluster = Self::new(brokers);
        cluster
            .create(NewTopic { assignments: vec![(0, replicas.to_vec())], ..topic("t") })
            .unwrap();
        cluster
    }

    fn pump(&mut self) {
        while let Some(output) = self.controller.poll() {
            match output {
                Output::Propose(entry) => {
                    self.state.apply(&Entry::decode(&entry.encode()).unwrap()).unwrap();
                    self.controller.handle_committed(self.now);
                }
                Output::Reply { request_id, reply, version } => {
                    assert!(version <= self.state.version());
                    self.replies.insert(request_id, reply);
                }
                Output::QueryLogs { broker, query } => self.answer(broker, query),
                Output::Probe { broker, .. } => self.probes.push(broker),
                Output::Notice(notice) => self.notices.push(notice),
            }
        }
    }

    fn answer(&mut self, broker: BrokerId, query: LogQuery) {
        assert!(query.at_least_version <= self.state.version());
        if self.running.contains(&broker) && !self.slow.contains(&broker) {
            let empty = LogReport { last_epoch: -1, log_end: 0 };
            let log = self.logs.get(&broker).copied().unwrap_or(empty);
            let answer = LogAnswer {
                broker_epoch: self.state.broker(broker).map_or(0, |it| it.epoch),
                at_least_version: query.at_least_version,
                reports: query.partitions.iter().map(|&id| (id, log)).collect(),
            };
            self.controller.handle_log_answer(broker, answer, self.now);
        }
        self.queries.push((broker, query));
    }

    fn send(&mut self, request: Request) -> RequestId {
        self.serial += 1;
        self.controller.handle_request(self.serial, request, self.now);
        self.pump();
        self.serial
    }

    fn ask(&mut self, request: Request) -> Reply {
        let request_id = self.send(request);
        self.replies.remove(&request_id).expect("the request is answered at once")
    }

    /// Asks for something that is one item, or none.
    fn ask_one(&mut self, request: Request) -> Outcome {
        match self.ask(request) {
            Reply::Done => Ok(()),
            Reply::Refused(refusal) => Err(refusal.error),
            Reply::Each(mut all) => all.remove(0).map_err(|refusal| refusal.error),
            Reply::Created(mut all) => all.remove(0).map(drop).map_err(|refusal| refusal.error),
            other => panic!("{other:?}"),
        }
    }

    fn pass(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.now < end {
            self.now += TICK;
            for id in self.running.clone() {
                self.heartbeat(id).unwrap();
            }
            self.controller.handle_tick(self.now);
            self.pump();
        }
    }

    fn fail_over(&mut self) {
        let state = ClusterState::decode(&self.state.encode()).unwrap();
        self.controller = Controller::new(0, state, self.fixed.clone(), self.now);
        self.pump();
    }

    fn epoch(&self, id: BrokerId) -> BrokerEpoch {
        self.state.broker(id).unwrap().epoch
    }

    fn heartbeat(&mut self, broker: BrokerId) -> Outcome {
        let (broker_epoch, applied_version) = (self.epoch(broker), self.state.version());
        self.ask_one(Request::Heartbeat { broker, broker_epoch, applied_version })
    }

    /// A new process on the broker's disk, with no mark of a clean shutdown.
    fn process(&mut self, id: BrokerId) -> Registration {
        self.serial += 1;
        let address = |port| Address { host: format!("broker-{id}"), port };
        Registration {
            id,
            disk: self
                .state
                .broker(id)
                .map_or(Uuid::from_u128(id as u128), |it| it.registration.disk),
            incarnation: Uuid::from_u128(self.serial.into()),
            rack: None,
            client_address: address(9092),
            external_address: None,
            internal_address: Some(address(9093)),
            format_level: NEWEST_FORMAT_LEVEL,
            clean_since: None,
        }
    }

    fn run(&mut self, registration: Registration) {
        let id = registration.id;
        assert!(matches!(self.ask(Request::Register(registration)), Reply::Registered(_)));
        self.running.insert(id);
        self.heartbeat(id).unwrap();
    }

    fn start(&mut self, id: BrokerId) {
        let registration = self.process(id);
        self.run(registration);
    }

    fn start_clean(&mut self, id: BrokerId) {
        let registration = Registration { clean_since: Some(self.epoch(id)), ..self.process(id) };
        self.run(registration);
    }

    fn start_wiped(&mut self, id: BrokerId) {
        let registration = self.process(id);
        self.logs.remove(&id);
        self.run(Registration {
            disk: Uuid::from_u128(1000 + u128::from(self.serial)),
            ..registration
        });
    }

    fn kill(&mut self, id: BrokerId) {
        self.running.remove(&id);
        self.controller.handle_refused(id, self.epoch(id), self.now);
        self.pump();
    }

    fn stop(&mut self, broker: BrokerId) {
        self.ask_one(Request::Stop { broker, broker_epoch: self.epoch(broker) }).unwrap();
    }

    fn set_log_ends(&mut self, ends: &[i64]) {
        self.logs = (0..)
            .zip(ends)
            .map(|(id, &log_end)| (id, LogReport { last_epoch: 0, log_end }))
            .collect();
    }

    fn create(&mut self, topic: NewTopic) -> Outcome {
        let id =
            Uuid::from_u128(self.state.topics().map(|it| it.id.as_u128()).max().unwrap_or(0) + 1);
        let topics = vec![NewTopic { id, ..topic }];
        self.ask_one(Request::CreateTopics { topics, validate_only: false })
    }

    fn p(&self) -> &Partition {
        self.state.partition(P).unwrap()
    }

    fn placement(&self, topic: &str) -> Vec<Vec<BrokerId>> {
        let partitions = self.state.topic_named(topic).unwrap().partitions();
        partitions.map(|(_, partition)| partition.replicas.clone()).collect()
    }

    /// What the partition's leader would send now.
    fn leaders_request(&self, id: PartitionId, change: PartitionChange) -> Request {
        let Partition { leader, leader_epoch, partition_epoch, .. } =
            *self.state.partition(id).unwrap();
        let changes = vec![AlterPartition { partition: id, leader_epoch, partition_epoch, change }];
        let broker = leader.unwrap();
        Request::AlterPartitions { broker, broker_epoch: self.epoch(broker), changes }
    }

    fn isr_request(&self, id: PartitionId, isr: &[BrokerId]) -> Request {
        let members = isr.iter().map(|&id| (id, self.epoch(id))).collect();
        self.leaders_request(id, PartitionChange::Isr(members))
    }

    fn set_isr(&mut self, isr: &[BrokerId]) -> Outcome {
        self.ask_one(self.isr_request(P, isr))
    }

    fn hand_over(&mut self) {
        self.ask_one(self.leaders_request(P, PartitionChange::HandOver)).unwrap();
    }

    /// Every live replica catches up, and every leader that is asked to hands over.
    fn heal(&mut self) {
        for (id, partition) in self.state.clone().partitions().filter(|(_, it)| it.leader.is_some())
        {
            let mut isr = partition.replicas.clone();
            isr.retain(|&it| self.state.is_active(it) || partition.leader == Some(it));
            self.ask_one(self.isr_request(id, &isr)).unwrap();
            if self.state.partition(id).unwrap().successor.is_some() {
                self.ask_one(self.leaders_request(id, PartitionChange::HandOver)).unwrap();
            }
        }
        self.pass(50);
    }

    fn reassign(&mut self, target: Option<&[BrokerId]>) -> Outcome {
        let moves =
            vec![Reassignment { topic: "t".into(), index: 0, target: target.map(Vec::from) }];
        self.ask_one(Request::Reassign { moves, allow_replication_factor_change: true })
    }

    fn elect(&mut self, election: Election) -> Outcome {
        self.ask_one(Request::ElectLeaders { election, partitions: vec![P] })
    }

    fn alter(
        &mut self,
        resource: ConfigResource,
        name: &str,
        operation: ConfigOperation,
    ) -> Outcome {
        let operations = vec![(name.into(), operation)];
        let resources = vec![AlterConfig { resource, replace: false, operations }];
        self.ask_one(Request::AlterConfigs { resources, validate_only: false })
    }

    fn set(&mut self, resource: ConfigResource, name: &str, value: &str) -> Outcome {
        self.alter(resource, name, ConfigOperation::Set(value.into()))
    }

    fn cordon(&mut self, id: BrokerId) {
        self.set(ConfigResource::Broker(id), "cordoned.log.dirs", "*").unwrap();
    }
}

fn topic(name: &str) -> NewTopic {
    NewTopic::with_defaults(Uuid::nil(), name)
}

fn sized(name: &str, partitions: i32, replication_factor: i16) -> NewTopic {
    NewTopic {
        partitions: Some(partitions),
        replication_factor: Some(replication_factor),
        ..topic(name)
    }
}

fn topic_t() -> ConfigResource {
    ConfigResource::Topic("t".into())
}
