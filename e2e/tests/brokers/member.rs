//! A member of a classic group that sends each request by hand.

use anyhow::{Result, ensure};
use bytes::Bytes;
use evenkeel_e2e::client::{check, text, topic_name};
use evenkeel_e2e::{Client, eventually};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, OffsetCommitRequest,
    OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

/// Longer than any test.
pub const LONG_MS: i32 = 300_000;
/// It lets a new member in without asking for its id first.
const DIRECT_JOIN: i16 = 3;

pub struct Member {
    pub connection: Connection,
    /// Its next JoinGroup, which also holds its ids.
    pub join: JoinGroupRequest,
    pub generation: i32,
}

impl Member {
    /// Connects to the group's coordinator, once that serves.
    pub async fn new(client: &Client, group: &str) -> Result<Self> {
        let join = JoinGroupRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_session_timeout_ms(LONG_MS)
            .with_rebalance_timeout_ms(LONG_MS)
            .with_protocol_type(text("test"))
            .with_protocols(protocols(&["first"]));
        Ok(Self { connection: coordinator(client, group).await?, join, generation: -1 })
    }

    /// The only member of a stable group.
    pub async fn alone(client: &Client, group: &str) -> Result<Self> {
        let mut member = Self::new(client, group).await?;
        check(member.join().await?.error_code, None)?;
        member.sync(&[]).await?;
        Ok(member)
    }

    pub fn id(&self) -> StrBytes {
        self.join.member_id.clone()
    }

    pub async fn join(&mut self) -> Result<JoinGroupResponse> {
        self.join_at(if self.join.group_instance_id.is_some() { 9 } else { DIRECT_JOIN }).await
    }

    pub async fn join_at(&mut self, version: i16) -> Result<JoinGroupResponse> {
        let answer = self.connection.send_at(version, &self.join).await?;
        (self.join.member_id, self.generation) = (answer.member_id.clone(), answer.generation_id);
        Ok(answer)
    }

    /// Waits until a heartbeat tells of a rebalance.
    pub async fn hear_of_rebalance(&mut self) -> Result<()> {
        eventually("a heartbeat tells of a rebalance", async || {
            let code = self.heartbeat().await?;
            ensure!(code == 27, "it gets {code}");
            Ok(())
        })
        .await
    }

    /// Joins again for a newcomer, and gives both answers.
    pub async fn admit(
        &mut self,
        new: &mut Self,
    ) -> Result<(JoinGroupResponse, JoinGroupResponse)> {
        let rejoin = async {
            self.hear_of_rebalance().await?;
            self.join().await
        };
        tokio::try_join!(rejoin, new.join())
    }

    pub fn sync_request(&self, parts: &[(StrBytes, &'static str)]) -> SyncGroupRequest {
        let part = |(id, part): &(StrBytes, &'static str)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id.clone())
                .with_assignment(Bytes::from(*part))
        };
        SyncGroupRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.join.group_instance_id.clone())
            .with_generation_id(self.generation)
            .with_assignments(parts.iter().map(part).collect())
    }

    /// Gives its own assignment.
    pub async fn sync(&mut self, parts: &[(StrBytes, &'static str)]) -> Result<Bytes> {
        let answer = self.connection.send_at(4, &self.sync_request(parts)).await?;
        check(answer.error_code, None).map(|()| answer.assignment)
    }

    pub fn heartbeat_request(&self) -> HeartbeatRequest {
        HeartbeatRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.join.group_instance_id.clone())
            .with_generation_id(self.generation)
    }

    /// Gives the error code.
    pub async fn heartbeat(&mut self) -> Result<i16> {
        Ok(self.connection.send_at(4, &self.heartbeat_request()).await?.error_code)
    }

    /// A commit of partition 0.
    pub fn commit_request(&self, topic: &str, offset: i64) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        OffsetCommitRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.join.group_instance_id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic])
    }

    /// Gives the error code.
    pub async fn commit(&mut self, topic: &str, offset: i64) -> Result<i16> {
        let answer = self.connection.send_at(8, &self.commit_request(topic, offset)).await?;
        Ok(answer.topics[0].partitions[0].error_code)
    }
}

/// Protocols whose metadata is no consumer's subscription.
pub fn protocols(names: &[&str]) -> Vec<JoinGroupRequestProtocol> {
    let protocol = |name: &&str| {
        JoinGroupRequestProtocol::default()
            .with_name(text(name))
            .with_metadata(format!("about {name}").into())
    };
    names.iter().map(protocol).collect()
}

/// A fetch of all of a group's offsets, for versions 2 to 7.
pub fn fetch_all(group: &str) -> OffsetFetchRequest {
    OffsetFetchRequest::default().with_group_id(GroupId(text(group))).with_topics(None)
}

/// A connection to a group's coordinator, once that serves.
pub async fn coordinator(client: &Client, group: &str) -> Result<Connection> {
    eventually("the group's coordinator serves", async || {
        let mut connection = client.connect_to(client.coordinator(group).await?).await?;
        check(connection.send_at(7, &fetch_all(group)).await?.error_code, None)?;
        Ok(connection)
    })
    .await
}
