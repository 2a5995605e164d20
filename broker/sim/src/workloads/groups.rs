//! A member of a classic group, which commits offsets.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    GroupId, JoinGroupRequest, OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::Shift;
use crate::client::{Client, Coordinator, TopicPartition, rest, text, topic};

/// Every group commits for this partition.
pub const CONSUMED: TopicPartition = TopicPartition("orders", 0);
const SESSION_MS: i32 = 1500;

/// A member's id and generation. Without one, a group's offsets are committed as by a tool.
pub type Membership = (StrBytes, i32);

pub async fn commit_as_member(mut client: Client, group: &'static str, shift: Shift) {
    let mut membership = None;
    while shift.goes_on() {
        rest(10..200).await;
        membership = match membership {
            Some(member) => commit(&mut client, group, &member).await.then_some(member),
            None => join(&mut client, group).await,
        };
        if membership.is_none() {
            client.forget();
        }
    }
}

async fn join(client: &mut Client, group: &str) -> Option<Membership> {
    let key = (Coordinator::Group, group);
    let mut request = JoinGroupRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_session_timeout_ms(SESSION_MS)
        .with_rebalance_timeout_ms(SESSION_MS / 3)
        .with_protocol_type(text("simulation"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("alone"))]);
    let mut joined = client.send_to_coordinator(key, 7, &request).await?;
    if joined.error_code == ResponseError::MemberIdRequired.code() {
        request.member_id = joined.member_id;
        joined = client.send_to_coordinator(key, 7, &request).await?;
    }
    (joined.error_code == 0).then_some(())?;
    let sync = SyncGroupRequest::default()
        .with_group_id(request.group_id)
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id);
    let synced = client.send_to_coordinator(key, 3, &sync).await?;
    (synced.error_code == 0).then_some((joined.member_id, joined.generation_id))
}

/// Commits the group's next offset, once. Returns whether that was acknowledged.
pub async fn commit(client: &mut Client, group: &str, (member, generation): &Membership) -> bool {
    let offset = client.history.borrow_mut().commits.entry(group.into()).or_default().send();
    let partition = OffsetCommitRequestPartition::default()
        .with_partition_index(CONSUMED.1)
        .with_committed_offset(offset);
    let request = OffsetCommitRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_member_id(member.clone())
        .with_generation_id_or_member_epoch(*generation)
        .with_topics(vec![
            OffsetCommitRequestTopic::default()
                .with_name(topic(CONSUMED.0))
                .with_partitions(vec![partition]),
        ]);
    let response = client.send_to_coordinator((Coordinator::Group, group), 8, &request).await;
    let is_acknowledged = response.is_some_and(|it| it.topics[0].partitions[0].error_code == 0);
    if is_acknowledged {
        client.history.borrow_mut().commits.entry(group.into()).or_default().acknowledge(offset);
    }
    is_acknowledged
}

/// Asks until the coordinator has an offset that no open transaction may change.
pub async fn committed_offset(client: &mut Client, group: &str) -> Option<i64> {
    let wanted = OffsetFetchRequestTopic::default()
        .with_name(topic(CONSUMED.0))
        .with_partition_indexes(vec![CONSUMED.1]);
    let request = OffsetFetchRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_topics(Some(vec![wanted]))
        .with_require_stable(true);
    loop {
        client.forget();
        let response = client.send_to_coordinator((Coordinator::Group, group), 7, &request).await;
        if let Some(response) = response.filter(|it| it.error_code == 0)
            && let answer = &response.topics[0].partitions[0]
            && answer.error_code == 0
        {
            return Some(answer.committed_offset).filter(|&offset| offset >= 0);
        }
    }
}
