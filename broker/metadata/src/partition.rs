//! One partition's replicas and leader.

use std::collections::BTreeSet;

use derive_more::Display;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{BrokerId, TopicId};

/// Names a partition for the lifetime of its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

/// Who holds a partition, and who leads it.
///
/// `isr`, `eligible` and `last_known_eligible` are disjoint subsets of `replicas`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// In order of preference. During a move: the target, then `removing`.
    pub replicas: Vec<BrokerId>,
    /// Replicas that a move is adding.
    pub adding: Vec<BrokerId>,
    /// Replicas that go when the move completes.
    pub removing: Vec<BrokerId>,
    /// The replicas that the high watermark waits for. None is fenced, so it can be empty.
    pub isr: Vec<BrokerId>,
    /// The eligible leader replicas (KIP-966). They left the ISR since the high watermark could
    /// last move, and so still hold every committed record.
    pub eligible: Vec<BrokerId>,
    /// Replicas that would be in `isr` or `eligible`, had they not stopped uncleanly.
    pub last_known_eligible: Vec<BrokerId>,
    /// A member of the ISR.
    pub leader: Option<BrokerId>,
    /// Rises when the leader changes, also to none, and when a replica is removed.
    pub leader_epoch: i32,
    /// Rises with every change.
    pub partition_epoch: i32,
    /// With fewer in the ISR, the high watermark stands still and `acks=all` is refused.
    pub min_isr: usize,
    /// The in-sync follower that the leader is asked to hand over to.
    pub successor: Option<BrokerId>,
}

impl Partition {
    /// Whether a reassignment is in progress.
    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// The replica that should lead.
    pub fn preferred(&self) -> Option<BrokerId> {
        self.replicas.first().copied()
    }

    /// The replicas once the move, if any, completes.
    pub fn target(&self) -> Vec<BrokerId> {
        without(&self.replicas, &self.removing)
    }

    /// Whether the ISR is too small for `acks=all`.
    pub fn is_under_min_isr(&self) -> bool {
        self.isr.len() < self.min_isr
    }

    /// Whether the fields agree with each other, as their comments say.
    pub(crate) fn is_consistent(&self) -> bool {
        let holders = [&self.isr[..], &self.eligible, &self.last_known_eligible].concat();
        let is_subset = |ids: &[BrokerId]| {
            (0..ids.len()).all(|i| self.replicas.contains(&ids[i]) && !ids[..i].contains(&ids[i]))
        };
        [&self.replicas[..], &self.adding, &self.removing, &holders].into_iter().all(is_subset)
            && (1..=self.replicas.len()).contains(&self.min_isr)
            && self.leader.iter().chain(&self.successor).all(|id| self.isr.contains(id))
            && self.successor.is_none_or(|id| self.leader.is_some_and(|leader| leader != id))
    }
}

/// The minimum ISR of a partition with this many replicas, given `min.insync.replicas`.
pub(crate) fn min_isr(configured: Option<usize>, replicas: usize) -> usize {
    configured.unwrap_or(if replicas >= 3 { 2 } else { 1 }).min(replicas).max(1)
}

/// The members of `list` that are not in `others`, in their order.
pub(crate) fn without(list: &[BrokerId], others: &[BrokerId]) -> Vec<BrokerId> {
    list.iter().copied().filter(|id| !others.contains(id)).collect()
}

/// Why a partition has no leader.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// The controller is asking these brokers for their logs.
    #[display("is electing a leader from {}", list(_0, " and "))]
    Election(Vec<BrokerId>),
    /// These brokers hold every committed record, and all are down. One is enough.
    #[display("waits for {}, which holds every committed record", list(_0, " or "))]
    AnyOf(Vec<BrokerId>),
    /// All that held every committed record stopped uncleanly. These are not back yet, and any of
    /// them may have the most complete log.
    #[display(
        "waits for {}, which may hold the most complete log after an unclean stop",
        list(_0, " and ")
    )]
    AllOf(Vec<BrokerId>),
    /// Every disk that was known to hold every committed record is gone.
    #[display("waits for an unclean election: no replica is known to hold every committed record")]
    UncleanElection,
}

fn list(ids: &[BrokerId], word: &str) -> String {
    BTreeSet::from_iter(ids).iter().map(|id| format!("broker {id}")).join(word)
}
