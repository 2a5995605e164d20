//! Raft's vocabulary in our own types. Only these reach a disk or a socket, so that a new release
//! of openraft needs no migration.

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use evenkeel_metadata::BrokerId;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias;
use openraft::vote::RaftTerm;
use openraft::{EmptyNode, EntryPayload};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

openraft::declare_raft_types!(
    /// Binds openraft to our types. Addresses change, so they are no part of the membership.
    pub Types: D = Proposal, R = bool, NodeId = Member, Node = EmptyNode, Term = Term,
);

/// A term that rises by a random step. A restored member forgets the terms in which it led, and if
/// it led one of them again, its new entries would pass for the old ones that others still hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub u64);

impl RaftTerm for Term {
    fn next(&self) -> Self {
        Self(self.0 + rand::random_range(1..=1000))
    }

    fn as_u64(&self) -> Option<u64> {
        Some(self.0)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A Raft identity. A wiped broker is a new member, so it cannot vote twice in one term.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Member {
    /// The broker's id.
    pub node: BrokerId,
    /// The random id of its data directory.
    pub disk: Uuid,
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:08x}", self.node, self.disk.as_fields().0)
    }
}

/// A batch of metadata records, encoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal(pub Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// Names an entry of the log. Of two logs, the one that ends in the greater position is newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub term: u64,
    pub leader: Member,
    pub index: u64,
}

impl From<alias::LogIdOf<Types>> for Position {
    fn from(id: alias::LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term.0, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for alias::LogIdOf<Types> {
    fn from(position: Position) -> Self {
        Self::new(LeaderId { term: Term(position.term), node_id: position.leader }, position.index)
    }
}

/// Whom a member supports in a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: Member,
    /// The candidate is known to have won.
    pub won: bool,
}

impl Vote {
    /// Of two leaders, the one with the greater rank is the later.
    pub fn rank(self) -> (u64, Member) {
        (self.term, self.candidate)
    }
}

impl From<alias::VoteOf<Types>> for Vote {
    fn from(vote: alias::VoteOf<Types>) -> Self {
        Self { term: vote.leader_id.term.0, candidate: vote.leader_id.node_id, won: vote.committed }
    }
}

impl From<Vote> for alias::VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        let leader_id = LeaderId { term: Term(vote.term), node_id: vote.candidate };
        Self { leader_id, committed: vote.won }
    }
}

/// Who takes part in Raft.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seats {
    /// One set of voters, or two during a change, when a majority of each must agree.
    pub quorums: Vec<BTreeSet<Member>>,
    /// Voters and learners.
    pub members: BTreeSet<Member>,
}

impl Seats {
    /// Everyone who votes, in either set.
    pub fn voters(&self) -> BTreeSet<Member> {
        self.quorums.iter().flatten().copied().collect()
    }

    /// Whether `supporters` are a majority of every set of voters.
    pub fn is_majority(&self, supporters: &BTreeSet<Member>) -> bool {
        self.quorums.iter().all(|voters| voters.intersection(supporters).count() * 2 > voters.len())
    }
}

type Membership = openraft::Membership<Member, EmptyNode>;

impl From<&Membership> for Seats {
    fn from(membership: &Membership) -> Self {
        Self {
            quorums: membership.get_joint_config().clone(),
            members: membership.nodes().map(|(member, _)| *member).collect(),
        }
    }
}

impl From<Seats> for Membership {
    fn from(seats: Seats) -> Self {
        Self::new_with_defaults(seats.quorums, seats.members)
    }
}

/// An entry of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub position: Position,
    pub content: Content,
}

/// What an entry holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// A new leader's first entry.
    Blank,
    Records(Proposal),
    Seats(Seats),
}

impl From<alias::EntryOf<Types>> for Entry {
    fn from(entry: alias::EntryOf<Types>) -> Self {
        let content = match entry.payload {
            EntryPayload::Blank => Content::Blank,
            EntryPayload::Normal(proposal) => Content::Records(proposal),
            EntryPayload::Membership(membership) => Content::Seats((&membership).into()),
        };
        Self { position: entry.log_id.into(), content }
    }
}

impl From<Entry> for alias::EntryOf<Types> {
    fn from(entry: Entry) -> Self {
        let payload = match entry.content {
            Content::Blank => EntryPayload::Blank,
            Content::Records(proposal) => EntryPayload::Normal(proposal),
            Content::Seats(seats) => EntryPayload::Membership(seats.into()),
        };
        Self { log_id: entry.position.into(), payload }
    }
}

/// How much of the log a state reflects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The last entry applied.
    pub last: Option<Position>,
    /// The entry that set `seats`.
    pub seated: Option<Position>,
    pub seats: Seats,
}

impl From<&alias::SnapshotMetaOf<Types>> for Progress {
    fn from(meta: &alias::SnapshotMetaOf<Types>) -> Self {
        Self {
            last: meta.last_log_id.map(Into::into),
            seated: meta.last_membership.log_id().map(Into::into),
            seats: meta.last_membership.membership().into(),
        }
    }
}

impl From<Progress> for alias::SnapshotMetaOf<Types> {
    fn from(progress: Progress) -> Self {
        let seated = progress.seated.map(Into::into);
        Self {
            last_log_id: progress.last.map(Into::into),
            last_membership: openraft::StoredMembership::new(seated, progress.seats.into()),
        }
    }
}

/// The cluster's state, encoded, at one point of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub progress: Progress,
    pub state: Bytes,
}

impl From<Snapshot> for alias::SnapshotOf<Types, Bytes> {
    fn from(snapshot: Snapshot) -> Self {
        Self { meta: snapshot.progress.into(), snapshot: snapshot.state }
    }
}
