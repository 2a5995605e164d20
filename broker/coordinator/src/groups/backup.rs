//! Committed offsets, on their way into a backup and out of one.

use serde::{Deserialize, Serialize};

use super::Groups;
use super::offsets::Committed;
use super::records::offset_key;
use crate::{Context, KeyValue};

/// It has no time, so a group that commits the same offset again changes no backup.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SavedOffset {
    pub group: String,
    pub topic: String,
    pub index: i32,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
}

impl Groups {
    /// Every committed offset. Those of open transactions are left out.
    pub fn saved_offsets(&self) -> Vec<SavedOffset> {
        let mut saved = Vec::new();
        for (id, group) in &self.groups {
            for topic in group.offsets.topics() {
                saved.extend(group.offsets.of_topic(topic).map(|(index, it)| SavedOffset {
                    group: id.clone(),
                    topic: topic.to_owned(),
                    index,
                    offset: it.offset,
                    leader_epoch: it.leader_epoch,
                    metadata: it.metadata.clone(),
                }));
            }
        }
        saved
    }

    /// Commits these offsets as of now, so that their groups have their whole retention to return in.
    pub fn restore_offsets(&mut self, cx: Context<'_>, saved: Vec<SavedOffset>) {
        let mut records = Vec::new();
        for SavedOffset { group, topic, index, offset, leader_epoch, metadata } in saved {
            let Some(topic_id) = cx.topics.topic_named(&topic).map(|it| it.id) else { continue };
            let committed = Committed {
                offset,
                leader_epoch,
                metadata,
                committed_at_ms: cx.unix_ms,
                expires_at_ms: None,
                topic_id: Some(topic_id),
            };
            let (key, value) = (offset_key(&group, &topic, index), Some(committed.encode()));
            records.push(KeyValue { key, value });
            self.groups.entry(group).or_default().offsets.insert(&topic, index, committed, None);
            self.topics.insert(topic, topic_id);
        }
        self.outbox.write(records);
    }
}
