//! Kafka's classic protocol: all members join, their leader assigns, and all sync.
//!
//! A group is stored when a generation gets its assignment, when it becomes empty, and when a static
//! member is replaced. A new coordinator goes on from there, and members of a later, unfinished
//! generation join again.

mod join;
mod member;
mod rebalance;
mod requests;
mod stored;
mod sync;

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;

pub use requests::refuse_join;

use super::group::Claim;
use super::subscription::{self, CONSUMER};
use super::{Scope, text};
use crate::KeyValue;
pub(super) use join::{FIRST_ID_REQUIRED_VERSION, MAX_GROUP_BYTES, new_id};
pub(super) use member::{ClassicMember, Protocols};

/// The members of a classic group. A group that only stores offsets has a blank one.
#[derive(Default)]
pub(super) struct Classic {
    phase: Phase,
    generation: i32,
    /// Empty until the first member joins.
    protocol_type: String,
    /// What this generation's members voted for.
    protocol: Option<String>,
    leader: Option<String>,
    /// By member id, oldest first.
    members: IndexMap<String, ClassicMember>,
    /// Member ids that were handed out and are yet to be used (KIP-394), each with its deadline.
    pending_ids: BTreeMap<String, u64>,
    /// The time of the newest record, if the log has one.
    stored_at_ms: Option<i64>,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Empty,
    /// The first rebalance. Each newcomer extends it, up to `limit_ms`.
    InitialDelay {
        until_ms: u64,
        limit_ms: u64,
        grew: bool,
    },
    /// Waiting for every member to join again.
    Joining {
        until_ms: u64,
    },
    /// Waiting for the leader's assignment.
    Assigning,
    Stable,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::InitialDelay { .. } | Self::Joining { .. } => "PreparingRebalance",
            Self::Assigning => "CompletingRebalance",
            Self::Stable => "Stable",
        }
    }

    fn joins_until_ms(self) -> Option<u64> {
        match self {
            Self::InitialDelay { until_ms, .. } | Self::Joining { until_ms } => Some(until_ms),
            Self::Empty | Self::Assigning | Self::Stable => None,
        }
    }

    fn awaits_joins(self) -> bool {
        self.joins_until_ms().is_some()
    }
}

impl Classic {
    /// A group of members that no leader has assigned to yet, unless they share no protocol.
    pub fn of_consumers(generation: i32, members: IndexMap<String, ClassicMember>) -> Option<Self> {
        let (phase, protocol_type) = (Phase::Stable, CONSUMER.to_owned());
        let group = Self { phase, generation, protocol_type, members, ..Self::default() };
        Some(Self { protocol: Some(group.vote()?), ..group })
    }

    /// Whether the phase fits the members, and will answer every request that waits.
    pub fn is_consistent(&self) -> bool {
        let joins = self.members.values().any(|member| member.joining.is_some());
        let syncs = self.members.values().any(|member| member.syncing.is_some());
        match self.phase {
            Phase::Empty => self.members.is_empty(),
            Phase::InitialDelay { .. } | Phase::Joining { .. } => !syncs,
            Phase::Assigning => !joins && self.members.keys().any(|id| self.is_leader(id)),
            Phase::Stable => !joins && !syncs && !self.members.is_empty(),
        }
    }

    pub fn has_members(&self) -> bool {
        !matches!(self.phase, Phase::Empty)
    }

    pub fn has_member(&self, id: &str, instance_id: Option<&str>) -> bool {
        self.members.contains_key(id)
            || instance_id.is_some_and(|instance_id| self.index_of_instance(instance_id).is_some())
    }

    /// About how much memory its members take.
    pub fn size(&self) -> usize {
        let members = self.members.values().map(|member| member.size() + member.assignment.len());
        members.chain(self.pending_ids.keys().map(String::len)).sum()
    }

    /// Whether nobody is in it, or about to be.
    pub fn is_unused(&self) -> bool {
        !self.has_members() && self.pending_ids.is_empty()
    }

    pub fn is_blank(&self) -> bool {
        self.is_unused() && self.stored_at_ms.is_none()
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type == CONSUMER
    }

