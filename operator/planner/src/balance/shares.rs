//! Each broker's fair share: the most even load that the rules allow, if replicas were divisible.

use super::layout::Layout;
use super::model::{BYTES, Model, PartitionModel, RATE, REPLICAS, Weight};
use super::water_filling::Classes;

/// A difference under this is within any tolerance, so that a nearly idle cluster stays still.
const NEGLIGIBLE: Weight = [1024.0 * 1024.0, 1.0, 1024.0];

pub(super) struct Shares {
    /// By broker.
    pub loads: Vec<Weight>,
    pub leaders: Vec<f64>,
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
    fn around(share: f64, reach: f64, is_count: bool) -> Self {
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
        let classes =
            Classes::new(model, &model.start, |_, _| false, |broker| model.nodes[broker].draining);
        Self::of(model, &classes, [f64::INFINITY; 3])
    }

    /// The shares to aim for, given also the replicas that can't move and those that fit nowhere.
    pub fn reachable(layout: &Layout, is_stuck: impl Fn(&PartitionModel) -> bool) -> Self {
        let model = layout.model;
        let stays = |part: &PartitionModel, broker: usize| {
            let may_stay = model.domains[part.domain].keeps[broker];
            !part.may_repair
                || is_stuck(part)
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

    pub fn leader_band(&self, broker: usize, fraction: f64) -> Band {
        let share = self.leaders[broker];
        Band::around(share, fraction * self.tolerance * share, true)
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

    /// Whether every broker that can be helped is within the tolerance, and under its disk's limit.
    pub fn tolerates(&self, layout: &Layout) -> bool {
        self.total_miss(layout, 1.0) == 0.0
    }

    /// The sum of all misses of half the tolerance.
    pub fn excess(&self, layout: &Layout) -> f64 {
        self.total_miss(layout, 0.5)
    }

    fn total_miss(&self, layout: &Layout, fraction: f64) -> f64 {
        let (loads, leaders) = (self.weigh(layout), layout.leader_counts());
        let mut total = 0.0;
        for (broker, node) in layout.model.nodes.iter().enumerate().filter(|(_, node)| node.open) {
            for (measure, &load) in loads[broker].iter().enumerate() {
                total += self.band(broker, measure, fraction).miss(load);
            }
            total += self.leader_band(broker, fraction).miss(leaders[broker]);
            let overfill = (layout.loads[broker][BYTES] - node.disk_limit).max(0.0);
            total += overfill / self.band(broker, BYTES, fraction).unit;
        }
        total
    }

    fn of(model: &Model, classes: &Classes, ceiling: Weight) -> Self {
        let unlimited = vec![f64::INFINITY; model.nodes.len()];
        // Leaves a disk enough room for its broker to be anywhere in its band.
        let margin = 1.0 + model.tolerance / 2.0;
        let disks: Vec<f64> = model.nodes.iter().map(|node| node.disk_limit / margin).collect();
        let [bytes, replicas, rate] = [BYTES, REPLICAS, RATE].map(|measure| {
            let weigh = |part: usize| model.parts[part].weight[measure].min(ceiling[measure]);
            classes.share_replicas(weigh, if measure == BYTES { &disks } else { &unlimited })
        });
        let leaders = classes.share_leaders(&replicas);
        let loads = (0..model.nodes.len()).map(|b| [bytes[b], replicas[b], rate[b]]).collect();
        Self { loads, leaders, ceiling, tolerance: model.tolerance }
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
