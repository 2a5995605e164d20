//! Each broker's fair share: the most even load that the rules allow, if replicas were divisible.

use std::collections::BTreeMap;

use super::layout::Layout;
use super::model::{BYTES, Model, PartitionModel, RATE, REPLICAS, Weight};
use super::topics::{self, TopicTable};
use super::water_filling::Classes;

/// A difference under this is within any tolerance, so that a nearly idle cluster stays still.
const NEGLIGIBLE: Weight = [1024.0 * 1024.0, 1.0, NEGLIGIBLE_RATE];
pub(super) const NEGLIGIBLE_RATE: f64 = 1024.0;

pub(super) struct Shares {
    /// By broker.
    pub loads: Vec<Weight>,
    /// How many replicas of each busy topic a broker may hold.
    pub topic_limits: TopicTable,
    /// By broker whose disk bounds its share: the fraction of an even share that it has room for.
    pub room: Vec<Option<f64>>,
    /// No replica counts for more than this. One that outweighs a whole share fills its broker,
    /// and the other brokers divide the rest.
    ceiling: Weight,
    tolerance: f64,
}

/// The range of loads around a fair share that counts as even.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub low: f64,
    pub high: f64,
    /// How far it reaches from the share, before rounding: the unit in which misses are measured.
    pub unit: f64,
}

impl Band {
    pub fn around(share: f64, reach: f64, is_count: bool) -> Self {
        let (low, high) = (share - reach, share + reach);
        if !is_count {
            return Self { low, high, unit: reach };
        }
        // Nothing is more even than the whole numbers on either side of the share.
        let nudge = 1e-4;
        Self {
            low: (low - nudge).ceil().min((share + nudge).floor()),
            high: (high + nudge).floor().max((share - nudge).ceil()),
            unit: reach.max(1.0),
        }
    }

    /// How far the load is outside, in units.
    pub fn miss(&self, load: f64) -> f64 {
        (self.low - load).max(load - self.high).max(0.0) / self.unit
    }
}

impl Shares {
    /// The shares that racks, disks and topics' rules allow. These are the ones that users see.
    pub fn ideal(model: &Model) -> Self {
        let has_no_share = |broker: usize| model.nodes[broker].draining || model.nodes[broker].gone;
        let classes = Classes::new(model, &model.start, |_, _| false, has_no_share);
        let mut shares = Self::of(model, &classes, [f64::INFINITY; 3]);
        shares.limit_topics(model, &classes);
        shares
    }

    /// The shares to aim for, given also the replicas that can't move and those that fit nowhere.
    pub fn reachable(layout: &Layout, is_stuck: impl Fn(&PartitionModel) -> bool) -> Self {
        let model = layout.model;
        let stays = |part: &PartitionModel, broker: usize| {
            let may_stay = model.domains[part.domain].keeps[broker];
            !part.may_repair
                || is_stuck(part)
                || part.anchor == Some(broker)
                || (may_stay && !(part.may_balance && model.nodes[broker].open))
        };
        let classes = Classes::new(model, &layout.lists, stays, |broker| !model.nodes[broker].open);
        let mut shares = Self::of(model, &classes, [f64::INFINITY; 3]);
        // Lowering the ceiling lowers the shares, which may lower the ceiling again.
        for _ in 0..12 {
            let ceiling = shares.lowered_ceiling(model);
            if ceiling == shares.ceiling {
                break;
            }
            shares = Self::of(model, &classes, ceiling);
        }
        shares.limit_topics(model, &classes);
        let mut staying = TopicTable::new(model);
        for (topic, part) in model.busy_parts().filter(|(_, part)| !layout.is_free(part)) {
            layout.lists.brokers(part).for_each(|broker| staying[(topic, broker)] += 1);
        }
        shares.topic_limits.raise_to(&staying);
        shares
    }

    /// The loads within `fraction` of the tolerance.
    pub fn band(&self, broker: usize, measure: usize, fraction: f64) -> Band {
        let share = self.loads[broker][measure];
        let floor = if measure == REPLICAS { 0.0 } else { NEGLIGIBLE[measure] };
        Band::around(share, fraction * (self.tolerance * share).max(floor), measure == REPLICAS)
    }

    /// The share, or what would be negligible if that is more: something safe to divide by.
    pub fn scale(&self, broker: usize, measure: usize) -> f64 {
        self.loads[broker][measure].max(NEGLIGIBLE[measure])
    }

    /// How many more replicas of each busy topic each broker may hold.
    pub fn headroom(&self, layout: &Layout) -> TopicTable {
        self.topic_limits.less(layout.model, |part| layout.lists.brokers(part))
    }

    /// What one of the partition's replicas counts for.
    pub fn weight(&self, part: &PartitionModel) -> Weight {
        [BYTES, REPLICAS, RATE].map(|measure| part.weight[measure].min(self.ceiling[measure]))
    }

