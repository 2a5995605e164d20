//! Where new replicas go.

use std::collections::BTreeMap;

use crate::BrokerId;

/// A broker that may take new replicas, and what it holds already.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub id: BrokerId,
    /// Brokers without a rack count as one rack.
    pub rack: Option<String>,
    /// Partitions whose first replica it is.
    pub preferred: usize,
    /// Replicas that it holds.
    pub replicas: usize,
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
/// spans as many racks as it can. The order of `candidates` does not matter.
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
    let start = (0..brokers).min_by_key(|&at| candidates[ring.seats[at].candidate].preferred);
    let leaders = (0..partitions).map(|index| (start.unwrap_or(0) + index) % brokers);
    // Counted first, so that followers make way for the leaders still to come.
    for leader in leaders.clone() {
        candidates[ring.seats[leader].candidate].replicas += 1;
    }
    Ok(leaders.map(|leader| ring.partition(candidates, leader, replication_factor)).collect())
}

/// Adds replicas to a partition until it has `replication_factor` or the candidates run out,
/// and adds them to the candidates' counts. New racks come first, then the emptiest brokers.
///
/// `rack_of` gives the racks of the present replicas, which need not be candidates.
pub fn extend(
    candidates: &mut [Candidate],
    replicas: &mut Vec<BrokerId>,
    replication_factor: usize,
    rack_of: impl Fn(BrokerId) -> Option<String>,
) {
    let mut racks: Vec<_> = replicas.iter().map(|&id| rack_of(id)).collect();
    while replicas.len() < replication_factor {
        let free = candidates.iter_mut().filter(|candidate| !replicas.contains(&candidate.id));
        let Some(best) = free.min_by_key(|candidate| {
            let neighbours = racks.iter().filter(|&rack| *rack == candidate.rack).count();
            (neighbours, candidate.replicas, candidate.id)
        }) else {
            return;
        };
        best.replicas += 1;
        replicas.push(best.id);
        racks.push(best.rack.clone());
    }
}

/// The candidates in a circle, with racks taking turns.
struct Ring {
    seats: Vec<Seat>,
    racks: usize,
    /// With racks of one size, every seat sees the same circle, so going round it is even.
    regular: bool,
}

struct Seat {
    candidate: usize,
    rack: usize,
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
        let mut seats = Vec::with_capacity(candidates.len());
        for turn in 0..largest {
            for (rack, members) in racks.iter().enumerate() {
                seats.extend(members.get(turn).map(|&candidate| Seat { candidate, rack }));
            }
        }
        Self { regular: seats.len() == largest * racks.len(), racks: racks.len(), seats }
    }

    fn partition(
        &self,
        candidates: &mut [Candidate],
        leader: usize,
        replication_factor: usize,
    ) -> Vec<BrokerId> {
        let size = self.seats.len();
        let first = &mut candidates[self.seats[leader].candidate];
        // Each lap picks other followers, so that a dead broker's partitions go to many heirs.
        let lap = first.preferred;
        first.preferred += 1;
        let mut replicas = vec![first.id];
        let mut in_rack = vec![0_usize; self.racks];
        in_rack[self.seats[leader].rack] = 1;
        while replicas.len() < replication_factor {
            let seat = (0..size - 1)
                .map(|step| &self.seats[(leader + 1 + (lap + step) % (size - 1)) % size])
                .filter(|seat| !replicas.contains(&candidates[seat.candidate].id))
                .min_by_key(|seat| {
                    let load = if self.regular { 0 } else { candidates[seat.candidate].replicas };
                    (in_rack[seat.rack], load)
                });
            let Some(seat) = seat else { break };
            in_rack[seat.rack] += 1;
            candidates[seat.candidate].replicas += 1;
            replicas.push(candidates[seat.candidate].id);
        }
        replicas
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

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
    fn a_brokers_partitions_have_every_other_broker_as_an_heir() {
        let placed = place(&mut brokers(&[0; 5]), 20, 3).unwrap();
        let heirs: BTreeSet<_> = placed.iter().filter(|p| p[0] == 0).map(|p| p[1]).collect();
        assert_eq!(heirs, BTreeSet::from([1, 2, 3, 4]));
    }

    #[test]
    fn brokers_of_one_rack_share_its_replicas_when_racks_differ_in_size() {
        let mut brokers = brokers(&[0, 0, 0, 1, 1, 2]);
        place(&mut brokers, 60, 3).unwrap();
        let held: Vec<_> = brokers.iter().map(|broker| broker.replicas).collect();
        assert_eq!(held, [20, 20, 20, 30, 30, 60]);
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
        extend(&mut brokers, &mut replicas, 2, |_| Some("r0".into()));
        assert_eq!(replicas, [0, 2]);
    }

    proptest! {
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
