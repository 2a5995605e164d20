//! The order in which Raft's membership is brought in line with the registered brokers.

use std::collections::BTreeSet;

use evenkeel_peer::PeerId;

use crate::raft::Membership;

/// One change of membership.
#[derive(Debug, PartialEq, Eq)]
pub enum MembershipChange {
    AddLearners(BTreeSet<PeerId>),
    SetVoters(BTreeSet<PeerId>),
    /// The leader has no vote any more.
    TransferLeadership,
    RemoveLearners(BTreeSet<PeerId>),
}

/// What `leader` does next.
pub fn next_step(
    leader: PeerId,
    membership: &Membership,
    registered: &BTreeSet<PeerId>,
    keeping_up: &BTreeSet<PeerId>,
    wanted: BTreeSet<PeerId>,
) -> Option<MembershipChange> {
    let voters = membership.quorums.last()?;
    let missing = registered - &membership.members;
    let removed = &(&membership.members - registered) - voters;
    // Voters that the leader cannot reach could cost it the majority that it needs to undo this.
    let ready = !wanted.is_empty() && (&wanted - voters).is_subset(keeping_up);
    if membership.quorums.len() > 1 {
        // An earlier leader left a change half done.
        Some(MembershipChange::SetVoters(voters.clone()))
    } else if !voters.contains(&leader) {
        Some(MembershipChange::TransferLeadership)
    } else if !missing.is_empty() {
        Some(MembershipChange::AddLearners(missing))
    } else if ready && wanted != *voters {
        Some(MembershipChange::SetVoters(wanted))
    } else {
        (!removed.is_empty()).then_some(MembershipChange::RemoveLearners(removed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(node: i32) -> PeerId {
        PeerId { node, ..PeerId::default() }
    }

    fn set(ids: &[i32]) -> BTreeSet<PeerId> {
        ids.iter().map(|id| peer(*id)).collect()
    }

    fn step(
        quorums: &[&[i32]],
        members: &[i32],
        registered: &[i32],
        wanted: &[i32],
    ) -> Option<MembershipChange> {
        let quorums = quorums.iter().map(|voters| set(voters)).collect();
        let membership = Membership { quorums, members: set(members) };
        next_step(peer(0), &membership, &set(registered), &set(members), set(wanted))
    }

    #[test]
    fn a_replacement_learns_then_votes_and_only_then_is_the_old_member_removed() {
        let (old, new, all) = (&[0, 1, 2], &[0, 1, 3], &[0, 1, 2, 3]);
        assert_eq!(step(&[old], old, new, new), Some(MembershipChange::AddLearners(set(&[3]))));
        assert_eq!(step(&[old], all, new, new), Some(MembershipChange::SetVoters(set(new))));
        assert_eq!(step(&[new], all, new, new), Some(MembershipChange::RemoveLearners(set(&[2]))));
        assert_eq!(step(&[new], new, new, new), None);
    }

    #[test]
    fn a_half_done_change_is_finished_before_the_leader_that_it_removes_steps_down() {
        let all = &[0, 1, 2];
        assert_eq!(step(&[all, &[1]], all, all, all), Some(MembershipChange::SetVoters(set(&[1]))));
        assert_eq!(step(&[&[1]], all, all, &[1]), Some(MembershipChange::TransferLeadership));
    }

    #[test]
    fn a_learner_that_lags_gets_no_vote() {
        let all = set(&[0, 1, 2]);
        let membership = Membership { quorums: vec![set(&[0])], members: all.clone() };
        assert_eq!(next_step(peer(0), &membership, &all, &set(&[0, 1]), all.clone()), None);
    }
}
