//! The consumer protocol of KIP-848: the coordinator assigns, and each member moves to its target
//! at its own pace.
//!
//! A partition goes to its next owner only once the last has let go, or has been dropped. Members
//! that speak the classic protocol can take part too, so that a group upgrades while it runs.

mod assignors;
mod classic_members;
mod describe;
mod downgrade;
mod heartbeat;
mod member;
mod stored;
mod target;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use regex::bytes::Regex;
use uuid::Uuid;

pub use heartbeat::refuse_heartbeat;

use super::Scope;
use super::classic::MAX_GROUP_BYTES;
use super::group::Claim;
use crate::KeyValue;
use member::{ConsumerMember, Profile};

/// Topic ids, each with a partition's index.
type Partitions = BTreeSet<(Uuid, i32)>;

/// A group whose partitions the coordinator assigns.
#[derive(Default)]
pub(super) struct ConsumerGroup {
    /// Rises whenever the members, their subscriptions or those topics change.
    epoch: i32,
    /// The epoch for which the members' targets were made.
    target_epoch: i32,
    targeted_at_ms: i64,
    members: BTreeMap<String, ConsumerMember>,
    /// Every partition that some member is assigned or has yet to revoke.
    held: Partitions,
    /// The subscribed topics that exist, with their ids and partition counts.
    topics: BTreeMap<String, (Uuid, i32)>,
    /// A digest of `topics`, which shows a new coordinator whether they have changed.
    topics_hash: i64,
    /// The version of the metadata that `topics` is from, unless subscriptions have changed since.
    topics_version: Option<u64>,
    /// The members' regular expressions, compiled.
    patterns: BTreeMap<String, Regex>,
    /// The records of the current call, which go into one batch.
    pub records: Vec<KeyValue>,
}

