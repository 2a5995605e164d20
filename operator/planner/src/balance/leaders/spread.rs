//! Spreads the leaders of each busy topic.

use itertools::Itertools;

use super::super::layout::Layout;
use super::super::model::{BYTES, PartitionModel};
use super::super::repair::breaks_its_shape;
use super::super::shares::Shares;
use super::chains;
use super::policy::is_unranked;
use super::shares::LeaderShares;
use super::state::Leadership;

pub(super) fn run(leadership: &mut Leadership) {
    for (topic, parts) in leadership.model.busy_topics.iter().enumerate() {
        if (0..leadership.loads.len()).all(|broker| leadership.headroom[(topic, broker)] >= 0) {
            continue;
        }
        let place = |part: usize| leadership.choices.partition_point(|choice| choice.part < part);
        let choices = place(parts.start)..place(parts.end);
        for choice in choices.clone() {
            let headroom = |broker: usize| leadership.headroom[(topic, broker)];
            let emptiest = leadership.successors(choice).max_by(|&a, &b| {
                let by_surplus = leadership.surplus(b).total_cmp(&leadership.surplus(a));
                headroom(a).cmp(&headroom(b)).then(by_surplus)
            });
            let left = headroom(leadership.choices[choice].leader);
            if let Some(to) = emptiest.filter(|&to| left <= 0 && headroom(to) > (left + 1).max(0)) {
                leadership.transfer(choice, to);
            }
        }
        let over = |it: &Leadership, broker: usize| -f64::from(it.headroom[(topic, broker)]);
        chains::pass_along(leadership, choices, over, |_, _, _| true);
    }
}

/// Where no order spreads a topic, gives its smallest partitions to brokers that may lead more.
pub(in super::super) fn copy_to_spread(
    layout: &mut Layout,
    replicas: &Shares,
    goal: &LeaderShares,
) {
    let model = layout.model;
    let (mut may_lead, mut may_hold) = (goal.headroom(layout), replicas.headroom(layout));
    // Another place for a replica that is being copied anyway costs nothing.
    let price = |layout: &Layout, part: &PartitionModel, from: usize| {
        if layout.origin.holds(part, from) { part.source.copy_bytes() } else { 0 }
    };
    let cheapest_first = model.busy_parts().sorted_by_cached_key(|(_, part)| {
        layout.lists.brokers(part).map(|from| price(layout, part, from)).min()
    });
    for (topic, part) in cheapest_first {
        let is_crowded = |&leader: &usize| may_lead[(topic, leader)] < 0 && part.anchor.is_none();
        let Some(leader) = layout.lists.leader(part).filter(is_crowded) else { continue };
        if !layout.is_free(part) || !is_unranked(layout, part) || breaks_its_shape(layout, part) {
            continue;
        }
        let takers = (0..model.nodes.len())
            .filter(|&to| may_lead[(topic, to)] > 0 && may_hold[(topic, to)] > 0)
            .filter(|&to| model.nodes[to].rank == model.nodes[leader].rank)
            .filter(|&to| layout.has_room(to, part.weight[BYTES]));
        let surplus = |b: usize| layout.loads[b][BYTES] - replicas.loads[b][BYTES];
        let cost = |&(to, from): &(usize, usize)| {
            (price(layout, part, from), (surplus(to) - surplus(from)) as i64)
        };
        let best = (takers.cartesian_product(layout.lists.brokers(part)))
            .filter(|&(to, from)| model.nodes[from].open && layout.may_move(part, from, to))
            .min_by_key(cost);
        let Some((to, from)) = best else { continue };
        layout.replace(part, from, to);
        layout.lists.set_leader(part, to);
        for (headroom, from) in [(&mut may_hold, from), (&mut may_lead, leader)] {
            headroom[(topic, from)] += 1;
            headroom[(topic, to)] -= 1;
        }
    }
}
