//! Finds and makes the best exchanges between two brokers.

use std::collections::BinaryHeap;

use super::super::model::{BYTES, RATE};
use super::delta::{Delta, Replica};
use super::state::{LOOKUP, Search, Stage};

/// One attempt makes a move for every so many replicas that the two brokers hold.
const REPLICAS_PER_MOVE: usize = 48;
/// A swap is sought among this many of each broker's replicas, and a few of the heaviest.
const SWAP_SAMPLE: usize = 48;
const SWAP_HEAVIEST: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Neighbourhood {
    /// Single moves that leave their topic at least as well spread.
    SpreadingMoves,
    AnyMoves,
    Swaps,
}

/// Returns whether any replica moved.
pub(super) fn attempt(
    search: &mut Search,
    broker: usize,
    partner: usize,
    neighbourhood: Neighbourhood,
) -> bool {
    search.spend(LOOKUP + search.movable(broker).len() + search.movable(partner).len());
    search.has_budget()
        && match neighbourhood {
            Neighbourhood::Swaps => swap(search, broker, partner),
            _ => move_best(search, broker, partner, neighbourhood),
        }
}

fn move_best(
    search: &mut Search,
    broker: usize,
    partner: usize,
    neighbourhood: Neighbourhood,
) -> bool {
    let mut moves = Vec::new();
    for (from, to) in [(broker, partner), (partner, broker)] {
        for (at, replica) in search.movable(from).iter().enumerate() {
            let guess = replica.delta(!replica.may_be_home(to));
            let score = score(search, replica, &guess, (from, to), neighbourhood);
            moves.extend(score.map(|score| (score.to_bits(), from, at)));
        }
    }
    // Positive floats order as their bits do.
    let mut moves = BinaryHeap::from(moves);

    let replicas = search.movable(broker).len() + search.movable(partner).len();
    let movable = [broker, partner].map(|from| search.movable(from).to_vec());
    let mut made = 0;
    while let Some((guessed, from, at)) = moves.pop() {
        let (replica, to) =
            if from == broker { (&movable[0][at], partner) } else { (&movable[1][at], broker) };
        search.spend(LOOKUP);
        // The moves before it may have done its work.
        let score = (search.candidate(replica, from, to))
            .and_then(|delta| score(search, replica, &delta, (from, to), neighbourhood));
        if score.is_some_and(|score| score >= f64::from_bits(guessed) / 2.0) {
            search.apply_move(replica.part, from, to);
            made += 1;
            if made > replicas / REPLICAS_PER_MOVE || !search.misses(broker) {
                break;
            }
        }
    }
    made > 0
}

/// A move's gain, scaled by what it does for its topic's spread.
fn score(
    search: &Search,
    replica: &Replica,
    delta: &Delta,
    (from, to): (usize, usize),
    neighbourhood: Neighbourhood,
) -> Option<f64> {
    let siblings = |broker| i64::from(search.layout.topic_replicas(replica.topic, broker));
    let factor = match (siblings(from) - siblings(to), neighbourhood) {
        (gap @ 2.., Neighbourhood::SpreadingMoves) => 4.0 * (gap * gap) as f64,
        (..=0, Neighbourhood::SpreadingMoves) => return None,
        (gap @ ..=0, _) => ((2 - gap) as f64).powi(-2),
        _ => 1.0,
    };
    Some(factor * search.gain(delta, from, to)?)
}

fn swap(search: &mut Search, broker: usize, partner: usize) -> bool {
    search.spend(LOOKUP * (search.movable(broker).len() + search.movable(partner).len()));
    let candidates = |from: usize, to: usize| {
        let candidate =
            |replica: &Replica| Some((replica.part, search.candidate(replica, from, to)?));
        let candidates = search.movable(from).iter().filter_map(candidate);
        candidates
            .filter(|(_, delta)| search.stage() != Stage::NoNewCopies || delta.copies <= 0)
            .collect::<Vec<_>>()
    };
    let mut given = candidates(broker, partner);
    if search.stage() == Stage::FewerCopies {
        given.retain(|(_, delta)| delta.copies < 0);
    }
    let (given, taken) =
        (sample(given, search.mark()), sample(candidates(partner, broker), search.mark()));
    search.spend(given.len() * taken.len());

    let mut best = None;
    for (give, out) in &given {
        for (take, back) in &taken {
            if let Some(gain) = search.gain(&out.against(back), broker, partner)
                && best.is_none_or(|(most, _, _)| gain > most)
            {
                best = Some((gain, *give, *take));
            }
        }
    }
    let Some((_, give, take)) = best else { return false };
    search.apply_move(give, broker, partner);
    search.apply_move(take, partner, broker);
    true
}

/// The heaviest candidates, and some of every size. `turn` varies which.
fn sample(mut candidates: Vec<(usize, Delta)>, turn: usize) -> Vec<(usize, Delta)> {
    if candidates.len() <= SWAP_SAMPLE + 2 * SWAP_HEAVIEST {
        return candidates;
    }
    let mut sample = Vec::new();
    for measure in [RATE, BYTES] {
        candidates.sort_by(|a, b| a.1.weight[measure].total_cmp(&b.1.weight[measure]));
        sample.extend(candidates.drain(candidates.len() - SWAP_HEAVIEST..));
    }
    let stride = candidates.len().div_ceil(SWAP_SAMPLE);
    sample.extend(candidates.into_iter().skip(turn % stride).step_by(stride));
    sample
}
