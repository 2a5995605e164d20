//! One group's committed offsets, and their records.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::records::offset_key;
use crate::codec::{Reader, Writer};
use crate::{Malformed, Record};

/// The only version of the value that has an expiry time. It has no leader epoch or topic id.
const EXPIRING_VERSION: i16 = 1;
const FIRST_EPOCH_VERSION: i16 = 3;
const FLEXIBLE_VERSION: i16 = 4;
const TOPIC_ID_TAG: usize = 0;

#[derive(Clone, Debug)]
pub(super) struct Committed {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub committed_at_ms: i64,
    /// Old clients may choose it.
    pub expires_at_ms: Option<i64>,
    pub topic_id: Option<Uuid>,
}

impl Committed {
    /// False if it was committed to an earlier topic of the same name.
    pub fn is_for(&self, topic: Uuid) -> bool {
        self.topic_id.is_none_or(|id| id == topic)
    }

    pub fn encode(&self) -> Vec<u8> {
        if let Some(expires_at_ms) = self.expires_at_ms {
            let mut value = Writer::versioned(EXPIRING_VERSION, FLEXIBLE_VERSION);
            value.i64(self.offset).string(&self.metadata).i64(self.committed_at_ms);
            return value.i64(expires_at_ms).finish();
        }
        let mut value = Writer::versioned(FLEXIBLE_VERSION, FLEXIBLE_VERSION);
        value.i64(self.offset).i32(self.leader_epoch).string(&self.metadata);
        value.i64(self.committed_at_ms);
        value.tagged(TOPIC_ID_TAG, self.topic_id.unwrap_or_default().as_bytes()).finish()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (version, mut value) = Reader::versioned(bytes, FLEXIBLE_VERSION)?;
        if !(0..=FLEXIBLE_VERSION).contains(&version) {
            return Err(Malformed("an offset has an unknown version"));
        }
        Ok(Self {
            offset: value.i64()?,
            leader_epoch: if version >= FIRST_EPOCH_VERSION { value.i32()? } else { -1 },
            metadata: value.string()?,
            committed_at_ms: value.i64()?,
            expires_at_ms: (version == EXPIRING_VERSION).then(|| value.i64()).transpose()?,
            topic_id: (value.tagged(TOPIC_ID_TAG)?.map(|mut field| field.uuid()).transpose()?)
                .filter(|id| !id.is_nil()),
        })
    }
}

/// By topic and partition. No topic is listed without offsets.
#[derive(Default)]
pub(super) struct Offsets(BTreeMap<String, BTreeMap<i32, Committed>>);

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn of_topic(&self, topic: &str) -> impl Iterator<Item = (i32, &Committed)> {
        self.0.get(topic).into_iter().flatten().map(|(index, committed)| (*index, committed))
    }

    pub fn get(&self, topic: &str, index: i32) -> Option<&Committed> {
        self.0.get(topic)?.get(&index)
    }

    pub fn insert(&mut self, topic: &str, index: i32, committed: Committed) {
        match self.0.get_mut(topic) {
            Some(partitions) => drop(partitions.insert(index, committed)),
            None => drop(self.0.insert(topic.to_owned(), [(index, committed)].into())),
        }
    }

    pub fn remove(&mut self, topic: &str, index: i32) -> Option<Committed> {
        let partitions = self.0.get_mut(topic)?;
        let removed = partitions.remove(&index);
        if partitions.is_empty() {
            self.0.remove(topic);
        }
        removed
    }

    /// Gives the tombstones of those that it removed.
    pub fn remove_if(
        &mut self,
        group: &str,
        goes: impl Fn(&str, &Committed) -> bool,
    ) -> Vec<Record> {
        let mut gone = Vec::new();
        self.0.retain(|topic, partitions| {
            let removed = partitions.extract_if(.., |_, committed| goes(topic, committed));
            gone.extend(removed.map(|(index, _)| tombstone(group, topic, index)));
            !partitions.is_empty()
        });
        gone
    }
}

pub(super) fn tombstone(group: &str, topic: &str, index: i32) -> Record {
    Record { key: offset_key(group, topic, index), value: None }
}
