//! A coordinator with its log in memory, and a clock that jumps.

mod classic;
mod consumer;
mod offsets;
mod transactional;

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_metadata::ClusterState;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use super::{Caller, Config, GroupResponse, Groups, code, text};
use crate::codec::{FieldWriter, NEVER_FLEXIBLE};
use crate::{Context, KeyValue, Machine, WaiterId, testing};

const GROUP: &str = "shop";
const SESSION_MS: u64 = 10_000;
const REBALANCE_MS: u64 = 60_000;
const RETENTION_MS: u64 = 1_000_000;
const CHECK_MS: u64 = 100_000;

struct Rig {
    groups: Groups,
    cluster: ClusterState,
    now_ms: u64,
    log: Vec<KeyValue>,
    waiters: u64,
    replies: BTreeMap<WaiterId, GroupResponse>,
}

impl Rig {
    fn new() -> Self {
        let config = Config {
            initial_rebalance_delay_ms: 0,
            min_session_timeout_ms: 1000,
            max_session_timeout_ms: 100_000_000,
            max_members: 100,
            max_consumers: 100,
            consumer_session_timeout_ms: SESSION_MS,
            consumer_heartbeat_interval_ms: 5000,
            max_groups: 100,
            max_offset_metadata_bytes: 100,
            offsets_retention_ms: RETENTION_MS as i64,
            retention_check_interval_ms: CHECK_MS,
        };
        let (cluster, log, replies) = Default::default();
        let mut rig =
            Self { groups: Groups::new(config, 0), cluster, now_ms: 0, log, waiters: 0, replies };
        rig.create_topic("orders", 6);
        rig.create_topic("stock", 2);
        rig
    }

    fn call<R>(&mut self, work: impl FnOnce(&mut Groups, Context<'_>) -> R) -> R {
        let cx = Context {
            monotonic_ms: self.now_ms,
            unix_ms: self.now_ms as i64,
            topics: &self.cluster,
        };
        let result = work(&mut self.groups, cx);
        let outbox = std::mem::take(self.groups.outbox());
        self.log.extend(outbox.batches.into_iter().flat_map(|batch| batch.records));
        for (waiter, reply) in outbox.replies {
            assert!(self.replies.insert(waiter, reply).is_none(), "a request is answered once");
        }
        result
    }

    /// Replaces any topic of that name.
    fn create_topic(&mut self, name: &str, partitions: i32) {
        testing::create_topic(&mut self.cluster, name, partitions);
        self.call(Groups::handle_metadata);
    }

    fn pass(&mut self, ms: u64) {
        self.call(|groups, cx| testing::pass(groups, cx, ms));
        self.now_ms += ms;
    }

    /// Compacts the log, and has a new coordinator load it.
    fn fail_over(&mut self) {
        let mut keys = BTreeSet::new();
        self.log.reverse();
        self.log.retain(|record| keys.insert(record.key.clone()));
        self.log.reverse();
        self.groups = Groups::new(self.groups.config.clone(), self.groups.member_ids.0);
        for record in &self.log {
            self.groups.replay(&record.key, record.value.as_deref()).unwrap();
        }
        self.call(Groups::start);
    }

    fn waiter(&mut self) -> WaiterId {
        self.waiters += 1;
        WaiterId(self.waiters)
    }

    fn join(&mut self, request: &JoinGroupRequest) -> WaiterId {
        let waiter = self.waiter();
        let version = if request.group_instance_id.is_some() { 5 } else { 3 };
        self.call(|groups, cx| groups.join(cx, caller(version), request, waiter));
        waiter
    }

    fn joined(&self, waiter: WaiterId) -> Option<JoinGroupResponse> {
        match self.replies.get(&waiter)? {
            GroupResponse::Join(response) => Some(response.clone()),
            other => panic!("{other:?} answers a join"),
        }
    }

    /// For a join that need not wait.
    fn join_now(&mut self, request: &JoinGroupRequest) -> JoinGroupResponse {
        let waiter = self.join(request);
        self.joined(waiter).unwrap()
    }

    /// The member gives itself `assignment`, if it leads.
    fn sync(&mut self, member: &JoinGroupResponse, assignment: &[u8]) -> WaiterId {
        let part = SyncGroupRequestAssignment::default()
            .with_member_id(member.member_id.clone())
            .with_assignment(assignment.to_vec().into());
        let request = SyncGroupRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id(member.member_id.clone())
            .with_generation_id(member.generation_id)
            .with_assignments(vec![part]);
        let waiter = self.waiter();
        self.call(|groups, cx| groups.sync(cx, &request, waiter));
        waiter
    }

    fn synced(&self, waiter: WaiterId) -> Option<SyncGroupResponse> {
        match self.replies.get(&waiter)? {
            GroupResponse::Sync(response) => Some(response.clone()),
            other => panic!("{other:?} answers a sync"),
        }
    }

    /// Makes a stable group of one.
    fn settle(&mut self, request: &JoinGroupRequest) -> JoinGroupResponse {
        let member = self.join_now(request);
        self.sync(&member, b"mine");
        member
    }

    fn heartbeat(&mut self, member: &JoinGroupResponse) -> i16 {
        let request = HeartbeatRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id(member.member_id.clone())
            .with_generation_id(member.generation_id);
        code(self.call(|groups, cx| groups.heartbeat(cx, &request)))
    }

    fn commit(&mut self, request: &OffsetCommitRequest) -> i16 {
        self.call(|groups, cx| groups.commit(cx, 9, request)).topics[0].partitions[0].error_code
    }

    /// The topics that the group has offsets for.
    fn committed(&mut self) -> Vec<String> {
        let request = OffsetFetchRequestGroup::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_topics(None);
        let topics = self.call(|groups, cx| groups.fetch(cx, &request, false)).unwrap();
        topics.iter().map(|topic| topic.name.to_string()).collect()
    }

    fn state(&self) -> Option<String> {
        Some(self.groups.list(&ListGroupsRequest::default()).pop()?.group_state.to_string())
    }
}

fn caller(version: i16) -> Caller<'static> {
    Caller { version, client_id: "client", host: "/127.0.0.1", principal: None }
}

