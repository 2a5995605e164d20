//! Computes where replicas should be, so that every broker carries its fair share.
//!
//! One round has four steps, each in a module of its own:
//!
//! 1. `shares` works out what each broker should carry, given racks, disks and what may not move.
//! 2. `repair` makes the changes that the rules force: drains, replication factors, racks, nodes.
//! 3. `search` moves replicas until bytes, replica counts and write rates are even, and no busy
//!    topic crowds a broker.
//! 4. `leaders` reorders replica lists, which copies nothing. Only where that leaves leaders uneven
//!    does `search` move replicas for them.
//!
//! Nothing here depends on a clock, a random seed or the order of the snapshot's lists.

mod layout;
mod leaders;
mod model;
mod notes;
mod penalty;
mod repair;
mod report;
mod search;
mod shares;
#[cfg(test)]
mod tests;
mod topics;
mod water_filling;

use std::collections::BTreeSet;

use self::layout::Layout;
use self::leaders::LeaderShares;
pub(crate) use self::model::DISK_LIMIT;
use self::model::Model;
pub use self::report::{
    Assessment, BlockReason, Blocked, BrokerLoad, Change, Load, Measure, Outlier, Proposal,
    format_bytes,
};
use self::shares::Shares;
pub use self::topics::CrowdedTopic;
use crate::{BrokerId, LeaderPolicy, Snapshot};

/// How far a broker may be from its fair share, unless the user says otherwise.
pub const DEFAULT_TOLERANCE_PERCENT: u32 = 10;

/// A safety net. Rounds end by themselves, since a round is kept only if it gains something.
const MAX_ROUNDS: usize = 8;

/// The least part of what is uneven that a round must remove.
const MIN_GAIN: f64 = 0.05;
/// The same for copies that only serve leaders.
const MIN_GAIN_FOR_LEADERS: f64 = 1.0 / 3.0;

/// What the balancer may and must do.
#[derive(Clone, Debug)]
pub struct Constraints<'a> {
    /// One rule for each of the snapshot's partitions, in its order. A missing one is `Leave`.
    pub rules: Vec<Rule<'a>>,
    /// The brokers to empty, dead or alive.
    pub drain: BTreeSet<BrokerId>,
    /// A cluster within this gives no plan. One outside it is brought within half of it.
    pub tolerance_percent: u32,
    /// The order of every replica list that may change.
    pub leader_policy: LeaderPolicy,
}

