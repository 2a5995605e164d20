//! JoinGroup, SyncGroup, Heartbeat, LeaveGroup and ConsumerGroupHeartbeat.

use evenkeel_coordinator::Context;
use evenkeel_coordinator::groups::{Caller, GroupResponse, Groups, refuse_heartbeat, refuse_join};
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest,
    HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};

use super::{Outcome, code, shard_of, shard_of_named};
use crate::call::Call;
use crate::shards::Shard;

const FIRST_NULL_PROTOCOL_VERSION: i16 = 7;
const FIRST_NAMED_PROTOCOL_VERSION: i16 = 5;
/// The epoch with which a member of the consumer protocol joins.
const JOINING: i32 = 0;
/// About what a member takes, besides what it sends.
const MEMBER_BYTES: usize = 512;

pub async fn join(call: Call, request: JoinGroupRequest) -> JoinGroupResponse {
    let (version, member_id) = (call.version, request.member_id.to_string());
    let reply = async move {
        let shard = shard_of_named(&call, Operation::Read, &request.group_id).await?;
        let instance_id = request.group_instance_id.as_deref();
        let member = (request.group_id.as_str(), request.member_id.as_str(), instance_id);
        let sizes = request.protocols.iter().map(|it| it.name.len() + it.metadata.len());
        make_room(&call, &shard, member, sizes.sum())?;
        // The request moves in, so that its memory is free while the join waits.
        let join = move |groups: &mut Groups, cx: Context<'_>, ticket| {
            groups.join(cx, caller(&call, &host_of(&call)), &request, ticket)
        };
        shard.park(join).await
    };
    let mut response = match reply.await {
        Ok(GroupResponse::Join(response)) => response,
        Ok(GroupResponse::Sync(_)) => unreachable!("a join gets a join's answer"),
        Err(error) => refuse_join(&member_id, error),
    };
    if response.error_code != 0 && version >= FIRST_NULL_PROTOCOL_VERSION {
        response.protocol_name = None;
    }
    response
}

pub async fn sync(call: Call, request: SyncGroupRequest) -> SyncGroupResponse {
    let reply = async move {
        let names_its_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
        if call.version >= FIRST_NAMED_PROTOCOL_VERSION && !names_its_protocol {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let shard = shard_of_named(&call, Operation::Read, &request.group_id).await?;
        drop(call);
        shard.park(move |groups, cx, ticket| groups.sync(cx, &request, ticket)).await
    };
    let error = match reply.await {
        Ok(GroupResponse::Sync(response)) => return response,
        Ok(GroupResponse::Join(_)) => unreachable!("a sync gets a sync's answer"),
        // Clients don't expect this code here, and the unfinished generation is lost anyway.
        Err(ResponseError::CoordinatorLoadInProgress) => ResponseError::RebalanceInProgress,
        Err(error) => error,
    };
    SyncGroupResponse::default().with_error_code(error.code())
}

pub async fn heartbeat(call: Call, request: HeartbeatRequest) -> HeartbeatResponse {
    let shard = shard_of_named(&call, Operation::Read, &request.group_id).await;
    let outcome = match shard.and_then(|it| it.peek(|groups, cx| groups.heartbeat(cx, &request))) {
        // That code is fatal to Java's heartbeat, and every session starts anew after the load.
        Err(ResponseError::CoordinatorLoadInProgress) => Ok(()),
        other => other.flatten(),
    };
    HeartbeatResponse::default().with_error_code(code(&outcome))
}

pub async fn leave(call: Call, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let response = async {
        let shard = shard_of_named(&call, Operation::Read, &request.group_id).await?;
        shard.write(|groups, cx| groups.leave(cx, call.version, &request)).await
    };
    response
        .await
        .unwrap_or_else(|error| LeaveGroupResponse::default().with_error_code(error.code()))
}

pub async fn consumer_heartbeat(
    call: Call,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let host = host_of(&call);
    let caller = caller(&call, &host);
    let response = async {
        call.require(Operation::Read, Resource::Group(&request.group_id))?;
        for topic in request.subscribed_topic_names.iter().flatten() {
            call.require(Operation::Describe, Resource::Topic(topic))?;
        }
        let shard = shard_of(&call, Operation::Read, &request.group_id).await?;
        if request.member_epoch == JOINING {
            let instance_id = request.instance_id.as_deref();
            let member = (request.group_id.as_str(), request.member_id.as_str(), instance_id);
            let sizes = request.subscribed_topic_names.iter().flatten().map(|name| name.len());
            make_room(&call, &shard, member, sizes.sum())?;
        }
        shard.write(|groups, cx| groups.consumer_heartbeat(cx, caller, &request)).await
    };
    let response = response.await.unwrap_or_else(refuse_heartbeat);
    // librdkafka drops the message, and tells its user that the group doesn't exist.
    if request.member_epoch == JOINING
        && response.error_code == ResponseError::GroupIdNotFound.code()
    {
        let (group, why) = (request.group_id.as_str(), response.error_message.as_deref());
        tracing::warn!(group, why, "refused a member with group.protocol=consumer");
    }
    response
}

/// Tells a new member to try again later, while those that are here fill their memory.
fn make_room(
    call: &Call,
    shard: &Shard<Groups>,
    (group_id, member_id, instance_id): (&str, &str, Option<&str>),
    sent_bytes: usize,
) -> Outcome {
    let is_known = shard.peek(|groups, _| groups.has_member(group_id, member_id, instance_id));
    let (broker, bytes) = (&call.broker, MEMBER_BYTES + call.client_id.len() + sent_bytes);
    if is_known == Ok(true) || broker.member_memory.admit(&broker.groups, bytes) {
        return Ok(());
    }
    Err(ResponseError::CoordinatorLoadInProgress)
}

fn caller<'a>(call: &'a Call, host: &'a str) -> Caller<'a> {
    let (version, principal) = (call.version, call.rights.principal());
    Caller { version, client_id: &call.client_id, host, principal }
}

fn host_of(call: &Call) -> String {
    format!("/{}", call.peer_address.ip().to_canonical())
}
