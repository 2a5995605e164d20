//! The search's books: who holds what, how far each broker is off, and what a trade is worth.

use super::super::layout::Layout;
use super::super::model::{BYTES, Part, REPLICAS, Weight};
use super::super::shares::{Band, Shares};

/// The part of the tolerance to get within: a hair under half, so that rounding can't matter.
const TARGET: f64 = 0.495;
/// A load is pulled this many units past its band's edge, or the pull would fade just outside it.
const OVERREACH: f64 = 0.2;
/// For a unit of bytes. It is under the pull at a band's edge, which is twice the overreach.
const CHEAP: f64 = 0.1;
/// For a unit of bytes beyond what the receiver lacked, and again beyond what all brokers lacked.
const DEAR: f64 = 16.0;
/// For a unit of replicas, however small they are.
const PER_MOVE: f64 = 0.05;

/// Which trades are allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    /// Those that copy no further replica.
    Free,
    /// Those that gain more than they cost.
    Priced,
    /// Those that copy less, and take no broker further out of a band.
    Refund,
}

/// What a move or a swap shifts from one broker, the giver, to another, the taker.
#[derive(Clone, Copy)]
pub(super) struct Shift {
    pub weight: Weight,
    /// Real bytes, where `weight` has a ceiling.
    bytes: f64,
    /// The change in the bytes that the giver, and the taker, must copy.
    copied: [f64; 2],
    /// The change in the number of replicas to copy.
    pub copies: i32,
}

impl Shift {
    /// This, and `back` in the other direction.
    pub fn against(&self, back: &Self) -> Self {
        Self {
            weight: [0, 1, 2].map(|measure| self.weight[measure] - back.weight[measure]),
            bytes: self.bytes - back.bytes,
            copied: [self.copied[0] + back.copied[1], self.copied[1] + back.copied[0]],
            copies: self.copies + back.copies,
        }
    }
}

/// One measure of one broker.
#[derive(Clone, Copy)]
struct Gauge {
    load: f64,
    band: Band,
    /// The band, less the overreach.
    calm: (f64, f64),
    /// What a squared miss of one byte or one replica counts for.
    stiffness: f64,
}

impl Gauge {
    fn stretch(&self, load: f64) -> f64 {
        (load - self.calm.1).max(0.0) - (self.calm.0 - load).max(0.0)
    }

    fn relief(&self, change: f64) -> f64 {
        let (before, after) = (self.stretch(self.load), self.stretch(self.load + change));
        self.stiffness * (before * before - after * after)
    }

    fn pull(&self) -> f64 {
        2.0 * self.stiffness * self.stretch(self.load)
    }
}

struct Account {
    gauges: [Gauge; 3],
    /// The partitions whose replica here may move.
    movable: Vec<usize>,
    copied: f64,
    /// The bytes that it may copy cheaply.
    allowance: f64,
}

pub(super) struct Ledger<'l, 'm> {
    pub layout: &'l mut Layout<'m>,
    goal: &'l Shares,
    accounts: Vec<Account>,
    /// The brokers that trade.
    open: Vec<usize>,
    crosses_racks: bool,
    terms: Terms,
    copied: f64,
    lower_bound: f64,
    /// A typical band's unit in each measure.
    units: Weight,
    /// Every move so far: the partition, from, to.
    journal: Vec<(usize, usize, usize)>,
    /// How many more trades may be weighed. It stands in for a deadline, and gives the same result
    /// on any machine.
    budget: usize,
}

impl<'l, 'm> Ledger<'l, 'm> {
    pub fn new(layout: &'l mut Layout<'m>, goal: &'l Shares) -> Self {
        let model = layout.model;
        let loads = goal.weigh(layout);
        let account = |broker: usize| Account {
            gauges: [0, 1, 2].map(|m| gauge(layout, goal, broker, m, loads[broker][m])),
            movable: Vec::new(),
            copied: 0.0,
            allowance: goal.loads[broker][BYTES],
        };
        let mut accounts: Vec<Account> = (0..model.nodes.len()).map(account).collect();
        let mut crosses_racks = false;
        for (index, part) in model.parts.iter().enumerate() {
            let domain = &model.domains[part.domain];
            let is_whole = layout.lists.brokers(part).count() == part.replication_factor
                && layout.lists.brokers(part).all(|broker| domain.keeps[broker]);
            for broker in layout.origin.brokers(part) {
                accounts[broker].allowance -= goal.weight(part)[BYTES];
            }
            for broker in layout.lists.brokers(part) {
                let is_guest = !layout.origin.holds(part, broker);
                accounts[broker].copied += f64::from(is_guest) * part.weight[BYTES];
                if is_whole && part.may_balance && (is_guest || !part.busy) {
                    accounts[broker].movable.push(index);
                    crosses_racks |= part.replication_factor != domain.racks;
                }
            }
        }
        let open: Vec<usize> = (0..accounts.len()).filter(|&b| model.nodes[b].open).collect();
        let unit = |m: usize| open.iter().map(|&b| accounts[b].gauges[m].band.unit).sum::<f64>();
        Self {
            units: [0, 1, 2].map(|measure| unit(measure) / open.len() as f64),
            copied: accounts.iter().map(|account| account.copied).sum(),
            lower_bound: open.iter().map(|&broker| accounts[broker].allowance.max(0.0)).sum(),
            terms: Terms::Priced,
            journal: Vec::new(),
            budget: 0,
            layout,
            goal,
            accounts,
            open,
            crosses_racks,
        }
    }

