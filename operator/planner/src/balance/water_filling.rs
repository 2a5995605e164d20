//! Spreads divisible load over brokers as evenly as racks, hosts and limits allow.
//!
//! Partitions that obey the same rules form a class. A class's load is divided by water-filling:
//! the least loaded brokers rise to one common level, times their size, within each rack's bounds. Dividing each
//! class again in turn converges on the most even total.

use std::collections::BTreeMap;

use super::model::{Level, Lists, Model, PartitionModel};

const MAX_ROUNDS: usize = 60;

/// The cluster's partitions, grouped by where their replicas can be.
pub(super) struct Classes<'m> {
    model: &'m Model<'m>,
    /// By domain: the brokers that movable replicas can be on.
    takers: Vec<Vec<usize>>,
    /// By broker: the partitions whose replica there stays.
    fixed: Vec<Vec<usize>>,
    /// The partitions of each class.
    movable: BTreeMap<Class, Vec<usize>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    domain: usize,
    /// The brokers whose replica stays.
    fixed: Vec<usize>,
    /// How many more replicas there are.
    free: usize,
}

/// The load of one class: `copies` times `weight`, of which one broker takes at most `weight`.
struct Demand {
    weight: f64,
    copies: f64,
    racks: Vec<RackBounds>,
}

/// The brokers of one rack or host, which together take between `fewest` and `most` copies.
struct RackBounds {
    brokers: Vec<usize>,
    fewest: f64,
    most: f64,
    /// The same brokers by host, where hosts have bounds of their own.
    hosts: Vec<RackBounds>,
}

impl<'m> Classes<'m> {
    pub fn new(
        model: &'m Model,
        lists: &Lists,
        stays: impl Fn(&PartitionModel, usize) -> bool,
        is_closed: impl Fn(usize) -> bool,
    ) -> Self {
        let brokers = model.nodes.len();
        let takers = model.domains.iter().map(|domain| {
            (0..brokers).filter(|&broker| domain.keeps[broker] && !is_closed(broker)).collect()
        });
        let mut classes = Self {
            model,
            takers: takers.collect(),
            fixed: vec![Vec::new(); brokers],
            movable: BTreeMap::new(),
        };
        for (index, part) in model.parts.iter().enumerate() {
            let staying = lists.brokers(part).filter(|&broker| stays(part, broker));
            let mut fixed: Vec<usize> = staying.take(part.replication_factor).collect();
            for &broker in &fixed {
                classes.fixed[broker].push(index);
            }
            let free = part.replication_factor - fixed.len();
            if free > 0 {
                fixed.sort_unstable();
                let class = Class { domain: part.domain, fixed, free };
                classes.movable.entry(class).or_default().push(index);
            }
        }
        classes
    }

    /// Each broker's share of the replicas' weight. It passes its limit only if all else is full.
    pub fn share_replicas(&self, weigh: impl Fn(usize) -> f64, limits: &[f64]) -> Vec<f64> {
        let total = |parts: &Vec<usize>| parts.iter().map(|&part| weigh(part)).sum();
        let demands = self.movable.iter().map(|(class, parts)| self.demand(class, total(parts)));
        let fixed = self.fixed.iter().map(total).collect();
        water_fill(self.model, fixed, &demands.collect::<Vec<_>>(), limits)
    }

    /// Each broker's share of the replicas of one partition, were there no others.
    pub fn share_one(&self, domain: usize, replicas: usize, limits: &[f64]) -> Vec<f64> {
        let demand = self.demand(&Class { domain, fixed: Vec::new(), free: replicas }, 1.0);
        water_fill(self.model, vec![0.0; limits.len()], &[demand], limits)
    }

    fn demand(&self, class: &Class, weight: f64) -> Demand {
        let (mut racks, racks_to_spare) = self.rack_bounds(class, Level::Rack);
        if !racks_to_spare && self.model.shares_hosts() {
            let rack_of = |bounds: &RackBounds| self.model.nodes[bounds.brokers[0]].rack;
            for host in self.rack_bounds(class, Level::Host).0 {
                let rack = racks.partition_point(|rack| rack_of(rack) < rack_of(&host));
                racks[rack].hosts.push(host);
            }
        }
        Demand { weight, copies: class.free as f64, racks }
    }