/// What may happen to one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    /// It stays as it is, even on a draining broker.
    Leave,
    /// Someone else puts it exactly here.
    Pinned(&'a [BrokerId]),
    /// It changes only as far as its shape, the drains and the leader policy demand.
    Repair(Shape<'a>),
    /// It may also be reordered, to even out leaders.
    Reorder(Shape<'a>),
    /// It may also move, to span more racks or nodes.
    Spread(Shape<'a>),
    /// It may also move, to even out the load.
    Balance(Shape<'a>),
}

/// What a partition's replica list must look like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape<'a> {
    /// `None` keeps the number of replicas.
    pub replication_factor: Option<usize>,
    /// Empty allows every broker.
    pub only_brokers: &'a [BrokerId],
    /// The broker that must come first, whatever the leader policy says.
    pub leader: Option<BrokerId>,
}

impl Constraints<'_> {
    /// Lets every partition move, at the default tolerance.
    pub fn everything(snapshot: &Snapshot) -> Self {
        Self {
            rules: vec![Rule::Balance(Shape::default()); snapshot.partitions.len()],
            drain: BTreeSet::new(),
            tolerance_percent: DEFAULT_TOLERANCE_PERCENT,
            leader_policy: LeaderPolicy::default(),
        }
    }
}

/// Proposes the changes that meet the constraints and even out the load, copying few bytes.
///
/// Brokers that are down or cordoned get no new replicas, and keep theirs unless they are drained.
/// A partition that is moving counts where it is going, and changes only if a rule forces it to.
pub fn balance(snapshot: &Snapshot, constraints: &Constraints) -> Proposal {
    let model = Model::new(snapshot, constraints);
    let mut layout = Layout::new(&model, model.start.clone());
    let ideal = Shares::ideal(&model);
    let before = assess_observed(&model, &ideal);

    // Rounds repeat until one changes nothing. So balancing the result again changes nothing
    // either, even where the tolerance is out of reach.
    let mut blocked = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let repairs = repair::run(&mut layout);
        blocked = repairs.blocked;
        let moved = even_out_replicas(&mut layout, repairs.changed) || repairs.changed;
        if !even_out_leaders(&mut layout, &ideal, moved) && !moved {
            break;
        }
        layout = Layout::new(&model, layout.lists);
    }

    blocked.sort_by_key(|blocked| blocked.index);
    let ideal_leaders = LeaderShares::ideal(&layout, &ideal);
    let after = report::assess(&layout, &ideal, &ideal_leaders);
    Proposal {
        changes: report::changes(&layout),
        blocked,
        notes: notes::explain(&layout, &ideal, &ideal_leaders, &after),
        before,
        after,
    }
}

/// Compares every broker with its fair share, without looking for moves.
pub fn assess(snapshot: &Snapshot, tolerance_percent: u32, leaders: &LeaderPolicy) -> Assessment {
    let constraints = Constraints {
        tolerance_percent,
        leader_policy: leaders.clone(),
        ..Constraints::everything(snapshot)
    };
    let model = Model::new(snapshot, &constraints);
    assess_observed(&model, &Shares::ideal(&model))
}

fn assess_observed(model: &Model, ideal: &Shares) -> Assessment {
    let layout = Layout::new(model, model.observed.clone());
    report::assess(&layout, ideal, &LeaderShares::ideal(&layout, ideal))
}

/// Moves replicas toward their fair shares. Returns false, with `layout` unchanged, if that is not
/// needed or gains too little.
fn even_out_replicas(layout: &mut Layout, was_repaired: bool) -> bool {
    if !layout.model.parts.iter().any(|part| part.may_balance) {
        return false;
    }
    let goal = reachable_shares(layout);
    if !was_repaired && goal.tolerates(layout) {
        return false;
    }
    let (kept, excess, overfill) = (layout.lists.clone(), goal.excess(layout), layout.overfill());
    search::run(layout, &goal);
    let is_kept = was_repaired
        || layout.overfill() < overfill * (1.0 - MIN_GAIN)
        || is_worthwhile(excess, goal.excess(layout), MIN_GAIN)
        || goal.tolerates(layout);
    if !is_kept {
        layout.reset(kept);
    }
    is_kept
}

/// Obeys the leader policy, and brings leaders toward their fair shares. Returns whether any list
/// changed.
fn even_out_leaders(layout: &mut Layout, ideal: &Shares, has_moved: bool) -> bool {
    let sorted = leaders::obey_policy(layout);
    let forced = &sorted.new_leaders;
    if forced.is_empty() && !layout.model.parts.iter().any(|part| part.may_reorder) {
        return sorted.changed;
    }
    let goal = LeaderShares::reachable(layout, ideal, forced);
    let is_disturbed = has_moved || !forced.is_empty();
    if !is_disturbed && goal.tolerates(layout) {
        return sorted.changed;
    }
    let (kept, excess) = (layout.lists.clone(), goal.excess(layout));
    leaders::reorder(layout, &goal, forced);
    let modest = goal.excusing_hot_brokers(layout);
    if modest.excess(layout) < goal.excess(layout) {
        leaders::reorder(layout, &modest, forced);
    }
    // Within the tolerance is reason enough to copy nothing, unless replicas move anyway.
    if !modest.tolerates(layout) || (has_moved && modest.excess(layout) > 0.0) {
        copy_for_leaders(layout, &modest, forced);
    }
    if is_disturbed
        || is_worthwhile(excess, goal.excess(layout), MIN_GAIN)
        || goal.tolerates(layout)
    {
        return sorted.changed || layout.lists != kept;
    }
    layout.reset(kept);
    sorted.changed
}

/// Moves replicas to brokers that should lead them, if that leaves the replicas even.
fn copy_for_leaders(layout: &mut Layout, goal: &LeaderShares, forced: &BTreeSet<usize>) {
    if !layout.model.parts.iter().any(|part| part.may_balance) {
        return;
    }
    let replicas = reachable_shares(layout);
    let (kept, excess) = (layout.lists.clone(), goal.excess(layout));
    let (was_tolerated, replica_excess) = (goal.tolerates(layout), replicas.excess(layout));
    leaders::copy_to_spread(layout, &replicas, goal);
    // Each copy opens new orders, and each order new copies.
    let mut total = f64::INFINITY;
    for _ in 0..3 {
        search::run_with_leaders(layout, &replicas, goal);
        leaders::reorder(layout, goal, forced);
        let before = std::mem::replace(&mut total, goal.excess(layout) + replicas.excess(layout));
        let is_slowing = total > before.min(excess + replica_excess) / 2.0;
        if total == 0.0 || is_slowing || !replicas.tolerates(layout) {
            break;
        }
    }

    let (left, harm) = (goal.excess(layout), replicas.excess(layout) - replica_excess);
    let helps = is_worthwhile(excess, left + harm.max(0.0), MIN_GAIN_FOR_LEADERS)
        || (left == 0.0 && harm <= 0.0)
        || (!was_tolerated && goal.tolerates(layout));
    if !(helps && (harm <= 0.0 || replicas.tolerates(layout))) {
        layout.reset(kept);
    }
}

fn reachable_shares(layout: &Layout) -> Shares {
    Shares::reachable(layout, |part| repair::breaks_its_shape(layout, part))
}

/// Loads drift, so a cluster that can't be balanced would otherwise never stop moving.
fn is_worthwhile(excess_before: f64, excess_after: f64, min_gain: f64) -> bool {
    excess_after <= excess_before - (min_gain * excess_before).max(1.0)
}
