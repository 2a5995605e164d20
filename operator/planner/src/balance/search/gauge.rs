//! How hard one measure of one broker pulls toward its band.

use super::super::layout::Layout;
use super::super::model::{BYTES, REPLICAS};
use super::super::shares::{Band, Shares};

/// The part of the tolerance to get within: a hair under half, so that rounding can't matter.
const TARGET: f64 = 0.495;
/// A load is pulled this many units past its band's edge, or the pull would fade just outside it.
const OVERREACH: f64 = 0.2;

#[derive(Clone, Copy)]
pub(super) struct Gauge {
    pub load: f64,
    band: Band,
    /// The band, less the overreach.
    calm: (f64, f64),
    /// What a squared miss of one byte or one replica counts for.
    stiffness: f64,
}

impl Gauge {
    pub fn new(layout: &Layout, goal: &Shares, broker: usize, measure: usize, load: f64) -> Self {
        let mut band = goal.band(broker, measure, TARGET);
        let mut overreach = OVERREACH * band.unit;
        if measure == REPLICAS {
            overreach = overreach.floor();
        } else if measure == BYTES {
            band.high = band.high.min(layout.model.nodes[broker].disk_limit);
            band.low = band.low.min(band.high - band.unit);
        }
        let low = band.low + overreach;
        let calm = (low, low.max(band.high - overreach));
        Self { load, band, calm, stiffness: band.unit.powi(-2) }
    }

    pub fn unit(&self) -> f64 {
        self.band.unit
    }

    pub fn miss(&self) -> f64 {
        self.band.miss(self.load)
    }

    pub fn worsens(&self, change: f64) -> bool {
        self.band.miss(self.load + change) > self.miss()
    }

    /// How much the change would lower the squared miss.
    pub fn relief(&self, change: f64) -> f64 {
        let (before, after) = (self.stretch(self.load), self.stretch(self.load + change));
        self.stiffness * (before * before - after * after)
    }

    /// The squared miss.
    pub fn strain(&self) -> f64 {
        self.pull() * self.stretch(self.load)
    }

    /// Positive if the broker wants to shed load.
    pub fn pull(&self) -> f64 {
        self.stiffness * self.stretch(self.load)
    }

    pub fn double_if_missing(&mut self) {
        if self.miss() > 0.0 {
            self.stiffness *= 2.0;
        }
    }

    pub fn reset(&mut self) {
        self.stiffness = self.band.unit.powi(-2);
    }

    fn stretch(&self, load: f64) -> f64 {
        load - load.clamp(self.calm.0, self.calm.1)
    }
}
