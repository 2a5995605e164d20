//! The leader policy: the order of replica lists, and the choice of leaders that it leaves.

use std::collections::BTreeSet;

use super::super::layout::Layout;
use super::super::model::{PartitionModel, VACANT};
use super::super::repair::breaks_its_shape;

#[derive(Default)]
pub(in super::super) struct Sorted {
    pub changed: bool,
    /// The partitions whose first replica had to give way.
    pub new_leaders: BTreeSet<usize>,
}

/// Sorts by rank every list that may change.
pub(in super::super) fn obey(layout: &mut Layout) -> Sorted {
    let model = layout.model;
    let rank = |broker: usize| model.nodes[broker].rank;
    let mut sorted = Sorted::default();
    for (index, part) in model.parts.iter().enumerate().filter(|(_, part)| part.may_repair) {
        let is_sorted = part.anchor.is_some() || layout.lists.brokers(part).is_sorted_by_key(rank);
        if is_sorted || layout.names_cordoned(part) {
            continue;
        }
        // A running move ends undisturbed, unless a repair has already replaced it.
        if part.source.is_moving() && layout.lists.places(part) == model.start.places(part) {
            continue;
        }
        let leader = layout.lists.leader(part);
        let places = layout.lists.places_mut(part);
        places.sort_by_key(|&broker| (broker == VACANT, (broker != VACANT).then(|| rank(broker))));
        sorted.changed = true;
        if layout.lists.leader(part) != leader {
            sorted.new_leaders.insert(index);
        }
    }
    sorted
}

/// Whether all the partition's replicas have the best rank, so that the policy has no say.
pub(in super::super) fn is_unranked(layout: &Layout, part: &PartitionModel) -> bool {
    let (nodes, domain) = (&layout.model.nodes, &layout.model.domains[part.domain]);
    layout.lists.brokers(part).all(|b| !domain.keeps[b] || nodes[b].rank == domain.best_rank)
}

/// The brokers among which a sorted list's leader may be chosen. None, if it must stay.
pub(super) fn candidates<'l>(
    layout: &'l Layout,
    index: usize,
    forced: &BTreeSet<usize>,
) -> Option<impl Iterator<Item = usize> + use<'l>> {
    let (nodes, part) = (&layout.model.nodes[..], &layout.model.parts[index]);
    let leader = &nodes[layout.lists.leader(part)?];
    let may_change = forced.contains(&index)
        || (part.may_reorder && layout.is_settled(part) && !breaks_its_shape(layout, part));
    let is_peer = move |&broker: &usize| nodes[broker].open && nodes[broker].rank == leader.rank;
    (may_change && leader.open && part.anchor.is_none())
        .then(|| layout.lists.brokers(part).filter(is_peer))
}
