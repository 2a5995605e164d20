//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup as DescribedConsumers;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{GroupId, ListGroupsRequest};
use kafka_protocol::protocol::StrBytes;

use super::consumer::ConsumerGroup;
use super::{Groups, text};
use crate::Context;

impl Groups {
    /// The groups that pass the request's filters.
    pub fn list(&self, request: &ListGroupsRequest) -> Vec<ListedGroup> {
        let passes = |filter: &[StrBytes], value: &str| {
            filter.is_empty() || filter.iter().any(|it| it.trim().eq_ignore_ascii_case(value))
        };
        let all = self.groups.iter().map(|(id, group)| {
            group
                .consumer
                .as_ref()
                .map_or_else(|| group.classic.listed(), ConsumerGroup::listed)
                .with_group_id(GroupId(text(id)))
        });
        all.filter(|group| passes(&request.states_filter, &group.group_state))
            .filter(|group| passes(&request.types_filter, &group.group_type))
            .collect()
    }

    /// A classic group with its members, if there is one with this id.
    pub fn describe(&self, id: &str) -> Option<DescribedGroup> {
        let group = self.groups.get(id).filter(|group| group.consumer.is_none())?;
        Some(group.classic.described().with_group_id(GroupId(text(id))))
    }

    /// A consumer group with its members, if there is one with this id.
    pub fn describe_consumers(&self, cx: Context<'_>, id: &str) -> Option<DescribedConsumers> {
        let group = self.groups.get(id)?.consumer.as_ref()?;
        Some(group.described(cx.topics).with_group_id(GroupId(text(id))))
    }

    /// Each group with each topic that it has committed to, and its offsets there by partition.
    pub fn positions(
        &self,
    ) -> impl Iterator<Item = (&str, &str, impl Iterator<Item = (i32, i64)>)> {
        self.groups.iter().flat_map(|(id, group)| {
            group.offsets.topics().map(move |topic| {
                let offsets = group.offsets.of_topic(topic).map(|(index, it)| (index, it.offset));
                (id.as_str(), topic, offsets.filter(|(_, offset)| *offset >= 0))
            })
        })
    }

    /// Deletes a group that has no members, with its offsets.
    pub fn delete(&mut self, cx: Context<'_>, id: &str) -> Result<(), ResponseError> {
        let deleted = self.update(cx, id, |group, scope| {
            if group.has_members() {
                return Err(ResponseError::NonEmptyGroup);
            }
            scope.outbox.write(group.clear(id));
            Ok(())
        });
        deleted.unwrap_or(Err(ResponseError::GroupIdNotFound))
    }
}
