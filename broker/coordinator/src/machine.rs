//! What every coordinator has in common.

use std::convert::Infallible;

use evenkeel_metadata::ClusterState;
use evenkeel_metadata::access::{Operation, Resource, Subject};

use crate::Malformed;

/// The state that one partition of an internal topic holds.
///
/// A machine changes its state at once, and leaves the records of the change in its [`Outbox`].
/// Whoever drives it must:
///
/// 1. [`replay`](Self::replay) the whole log, see it committed, and then call [`start`](Self::start);
/// 2. after every call, append the outbox's batches in order;
/// 3. hold each answer and effect back until every batch made before it is committed;
/// 4. drop the machine if a batch can't be written or leadership is lost, since it is then ahead of
///    its log.
pub trait Machine: Send + 'static {
    /// The answer to a request that had to wait for others.
    type Reply: Send;
    /// Work for the driver, outside the machine.
    type Effect: Send;

    /// Takes in one record of the log. A tombstone has no value.
    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed>;

    /// Takes in a record that is part of a producer's transaction.
    fn replay_in_transaction(
        &mut self,
        _producer_id: i64,
        _key: &[u8],
        _value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        Err(Malformed("it is part of a transaction"))
    }

    /// Takes in a transaction's marker: one that is replayed, or that the driver has just appended.
    fn handle_marker(&mut self, _producer_id: i64, _commit: bool) {}

    /// Starts the clocks of what was replayed.
    fn start(&mut self, cx: Context<'_>);

    /// Takes note that the cluster's metadata has changed.
    fn handle_metadata(&mut self, cx: Context<'_>);

    fn handle_timeouts(&mut self, cx: Context<'_>);

    /// When something may next come due, by [`Context::monotonic_ms`]. An idle machine has `None`.
    fn next_timeout_ms(&self) -> Option<u64>;

    /// What the calls so far have left to do.
    fn outbox(&mut self) -> &mut Outbox<Self::Reply, Self::Effect>;
}

/// The world at the time of one call. Neither the monotonic clock nor the topics ever go back.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// For deadlines. Its origin is arbitrary.
    pub monotonic_ms: u64,
    /// For records.
    pub unix_ms: i64,
    /// The cluster's topics, and who may describe them.
    pub topics: &'a ClusterState,
}

/// A client that ACLs bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Viewer<'a> {
    pub principal: &'a str,
    /// As Kafka shows it: `/10.0.0.1`.
    pub host: &'a str,
}

impl Viewer<'_> {
    /// Whether the ACLs let this client describe the topic.
    pub(crate) fn sees(self, topic: &str, cluster: &ClusterState) -> bool {
        self.host.trim_start_matches('/').parse().is_ok_and(|address| {
            let subject = Subject { principal: self.principal, address };
            cluster.access().allows(subject, Operation::Describe, Resource::Topic(topic))
        })
    }
}

/// The caller's name for a request whose answer comes through the [`Outbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WaiterId(pub u64);

/// One incarnation of a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

/// One record to write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyValue {
    pub key: Vec<u8>,
    /// `None` in a tombstone.
    pub value: Option<Vec<u8>>,
}

/// Records that survive together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteBatch {
    pub records: Vec<KeyValue>,
    /// The producer whose transaction they are part of.
    pub transaction: Option<Producer>,
}

/// What a machine wants done.
#[derive(Debug)]
pub struct Outbox<R, E = Infallible> {
    pub batches: Vec<WriteBatch>,
    pub replies: Vec<(WaiterId, R)>,
    pub effects: Vec<E>,
}

impl<R, E> Default for Outbox<R, E> {
    fn default() -> Self {
        Self { batches: Vec::new(), replies: Vec::new(), effects: Vec::new() }
    }
}

impl<R, E> Outbox<R, E> {
    /// Adds one batch, unless it would be empty.
    pub fn write(&mut self, records: Vec<KeyValue>) {
        self.write_in(None, records);
    }

    pub(crate) fn write_in(&mut self, transaction: Option<Producer>, records: Vec<KeyValue>) {
        if !records.is_empty() {
            self.batches.push(WriteBatch { records, transaction });
        }
    }

    pub(crate) fn reply(&mut self, waiter: WaiterId, reply: impl Into<R>) {
        self.replies.push((waiter, reply.into()));
    }
}

/// The partition that coordinates a group or a transactional id: Kafka's choice, by Java's hash.
pub fn partition_for(key: &str, partitions: usize) -> i32 {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    key.encode_utf16().fold(0, step).checked_abs().unwrap_or(0) % partitions as i32
}
