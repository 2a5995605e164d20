//! Transactions: the real coordinator and the leader's real rules, with producers and a consumer.

mod atomicity;
mod coordinator;
mod leader;
mod producers;

use evenkeel_coordinator::Producer;
use evenkeel_coordinator::transactions::Protocol;
use evenkeel_log::Marker;
use evenkeel_metadata::{BrokerId, ClusterState, PartitionId, TRANSACTION_STATE_TOPIC};
use evenkeel_replication::Dispatch;

pub(crate) use atomicity::Atomicity;
pub(crate) use producers::Producers;

use crate::message::{CLIENT, Envelope, Message};
use crate::process::{Fallible, Process, Step};

/// What is said about transactions.
#[derive(Clone, Copy, Debug)]
pub enum Talk {
    /// From a producer, to its coordinator or a leader.
    Call(Call),
    /// From a leader to the coordinator: is this write's partition in its transaction?
    Enrol { question: u64, call: Call, partition: PartitionId },
    /// The coordinator's epoch, if it is.
    Enrolled { question: u64, coordinator_epoch: Option<i32> },
    /// From the coordinator to a leader.
    Mark(PartitionId, Marker, Dispatch),
    /// That marker is committed.
    Marked(PartitionId, Marker, Dispatch),
    /// To a producer: the identity to go on with, or `None` if it must give up. An error that it
    /// would retry is silence.
    Reply(Call, Option<Producer>),
}

/// A producer's request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub(crate) client: usize,
    /// Rises with each of a client's requests, but not with a retry.
    pub(crate) number: u64,
    pub(crate) transactional_id: &'static str,
    pub(crate) protocol: Protocol,
    pub(crate) producer: Option<Producer>,
    /// What it asks for.
    pub ask: Ask,
}

/// What a producer asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    /// InitProducerId.
    Init,
    /// AddPartitionsToTxn.
    Add(PartitionId),
    /// Produce, of one record that names its transaction and its place in it.
    Write { partition: PartitionId, sequence: i32, record: (u32, u32) },
    /// EndTxn.
    End { commit: bool },
}

/// What one process holds of transactions.
#[derive(Default)]
pub(crate) struct Duties {
    coordinator: coordinator::Coordinator,
    leader: leader::Leader,
}

impl Process {
    pub(crate) fn hear(&mut self, from: BrokerId, talk: Talk, step: &mut Step<'_>) {
        match talk {
            Talk::Call(Call { ask: Ask::Write { .. }, .. })
            | Talk::Enrolled { .. }
            | Talk::Mark(..) => self.hear_as_leader(from, talk, step),
            _ => self.hear_as_coordinator(from, talk, step),
        }
    }

    pub(crate) fn settle_transactions(&mut self, step: &mut Step<'_>) -> Fallible {
        self.settle_as_leader(step);
        self.settle_as_coordinator(step)
    }

    fn say(&self, to: BrokerId, talk: Talk) -> Envelope {
        Envelope { from: self.id(), to, message: Message::Transaction(talk) }
    }

    fn reply(&self, call: Call, outcome: Option<Producer>) -> Envelope {
        self.say(CLIENT, Talk::Reply(call, outcome))
    }
}

/// The one partition that coordinates every transactional id.
fn home(cluster: &ClusterState) -> Option<PartitionId> {
    cluster.partition_named(TRANSACTION_STATE_TOPIC, 0).map(|(id, _)| id)
}
