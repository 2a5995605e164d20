//! Entries and snapshots as bytes: a big-endian format version, then postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{ClusterState, Entry};

/// The newest format that this release reads and writes.
pub const FORMAT_VERSION: u16 = 1;

/// Why stored or received metadata could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the metadata has format {0}, but this release reads only up to {FORMAT_VERSION}")]
    NewerFormat(u16),
    #[error("the metadata is damaged: {0}")]
    Damaged(String),
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, FORMAT_VERSION.to_be_bytes().to_vec())
        .expect("every collection in the metadata knows its length")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let Some((version, body)) = bytes.split_first_chunk() else {
        return Err(DecodeError::Damaged("it has no format version".into()));
    };
    let version = u16::from_be_bytes(*version);
    if version > FORMAT_VERSION {
        return Err(DecodeError::NewerFormat(version));
    }
    match postcard::take_from_bytes(body) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(DecodeError::Damaged(format!("{} bytes follow its end", rest.len()))),
        Err(error) => Err(DecodeError::Damaged(error.to_string())),
    }
}

impl Entry {
    /// The entry as it is stored and sent.
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Reads what [`Entry::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode(bytes)
    }
}

impl ClusterState {
    /// A snapshot of the whole state.
    pub fn encode(&self) -> Vec<u8> {
        encode(self.stored())
    }

    /// Reads what [`ClusterState::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode(bytes).map(Self::from_stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Partition, PartitionId, Record, Stale, TopicId};

    fn entry() -> Entry {
        let topic = TopicId::from_u128(7);
        let partition = Partition { replicas: vec![1, 2], leader: Some(1), ..Partition::default() };
        let records = vec![
            Record::Topic { id: topic, name: "t".into() },
            Record::Partition(PartitionId { topic, index: 0 }, partition),
        ];
        Entry { base_version: 0, records }
    }

    /// If this fails, stored entries can no longer be read: raise the format version instead.
    #[test]
    fn the_layout_of_format_1_stays_as_it_is() {
        let id = [&[16][..], &[0; 15], &[7]].concat();
        let partition = [0, 2, 2, 4, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0];
        let stored = [&[0, 1, 0, 2, 3][..], &id, &[1, b't', 5], &id, &partition].concat();
        assert_eq!(Entry::decode(&stored), Ok(entry()));
    }

    #[test]
    fn a_newer_format_and_damage_are_told_apart() {
        let mut bytes = entry().encode();
        for length in 0..bytes.len() {
            assert!(matches!(Entry::decode(&bytes[..length]), Err(DecodeError::Damaged(_))));
        }
        bytes[1] += 1;
        assert_eq!(Entry::decode(&bytes), Err(DecodeError::NewerFormat(FORMAT_VERSION + 1)));
    }

    #[test]
    fn an_entry_applies_only_to_the_version_that_it_was_decided_on() {
        let mut state = ClusterState::default();
        let changes = state.apply(&entry()).unwrap();
        assert_eq!((changes.topics.len(), changes.partitions.len()), (1, 1));
        let mut restored = ClusterState::decode(&state.encode()).unwrap();
        assert_eq!(restored.apply(&entry()), Err(Stale));
        assert_eq!(restored, state);
    }
}
