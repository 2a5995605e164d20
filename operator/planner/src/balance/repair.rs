//! The changes that the rules force, made with the fewest copies.

use super::layout::Layout;
use super::model::{BYTES, Level, PartitionModel, VACANT, Weight};
use super::report::{BlockReason, Blocked};
use super::shares::Shares;

/// How much a topic's own replicas on a broker count against it, beyond their load.
const TOPIC_WEIGHT: f64 = 4.0;

pub(super) struct Repairs {
    pub changed: bool,
    pub blocked: Vec<Blocked>,
}

/// Drops every replica that must go, then fills the gaps, the heaviest first. A partition that
/// can't be fully repaired is left as it was.
pub(super) fn run(layout: &mut Layout) -> Repairs {
    let model = layout.model;
    let mut blocked = Vec::new();
    let mut broken = Vec::new();
    for part in &model.parts {
        match obstacle(layout, part) {
            Some(cause) => blocked.push(Blocked { index: part.index, cause }),
            None if part.may_repair && is_broken(layout, part) => broken.push(part),
            None => {}
        }
    }
    if broken.is_empty() {
        return Repairs { changed: false, blocked };
    }

    let goal = &Shares::reachable(layout, |_| false);
    // Sharing a host is better than no repair, unless the host is all that is wrong.
    let may_share =
        |part| breaks_its_shape(layout, part) || could_span_more(layout, part, Level::Rack);
    let mut broken: Vec<_> = broken.into_iter().map(|part| (part, may_share(part))).collect();
    for (part, _) in &broken {
        drop_misplaced(layout, goal, part);
    }

    let typical = typical_share(goal);
    let size =
        |part: &PartitionModel| (0..3).map(|m| (part.weight[m] / typical[m]).powi(2)).sum::<f64>();
    broken.sort_by(|a, b| size(b.0).total_cmp(&size(a.0)));
    let mut changed = false;
    for (part, may_share_host) in broken {
        if fill(layout, goal, part, may_share_host) {
            changed = true;
            continue;
        }
        restore(layout, part);
        // Too few racks or hosts alone stalls nothing: the notes report it.
        if breaks_its_shape(layout, part) {
            blocked.push(Blocked { index: part.index, cause: BlockReason::NotEnoughDisk });
        }
    }
    Repairs { changed, blocked }
}

/// Whether the partition could be in more racks, or on more hosts, than it is once its empty places
/// are filled.
pub(super) fn could_span_more(layout: &Layout, part: &PartitionModel, level: Level) -> bool {
    let (model, brokers) = (layout.model, layout.lists.brokers(part));
    let domain = &model.domains[part.domain];
    let span = model.span(level, brokers.clone());
    let empty_places = part.replication_factor.saturating_sub(brokers.clone().count());
    let has_takers =
        |&broker: &usize| domain.reaches[level as usize][model.nodes[broker].place(level)];
    span + empty_places < part.replication_factor
        && domain.reach[level as usize] - model.span(level, brokers.filter(has_takers))
            > empty_places
}

fn obstacle(layout: &Layout, part: &PartitionModel) -> Option<BlockReason> {
    let (model, mut brokers) = (layout.model, layout.lists.brokers(part));
    if part.pinned {
        let draining = brokers.find(|&broker| model.nodes[broker].draining);
        return draining.map(|broker| BlockReason::Pinned { broker: model.nodes[broker].id });
    }
    let domain = &model.domains[part.domain];
    let usable = domain.takers + brokers.filter(|&b| domain.keeps[b] && !domain.takes[b]).count();
    let needed = part.replication_factor;
    (part.may_repair && usable < needed).then_some(BlockReason::TooFewBrokers { needed, usable })
}

/// Whether it has the wrong number of replicas, one where it may not be, or the wrong one first.
pub(super) fn breaks_its_shape(layout: &Layout, part: &PartitionModel) -> bool {
    let (domain, mut brokers) = (&layout.model.domains[part.domain], layout.lists.brokers(part));
    brokers.clone().count() != part.replication_factor
        || brokers.any(|b| !domain.keeps[b])
        || part.anchor.is_some_and(|anchor| layout.lists.leader(part) != Some(anchor))
}

fn is_broken(layout: &Layout, part: &PartitionModel) -> bool {
    breaks_its_shape(layout, part) || must_span_more(layout, part)
}

fn must_span_more(layout: &Layout, part: &PartitionModel) -> bool {
    part.may_spread
        && layout.is_settled(part)
        && [Level::Rack, Level::Host].into_iter().any(|level| could_span_more(layout, part, level))
}

