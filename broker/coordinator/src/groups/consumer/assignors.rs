//! The server-side assignors of KIP-848.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::Partitions;

#[derive(Clone, Copy)]
pub(super) enum Assignor {
    /// Evens out the members' totals, and moves as little as it can.
    Uniform,
    /// Gives each member a run of every topic, so that topics of one size line up for joins.
    Range,
}

/// What an assignor knows of a member.
pub(super) struct Subscriber<'a> {
    pub instance_id: Option<&'a str>,
    pub topics: BTreeSet<Uuid>,
    pub previous: &'a Partitions,
}

/// Each topic's number of partitions.
type Counts = BTreeMap<Uuid, i32>;

impl Assignor {
    /// The default comes first.
    pub const ALL: [Self; 2] = [Self::Uniform, Self::Range];

    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Each member's partitions, in the members' order.
    pub fn assign(self, counts: &Counts, members: &[Subscriber<'_>]) -> Vec<Partitions> {
        let mut readers = BTreeMap::<Uuid, Vec<usize>>::new();
        for (index, member) in members.iter().enumerate() {
            member.topics.iter().for_each(|&topic| readers.entry(topic).or_default().push(index));
        }
        match self {
            Self::Uniform => uniform(counts, members, readers),
            Self::Range => range(counts, members, readers),
        }
    }
}

fn range(
    counts: &Counts,
    members: &[Subscriber<'_>],
    readers: BTreeMap<Uuid, Vec<usize>>,
) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); members.len()];
    for (topic, mut readers) in readers {
        // A static member keeps its place in the order when its member id changes.
        readers.sort_by_key(|&it| (members[it].instance_id.is_none(), members[it].instance_id));
        let count = counts[&topic] as usize;
        let (share, extra) = (count / readers.len(), count % readers.len());
        let mut partitions = (0..).map(|index| (topic, index));
        for (rank, reader) in readers.into_iter().enumerate() {
            targets[reader].extend(partitions.by_ref().take(share + usize::from(rank < extra)));
        }
    }
    targets
}

fn uniform(
    counts: &Counts,
    members: &[Subscriber<'_>],
    readers: BTreeMap<Uuid, Vec<usize>>,
) -> Vec<Partitions> {
    let mut taken = Partitions::new();
    let keep = |member: &Subscriber<'_>| {
        let valid = |(topic, index): &(Uuid, i32)| {
            member.topics.contains(topic) && (0..counts[topic]).contains(index)
        };
        member.previous.iter().copied().filter(valid).filter(|it| taken.insert(*it)).collect()
    };
    let mut targets: Vec<Partitions> = members.iter().map(keep).collect();

    // The topics with the fewest readers leave the least choice, so they go first.
    let mut readers: Vec<_> = readers.into_iter().collect();
    readers.sort_by_key(|(_, readers)| readers.len());
    for (topic, readers) in readers {
        let mut by_load: BTreeSet<_> =
            readers.into_iter().map(|it| (targets[it].len(), it)).collect();
        for partition in (0..counts[&topic]).map(|it| (topic, it)).filter(|it| !taken.contains(it))
        {
            let (load, reader) = by_load.pop_first().expect("a listed topic has a reader");
            targets[reader].insert(partition);
            by_load.insert((load + 1, reader));
        }
    }
    while even_out(members, &mut targets) {}
    targets
}

/// Moves partitions from the busiest members to the idlest. Returns whether any moved.
fn even_out(members: &[Subscriber<'_>], targets: &mut [Partitions]) -> bool {
    let mut by_load: BTreeSet<_> = targets.iter().map(Partitions::len).zip(0..).collect();
    let mut moved = false;
    while let Some((load, giver)) = by_load.pop_last() {
        let mut idler = by_load.iter().take_while(|(other, _)| other + 1 < load);
        let gift = idler.find_map(|&(_, taker): &(usize, usize)| {
            let last_of =
                |&topic: &Uuid| targets[giver].range((topic, 0)..=(topic, i32::MAX)).next_back();
            Some((taker, *members[taker].topics.iter().find_map(last_of)?))
        });
        let Some((taker, partition)) = gift else { continue };
        by_load.remove(&(targets[taker].len(), taker));
        targets[giver].remove(&partition);
        targets[taker].insert(partition);
        by_load.extend([giver, taker].map(|it| (targets[it].len(), it)));
        moved = true;
    }
    moved
}
