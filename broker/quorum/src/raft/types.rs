//! Raft's vocabulary in our own types. Only these reach a disk or a socket, so that a new release
//! of openraft needs no migration.

use std::collections::BTreeSet;

use bytes::Bytes;
use derive_more::Display;
use evenkeel_peer::PeerId;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias;
use openraft::vote::RaftTerm;
use openraft::{EmptyNode, EntryPayload};
use serde::{Deserialize, Serialize};

openraft::declare_raft_types!(
    /// Binds openraft to our types. Addresses change, so they are no part of the membership.
    pub Types: D = Records, R = bool, NodeId = PeerId, Node = EmptyNode, Term = Term,
);

/// A term that rises by a random step. A restored member forgets the terms in which it led, and if
/// it led one of them again, its new entries would pass for the old ones that others still hold.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
pub struct Term(pub u64);

impl RaftTerm for Term {
    fn next(&self) -> Self {
        Self(self.0 + rand::random_range(1..=1000))
    }

    fn as_u64(&self) -> Option<u64> {
        Some(self.0)
    }
}

/// A batch of metadata records, encoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display("{} bytes", _0.len())]
pub struct Records(pub Bytes);

/// Names an entry of the log. Of two logs, the one that ends in the greater position is newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub leader: PeerId,
    pub index: u64,
}

impl From<alias::LogIdOf<Types>> for LogId {
    fn from(id: alias::LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term.0, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogId> for alias::LogIdOf<Types> {
    fn from(position: LogId) -> Self {
        Self::new(LeaderId { term: Term(position.term), node_id: position.leader }, position.index)
    }
}

/// Whom a member supports in a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: PeerId,
    /// The candidate is known to have won.
    pub won: bool,
}

impl Vote {
    /// Of two leaders, the one with the greater rank is the later.
    pub fn rank(self) -> (u64, PeerId) {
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

/// The voters and learners.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// One set of voters, or two during a change, when a majority of each must agree.
    pub quorums: Vec<BTreeSet<PeerId>>,
    /// Voters and learners.
    pub members: BTreeSet<PeerId>,
}

impl Membership {
    /// Everyone who votes, in either set.
    pub fn voters(&self) -> BTreeSet<PeerId> {
        self.quorums.iter().flatten().copied().collect()
    }

    /// Whether `supporters` are a majority of every set of voters.
    pub fn is_majority(&self, supporters: &BTreeSet<PeerId>) -> bool {
        self.quorums.iter().all(|voters| voters.intersection(supporters).count() * 2 > voters.len())
    }
}

type RaftMembership = openraft::Membership<PeerId, EmptyNode>;

impl From<&RaftMembership> for Membership {
    fn from(membership: &RaftMembership) -> Self {
        Self {
            quorums: membership.get_joint_config().clone(),
            members: membership.nodes().map(|(member, _)| *member).collect(),
        }
    }
}

impl From<Membership> for RaftMembership {
    fn from(membership: Membership) -> Self {
        Self::new_with_defaults(membership.quorums, membership.members)
    }
}

/// An entry of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftEntry {
    pub position: LogId,
    pub content: Content,
}

/// What an entry holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// A new leader's first entry.
    Blank,
    Records(Records),
    Membership(Membership),
}

impl From<alias::EntryOf<Types>> for RaftEntry {
    fn from(entry: alias::EntryOf<Types>) -> Self {
        let content = match entry.payload {
            EntryPayload::Blank => Content::Blank,
            EntryPayload::Normal(proposal) => Content::Records(proposal),
            EntryPayload::Membership(membership) => Content::Membership((&membership).into()),
        };
        Self { position: entry.log_id.into(), content }
    }
}

impl From<RaftEntry> for alias::EntryOf<Types> {
    fn from(entry: RaftEntry) -> Self {
        let payload = match entry.content {
            Content::Blank => EntryPayload::Blank,
            Content::Records(proposal) => EntryPayload::Normal(proposal),
            Content::Membership(membership) => EntryPayload::Membership(membership.into()),
        };
        Self { log_id: entry.position.into(), payload }
    }
}

/// How much of the log a state reflects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotMeta {
    /// The last entry applied.
    pub last: Option<LogId>,
    /// The entry that set `membership`.
    pub membership_since: Option<LogId>,
    pub membership: Membership,
}

impl From<&alias::SnapshotMetaOf<Types>> for SnapshotMeta {
    fn from(meta: &alias::SnapshotMetaOf<Types>) -> Self {
        Self {
            last: meta.last_log_id.map(Into::into),
            membership_since: meta.last_membership.log_id().map(Into::into),
            membership: meta.last_membership.membership().into(),
        }
    }
}

impl From<SnapshotMeta> for alias::SnapshotMetaOf<Types> {
    fn from(meta: SnapshotMeta) -> Self {
        let membership_since = meta.membership_since.map(Into::into);
        Self {
            last_log_id: meta.last.map(Into::into),
            last_membership: openraft::StoredMembership::new(
                membership_since,
                meta.membership.into(),
            ),
        }
    }
}

/// The cluster's state, encoded, at one point of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub meta: SnapshotMeta,
    pub state: Bytes,
}

impl From<Snapshot> for alias::SnapshotOf<Types, Bytes> {
    fn from(snapshot: Snapshot) -> Self {
        Self { meta: snapshot.meta.into(), snapshot: snapshot.state }
    }
}
