//! A classic group as Kafka's `GroupMetadataValue`.

use bytes::Bytes;

use super::member::ClassicMember;
use super::{Classic, Phase};
use crate::codec::{FieldReader, FieldWriter, NEVER_FLEXIBLE};
use crate::groups::Scope;
use crate::groups::records::classic_key;
use crate::{KeyValue, Malformed};

/// What Kafka writes too.
const VERSION: i16 = 3;

impl Classic {
    pub(super) fn store(&mut self, scope: &mut Scope<'_>) {
        let record = self.record(scope);
        scope.outbox.write(vec![record]);
    }

    /// The caller must write it.
    pub fn record(&mut self, scope: &Scope<'_>) -> KeyValue {
        self.stored_at_ms = Some(scope.cx.unix_ms);
        let mut value = FieldWriter::versioned(VERSION, NEVER_FLEXIBLE);
        value.string(&self.protocol_type).i32(self.generation);
        value.nullable_string(self.protocol.as_deref()).nullable_string(self.leader.as_deref());
        value.i64(scope.cx.unix_ms).array(&self.members, |value, (id, member)| {
            value.string(id).nullable_string(member.instance_id.as_deref());
            value.string(&member.client_id).string(&member.host);
            value.i32(member.rebalance_timeout_ms).i32(member.session_timeout_ms);
            value.bytes(&member.metadata(self.protocol.as_deref())).bytes(&member.assignment)
        });
        KeyValue { key: classic_key(scope.group_id), value: Some(value.finish()) }
    }

    /// What removes it from the log, if it is there.
    pub fn tombstone(&self, group_id: &str) -> Option<KeyValue> {
        self.stored_at_ms.map(|_| KeyValue { key: classic_key(group_id), value: None })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (VERSION, mut value) = FieldReader::versioned(bytes, NEVER_FLEXIBLE)? else {
            return Err(Malformed("a group has an unknown version"));
        };
        let mut group = Self {
            protocol_type: value.string()?,
            generation: value.i32()?,
            protocol: value.nullable_string()?,
            leader: value.nullable_string()?,
            stored_at_ms: Some(value.i64()?),
            ..Self::default()
        };
        let protocol = group.protocol.clone().unwrap_or_default();
        group.members = value.array(|value| {
            let id = value.string()?;
            let member = ClassicMember {
                instance_id: value.nullable_string()?,
                client_id: value.string()?,
                host: value.string()?,
                rebalance_timeout_ms: value.i32()?,
                session_timeout_ms: value.i32()?,
                protocols: [(protocol.clone(), Bytes::copy_from_slice(value.bytes()?))].into(),
                assignment: Bytes::copy_from_slice(value.bytes()?),
                ..ClassicMember::default()
            };
            Ok((id, member))
        })?;
        if !group.members.is_empty() {
            group.phase = Phase::Stable;
        }
        Ok(group)
    }
}
