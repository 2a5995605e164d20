//! A machine that is serving, with its batches on their way into the log.

use std::collections::VecDeque;
use std::sync::Arc;

use evenkeel_coordinator::{Machine, WaiterId, WriteBatch};
use evenkeel_log::{BatchBuilder, CheckedBatch, Compression};
use evenkeel_replication::{self as replication, Acks, Replica, WriteError};
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::clock;
use crate::replicas::Partition;

/// Dropping it answers all who wait with NOT_COORDINATOR.
pub(super) struct Loaded<M: Machine> {
    pub machine: M,
    /// When the shard's task wakes by itself.
    pub alarm_ms: Option<u64>,
    parked: FxHashMap<WaiterId, oneshot::Sender<Held<M::Reply>>>,
    tickets_made: u64,
    /// Batches that wait for a handover to end.
    unwritten: VecDeque<CheckedBatch<'static>>,
    uncommitted: VecDeque<replication::PendingWrite>,
    /// Each with how many batches must be committed before it.
    effects: VecDeque<(u64, M::Effect)>,
    batches_made: u64,
    batches_committed: watch::Sender<u64>,
}

/// An answer that may depend on batches that are not committed yet.
pub(super) struct Held<R> {
    answer: R,
    needed: u64,
    committed: watch::Receiver<u64>,
}

impl<R> Held<R> {
    /// Gives the answer once it is safe to.
    pub async fn release(mut self, deadline: Instant) -> Result<R, ResponseError> {
        match timeout_at(deadline, self.committed.wait_for(|&count| count >= self.needed)).await {
            Ok(Ok(_)) => Ok(self.answer),
            Ok(Err(_unloaded)) => Err(ResponseError::NotCoordinator),
            Err(_late) => Err(ResponseError::CoordinatorNotAvailable),
        }
    }
}

impl<M: Machine> Loaded<M> {
    pub fn new(machine: M) -> Self {
        Self {
            machine,
            alarm_ms: None,
            parked: FxHashMap::default(),
            tickets_made: 0,
            unwritten: VecDeque::new(),
            uncommitted: VecDeque::new(),
            effects: VecDeque::new(),
            batches_made: 0,
            batches_committed: watch::Sender::new(0),
        }
    }

    /// A ticket for the machine, and where its reply will arrive.
    pub fn park(&mut self) -> (WaiterId, oneshot::Receiver<Held<M::Reply>>) {
        self.tickets_made += 1;
        let (ticket, (sender, receiver)) = (WaiterId(self.tickets_made), oneshot::channel());
        self.parked.insert(ticket, sender);
        (ticket, receiver)
    }

    /// Holds an answer behind every batch so far.
    pub fn hold<R>(&self, answer: R) -> Held<R> {
        Held { answer, needed: self.batches_made, committed: self.batches_committed.subscribe() }
    }

    /// Empties the machine's outbox.
    pub fn collect(&mut self, unix_ms: i64) {
        let outbox = std::mem::take(self.machine.outbox());
        self.batches_made += outbox.batches.len() as u64;
        self.unwritten.extend(outbox.batches.iter().map(|batch| build(batch, unix_ms)));
        self.effects.extend(outbox.effects.into_iter().map(|effect| (self.batches_made, effect)));
        for (ticket, reply) in outbox.replies {
            if let Some(sender) = self.parked.remove(&ticket) {
                // Its client may have hung up.
                let _ = sender.send(self.hold(reply));
            }
        }
    }

    /// The effects whose batches are committed.
    pub fn take_effects(&mut self) -> Vec<M::Effect> {
        let committed = *self.batches_committed.borrow();
        let due = self.effects.partition_point(|(needed, _)| *needed <= committed);
        self.effects.drain(..due).map(|(_, effect)| effect).collect()
    }

    /// Checks that the log has every batch so far, so that it can judge a producer's next one.
    pub fn check_written(&self) -> Result<(), ResponseError> {
        if self.unwritten.is_empty() { Ok(()) } else { Err(ResponseError::CoordinatorNotAvailable) }
    }

    /// Counts a batch that was appended directly, after [`Self::check_written`].
    pub fn note_written(&mut self, ticket: replication::PendingWrite) {
        self.batches_made += 1;
        self.uncommitted.push_back(ticket);
    }

    /// Appends what can be, and notes what has been committed. After an error, drop this.
    pub fn advance(&mut self, partition: &Arc<Partition>, epoch: i32) -> anyhow::Result<()> {
        if self.unwritten.is_empty() && self.uncommitted.is_empty() {
            return Ok(());
        }
        let outcome = partition.with(|replica| {
            let appended = self.append(replica, epoch);
            self.settle(replica)?;
            Ok(appended?)
        });
        let pending = (self.unwritten.len() + self.uncommitted.len()) as u64;
        let committed = self.batches_made - pending;
        self.batches_committed.send_if_modified(|it| std::mem::replace(it, committed) != committed);
        outcome?
    }

    fn append(&mut self, replica: &mut Replica, epoch: i32) -> Result<(), WriteError> {
        if replica.first_leader_epoch() != Some(epoch) {
            return Err(WriteError::NotLeader);
        }
        while let Some(batch) = self.unwritten.front() {
            match replica.write(batch, Acks::All, clock::now()) {
                Err(WriteError::HandingOver) => break,
                written => self.uncommitted.push_back(written?),
            }
            self.unwritten.pop_front();
        }
        Ok(())
    }

    fn settle(&mut self, replica: &Replica) -> Result<(), ResponseError> {
        while let Some(outcome) = self.uncommitted.front().and_then(|it| replica.outcome(it)) {
            outcome?;
            self.uncommitted.pop_front();
        }
        Ok(())
    }
}

fn build(batch: &WriteBatch, unix_ms: i64) -> CheckedBatch<'static> {
    let mut builder = BatchBuilder::new(Compression::None);
    if let Some(producer) = batch.transaction {
        builder = builder.producer(producer.id, producer.epoch, -1).transactional();
    }
    for record in &batch.records {
        builder.push(unix_ms, Some(&record.key), record.value.as_deref());
    }
    builder.finish()
}
