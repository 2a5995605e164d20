//! One group's committed offsets, and their records.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::records::offset_key;
use crate::codec::{FieldReader, FieldWriter};
use crate::{KeyValue, Malformed};

/// The only version of the value that has an expiry time. It has no leader epoch or topic id.
const EXPIRING_VERSION: i16 = 1;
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
            let mut value = FieldWriter::versioned(EXPIRING_VERSION, FLEXIBLE_VERSION);
            value.i64(self.offset).string(&self.metadata).i64(self.committed_at_ms);
            return value.i64(expires_at_ms).finish();
        }
        let mut value = FieldWriter::versioned(FLEXIBLE_VERSION, FLEXIBLE_VERSION);
        value.i64(self.offset).i32(self.leader_epoch).string(&self.metadata);
        value.i64(self.committed_at_ms);
        value.tagged(TOPIC_ID_TAG, self.topic_id.unwrap_or_default().as_bytes()).finish()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (version, mut value) = FieldReader::versioned(bytes, FLEXIBLE_VERSION)?;
        if ![EXPIRING_VERSION, FLEXIBLE_VERSION].contains(&version) {
            return Err(Malformed("an offset has an unknown version"));
        }
        Ok(Self {
            offset: value.i64()?,
            leader_epoch: if version == FLEXIBLE_VERSION { value.i32()? } else { -1 },
            metadata: value.string()?,
            committed_at_ms: value.i64()?,
            expires_at_ms: (version == EXPIRING_VERSION).then(|| value.i64()).transpose()?,
            topic_id: (value.tagged(TOPIC_ID_TAG)?.map(|mut field| field.uuid()).transpose()?)
                .filter(|id| !id.is_nil()),
        })
    }
}

/// One partition's offset. As after compaction, the last in the log wins, whenever it is committed.
#[derive(Default)]
struct Slot {
    committed: Option<Committed>,
    /// From open transactions, by producer id, in the order of the log, and later than `committed`.
    pending: Vec<(i64, Committed)>,
}

impl Slot {
    fn is_empty(&self) -> bool {
        self.committed.is_none() && self.pending.is_empty()
    }

    fn settle(&mut self, producer_id: i64, commit: bool) {
        let Some(at) = self.pending.iter().position(|(id, _)| *id == producer_id) else { return };
        let (_, offset) = self.pending.remove(at);
        if commit {
            self.committed = Some(offset);
            self.pending.drain(..at);
        }
    }
}

/// By topic and partition. No topic is listed without offsets, committed or pending.
#[derive(Default)]
pub(super) struct Offsets(BTreeMap<String, BTreeMap<i32, Slot>>);

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn of_topic(&self, topic: &str) -> impl Iterator<Item = (i32, &Committed)> {
        let slots = self.0.get(topic).into_iter().flatten();
        slots.filter_map(|(index, slot)| Some((*index, slot.committed.as_ref()?)))
    }

    pub fn get(&self, topic: &str, index: i32) -> Option<&Committed> {
        self.0.get(topic)?.get(&index)?.committed.as_ref()
    }

    /// Whether an open transaction may yet change this offset.
    pub fn is_pending(&self, topic: &str, index: i32) -> bool {
        let slot = self.0.get(topic).and_then(|slots| slots.get(&index));
        slot.is_some_and(|slot| !slot.pending.is_empty())
    }

    /// With a `producer_id`, the offset waits for that producer's transaction.
    pub fn insert(&mut self, topic: &str, index: i32, offset: Committed, producer_id: Option<i64>) {
        let slots = match self.0.get_mut(topic) {
            Some(slots) => slots,
            None => self.0.entry(topic.to_owned()).or_default(),
        };
        let slot = slots.entry(index).or_default();
        match producer_id {
            Some(producer_id) => {
                slot.pending.retain(|(id, _)| *id != producer_id);
                slot.pending.push((producer_id, offset));
            }
            None => *slot = Slot { committed: Some(offset), pending: Vec::new() },
        }
    }

    /// Takes in the end of a producer's transaction.
    pub fn settle(&mut self, producer_id: i64, commit: bool) {
        self.0.retain(|_, slots| {
            slots.retain(|_, slot| {
                slot.settle(producer_id, commit);
                !slot.is_empty()
            });
            !slots.is_empty()
        });
    }

    /// Removes an offset, pending ones too, and says whether there was any.
    pub fn remove(&mut self, topic: &str, index: i32) -> bool {
        let Some(slots) = self.0.get_mut(topic) else { return false };
        let removed = slots.remove(&index).is_some();
        if slots.is_empty() {
            self.0.remove(topic);
        }
        removed
    }

    /// Removes each partition of which every offset `goes`, and gives the tombstones. `goes` is
    /// also told whether the offset is pending.
    pub fn remove_if(
        &mut self,
        group: &str,
        goes: impl Fn(&str, &Committed, bool) -> bool,
    ) -> Vec<KeyValue> {
        let mut gone = Vec::new();
        self.0.retain(|topic, slots| {
            let removed = slots.extract_if(.., |_, slot| {
                slot.committed.iter().all(|offset| goes(topic, offset, false))
                    && slot.pending.iter().all(|(_, offset)| goes(topic, offset, true))
            });
            gone.extend(removed.map(|(index, _)| tombstone(group, topic, index)));
            !slots.is_empty()
        });
        gone
    }
}

pub(super) fn tombstone(group: &str, topic: &str, index: i32) -> KeyValue {
    KeyValue { key: offset_key(group, topic, index), value: None }
}
