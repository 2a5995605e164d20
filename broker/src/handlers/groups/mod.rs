//! The requests that go to a group's coordinator.

pub mod admin;
pub mod membership;
pub mod offsets;

use std::sync::Arc;

use evenkeel_coordinator::groups::Groups;
use kafka_protocol::ResponseError;

use crate::call::Call;
use crate::shards::Shard;

type Outcome<T = ()> = Result<T, ResponseError>;

async fn shard_of(call: &Call, group_id: &str) -> Outcome<Arc<Shard<Groups>>> {
    call.broker.groups.find(&call.broker.control.state(), group_id).await
}

/// Only offsets may be kept under the empty group id.
async fn shard_of_named(call: &Call, group_id: &str) -> Outcome<Arc<Shard<Groups>>> {
    if group_id.is_empty() {
        return Err(ResponseError::InvalidGroupId);
    }
    shard_of(call, group_id).await
}

fn code<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, ResponseError::code)
}
