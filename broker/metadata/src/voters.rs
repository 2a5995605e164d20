//! Which brokers vote in Raft.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use evenkeel_placement::Location;

use crate::{BrokerId, DiskId};

/// A voter that has been down this long is replaced by a live broker that doesn't vote yet.
const REPLACE_AFTER: Duration = Duration::from_secs(30);

/// From this many brokers on, five vote.
const BROKERS_FOR_FIVE_VOTERS: usize = 5;

/// A Raft identity. It includes the disk, since a wiped broker has forgotten how it voted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Voter {
    pub broker: BrokerId,
    pub disk: DiskId,
}

/// A registered broker, as the choice of voters sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VoterCandidate {
    pub voter: Voter,
    pub rack: Option<String>,
    pub node: Option<String>,
    pub cordoned: bool,
    /// None while it is up.
    pub down_for: Option<Duration>,
}

impl VoterCandidate {
    fn location(&self) -> Location<'_> {
        Location { rack: self.rack.as_deref(), node: self.node.as_deref() }
    }
}

/// The voters that a cluster should have: one, three or five, over as many racks and nodes as
/// possible. Two share a node rather than give one of three racks a majority.
///
/// Present voters stay unless they are wiped, unregistered, cordoned or long dead, or a swap
/// gains a rack or a node. A broker that is down is never added. If no sound set exists yet, or
/// the live members would be no majority of it, the present voters stay. `leader` is the last to go.
pub fn choose_voters(
    present: &BTreeSet<Voter>,
    candidates: &[VoterCandidate],
    leader: BrokerId,
) -> BTreeSet<Voter> {
    let is_voter = |candidate: &VoterCandidate| present.contains(&candidate.voter);
    let usable = candidates.iter().filter(|c| is_voter(c) || c.down_for.is_none());
    let mut pool: Vec<_> = usable.clone().filter(|c| !c.cordoned).collect();
    if pool.is_empty() {
        pool = usable.collect();
    }
    let size = match pool.len() {
        BROKERS_FOR_FIVE_VOTERS.. => 5,
        3.. => 3,
        _ => 1,
    };
    let members = candidates.iter().filter(|c| !c.cordoned).count();
    if size == 1 && members >= 3 && present.len() >= 3 {
        // A broker that is down will be the third voter. Until then two votes beat one.
        return present.clone();
    }
    let racks = pool.iter().map(|c| &c.rack).collect::<BTreeSet<_>>().len();
    let mut chosen = Vec::<&VoterCandidate>::new();
    while chosen.len() < size {
        let best = pool.iter().enumerate().min_by_key(|(_, c)| {
            let long_dead = c.down_for.is_some_and(|down| down >= REPLACE_AFTER);
            let (on_node, in_rack) = c.location().shared_with(chosen.iter().map(|c| c.location()));
            let rack_gets_majority = racks >= 3 && 2 * (in_rack + 1) > size;
            let keep = (is_voter(c), c.down_for.is_none(), c.voter.broker == leader);
            (long_dead, rack_gets_majority, on_node, in_rack, Reverse(keep), c.voter.broker)
        });
        let Some((position, _)) = best else { break };
        chosen.push(pool.swap_remove(position));
    }
    let live = chosen.iter().filter(|c| c.down_for.is_none()).count();
    if 2 * live <= chosen.len() {
        return present.clone();
    }
    chosen.iter().map(|c| c.voter).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn voter(broker: BrokerId) -> Voter {
        Voter { broker, disk: DiskId::nil() }
    }

    /// One live broker for each letter, which is its rack.
    fn brokers(racks: &str) -> Vec<VoterCandidate> {
        let broker = |(id, rack): (_, char)| VoterCandidate {
            voter: voter(id),
            rack: Some(rack.into()),
            node: None,
            cordoned: false,
            down_for: None,
        };
        (0..).zip(racks.chars()).map(broker).collect()
    }

    fn choose(present: &[BrokerId], brokers: &[VoterCandidate]) -> Vec<BrokerId> {
        let chosen =
            choose_voters(&present.iter().copied().map(voter).collect(), brokers, present[0]);
        chosen.iter().map(|voter| voter.broker).collect()
    }

    #[test]
    fn one_three_or_five_brokers_vote() {
        let sizes = (1..=7).map(|count| choose(&[0], &brokers(&"a".repeat(count))).len());
        assert_eq!(Vec::from_iter(sizes), [1, 1, 3, 3, 5, 5, 5]);
    }

    #[test]
    fn voters_are_spread_over_racks_and_otherwise_stay() {
        assert_eq!(choose(&[1, 0, 2], &brokers("aabc")), [1, 2, 3]);
        assert_eq!(choose(&[3, 1, 2], &brokers("aaaa")), [1, 2, 3]);
    }

    fn on_nodes(racks: &str, nodes: &str) -> Vec<VoterCandidate> {
        let place =
            |(broker, node): (_, char)| VoterCandidate { node: Some(node.into()), ..broker };
        brokers(racks).into_iter().zip(nodes.chars()).map(place).collect()
    }

    #[test]
    fn voters_leave_a_shared_node_unless_one_rack_would_then_hold_a_majority() {
        assert_eq!(choose(&[1, 0, 2], &on_nodes("aaaa", "xxyz")), [1, 2, 3]);
        assert_eq!(choose(&[0, 1, 2], &on_nodes("aabb", "xxyz")), [0, 2, 3]);
        assert_eq!(choose(&[0, 2, 3, 4, 5], &on_nodes("aabbbc", "vvwxyz")), [0, 1, 2, 3, 5]);
    }

    #[test]
    fn a_voter_is_replaced_when_it_is_long_dead_but_not_for_a_restart() {
        let mut brokers = brokers("abca");
        brokers[1].down_for = Some(REPLACE_AFTER / 2);
        assert_eq!(choose(&[0, 1, 2], &brokers), [0, 1, 2]);
        brokers[1].down_for = Some(REPLACE_AFTER);
        assert_eq!(choose(&[0, 1, 2], &brokers), [0, 2, 3]);
        assert_eq!(choose(&[0, 1, 2], &brokers[..3]), [0, 1, 2], "nobody could replace it");
    }

    #[test]
    fn a_cordoned_broker_gives_up_its_vote_from_three_down_to_one_too() {
        let mut brokers = brokers("aaaa");
        brokers[0].cordoned = true;
        assert_eq!(choose(&[0, 1, 2], &brokers), [1, 2, 3]);
        assert_eq!(choose(&[2, 1, 0], &brokers[..3]), [2]);
        assert_eq!(choose(&[0], &brokers[..2]), [1]);
        assert_eq!(choose(&[0], &brokers[..1]), [0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

        #[test]
        fn the_quorum_survives_any_node_or_rack_whenever_some_choice_of_voters_would(
            places in prop::collection::vec(("[a-c]", "[x-z]", any::<bool>()), 3..9),
        ) {
            let racks: String = places.iter().map(|place| place.0.as_str()).collect();
            let nodes: String = places.iter().map(|place| place.1.as_str()).collect();
            let is_voter = (0..).zip(&places).filter(|(id, place)| *id == 0 || place.2);
            let chosen = choose(&Vec::from_iter(is_voter.map(|it| it.0)), &on_nodes(&racks, &nodes));
            let survives = |voters: &[BrokerId], by_node: bool| {
                let domain = |&id: &BrokerId| {
                    let (rack, node, _) = &places[id as usize];
                    (rack, by_node.then_some(node))
                };
                let sharing = |one| voters.iter().filter(|it| domain(it) == domain(one)).count();
                voters.iter().all(|one| 2 * sharing(one) < voters.len())
            };
            let all = 0..places.len() as BrokerId;
            for set in (0..1_u32 << all.end).filter(|set| set.count_ones() as usize == chosen.len()) {
                let other = Vec::from_iter(all.clone().filter(|id| set >> id & 1 == 1));
                for by_node in [false, true] {
                    prop_assert!(survives(&chosen, by_node) || !survives(&other, by_node), "{other:?}");
                }
            }
        }

        #[test]
        fn a_change_leaves_a_live_majority_and_choosing_again_changes_nothing(
            facts in prop::collection::vec((0..6_u8, 0..5_u8, 0..5_u64, any::<bool>()), 1..9),
        ) {
            let mut present = BTreeSet::from([voter(0)]);
            let mut brokers = Vec::new();
            for (id, (place, cordon, health, is_voter)) in (0..).zip(facts) {
                let down_for = (id > 0 && health < 2).then(|| REPLACE_AFTER * health as u32);
                let (rack, node) = (Some((place / 2).to_string()), Some(place.to_string()));
                brokers.push(VoterCandidate { voter: voter(id), rack, node, cordoned: cordon == 0, down_for });
                present.extend(is_voter.then(|| voter(id)));
            }
            let chosen = choose_voters(&present, &brokers, 0);
            let live = brokers.iter().filter(|it| chosen.contains(&it.voter) && it.down_for.is_none());
            prop_assert!(chosen == present || (chosen.len() % 2 == 1 && 2 * live.count() > chosen.len()));
            prop_assert_eq!(&choose_voters(&chosen, &brokers, 0), &chosen);
        }
    }
}