/// A new classic member that reads one topic, and owns none of it.
fn joining(topic: &str) -> JoinGroupRequest {
    let mut metadata = FieldWriter::versioned(0, NEVER_FLEXIBLE);
    metadata.array([topic], FieldWriter::string).bytes(&[]);
    let protocol = JoinGroupRequestProtocol::default()
        .with_name("range".into())
        .with_metadata(metadata.finish().into());
    JoinGroupRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_session_timeout_ms(SESSION_MS as i32)
        .with_rebalance_timeout_ms(REBALANCE_MS as i32)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol])
}

fn rejoining(member: &JoinGroupResponse) -> JoinGroupRequest {
    joining("orders").with_member_id(member.member_id.clone())
}

/// A commit of partition 0, from no member.
fn committing(topic: &str) -> OffsetCommitRequest {
    let topic = OffsetCommitRequestTopic::default()
        .with_name(TopicName(text(topic)))
        .with_partitions(vec![OffsetCommitRequestPartition::default()]);
    OffsetCommitRequest::default().with_group_id(GroupId(GROUP.into())).with_topics(vec![topic])
}

#[test]
fn a_group_lives_in_the_partition_that_javas_hash_gives() {
    // `"polygenelubricants".hashCode()` is the lowest integer, and Java counts an emoji twice.
    let expected = [("", 0), ("a", 47), ("hello", 22), ("polygenelubricants", 0), ("😀", 49)];
    for (id, partition) in expected {
        assert_eq!(crate::partition_for(id, 50), partition, "{id}");
    }
}

proptest::proptest! {
    #[test]
    fn no_bytes_make_a_replay_panic(kind in 0..10u8, version in 0..5u8, rest: Vec<u8>) {
        let (key, value) = ([0, kind, 0, 1, b'g', 0, 1, b'm', 0, 0, 0, 0], [&[0, version][..], &rest].concat());
        let mut rig = Rig::new();
        if rig.groups.replay(&key, Some(&value)).is_ok() {
            rig.call(Groups::start);
        }
    }
}
