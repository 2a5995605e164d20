//! The keys of `__consumer_offsets`. Each begins with its type and its group's id.

use crate::Malformed;
use crate::codec::{FieldReader, FieldWriter, NEVER_FLEXIBLE};

const OFFSET: i16 = 1;
const CLASSIC: i16 = 2;
const EPOCH: i16 = 3;
const PROFILE: i16 = 5;
const TARGET_EPOCH: i16 = 6;
const TARGET: i16 = 7;
const ASSIGNMENT: i16 = 8;

/// What a record of a group is about.
pub(super) enum Key {
    Offset { topic: String, index: i32 },
    Classic,
    Consumer(GroupPart),
    Member(String, MemberPart),
}

/// The records of a consumer group as a whole.
#[derive(Clone, Copy)]
#[repr(i16)]
pub(super) enum GroupPart {
    Epoch = EPOCH,
    TargetEpoch = TARGET_EPOCH,
}

/// The records of each member of a consumer group.
#[derive(Clone, Copy)]
#[repr(i16)]
pub(super) enum MemberPart {
    Profile = PROFILE,
    Target = TARGET,
    Assignment = ASSIGNMENT,
}

impl GroupPart {
    pub fn key(self, group: &str) -> Vec<u8> {
        FieldWriter::versioned(self as i16, NEVER_FLEXIBLE).string(group).finish()
    }
}

impl MemberPart {
    pub fn key(self, group: &str, member: &str) -> Vec<u8> {
        FieldWriter::versioned(self as i16, NEVER_FLEXIBLE).string(group).string(member).finish()
    }
}

impl Key {
    /// The group's id and the rest. A type from a later release gives `None`, as in Kafka.
    pub fn decode(bytes: &[u8]) -> Result<Option<(String, Self)>, Malformed> {
        let (kind, mut key) = FieldReader::versioned(bytes, NEVER_FLEXIBLE)?;
        Ok(Some(match kind {
            OFFSET => (key.string()?, Self::Offset { topic: key.string()?, index: key.i32()? }),
            CLASSIC => (key.string()?, Self::Classic),
            EPOCH => (key.string()?, Self::Consumer(GroupPart::Epoch)),
            TARGET_EPOCH => (key.string()?, Self::Consumer(GroupPart::TargetEpoch)),
            PROFILE => (key.string()?, Self::Member(key.string()?, MemberPart::Profile)),
            TARGET => (key.string()?, Self::Member(key.string()?, MemberPart::Target)),
            ASSIGNMENT => (key.string()?, Self::Member(key.string()?, MemberPart::Assignment)),
            _ => return Ok(None),
        }))
    }
}

pub(super) fn offset_key(group: &str, topic: &str, index: i32) -> Vec<u8> {
    FieldWriter::versioned(OFFSET, NEVER_FLEXIBLE).string(group).string(topic).i32(index).finish()
}

pub(super) fn classic_key(group: &str) -> Vec<u8> {
    FieldWriter::versioned(CLASSIC, NEVER_FLEXIBLE).string(group).finish()
}
