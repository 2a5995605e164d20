//! One group: its members and its offsets.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;

use super::Scope;
use super::classic::Classic;
use super::consumer::ConsumerGroup;
use super::offsets::{Committed, Offsets};
use super::records::Key;
use crate::{KeyValue, Malformed};

#[derive(Default)]
pub(super) struct Group {
    /// Blank while there is a `consumer`.
    pub classic: Classic,
    pub consumer: Option<ConsumerGroup>,
    pub offsets: Offsets,
    pub timer_ms: Option<u64>,
}

/// Who a request says that it comes from.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub member_id: &'a str,
    pub instance_id: Option<&'a str>,
    pub generation: i32,
}

impl Group {
    /// Whether there is nothing to it, here or in the log.
    pub fn is_blank(&self) -> bool {
        self.offsets.is_empty() && self.classic.is_blank() && self.consumer.is_none()
    }

    pub fn has_members(&self) -> bool {
        self.consumer.as_ref().map_or(self.classic.has_members(), ConsumerGroup::has_members)
    }

    /// When its members last changed, by the wall clock.
    pub fn changed_at_ms(&self) -> i64 {
        self.consumer.as_ref().map_or(self.classic.changed_at_ms(), ConsumerGroup::changed_at_ms)
    }

    /// The topics that its members read, or `None` if they don't say.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.consumer {
            Some(consumer) => Some(consumer.subscribed_topics()),
            None => self.classic.subscribed_topics(),
        }
    }

    pub fn check_commit(&mut self, now_ms: u64, claim: Claim<'_>) -> Result<(), ResponseError> {
        match &self.consumer {
            Some(consumer) => consumer.check_commit(claim),
            None => self.classic.check_commit(now_ms, claim),
        }
    }

    pub fn replay(&mut self, key: Key, value: Option<&[u8]>) -> Result<(), Malformed> {
        match (key, value) {
            (Key::Offset { topic, index }, Some(value)) => {
                self.offsets.insert(&topic, index, Committed::decode(value)?, None);
            }
            (Key::Offset { topic, index }, None) => _ = self.offsets.remove(&topic, index),
            (Key::Classic, Some(value)) => self.classic = Classic::decode(value)?,
            (Key::Classic, None) => self.classic = Classic::default(),
            (Key::Consumer(part), Some(value)) => {
                self.consumer.get_or_insert_default().replay(part, value)?;
            }
            (Key::Consumer(_), None) => self.consumer = None,
            (Key::Member(..), None) if self.consumer.is_none() => {}
            (Key::Member(id, part), value) => {
                self.consumer.get_or_insert_default().replay_member(id, part, value)?;
            }
        }
        Ok(())
    }

    pub fn start(&mut self, scope: &mut Scope<'_>) {
        match &mut self.consumer {
            Some(consumer) => consumer.start(scope),
            None => self.classic.start(scope),
        }
    }

    pub fn next_timeout_ms(&self) -> Option<u64> {
        self.consumer
            .as_ref()
            .map_or(self.classic.next_timeout_ms(), ConsumerGroup::next_timeout_ms)
    }

    pub fn handle_timeouts(&mut self, scope: &mut Scope<'_>) {
        match &mut self.consumer {
            Some(consumer) => consumer.handle_timeouts(scope),
            None => self.classic.handle_timeouts(scope),
        }
    }

    /// Drops the offsets that nobody has used for the retention time, and then an unused group.
    pub fn expire(&mut self, scope: &mut Scope<'_>) {
        let Some(subscribed) = self.subscribed_topics() else { return };
        let used_at_ms = self.changed_at_ms();
        let (now_ms, retention_ms) = (scope.cx.unix_ms, scope.config.offsets_retention_ms);
        let mut gone = self.offsets.remove_if(scope.group_id, |topic, committed, is_pending| {
            let usual_ms = committed.committed_at_ms.max(used_at_ms).saturating_add(retention_ms);
            !is_pending
                && !subscribed.contains(topic)
                && committed.expires_at_ms.unwrap_or(usual_ms) <= now_ms
        });
        if self.offsets.is_empty() && !self.has_members() && self.classic.is_unused() {
            gone.extend(self.clear(scope.group_id));
        }
        scope.outbox.write(gone);
    }

    /// Leaves a group that has no members blank, and gives the tombstones for that.
    pub fn clear(&mut self, id: &str) -> Vec<KeyValue> {
        let mut gone = self.offsets.remove_if(id, |_, _, _| true);
        gone.extend(std::mem::take(&mut self.classic).tombstone(id));
        gone.extend(self.consumer.take().into_iter().flat_map(|_| ConsumerGroup::tombstones(id)));
        gone
    }
}
