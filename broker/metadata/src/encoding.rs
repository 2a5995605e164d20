//! Entries and snapshots as bytes: a big-endian format level, then postcard.
//!
//! An entry has the lowest level that knows all its records. A snapshot has the cluster's.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::state::Stored;
use crate::{
    ClusterState, Entry, FormatLevel, MetadataRecord, NEWEST_FORMAT_LEVEL, OLDEST_FORMAT_LEVEL,
};

/// Why stored or received metadata could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the metadata has format {0}, but this release reads only up to {NEWEST_FORMAT_LEVEL}")]
    NewerFormat(FormatLevel),
    #[error("the metadata is damaged: {0}")]
    Damaged(String),
}

fn encode(level: FormatLevel, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, level.to_be_bytes().to_vec())
        .expect("every collection in the metadata knows its length")
}

fn split_level(bytes: &[u8]) -> Result<(FormatLevel, &[u8]), DecodeError> {
    match bytes.split_first_chunk().map(|(level, body)| (FormatLevel::from_be_bytes(*level), body))
    {
        None | Some((0, _)) => Err(DecodeError::Damaged("it has no format level".into())),
        Some((level, _)) if level > NEWEST_FORMAT_LEVEL => Err(DecodeError::NewerFormat(level)),
        Some(parts) => Ok(parts),
    }
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    match postcard::take_from_bytes(body) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(DecodeError::Damaged(format!("{} bytes follow its end", rest.len()))),
        Err(error) => Err(DecodeError::Damaged(error.to_string())),
    }
}

impl Entry {
    /// The entry as it is stored and sent.
    pub fn encode(&self) -> Vec<u8> {
        encode(
            self.records.iter().map(MetadataRecord::since).max().unwrap_or(OLDEST_FORMAT_LEVEL),
            self,
        )
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode(split_level(bytes)?.1)
    }
}

impl ClusterState {
    /// A snapshot of the whole state.
    pub fn encode(&self) -> Vec<u8> {
        match self.format_level() {
            1 => encode(1, self.stored()),
            level => encode(level, &(self.stored(), &self.stored().level_2)),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let (format_level, body) = split_level(bytes)?;
        let (stored, level_2) = match format_level {
            1 => (decode::<Stored>(body)?, <_>::default()),
            _ => decode(body)?,
        };
        Ok(Self::from_stored(format_level, stored, level_2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Partition, PartitionId, Stale, TopicId};

    fn entry() -> Entry {
        let topic = TopicId::from_u128(7);
        let partition = Partition { replicas: vec![1, 2], leader: Some(1), ..Partition::default() };
        let records = vec![
            MetadataRecord::Topic { id: topic, name: "t".into() },
            MetadataRecord::Partition(PartitionId { topic, index: 0 }, partition),
        ];
        Entry { base_version: 0, records }
    }

    /// If this fails, stored entries can no longer be read: add a format level instead.
    #[test]
    fn the_layout_of_format_1_stays_as_it_is() {
        let id = [&[16][..], &[0; 15], &[7]].concat();
        let partition = [0, 2, 2, 4, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0];
        let stored = [&[0, 1, 0, 2, 3][..], &id, &[1, b't', 5], &id, &partition].concat();
        assert_eq!(Entry::decode(&stored), Ok(entry()));
        assert_eq!(entry().encode(), stored);
        let blank_snapshot = [&[0, 1][..], &[0; 14]].concat();
        assert_eq!(ClusterState::default().encode(), blank_snapshot);
    }

    #[test]
    fn level_2_is_written_from_the_entry_that_raises_the_level_on() {
        let node = MetadataRecord::StaticNode { broker: 1, node: Some("a".into()) };
        let raise = Entry { base_version: 1, records: vec![MetadataRecord::FormatLevel(2), node] };
        let mut state = ClusterState::default();
        for (entry, level) in [(entry(), 1), (raise, 2)] {
            state.apply(&Entry::decode(&entry.encode()).unwrap()).unwrap();
            assert_eq!((entry.encode()[1], state.encode()[1]), (level, level));
            assert_eq!(ClusterState::decode(&state.encode()).as_ref(), Ok(&state));
        }
    }

    #[test]
    fn a_newer_format_and_damage_are_told_apart() {
        let mut bytes = entry().encode();
        for length in 0..bytes.len() {
            assert!(matches!(Entry::decode(&bytes[..length]), Err(DecodeError::Damaged(_))));
        }
        bytes[1] = 3;
        assert_eq!(Entry::decode(&bytes), Err(DecodeError::NewerFormat(3)));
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
