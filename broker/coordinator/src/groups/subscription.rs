//! The metadata that consumers put in their JoinGroup and SyncGroup requests.

use std::collections::BTreeSet;

use crate::Malformed;
use crate::codec::{FieldReader, FieldWriter, NEVER_FLEXIBLE};

/// The protocol type of consumers, as opposed to Connect's workers and the like.
pub(super) const CONSUMER: &str = "consumer";

/// The topics of a subscription. Every version begins with them.
pub(super) fn topics(metadata: &[u8]) -> Option<BTreeSet<String>> {
    let (_, mut reader) = FieldReader::versioned(metadata, NEVER_FLEXIBLE).ok()?;
    reader.array(FieldReader::string).ok()
}

/// Topics by name, each with partitions' indexes.
pub(super) type Named = Vec<(String, Vec<i32>)>;

const FIRST_OWNED_VERSION: i16 = 1;
const FIRST_RACK_VERSION: i16 = 3;

pub(super) struct Subscription {
    pub topics: BTreeSet<String>,
    /// What a cooperative member goes on reading while it joins (KIP-429).
    pub owned: Named,
    pub rack: Option<String>,
}

impl Subscription {
    pub fn decode(metadata: &[u8]) -> Result<Self, Malformed> {
        let (version, mut reader) = FieldReader::versioned(metadata, NEVER_FLEXIBLE)?;
        let (topics, _user_data) = (reader.array(FieldReader::string)?, reader.bytes()?);
        let owned = if version >= FIRST_OWNED_VERSION { named(&mut reader)? } else { Vec::new() };
        let mut rack = None;
        if version >= FIRST_RACK_VERSION {
            let _generation = reader.i32()?;
            rack = reader.nullable_string()?;
        }
        Ok(Self { topics, owned, rack })
    }
}

fn named(reader: &mut FieldReader<'_>) -> Result<Named, Malformed> {
    reader.array(|reader| Ok((reader.string()?, reader.array(FieldReader::i32)?)))
}

/// The assignors whose data only says who had what, which the coordinator knows. Java's put none in
/// an assignment, but sarama's and librdkafka's do.
const STICKY: [&str; 2] = ["sticky", "cooperative-sticky"];

/// The partitions of an assignment, unless `assignor` has added data that its members may need.
pub(super) fn plain_assignment(assignor: &str, bytes: &[u8]) -> Option<Named> {
    if bytes.is_empty() {
        return Some(Vec::new());
    }
    let (_, mut reader) = FieldReader::versioned(bytes, NEVER_FLEXIBLE).ok()?;
    let partitions = named(&mut reader).ok()?;
    (STICKY.contains(&assignor) || reader.bytes().ok()?.is_empty()).then_some(partitions)
}

/// Every version has the same fields, and every client reads the first.
pub(super) fn encode_assignment(partitions: &Named) -> Vec<u8> {
    let mut writer = FieldWriter::versioned(0, NEVER_FLEXIBLE);
    writer.array(partitions, |writer, (topic, indexes)| {
        writer.string(topic).array(indexes.iter().copied(), FieldWriter::i32)
    });
    // Null, not empty: sarama would send empty data to its next leader, which can't decode that.
    writer.i32(-1).finish()
}
