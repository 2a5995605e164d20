//! The groups of one partition of `__consumer_offsets`, with their offsets.
//!
//! Requests and answers are Kafka's own. A request's strings share its whole frame, so whatever is
//! kept is copied.

mod admin;
mod backup;
mod classic;
mod commits;
mod consumer;
mod group;
mod offsets;
mod records;
mod subscription;
#[cfg(test)]
mod tests;
mod transactional;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use derive_more::From;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

pub use backup::SavedOffset;
pub use classic::refuse_join;
pub use commits::refuse_commit;
pub use consumer::refuse_heartbeat;
pub use transactional::{offsets_of, transactional_answer};

use crate::{Context, Machine, Malformed, Outbox};
use consumer::ConsumerGroup;
use group::Group;
use offsets::Committed;
use records::Key;

/// The broker's settings for groups.
#[derive(Clone, Debug)]
pub struct Config {
    /// `group.initial.rebalance.delay.ms`.
    pub initial_rebalance_delay_ms: u64,
    /// `group.min.session.timeout.ms`.
    pub min_session_timeout_ms: u64,
    /// `group.max.session.timeout.ms`.
    pub max_session_timeout_ms: u64,
    /// `group.max.size`.
    pub max_members: usize,
    /// `group.consumer.max.size`.
    pub max_consumers: usize,
    /// `group.consumer.session.timeout.ms`.
    pub consumer_session_timeout_ms: u64,
    /// `group.consumer.heartbeat.interval.ms`.
    pub consumer_heartbeat_interval_ms: i32,
    /// `max.groups.per.partition`.
    pub max_groups: usize,
    /// `offset.metadata.max.bytes`.
    pub max_offset_metadata_bytes: usize,
    /// `offsets.retention.minutes`.
    pub offsets_retention_ms: i64,
    /// `offsets.retention.check.interval.ms`.
    pub retention_check_interval_ms: u64,
}

/// Who sent a request, and at which version.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub version: i16,
    pub client_id: &'a str,
    /// As Kafka shows it: `/10.0.0.1`.
    pub host: &'a str,
    /// `User:NAME`, unless it may do everything.
    pub principal: Option<&'a str>,
}

/// The answer to a request that waits for the rest of its group.
#[derive(Debug, From)]
pub enum GroupResponse {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
}

/// The groups of one partition.
pub struct Groups {
    config: Config,
    groups: BTreeMap<String, Group>,
    /// Each group's `timer_ms`. A timer may be early, so that a heartbeat need not move it.
    timers: BTreeSet<(u64, String)>,
    next_expiry_ms: u64,
    /// Every topic that has offsets here, and perhaps some that no longer do.
    topics: BTreeMap<String, Uuid>,
    /// By producer id: the groups in which it may have pending offsets.
    open_transactions: BTreeMap<i64, BTreeSet<String>>,
    member_ids: MemberIds,
    outbox: Outbox<GroupResponse>,
}

/// What a group needs from around it during one call.
struct Scope<'a> {
    group_id: &'a str,
    cx: Context<'a>,
    config: &'a Config,
    member_ids: &'a mut MemberIds,
    outbox: &'a mut Outbox<GroupResponse>,
}

impl Scope<'_> {
    /// A client's timeout may be negative, and has then ended.
    fn after(&self, timeout_ms: i32) -> u64 {
        self.cx.monotonic_ms + timeout_ms.max(0) as u64
    }

    fn consumer_session_timeout_ms(&self) -> u64 {
        let own = self.cx.topics.group_config(self.group_id).session_timeout_ms;
        own.map_or(self.config.consumer_session_timeout_ms, |ms| ms as u64)
    }

    fn consumer_heartbeat_interval_ms(&self) -> i32 {
        let own = self.cx.topics.group_config(self.group_id).heartbeat_interval_ms;
        own.unwrap_or(self.config.consumer_heartbeat_interval_ms)
    }
}

struct MemberIds(u128);

impl MemberIds {
    /// An odd step visits every value once, and a large one makes neighbours look unalike in logs.
    const STEP: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;

    fn next(&mut self) -> Uuid {
        self.0 = self.0.wrapping_add(Self::STEP);
        Uuid::from_u128(self.0)
    }
}

impl Groups {
    /// No groups yet. Member ids derive from `seed`, which must be new each time.
    pub fn new(config: Config, seed: u128) -> Self {
        Self {
            config,
            groups: BTreeMap::new(),
            timers: BTreeSet::new(),
            next_expiry_ms: 0,
            topics: BTreeMap::new(),
            open_transactions: BTreeMap::new(),
            member_ids: MemberIds(seed),
            outbox: Outbox::default(),
        }
    }

    /// Whether a group has this member, or this instance of a static one.
    pub fn has_member(&self, group_id: &str, member_id: &str, instance_id: Option<&str>) -> bool {
        self.groups.get(group_id).is_some_and(|group| match &group.consumer {
            Some(consumer) => consumer.has_member(member_id, instance_id),
            None => group.classic.has_member(member_id, instance_id),
        })
    }

    /// About how much memory the members of all groups take.
    pub fn member_bytes(&self) -> usize {
        let of = |group: &Group| {
            group.consumer.as_ref().map_or(group.classic.size(), ConsumerGroup::size)
        };
        self.groups.values().map(of).sum()
    }

