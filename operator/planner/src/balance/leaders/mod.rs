//! Chooses each partition's first replica, its preferred leader.
//!
//! `policy` sorts the lists. Among the replicas of the best rank, `spread` then spreads each busy
//! topic, `counts` evens out how many partitions brokers lead, and `traffic` what they serve.

mod chains;
mod counts;
mod division;
mod policy;
mod shares;
mod spread;
mod state;
mod traffic;

use std::collections::BTreeSet;

pub(super) use self::policy::{is_unranked, obey as obey_policy};
pub(super) use self::shares::LeaderShares;
pub(super) use self::spread::copy_to_spread;
use self::state::Leadership;
use super::layout::Layout;

/// Leaves the order alone if every broker is within half the tolerance. `forced` are the partitions
/// that get a new leader in any case.
pub(super) fn reorder(layout: &mut Layout, goal: &LeaderShares, forced: &BTreeSet<usize>) {
    if goal.excess(layout) == 0.0 {
        return;
    }
    let mut leadership = Leadership::new(layout, goal, forced);
    spread::run(&mut leadership);
    counts::run(&mut leadership);
    traffic::run(&mut leadership);
    for choice in &leadership.choices {
        let part = &layout.model.parts[choice.part];
        if layout.lists.leader(part) != Some(choice.leader) {
            layout.lists.set_leader(part, choice.leader);
        }
    }
}
