//! Evens out the bytes that leaders take and send, keeping their counts even and topics spread.
//!
//! Like the search for replicas, it lowers the brokers' penalties by transfers and swaps, and
//! doubles those that remain when it is stuck.

use std::collections::BinaryHeap;

use itertools::Itertools;

use super::super::model::{BYTES_IN, BYTES_OUT, Weight, add};
use super::super::penalty::{Penalty, TARGET};
use super::state::Leadership;

const MAX_DOUBLINGS: usize = 16;
/// It gives up after this many doublings that find nothing better.
const PATIENCE: usize = 6;
/// It counts as stuck once swaps remove less than this part of the penalties.
const MIN_PROGRESS: f64 = 0.05;
/// The least that a transfer must gain, since an election holds up writes for a moment.
const PRICE: f64 = 0.002;
/// A turn ends after this many transfers in a row that earlier ones made needless.
const MAX_STALE: usize = 64;
/// A swap is sought among about this many of each broker's partitions.
const SWAP_SAMPLE: usize = 24;
/// A partition is heavy from this many of a band's units.
const HEAVY: f64 = 2.0;

pub(super) fn run(leadership: &mut Leadership) {
    let mut descent = Descent::new(leadership);
    let leaders =
        |descent: &Descent| descent.leadership.choices.iter().map(|c| c.leader).collect_vec();
    let (mut least_miss, mut best) = (descent.total_miss(), leaders(&descent));
    let mut found_at = 0;
    for doublings in 0..=MAX_DOUBLINGS {
        if doublings == 2 {
            descent.part_heavy_partitions();
        }
        descent.exchange_until_stuck(doublings);
        let miss = descent.total_miss();
        if miss == 0.0 {
            return;
        }
        if miss < least_miss * 0.98 {
            (least_miss, best, found_at) = (miss, leaders(&descent), doublings);
        }
        if descent.budget == 0 || doublings >= found_at + PATIENCE {
            break;
        }
        descent.penalties.iter_mut().flatten().for_each(Penalty::double_if_missing);
    }
    best.into_iter().enumerate().for_each(|(choice, leader)| leadership.transfer(choice, leader));
}

struct Descent<'l, 'a> {
    leadership: &'l mut Leadership<'a>,
    /// By broker.
    penalties: Vec<[Penalty; 3]>,
    /// By broker: the choices that it is a candidate of.
    choices: Vec<Vec<usize>>,
    /// How many more transfers and swaps may be evaluated.
    budget: usize,
}

impl<'l, 'a> Descent<'l, 'a> {
    fn new(leadership: &'l mut Leadership<'a>) -> Self {
        let loads = leadership.loads.iter().enumerate();
        let penalties =
            loads.map(|(broker, &load)| leadership.goal.penalty(broker, load)).collect();
        let mut choices = vec![Vec::new(); leadership.loads.len()];
        for choice in 0..leadership.choices.len() {
            leadership.candidates(choice).iter().for_each(|&broker| choices[broker].push(choice));
        }
        Self { budget: 5_000_000 + 100 * leadership.choices.len(), leadership, penalties, choices }
    }

    fn miss(&self, broker: usize) -> f64 {
        let is_open = self.leadership.model.nodes[broker].open;
        f64::from(is_open) * self.penalties[broker].iter().map(Penalty::miss).sum::<f64>()
    }

    /// A miss of the whole tolerance counts as well, since it may lead to copies.
    fn total_miss(&self) -> f64 {
        let Leadership { model, goal, loads, .. } = &*self.leadership;
        let open = (0..loads.len()).filter(|&broker| model.nodes[broker].open);
        let beyond = |b: usize| (0..3).map(|m| goal.band(b, m, 1.0).miss(loads[b][m])).sum::<f64>();
        open.map(|broker| self.miss(broker) + beyond(broker)).sum()
    }

    fn brokers_that_miss(&self) -> Vec<usize> {
        (0..self.penalties.len()).filter(|&broker| self.miss(broker) > 0.0).collect()
    }

    fn gain(&self, weight: Weight, from: usize, to: usize) -> f64 {
        self.reduction(from, weight.map(|weight| -weight)) + self.reduction(to, weight)
    }

    fn reduction(&self, broker: usize, change: Weight) -> f64 {
        (0..3).map(|m| self.penalties[broker][m].reduction(change[m])).sum()
    }

    fn transfer(&mut self, choice: usize, to: usize) {
        let from = self.leadership.choices[choice].leader;
        self.leadership.transfer(choice, to);
        for broker in [from, to] {
            let loads = self.penalties[broker].iter_mut().zip(self.leadership.loads[broker]);
            loads.for_each(|(penalty, load)| penalty.load = load);
        }
    }

