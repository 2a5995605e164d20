//! Evens out preferred leaders by reordering replica lists.

use std::collections::VecDeque;

use super::layout::Layout;
use super::model::{PartitionModel, VACANT};
use super::repair::breaks_its_shape;
use super::shares::{Band, Shares};

/// Leaves the order alone if every broker is within half the tolerance.
pub(super) fn run(layout: &mut Layout, goal: &Shares) {
    let mut preferred = PreferredLeaders::new(layout, goal);
    let nodes = &layout.model.nodes;
    if (0..nodes.len())
        .all(|b| !nodes[b].open || preferred.bands[b].miss(preferred.counts[b]) == 0.0)
    {
        return;
    }
    // A partition that moves anyway changes its leader at no extra disturbance.
    let is_moving = |part: &PartitionModel| layout.lists.places(part) != layout.origin.places(part);
    preferred.transfer_directly(is_moving, 2);
    preferred.transfer_directly(|_| true, 2);
    preferred.transfer_directly(|_| true, 1);
    preferred.transfer_directly(|_| true, i32::MIN);
    preferred.transfer_in_chains();

    let leaders = preferred.leaders;
    for (part, leader) in layout.model.parts.iter().zip(leaders).filter(|(_, l)| *l != VACANT) {
        let places = layout.lists.places_mut(part);
        if let Some(at) = places.iter().position(|&broker| broker == leader) {
            places[..=at].rotate_right(1);
        }
    }
}

struct PreferredLeaders<'a> {
    layout: &'a Layout<'a>,
    shares: &'a [f64],
    bands: Vec<Band>,
    counts: Vec<f64>,
    /// By partition; [`VACANT`] where the order may not change.
    leaders: Vec<usize>,
    /// How many partitions of each topic each broker leads.
    by_topic: Vec<i32>,
}

impl<'a> PreferredLeaders<'a> {
    fn new(layout: &'a Layout, goal: &'a Shares) -> Self {
        let model = layout.model;
        let mut by_topic = vec![0; model.topic_count * model.nodes.len()];
        let mut leaders = Vec::with_capacity(model.parts.len());
        for part in &model.parts {
            let first = layout.lists.brokers(part).next();
            if let Some(first) = first {
                by_topic[part.topic * model.nodes.len() + first] += 1;
            }
            let may_change = |&b: &usize| {
                layout.is_free(part) && model.nodes[b].open && !breaks_its_shape(layout, part)
            };
            leaders.push(first.filter(may_change).unwrap_or(VACANT));
        }
        let bands = (0..model.nodes.len()).map(|broker| goal.leader_band(broker, 0.495)).collect();
        Self {
            layout,
            shares: &goal.leaders,
            bands,
            counts: layout.leader_counts(),
            leaders,
            by_topic,
        }
    }

    fn surplus(&self, broker: usize) -> f64 {
        self.counts[broker] - self.shares[broker]
    }

    fn successors(&self, index: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (layout, leader) = (self.layout, self.leaders[index]);
        let brokers = layout.lists.brokers(&layout.model.parts[index]);
        brokers.filter(move |&b| leader != VACANT && b != leader && layout.model.nodes[b].open)
    }

    fn topic_slot(&self, index: usize, broker: usize) -> usize {
        self.layout.model.parts[index].topic * self.counts.len() + broker
    }

    fn transfer(&mut self, index: usize, to: usize) {
        for (broker, change) in [(self.leaders[index], -1), (to, 1)] {
            let slot = self.topic_slot(index, broker);
            self.by_topic[slot] += change;
            self.counts[broker] += f64::from(change);
        }
        self.leaders[index] = to;
    }

    /// Transfers leaderships from brokers over their share to brokers under it that lead at least
    /// `topic_gap` fewer partitions of the topic.
    fn transfer_directly(&mut self, is_wanted: impl Fn(&PartitionModel) -> bool, topic_gap: i32) {
        for (index, part) in self.layout.model.parts.iter().enumerate() {
            let from = self.leaders[index];
            if from == VACANT || self.surplus(from) <= 0.0 || !is_wanted(part) {
                continue;
            }
            let leads = |broker| self.by_topic[self.topic_slot(index, broker)];
            let neediest = (self.successors(index))
                .filter(|&to| self.surplus(to) < (self.surplus(from) - 1.001).min(0.0))
                .filter(|&to| leads(from) - leads(to) >= topic_gap)
                .min_by(|&a, &b| self.surplus(a).total_cmp(&self.surplus(b)));
            if let Some(to) = neediest {
                self.transfer(index, to);
            }
        }
    }

    /// Where two brokers share no partition, others pass a leader along. These are the augmenting
    /// paths of a flow, so if any order puts every broker in its band, this finds one.
    fn transfer_in_chains(&mut self) {
        let brokers = self.counts.len();
        // The partitions that one broker could hand to another; stale ones are dropped when met.
        let mut links = vec![Vec::new(); brokers * brokers];
        for index in 0..self.leaders.len() {
            self.link(&mut links, index);
        }
        for edge in [|band: &Band| band.high, |band: &Band| band.low] {
            while let Some(chain) = self.find_chain(&mut links, edge) {
                for (index, to) in chain {
                    self.transfer(index, to);
                    self.link(&mut links, index);
                }
            }
        }
    }

    fn link(&self, links: &mut [Vec<usize>], index: usize) {
        for to in self.successors(index) {
            links[self.leaders[index] * self.counts.len() + to].push(index);
        }
    }

    /// The fewest transfers from a broker above `edge` to one below it.
    fn find_chain(
        &self,
        links: &mut [Vec<usize>],
        edge: fn(&Band) -> f64,
    ) -> Option<Vec<(usize, usize)>> {
        let brokers = self.counts.len();
        let over = |broker: usize| self.counts[broker] - edge(&self.bands[broker]);
        let mut sources: Vec<usize> = (0..brokers).filter(|&broker| over(broker) > 0.0).collect();
        sources.sort_by(|&a, &b| self.surplus(b).total_cmp(&self.surplus(a)));
        let mut queue = VecDeque::from(sources);
        let mut reached_by: Vec<Option<usize>> = vec![None; brokers];
        while let Some(from) = queue.pop_front() {
            for to in (0..brokers).filter(|&to| over(to) <= 0.0) {
                let link = &mut links[from * brokers + to];
                while link.pop_if(|index| self.leaders[*index] != from).is_some() {}
                if link.is_empty() || reached_by[to].is_some() {
                    continue;
                }
                reached_by[to] = link.last().copied();
                if over(to) < 0.0 {
                    let step = |to: usize| Some((reached_by[to]?, to));
                    let chain = std::iter::successors(step(to), |&(p, _)| step(self.leaders[p]));
                    return Some(chain.collect());
                }
                queue.push_back(to);
            }
        }
        None
    }
}
