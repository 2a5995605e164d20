//! Where new replicas go.

use std::collections::BTreeMap;

use crate::BrokerId;

/// A broker that may take new replicas, and what it holds already.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub id: BrokerId,
    /// Brokers without a rack count as one rack.
    pub rack: Option<String>,
    /// The machine within its rack. Without one, it shares a node with no other broker.
    pub node: Option<String>,
    /// Partitions whose first replica it is.
    pub preferred: usize,
    /// Replicas that it holds.
    pub replicas: usize,
}

impl Candidate {
    fn location(&self) -> Location<'_> {
        Location { rack: self.rack.as_deref(), node: self.node.as_deref() }
    }
}

/// A broker's failure domains: its rack, and its node within that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location<'a> {
    pub rack: Option<&'a str>,
    pub node: Option<&'a str>,
}

impl Location<'_> {
    /// How many of `others` share its node, and how many its rack. Less is safer.
    pub fn shared_with<'a>(self, others: impl Iterator<Item = Location<'a>>) -> (usize, usize) {
        others.filter(|other| other.rack == self.rack).fold((0, 0), |(on_node, in_rack), other| {
            (on_node + usize::from(self.node.is_some() && other.node == self.node), in_rack + 1)
        })
    }
}

/// The replication factor is zero, or above the number of candidates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot place {replication_factor} replicas on {brokers} broker(s)")]
pub struct NotEnoughBrokers {
    pub replication_factor: usize,
    pub brokers: usize,
}

/// Places new partitions, and adds them to the candidates' counts.
///
/// First replicas go round the brokers, from the one that is preferred least. Each partition
/// spans as many racks and nodes as it can. The order of `candidates` does not matter.
pub fn place(
    candidates: &mut [Candidate],
    partitions: usize,
    replication_factor: usize,
) -> Result<Vec<Vec<BrokerId>>, NotEnoughBrokers> {
    let brokers = candidates.len();
    if replication_factor == 0 || replication_factor > brokers {
        return Err(NotEnoughBrokers { replication_factor, brokers });
    }
    let ring = Ring::new(candidates);
    let start = (0..brokers).min_by_key(|&at| candidates[ring.slots[at].candidate].preferred);
    let leaders = (0..partitions).map(|index| (start.unwrap_or(0) + index) % brokers);
    // Counted first, so that followers make way for the leaders still to come.
    for leader in leaders.clone() {
        candidates[ring.slots[leader].candidate].replicas += 1;
    }
    Ok(leaders.map(|leader| ring.partition(candidates, leader, replication_factor)).collect())
}

/// Adds replicas to a partition until it has `replication_factor` or the candidates run out,
/// and adds them to the candidates' counts. New racks and nodes come first, then the emptiest
/// brokers.
///
/// `location_of` tells where any replica is. The present ones need not be candidates.
pub fn extend<'a>(
    candidates: &mut [Candidate],
    replicas: &mut Vec<BrokerId>,
    replication_factor: usize,
    location_of: impl Fn(BrokerId) -> Location<'a>,
) {
    while replicas.len() < replication_factor {
        let free = candidates.iter_mut().filter(|candidate| !replicas.contains(&candidate.id));
        let Some(best) = free.min_by_key(|candidate| {
            let shared =
                candidate.location().shared_with(replicas.iter().map(|&id| location_of(id)));
            (shared, candidate.replicas, candidate.id)
        }) else {
            return;
        };
        best.replicas += 1;
        replicas.push(best.id);
    }
}

/// The candidates in a circle, with racks taking turns.
struct Ring {
    slots: Vec<Slot>,
    racks: usize,
    /// With racks of one size and no shared node, every slot sees the same circle, so going round
    /// it is even.
    regular: bool,
}

struct Slot {
    candidate: usize,
    rack: usize,
    /// The first candidate on the same node.
    node: usize,
}