    /// Starts a stage of the search afresh.
    pub fn set_terms(&mut self, terms: Terms) {
        self.terms = terms;
        let effort = if terms == Terms::Priced { 4 } else { 1 };
        self.budget = effort * (5_000_000 + 50 * self.layout.model.parts.len());
        for account in &mut self.accounts {
            account.allowance = account.allowance.max(account.copied);
            for gauge in &mut account.gauges {
                gauge.stiffness = gauge.band.unit.powi(-2);
            }
        }
    }

    pub fn terms(&self) -> Terms {
        self.terms
    }

    pub fn spend(&mut self, trades: usize) {
        self.budget = self.budget.saturating_sub(trades + 16);
    }

    pub fn has_budget(&self) -> bool {
        self.budget > 0
    }

    pub fn broker_count(&self) -> usize {
        self.accounts.len()
    }

    pub fn part(&self, index: usize) -> &'m Part<'m> {
        &self.layout.model.parts[index]
    }

    pub fn movable(&self, broker: usize) -> &[usize] {
        &self.accounts[broker].movable
    }

    pub fn copied(&self) -> f64 {
        self.copied
    }

    pub fn is_over_lower_bound(&self) -> bool {
        self.copied > self.lower_bound
    }

    pub fn has_moved_replicas(&self) -> bool {
        self.open.iter().any(|&broker| self.guests(broker).next().is_some())
    }

    pub fn misses(&self, broker: usize) -> bool {
        self.miss(broker) > 0.0
    }

    pub fn total_miss(&self) -> f64 {
        self.open.iter().map(|&broker| self.miss(broker)).sum()
    }

    /// The worst first.
    pub fn brokers_that_miss(&self) -> Vec<usize> {
        let mut brokers: Vec<usize> =
            self.open.iter().copied().filter(|&b| self.misses(b)).collect();
        brokers.sort_by(|&a, &b| self.miss(b).total_cmp(&self.miss(a)));
        brokers
    }

    pub fn double_the_misses(&mut self) {
        let gauges = self.accounts.iter_mut().flat_map(|account| &mut account.gauges);
        for gauge in gauges.filter(|gauge| gauge.band.miss(gauge.load) > 0.0) {
            gauge.stiffness *= 2.0;
        }
    }

