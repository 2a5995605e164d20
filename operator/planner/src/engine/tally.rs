//! What a pass finds out about one plan, on the way to its report.

use std::{collections::BTreeMap, fmt::Display};

use super::{min_isr::Lowered, problem::Problem};
use crate::{BrokerChange, BrokerId, Counts, MoveReport, PartitionKey, words::Few};

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub counts: Counts,
    /// Each with the topics or partitions that it concerns.
    pub problems: BTreeMap<Problem, Few>,
    /// Topics that don't match the plan yet.
    pub updating: Few,
    /// Topics that are to be absent, and exist.
    pub deleting: Few,
    /// Partitions on the right brokers, whose replicas, leader or throttle are not yet right.
    pub settling: Few,
    /// The partitions with a replica to move between disks, by place, and whether that has begun.
    pub between_disks: BTreeMap<usize, bool>,
    /// Partitions whose move is being taken back.
    pub cancelling: Few,
    /// How many of its moves are in the record.
    pub tracked: usize,
    pub moves: Vec<MoveReport>,
    /// Bytes that each broker has yet to fetch.
    pub inbound: BTreeMap<BrokerId, u64>,
    /// Bytes that each broker has yet to send.
    pub outbound: BTreeMap<BrokerId, u64>,
    pub throttled: bool,
    pub lowered: Lowered,
    /// Things worth knowing that block nothing.
    pub notes: Vec<String>,
    /// Where the partitions that it has yet to move, or is moving, were.
    pub origins: Vec<(PartitionKey, Vec<BrokerId>)>,
    /// A dry run has yet to hear whether the cluster would take one of its steps.
    pub is_validating: bool,
    /// All is done, as far as a look at some of the topics shows.
    pub is_confirming: bool,
    pub brokers: Vec<BrokerChange>,
}

impl Tally {
    pub fn add_problem(&mut self, subject: impl Display, problem: Problem) {
        self.problems.entry(problem).or_default().add(subject);
    }

    /// Notes a problem of the plan as a whole.
    pub fn add_plan_problem(&mut self, problem: Problem) {
        self.problems.entry(problem).or_default();
    }

    /// Whether nothing is left to do or to wait for.
    pub fn is_done(&self) -> bool {
        self.counts.moving + self.counts.waiting + self.tracked == 0
            && self.problems.is_empty()
            && self.updating.is_empty()
            && self.deleting.is_empty()
            && self.settling.is_empty()
            && !self.is_confirming
    }
}