    /// Each broker's load, by [`Self::weight`].
    pub fn weigh(&self, layout: &Layout) -> Vec<Weight> {
        let mut loads = layout.loads.clone();
        for part in layout.model.parts.iter().filter(|part| self.weight(part) != part.weight) {
            for broker in layout.lists.brokers(part) {
                for (measure, counted) in self.weight(part).into_iter().enumerate() {
                    loads[broker][measure] -= part.weight[measure] - counted;
                }
            }
        }
        loads
    }

    /// Whether every broker that can be helped is within the tolerance, under its disk's limit, and
    /// not crowded by a topic.
    pub fn tolerates(&self, layout: &Layout) -> bool {
        self.total_miss(layout, 1.0) == 0.0
    }

    /// The sum of all misses of half the tolerance.
    pub fn excess(&self, layout: &Layout) -> f64 {
        self.total_miss(layout, 0.5)
    }

    fn total_miss(&self, layout: &Layout, fraction: f64) -> f64 {
        let loads = self.weigh(layout);
        let mut total = self.headroom(layout).excess(layout.model);
        for (broker, node) in layout.model.nodes.iter().enumerate().filter(|(_, node)| node.open) {
            for (measure, &load) in loads[broker].iter().enumerate() {
                total += self.band(broker, measure, fraction).miss(load);
            }
            let overfill = (layout.loads[broker][BYTES] - node.disk_limit).max(0.0);
            total += overfill / self.band(broker, BYTES, fraction).unit;
        }
        total
    }

    fn of(model: &Model, classes: &Classes, ceiling: Weight) -> Self {
        let share = |measure: usize, limits: &[f64]| {
            let weigh = |part: usize| model.parts[part].weight[measure].min(ceiling[measure]);
            classes.share_replicas(weigh, limits)
        };
        // Leaves a disk enough room for its broker to be anywhere in its band.
        let margin = 1.0 + model.tolerance / 2.0;
        let disks: Vec<f64> = model.nodes.iter().map(|node| node.disk_limit / margin).collect();
        let even = share(BYTES, &vec![f64::INFINITY; disks.len()]);
        let fits = even.iter().zip(&disks).all(|(bytes, disk)| bytes <= disk);
        let bytes = if fits { even.clone() } else { share(BYTES, &disks) };
        let is_bound = |b: usize| !fits && even[b] > 0.0 && bytes[b] >= disks[b] * 0.999;
        let room: Vec<_> =
            (0..disks.len()).map(|b| is_bound(b).then(|| bytes[b] / even[b])).collect();

        let [replicas, rate] =
            [REPLICAS, RATE].map(|measure| within(&room, |limits| share(measure, limits)));
        let loads = (0..model.nodes.len()).map(|b| [bytes[b], replicas[b], rate[b]]).collect();
        let topic_limits = TopicTable::default();
        Self { loads, topic_limits, room, ceiling, tolerance: model.tolerance }
    }

    fn limit_topics(&mut self, model: &Model, classes: &Classes) {
        self.topic_limits = TopicTable::new(model);
        let mut of_one = BTreeMap::new();
        for (topic, range) in model.busy_topics.iter().enumerate() {
            let mut shares = vec![0.0; model.nodes.len()];
            let class = |part: &PartitionModel| (part.domain, part.replication_factor);
            for alike in model.parts[range.clone()].chunk_by(|a, b| class(a) == class(b)) {
                let (domain, replicas) = class(&alike[0]);
                let one = of_one.entry((domain, replicas)).or_insert_with(|| {
                    within(&self.room, |limits| classes.share_one(domain, replicas, limits))
                });
                shares.iter_mut().zip(one).for_each(|(sum, one)| *sum += *one * alike.len() as f64);
            }
            self.topic_limits.set(topic, shares.into_iter().map(topics::replica_limit));
        }
    }

    /// A typical broker's share, in each measure where some replica is clearly heavier.
    fn lowered_ceiling(&self, model: &Model) -> Weight {
        let mut ceiling = self.ceiling;
        for measure in [BYTES, RATE] {
            let open = model.nodes.iter().zip(&self.loads).filter(|(node, _)| node.open);
            let mut shares: Vec<f64> = open.map(|(_, share)| share[measure]).collect();
            shares.sort_by(f64::total_cmp);
            let Some(&median) = shares.get(shares.len() / 2) else { continue };
            let typical = median.max(NEGLIGIBLE[measure]);
            if model.parts.iter().any(|part| self.weight(part)[measure] > typical * 1.005) {
                ceiling[measure] = typical;
            }
        }
        ceiling
    }
}

/// Divides a load so that a broker with room for part of an even share of bytes gets that part of
/// it. Otherwise even counts would pull back what a small disk must shed.
fn within(room: &[Option<f64>], divide: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    let even = divide(&vec![f64::INFINITY; room.len()]);
    if room.iter().all(Option::is_none) {
        return even;
    }
    let limit = |(room, even): (&Option<f64>, f64)| room.map_or(f64::INFINITY, |part| part * even);
    divide(&room.iter().zip(even).map(limit).collect::<Vec<_>>())
}
