//! The search's state: each broker's replicas and penalties, and what an exchange would gain.

use itertools::Itertools;

use super::super::layout::Layout;
use super::super::model::{BYTES, Level, PartitionModel, REPLICAS};
use super::super::penalty::Penalty;
use super::super::repair::breaks_its_shape;
use super::super::topics::TopicTable;
use super::delta::{Delta, Replica};
use super::goal::Goal;

/// The price of copying a unit of bytes. It is below the penalty's slope at a band's edge, which is
/// twice the margin.
const BYTE_PRICE: f64 = 0.1;
/// Added for a unit of bytes beyond what the receiver lacked, and again for one beyond what all
/// brokers lacked.
const EXCESS_BYTE_PRICE: f64 = 16.0;
/// The price of copying a unit of replicas, however small they are.
const MOVE_PRICE: f64 = 0.05;

/// What looking a partition up costs, in exchanges evaluated.
pub(super) const LOOKUP: usize = 8;

/// Which exchanges are allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Those that copy no further replica.
    NoNewCopies,
    /// Those that gain more than they cost.
    Priced,
    /// Those that copy less, and take no broker further out of a band.
    FewerCopies,
}

struct BrokerState<const N: usize> {
    penalties: [Penalty; N],
    movable: Vec<Replica<N>>,
    /// The partition of each of those, which is far quicker to scan.
    parts: Vec<u32>,
    copied: f64,
    /// The bytes that it may copy at the base price.
    allowance: f64,
}

pub(super) struct Search<'l, 'm, const N: usize> {
    pub layout: &'l mut Layout<'m>,
    goal: &'l Goal<'l, N>,
    brokers: Vec<BrokerState<N>>,
    /// The brokers that take part in exchanges.
    open: Vec<usize>,
    /// Whether any replica could change its rack.
    crosses_racks: bool,
    stage: Stage,
    copied: f64,
    /// The bytes that brokers lack of their shares: the least that perfect balance copies.
    lower_bound: f64,
    /// A typical band's unit in each measure.
    units: [f64; 3],
    /// How many more partitions of each busy topic each broker may hold, and lead.
    headroom: TopicTable,
    leader_headroom: TopicTable,
    /// Every move so far: the partition, from, to.
    undo_log: Vec<(usize, usize, usize)>,
    /// How many more exchanges may be evaluated. Unlike a deadline, this gives the same result on
    /// any machine.
    budget: usize,
}

impl<'l, 'm, const N: usize> Search<'l, 'm, N> {
    pub fn new(layout: &'l mut Layout<'m>, goal: &'l Goal<'l, N>) -> Self {
        let model = layout.model;
        let penalties = goal.penalties(layout);
        let broker_state = |broker: usize| BrokerState {
            penalties: penalties[broker],
            movable: Vec::new(),
            parts: Vec::new(),
            copied: 0.0,
            allowance: goal.share(broker, BYTES),
        };
        let mut brokers: Vec<BrokerState<N>> = (0..model.nodes.len()).map(broker_state).collect();
        let mut crosses_racks = false;
        for (index, part) in model.parts.iter().enumerate() {
            let domain = &model.domains[part.domain];
            let may_move =
                part.may_balance && !breaks_its_shape(layout, part) && goal.lets_move(layout, part);
            let is_free = layout.is_free(part);
            for broker in layout.origin.brokers(part) {
                brokers[broker].allowance -= goal.replicas.weight(part)[BYTES];
            }
            for broker in layout.lists.brokers(part) {
                let is_copy = !layout.origin.holds(part, broker);
                brokers[broker].copied += f64::from(is_copy) * part.source.copy_bytes() as f64;
                if may_move && (is_copy || is_free) {
                    brokers[broker].movable.push(Replica::new(layout, goal, index, broker));
                    brokers[broker].parts.push(index as u32);
                    crosses_racks |= part.replication_factor != domain.reach[Level::Rack as usize];
                }
            }
        }
        let open: Vec<usize> = (0..brokers.len()).filter(|&b| model.nodes[b].open).collect();
        let unit = |m: usize| open.iter().map(|&b| brokers[b].penalties[m].unit()).sum::<f64>();
        Self {
            units: [0, 1, 2].map(|measure| unit(measure) / open.len() as f64),
            copied: brokers.iter().map(|broker_state| broker_state.copied).sum(),
            lower_bound: open.iter().map(|&broker| brokers[broker].allowance.max(0.0)).sum(),
            headroom: goal.replicas.headroom(layout),
            leader_headroom: goal.leaders.map(|it| it.headroom(layout)).unwrap_or_default(),
            stage: Stage::Priced,
            undo_log: Vec::new(),
            budget: 0,
            layout,
            goal,
            brokers,
            open,
            crosses_racks,
        }
    }

