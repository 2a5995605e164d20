//! Passes leadership along, between brokers that share no partition.
//!
//! These are the augmenting paths of a flow, so if any order of the lists leaves no broker with too
//! many, this finds one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::state::Leadership;

/// By broker, and then by successor: the choices that it could hand over. Stale ones are dropped
/// when met.
type Links = Vec<BTreeMap<usize, Vec<usize>>>;

/// Transfers `choices` from the brokers that are `over` to those that are under, while it can.
pub(super) fn pass_along(
    leadership: &mut Leadership,
    choices: Range<usize>,
    over: impl Fn(&Leadership, usize) -> f64,
    may_take: impl Fn(&Leadership, usize, usize) -> bool,
) {
    let overs = || (0..leadership.loads.len()).map(|broker| over(leadership, broker));
    if !(overs().any(|over| over > 0.0) && overs().any(|over| over < 0.0)) {
        return;
    }
    let mut links: Links = vec![BTreeMap::new(); leadership.loads.len()];
    choices.for_each(|choice| link(leadership, &mut links, choice));
    while let Some(chain) = shortest(leadership, &mut links, &over, &may_take) {
        for (choice, to) in chain {
            leadership.transfer(choice, to);
            link(leadership, &mut links, choice);
        }
    }
}

fn link(leadership: &Leadership, links: &mut Links, choice: usize) {
    for to in leadership.successors(choice) {
        links[leadership.choices[choice].leader].entry(to).or_default().push(choice);
    }
}

fn shortest(
    leadership: &Leadership,
    links: &mut Links,
    over: impl Fn(&Leadership, usize) -> f64,
    may_take: impl Fn(&Leadership, usize, usize) -> bool,
) -> Option<Vec<(usize, usize)>> {
    let (over, leader) =
        (|b| over(leadership, b), |choice: usize| leadership.choices[choice].leader);
    let mut sources: Vec<usize> = (0..links.len()).filter(|&broker| over(broker) > 0.0).collect();
    sources.sort_by(|&a, &b| leadership.surplus(b).total_cmp(&leadership.surplus(a)));
    let mut queue = VecDeque::from(sources);
    let mut reached_by: Vec<Option<usize>> = vec![None; links.len()];
    while let Some(from) = queue.pop_front() {
        for (&to, link) in &mut links[from] {
            if over(to) > 0.0 || reached_by[to].is_some() {
                continue;
            }
            while link.pop_if(|choice| leader(*choice) != from).is_some() {}
            let is_usable =
                |&choice: &usize| leader(choice) == from && may_take(leadership, choice, to);
            reached_by[to] = link.iter().copied().rfind(is_usable);
            if reached_by[to].is_none() {
                continue;
            }
            if over(to) < 0.0 {
                let step = |to: usize| Some((reached_by[to]?, to));
                return Some(std::iter::successors(step(to), |&(c, _)| step(leader(c))).collect());
            }
            queue.push_back(to);
        }
    }
    None
}
