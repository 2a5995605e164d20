//! A consumer group, as ListGroups and ConsumerGroupDescribe show it.

use evenkeel_metadata::ClusterState;
use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::consumer_group_describe_response::{
    self as described, Assignment, DescribedGroup, TopicPartitions,
};
use kafka_protocol::messages::list_groups_response::ListedGroup;

use super::{ConsumerGroup, Partitions, by_topic};
use crate::groups::subscription::CONSUMER;
use crate::groups::text;

impl ConsumerGroup {
    fn state(&self) -> &'static str {
        if self.members.is_empty() {
            "Empty"
        } else if self.target_epoch < self.epoch {
            "Assigning"
        } else if self.members.values().all(|member| member.is_settled(self.target_epoch)) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    pub fn listed(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(CONSUMER.into())
            .with_group_state(self.state().into())
            .with_group_type("consumer".into())
    }

    pub fn described(&self, topics: &ClusterState) -> DescribedGroup {
        let members = self.members.iter().map(|(id, member)| {
            let profile = &member.profile;
            described::Member::default()
                .with_member_id(text(id))
                .with_instance_id(profile.instance_id.as_deref().map(text))
                .with_rack_id(profile.rack.as_deref().map(text))
                .with_member_epoch(member.epoch)
                .with_client_id(text(&profile.client_id))
                .with_client_host(text(&profile.host))
                .with_subscribed_topic_names(
                    profile.topics.iter().map(|it| TopicName(text(it))).collect(),
                )
                .with_subscribed_topic_regex(Some(text(
                    profile.regex.as_deref().unwrap_or_default(),
                )))
                .with_assignment(assignment(&member.assigned, topics))
                .with_target_assignment(assignment(&member.target, topics))
                .with_member_type(profile.classic.is_none().into())
        });
        DescribedGroup::default()
            .with_group_state(self.state().into())
            .with_group_epoch(self.epoch)
            .with_assignment_epoch(self.target_epoch)
            .with_assignor_name(self.assignor().name().into())
            .with_members(members.collect())
    }
}

fn assignment(partitions: &Partitions, topics: &ClusterState) -> Assignment {
    let known = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let name = TopicName(text(&topics.topic(id)?.name));
        Some(
            TopicPartitions::default()
                .with_topic_id(id)
                .with_topic_name(name)
                .with_partitions(indexes),
        )
    });
    Assignment::default().with_topic_partitions(known.collect())
}