    /// Starts a stage of the search afresh.
    pub fn begin_stage(&mut self, stage: Stage) {
        self.stage = stage;
        let size = 100 * self.layout.model.parts.len();
        self.budget = match (stage, self.goal.leaders) {
            (Stage::Priced, None) => 20_000_000 + 4 * size,
            (Stage::Priced, Some(_)) => 15_000_000,
            _ => 5_000_000 + size,
        };
        for broker_state in &mut self.brokers {
            broker_state.allowance = broker_state.allowance.max(broker_state.copied);
            broker_state.penalties.iter_mut().for_each(Penalty::reset);
        }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn spend(&mut self, exchanges: usize) {
        self.budget = self.budget.saturating_sub(exchanges);
    }

    pub fn has_budget(&self) -> bool {
        self.budget > 0
    }

    pub fn broker_count(&self) -> usize {
        self.brokers.len()
    }

    pub fn part(&self, index: usize) -> &'m PartitionModel<'m> {
        &self.layout.model.parts[index]
    }

    pub fn movable(&self, broker: usize) -> &[Replica<N>] {
        &self.brokers[broker].movable
    }

    pub fn copied(&self) -> f64 {
        self.copied
    }

    pub fn is_over_lower_bound(&self) -> bool {
        self.copied > self.lower_bound
    }

    pub fn has_moved_replicas(&self) -> bool {
        self.open.iter().any(|&broker| self.copies(broker).next().is_some())
    }

    pub fn misses(&self, broker: usize) -> bool {
        self.miss(broker) > 0.0
    }

    pub fn penalty(&self, broker: usize) -> f64 {
        self.brokers[broker].penalties.iter().map(Penalty::value).sum()
    }

    pub fn total_miss(&self) -> f64 {
        self.open.iter().map(|&broker| self.miss(broker)).sum()
    }

    /// The brokers that are outside a band, the furthest first.
    pub fn brokers_that_miss(&self) -> Vec<usize> {
        let missing = self.open.iter().copied().filter(|&b| self.misses(b));
        missing.sorted_by(|&a, &b| self.miss(b).total_cmp(&self.miss(a))).collect()
    }

    pub fn double_penalties(&mut self) {
        for (broker, broker_state) in self.brokers.iter_mut().enumerate() {
            broker_state.penalties.iter_mut().for_each(Penalty::double_if_missing);
            // Room must come to outweigh whatever else misses.
            if self.layout.is_overfull(broker) {
                broker_state.penalties[BYTES].double_if_missing();
            }
        }
    }

    /// The brokers whose surpluses best offset this one's: `count` in its rack, and `count` outside.
    pub fn partners(&self, broker: usize, count: usize) -> Vec<usize> {
        let nodes = &self.layout.model.nodes;
        let is_near = |other: usize| nodes[other].rack == nodes[broker].rack;
        let likeness = |other: usize| -> f64 {
            let surplus =
                |m: usize| self.brokers[other].penalties[m].load - self.goal.share(other, m);
            (0..N).map(|m| self.brokers[broker].penalties[m].gradient() * surplus(m)).sum()
        };
        let mut others: Vec<(f64, usize)> = (self.open.iter().copied())
            .filter(|&other| other != broker && (self.crosses_racks || is_near(other)))
            .map(|other| (likeness(other), other))
            .collect();
        others.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut taken = [0, 0];
        let within_count = |&other: &usize| {
            taken[usize::from(is_near(other))] += 1;
            taken[usize::from(is_near(other))] <= count
        };
        others.into_iter().map(|(_, other)| other).filter(within_count).collect()
    }

    /// The brokers that this one's new replicas come from.
    pub fn homes_of_copies(&self, broker: usize) -> Vec<usize> {
        self.copies(broker).flat_map(|c| self.homes(c.part)).sorted_unstable().dedup().collect()
    }

    /// What moving the replica would change, if the rules allow it.
    pub fn candidate(&self, replica: &Replica<N>, from: usize, to: usize) -> Option<Delta<N>> {
        let part = self.part(replica.part);
        let is_allowed =
            self.layout.may_move(part, from, to) && self.goal.lets_take(self.layout, part, to);
        is_allowed.then(|| replica.delta(!self.layout.origin.holds(part, to)))
    }

    /// How many more partitions of the busy topic the broker may hold.
    pub fn headroom(&self, topic: usize, broker: usize) -> i32 {
        self.headroom[(topic, broker)]
    }

    /// Whether the move, with that of `back` the other way, would crowd a busy topic on `to`.
    pub fn crowds(&self, index: usize, from: usize, to: usize, back: Option<usize>) -> bool {
        let part = self.part(index);
        let Some(topic) = part.busy_topic else { return false };
        let sibling = back.map(|back| self.part(back)).filter(|back| back.topic == part.topic);
        let leads = |part, broker| self.goal.counts_as_leader(self.layout, part, broker);
        let adds_leader = leads(part, from) && !sibling.is_some_and(|back| leads(back, to));
        let is_over = (sibling.is_none() && self.headroom[(topic, to)] <= 0)
            || (adds_leader && self.leader_headroom[(topic, to)] <= 0);
        is_over && !self.layout.is_overfull(from)
    }

    /// The penalty that `delta` removes less its price, if that is positive and the stage allows it.
    pub fn gain(&self, delta: &Delta<N>, from: usize, to: usize) -> Option<f64> {
        self.gain_or_loss(delta, from, to).filter(|&gain| gain > 1e-6)
    }

    pub fn gain_or_loss(&self, delta: &Delta<N>, from: usize, to: usize) -> Option<f64> {
        if (self.stage == Stage::NoNewCopies && delta.copies > 0)
            || !self.layout.has_room(to, delta.bytes)
            || !self.layout.has_room(from, -delta.bytes)
        {
            return None;
        }
        let (giver, taker) = (&self.brokers[from], &self.brokers[to]);
        let copied = delta.copied[0] + delta.copied[1];
        let base_price = BYTE_PRICE * copied / self.units[BYTES]
            + MOVE_PRICE * f64::from(delta.copies) / self.units[REPLICAS];
        let mut reduction = 0.0;
        for measure in 0..N {
            let weight = delta.weight[measure];
            let (given, taken) = (&giver.penalties[measure], &taker.penalties[measure]);
            if self.stage != Stage::FewerCopies {
                reduction += given.reduction(-weight) + taken.reduction(weight);
            } else if given.worsens(-weight) || taken.worsens(weight) {
                return None;
            }
        }
        let mut gain = reduction - base_price;
        if self.stage == Stage::Priced {
            let beyond = |limit: f64, sum: f64, change: f64| {
                (sum + change - limit).max(0.0) - (sum - limit).max(0.0)
            };
            let excess = beyond(giver.allowance, giver.copied, delta.copied[0])
                + beyond(taker.allowance, taker.copied, delta.copied[1])
                + beyond(self.lower_bound, self.copied, copied);
            gain -= EXCESS_BYTE_PRICE * excess / self.units[BYTES];
        }
        Some(gain)
    }

    pub fn apply_move(&mut self, index: usize, from: usize, to: usize) {
        self.undo_log.push((index, from, to));
        self.transfer(index, from, to);
    }

    pub fn mark(&self) -> usize {
        self.undo_log.len()
    }

    pub fn undo_to(&mut self, mark: usize) {
        for (index, from, to) in self.undo_log.split_off(mark).into_iter().rev() {
            self.transfer(index, to, from);
        }
    }

    /// Undoes each move that the bands turn out not to need, the largest first.
    pub fn return_unneeded(&mut self) {
        let mut copies: Vec<(Replica<N>, usize)> =
            self.open.iter().flat_map(|&b| self.copies(b).map(move |&copy| (copy, b))).collect();
        copies.sort_by(|a, b| b.0.copy_bytes.total_cmp(&a.0.copy_bytes));
        self.spend(LOOKUP * copies.len());
        for (copy, broker) in copies {
            let pays = |&home: &usize| {
                let delta = self.candidate(&copy, broker, home);
                delta.is_some_and(|delta| self.gain(&delta, broker, home).is_some())
                    && !self.crowds(copy.part, broker, home, None)
            };
            let home = self.homes(copy.part).find(pays);
            if let Some(home) = home {
                self.apply_move(copy.part, broker, home);
            }
        }
    }

    fn miss(&self, broker: usize) -> f64 {
        self.brokers[broker].penalties.iter().map(Penalty::miss).sum()
    }

    fn copies(&self, broker: usize) -> impl Iterator<Item = &Replica<N>> {
        self.brokers[broker].movable.iter().filter(|replica| replica.is_copy)
    }

    /// The open brokers that have the partition's data and would drop it.
    fn homes(&self, index: usize) -> impl Iterator<Item = usize> {
        let (layout, part) = (&*self.layout, self.part(index));
        let origin = layout.origin.brokers(part);
        origin.filter(move |&home| layout.model.nodes[home].open && !layout.lists.holds(part, home))
    }

    fn transfer(&mut self, index: usize, from: usize, to: usize) {
        let part = self.part(index);
        let weight = self.goal.weight(self.layout, part, from);
        let leads = self.goal.counts_as_leader(self.layout, part, from);
        self.layout.replace(part, from, to);
        for (broker, sign) in [(from, -1.0), (to, 1.0)] {
            if let Some(topic) = part.busy_topic {
                self.headroom[(topic, broker)] -= sign as i32;
                if leads {
                    self.leader_headroom[(topic, broker)] -= sign as i32;
                }
            }
            let broker_state = &mut self.brokers[broker];
            for (penalty, weight) in broker_state.penalties.iter_mut().zip(weight) {
                penalty.load += sign * weight;
            }
            if !self.layout.origin.holds(part, broker) {
                let copied = sign * part.source.copy_bytes() as f64;
                broker_state.copied += copied;
                self.copied += copied;
            }
        }
        let giver = &mut self.brokers[from];
        let at = giver.parts.iter().position(|&part| part == index as u32);
        let at = at.expect("only a movable replica is moved");
        giver.movable.swap_remove(at);
        giver.parts.swap_remove(at);
        let replica = Replica::new(self.layout, self.goal, index, to);
        self.brokers[to].movable.push(replica);
        self.brokers[to].parts.push(index as u32);
    }
}
