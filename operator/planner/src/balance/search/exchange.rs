//! Finds and makes the best exchanges between two brokers.

use std::collections::BinaryHeap;

use super::super::model::{BYTES, REPLICAS};
use super::delta::{Delta, Replica};
use super::state::{LOOKUP, Search, Stage};

/// One attempt makes a move for every so many replicas that the two brokers hold.
const REPLICAS_PER_MOVE: usize = 48;
/// An attempt ends after this many moves in a row that earlier ones made needless.
const MAX_STALE: usize = 128;
/// A swap is sought among this many of each broker's replicas, and a few of the heaviest.
const SWAP_SAMPLE: usize = 48;
const SWAP_HEAVIEST: usize = 8;
const SHORTLIST: usize = 3 * SWAP_SAMPLE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Neighbourhood {
    /// Single moves that leave their topic at least as well spread.
    SpreadingMoves,
    AnyMoves,
    Swaps,
}

/// Returns whether any replica moved.
pub(super) fn attempt<const N: usize>(
    search: &mut Search<N>,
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

fn move_best<const N: usize>(
    search: &mut Search<N>,
    broker: usize,
    partner: usize,
    neighbourhood: Neighbourhood,
) -> bool {
    let guess = |search: &Search<N>, replica: &Replica<N>, (from, to)| {
        score(search, replica, &replica.delta(!replica.may_be_home(to)), (from, to), neighbourhood)
    };
    let (mut moves, mut gainful) = (Vec::new(), Vec::new());
    for (from, to) in [(broker, partner), (partner, broker)] {
        for replica in search.movable(from) {
            if let Some(score) = guess(search, replica, (from, to)) {
                // Positive floats order as their bits do.
                moves.push((score.to_bits(), from, gainful.len()));
                gainful.push(*replica);
            }
        }
    }
    let mut moves = BinaryHeap::from(moves);

    let replicas = search.movable(broker).len() + search.movable(partner).len();
    let (mut made, mut stale) = (0, 0);
    while let Some((guessed, from, at)) = moves.pop() {
        let to = if from == broker { partner } else { broker };
        let replica = gainful[at];
        // The moves before it may have done its work.
        let still_gains = |score: f64| score >= f64::from_bits(guessed) / 2.0;
        if !guess(search, &replica, (from, to)).is_some_and(still_gains) {
            stale += 1;
            if stale > MAX_STALE {
                break;
            }
            continue;
        }
        search.spend(LOOKUP);
        let score = (search.candidate(&replica, from, to))
            .filter(|_| !search.crowds(replica.part, from, to, None))
            .and_then(|delta| score(search, &replica, &delta, (from, to), neighbourhood));
        if score.is_some_and(still_gains) {
            search.apply_move(replica.part, from, to);
            (made, stale) = (made + 1, 0);
            if made > replicas / REPLICAS_PER_MOVE || !search.misses(broker) {
                break;
            }
        }
    }
    made > 0
}

/// A move's gain, scaled by what it does for its topic's spread.
fn score<const N: usize>(
    search: &Search<N>,
    replica: &Replica<N>,
    delta: &Delta<N>,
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

fn swap<const N: usize>(search: &mut Search<N>, broker: usize, partner: usize) -> bool {
    let stage = search.stage();
    let mut candidates = |from: usize, to: usize, most_copies: i32| {
        let is_wanted = |delta: &Delta<N>| delta.copies <= most_copies;
        let replicas = search.movable(from).iter();
        let likely = replicas.filter(|replica| is_wanted(&replica.delta(!replica.may_be_home(to))));
        let likely = shortlist(likely.collect(), search.mark());
        let candidate = |replica: &&Replica<N>| {
            Some((replica.part, search.candidate(replica, from, to).filter(is_wanted)?))
        };
        let candidates = likely.iter().filter_map(candidate).collect();
        search.spend(LOOKUP * likely.len());
        sample(candidates, search.mark())
    };
    let (given, taken) = match stage {
        Stage::NoNewCopies => (candidates(broker, partner, 0), candidates(partner, broker, 0)),
        Stage::Priced => (candidates(broker, partner, 1), candidates(partner, broker, 1)),
        Stage::FewerCopies => (candidates(broker, partner, -1), candidates(partner, broker, 1)),
    };
    search.spend(given.len() * taken.len());

    let mut best = None;
    for (give, out) in &given {
        for (take, back) in &taken {
            if let Some(gain) = search.gain(&out.against(back), broker, partner)
                && best.is_none_or(|(most, _, _)| gain > most)
                && !search.crowds(*give, broker, partner, Some(*take))
                && !search.crowds(*take, partner, broker, Some(*give))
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

/// Thins a large broker's replicas out before the rules are looked up, keeping the heaviest.
fn shortlist<const N: usize>(mut replicas: Vec<&Replica<N>>, turn: usize) -> Vec<&Replica<N>> {
    if replicas.len() <= 2 * SHORTLIST {
        return replicas;
    }
    let mut shortlist = Vec::new();
    for measure in (0..N).filter(|measure| measure % 3 != REPLICAS) {
        let rest = replicas.len() - 2 * SWAP_HEAVIEST;
        // Weights are not negative, so they order as their bits do.
        replicas.select_nth_unstable_by_key(rest, |it| (it.weight[measure].to_bits(), it.part));
        shortlist.extend(replicas.drain(rest..));
    }
    let stride = replicas.len().div_ceil(SHORTLIST);
    shortlist.extend(replicas.into_iter().skip(turn % stride).step_by(stride));
    shortlist
}

/// The heaviest candidates, and some of every size. `turn` varies which.
fn sample<const N: usize>(
    mut candidates: Vec<(usize, Delta<N>)>,
    turn: usize,
) -> Vec<(usize, Delta<N>)> {
    if candidates.len() <= SWAP_SAMPLE + N / 3 * 2 * SWAP_HEAVIEST {
        return candidates;
    }
    let lighter = |a: &(usize, Delta<N>), b: &(usize, Delta<N>), measure: usize| {
        a.1.weight[measure].total_cmp(&b.1.weight[measure]).then(a.0.cmp(&b.0))
    };
    let mut sample = Vec::new();
    for measure in (0..N).rev().filter(|measure| measure % 3 != REPLICAS) {
        let rest = candidates.len() - SWAP_HEAVIEST;
        candidates.select_nth_unstable_by(rest, |a, b| lighter(a, b, measure));
        sample.extend(candidates.drain(rest..));
    }
    candidates.sort_unstable_by(|a, b| lighter(a, b, BYTES));
    let stride = candidates.len().div_ceil(SWAP_SAMPLE);
    sample.extend(candidates.into_iter().skip(turn % stride).step_by(stride));
    sample
}