    /// The bounds of each rack or host in order, and whether there are enough for one replica each.
    /// If so, none gets a second replica. If not, each gets at least one.
    fn rack_bounds(&self, class: &Class, level: Level) -> (Vec<RackBounds>, bool) {
        let place_of = |broker: usize| self.model.nodes[broker].place(level);
        let mut places: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for &broker in self.takers[class.domain].iter().filter(|b| !class.fixed.contains(b)) {
            places.entry(place_of(broker)).or_default().push(broker);
        }
        let is_unused = |place: usize| class.fixed.iter().all(|&broker| place_of(broker) != place);
        let to_spare = places.keys().filter(|&&place| is_unused(place)).count() >= class.free;
        let all = places.into_iter().map(|(place, brokers)| {
            let one_if_unused = f64::from(is_unused(place));
            let (fewest, most) = match to_spare {
                true => (0.0, one_if_unused),
                false => (one_if_unused, brokers.len() as f64),
            };
            RackBounds { brokers, fewest, most, hosts: Vec::new() }
        });
        (all.collect(), to_spare)
    }
}

/// Divides the demands among the brokers, and returns `loads` with them added.
fn water_fill(model: &Model, mut loads: Vec<f64>, demands: &[Demand], limits: &[f64]) -> Vec<f64> {
    let total_load =
        loads.iter().sum::<f64>() + demands.iter().map(|p| p.weight * p.copies).sum::<f64>();
    let mut assigned = vec![vec![0.0; loads.len()]; demands.len()];
    for _ in 0..if demands.len() > 1 { MAX_ROUNDS } else { 1 } {
        let mut largest_change: f64 = 0.0;
        for (demand, assigned) in
            demands.iter().zip(&mut assigned).filter(|(demand, _)| demand.weight > 0.0)
        {
            // A level above the total load means that brokers exceed their limits.
            let takes = |broker: usize, level: f64| {
                let share = level.min(total_load) * model.nodes[broker].size;
                let height = share.min(limits[broker]) + (level - total_load).max(0.0);
                (height - (loads[broker] - assigned[broker])).clamp(0.0, demand.weight)
            };
            for (broker, amount) in demand.amounts(takes, 2.0 * total_load) {
                largest_change = largest_change.max((amount - assigned[broker]).abs());
                loads[broker] += amount - assigned[broker];
                assigned[broker] = amount;
            }
        }
        if largest_change <= total_load * 1e-10 {
            break;
        }
    }
    loads
}

impl Demand {
    /// Divides the demand, given what a broker takes when filled to a level.
    fn amounts(&self, takes: impl Fn(usize, f64) -> f64, top: f64) -> Vec<(usize, f64)> {
        let level = level_for(self.copies * self.weight, top, |level| {
            self.racks.iter().map(|bounds| self.bounded(bounds, level, &takes)).sum()
        });
        let mut amounts = Vec::new();
        let mut pending: Vec<_> = self.racks.iter().rev().map(|bounds| (bounds, level)).collect();
        while let Some((bounds, level)) = pending.pop() {
            let volume = self.bounded(bounds, level, &takes);
            let level = level_for(volume, top, |level| self.unbounded(bounds, level, &takes));
            if bounds.hosts.is_empty() {
                amounts.extend(bounds.brokers.iter().map(|&broker| (broker, takes(broker, level))));
            }
            pending.extend(bounds.hosts.iter().map(|host| (host, level)));
        }
        amounts
    }

    /// What a rack or host takes when filled to a level.
    fn bounded(&self, bounds: &RackBounds, level: f64, takes: &impl Fn(usize, f64) -> f64) -> f64 {
        self.unbounded(bounds, level, takes)
            .clamp(bounds.fewest * self.weight, bounds.most * self.weight)
    }

    /// What a rack or host would take at a level if it had no bounds of its own.
    fn unbounded(
        &self,
        bounds: &RackBounds,
        level: f64,
        takes: &impl Fn(usize, f64) -> f64,
    ) -> f64 {
        match bounds.hosts.is_empty() {
            true => bounds.brokers.iter().map(|&broker| takes(broker, level)).sum(),
            false => bounds.hosts.iter().map(|host| self.bounded(host, level, takes)).sum(),
        }
    }
}

/// The lowest level, up to `top`, at which a rising `volume` reaches `wanted`.
fn level_for(wanted: f64, top: f64, volume: impl Fn(f64) -> f64) -> f64 {
    let (mut low, mut high) = (0.0, top);
    for _ in 0..48 {
        let middle = (low + high) / 2.0;
        if volume(middle) < wanted * (1.0 - 1e-13) {
            low = middle;
        } else {
            high = middle;
        }
    }
    high
}
