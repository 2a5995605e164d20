//! The order in which Raft's membership is brought in line with the registered brokers.

use std::collections::BTreeSet;

use evenkeel_metadata::Voter;

use crate::raft::{Member, Seats};

impl From<Member> for Voter {
    fn from(member: Member) -> Self {
        Self { broker: member.node, disk: member.disk }
    }
}

impl From<Voter> for Member {
    fn from(voter: Voter) -> Self {
        Self { node: voter.broker, disk: voter.disk }
    }
}

/// One change of membership.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    AddLearners(BTreeSet<Member>),
    SetVoters(BTreeSet<Member>),
    /// The leader has no vote any more.
    Abdicate,
    RemoveLearners(BTreeSet<Member>),
}

/// What `leader` does next.
pub fn next_step(
    leader: Member,
    seats: &Seats,
    registered: &BTreeSet<Member>,
    keeping_up: &BTreeSet<Member>,
    wanted: BTreeSet<Member>,
) -> Option<Step> {
    let voters = seats.quorums.last()?;
    let missing = registered - &seats.members;
    let removed = &(&seats.members - registered) - voters;
    // Voters that the leader cannot reach could cost it the majority that it needs to undo this.
    let ready = !wanted.is_empty() && (&wanted - voters).is_subset(keeping_up);
    if seats.quorums.len() > 1 {
        // An earlier leader left a change half done.
        Some(Step::SetVoters(voters.clone()))
    } else if !voters.contains(&leader) {
        Some(Step::Abdicate)
    } else if !missing.is_empty() {
        Some(Step::AddLearners(missing))
    } else if ready && wanted != *voters {
        Some(Step::SetVoters(wanted))
    } else {
        (!removed.is_empty()).then_some(Step::RemoveLearners(removed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ids: &[u64]) -> BTreeSet<Member> {
        ids.iter().map(|id| Member::from(*id)).collect()
    }

    fn step(
        quorums: &[&[u64]],
        members: &[u64],
        registered: &[u64],
        wanted: &[u64],
    ) -> Option<Step> {
        let quorums = quorums.iter().map(|voters| set(voters)).collect();
        let seats = Seats { quorums, members: set(members) };
        next_step(0.into(), &seats, &set(registered), &set(members), set(wanted))
    }

    #[test]
    fn a_replacement_learns_then_votes_and_only_then_is_the_old_member_removed() {
        let (old, new, all) = (&[0, 1, 2], &[0, 1, 3], &[0, 1, 2, 3]);
        assert_eq!(step(&[old], old, new, new), Some(Step::AddLearners(set(&[3]))));
        assert_eq!(step(&[old], all, new, new), Some(Step::SetVoters(set(new))));
        assert_eq!(step(&[new], all, new, new), Some(Step::RemoveLearners(set(&[2]))));
        assert_eq!(step(&[new], new, new, new), None);
    }

    #[test]
    fn a_half_done_change_is_finished_before_the_leader_that_it_unseats_abdicates() {
        let all = &[0, 1, 2];
        assert_eq!(step(&[all, &[1]], all, all, all), Some(Step::SetVoters(set(&[1]))));
        assert_eq!(step(&[&[1]], all, all, &[1]), Some(Step::Abdicate));
    }

    #[test]
    fn a_learner_that_lags_gets_no_vote() {
        let all = set(&[0, 1, 2]);
        let seats = Seats { quorums: vec![set(&[0])], members: all.clone() };
        assert_eq!(next_step(0.into(), &seats, &all, &set(&[0, 1]), all.clone()), None);
    }
}