    /// Makes sure that a group exists. It goes again if the next [`Self::update`] leaves it blank.
    fn admit(&mut self, cx: Context<'_>, id: &str) -> Result<(), ResponseError> {
        if self.groups.contains_key(id) {
            return Ok(());
        }
        if self.groups.len() >= self.config.max_groups {
            return Err(ResponseError::PolicyViolation);
        }
        if self.groups.is_empty() {
            self.next_expiry_ms = cx.monotonic_ms + self.config.retention_check_interval_ms;
        }
        self.groups.insert(id.to_owned(), Group::default());
        Ok(())
    }

    /// Works on a group if it exists, and schedules its next deadline.
    fn update<R>(
        &mut self,
        cx: Context<'_>,
        group_id: &str,
        work: impl FnOnce(&mut Group, &mut Scope<'_>) -> R,
    ) -> Option<R> {
        let Self { config, groups, timers, member_ids, outbox, .. } = self;
        let group = groups.get_mut(group_id)?;
        let scope = &mut Scope { group_id, cx, config, member_ids, outbox };
        let result = work(group, scope);
        if let Some(classic) = group.consumer.as_mut().and_then(|it| it.downgrade(scope)) {
            (group.classic, group.consumer) = (classic, None);
        }
        debug_assert!(group.classic.is_consistent(), "group {group_id:?}");
        if let Some(consumer) = &mut group.consumer {
            outbox.write(std::mem::take(&mut consumer.records));
        }
        let due_ms = group.next_timeout_ms();
        if due_ms != group.timer_ms {
            if let Some(timer_ms) = std::mem::replace(&mut group.timer_ms, due_ms) {
                timers.remove(&(timer_ms, group_id.to_owned()));
            }
            timers.extend(due_ms.map(|due_ms| (due_ms, group_id.to_owned())));
        }
        if group.is_blank() {
            groups.remove(group_id);
        }
        Some(result)
    }

    fn update_all(&mut self, cx: Context<'_>, mut work: impl FnMut(&mut Group, &mut Scope<'_>)) {
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.update(cx, &id, &mut work);
        }
    }

    fn drop_offsets_of_deleted_topics(&mut self, cx: Context<'_>) {
        self.update_all(cx, |group, scope| {
            let gone = group.offsets.remove_if(scope.group_id, |topic, committed, _| {
                !cx.topics.topic_named(topic).is_some_and(|topic| committed.is_for(topic.id))
            });
            scope.outbox.write(gone);
        });
        let names: BTreeSet<_> = self.groups.values().flat_map(|it| it.offsets.topics()).collect();
        let known = names.into_iter().filter_map(|name| cx.topics.topic_named(name));
        self.topics = known.map(|topic| (topic.name.to_string(), topic.id)).collect();
    }
}

impl Machine for Groups {
    type Reply = GroupResponse;
    type Effect = Infallible;

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let Some((id, key)) = Key::decode(key)? else { return Ok(()) };
        let group = self.groups.entry(id.clone()).or_default();
        group.replay(key, value)?;
        if group.is_blank() {
            self.groups.remove(&id);
        }
        Ok(())
    }

    fn replay_in_transaction(
        &mut self,
        producer_id: i64,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let Some((id, key)) = Key::decode(key)? else { return Ok(()) };
        let (Key::Offset { topic, index }, Some(value)) = (key, value) else {
            return Err(Malformed("a transaction holds something other than an offset"));
        };
        let offset = Committed::decode(value)?;
        self.note_open(producer_id, &id);
        self.groups.entry(id).or_default().offsets.insert(&topic, index, offset, Some(producer_id));
        Ok(())
    }

    fn handle_marker(&mut self, producer_id: i64, commit: bool) {
        self.settle(producer_id, commit);
    }

    fn start(&mut self, cx: Context<'_>) {
        self.next_expiry_ms = cx.monotonic_ms + self.config.retention_check_interval_ms;
        self.update_all(cx, |group, scope| {
            group.start(scope);
            // Coordinators that each serve for less than the interval would otherwise never check.
            let interval_ms = scope.config.retention_check_interval_ms as i64;
            if group.changed_at_ms() <= cx.unix_ms.saturating_sub(interval_ms) {
                group.expire(scope);
            }
        });
        self.drop_offsets_of_deleted_topics(cx);
    }

    fn handle_metadata(&mut self, cx: Context<'_>) {
        let is_gone = |(name, id): (&String, &Uuid)| {
            cx.topics.topic_named(name).is_none_or(|topic| topic.id != *id)
        };
        if self.topics.iter().any(is_gone) {
            self.drop_offsets_of_deleted_topics(cx);
        }
    }

    fn handle_timeouts(&mut self, cx: Context<'_>) {
        let due = self.timers.iter().take_while(|(due_ms, _)| *due_ms <= cx.monotonic_ms);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.update(cx, &id, Group::handle_timeouts);
        }
        if self.next_expiry_ms <= cx.monotonic_ms {
            self.next_expiry_ms = cx.monotonic_ms + self.config.retention_check_interval_ms;
            self.update_all(cx, Group::expire);
        }
    }

    fn next_timeout_ms(&self) -> Option<u64> {
        let first_ms = self.timers.first().map_or(u64::MAX, |(due_ms, _)| *due_ms);
        (!self.groups.is_empty()).then_some(first_ms.min(self.next_expiry_ms))
    }

    fn outbox(&mut self) -> &mut Outbox<GroupResponse> {
        &mut self.outbox
    }
}

fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

fn code<T>(outcome: Result<T, ResponseError>) -> i16 {
    outcome.err().map_or(0, |error| error.code())
}