    fn exchange_until_stuck(&mut self, turn: usize) {
        let total = |it: &Self| it.penalties.iter().flatten().map(Penalty::value).sum::<f64>();
        self.transfer_while_it_gains();
        loop {
            let enough = total(self) * (1.0 - MIN_PROGRESS);
            self.swap(turn);
            self.pass_on();
            self.transfer_while_it_gains();
            if total(self) >= enough || self.budget == 0 {
                return;
            }
        }
    }

    /// Brokers take turns at their best transfers, so that few leaders change.
    fn transfer_while_it_gains(&mut self) {
        let mut unstuck = vec![true; self.penalties.len()];
        loop {
            let mut missing = self.brokers_that_miss();
            missing.retain(|&broker| unstuck[broker]);
            if missing.is_empty() || self.budget == 0 {
                return;
            }
            missing.into_iter().for_each(|broker| unstuck[broker] = self.take_turn(broker));
        }
    }

    /// Returns whether any leader changed.
    fn take_turn(&mut self, broker: usize) -> bool {
        if self.miss(broker) == 0.0 {
            return true;
        }
        self.budget = self.budget.saturating_sub(self.choices[broker].len());
        let gainful = self.choices[broker].iter().filter_map(|&choice| {
            let (gain, _) = self.best_transfer(choice, broker)?;
            // Positive floats order as their bits do.
            (gain >= PRICE).then_some((gain.to_bits(), choice))
        });
        let mut gainful: BinaryHeap<_> = gainful.collect();
        let (mut changed, mut stale) = (false, 0);
        while let Some((gain, choice)) = gainful.pop().filter(|_| stale < MAX_STALE) {
            // The transfers before it may have done its work.
            let enough = (f64::from_bits(gain) / 2.0).max(PRICE);
            match self.best_transfer(choice, broker).filter(|&(gain, _)| gain >= enough) {
                Some((_, to)) => {
                    self.transfer(choice, to);
                    (changed, stale) = (true, 0);
                }
                None => stale += 1,
            }
            if self.miss(broker) == 0.0 {
                break;
            }
        }
        changed
    }

    /// Makes the transfers that a topic's limit bars, where the taker can pass another partition of
    /// the topic on.
    fn pass_on(&mut self) {
        for broker in self.brokers_that_miss() {
            self.budget = self.budget.saturating_sub(self.choices[broker].len());
            for at in 0..self.choices[broker].len() {
                let choice = self.choices[broker][at];
                if let Some(transfers) = self.best_pair(choice, broker) {
                    transfers.into_iter().for_each(|(choice, to)| self.transfer(choice, to));
                }
            }
        }
    }

    fn best_pair(&self, choice: usize, broker: usize) -> Option<[(usize, usize); 2]> {
        let leadership = &*self.leadership;
        let it = &leadership.choices[choice];
        let topic = it.busy_topic.filter(|_| self.miss(broker) > 0.0)?;
        let first = leadership.model.busy_topics[topic].start;
        let (mut most, mut best) = (2.0 * PRICE, None);
        let is_barred = |&to: &usize| {
            (it.leader == broker || to == broker) && !leadership.has_headroom(choice, to)
        };
        for via in leadership.successors(choice).filter(is_barred) {
            let held = &self.choices[via];
            let start = held.partition_point(|&other| leadership.choices[other].part < first);
            let siblings = held[start..]
                .iter()
                .take(SWAP_SAMPLE)
                .map(|&other| (other, &leadership.choices[other]));
            for (other, next) in siblings.take_while(|(_, next)| next.busy_topic == it.busy_topic) {
                let is_free = |&to: &usize| {
                    next.leader == via && to != it.leader && leadership.has_headroom(other, to)
                };
                for to in leadership.successors(other).filter(is_free) {
                    let gain = self.reduction(it.leader, it.weight.map(|weight| -weight))
                        + self.reduction(via, [0, 1, 2].map(|m| it.weight[m] - next.weight[m]))
                        + self.reduction(to, next.weight);
                    if gain > most {
                        (most, best) = (gain, Some([(choice, via), (other, to)]));
                    }
                }
            }
        }
        best
    }

