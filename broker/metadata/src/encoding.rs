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