impl Ring {
    fn new(candidates: &[Candidate]) -> Self {
        let mut by_rack = BTreeMap::<_, Vec<usize>>::new();
        for (index, candidate) in candidates.iter().enumerate() {
            by_rack.entry(&candidate.rack).or_default().push(index);
        }
        let mut racks: Vec<_> = by_rack.into_values().collect();
        racks.iter_mut().for_each(|rack| rack.sort_by_key(|&index| candidates[index].id));
        racks.sort_by_key(|rack| candidates[rack[0]].id);
        let largest = racks.iter().map(Vec::len).max().unwrap_or(0);
        let mut slots = Vec::with_capacity(candidates.len());
        for turn in 0..largest {
            for (rack, members) in racks.iter().enumerate() {
                let Some(&candidate) = members.get(turn) else { continue };
                let name = &candidates[candidate].node;
                let first =
                    members.iter().find(|&&it| name.is_some() && candidates[it].node == *name);
                slots.push(Slot { candidate, rack, node: *first.unwrap_or(&candidate) });
            }
        }
        let regular = slots.len() == largest * racks.len()
            && slots.iter().all(|slot| slot.node == slot.candidate);
        Self { regular, racks: racks.len(), slots }
    }

    fn partition(
        &self,
        candidates: &mut [Candidate],
        leader: usize,
        replication_factor: usize,
    ) -> Vec<BrokerId> {
        let size = self.slots.len();
        let first = &mut candidates[self.slots[leader].candidate];
        // Each lap picks other followers, so that a dead broker's partitions get many new leaders.
        let lap = first.preferred;
        first.preferred += 1;
        let mut replicas = vec![first.id];
        let mut in_rack = vec![0_usize; self.racks];
        in_rack[self.slots[leader].rack] = 1;
        let mut nodes = vec![self.slots[leader].node];
        while replicas.len() < replication_factor {
            let slot = (0..size - 1)
                .map(|step| &self.slots[(leader + 1 + (lap + step) % (size - 1)) % size])
                .filter(|slot| !replicas.contains(&candidates[slot.candidate].id))
                .min_by_key(|slot| {
                    let load = if self.regular { 0 } else { candidates[slot.candidate].replicas };
                    let on_node = nodes.iter().filter(|&&node| node == slot.node).count();
                    (on_node, in_rack[slot.rack], load)
                });
            let slot = slot.expect("there are at least as many brokers as replicas");
            in_rack[slot.rack] += 1;
            nodes.push(slot.node);
            candidates[slot.candidate].replicas += 1;
            replicas.push(candidates[slot.candidate].id);
        }
        replicas
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn brokers(racks: &[usize]) -> Vec<Candidate> {
        let broker =
            |(id, rack)| Candidate { id, rack: Some(format!("r{rack}")), ..<_>::default() };
        (0..).zip(racks).map(broker).collect()
    }

    fn spread(counts: impl Iterator<Item = usize> + Clone) -> usize {
        counts.clone().max().unwrap() - counts.min().unwrap()
    }

    #[test]
    fn five_partitions_on_five_empty_brokers_go_round() {
        let placed = place(&mut brokers(&[0; 5]), 5, 3).unwrap();
        assert_eq!(placed, [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 1]]);
    }

    #[test]
    fn one_partition_topics_do_not_pile_up() {
        let mut brokers = brokers(&[0; 5]);
        for _ in 0..20 {
            place(&mut brokers, 1, 3).unwrap();
        }
        assert!(brokers.iter().all(|broker| (broker.preferred, broker.replicas) == (4, 12)));
    }

    #[test]
    fn a_brokers_partitions_have_every_other_broker_as_a_successor() {
        let placed = place(&mut brokers(&[0; 5]), 20, 3).unwrap();
        let successors: BTreeSet<_> = placed.iter().filter(|p| p[0] == 0).map(|p| p[1]).collect();
        assert_eq!(successors, BTreeSet::from([1, 2, 3, 4]));
    }

    #[test]
    fn brokers_of_one_rack_share_its_replicas_when_racks_differ_in_size() {
        let mut brokers = brokers(&[0, 0, 0, 1, 1, 2]);
        place(&mut brokers, 60, 3).unwrap();
        let held: Vec<_> = brokers.iter().map(|broker| broker.replicas).collect();
        assert_eq!(held, [20, 20, 20, 30, 30, 60]);
    }

