//! Moves replicas until every broker's bytes, replica count and write rate are in their bands.
//!
//! It is a local search that lowers one number: the brokers' squared misses, plus a price on the
//! bytes copied. A byte is cheap while its receiver still lacks bytes, and dear beyond that. When
//! no move or swap pays, the misses that remain count double and the search goes on, so it buys
//! dear bytes only when nothing else helps, and the most useful first. Only the end result is ever
//! carried out, so moving a replica a second time is free, and moving it home is a refund.

mod gauge;
mod ledger;
mod shift;
mod trade;

use self::ledger::{Ledger, Terms};
use self::trade::Effort;
use super::layout::Layout;
use super::shares::Shares;

/// How many brokers of its own rack, and of others, a broker first tries to trade with.
const FIRST_PARTNERS: usize = 3;

/// Trades that take less than this off a broker's squared miss call for a greater effort.
const MIN_PROGRESS: f64 = 0.05;

pub(super) fn run(layout: &mut Layout, goal: &Shares) {
    let mut ledger = Ledger::new(layout, goal);
    if ledger.has_moved_replicas() {
        // A drain should copy nothing else, if placing its own replicas well is enough.
        ledger.set_terms(Terms::Free);
        descend(&mut ledger, 8);
    }
    ledger.set_terms(Terms::Priced);
    descend(&mut ledger, 28);

    ledger.set_terms(Terms::Refund);
    ledger.return_unneeded();
    while ledger.is_over_lower_bound() && ledger.has_budget() && swap_for_refunds(&mut ledger) {
        ledger.return_unneeded();
    }
}

/// Searches until every broker is in its bands, or else goes back to the best placement seen.
fn descend(ledger: &mut Ledger, max_doublings: usize) {
    let (mut least_miss, mut best) = (ledger.total_miss(), ledger.mark());
    for doublings in 0..=max_doublings {
        trade_until_stuck(ledger, FIRST_PARTNERS + doublings);
        let miss = ledger.total_miss();
        if miss == 0.0 {
            return;
        }
        // Later placements cost more, so they must be clearly better.
        if miss < least_miss * 0.98 {
            (least_miss, best) = (miss, ledger.mark());
        }
        if !ledger.has_budget() {
            break;
        }
        ledger.double_the_misses();
    }
    ledger.undo_to(best);
}

/// Gives the brokers that miss a band turns, so that none takes all the best replicas.
fn trade_until_stuck(ledger: &mut Ledger, partners: usize) {
    let mut efforts = vec![Some(Effort::SpreadingMoves); ledger.broker_count()];
    loop {
        let mut missing = ledger.brokers_that_miss();
        missing.retain(|&broker| efforts[broker].is_some());
        if missing.is_empty() || !ledger.has_budget() {
            return;
        }
        for broker in missing {
            let Some(effort) = efforts[broker].filter(|_| ledger.misses(broker)) else { continue };
            let mut partners = ledger.partners(broker, partners).into_iter();
            let enough = ledger.strain(broker) * (1.0 - MIN_PROGRESS);
            let helped = partners.any(|partner| {
                trade::attempt(ledger, broker, partner, effort)
                    && (ledger.strain(broker) <= enough || !ledger.misses(broker))
            });
            efforts[broker] = match (effort, helped) {
                (_, true) => Some(Effort::SpreadingMoves),
                (Effort::SpreadingMoves, false) => Some(Effort::AnyMoves),
                (Effort::AnyMoves, false) => Some(Effort::Swaps),
                (Effort::Swaps, false) => None,
            };
        }
    }
}

fn swap_for_refunds(ledger: &mut Ledger) -> bool {
    let copied_before = ledger.copied();
    for broker in 0..ledger.broker_count() {
        for home in ledger.homes_of_copies(broker) {
            if ledger.is_over_lower_bound() {
                trade::attempt(ledger, broker, home, Effort::Swaps);
            }
        }
    }
    ledger.copied() < copied_before * 0.9999
}
