//! A consumer group as Kafka's records: two for the group, and three for each member.

use bytes::Bytes;

use super::member::{ClassicProfile, ConsumerMember, Profile};
use super::{ConsumerGroup, Partitions, by_topic};
use crate::codec::{FieldReader, FieldWriter};
use crate::groups::Scope;
use crate::groups::records::{GroupPart, MemberPart};
use crate::{KeyValue, Malformed};

/// Every value has one version, which is flexible.
const VERSION: i16 = 0;
/// Kafka gives no value another tagged field.
const TAG: usize = 0;
/// Our own, for a member's principal: far above any that Kafka will come to use.
const PRINCIPAL_TAG: usize = 10_000;

/// Kafka's states of a member. They follow from its partitions, so they are only written.
const STABLE: i8 = 0;
const UNREVOKED: i8 = 1;
const UNRELEASED: i8 = 2;

fn writer() -> FieldWriter {
    FieldWriter::versioned(VERSION, VERSION)
}

fn reader(bytes: &[u8]) -> Result<FieldReader<'_>, Malformed> {
    match FieldReader::versioned(bytes, VERSION)? {
        (VERSION, reader) => Ok(reader),
        _ => Err(Malformed("a consumer group has an unknown version")),
    }
}

impl ConsumerGroup {
    pub(super) fn store_epoch(&mut self, scope: &Scope<'_>) {
        let value = writer().i32(self.epoch).tagged(TAG, &self.topics_hash.to_be_bytes()).finish();
        self.records
            .push(KeyValue { key: GroupPart::Epoch.key(scope.group_id), value: Some(value) });
    }

    pub(super) fn store_target_epoch(&mut self, scope: &Scope<'_>) {
        let time = self.targeted_at_ms.to_be_bytes();
        let value = Some(writer().i32(self.target_epoch).tagged(TAG, &time).finish());
        self.records.push(KeyValue { key: GroupPart::TargetEpoch.key(scope.group_id), value });
    }

    /// What removes a group that has no members from the log.
    pub fn tombstones(group_id: &str) -> [KeyValue; 2] {
        [GroupPart::TargetEpoch, GroupPart::Epoch]
            .map(|it| KeyValue { key: it.key(group_id), value: None })
    }

    pub fn replay(&mut self, part: GroupPart, bytes: &[u8]) -> Result<(), Malformed> {
        let mut value = reader(bytes)?;
        let fields = (value.i32()?, value.tagged(TAG)?.map_or(Ok(0), |mut field| field.i64())?);
        match part {
            GroupPart::Epoch => (self.epoch, self.topics_hash) = fields,
            GroupPart::TargetEpoch => (self.target_epoch, self.targeted_at_ms) = fields,
        }
        Ok(())
    }

    /// Compaction can leave a member's records in any order, but all three are removed together.
    pub fn replay_member(
        &mut self,
        id: String,
        part: MemberPart,
        bytes: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let Some(bytes) = bytes else {
            self.members.remove(&id);
            return Ok(());
        };
        let (member, value) = (self.members.entry(id).or_default(), &mut reader(bytes)?);
        match part {
            MemberPart::Profile => member.profile = Profile::read(value)?,
            MemberPart::Target => member.target = read_partitions(value)?,
            MemberPart::Assignment => {
                (member.epoch, member.previous_epoch, _) =
                    (value.i32()?, value.i32()?, value.i8()?);
                (member.assigned, member.revoking) =
                    (read_partitions(value)?, read_partitions(value)?);
            }
        }
        Ok(())
    }
}

pub(super) fn member_tombstones(group_id: &str, id: &str) -> [KeyValue; 3] {
    let parts = [MemberPart::Assignment, MemberPart::Target, MemberPart::Profile];
    parts.map(|part| KeyValue { key: part.key(group_id, id), value: None })
}

impl ConsumerMember {
    pub fn records(&self, group_id: &str, id: &str) -> [KeyValue; 3] {
        let profile = self.profile.record(group_id, id);
        [profile, self.target_record(group_id, id), self.assignment_record(group_id, id)]
    }

