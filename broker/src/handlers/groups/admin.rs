//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use evenkeel_metadata::access::{Operation, Resource};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup as DescribedConsumers;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest,
    DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse,
};

use super::{code, shard_of, shard_of_named};
use crate::call::Call;

const FIRST_NOT_FOUND_VERSION: i16 = 6;

pub async fn list(call: Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let shards = call.broker.groups.all();
    let lists = shards.iter().map(|shard| shard.read(|groups, _| groups.list(&request)));
    let mut response = ListGroupsResponse::default();
    for listed in join_all(lists).await {
        match listed {
            Ok(groups) => response.groups.extend(groups),
            Err(ResponseError::NotCoordinator) => {}
            Err(error) => return ListGroupsResponse::default().with_error_code(error.code()),
        }
    }
    if !call.may(Operation::Describe, Resource::Cluster) {
        response.groups.retain(|it| call.may(Operation::Describe, Resource::Group(&it.group_id)));
    }
    response
}

pub async fn describe(call: Call, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let mut response = DescribeGroupsResponse::default();
    for id in once_each(request.groups) {
        let mut group = describe_one(&call, id).await;
        if request.include_authorized_operations && group.error_code == 0 {
            group.authorized_operations =
                call.rights.operations_on(Resource::Group(&group.group_id));
        }
        response.groups.push(group);
    }
    response
}

async fn describe_one(call: &Call, id: GroupId) -> DescribedGroup {
    let found = async {
        shard_of(call, Operation::Describe, &id).await?.read(|groups, _| groups.describe(&id)).await
    };
    let blank = DescribedGroup::default().with_group_id(id.clone());
    match found.await {
        Ok(Some(group)) => group,
        Ok(None) if call.version < FIRST_NOT_FOUND_VERSION => blank.with_group_state("Dead".into()),
        Ok(None) => blank
            .with_group_state("Dead".into())
            .with_error_code(ResponseError::GroupIdNotFound.code())
            .with_error_message(Some(format!("Group {:.255} not found.", id.as_str()).into())),
        Err(error) => blank.with_error_code(error.code()),
    }
}

pub async fn describe_consumers(
    call: Call,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let mut response = ConsumerGroupDescribeResponse::default();
    for id in once_each(request.group_ids) {
        let found = async {
            let shard = shard_of_named(&call, Operation::Describe, &id).await?;
            let group = shard.read(|groups, cx| groups.describe_consumers(cx, &id)).await?;
            let group = group.ok_or(ResponseError::GroupIdNotFound)?;
            let assignments =
                group.members.iter().flat_map(|it| [&it.assignment, &it.target_assignment]);
            for topic in assignments.flat_map(|it| &it.topic_partitions) {
                call.require(Operation::Describe, Resource::Topic(&topic.topic_name))?;
            }
            Ok::<_, ResponseError>(group)
        };
        response.groups.push(match found.await {
            Ok(group) if request.include_authorized_operations => {
                group.with_authorized_operations(call.rights.operations_on(Resource::Group(&id)))
            }
            Ok(group) => group,
            Err(error) => {
                DescribedConsumers::default().with_group_id(id).with_error_code(error.code())
            }
        });
    }
    response
}

pub async fn delete(call: Call, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let mut response = DeleteGroupsResponse::default();
    for id in once_each(request.groups_names) {
        let deleted = async {
            shard_of(&call, Operation::Delete, &id)
                .await?
                .write(|groups, cx| groups.delete(cx, &id))
                .await?
        };
        let result = DeletableGroupResult::default().with_error_code(code(&deleted.await));
        response.results.push(result.with_group_id(id));
    }
    response
}

/// A short request that repeated one group could otherwise ask for a huge answer.
fn once_each(ids: Vec<GroupId>) -> indexmap::IndexSet<GroupId> {
    ids.into_iter().collect()
}
