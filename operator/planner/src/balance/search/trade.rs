//! Finds and makes the best trades between two brokers.

use std::collections::BinaryHeap;

use super::super::model::{BYTES, RATE};
use super::ledger::{LOOKUP, Ledger, Terms};
use super::shift::{Replica, Shift};

/// One look at two brokers makes a move for every so many of their replicas.
const REPLICAS_PER_MOVE: usize = 48;
/// A swap is sought among this many of each broker's replicas, and a few of the heaviest.
const SWAP_SAMPLE: usize = 48;
const SWAP_HEAVIEST: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Single moves that leave their topic at least as well spread.
    SpreadingMoves,
    AnyMoves,
    Swaps,
}

/// Returns whether anything changed hands.
pub(super) fn attempt(ledger: &mut Ledger, broker: usize, partner: usize, effort: Effort) -> bool {
    ledger.spend(LOOKUP + ledger.movable(broker).len() + ledger.movable(partner).len());
    ledger.has_budget()
        && match effort {
            Effort::Swaps => swap(ledger, broker, partner),
            _ => move_best(ledger, broker, partner, effort),
        }
}

fn move_best(ledger: &mut Ledger, broker: usize, partner: usize, effort: Effort) -> bool {
    let mut moves = Vec::new();
    for (from, to) in [(broker, partner), (partner, broker)] {
        for (at, replica) in ledger.movable(from).iter().enumerate() {
            let guess = replica.shift(!replica.may_be_home(to));
            let appeal = appeal(ledger, replica, &guess, (from, to), effort);
            moves.extend(appeal.map(|appeal| (appeal.to_bits(), from, at)));
        }
    }
    // Positive floats order as their bits do.
    let mut moves = BinaryHeap::from(moves);

    let replicas = ledger.movable(broker).len() + ledger.movable(partner).len();
    let offered = [broker, partner].map(|from| ledger.movable(from).to_vec());
    let mut made = 0;
    while let Some((guessed, from, at)) = moves.pop() {
        let (replica, to) =
            if from == broker { (&offered[0][at], partner) } else { (&offered[1][at], broker) };
        ledger.spend(LOOKUP);
        // The moves before it may have done its work.
        let appeal = (ledger.offer(replica, from, to))
            .and_then(|shift| appeal(ledger, replica, &shift, (from, to), effort));
        if appeal.is_some_and(|appeal| appeal >= f64::from_bits(guessed) / 2.0) {
            ledger.carry_out(replica.part, from, to);
            made += 1;
            if made > replicas / REPLICAS_PER_MOVE || !ledger.misses(broker) {
                break;
            }
        }
    }
    made > 0
}

/// A move's worth, scaled by what it does for its topic's spread.
fn appeal(
    ledger: &Ledger,
    replica: &Replica,
    shift: &Shift,
    (from, to): (usize, usize),
    effort: Effort,
) -> Option<f64> {
    let siblings = |broker| i64::from(ledger.layout.topic_replicas(replica.topic, broker));
    let factor = match (siblings(from) - siblings(to), effort) {
        (gap @ 2.., Effort::SpreadingMoves) => 4.0 * (gap * gap) as f64,
        (..=0, Effort::SpreadingMoves) => return None,
        (gap @ ..=0, _) => ((2 - gap) as f64).powi(-2),
        _ => 1.0,
    };
    Some(factor * ledger.worth(shift, from, to)?)
}

fn swap(ledger: &mut Ledger, broker: usize, partner: usize) -> bool {
    ledger.spend(LOOKUP * (ledger.movable(broker).len() + ledger.movable(partner).len()));
    let offers = |from: usize, to: usize| {
        let offer = |replica: &Replica| Some((replica.part, ledger.offer(replica, from, to)?));
        let offers = ledger.movable(from).iter().filter_map(offer);
        offers
            .filter(|(_, shift)| ledger.terms() != Terms::Free || shift.copies <= 0)
            .collect::<Vec<_>>()
    };
    let mut given = offers(broker, partner);
    if ledger.terms() == Terms::Refund {
        given.retain(|(_, shift)| shift.copies < 0);
    }
    let (given, taken) =
        (sample(given, ledger.mark()), sample(offers(partner, broker), ledger.mark()));
    ledger.spend(given.len() * taken.len());

    let mut best = None;
    for (give, out) in &given {
        for (take, back) in &taken {
            if let Some(worth) = ledger.worth(&out.against(back), broker, partner)
                && best.is_none_or(|(most, _, _)| worth > most)
            {
                best = Some((worth, *give, *take));
            }
        }
    }
    let Some((_, give, take)) = best else { return false };
    ledger.carry_out(give, broker, partner);
    ledger.carry_out(take, partner, broker);
    true
}

/// The heaviest offers, and some of every size. `turn` varies which.
fn sample(mut offers: Vec<(usize, Shift)>, turn: usize) -> Vec<(usize, Shift)> {
    if offers.len() <= SWAP_SAMPLE + 2 * SWAP_HEAVIEST {
        return offers;
    }
    let mut sample = Vec::new();
    for measure in [RATE, BYTES] {
        offers.sort_by(|a, b| a.1.weight[measure].total_cmp(&b.1.weight[measure]));
        sample.extend(offers.drain(offers.len() - SWAP_HEAVIEST..));
    }
    let stride = offers.len().div_ceil(SWAP_SAMPLE);
    sample.extend(offers.into_iter().skip(turn % stride).step_by(stride));
    sample
}