fn drop_misplaced(layout: &mut Layout, goal: &Shares, part: &PartitionModel) {
    let model = layout.model;
    let misplaced = layout.lists.brokers(part).filter(|&b| !model.domains[part.domain].keeps[b]);
    for broker in misplaced.collect::<Vec<_>>() {
        layout.replace(part, broker, VACANT);
    }
    if let Some(anchor) = part.anchor {
        if !layout.lists.holds(part, anchor) {
            layout.replace(part, VACANT, anchor);
        }
        layout.lists.set_leader(part, anchor);
    }
    while layout.lists.brokers(part).count() > part.replication_factor
        || must_span_more(layout, part)
    {
        let Some(broker) = least_needed(layout, goal, part) else { return };
        layout.replace(part, broker, VACANT);
    }
}

/// The replica to drop: one that shares its host, else its rack, else one that is behind, else a
/// busy follower.
fn least_needed(layout: &Layout, goal: &Shares, part: &PartitionModel) -> Option<usize> {
    let (nodes, brokers) = (&layout.model.nodes, layout.lists.brokers(part));
    let rank = |broker: usize| {
        let node = &nodes[broker];
        let shares =
            [Level::Host, Level::Rack].map(|level| layout.neighbours(part, broker, level) > 0);
        let is_behind = node.down || node.failed || !part.source.is_in_sync(node.id);
        (shares, is_behind, !node.open, brokers.clone().next() != Some(broker))
    };
    let load = |broker: usize| crowding(layout, goal, part, broker);
    let others = brokers.clone().filter(|&broker| part.anchor != Some(broker));
    others.max_by(|&a, &b| rank(a).cmp(&rank(b)).then(load(a).total_cmp(&load(b))))
}

fn fill(layout: &mut Layout, goal: &Shares, part: &PartitionModel, may_share_host: bool) -> bool {
    let model = layout.model;
    let domain = &model.domains[part.domain];
    while layout.lists.brokers(part).count() < part.replication_factor {
        let used: Vec<usize> = layout.lists.brokers(part).map(|b| model.nodes[b].rack).collect();
        let is_unused =
            |rack: usize| domain.reaches[Level::Rack as usize][rack] && !used.contains(&rack);
        let any_unused = (0..model.racks.len()).any(is_unused);
        let racks = (0..model.racks.len()).filter(|&rack| !any_unused || is_unused(rack));
        // If a host must be shared, a broker that has the data already saves a copy.
        let sharing = |broker: usize| match layout.neighbours(part, broker, Level::Host) {
            0 => (0, false),
            neighbours => (neighbours, !layout.origin.holds(part, broker)),
        };
        let best = (racks.flat_map(|rack| &model.racks[rack]).copied())
            .filter(|&broker| domain.takes[broker] && !layout.lists.holds(part, broker))
            .filter(|&broker| {
                !model.nodes[broker].full && layout.has_room(broker, part.weight[BYTES])
            })
            .map(|broker| (sharing(broker), crowding(layout, goal, part, broker), broker))
            .filter(|((neighbours, _), ..)| may_share_host || *neighbours == 0)
            .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let Some((.., broker)) = best else { return false };
        layout.replace(part, VACANT, broker);
    }
    if part.source.replicas.is_empty() {
        // The emptiest broker comes first, and would otherwise lead every new partition.
        let places = &mut layout.lists.places_mut(part)[..part.replication_factor];
        places.sort_unstable();
        places.rotate_left(part.source.partition.unsigned_abs() as usize % places.len().max(1));
    }
    true
}

fn restore(layout: &mut Layout, part: &PartitionModel) {
    for broker in layout.lists.brokers(part).collect::<Vec<_>>() {
        layout.replace(part, broker, VACANT);
    }
    for broker in layout.origin.brokers(part).collect::<Vec<_>>() {
        layout.replace(part, VACANT, broker);
    }
}

/// How much one more replica of the partition would add to the broker's squared unevenness.
fn crowding(layout: &Layout, goal: &Shares, part: &PartitionModel, broker: usize) -> f64 {
    let siblings = TOPIC_WEIGHT * f64::from(layout.topic_replicas(part.topic, broker));
    let by_measure = goal.weight(part).into_iter().enumerate().map(|(measure, weight)| {
        let surplus = layout.loads[broker][measure] - goal.loads[broker][measure];
        weight * (surplus + weight * (0.5 + siblings)) / goal.scale(broker, measure).powi(2)
    });
    by_measure.sum()
}

fn typical_share(goal: &Shares) -> Weight {
    [0, 1, 2].map(|m| (0..goal.loads.len()).map(|b| goal.scale(b, m)).fold(1.0, f64::max))
}
