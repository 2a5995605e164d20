//! Consumer groups: their members, and how far behind they are.

use std::collections::BTreeMap;

use evenkeel_planner::{PartitionKey, Snapshot};
use evenkeel_protocol::client;
use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
    OffsetFetchRequest, offset_fetch_request::OffsetFetchRequestGroup,
};

use crate::{Admin, Error, error::check, offsets::by_leader, pool::Endpoint};

const GROUPS_AT_ONCE: usize = 100;

/// One consumer group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    /// Its `group.id`.
    pub name: String,
    /// Kafka's word for it, such as `Stable` or `Empty`.
    pub state: String,
    /// Its consumers.
    pub members: Vec<GroupMember>,
    /// Its committed offsets.
    pub offsets: BTreeMap<PartitionKey, i64>,
}

impl Group {
    fn new(name: &str, state: &str, members: Vec<GroupMember>) -> Self {
        Self { name: name.to_owned(), state: state.to_owned(), members, offsets: BTreeMap::new() }
    }
}

/// One consumer of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupMember {
    /// The id that the coordinator gave it, which begins with its `client.id` in a classic group.
    pub id: String,
    /// Where it connects from.
    pub host: String,
    /// What it is to read.
    pub partitions: Vec<PartitionKey>,
}

impl Admin {
    /// The consumer groups of every live broker, by name. It needs Kafka 3.0 or later.
    pub async fn groups(&self) -> Result<Vec<Group>, Error> {
        self.pool.discover().await?;
        let nodes = self.pool.nodes();
        let all = try_join_all(nodes.iter().map(|node| self.groups_of(node))).await?;
        Ok(all.into_iter().flatten().sorted_by(|a, b| a.name.cmp(&b.name)).collect())
    }

    /// From the log start offset to the high watermark, of each partition whose leader answers.
    pub async fn offset_ranges(
        &self,
        snapshot: &Snapshot,
    ) -> BTreeMap<PartitionKey, std::ops::Range<i64>> {
        let led = by_leader(snapshot);
        let asking = led.iter().map(|(&leader, led)| self.held_offsets(leader, led, Vec::new()));
        join_all(asking).await.into_iter().flatten().flatten().collect()
    }

    /// A coordinator's groups with nothing but their offsets.
    pub(crate) async fn committed_offsets(&self, node: &Endpoint) -> Result<Vec<Group>, Error> {
        let listed = self.pool.ask(node, &ListGroupsRequest::default()).await?;
        check(listed.error_code, None)?;
        let groups = listed.groups.iter().map(|it| Group::new(&it.group_id, "", Vec::new()));
        let mut groups = Vec::from_iter(groups);
        for some in groups.chunks_mut(GROUPS_AT_ONCE) {
            self.add_offsets(node, some).await?;
        }
        Ok(groups)
    }

    async fn groups_of(&self, coordinator: &Endpoint) -> Result<Vec<Group>, Error> {
        let listed = self.pool.ask(coordinator, &ListGroupsRequest::default()).await?;
        check(listed.error_code, None)?;
        let (mut classic, mut incremental) = (Vec::new(), Vec::new());
        for group in listed.groups {
            match (group.protocol_type.as_str(), group.group_type.to_lowercase().as_str()) {
                (_, "consumer") => incremental.push(group.group_id),
                // Without a protocol, a group only keeps offsets.
                ("consumer" | "", _) => classic.push(group.group_id),
                _ => {}
            }
        }
        let mut groups = Vec::new();
        for ids in classic.chunks(GROUPS_AT_ONCE) {
            groups.extend(self.describe_classic(coordinator, ids).await?);
        }
        for ids in incremental.chunks(GROUPS_AT_ONCE) {
            groups.extend(self.describe_incremental(coordinator, ids).await?);
        }
        for some in groups.chunks_mut(GROUPS_AT_ONCE) {
            self.add_offsets(coordinator, some).await?;
        }
        Ok(groups)
    }

    /// A group that has gone since it was listed, or that the login may not see, is left out.
    async fn describe_classic(
        &self,
        node: &Endpoint,
        ids: &[GroupId],
    ) -> Result<Vec<Group>, Error> {
        let request = DescribeGroupsRequest::default().with_groups(ids.to_vec());
        let described = self.pool.ask(node, &request).await?.groups.into_iter();
        let groups = described.filter(|group| group.error_code == 0).map(|group| {
            let members = group.members.iter().map(|member| GroupMember {
                id: member.member_id.to_string(),
                host: member.client_host.to_string(),
                partitions: assigned(&member.member_assignment).unwrap_or_default(),
            });
            Group::new(&group.group_id, &group.group_state, members.collect())
        });
        Ok(groups.collect())
    }

