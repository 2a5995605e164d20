//! Spreads divisible load over brokers as evenly as racks, hosts and limits allow.
//!
//! Partitions that obey the same rules form a class. A class is poured over its brokers like water,
//! within each rack's bounds. Pouring each class again in turn converges on the most even total.

use std::collections::BTreeMap;

use super::model::{Level, Lists, Model, Part};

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
    /// By broker: how many partitions it goes on leading.
    fixed_leaders: Vec<f64>,
    /// By domain: how many partitions may get any leader.
    movable_leaders: Vec<f64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    domain: usize,
    /// The brokers whose replica stays.
    fixed: Vec<usize>,
    /// How many more replicas there are.
    free: usize,
}

/// `copies` times `weight`, of which a broker takes no more than `weight`.
struct Pour {
    weight: f64,
    copies: f64,
    basins: Vec<Basin>,
}

/// Brokers that together take between `fewest` and `most` copies.
struct Basin {
    brokers: Vec<usize>,
    fewest: f64,
    most: f64,
    /// The same brokers by host, where hosts have bounds of their own.
    hosts: Vec<Basin>,
}

impl<'m> Classes<'m> {
    pub fn new(
        model: &'m Model,
        lists: &Lists,
        stays: impl Fn(&Part, usize) -> bool,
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
            fixed_leaders: vec![0.0; brokers],
            movable_leaders: vec![0.0; model.domains.len()],
        };
        for (index, part) in model.parts.iter().enumerate() {
            let staying = lists.brokers(part).filter(|&broker| stays(part, broker));
            let mut fixed: Vec<usize> = staying.take(part.replication_factor).collect();
            match fixed.first() {
                Some(&first) if lists.brokers(part).next() == Some(first) => {
                    classes.fixed_leaders[first] += 1.0;
                }
                _ if part.replication_factor > 0 => classes.movable_leaders[part.domain] += 1.0,
                _ => {}
            }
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
        let pours = self.movable.iter().map(|(class, parts)| self.pour(class, total(parts)));
        settle(self.fixed.iter().map(total).collect(), &pours.collect::<Vec<_>>(), limits)
    }

    /// Each broker's share of the leaders, which no rack rule binds.
    pub fn share_leaders(&self, limits: &[f64]) -> Vec<f64> {
        let pours = self.takers.iter().zip(&self.movable_leaders).map(|(brokers, &weight)| {
            let basin =
                Basin { brokers: brokers.clone(), fewest: 0.0, most: 1.0, hosts: Vec::new() };
            Pour { weight, copies: 1.0, basins: vec![basin] }
        });
        settle(self.fixed_leaders.clone(), &pours.collect::<Vec<_>>(), limits)
    }

    fn pour(&self, class: &Class, weight: f64) -> Pour {
        let (mut racks, racks_to_spare) = self.basins(class, Level::Rack);
        if !racks_to_spare && self.model.shares_hosts() {
            let rack_of = |basin: &Basin| self.model.nodes[basin.brokers[0]].rack;
            for host in self.basins(class, Level::Host).0 {
                let rack = racks.partition_point(|rack| rack_of(rack) < rack_of(&host));
                racks[rack].hosts.push(host);
            }
        }
        Pour { weight, copies: class.free as f64, basins: racks }
    }

    /// The racks or hosts in order, and whether there are some to spare. If so, none gets a second
    /// replica. With too few, each gets at least one.
    fn basins(&self, class: &Class, level: Level) -> (Vec<Basin>, bool) {
        let place_of = |broker: usize| self.model.nodes[broker].place(level);
        let mut places: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for &broker in self.takers[class.domain].iter().filter(|b| !class.fixed.contains(b)) {
            places.entry(place_of(broker)).or_default().push(broker);
        }
        let is_unused = |place: usize| class.fixed.iter().all(|&broker| place_of(broker) != place);
        let to_spare = places.keys().filter(|&&place| is_unused(place)).count() >= class.free;
        let basins = places.into_iter().map(|(place, brokers)| {
            let one_if_unused = f64::from(is_unused(place));
            let (fewest, most) = match to_spare {
                true => (0.0, one_if_unused),
                false => (one_if_unused, brokers.len() as f64),
            };
            Basin { brokers, fewest, most, hosts: Vec::new() }
        });
        (basins.collect(), to_spare)
    }
}

/// Adds the pours to `loads`.
fn settle(mut loads: Vec<f64>, pours: &[Pour], limits: &[f64]) -> Vec<f64> {
    let brim = loads.iter().sum::<f64>() + pours.iter().map(|p| p.weight * p.copies).sum::<f64>();
    let mut poured = vec![vec![0.0; loads.len()]; pours.len()];
    for _ in 0..if pours.len() > 1 { MAX_ROUNDS } else { 1 } {
        let mut stirred: f64 = 0.0;
        for (pour, poured) in pours.iter().zip(&mut poured).filter(|(pour, _)| pour.weight > 0.0) {
            // Levels above the brim stand for overflowing the limits.
            let takes = |broker: usize, level: f64| {
                let height = level.min(brim).min(limits[broker]) + (level - brim).max(0.0);
                (height - (loads[broker] - poured[broker])).clamp(0.0, pour.weight)
            };
            for (broker, amount) in pour.amounts(takes, 2.0 * brim) {
                stirred = stirred.max((amount - poured[broker]).abs());
                loads[broker] += amount - poured[broker];
                poured[broker] = amount;
            }
        }
        if stirred <= brim * 1e-10 {
            break;
        }
    }
    loads
}

impl Pour {
    /// Divides the pour, given what a broker takes when filled to a level.
    fn amounts(&self, takes: impl Fn(usize, f64) -> f64, top: f64) -> Vec<(usize, f64)> {
        let level = level_for(self.copies * self.weight, top, |level| {
            self.basins.iter().map(|basin| self.bounded(basin, level, &takes)).sum()
        });
        let mut amounts = Vec::new();
        let mut basins: Vec<_> = self.basins.iter().rev().map(|basin| (basin, level)).collect();
        while let Some((basin, level)) = basins.pop() {
            let volume = self.bounded(basin, level, &takes);
            let level = level_for(volume, top, |level| self.unbounded(basin, level, &takes));
            if basin.hosts.is_empty() {
                amounts.extend(basin.brokers.iter().map(|&broker| (broker, takes(broker, level))));
            }
            basins.extend(basin.hosts.iter().map(|host| (host, level)));
        }
        amounts
    }

    /// What a basin takes when filled to a level.
    fn bounded(&self, basin: &Basin, level: f64, takes: &impl Fn(usize, f64) -> f64) -> f64 {
        self.unbounded(basin, level, takes)
            .clamp(basin.fewest * self.weight, basin.most * self.weight)
    }

    /// The same, but for its own bounds.
    fn unbounded(&self, basin: &Basin, level: f64, takes: &impl Fn(usize, f64) -> f64) -> f64 {
        match basin.hosts.is_empty() {
            true => basin.brokers.iter().map(|&broker| takes(broker, level)).sum(),
            false => basin.hosts.iter().map(|host| self.bounded(host, level, takes)).sum(),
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
