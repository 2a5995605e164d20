//! One member, and its steps towards its target.

use std::collections::BTreeSet;
use std::mem;

use super::Partitions;
use crate::Viewer;
use crate::groups::Scope;
use crate::groups::classic::Protocols;

/// The epoch of a static member that has left for a while.
pub(super) const AWAY: i32 = -2;

/// What a member says about itself.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Profile {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub host: String,
    /// Whose ACLs decide what its regular expression may match.
    pub principal: Option<String>,
    pub topics: BTreeSet<String>,
    pub regex: Option<String>,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<String>,
    /// If it speaks the classic protocol.
    pub classic: Option<ClassicProfile>,
}

#[derive(Clone, PartialEq)]
pub(super) struct ClassicProfile {
    pub session_timeout_ms: i32,
    pub protocols: Protocols,
}

impl Profile {
    /// Whether an assignor could not tell the two apart.
    pub fn is_assigned_like(&self, other: &Self) -> bool {
        (&self.topics, &self.regex, self.viewer(), &self.assignor)
            == (&other.topics, &other.regex, other.viewer(), &other.assignor)
    }

    /// `None` if no topic is hidden from it. Named topics are checked before they get here.
    pub fn viewer(&self) -> Option<Viewer<'_>> {
        let principal = self.principal.as_deref().filter(|_| self.regex.is_some())?;
        Some(Viewer { principal, host: &self.host })
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        /// About what a regular expression compiles to.
        const REGEX_BYTES: usize = 4096;
        let texts =
            self.topics.iter().chain(&self.instance_id).chain(&self.rack).chain(&self.regex);
        let protocols = self.classic.iter().flat_map(|classic| &classic.protocols);
        texts.chain([&self.client_id, &self.host]).map(|text| text.len() + 32).sum::<usize>()
            + protocols.map(|(name, metadata)| name.len() + metadata.len() + 64).sum::<usize>()
            + self.regex.as_ref().map_or(0, |_| REGEX_BYTES)
    }
}

#[derive(Default)]
pub(super) struct ConsumerMember {
    pub profile: Profile,
    /// The target epoch for which it has given up all that it had to.
    pub epoch: i32,
    pub previous_epoch: i32,
    /// The oldest epoch since which it has lost no partition.
    pub owns_all_since: i32,
    pub target: Partitions,
    /// What it has been told that it may read.
    pub assigned: Partitions,
    /// What it has been told to give up, and may still be reading.
    pub revoking: Partitions,
    pub session_ends_ms: u64,
    /// The time by which it must have revoked, or in the classic protocol joined or synced.
    pub act_by_ms: Option<u64>,
}

impl ConsumerMember {
    pub fn renew_session(&mut self, scope: &Scope<'_>) {
        self.session_ends_ms = match &self.profile.classic {
            Some(classic) => scope.after(classic.session_timeout_ms),
            None => scope.cx.monotonic_ms + scope.consumer_session_timeout_ms(),
        };
    }

    pub fn must_act(&mut self, scope: &Scope<'_>) {
        self.act_by_ms.get_or_insert(scope.after(self.profile.rebalance_timeout_ms));
    }

    pub fn deadline_ms(&self) -> u64 {
        self.session_ends_ms.min(self.act_by_ms.unwrap_or(u64::MAX))
    }

    /// Whether others still hold some of its target.
    pub fn awaits_partitions(&self) -> bool {
        self.revoking.is_empty() && self.assigned.len() < self.target.len()
    }

    pub fn is_settled(&self, target_epoch: i32) -> bool {
        self.epoch == target_epoch && self.revoking.is_empty() && !self.awaits_partitions()
    }

    /// Frees what it was revoking.
    pub fn finish_revoking(&mut self, held: &mut Partitions) {
        for partition in mem::take(&mut self.revoking) {
            held.remove(&partition);
        }
        self.act_by_ms = None;
    }

    /// First it revokes what its target lacks. Then it enters the target's epoch, and takes what
    /// others have freed. Returns whether anything changed.
    pub fn step(
        &mut self,
        scope: &Scope<'_>,
        target_epoch: i32,
        owned: Option<&Partitions>,
        held: &mut Partitions,
    ) -> bool {
        let may_own =
            |some: &Partitions| !some.is_empty() && owned.is_none_or(|it| !it.is_disjoint(some));
        if self.is_settled(target_epoch) || may_own(&self.revoking) {
            return false;
        }
        let mut has_lost = !self.revoking.is_empty();
        self.finish_revoking(held);
        self.revoking = self.assigned.extract_if(.., |it| !self.target.contains(it)).collect();
        if may_own(&self.revoking) {
            self.must_act(scope);
            return true;
        }
        has_lost |= !self.revoking.is_empty();
        self.finish_revoking(held);
        let before = (self.epoch, self.assigned.len());
        self.assigned.extend(self.target.iter().filter(|&&partition| held.insert(partition)));
        if has_lost || self.epoch <= 0 {
            self.owns_all_since = target_epoch;
        }
        if self.epoch != target_epoch {
            self.previous_epoch = mem::replace(&mut self.epoch, target_epoch);
        }
        has_lost || before != (self.epoch, self.assigned.len())
    }
}
