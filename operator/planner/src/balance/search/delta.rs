//! The load that an exchange takes from one broker to another.

use super::super::layout::Layout;
use super::super::model::BYTES;
use super::goal::Goal;

/// A replica that may move. It repeats what the model and the layout know, because looking that up
/// misses the cache, and a broker's replicas are evaluated thousands of times.
#[derive(Clone, Copy)]
pub(super) struct Replica<const N: usize> {
    pub part: usize,
    pub topic: usize,
    /// Its broker would have to copy it.
    pub is_copy: bool,
    pub bytes: f64,
    /// Fewer than `bytes` if it is tiered.
    pub copy_bytes: f64,
    pub weight: [f64; N],
    /// A bit for each broker, modulo 64, that has the partition's data and would drop it.
    homes: u64,
}

impl<const N: usize> Replica<N> {
    pub fn new(layout: &Layout, goal: &Goal<N>, index: usize, broker: usize) -> Self {
        let part = &layout.model.parts[index];
        let homes = layout.origin.brokers(part).filter(|&home| !layout.lists.holds(part, home));
        Self {
            part: index,
            topic: part.topic,
            is_copy: !layout.origin.holds(part, broker),
            weight: goal.weight(layout, part, broker),
            bytes: part.weight[BYTES],
            copy_bytes: part.source.copy_bytes() as f64,
            homes: homes.fold(0, |bits, home| bits | 1 << (home % 64)),
        }
    }

    /// A quick guess at whether the broker has the partition's data already.
    pub fn may_be_home(&self, broker: usize) -> bool {
        self.homes & 1 << (broker % 64) != 0
    }

    pub fn delta(&self, becomes_copy: bool) -> Delta<N> {
        Delta {
            weight: self.weight,
            bytes: self.bytes,
            copied: [
                -self.copy_bytes * f64::from(self.is_copy),
                self.copy_bytes * f64::from(becomes_copy),
            ],
            copies: i32::from(becomes_copy) - i32::from(self.is_copy),
        }
    }
}

/// What a move or a swap takes from one broker, the giver, to another, the taker.
#[derive(Clone, Copy)]
pub(super) struct Delta<const N: usize> {
    pub weight: [f64; N],
    /// Real bytes, where `weight` has a ceiling.
    pub bytes: f64,
    /// The change in the bytes that the giver, and the taker, must copy.
    pub copied: [f64; 2],
    /// The change in the number of replicas to copy.
    pub copies: i32,
}

impl<const N: usize> Delta<N> {
    /// This, and `back` in the other direction.
    pub fn against(&self, back: &Self) -> Self {
        Self {
            weight: std::array::from_fn(|measure| self.weight[measure] - back.weight[measure]),
            bytes: self.bytes - back.bytes,
            copied: [self.copied[0] + back.copied[1], self.copied[1] + back.copied[0]],
            copies: self.copies + back.copies,
        }
    }
}
