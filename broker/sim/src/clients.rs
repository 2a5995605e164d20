//! Producers. Those with `acks=all` are idempotent, and send a batch again until it is acknowledged.

use std::collections::BTreeMap;

use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_replication::Acks;
use rand::Rng;

use crate::message::{CLIENT, Envelope, Message, Value, Write};
use crate::world::World;

/// The producer number of writes that are sent once, with `acks=1`.
const CARELESS: i32 = -1;
const RETRY_MS: u64 = 400;

#[derive(Default)]
pub(crate) struct Clients {
    next_sequence: BTreeMap<(PartitionId, i32), i32>,
    /// By partition and producer: the batch that awaits its answer, and when it was last sent.
    unanswered: BTreeMap<(PartitionId, i32), (Write, u64)>,
    /// How many records were acknowledged, with `acks=all` and with `acks=1`.
    pub acknowledged: (u64, u64),
}

impl Clients {
    fn next(&mut self, partition: PartitionId, producer: i32, count: i32, acks: Acks) -> Write {
        let next = self.next_sequence.entry((partition, producer)).or_default();
        let first = Value { producer, sequence: *next };
        *next += count;
        Write { partition, first, count, acks }
    }

    pub fn note_acknowledged(&mut self, write: Write) {
        let key = (write.partition, write.first.producer);
        if write.acks == Acks::Leader {
            self.acknowledged.1 += write.count as u64;
        } else if self.unanswered.get(&key).is_some_and(|(awaited, _)| *awaited == write) {
            self.unanswered.remove(&key);
            self.acknowledged.0 += write.count as u64;
        }
    }

    /// Whether anything has been written outside transactions.
    pub fn have_written(&self) -> bool {
        !self.next_sequence.is_empty()
    }

    /// Whether a write to this partition awaits its answer.
    pub fn waits_on(&self, partition: PartitionId) -> bool {
        self.unanswered.keys().any(|(id, _)| *id == partition)
    }

    /// Ends the retries of all producers but one. After a loss, their sequence numbers have a gap.
    pub fn give_up(&mut self, partition: PartitionId, except: u16) {
        self.unanswered
            .retain(|&(id, producer), _| id != partition || producer == i32::from(except));
    }
}

impl World {
    /// Has an idempotent producer write a batch with `acks=all`, unless its last is unanswered.
    pub fn produce(&mut self, partition: PartitionId, producer: u16, records: u8) {
        if !self.clients.unanswered.contains_key(&(partition, producer.into())) {
            let write = self.clients.next(partition, producer.into(), records.into(), Acks::All);
            self.send_to_a_leader(write);
        }
    }

    /// Sends a batch to one broker with `acks=1`, and never again.
    pub fn produce_carelessly(&mut self, partition: PartitionId, to: BrokerId, records: u8) {
        let write = self.clients.next(partition, CARELESS, records.into(), Acks::Leader);
        self.send(Envelope { from: CLIENT, to, message: Message::Produce(write) });
    }

    /// How many records producers were told are safe with `acks=all`, and written with `acks=1`.
    pub fn acknowledged(&self) -> (u64, u64) {
        self.clients.acknowledged
    }

    pub(crate) fn retry_writes(&mut self) {
        let cluster = self.quorum.committed();
        self.clients.unanswered.retain(|(id, _), _| cluster.partition(*id).is_some());
        let overdue = self
            .clients
            .unanswered
            .values()
            .filter(|(_, sent_ms)| sent_ms + RETRY_MS <= self.now_ms);
        for write in Vec::from_iter(overdue.map(|(write, _)| *write)) {
            self.send_to_a_leader(write);
        }
    }

    /// The leader as some broker's metadata has it, which may be out of date.
    pub(crate) fn believed_leader(&mut self, partition: PartitionId) -> Option<BrokerId> {
        let asked = self.rng.random_range(self.brokers());
        let cluster =
            self.process(asked).map_or(self.quorum.committed(), |process| &process.cluster);
        cluster.partition(partition)?.leader
    }

    fn send_to_a_leader(&mut self, write: Write) {
        self.clients
            .unanswered
            .insert((write.partition, write.first.producer), (write, self.now_ms));
        if let Some(to) = self.believed_leader(write.partition) {
            self.send(Envelope { from: CLIENT, to, message: Message::Produce(write) });
        }
    }
}
