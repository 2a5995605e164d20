//! Each broker's fair share of the leaders and of their traffic.
//!
//! The leader policy moves no data. So a partition whose choice of leader it narrows is divided
//! among the replicas that it has, and any other among all the brokers that could hold it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::super::layout::Layout;
use super::super::model::{
    BYTES_IN, BYTES_OUT, BrokerModel, LEADERS, Model, PartitionModel, REPLICAS, Weight, add,
};
use super::super::penalty::{Penalty, TARGET};
use super::super::shares::{Band, NEGLIGIBLE_RATE, Shares};
use super::super::topics::{self, TopicTable};
use super::division::Groups;
use super::policy::{candidates, is_unranked};

#[derive(Clone)]
pub(in super::super) struct LeaderShares {
    /// By broker.
    pub loads: Vec<Weight>,
    /// How many partitions of each busy topic a broker may lead.
    pub topic_limits: TopicTable,
    /// No partition counts for more than this, as in [`Shares`].
    ceiling: Weight,
    tolerance: f64,
    /// By broker: what the tolerance is a fraction of.
    scales: Vec<Weight>,
    /// By broker: how much further its bands reach, upward if positive.
    slack: Vec<Weight>,
}

impl LeaderShares {
    /// The shares that topics' rules and the policy allow. These are the ones that users see.
    pub fn ideal(layout: &Layout, replicas: &Shares) -> Self {
        let model = layout.model;
        let mut groups = groups(model, |_| true);
        let mut best = Vec::new();
        let group = |part: &PartitionModel| {
            if let Some(anchor) = part.anchor {
                return Some(groups.among(&mut [anchor]));
            }
            if is_unranked(layout, part) {
                return (part.replication_factor > 0).then_some(part.domain);
            }
            best.clear();
            best.extend(
                layout.lists.brokers(part).filter(|&b| model.domains[part.domain].keeps[b]),
            );
            let rank = best.iter().map(|&broker| model.nodes[broker].rank).min();
            best.retain(|&broker| Some(model.nodes[broker].rank) == rank);
            // What falls to a lesser rank is too little to be even, so any of them may lead it.
            if rank != Some(model.domains[part.domain].best_rank) {
                best.truncate(1);
            }
            Some(groups.among(&mut best))
        };
        let group_of: Vec<_> = model.parts.iter().map(group).collect();
        Self::of(model, replicas, &groups, &group_of, [f64::INFINITY; 3])
    }

    /// The shares to aim for, given also the leaders and the replicas that must stay.
    pub fn reachable(layout: &Layout, replicas: &Shares, forced: &BTreeSet<usize>) -> Self {
        let model = layout.model;
        let mut groups = groups(model, |node| node.open);
        let mut brokers = Vec::new();
        let group = |(index, part): (usize, &PartitionModel)| {
            brokers.clear();
            match candidates(layout, index, forced) {
                Some(_) if layout.is_free(part) && is_unranked(layout, part) => {
                    return Some(part.domain);
                }
                Some(candidates) => brokers.extend(candidates),
                None => brokers.push(layout.lists.leader(part)?),
            }
            Some(groups.among(&mut brokers))
        };
        let group_of: Vec<_> = model.parts.iter().enumerate().map(group).collect();
        let mut ceilings = [f64::INFINITY; 3];
        for measure in [BYTES_IN, BYTES_OUT] {
            ceilings[measure] = ceiling(model, measure);
        }
        let mut shares = Self::of(model, replicas, &groups, &group_of, ceilings);
        // A few percent of the little that a lesser rank leads is not worth an election.
        let most = [0, 1, 2].map(|m| shares.loads.iter().map(|load| load[m]).fold(0.0, f64::max));
        for (scale, node) in shares.scales.iter_mut().zip(&model.nodes) {
            if model.domains.iter().all(|domain| node.rank > domain.best_rank) {
                *scale = most;
            }
        }
        shares
    }

    /// The same, but content with each broker that a partition hotter than a whole share leaves no
    /// way into its bands: its leader, and a follower whose write rate it uses up.
    pub fn excusing_hot_brokers(&self, layout: &Layout) -> Self {
        let brokers = self.loads.len();
        let (mut leads, mut holds) = (vec![0; brokers], vec![false; brokers]);
        for part in layout.model.parts.iter().filter(|part| self.weight(part) != part.leader_weight)
        {
            layout.lists.leader(part).into_iter().for_each(|leader| leads[leader] += 1);
            if part.leader_weight[BYTES_IN] > self.ceiling[BYTES_IN] {
                layout.lists.brokers(part).for_each(|broker| holds[broker] = true);
            }
        }
        // Two on one leader can still be parted.
        let is_excused =
            |&broker: &usize| leads[broker] == 1 || (leads[broker] == 0 && holds[broker]);
        let (excused, others): (Vec<_>, Vec<_>) = (0..brokers).partition(is_excused);
        let loads = layout.leader_loads(|part| self.weight(part));
        let mut slack = self.slack.clone();
        for measure in 0..3 {
            let share = |&broker: &usize| self.loads[broker][measure];
            let surplus = |broker: &usize| loads[*broker][measure] - share(broker);
            excused.iter().for_each(|b| slack[*b][measure] = surplus(b));
            // The others make up the difference.
            let part = excused.iter().map(surplus).sum::<f64>()
                / others.iter().map(share).sum::<f64>().max(1.0);
            others.iter().for_each(|b| slack[*b][measure] = -part * share(b));
        }
        Self { slack, ..self.clone() }
    }

