//! The requests that go to a group's coordinator.

pub mod admin;
pub mod membership;
pub mod offsets;

use std::sync::Arc;

use evenkeel_coordinator::groups::Groups;
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;

use super::{Outcome, code};
use crate::call::Call;
use crate::shards::Shard;

/// A group's coordinator, for a client that may do this to the group.
async fn shard_of(
    call: &Call,
    operation: Operation,
    group_id: &str,
) -> Outcome<Arc<Shard<Groups>>> {
    call.require(operation, Resource::Group(group_id))?;
    call.broker.groups.find(&call.broker.control.state(), group_id).await
}

/// Only offsets may be kept under the empty group id.
async fn shard_of_named(
    call: &Call,
    operation: Operation,
    group_id: &str,
) -> Outcome<Arc<Shard<Groups>>> {
    if group_id.is_empty() {
        call.require(operation, Resource::Group(group_id))?;
        return Err(ResponseError::InvalidGroupId);
    }
    shard_of(call, operation, group_id).await
}

/// Takes the topics that the client may not do this to out of a request.
fn take_denied<T>(
    call: &Call,
    operation: Operation,
    topics: &mut Vec<T>,
    name: fn(&T) -> &TopicName,
) -> Vec<T> {
    topics
        .extract_if(.., |it| call.require(operation, Resource::Topic(name(it))).is_err())
        .collect()
}
