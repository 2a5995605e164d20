//! What travels over the simulated network.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use evenkeel_metadata::{BrokerId, LogAnswer, LogQuery, PartitionId, Request};
use evenkeel_replication::{Acks, Answer, Follower, Position};

use crate::transactions::Talk;

/// The sender of what clients send.
pub(crate) const CLIENT: BrokerId = -1;

/// A message, and its way.
#[derive(Clone, Debug)]
pub struct Envelope {
    /// The sending broker, or -1 for a client.
    pub from: BrokerId,
    /// The receiving broker.
    pub to: BrokerId,
    /// What is sent.
    pub message: Message,
}

/// What brokers and clients say.
#[derive(Clone, Debug)]
pub enum Message {
    /// The sender leads Raft in this term, and the metadata is committed up to this version.
    Metadata { term: u64, version: u64 },
    /// To the controller. Its effect shows in the metadata, so it needs no reply.
    Request(Request),
    /// From the controller, for an election.
    LogQuery(LogQuery),
    /// The answer to that.
    LogAnswer(LogAnswer),
    /// The sender's host refused a connection that was meant for this broker epoch.
    Refused(i64),
    /// From a follower to its leader.
    Position(PartitionId, Follower, Position),
    /// From a leader to a follower, with records.
    Answer(PartitionId, Answer, Records),
    /// From a producer.
    Produce(Write),
    /// Between transactional producers, their coordinator and leaders.
    Transaction(Talk),
}

/// Batches, which a trace shows by their size.
#[derive(Clone)]
pub struct Records(pub(crate) Vec<u8>);

impl std::fmt::Debug for Records {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// One batch of a producer. Each record's value is its [`Value`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub(crate) partition: PartitionId,
    pub(crate) first: Value,
    pub(crate) count: i32,
    /// Writes with `acks=all` are idempotent, and the others are not.
    pub(crate) acks: Acks,
}

/// What a record says: who wrote it, and as which in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Value {
    pub producer: i32,
    pub sequence: i32,
}

impl Write {
    pub(crate) fn values(self) -> impl Iterator<Item = Value> {
        (0..self.count).map(move |n| Value { sequence: self.first.sequence + n, ..self.first })
    }
}

impl Value {
    /// Stands for a record that has a key: a transaction's, a marker or the coordinator's.
    pub fn digest(producer_id: i64, key: &[u8], value: Option<&[u8]>) -> Self {
        let hash =
            BuildHasherDefault::<DefaultHasher>::default().hash_one((producer_id, key, value));
        Self { producer: i32::MIN, sequence: hash as i32 }
    }

    pub fn encode(self) -> [u8; 8] {
        (i64::from(self.producer) << 32 | i64::from(self.sequence)).to_be_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let both = i64::from_be_bytes(bytes.try_into().ok()?);
        Some(Self { producer: (both >> 32) as i32, sequence: both as i32 })
    }
}