impl ConsumerGroup {
    /// As in Kafka, an empty group is at epoch 1.
    pub fn new(scope: &Scope<'_>) -> Self {
        let mut group = Self { epoch: 1, ..Self::default() };
        group.store_epoch(scope);
        group.retarget(scope);
        group
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn has_member(&self, id: &str, instance_id: Option<&str>) -> bool {
        self.members.contains_key(id)
            || instance_id.and_then(|it| self.id_of_instance(it)).is_some()
    }

    /// About how much memory its members take.
    pub fn size(&self) -> usize {
        /// The first nodes of a member's sets.
        const MEMBER_BYTES: usize = 1536;
        /// In `held`, and in one member's target and assignment.
        const PARTITION_BYTES: usize = 128;
        let members = self.members.values().map(|member| MEMBER_BYTES + member.profile.size());
        members.sum::<usize>() + self.held.len() * PARTITION_BYTES
    }

    /// When its members last changed, by the wall clock.
    pub fn changed_at_ms(&self) -> i64 {
        self.targeted_at_ms
    }

    pub fn subscribed_topics(&self) -> BTreeSet<String> {
        let named = self.members.values().flat_map(|member| &member.profile.topics);
        named.chain(self.topics.keys()).cloned().collect()
    }

    pub fn start(&mut self, scope: &mut Scope<'_>) {
        for member in self.members.values_mut() {
            member.renew_session(scope);
            member.owns_all_since = member.epoch;
            if !member.revoking.is_empty() {
                member.must_act(scope);
            }
            self.held.extend(member.assigned.iter().chain(&member.revoking));
        }
        self.refresh_topics(scope, false);
    }

    pub fn next_timeout_ms(&self) -> Option<u64> {
        self.members.values().map(ConsumerMember::deadline_ms).min()
    }

    pub fn handle_timeouts(&mut self, scope: &mut Scope<'_>) {
        let late = self.members.iter().filter(|(_, it)| it.deadline_ms() <= scope.cx.monotonic_ms);
        let late: Vec<_> = late.map(|(id, _)| id.clone()).collect();
        self.remove(scope, &late);
    }

    pub fn check_commit(&self, claim: Claim<'_>) -> Result<(), ResponseError> {
        if claim.generation < 0 && !self.has_members() {
            return Ok(());
        }
        self.check_epoch(claim.member_id, claim.generation)
    }

    /// An epoch stays good until its member loses a partition, so a commit that crosses a heartbeat
    /// is not refused for nothing.
    pub fn check_epoch(&self, member_id: &str, epoch: i32) -> Result<(), ResponseError> {
        let member = self.members.get(member_id).ok_or(ResponseError::UnknownMemberId)?;
        match member.profile.classic {
            _ if (member.owns_all_since..=member.epoch).contains(&epoch) => Ok(()),
            Some(_) => Err(ResponseError::IllegalGeneration),
            None => Err(ResponseError::StaleMemberEpoch),
        }
    }

    fn id_of_instance(&self, instance_id: &str) -> Option<&String> {
        let is_it = |it: &ConsumerMember| it.profile.instance_id.as_deref() == Some(instance_id);
        self.members.iter().find(|(_, member)| is_it(member)).map(|(id, _)| id)
    }

    fn find(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
    ) -> Result<&mut ConsumerMember, ResponseError> {
        match instance_id.map(|instance_id| self.id_of_instance(instance_id)) {
            Some(None) => Err(ResponseError::UnknownMemberId),
            Some(Some(holder)) if holder != id => Err(ResponseError::FencedInstanceId),
            _ => self.members.get_mut(id).ok_or(ResponseError::UnknownMemberId),
        }
    }

    /// Adds a member or changes its profile. It takes over from `predecessor`, if it has one.
    fn upsert_member(
        &mut self,
        scope: &Scope<'_>,
        id: &str,
        predecessor: Option<&str>,
        profile: Profile,
    ) -> Result<(), ResponseError> {
        let place = predecessor.unwrap_or(id);
        let others = self.members.iter().filter(|(other, _)| *other != place);
        let bytes = others.map(|(_, it)| it.profile.size()).sum::<usize>() + profile.size();
        let is_new = !self.members.contains_key(place);
        if is_new && self.members.len() >= scope.config.max_consumers || bytes > MAX_GROUP_BYTES {
            return Err(ResponseError::GroupMaxSizeReached);
        }
        let mut member = self.members.remove(place).unwrap_or_default();
        let old = std::mem::replace(&mut member.profile, profile);
        let is_changed = is_new || !old.is_assigned_like(&member.profile);
        if place != id {
            self.records.extend(stored::member_tombstones(scope.group_id, place));
            (member.epoch, member.previous_epoch) = (0, 0);
        }
        if is_new || place != id {
            self.records.extend(member.records(scope.group_id, id));
        } else if old != member.profile {
            self.records.push(member.profile.record(scope.group_id, id));
        }
        self.members.insert(id.to_owned(), member);
        self.refresh_topics(scope, is_changed);
        Ok(())
    }

    /// Frees the partitions of these members.
    fn remove(&mut self, scope: &Scope<'_>, ids: &[String]) {
        for id in ids {
            let Some(member) = self.members.remove(id) else { continue };
            for partition in member.assigned.iter().chain(&member.revoking) {
                self.held.remove(partition);
            }
            self.records.extend(stored::member_tombstones(scope.group_id, id));
        }
        if !ids.is_empty() {
            self.refresh_topics(scope, true);
            self.retarget(scope);
        }
    }

    /// Moves a member towards its target. `owned` is what it says that it has, if it says.
    fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        id: &str,
        owned: Option<&Partitions>,
    ) -> &mut ConsumerMember {
        self.refresh_topics(scope, false);
        self.retarget(scope);
        let member = self.members.get_mut(id).expect("the caller found it");
        if member.step(scope, self.target_epoch, owned, &mut self.held) {
            self.records.push(member.assignment_record(scope.group_id, id));
        }
        member.renew_session(scope);
        member
    }
}

/// Each topic with its partitions' indexes.
fn by_topic(partitions: &Partitions) -> BTreeMap<Uuid, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|&(topic, index)| topics.entry(topic).or_default().push(index));
    topics
}