    /// The brokers that are most the opposite of this one: `count` in its rack, `count` outside.
    pub fn partners(&self, broker: usize, count: usize) -> Vec<usize> {
        let nodes = &self.layout.model.nodes;
        let is_near = |other: usize| nodes[other].rack == nodes[broker].rack;
        let likeness = |other: usize| -> f64 {
            let surplus =
                |m: usize| self.accounts[other].gauges[m].load - self.goal.loads[other][m];
            (0..3).map(|m| self.accounts[broker].gauges[m].pull() * surplus(m)).sum()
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
    pub fn homes_of_guests(&self, broker: usize) -> Vec<usize> {
        let mut homes: Vec<usize> = self.guests(broker).flat_map(|p| self.homes(p)).collect();
        homes.sort_unstable();
        homes.dedup();
        homes
    }

    /// What moving the replica would shift, if the rules and the terms allow it.
    pub fn offer(&self, index: usize, from: usize, to: usize) -> Option<Shift> {
        let part = self.part(index);
        let [was_copy, is_copy] = [from, to].map(|b| !self.layout.origin.holds(part, b));
        if (self.terms == Terms::Free && is_copy && !was_copy)
            || !self.layout.may_move(part, from, to)
        {
            return None;
        }
        let bytes = part.weight[BYTES];
        Some(Shift {
            weight: self.goal.weight(part),
            bytes,
            copied: [-bytes * f64::from(was_copy), bytes * f64::from(is_copy)],
            copies: i32::from(is_copy) - i32::from(was_copy),
        })
    }

    /// What the shift is worth under the terms, if anything.
    pub fn worth(&self, shift: &Shift, from: usize, to: usize) -> Option<f64> {
        if !self.layout.has_room(to, shift.bytes) || !self.layout.has_room(from, -shift.bytes) {
            return None;
        }
        let (giver, taker) = (&self.accounts[from], &self.accounts[to]);
        let copied = shift.copied[0] + shift.copied[1];
        let base_price = CHEAP * copied / self.units[BYTES]
            + PER_MOVE * f64::from(shift.copies) / self.units[REPLICAS];
        let mut relief = 0.0;
        for measure in 0..3 {
            let weight = shift.weight[measure];
            let (given, taken) = (&giver.gauges[measure], &taker.gauges[measure]);
            if self.terms != Terms::Refund {
                relief += given.relief(-weight) + taken.relief(weight);
            } else if given.band.miss(given.load - weight) > given.band.miss(given.load)
                || taken.band.miss(taken.load + weight) > taken.band.miss(taken.load)
            {
                return None;
            }
        }
        let mut worth = relief - base_price;
        if self.terms == Terms::Priced {
            let beyond = |limit: f64, sum: f64, change: f64| {
                (sum + change - limit).max(0.0) - (sum - limit).max(0.0)
            };
            let dear = beyond(giver.allowance, giver.copied, shift.copied[0])
                + beyond(taker.allowance, taker.copied, shift.copied[1])
                + beyond(self.lower_bound, self.copied, copied);
            worth -= DEAR * dear / self.units[BYTES];
        }
        (worth > 1e-6).then_some(worth)
    }

    pub fn carry_out(&mut self, index: usize, from: usize, to: usize) {
        self.journal.push((index, from, to));
        self.transfer(index, from, to);
    }

    pub fn mark(&self) -> usize {
        self.journal.len()
    }

    pub fn undo_to(&mut self, mark: usize) {
        for (index, from, to) in self.journal.split_off(mark).into_iter().rev() {
            self.transfer(index, to, from);
        }
    }

    /// Takes back each move that the bands turn out not to need, the largest first.
    pub fn return_unneeded(&mut self) {
        let mut guests: Vec<(usize, usize)> =
            self.open.iter().flat_map(|&b| self.guests(b).map(move |part| (part, b))).collect();
        guests.sort_by_key(|&(part, _)| std::cmp::Reverse(self.part(part).source.size_bytes));
        self.spend(guests.len());
        for (part, broker) in guests {
            let pays = |&home: &usize| {
                let shift = self.offer(part, broker, home);
                shift.is_some_and(|shift| self.worth(&shift, broker, home).is_some())
            };
            let home = self.homes(part).find(pays);
            if let Some(home) = home {
                self.carry_out(part, broker, home);
            }
        }
    }

    fn miss(&self, broker: usize) -> f64 {
        self.accounts[broker].gauges.iter().map(|gauge| gauge.band.miss(gauge.load)).sum()
    }

    /// The partitions that the broker would have to copy.
    fn guests(&self, broker: usize) -> impl Iterator<Item = usize> {
        let is_guest = move |&part: &usize| !self.layout.origin.holds(self.part(part), broker);
        self.accounts[broker].movable.iter().copied().filter(is_guest)
    }

    /// The open brokers that have the partition's data and would drop it.
    fn homes(&self, index: usize) -> impl Iterator<Item = usize> {
        let (layout, part) = (&*self.layout, self.part(index));
        let origin = layout.origin.brokers(part);
        origin.filter(move |&home| layout.model.nodes[home].open && !layout.lists.holds(part, home))
    }

    fn transfer(&mut self, index: usize, from: usize, to: usize) {
        let part = self.part(index);
        self.layout.replace(part, from, to);
        for (broker, sign) in [(from, -1.0), (to, 1.0)] {
            let account = &mut self.accounts[broker];
            for (gauge, weight) in account.gauges.iter_mut().zip(self.goal.weight(part)) {
                gauge.load += sign * weight;
            }
            if !self.layout.origin.holds(part, broker) {
                account.copied += sign * part.weight[BYTES];
                self.copied += sign * part.weight[BYTES];
            }
        }
        let movable = &mut self.accounts[from].movable;
        let at = movable.iter().position(|&held| held == index);
        movable.swap_remove(at.expect("only a movable replica is moved"));
        self.accounts[to].movable.push(index);
    }
}

fn gauge(layout: &Layout, goal: &Shares, broker: usize, measure: usize, load: f64) -> Gauge {
    let mut band = goal.band(broker, measure, TARGET);
    let mut overreach = OVERREACH * band.unit;
    if measure == REPLICAS {
        overreach = overreach.floor();
    } else if measure == BYTES {
        band.high = band.high.min(layout.model.nodes[broker].disk_limit);
        band.low = band.low.min(band.high - band.unit);
    }
    let calm = (band.low + overreach, band.high - overreach);
    Gauge { load, band, calm, stiffness: band.unit.powi(-2) }
}