    /// The loads within `fraction` of the tolerance.
    pub fn band(&self, broker: usize, measure: usize, fraction: f64) -> Band {
        let share = self.loads[broker][measure];
        let floor = if measure == LEADERS { 0.0 } else { NEGLIGIBLE_RATE };
        let reach = fraction * (self.tolerance * self.scales[broker][measure]).max(floor);
        let band = Band::around(share, reach, measure == LEADERS);
        // A count's edges stay whole, or a leadership would be passed to and fro across one.
        let slack = self.slack[broker][measure];
        let slack = if measure == LEADERS { slack.round() } else { slack };
        Band { low: band.low + slack.min(0.0), high: band.high + slack.max(0.0), ..band }
    }

    /// What leading the partition counts for.
    pub fn weight(&self, part: &PartitionModel) -> Weight {
        [0, 1, 2].map(|measure| part.leader_weight[measure].min(self.ceiling[measure]))
    }

    pub fn penalty(&self, broker: usize, load: Weight) -> [Penalty; 3] {
        [0, 1, 2].map(|m| Penalty::new(self.band(broker, m, TARGET), m == LEADERS, load[m]))
    }

    /// By broker.
    pub fn penalties(&self, layout: &Layout) -> Vec<[Penalty; 3]> {
        let loads = layout.leader_loads(|part| self.weight(part)).into_iter().enumerate();
        loads.map(|(broker, load)| self.penalty(broker, load)).collect()
    }

    /// How many more partitions of each busy topic each broker may lead.
    pub fn headroom(&self, layout: &Layout) -> TopicTable {
        self.topic_limits.less(layout.model, |part| layout.lists.leader(part))
    }

    /// Whether every broker that can be helped is within the tolerance, and not crowded by a topic.
    pub fn tolerates(&self, layout: &Layout) -> bool {
        self.total_miss(layout, 1.0) == 0.0
    }

    /// The sum of all misses of half the tolerance.
    pub fn excess(&self, layout: &Layout) -> f64 {
        self.total_miss(layout, 0.5)
    }

    fn total_miss(&self, layout: &Layout, fraction: f64) -> f64 {
        let loads = layout.leader_loads(|part| self.weight(part));
        let open = (0..loads.len()).filter(|&broker| layout.model.nodes[broker].open);
        let misses =
            open.cartesian_product(0..3).map(|(b, m)| self.band(b, m, fraction).miss(loads[b][m]));
        misses.sum::<f64>() + self.headroom(layout).excess(layout.model)
    }

    fn of(
        model: &Model,
        replicas: &Shares,
        groups: &Groups,
        group_of: &[Option<usize>],
        ceiling: Weight,
    ) -> Self {
        let topic_limits = TopicTable::new(model);
        let mut shares = Self {
            loads: Vec::new(),
            scales: Vec::new(),
            topic_limits,
            ceiling,
            tolerance: model.tolerance,
            slack: vec![[0.0; 3]; model.nodes.len()],
        };
        let mut weights = vec![[0.0; 3]; groups.count()];
        for (part, group) in model.parts.iter().zip(group_of) {
            if let Some(group) = *group {
                add(&mut weights[group], shares.weight(part), 1.0);
            }
        }
        // A broker leads only what it holds, and one that is short of room holds less of everything.
        let held: Vec<f64> = replicas.loads.iter().map(|load| load[REPLICAS]).collect();
        let limits = |total: f64| -> Vec<f64> {
            let limit = |(room, held): (&Option<f64>, &f64)| {
                room.map_or(f64::INFINITY, |_| total * held / model.parts.len() as f64)
            };
            replicas.room.iter().zip(&held).map(limit).collect()
        };
        let by_measure = [0, 1, 2].map(|measure| {
            let weights = weights.iter().map(|weight| weight[measure]);
            let limits =
                if measure == LEADERS { held.clone() } else { limits(weights.clone().sum()) };
            groups.divide(weights.enumerate(), &limits)
        });
        shares.loads = (0..held.len()).map(|b| [0, 1, 2].map(|m| by_measure[m][b])).collect();
        shares.scales = shares.loads.clone();

        for (topic, range) in model.busy_topics.iter().enumerate() {
            let counts = group_of[range.clone()].iter().flatten().sorted().dedup_with_count();
            let weights = counts.map(|(count, &group)| (group, count as f64));
            let even = groups.divide(weights, &limits(range.len() as f64));
            shares.topic_limits.set(topic, even.into_iter().map(topics::leader_limit));
        }
        shares
    }
}

/// Starts with a group for each domain, of its brokers of the best rank.
fn groups(model: &Model, may_lead: impl Fn(&BrokerModel) -> bool) -> Groups {
    let by_domain = model.domains.iter().map(|domain| {
        let nodes = model.nodes.iter().zip(&domain.keeps);
        nodes
            .positions(|(node, &keeps)| keeps && node.rank == domain.best_rank && may_lead(node))
            .collect()
    });
    Groups::new(by_domain.collect(), model.nodes.iter().map(|node| node.size).collect())
}

/// A broker's share once each partition that is clearly heavier has a broker to itself.
fn ceiling(model: &Model, measure: usize) -> f64 {
    let ranks = model.nodes.iter().filter(|node| node.open).map(|node| node.rank);
    let brokers = ranks.min_set().len();
    let weights = model.parts.iter().map(|part| part.leader_weight[measure]);
    let (mut rest, mut ceiling) = (weights.clone().sum::<f64>(), f64::INFINITY);
    let heaviest = weights.k_largest_by(brokers.saturating_sub(1), f64::total_cmp);
    for (taken, weight) in heaviest.enumerate() {
        if weight <= (rest / (brokers - taken) as f64).max(NEGLIGIBLE_RATE) * 1.005 {
            break;
        }
        rest -= weight;
        ceiling = (rest / (brokers - taken - 1) as f64).max(NEGLIGIBLE_RATE);
    }
    ceiling
}
