//! Which brokers vote in Raft.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use crate::{BrokerId, DiskId};

/// A voter that has been down this long gives its seat to a live broker, if one has none.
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
    pub cordoned: bool,
    /// None while it is up.
    pub down_for: Option<Duration>,
}

/// The voters that a cluster should have: one, three or five, over as many racks as possible.
///
/// Present voters stay unless they are wiped, unregistered, cordoned or long dead, or a swap
/// gains a rack. A broker that is down gets no new seat. If no sound set exists yet, or the live
/// members would be no majority of it, the present voters stay. `leader` is the last to go.
pub fn choose_voters(
    present: &BTreeSet<Voter>,
    candidates: &[VoterCandidate],
    leader: BrokerId,
) -> BTreeSet<Voter> {
    let seated = |candidate: &VoterCandidate| present.contains(&candidate.voter);
    let usable = candidates.iter().filter(|c| seated(c) || c.down_for.is_none());
    let mut pool: Vec<_> = usable.clone().filter(|c| !c.cordoned).collect();
    if pool.is_empty() {
        pool = usable.collect();
    }
    let seats = match pool.len() {
        BROKERS_FOR_FIVE_VOTERS.. => 5,
        3.. => 3,
        _ => 1,
    };
    let members = candidates.iter().filter(|c| !c.cordoned).count();
    if seats == 1 && members >= 3 && present.len() >= 3 {
        // A broker that is down will take the empty seat. Until then two votes beat one.
        return present.clone();
    }
    let mut chosen = Vec::<&VoterCandidate>::new();
    while chosen.len() < seats {
        let best = pool.iter().enumerate().min_by_key(|(_, c)| {
            let long_dead = c.down_for.is_some_and(|down| down >= REPLACE_AFTER);
            let neighbours = chosen.iter().filter(|other| other.rack == c.rack).count();
            let keep = (seated(c), c.down_for.is_none(), c.voter.broker == leader);
            (long_dead, neighbours, Reverse(keep), c.voter.broker)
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

    use super::*;

    fn voter(broker: BrokerId) -> Voter {
        Voter { broker, disk: DiskId::nil() }
    }

    /// One live broker for each letter, which is its rack.
    fn brokers(racks: &str) -> Vec<VoterCandidate> {
        let broker = |(id, rack): (_, char)| VoterCandidate {
            voter: voter(id),
            rack: Some(rack.into()),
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
        #[test]
        fn a_change_leaves_a_live_majority_and_choosing_again_changes_nothing(
            facts in prop::collection::vec((0..3_u8, 0..5_u8, 0..5_u64, any::<bool>()), 1..9),
        ) {
            let mut present = BTreeSet::from([voter(0)]);
            let mut brokers = Vec::new();
            for (id, (rack, cordon, health, seated)) in (0..).zip(facts) {
                let down_for = (id > 0 && health < 2).then(|| REPLACE_AFTER * health as u32);
                let rack = Some(rack.to_string());
                brokers.push(VoterCandidate { voter: voter(id), rack, cordoned: cordon == 0, down_for });
                present.extend(seated.then(|| voter(id)));
            }
            let chosen = choose_voters(&present, &brokers, 0);
            let live = brokers.iter().filter(|it| chosen.contains(&it.voter) && it.down_for.is_none());
            prop_assert!(chosen == present || (chosen.len() % 2 == 1 && 2 * live.count() > chosen.len()));
            prop_assert_eq!(&choose_voters(&chosen, &brokers, 0), &chosen);
        }
    }
}
