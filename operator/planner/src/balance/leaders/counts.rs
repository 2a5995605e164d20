//! Evens out how many partitions each broker leads.

use super::super::model::LEADERS;
use super::super::penalty::TARGET;
use super::super::shares::Band;
use super::chains;
use super::state::{Choice, Leadership};

pub(super) fn run(leadership: &mut Leadership) {
    let nodes = &leadership.model.nodes;
    let bands: Vec<Band> =
        (0..nodes.len()).map(|b| leadership.goal.band(b, LEADERS, TARGET)).collect();
    let misses = |b: usize| nodes[b].open && bands[b].miss(leadership.loads[b][LEADERS]) > 0.0;
    if !(0..nodes.len()).any(misses) {
        return;
    }
    transfer_directly(leadership, |choice| choice.is_changing, 2);
    transfer_directly(leadership, |_| true, 2);
    transfer_directly(leadership, |_| true, 1);
    transfer_directly(leadership, |_| true, i32::MIN);
    for edge in [|band: &Band| band.high, |band: &Band| band.low] {
        let over =
            |it: &Leadership, broker: usize| it.loads[broker][LEADERS] - edge(&bands[broker]);
        let all = 0..leadership.choices.len();
        chains::pass_along(leadership, all, over, |it, choice, to| it.has_headroom(choice, to));
    }
}

/// Transfers leaderships from brokers over their share to brokers under it that lead at least
/// `topic_gap` fewer partitions of the topic.
fn transfer_directly(leadership: &mut Leadership, is_wanted: fn(&Choice) -> bool, topic_gap: i32) {
    for choice in 0..leadership.choices.len() {
        let from = leadership.choices[choice].leader;
        let surplus = |broker| leadership.surplus(broker);
        if surplus(from) <= 0.0 || !is_wanted(&leadership.choices[choice]) {
            continue;
        }
        let leads = |broker| leadership.siblings(choice, broker);
        let neediest = (leadership.successors(choice))
            .filter(|&to| surplus(to) < (surplus(from) - 1.001).min(0.0))
            .filter(|&to| {
                leads(from) - leads(to) >= topic_gap && leadership.has_headroom(choice, to)
            })
            .min_by(|&a, &b| surplus(a).total_cmp(&surplus(b)));
        if let Some(to) = neediest {
            leadership.transfer(choice, to);
        }
    }
}