    /// The best way for the broker to give the choice up, or else to take it.
    fn best_transfer(&self, choice: usize, broker: usize) -> Option<(f64, usize)> {
        let it = &self.leadership.choices[choice];
        (self.leadership.successors(choice))
            .filter(|&to| {
                (it.leader == broker || to == broker) && self.leadership.has_headroom(choice, to)
            })
            .map(|to| (self.gain(it.weight, it.leader, to), to))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Has each broker that misses make its best swap with every other.
    fn swap(&mut self, turn: usize) {
        for broker in self.brokers_that_miss() {
            // By partner: what the broker could give it, and take from it.
            let mut offers = vec![(Vec::new(), Vec::new()); self.penalties.len()];
            self.budget = self.budget.saturating_sub(self.choices[broker].len());
            for &choice in &self.choices[broker] {
                match self.leadership.choices[choice].leader {
                    leader if leader != broker => offers[leader].1.push(choice),
                    _ => {
                        self.leadership.successors(choice).for_each(|to| offers[to].0.push(choice))
                    }
                }
            }
            for (partner, (mut given, taken)) in offers.into_iter().enumerate() {
                if self.miss(broker) == 0.0 || self.budget == 0 {
                    break;
                }
                given.retain(|&choice| self.leadership.choices[choice].leader == broker);
                self.budget = self.budget.saturating_sub(given.len() + taken.len());
                let (given, taken) = (self.sample(given, turn), self.sample(taken, turn));
                self.budget = self.budget.saturating_sub(given.len() * taken.len());
                if let Some((give, take)) = self.best_swap(&given, &taken, broker, partner) {
                    self.transfer(give, partner);
                    self.transfer(take, broker);
                }
            }
        }
    }

    fn best_swap(
        &self,
        given: &[usize],
        taken: &[usize],
        from: usize,
        to: usize,
    ) -> Option<(usize, usize)> {
        let leadership = &*self.leadership;
        let (mut most, mut best) = (2.0 * PRICE, None);
        for (&give, &take) in given.iter().cartesian_product(taken) {
            let (out, back) = (&leadership.choices[give], &leadership.choices[take]);
            let gain = self.gain([0, 1, 2].map(|m| out.weight[m] - back.weight[m]), from, to);
            let stays_spread = || {
                out.busy_topic == back.busy_topic
                    || (leadership.has_headroom(give, to) && leadership.has_headroom(take, from))
            };
            if gain > most && stays_spread() {
                (most, best) = (gain, Some((give, take)));
            }
        }
        best
    }

    /// The heaviest choices, and some of every weight. `turn` varies which.
    fn sample(&self, mut choices: Vec<usize>, turn: usize) -> Vec<usize> {
        const HEAVIEST: usize = SWAP_SAMPLE / 4;
        if choices.len() <= SWAP_SAMPLE + 2 * HEAVIEST {
            return choices;
        }
        let mut sample = Vec::new();
        for measure in [BYTES_IN, BYTES_OUT] {
            let weight = |choice: usize| self.leadership.choices[choice].weight[measure];
            choices.sort_by(|&a, &b| weight(a).total_cmp(&weight(b)));
            sample.extend(choices.drain(choices.len() - HEAVIEST..));
        }
        let stride = choices.len().div_ceil(SWAP_SAMPLE);
        sample.extend(choices.into_iter().skip(turn % stride).step_by(stride));
        sample
    }

    /// Parts heavy partitions that overload a broker together. No single transfer does, since the
    /// new leader is worse off until it has shed light ones.
    fn part_heavy_partitions(&mut self) {
        let goal = self.leadership.goal;
        let traffic = [BYTES_IN, BYTES_OUT];
        let (mut heavy, mut heavy_loads) = (Vec::new(), self.leadership.loads.clone());
        for (choice, it) in self.leadership.choices.iter().enumerate() {
            match traffic
                .iter()
                .any(|&m| it.weight[m] > HEAVY * self.penalties[it.leader][m].unit())
            {
                true => heavy.push(choice),
                false => add(&mut heavy_loads[it.leader], it.weight, -1.0),
            }
        }
        let fullness = |broker: usize, load: Weight| {
            let [a, b] = traffic.map(|m| load[m] / goal.band(broker, m, TARGET).high);
            a.max(b)
        };
        for choice in heavy {
            let it = &self.leadership.choices[choice];
            let (from, weight) = (it.leader, it.weight);
            let before = fullness(from, heavy_loads[from]);
            let after = |to: usize| fullness(to, [0, 1, 2].map(|m| heavy_loads[to][m] + weight[m]));
            let relieves =
                fullness(from, [0, 1, 2].map(|m| heavy_loads[from][m] - weight[m])) < before;
            let emptiest = (self.leadership.successors(choice))
                .filter(|&to| self.leadership.has_headroom(choice, to) && after(to) < before)
                .min_by(|&a, &b| after(a).total_cmp(&after(b)));
            if let Some(to) = emptiest.filter(|_| relieves && before > 0.9 && self.miss(from) > 0.0)
            {
                add(&mut heavy_loads[from], weight, -1.0);
                add(&mut heavy_loads[to], weight, 1.0);
                self.transfer(choice, to);
            }
        }
    }
}