    /// What its members last voted for; empty before their first vote.
    pub fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or_default()
    }

    /// Whether it has members, and their first assignment is yet to come.
    pub fn awaits_first_assignment(&self) -> bool {
        !matches!(self.phase, Phase::Empty | Phase::Stable)
            && self.members.values().all(|it| it.assignment.is_empty())
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    pub fn members(&self) -> &IndexMap<String, ClassicMember> {
        &self.members
    }

    /// Tells all who wait to join again, and gives the group's tombstone.
    pub fn dissolve(mut self, scope: &mut Scope<'_>) -> Option<KeyValue> {
        for (id, member) in &mut self.members {
            // To a JoinGroup, aiokafka takes the usual error for fatal.
            let error = match member.joining {
                Some(_) => ResponseError::CoordinatorLoadInProgress,
                None => ResponseError::RebalanceInProgress,
            };
            member.fail_requests(scope, id, error);
        }
        self.tombstone(scope.group_id)
    }

    /// When its members last changed, by the wall clock.
    pub fn changed_at_ms(&self) -> i64 {
        self.stored_at_ms.unwrap_or(i64::MIN)
    }

    /// The topics that its members read, or `None` if they don't say.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for (_, metadata) in self.members.values().flat_map(|member| &member.protocols) {
            topics.extend(subscription::topics(metadata).filter(|_| self.is_of_consumers())?);
        }
        Some(topics)
    }

    pub fn start(&mut self, scope: &mut Scope<'_>) {
        self.members.values_mut().for_each(|member| member.renew_session(scope.cx.monotonic_ms));
        // Members without a leader are those of a downgrade whose rebalance was cut short.
        let is_unassigned = self.has_members() && self.leader.is_none();
        if is_unassigned || self.members.len() > scope.config.max_members {
            self.rebalance(scope);
        }
    }

    pub fn next_timeout_ms(&self) -> Option<u64> {
        let members = self.members.values().filter_map(ClassicMember::deadline_ms);
        members.chain(self.pending_ids.values().copied()).chain(self.phase.joins_until_ms()).min()
    }

    pub fn handle_timeouts(&mut self, scope: &mut Scope<'_>) {
        let now_ms = scope.cx.monotonic_ms;
        self.pending_ids.retain(|_, until_ms| now_ms < *until_ms);
        let before = self.members.len();
        self.members.retain(|_, member| member.deadline_ms().is_none_or(|ms| now_ms < ms));
        if self.members.len() < before {
            self.rebalance(scope);
        }
        self.end_joining_if_due(scope);
    }

    pub fn heartbeat(&mut self, now_ms: u64, claim: Claim<'_>) -> Result<(), ResponseError> {
        self.current_member(claim)?.renew_session(now_ms);
        if self.phase.awaits_joins() { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    pub fn check_commit(&mut self, now_ms: u64, claim: Claim<'_>) -> Result<(), ResponseError> {
        if claim.generation < 0 && !self.has_members() {
            return Ok(());
        }
        self.current_member(claim)?.renew_session(now_ms);
        match self.phase {
            Phase::Assigning => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// Removes a member. An administrator names a static one by its instance id alone.
    fn leave(
        &mut self,
        scope: &mut Scope<'_>,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<bool, ResponseError> {
        if self.pending_ids.remove(member_id).is_some() {
            return Ok(false);
        }
        let index = match instance_id {
            Some(instance_id) if member_id.is_empty() => self.index_of_instance(instance_id),
            _ => Some(self.index_of(member_id, instance_id)?),
        };
        let removed = index.and_then(|index| self.members.shift_remove_index(index));
        let (id, mut member) = removed.ok_or(ResponseError::UnknownMemberId)?;
        member.fail_requests(scope, &id, ResponseError::UnknownMemberId);
        Ok(true)
    }

    fn index_of_instance(&self, instance_id: &str) -> Option<usize> {
        self.members.values().position(|it| it.instance_id.as_deref() == Some(instance_id))
    }

    fn index_of(&self, member_id: &str, instance_id: Option<&str>) -> Result<usize, ResponseError> {
        let is_the_instance = |member: &ClassicMember| {
            instance_id.is_none() || member.instance_id.as_deref() == instance_id
        };
        match self.members.get_full(member_id) {
            Some((index, _, member)) if is_the_instance(member) => Ok(index),
            _ => match instance_id.and_then(|id| self.index_of_instance(id)) {
                Some(_) => Err(ResponseError::FencedInstanceId),
                None => Err(ResponseError::UnknownMemberId),
            },
        }
    }

    fn current_member(&mut self, claim: Claim<'_>) -> Result<&mut ClassicMember, ResponseError> {
        let index = self.index_of(claim.member_id, claim.instance_id)?;
        if claim.generation != self.generation {
            return Err(ResponseError::IllegalGeneration);
        }
        Ok(&mut self.members[index])
    }

    fn is_leader(&self, member_id: &str) -> bool {
        self.leader.as_deref() == Some(member_id)
    }

    pub fn listed(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(text(&self.protocol_type))
            .with_group_state(self.phase.name().into())
            .with_group_type("classic".into())
    }

    /// As in Kafka, only a stable group shows its protocol and assignments.
    pub fn described(&self) -> DescribedGroup {
        let protocol = self.protocol.as_deref().filter(|_| matches!(self.phase, Phase::Stable));
        let members = self.members.iter().map(|(id, member)| {
            DescribedGroupMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(member.instance_id.as_deref().map(text))
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&member.host))
                .with_member_metadata(member.metadata(protocol))
                .with_member_assignment(
                    protocol.map(|_| member.assignment.clone()).unwrap_or_default(),
                )
        });
        DescribedGroup::default()
            .with_group_state(self.phase.name().into())
            .with_protocol_type(text(&self.protocol_type))
            .with_protocol_data(text(protocol.unwrap_or_default()))
            .with_members(members.collect())
    }
}
