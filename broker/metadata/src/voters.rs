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