    async fn describe_incremental(
        &self,
        node: &Endpoint,
        ids: &[GroupId],
    ) -> Result<Vec<Group>, Error> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(ids.to_vec());
        let described = self.pool.ask(node, &request).await?.groups.into_iter();
        let groups = described.filter(|group| group.error_code == 0).map(|group| {
            let members = group.members.iter().map(|member| {
                let partitions = member.assignment.topic_partitions.iter().flat_map(|topic| {
                    topic
                        .partitions
                        .iter()
                        .map(|&at| PartitionKey::new(topic.topic_name.as_str(), at))
                });
                GroupMember {
                    id: member.member_id.to_string(),
                    host: member.client_host.to_string(),
                    partitions: partitions.collect(),
                }
            });
            Group::new(&group.group_id, &group.group_state, members.collect())
        });
        Ok(groups.collect())
    }

    async fn add_offsets(&self, coordinator: &Endpoint, groups: &mut [Group]) -> Result<(), Error> {
        let wanted = groups.iter().map(|group| {
            let id = GroupId(group.name.clone().into());
            OffsetFetchRequestGroup::default().with_group_id(id).with_topics(None)
        });
        let request = OffsetFetchRequest::default().with_groups(wanted.collect());
        let answer = match self.pool.ask(coordinator, &request).await {
            // Before Kafka 3.0, a request holds one group.
            Err(Error::Client(client::Error::Request(_))) => {
                for group in groups {
                    self.add_own_offsets(coordinator, group).await?;
                }
                return Ok(());
            }
            outcome => outcome?,
        };
        for response in answer.groups {
            check(response.error_code, None)?;
            let Some(group) =
                groups.iter_mut().find(|group| group.name == response.group_id.as_str())
            else {
                continue;
            };
            for topic in &response.topics {
                for committed in topic.partitions.iter().filter(|p| p.committed_offset >= 0) {
                    let key = PartitionKey::new(topic.name.as_str(), committed.partition_index);
                    group.offsets.insert(key, committed.committed_offset);
                }
            }
        }
        Ok(())
    }

    async fn add_own_offsets(
        &self,
        coordinator: &Endpoint,
        group: &mut Group,
    ) -> Result<(), Error> {
        let id = GroupId(group.name.clone().into());
        let request = OffsetFetchRequest::default().with_group_id(id).with_topics(None);
        let response = self.pool.ask(coordinator, &request).await?;
        check(response.error_code, None)?;
        for topic in &response.topics {
            for committed in topic.partitions.iter().filter(|p| p.committed_offset >= 0) {
                let key = PartitionKey::new(topic.name.as_str(), committed.partition_index);
                group.offsets.insert(key, committed.committed_offset);
            }
        }
        Ok(())
    }
}

/// Reads a classic assignment: a version, then topics, each with its partitions. Clients write
/// these bytes, so no count in them is trusted.
fn assigned(mut bytes: &[u8]) -> Option<Vec<PartitionKey>> {
    fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
        bytes.split_off(..N)?.try_into().ok()
    }
    take::<2>(&mut bytes)?;
    let mut partitions = Vec::new();
    for _ in 0..i32::from_be_bytes(take(&mut bytes)?) {
        let length = Some(u16::from_be_bytes(take(&mut bytes)?)).filter(|&length| length <= 249)?;
        let topic = std::str::from_utf8(bytes.split_off(..usize::from(length))?).ok()?;
        for _ in 0..i32::from_be_bytes(take(&mut bytes)?) {
            partitions.push(PartitionKey::new(topic, i32::from_be_bytes(take(&mut bytes)?)));
        }
    }
    Some(partitions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_is_read_only_as_far_as_its_bytes_go() {
        let bytes = b"\0\x01\0\0\0\x01\0\x02ab\0\0\0\x02\0\0\0\x03\0\0\0\x05";
        assert_eq!(
            assigned(bytes),
            Some(vec![PartitionKey::new("ab", 3), PartitionKey::new("ab", 5)])
        );
        assert_eq!(assigned(&bytes[..bytes.len() - 1]), None);
        assert_eq!(assigned(b"\0\x01\x7f\xff\xff\xff"), None);
    }
}
