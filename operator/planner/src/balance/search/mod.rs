//! Moves replicas until every broker's bytes, replica count and write rate are in their bands.
//!
//! It is a local search over exchanges between two brokers: a move of one replica, or a swap of two.
//! It lowers the sum of the brokers' penalties and a price on the bytes copied. The price is low
//! while the receiver lacks bytes, and high beyond that. When no exchange gains anything, the
//! remaining penalties are doubled, so the high price is paid only when nothing else helps. Only the
//! end result is carried out: a replica's second move is free, and its return to a broker that has
//! the data (a *home*) saves the copy.
//!
//! Where reordering can't even out leaders, it runs again with their three measures as well.

mod crowding;
mod delta;
mod exchange;
mod goal;
mod state;

use self::exchange::Neighbourhood;
use self::goal::Goal;
use self::state::{Search, Stage};
use super::layout::Layout;
use super::leaders::LeaderShares;
use super::shares::Shares;

/// How many brokers of its own rack, and of others, a broker first tries exchanges with.
const FIRST_PARTNERS: usize = 3;

/// If an exchange removes less than this part of a broker's penalty, a wider kind is tried.
const MIN_PROGRESS: f64 = 0.05;

pub(super) fn run(layout: &mut Layout, replicas: &Shares) {
    let goal = Goal::of_replicas(replicas);
    let mut search = Search::new(layout, &goal);
    let is_repaired = search.has_moved_replicas();
    crowding::relieve(&mut search);
    even_out(&mut search, is_repaired);
}

/// The same, but a first replica that moves takes its leadership along.
pub(super) fn run_with_leaders(layout: &mut Layout, replicas: &Shares, leaders: &LeaderShares) {
    let goal = Goal::with_leaders(replicas, leaders);
    let mut search = Search::new(layout, &goal);
    let has_copies = search.has_moved_replicas();
    even_out(&mut search, has_copies);
}

fn even_out<const N: usize>(search: &mut Search<N>, has_copies: bool) {
    if has_copies {
        // A drain should copy nothing else, if placing its own replicas well is enough.
        search.begin_stage(Stage::NoNewCopies);
        descend(search, 8);
    }
    search.begin_stage(Stage::Priced);
    descend(search, 28);

    search.begin_stage(Stage::FewerCopies);
    search.return_unneeded();
    while search.is_over_lower_bound() && search.has_budget() && swap_to_copy_less(search) {
        search.return_unneeded();
    }
}

/// Searches until every broker is in its bands, or else goes back to the best placement seen.
fn descend<const N: usize>(search: &mut Search<N>, max_doublings: usize) {
    let (mut least_miss, mut best) = (search.total_miss(), search.mark());
    let mut least_overfill = search.layout.overfill();
    for doublings in 0..=max_doublings {
        exchange_until_stuck(search, FIRST_PARTNERS + doublings);
        let miss = search.total_miss();
        if miss == 0.0 {
            return;
        }
        // Later placements cost more, so they must be clearly better. Room comes first.
        let overfill = search.layout.overfill();
        if overfill < least_overfill * 0.98
            || (overfill <= least_overfill && miss < least_miss * 0.98)
        {
            (least_overfill, least_miss, best) = (overfill, miss, search.mark());
        }
        if !search.has_budget() {
            break;
        }
        search.double_penalties();
    }
    search.undo_to(best);
}

/// The brokers outside their bands take turns, so that none gets all the best replicas.
fn exchange_until_stuck<const N: usize>(search: &mut Search<N>, partners: usize) {
    let mut neighbourhoods = vec![Some(Neighbourhood::SpreadingMoves); search.broker_count()];
    loop {
        let mut missing = search.brokers_that_miss();
        missing.retain(|&broker| neighbourhoods[broker].is_some());
        if missing.is_empty() || !search.has_budget() {
            return;
        }
        for broker in missing {
            let Some(neighbourhood) = neighbourhoods[broker].filter(|_| search.misses(broker))
            else {
                continue;
            };
            let mut partners = search.partners(broker, partners).into_iter();
            let enough = search.penalty(broker) * (1.0 - MIN_PROGRESS);
            let helped = partners.any(|partner| {
                exchange::attempt(search, broker, partner, neighbourhood)
                    && (search.penalty(broker) <= enough || !search.misses(broker))
            });
            neighbourhoods[broker] = match (neighbourhood, helped) {
                (_, true) => Some(Neighbourhood::SpreadingMoves),
                (Neighbourhood::SpreadingMoves, false) => Some(Neighbourhood::AnyMoves),
                (Neighbourhood::AnyMoves, false) => Some(Neighbourhood::Swaps),
                (Neighbourhood::Swaps, false) => None,
            };
        }
    }
}

fn swap_to_copy_less<const N: usize>(search: &mut Search<N>) -> bool {
    let copied_before = search.copied();
    for broker in 0..search.broker_count() {
        for home in search.homes_of_copies(broker) {
            if search.is_over_lower_bound() {
                exchange::attempt(search, broker, home, Neighbourhood::Swaps);
            }
        }
    }
    search.copied() < copied_before * 0.9999
}
