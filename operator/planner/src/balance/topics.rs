//! Which topics are busy, and how much of one a broker may have.
//!
//! A topic's traffic rises and falls as one, so brokers whose totals are even today stay even only
//! if each has its part of every topic that matters.

use std::fmt;
use std::ops::{Index, IndexMut, Range};

use super::layout::Layout;
use super::leaders::LeaderShares;
use super::model::{BYTES_IN, BYTES_OUT, Model, PartitionModel};
use super::report::Measure;
use super::shares::{NEGLIGIBLE_RATE, Shares};
use crate::BrokerId;

/// A topic is busy from this part of what the average broker takes from producers, or sends to
/// consumers.
const BUSY: f64 = 0.1;

/// Keeps a share that is a whole number from being rounded down by noise.
const NUDGE: f64 = 1e-3;

/// A busy topic of which one broker has too much. Displays as a clause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CrowdedTopic {
    /// Its name.
    pub topic: String,
    /// How many partitions it has.
    pub partitions: usize,
    /// The broker that is furthest over its limit.
    pub broker: BrokerId,
    /// `Leaders` or `Replicas`.
    pub measure: Measure,
    /// How many of the partitions that broker leads, or holds.
    pub count: usize,
    /// How many it may.
    pub limit: usize,
}

impl fmt::Display for CrowdedTopic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, partitions, broker, count, .. } = self;
        let verb = if self.measure == Measure::Leaders { "leads" } else { "holds" };
        write!(f, "broker {broker} {verb} {count} of the {partitions} partitions of {topic}")
    }
}

/// A number for each busy topic and broker.
#[derive(Clone, Default)]
pub(super) struct TopicTable {
    brokers: usize,
    cells: Vec<i32>,
}

impl TopicTable {
    pub fn new(model: &Model) -> Self {
        let brokers = model.nodes.len();
        Self { brokers, cells: vec![0; brokers * model.busy_topics.len()] }
    }

    pub fn set(&mut self, topic: usize, by_broker: impl Iterator<Item = i32>) {
        by_broker.enumerate().for_each(|(broker, number)| self[(topic, broker)] = number);
    }

    pub fn raise_to(&mut self, least: &Self) {
        self.cells.iter_mut().zip(&least.cells).for_each(|(cell, &least)| *cell = least.max(*cell));
    }

    /// What is left of these limits once each partition is counted on its `brokers`.
    pub fn less<'m, I: IntoIterator<Item = usize>>(
        &self,
        model: &'m Model,
        brokers: impl Fn(&'m PartitionModel) -> I,
    ) -> Self {
        let mut headroom = self.clone();
        for (topic, part) in model.busy_parts() {
            brokers(part).into_iter().for_each(|broker| headroom[(topic, broker)] -= 1);
        }
        headroom
    }

    /// By how many partitions the brokers that can be helped overdraw this headroom.
    pub fn excess(&self, model: &Model) -> f64 {
        let cells = self.cells.iter().zip(model.nodes.iter().cycle());
        cells.filter(|(_, node)| node.open).map(|(&left, _)| f64::from((-left).max(0))).sum()
    }
}

impl Index<(usize, usize)> for TopicTable {
    type Output = i32;

    fn index(&self, (topic, broker): (usize, usize)) -> &i32 {
        &self.cells[topic * self.brokers + broker]
    }
}

impl IndexMut<(usize, usize)> for TopicTable {
    fn index_mut(&mut self, (topic, broker): (usize, usize)) -> &mut i32 {
        &mut self.cells[topic * self.brokers + broker]
    }
}

/// The partitions of each busy topic.
pub(super) fn busy(model: &Model) -> Vec<Range<usize>> {
    let traffic = |parts: &[PartitionModel]| {
        [BYTES_IN, BYTES_OUT].map(|m| parts.iter().map(|part| part.leader_weight[m]).sum::<f64>())
    };
    let brokers = model.nodes.iter().filter(|node| !node.draining).count().max(1);
    let least = traffic(&model.parts).map(|total| BUSY * total / brokers as f64);
    let (mut busy, mut start) = (Vec::new(), 0);
    for parts in model.parts.chunk_by(|a, b| a.topic == b.topic) {
        let negligible = NEGLIGIBLE_RATE * parts.len() as f64;
        let matters = |(rate, least): (f64, f64)| rate >= least && rate > negligible;
        if parts.len() > 1 && traffic(parts).into_iter().zip(least).any(matters) {
            busy.push(start..start + parts.len());
        }
        start += parts.len();
    }
    busy
}

pub(super) fn leader_limit(even_share: f64) -> i32 {
    (even_share + 1.0 + NUDGE) as i32
}

/// Looser than the leaders' limit, since meeting it takes copies.
pub(super) fn replica_limit(even_share: f64) -> i32 {
    (even_share + (even_share / 2.0).max(2.0) + NUDGE) as i32
}

/// The topics that some broker has too much of, the worst first.
pub(super) fn crowded(
    layout: &Layout,
    replicas: &Shares,
    leaders: &LeaderShares,
) -> Vec<CrowdedTopic> {
    let model = layout.model;
    let tables = [
        (Measure::Replicas, &replicas.topic_limits, replicas.headroom(layout)),
        (Measure::Leaders, &leaders.topic_limits, leaders.headroom(layout)),
    ];
    let ratio = |crowded: &CrowdedTopic| crowded.count as f64 / crowded.limit.max(1) as f64;
    let worst = |(topic, range): (usize, &Range<usize>)| {
        let over = tables.iter().flat_map(|(measure, limits, headroom)| {
            let brokers = (0..model.nodes.len()).rev().filter(move |&b| headroom[(topic, b)] < 0);
            brokers.map(move |broker| CrowdedTopic {
                topic: model.parts[range.start].source.topic.clone(),
                partitions: range.len(),
                broker: model.nodes[broker].id,
                measure: *measure,
                count: (limits[(topic, broker)] - headroom[(topic, broker)]) as usize,
                limit: limits[(topic, broker)] as usize,
            })
        });
        over.max_by(|a, b| ratio(a).total_cmp(&ratio(b)))
    };
    let mut crowded: Vec<_> = model.busy_topics.iter().enumerate().filter_map(worst).collect();
    crowded.sort_by(|a, b| ratio(b).total_cmp(&ratio(a)));
    crowded
}
