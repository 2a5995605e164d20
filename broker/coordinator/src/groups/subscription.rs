//! The metadata that consumers put in their JoinGroup and SyncGroup requests.

use std::collections::BTreeSet;

use crate::Malformed;
use crate::codec::{NEVER_FLEXIBLE, Reader, Writer};

/// The protocol type of consumers, as opposed to Connect's workers and the like.
pub(super) const CONSUMER: &str = "consumer";

/// The topics of a subscription. Every version begins with them.
pub(super) fn topics(metadata: &[u8]) -> Option<BTreeSet<String>> {
    let (_, mut reader) = Reader::versioned(metadata, NEVER_FLEXIBLE).ok()?;
    reader.array(Reader::string).ok()
}

/// Topics by name, each with partitions' indexes.
pub(super) type Named = Vec<(String, Vec<i32>)>;

const FIRST_OWNED_VERSION: i16 = 1;
const FIRST_RACK_VERSION: i16 = 3;

pub(super) struct Subscription {
    pub topics: BTreeSet<String>,
    /// What a cooperative member goes on reading while it joins.
    pub owned: Named,
    pub rack: Option<String>,
}

impl Subscription {
    pub fn decode(metadata: &[u8]) -> Result<Self, Malformed> {
        let (version, mut reader) = Reader::versioned(metadata, NEVER_FLEXIBLE)?;
        let (topics, _user_data) = (reader.array(Reader::string)?, reader.bytes()?);
        let owned = if version >= FIRST_OWNED_VERSION { named(&mut reader)? } else { Vec::new() };
        let mut rack = None;
        if version >= FIRST_RACK_VERSION {
            let _generation = reader.i32()?;
            rack = reader.nullable_string()?;
        }
        Ok(Self { topics, owned, rack })
    }
}

fn named(reader: &mut Reader<'_>) -> Result<Named, Malformed> {
    reader.array(|reader| Ok((reader.string()?, reader.array(Reader::i32)?)))
}

/// The partitions of an assignment, unless its assignor has added data that only it understands.
pub(super) fn plain_assignment(bytes: &[u8]) -> Option<Named> {
    if bytes.is_empty() {
        return Some(Vec::new());
    }
    let (_, mut reader) = Reader::versioned(bytes, NEVER_FLEXIBLE).ok()?;
    let partitions = named(&mut reader).ok()?;
    reader.bytes().ok()?.is_empty().then_some(partitions)
}

/// Every version has the same fields, and every client reads the first.
pub(super) fn encode_assignment(partitions: &Named) -> Vec<u8> {
    let mut writer = Writer::versioned(0, NEVER_FLEXIBLE);
    writer.array(partitions, |writer, (topic, indexes)| {
        writer.string(topic).array(indexes.iter().copied(), Writer::i32)
    });
    writer.bytes(&[]).finish()
}
