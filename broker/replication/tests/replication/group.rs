#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::sync::Arc;

use evenkeel_log::batch::batches;
use evenkeel_log::{BatchBuilder, Compression, Log, LogConfig};
use evenkeel_metadata::{
    Address, BrokerId, BrokerInfo, ClusterState, Entry, MetadataRecord, Partition, PartitionChange,
    PartitionId, Registration,
};
use evenkeel_replication::{
    Acks, Follower, Isolation, Now, PendingWrite, Position, Replica, Served, WriteError,
};
use evenkeel_sim_disk::MemoryDisk;

pub const MAX_LAG_MS: u64 = 30_000;
pub const BROKER_EPOCH: i64 = 1;

pub struct Group {
    pub replicas: Vec<Replica>,
    pub disks: Vec<Arc<MemoryDisk>>,
    pub placement: Partition,
    pub cluster: ClusterState,
    pub now: Now,
    /// These brokers sync only when a test says so.
    pub slow_disks: Vec<BrokerId>,
}

impl Group {
    /// Broker 0 leads, all three are in sync, and the minimum ISR is 2.
    pub fn new() -> Self {
        Self::with_config(LogConfig::default())
    }

    pub fn with_config(config: LogConfig) -> Self {
        let disks: Vec<_> = (0..3).map(|_| Arc::new(MemoryDisk::new())).collect();
        let replica = |id: BrokerId| {
            let log =
                Log::open(disks[id as usize].clone(), Path::new("/t-0"), [1; 16], config, true);
            Replica::new(id, log.unwrap(), 0, MAX_LAG_MS)
        };
        let placement = Partition {
            replicas: vec![0, 1, 2],
            isr: vec![0, 1, 2],
            leader: Some(0),
            min_isr: 2,
            ..Partition::default()
        };
        let mut group = Self {
            replicas: (0..3).map(replica).collect(),
            disks,
            placement,
            cluster: ClusterState::default(),
            now: Now::default(),
            slow_disks: Vec::new(),
        };
        (0..3).for_each(|id| group.register(id, BROKER_EPOCH));
        group.change(|_| {});
        group
    }

    pub fn register(&mut self, id: BrokerId, epoch: i64) {
        let registration = Registration {
            id,
            disk: Default::default(),
            incarnation: Default::default(),
            rack: None,
            client_address: Address { host: "localhost".into(), port: 1 },
            external_address: None,
            internal_address: None,
            format_level: 1,
            clean_since: None,
        };
        let broker = BrokerInfo { registration, epoch, fenced: false, stopping: false };
        let entry = Entry {
            base_version: self.cluster.version(),
            records: vec![MetadataRecord::Broker(Box::new(broker))],
        };
        self.cluster.apply(&entry).unwrap();
    }

    /// Commits a change, and tells every replica.
    pub fn change(&mut self, change: impl FnOnce(&mut Partition)) {
        change(&mut self.placement);
        self.placement.partition_epoch += 1;
        for replica in &mut self.replicas {
            replica.place(&self.placement, self.now);
        }
    }

    pub fn elect(&mut self, leader: BrokerId) {
        self.change(|p| {
            (p.leader, p.leader_epoch, p.successor) = (Some(leader), p.leader_epoch + 1, None)
        });
    }

    pub fn at(&mut self, id: BrokerId) -> &mut Replica {
        &mut self.replicas[id as usize]
    }

    pub fn leader(&mut self) -> &mut Replica {
        self.at(self.placement.leader.unwrap())
    }

    pub fn try_write(&mut self, value: &str, acks: Acks) -> Result<PendingWrite, WriteError> {
        let mut batch = BatchBuilder::new(Compression::None);
        batch.push(0, None, Some(value.as_bytes()));
        let now = self.now;
        let written = self.leader().write(&batch.finish(), acks, now);
        self.sync_quick_disks();
        written
    }

