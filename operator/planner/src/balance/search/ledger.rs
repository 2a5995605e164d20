//! The search's books: who holds what, how far each broker is off, and what a trade is worth.

use super::super::layout::Layout;
use super::super::model::{BYTES, Level, Part, REPLICAS, Weight};
use super::super::repair::breaks_its_shape;
use super::super::shares::Shares;
use super::gauge::Gauge;
use super::shift::{Replica, Shift};

/// For a unit of bytes. It is under the pull at a band's edge, which is twice the overreach.
const CHEAP: f64 = 0.1;
/// For a unit of bytes beyond what the receiver lacked, and again beyond what all brokers lacked.
const DEAR: f64 = 16.0;
/// For a unit of replicas, however small they are.
const PER_MOVE: f64 = 0.05;

/// What looking a partition up costs, in trades weighed.
pub(super) const LOOKUP: usize = 8;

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

struct Account {
    gauges: [Gauge; 3],
    movable: Vec<Replica>,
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
            gauges: [0, 1, 2].map(|m| Gauge::new(layout, goal, broker, m, loads[broker][m])),
            movable: Vec::new(),
            copied: 0.0,
            allowance: goal.loads[broker][BYTES],
        };
        let mut accounts: Vec<Account> = (0..model.nodes.len()).map(account).collect();
        let mut crosses_racks = false;
        for (index, part) in model.parts.iter().enumerate() {
            let domain = &model.domains[part.domain];
            let is_whole = !breaks_its_shape(layout, part);
            for broker in layout.origin.brokers(part) {
                accounts[broker].allowance -= goal.weight(part)[BYTES];
            }
            for broker in layout.lists.brokers(part) {
                let is_copy = !layout.origin.holds(part, broker);
                accounts[broker].copied += f64::from(is_copy) * part.weight[BYTES];
                if is_whole && part.may_balance && (is_copy || layout.is_free(part)) {
                    accounts[broker].movable.push(Replica::new(layout, goal, index, broker));
                    crosses_racks |= part.replication_factor != domain.reach[Level::Rack as usize];
                }
            }
        }
        let open: Vec<usize> = (0..accounts.len()).filter(|&b| model.nodes[b].open).collect();
        let unit = |m: usize| open.iter().map(|&b| accounts[b].gauges[m].unit()).sum::<f64>();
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
        self.budget = effort * (5_000_000 + 100 * self.layout.model.parts.len());
        for account in &mut self.accounts {
            account.allowance = account.allowance.max(account.copied);
            account.gauges.iter_mut().for_each(Gauge::reset);
        }
    }

    pub fn terms(&self) -> Terms {
        self.terms
    }

    pub fn spend(&mut self, trades: usize) {
        self.budget = self.budget.saturating_sub(trades);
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

    pub fn movable(&self, broker: usize) -> &[Replica] {
        &self.accounts[broker].movable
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

    pub fn strain(&self, broker: usize) -> f64 {
        self.accounts[broker].gauges.iter().map(Gauge::strain).sum()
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
        gauges.for_each(Gauge::double_if_missing);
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
    pub fn homes_of_copies(&self, broker: usize) -> Vec<usize> {
        let mut homes: Vec<usize> = self.copies(broker).flat_map(|c| self.homes(c.part)).collect();
        homes.sort_unstable();
        homes.dedup();
        homes
    }

    /// What moving the replica would shift, if the rules allow it.
    pub fn offer(&self, replica: &Replica, from: usize, to: usize) -> Option<Shift> {
        let part = self.part(replica.part);
        let is_allowed = self.layout.may_move(part, from, to);
        is_allowed.then(|| replica.shift(!self.layout.origin.holds(part, to)))
    }

    /// What the shift is worth under the terms, if anything.
    pub fn worth(&self, shift: &Shift, from: usize, to: usize) -> Option<f64> {
        if (self.terms == Terms::Free && shift.copies > 0)
            || !self.layout.has_room(to, shift.bytes)
            || !self.layout.has_room(from, -shift.bytes)
        {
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
            } else if given.worsens(-weight) || taken.worsens(weight) {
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
        let mut copies: Vec<(Replica, usize)> =
            self.open.iter().flat_map(|&b| self.copies(b).map(move |&copy| (copy, b))).collect();
        copies.sort_by(|a, b| b.0.bytes.total_cmp(&a.0.bytes));
        self.spend(LOOKUP * copies.len());
        for (copy, broker) in copies {
            let pays = |&home: &usize| {
                let shift = self.offer(&copy, broker, home);
                shift.is_some_and(|shift| self.worth(&shift, broker, home).is_some())
            };
            let home = self.homes(copy.part).find(pays);
            if let Some(home) = home {
                self.carry_out(copy.part, broker, home);
            }
        }
    }

    fn miss(&self, broker: usize) -> f64 {
        self.accounts[broker].gauges.iter().map(Gauge::miss).sum()
    }

    fn copies(&self, broker: usize) -> impl Iterator<Item = &Replica> {
        self.accounts[broker].movable.iter().filter(|replica| replica.is_copy)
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
        let at = movable.iter().position(|replica| replica.part == index);
        movable.swap_remove(at.expect("only a movable replica is moved"));
        self.accounts[to].movable.push(Replica::new(self.layout, self.goal, index, to));
    }
}