    #[test]
    fn brokers_on_one_node_share_its_replicas() {
        let mut brokers = brokers(&[0; 4]);
        (brokers[1].node, brokers[3].node) = (Some("shared".into()), Some("shared".into()));
        place(&mut brokers, 40, 3).unwrap();
        let held: Vec<_> = brokers.iter().map(|broker| broker.replicas).collect();
        assert_eq!(held, [40, 20, 40, 20]);
    }

    #[test]
    fn more_replicas_than_brokers_are_refused() {
        let refusal = NotEnoughBrokers { replication_factor: 3, brokers: 2 };
        assert_eq!(place(&mut brokers(&[0, 0]), 1, 3), Err(refusal));
    }

    #[test]
    fn an_added_replica_takes_a_new_rack_before_an_emptier_broker() {
        let mut brokers = brokers(&[0, 0, 1]);
        brokers[2].replicas = 100;
        let mut replicas = vec![0];
        extend(&mut brokers, &mut replicas, 2, |_| Location { rack: Some("r0"), node: None });
        assert_eq!(replicas, [0, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

        #[test]
        fn partitions_span_as_many_racks_as_they_can_and_leaders_are_even(
            racks in prop::collection::vec(0_usize..4, 1..12),
            partitions in 1_usize..40,
            factor in 1_usize..5,
        ) {
            let factor = factor.min(racks.len());
            let mut brokers = brokers(&racks);
            let mut reversed: Vec<_> = brokers.iter().rev().cloned().collect();
            let placed = place(&mut brokers, partitions, factor).unwrap();
            prop_assert_eq!(&placed, &place(&mut reversed, partitions, factor).unwrap());
            let rack_count = racks.iter().collect::<BTreeSet<_>>().len();
            for replicas in &placed {
                prop_assert_eq!(replicas.iter().collect::<BTreeSet<_>>().len(), factor);
                let spanned: BTreeSet<_> = replicas.iter().map(|&id| racks[id as usize]).collect();
                prop_assert_eq!(spanned.len(), factor.min(rack_count));
            }
            prop_assert!(spread(brokers.iter().map(|broker| broker.preferred)) <= 1);
        }

        #[test]
        fn placed_and_extended_partitions_span_as_many_nodes_and_racks_as_they_can(
            places in prop::collection::vec((0_usize..3, prop::option::of(0..3)), 1..12),
            partitions in 1_usize..20,
            factor in 1_usize..6,
        ) {
            let factor = factor.min(places.len());
            let mut brokers = brokers(&Vec::from_iter(places.iter().map(|place| place.0)));
            for (broker, (_, node)) in brokers.iter_mut().zip(&places) {
                broker.node = node.map(|node| format!("n{node}"));
            }
            let spans = |ids: &[BrokerId]| {
                let place = |&id: &BrokerId| (places[id as usize].0, places[id as usize].1.ok_or(id));
                let racks: BTreeSet<_> = ids.iter().map(|id| place(id).0).collect();
                (racks.len(), ids.iter().map(place).collect::<BTreeSet<_>>().len())
            };
            let (racks, nodes) = spans(&Vec::from_iter(brokers.iter().map(|broker| broker.id)));
            let fixed = brokers.clone();
            for replicas in place(&mut brokers, partitions, factor).unwrap() {
                let mut extended = vec![replicas[0]];
                extend(&mut brokers, &mut extended, factor, |id| fixed[id as usize].location());
                prop_assert_eq!(spans(&replicas), (factor.min(racks), factor.min(nodes)));
                prop_assert_eq!(spans(&extended), spans(&replicas));
            }
        }

        #[test]
        fn whole_laps_over_racks_of_one_size_are_exactly_even(
            racks in 1_usize..4, size in 1_usize..5, laps in 1_usize..6, factor in 1_usize..5,
        ) {
            let count = racks * size;
            let mut brokers = brokers(&(0..count).map(|id| id / size).collect::<Vec<_>>());
            place(&mut brokers, laps * count, factor.min(count)).unwrap();
            prop_assert_eq!(spread(brokers.iter().map(|broker| broker.replicas)), 0);
        }
    }
}
