//! Water-filling for leaders, which no rack rule binds.
//!
//! Under a leader policy there can be a group for every pair of brokers, so each level is solved
//! for directly.

use std::collections::BTreeMap;

const MAX_ROUNDS: usize = 60;

/// The cluster's partitions, grouped by the brokers that could lead them.
pub(super) struct Groups {
    /// By group. The first are one for each domain, whose replicas may yet move.
    brokers: Vec<Vec<usize>>,
    domains: usize,
    /// By broker: what the level is multiplied by.
    sizes: Vec<f64>,
    by_brokers: BTreeMap<Vec<usize>, usize>,
}

impl Groups {
    pub fn new(by_domain: Vec<Vec<usize>>, sizes: Vec<f64>) -> Self {
        Self { domains: by_domain.len(), sizes, brokers: by_domain, by_brokers: BTreeMap::new() }
    }

    pub fn count(&self) -> usize {
        self.brokers.len()
    }

    /// The group of the partitions that only these brokers can lead.
    pub fn among(&mut self, brokers: &mut [usize]) -> usize {
        brokers.sort_unstable();
        if let Some(&group) = self.by_brokers.get(brokers) {
            return group;
        }
        self.by_brokers.insert(brokers.to_vec(), self.brokers.len());
        self.brokers.push(brokers.to_vec());
        self.brokers.len() - 1
    }

    /// Each broker's share of the groups' weights. A domain's group takes it beyond its limit only
    /// if all else is full.
    pub fn divide(&self, weights: impl Iterator<Item = (usize, f64)>, limits: &[f64]) -> Vec<f64> {
        let mut demands: Vec<_> = weights.filter(|&(_, weight)| weight > 0.0).collect();
        // Those with the least choice go first, which leaves later rounds little to correct.
        demands.sort_by_key(|&(group, _)| self.brokers[group].len());
        let total: f64 = demands.iter().map(|(_, weight)| weight).sum();
        let mut loads = vec![0.0; limits.len()];
        let mut assigned = vec![0.0; demands.iter().map(|d| self.brokers[d.0].len()).sum()];
        let mut filling = Vec::new();
        for _ in 0..if demands.len() > 1 { MAX_ROUNDS } else { 1 } {
            let before = loads.clone();
            let mut rest = &mut assigned[..];
            for &(group, weight) in &demands {
                let brokers = &self.brokers[group];
                let amounts = rest.split_off_mut(..brokers.len()).expect("one for each broker");
                filling.clear();
                filling.extend(brokers.iter().zip(&*amounts).map(|(&broker, amount)| {
                    let limit = if group < self.domains { limits[broker] } else { f64::INFINITY };
                    Filling { load: loads[broker] - amount, limit, size: self.sizes[broker] }
                }));
                let (level, overflow) = level(&filling, weight);
                for ((&broker, amount), filling) in brokers.iter().zip(amounts).zip(&filling) {
                    *amount = filling.takes(level) + overflow;
                    loads[broker] = filling.load + *amount;
                }
            }
            if loads.iter().zip(before).all(|(load, was)| (load - was).abs() <= total * 1e-10) {
                break;
            }
        }
        loads
    }
}

struct Filling {
    load: f64,
    limit: f64,
    size: f64,
}

impl Filling {
    fn takes(&self, level: f64) -> f64 {
        ((level * self.size).min(self.limit) - self.load).max(0.0)
    }
}

/// The level at which the brokers take `weight`, and what each takes beyond its limit.
fn level(brokers: &[Filling], weight: f64) -> (f64, f64) {
    // Brokers whose limit is under this are full. That only ever raises the level.
    let mut full_under = f64::NEG_INFINITY;
    loop {
        let full = brokers.iter().filter(|broker| broker.limit / broker.size < full_under);
        let left = weight - full.map(|broker| broker.takes(f64::INFINITY)).sum::<f64>();
        let rising = brokers.iter().filter(|broker| broker.limit / broker.size >= full_under);
        if rising.clone().next().is_none() {
            return (f64::INFINITY, left / brokers.len().max(1) as f64);
        }
        // Brokers above the level take nothing. Leaving them out only ever lowers it.
        let mut level = f64::INFINITY;
        loop {
            let under = rising.clone().filter(|broker| broker.load / broker.size <= level);
            let (count, sum) = under.fold((0.0, left), |(n, sum), it| (n + it.size, sum + it.load));
            if count == 0.0 || sum / count >= level {
                break;
            }
            level = sum / count;
        }
        if rising.clone().all(|broker| broker.limit / broker.size >= level) {
            return (level, 0.0);
        }
        full_under = level;
    }
}
