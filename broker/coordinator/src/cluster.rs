//! The cluster's metadata, as coordinators see it.

use evenkeel_metadata::access::{Operation, Resource, Subject};
use evenkeel_metadata::{ClusterState, Topic, TopicId};

use crate::{TopicInfo, Topics, Viewer};

impl Topics for ClusterState {
    fn named(&self, name: &str) -> Option<TopicInfo<'_>> {
        self.topic_named(name).map(info)
    }

    fn with_id(&self, id: TopicId) -> Option<TopicInfo<'_>> {
        self.topic(id).map(info)
    }

    fn all(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_> {
        Box::new(self.topics().map(info))
    }

    fn is_visible(&self, name: &str, Viewer { principal, host }: Viewer<'_>) -> bool {
        host.trim_start_matches('/').parse().is_ok_and(|address| {
            let subject = Subject { principal, address };
            self.access().allows(subject, Operation::Describe, Resource::Topic(name))
        })
    }

    fn version(&self) -> u64 {
        ClusterState::version(self)
    }
}

fn info(topic: &Topic) -> TopicInfo<'_> {
    TopicInfo { name: &topic.name, id: topic.id, partitions: topic.partition_count() as i32 }
}