    pub fn target_record(&self, group_id: &str, id: &str) -> KeyValue {
        let value = write_partitions(&mut writer(), &self.target).end().finish();
        KeyValue { key: MemberPart::Target.key(group_id, id), value: Some(value) }
    }

    pub fn assignment_record(&self, group_id: &str, id: &str) -> KeyValue {
        let state = match (self.revoking.is_empty(), self.awaits_partitions()) {
            (false, _) => UNREVOKED,
            (true, true) => UNRELEASED,
            (true, false) => STABLE,
        };
        let mut value = writer();
        value.i32(self.epoch).i32(self.previous_epoch).i8(state);
        write_partitions(&mut value, &self.assigned);
        write_partitions(&mut value, &self.revoking);
        KeyValue {
            key: MemberPart::Assignment.key(group_id, id),
            value: Some(value.end().finish()),
        }
    }
}

impl Profile {
    pub fn record(&self, group_id: &str, id: &str) -> KeyValue {
        let mut value = writer();
        value.nullable_string(self.instance_id.as_deref()).nullable_string(self.rack.as_deref());
        value.string(&self.client_id).string(&self.host);
        value.array(&self.topics, |value, topic| value.string(topic));
        value.nullable_string(self.regex.as_deref()).i32(self.rebalance_timeout_ms);
        value.nullable_string(self.assignor.as_deref());
        let classic = self.classic.as_ref().map(|classic| {
            // A nullable structure begins with whether it is there.
            let mut field = FieldWriter::field();
            field.i8(1).i32(classic.session_timeout_ms);
            field.array(&classic.protocols, |field, (name, data)| {
                field.string(name).bytes(data).end()
            });
            (TAG, field.end().finish())
        });
        let principal = (self.principal.as_ref())
            .map(|principal| (PRINCIPAL_TAG, FieldWriter::field().string(principal).finish()));
        value.all_tagged(&Vec::from_iter(classic.into_iter().chain(principal)));
        KeyValue { key: MemberPart::Profile.key(group_id, id), value: Some(value.finish()) }
    }

    fn read(value: &mut FieldReader<'_>) -> Result<Self, Malformed> {
        let mut profile = Self {
            instance_id: value.nullable_string()?,
            rack: value.nullable_string()?,
            client_id: value.string()?,
            host: value.string()?,
            topics: value.array(FieldReader::string)?,
            regex: value.nullable_string()?.filter(|regex| !regex.is_empty()),
            rebalance_timeout_ms: value.i32()?,
            assignor: value.nullable_string()?,
            ..Self::default()
        };
        value.each_tagged(|tag, mut field| {
            match tag {
                TAG => profile.classic = read_classic(field)?,
                PRINCIPAL_TAG => profile.principal = Some(field.string()?),
                _ => {}
            }
            Ok(())
        })?;
        Ok(profile)
    }
}

fn read_classic(mut field: FieldReader<'_>) -> Result<Option<ClassicProfile>, Malformed> {
    if field.i8()? <= 0 {
        return Ok(None);
    }
    let session_timeout_ms = field.i32()?;
    let protocols = field.array(|field| {
        let protocol = (field.string()?, Bytes::copy_from_slice(field.bytes()?));
        field.end().map(|()| protocol)
    })?;
    Ok(Some(ClassicProfile { session_timeout_ms, protocols }))
}

fn write_partitions<'a>(
    value: &'a mut FieldWriter,
    partitions: &Partitions,
) -> &'a mut FieldWriter {
    value.array(by_topic(partitions), |value, (topic, indexes)| {
        value.uuid(topic).array(indexes, FieldWriter::i32).end()
    })
}

fn read_partitions(value: &mut FieldReader<'_>) -> Result<Partitions, Malformed> {
    let topics: Vec<Vec<_>> = value.array(|value| {
        let topic = value.uuid()?;
        let partitions = value.array(|value| Ok((topic, value.i32()?)))?;
        value.end().map(|()| partitions)
    })?;
    Ok(topics.into_iter().flatten().collect())
}
