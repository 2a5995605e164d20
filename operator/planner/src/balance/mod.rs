//! Computes where replicas should be, so that every broker carries its fair share.
//!
//! One round has four steps, each in a module of its own:
//!
//! 1. `shares` works out what each broker should carry, given racks, disks and what may not move.
//! 2. `repair` makes the changes that the rules force: drains, replication factors, racks, nodes.
//! 3. `search` moves replicas until bytes, replica counts and write rates are even.
//! 4. `leaders` reorders replica lists, which copies nothing.
//!
//! Nothing here depends on a clock, a random seed or the order of the snapshot's lists.

mod layout;
mod leaders;
mod model;
mod notes;
mod repair;
mod report;
mod search;
mod shares;
#[cfg(test)]
mod tests;
mod water_filling;

use std::collections::BTreeSet;

use self::layout::Layout;
use self::model::Model;
pub use self::report::{
    Assessment, BlockReason, Blocked, BrokerLoad, Change, Load, Measure, Outlier, Proposal,
    format_bytes,
};
use self::shares::Shares;
use crate::snapshot::{BrokerId, Snapshot};

/// How far a broker may be from its fair share, unless the user says otherwise.
pub const DEFAULT_TOLERANCE_PERCENT: u32 = 10;

/// A safety net. Rounds end by themselves, since a round is kept only if it gains something.
const MAX_ROUNDS: usize = 8;

/// What the balancer may and must do.
#[derive(Clone, Debug)]
pub struct Constraints<'a> {
    /// One rule for each of the snapshot's partitions, in its order. A missing one is `Leave`.
    pub rules: Vec<Rule<'a>>,
    /// The brokers to empty, dead or alive.
    pub drain: BTreeSet<BrokerId>,
    /// A cluster within this gives no plan. One outside it is brought within half of it.
    pub tolerance_percent: u32,
}

/// What may happen to one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    /// It stays as it is, even on a draining broker.
    Leave,
    /// Someone else puts it exactly here.
    Pinned(&'a [BrokerId]),
    /// It changes only as far as its shape and the drains demand.
    Repair(Shape<'a>),
    /// It may also move, or be reordered, for the sake of racks, nodes and balance.
    Balance(Shape<'a>),
}

/// What a partition's replica list must look like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape<'a> {
    /// `None` keeps the number of replicas.
    pub replication_factor: Option<usize>,
    /// Empty allows every broker.
    pub only_brokers: &'a [BrokerId],
}

impl Constraints<'_> {
    /// Lets every partition move, at the default tolerance.
    pub fn everything(snapshot: &Snapshot) -> Self {
        Self {
            rules: vec![Rule::Balance(Shape::default()); snapshot.partitions.len()],
            drain: BTreeSet::new(),
            tolerance_percent: DEFAULT_TOLERANCE_PERCENT,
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
    let before = report::assess(&model, &ideal, &Layout::new(&model, model.observed.clone()));

    // Rounds repeat until one changes nothing. So balancing the result again changes nothing
    // either, even where the tolerance is out of reach.
    let mut blocked = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let repairs = repair::run(&mut layout);
        blocked = repairs.blocked;
        let evened = model.parts.iter().any(|part| part.may_balance)
            && even_out(&mut layout, repairs.changed);
        if !repairs.changed && !evened {
            break;
        }
        layout = Layout::new(&model, layout.lists);
    }

    blocked.sort_by_key(|blocked| blocked.index);
    let after = report::assess(&model, &ideal, &layout);
    Proposal {
        changes: report::changes(&layout),
        blocked,
        notes: notes::explain(&layout, &ideal, &after),
        before,
        after,
    }
}

/// Compares every broker with its fair share, without looking for moves.
pub fn assess(snapshot: &Snapshot, tolerance_percent: u32) -> Assessment {
    let constraints = Constraints { tolerance_percent, ..Constraints::everything(snapshot) };
    let model = Model::new(snapshot, &constraints);
    report::assess(&model, &Shares::ideal(&model), &Layout::new(&model, model.observed.clone()))
}

/// Moves replicas and leaders toward their fair shares. Returns false, with `layout` unchanged, if
/// that is not needed or gains too little.
fn even_out(layout: &mut Layout, was_repaired: bool) -> bool {
    let goal = Shares::reachable(layout, |part| repair::breaks_its_shape(layout, part));
    if !was_repaired && goal.tolerates(layout) {
        return false;
    }
    let (kept, excess) = (layout.lists.clone(), goal.excess(layout));
    search::run(layout, &goal);
    leaders::run(layout, &goal);

    // Loads drift, so a cluster that can't be balanced would otherwise never stop moving.
    let is_worthwhile = goal.excess(layout) <= excess - (0.05 * excess).max(1.0);
    if was_repaired || is_worthwhile || goal.tolerates(layout) {
        return true;
    }
    *layout = Layout::new(layout.model, kept);
    false
}
