//! The penalty on one measure of one broker: the square of its distance from the band.

use super::shares::Band;

/// The part of the tolerance to get within: a hair under half, so that rounding can't matter.
pub(super) const TARGET: f64 = 0.495;
/// The penalty begins this many units inside the band. At the very edge, a load just outside would
/// gain too little to pay for a move.
const MARGIN: f64 = 0.2;

#[derive(Clone, Copy)]
pub(super) struct Penalty {
    pub load: f64,
    band: Band,
    /// The loads that have no penalty: the band, less the margin.
    dead_zone: (f64, f64),
    /// What a squared miss of one byte or one replica counts for.
    coefficient: f64,
}

impl Penalty {
    pub fn new(band: Band, is_count: bool, load: f64) -> Self {
        let margin = MARGIN * band.unit;
        let margin = if is_count { margin.floor() } else { margin };
        let low = band.low + margin;
        let dead_zone = (low, low.max(band.high - margin));
        Self { load, band, dead_zone, coefficient: band.unit.powi(-2) }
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

    /// How much the change would lower the penalty.
    pub fn reduction(&self, change: f64) -> f64 {
        let (before, after) = (self.distance(self.load), self.distance(self.load + change));
        self.coefficient * (before * before - after * after)
    }

    pub fn value(&self) -> f64 {
        self.gradient() * self.distance(self.load)
    }

    /// Half the slope of the penalty. It is positive if the broker should shed load.
    pub fn gradient(&self) -> f64 {
        self.coefficient * self.distance(self.load)
    }

    pub fn double_if_missing(&mut self) {
        if self.miss() > 0.0 {
            self.coefficient *= 2.0;
        }
    }

    pub fn reset(&mut self) {
        self.coefficient = self.band.unit.powi(-2);
    }

    fn distance(&self, load: f64) -> f64 {
        load - load.clamp(self.dead_zone.0, self.dead_zone.1)
    }
}