    pub fn sync(&mut self, id: BrokerId) {
        if let Some(job) = self.at(id).with_log(Log::flush_job) {
            self.at(id).with_log(|log| log.finish_flush(job.run())).unwrap();
        }
    }

    fn sync_quick_disks(&mut self) {
        for id in 0..self.replicas.len() as BrokerId {
            if !self.slow_disks.contains(&id) && self.at(id).wants_flush() {
                self.sync(id);
            }
        }
    }

    /// Writes `count` batches of one record with acks=all, and returns the last.
    pub fn write(&mut self, count: usize, value: &str) -> PendingWrite {
        let tickets: Vec<_> =
            (0..count).map(|_| self.try_write(value, Acks::All).unwrap()).collect();
        tickets[count - 1]
    }

    pub fn acknowledge(&mut self, id: BrokerId, position: &Position) -> bool {
        let now = self.now;
        self.leader().acknowledge(Follower { id, broker_epoch: BROKER_EPOCH }, position, now)
    }

    /// Sends a follower's position, and returns the answer without delivering it.
    pub fn ask(&mut self, id: BrokerId, max_bytes: usize) -> Served {
        self.sync_quick_disks();
        let position = self.at(id).position().unwrap();
        assert!(self.acknowledge(id, &position));
        let (cluster, now) = (self.cluster.clone(), self.now);
        let follower = Follower { id, broker_epoch: BROKER_EPOCH };
        self.leader().serve(follower, &position, max_bytes, &cluster, now).unwrap().unwrap()
    }

    pub fn deliver(&mut self, id: BrokerId, served: &Served) {
        let records = served.records.as_ref().map_or(Vec::new(), |slice| slice.to_vec().unwrap());
        let now = self.now;
        self.at(id).accept(&served.answer, &records, now).unwrap();
    }

    pub fn pull(&mut self, id: BrokerId, max_bytes: usize) {
        let served = self.ask(id, max_bytes);
        self.deliver(id, &served);
    }

    /// Copies batch by batch up to `log_end`, and tells the leader.
    pub fn copy_to(&mut self, id: BrokerId, log_end: i64) {
        while self.at(id).log().end_offset() < log_end {
            self.pull(id, 1);
        }
        self.pull(id, 0);
    }

    /// Enough rounds to cut off any tail in these tests, and copy everything.
    pub fn catch_up(&mut self, id: BrokerId) {
        (0..16).for_each(|_| self.pull(id, usize::MAX));
    }

    /// Polls the leader, if it has asked to be polled by now.
    pub fn poll(&mut self) -> Option<PartitionChange> {
        let (cluster, now) = (self.cluster.clone(), self.now);
        self.leader().next_poll_ms().filter(|&at_ms| at_ms <= now.monotonic_ms)?;
        let id = PartitionId { topic: Default::default(), index: 0 };
        self.leader().poll(id, &cluster, now).map(|alter| alter.change)
    }

    pub fn proposed_isr(&mut self) -> Option<Vec<BrokerId>> {
        match self.poll()? {
            PartitionChange::Isr(members) => Some(members.iter().map(|(id, _)| *id).collect()),
            other => panic!("expected a new ISR, got {other:?}"),
        }
    }

    pub fn wait(&mut self, ms: u64) {
        self.now.monotonic_ms += ms;
    }

    /// The offsets that a consumer gets from the leader.
    pub fn consumable(&mut self) -> Vec<i64> {
        let consumed = self.leader().consume(0, Isolation::Uncommitted, usize::MAX, true).unwrap();
        let bytes = consumed.records.map_or(Vec::new(), |slice| slice.to_vec().unwrap());
        batches(&bytes).map(|batch| batch.unwrap().header.base_offset()).collect()
    }

    /// A replica's whole log.
    pub fn bytes(&mut self, id: BrokerId) -> Vec<u8> {
        let slice = self
            .at(id)
            .with_log(|log| log.read(log.start_offset(), log.end_offset(), usize::MAX, true));
        slice.unwrap().map_or(Vec::new(), |slice| slice.to_vec().unwrap())
    }
}
