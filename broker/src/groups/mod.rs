//! The group coordinators of this broker.

mod member_memory;

use std::sync::Arc;

use evenkeel_coordinator::groups::{Config, Groups};
use evenkeel_metadata::{BrokerConfig, CONSUMER_OFFSETS_TOPIC};

pub use member_memory::MemberMemory;

use crate::memory::LIMITS;
use crate::replicas::Replicas;
use crate::shards::Shards;

/// One for each partition of `__consumer_offsets` that is led here.
pub type GroupShards = Shards<Groups>;

pub fn shards(replicas: Arc<Replicas>) -> Arc<GroupShards> {
    Shards::new(CONSUMER_OFFSETS_TOPIC, replicas, |broker| {
        Groups::new(config(broker), rand::random())
    })
}

fn config(broker: &BrokerConfig) -> Config {
    let fitting_groups = LIMITS.groups() / broker.offsets_topic.partitions;
    Config {
        initial_rebalance_delay_ms: broker.group_initial_rebalance_delay.as_millis() as u64,
        min_session_timeout_ms: broker.group_min_session_timeout.as_millis() as u64,
        max_session_timeout_ms: broker.group_max_session_timeout.as_millis() as u64,
        max_members: broker.group_max_size,
        max_consumers: broker.group_consumer_max_size,
        consumer_session_timeout_ms: broker.group_consumer_session_timeout.as_millis() as u64,
        consumer_heartbeat_interval_ms: broker.group_consumer_heartbeat_interval.as_millis() as i32,
        max_groups: broker.max_groups_per_partition.min(fitting_groups.max(1)),
        max_offset_metadata_bytes: broker.offset_metadata_max_bytes,
        offsets_retention_ms: broker.offsets_retention.as_millis() as i64,
        retention_check_interval_ms: broker.offsets_retention_check_interval.as_millis() as u64,
    }
}
