//! Which messages arrive, and when.

use std::collections::BTreeSet;

use evenkeel_metadata::BrokerId;
use rand::Rng;

use crate::Envelope;

type Filter = Box<dyn Fn(&Envelope) -> bool>;

#[derive(Default)]
pub(crate) struct Network {
    /// Links that carry nothing, each in one direction.
    pub cut: BTreeSet<(BrokerId, BrokerId)>,
    /// The chance that a message is lost, and equally that it is repeated, or late by seconds.
    pub fault_chance: f64,
    pub holds: Vec<Filter>,
    pub held: Vec<Envelope>,
}

impl Network {
    pub fn connects(&self, a: BrokerId, b: BrokerId) -> bool {
        !self.cut.contains(&(a, b)) && !self.cut.contains(&(b, a))
    }

    /// After how many milliseconds each copy of a message arrives.
    pub fn delays(&mut self, envelope: &Envelope, rng: &mut impl Rng) -> Vec<u64> {
        if self.holds.iter().any(|holds| holds(envelope)) {
            self.held.push(envelope.clone());
            return Vec::new();
        }
        if self.cut.contains(&(envelope.from, envelope.to)) || rng.random_bool(self.fault_chance) {
            return Vec::new();
        }
        let copies = 1 + usize::from(rng.random_bool(self.fault_chance));
        let mut delay = || {
            let longest = if rng.random_bool(self.fault_chance) { 6000 } else { 8 };
            rng.random_range(1..=longest)
        };
        (0..copies).map(|_| delay()).collect()
    }
}
