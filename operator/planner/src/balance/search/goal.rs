//! What a search evens out: the three measures of replicas, or those and the three of leaders.

use std::array;

use super::super::layout::Layout;
use super::super::leaders::{self, LeaderShares};
use super::super::model::{BYTES, PartitionModel, REPLICAS};
use super::super::penalty::{Penalty, TARGET};
use super::super::shares::Shares;

/// `N` counts the measures. It is a constant so that the usual search pays nothing for leaders.
pub(super) struct Goal<'g, const N: usize> {
    pub replicas: &'g Shares,
    pub leaders: Option<&'g LeaderShares>,
}

impl<'g> Goal<'g, 3> {
    pub fn of_replicas(replicas: &'g Shares) -> Self {
        Self { replicas, leaders: None }
    }
}

impl<'g> Goal<'g, 6> {
    pub fn with_leaders(replicas: &'g Shares, leaders: &'g LeaderShares) -> Self {
        Self { replicas, leaders: Some(leaders) }
    }
}

impl<const N: usize> Goal<'_, N> {
    pub fn share(&self, broker: usize, measure: usize) -> f64 {
        match self.leaders {
            Some(leaders) if measure >= 3 => leaders.loads[broker][measure - 3],
            _ => self.replicas.loads[broker][measure],
        }
    }

    pub fn counts_as_leader(&self, layout: &Layout, part: &PartitionModel, broker: usize) -> bool {
        self.leaders.is_some() && layout.lists.leader(part) == Some(broker)
    }

    /// What the partition's replica on the broker counts for.
    pub fn weight(&self, layout: &Layout, part: &PartitionModel, broker: usize) -> [f64; N] {
        let leaders = self.leaders.filter(|_| self.counts_as_leader(layout, part, broker));
        let led = leaders.map_or([0.0; 3], |leaders| leaders.weight(part));
        let weights = [self.replicas.weight(part), led];
        array::from_fn(|measure| weights[measure / 3][measure % 3])
    }

    /// Leaders' shares hold only while every choice that the leader policy narrows stays the same.
    pub fn lets_move(&self, layout: &Layout, part: &PartitionModel) -> bool {
        self.leaders.is_none() || leaders::is_unranked(layout, part)
    }

    pub fn lets_take(&self, layout: &Layout, part: &PartitionModel, broker: usize) -> bool {
        let model = layout.model;
        self.leaders.is_none() || model.nodes[broker].rank == model.domains[part.domain].best_rank
    }

    /// By broker.
    pub fn penalties(&self, layout: &Layout) -> Vec<[Penalty; N]> {
        let loads = self.replicas.weigh(layout);
        let led = self.leaders.map(|leaders| leaders.penalties(layout));
        let penalty = |broker: usize, measure: usize| {
            if let Some(led) = led.as_ref().filter(|_| measure >= 3) {
                return led[broker][measure - 3];
            }
            let (mut band, load) =
                (self.replicas.band(broker, measure, TARGET), loads[broker][measure]);
            if measure == BYTES {
                // A disk also holds the bytes that are over the ceiling.
                let uncounted = layout.loads[broker][BYTES] - load;
                band.high = band.high.min(layout.model.nodes[broker].disk_limit - uncounted);
                band.low = band.low.min(band.high - band.unit);
            }
            Penalty::new(band, measure == REPLICAS, load)
        };
        (0..loads.len()).map(|broker| array::from_fn(|measure| penalty(broker, measure))).collect()
    }
}
