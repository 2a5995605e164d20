//! Classic groups and their offsets.

use anyhow::Result;
use evenkeel_e2e::client::{text, topic_name};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, FindCoordinatorRequest, GroupId, HeartbeatRequest,
    JoinGroupRequest, LeaveGroupRequest, ListGroupsRequest, ListGroupsResponse,
    OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest, SyncGroupRequest,
};

use super::run::{Run, as_is};
use crate::member::{Member, protocols};

pub const TOPIC: &str = "consumed";

pub async fn all(run: &mut Run) -> Result<()> {
    // Broker 0 coordinates every group.
    run.client.create_topic_on("__consumer_offsets", &[&[0]], &[]).await?;
    run.client.create_topic_on(TOPIC, &[&[0], &[0]], &[]).await?;
    find_coordinator(run).await?;
    join(run).await?;
    sync_and_heartbeat(run).await?;
    leave(run).await?;
    commit(run).await?;
    fetch(run).await?;
    list_and_describe(run).await?;
    delete(run).await
}

pub fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

async fn find_coordinator(run: &mut Run) -> Result<()> {
    Member::new(&run.client, "found").await?;
    for version in run.versions::<FindCoordinatorRequest>() {
        for (case, key) in [("a group", "found"), ("no name", "")] {
            let request = match version {
                ..4 => FindCoordinatorRequest::default().with_key(text(key)),
                _ => FindCoordinatorRequest::default().with_coordinator_keys(vec![text(key)]),
            };
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}

async fn join(run: &mut Run) -> Result<()> {
    for version in run.versions::<JoinGroupRequest>() {
        let mut member = Member::new(&run.client, &format!("joined-{version}")).await?;
        let new = member.join.clone();
        for case in ["a new member", "the member again", "and again"] {
            let answer = member.join_at(version).await?;
            run.note::<JoinGroupRequest>(case, version, answer);
        }
        let fixed = new.clone().with_group_id(id(&format!("static-{version}")));
        let fixed = fixed.with_group_instance_id(Some(text("pod")));
        let cases = [
            (0, "no group id", new.clone().with_group_id(id(""))),
            (0, "a short session", new.clone().with_session_timeout_ms(1)),
            (0, "a long session", new.clone().with_session_timeout_ms(i32::MAX)),
            (0, "an unknown member", new.clone().with_member_id(text("nobody"))),
            (0, "an unknown group", member.join.clone().with_group_id(id("missing"))),
            (0, "another type", new.clone().with_protocol_type(text("other"))),
            (0, "another protocol", new.clone().with_protocols(protocols(&["other"]))),
            (0, "no protocol", new.clone().with_protocols(Vec::new())),
            (5, "a static member", fixed.clone()),
            (5, "a fenced member", fixed.with_member_id(text("earlier"))),
        ];
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(case, version, request, as_is).await?;
        }
    }
    Ok(())
}

async fn sync_and_heartbeat(run: &mut Run) -> Result<()> {
    for version in run.versions::<SyncGroupRequest>() {
        let mut member = Member::new(&run.client, &format!("synced-{version}")).await?;
        member.join().await?;
        let sync = |assignments| {
            let named = |name| (version >= 5).then(|| text(name));
            let request = member.sync_request(assignments);
            request.with_protocol_type(named("test")).with_protocol_name(named("first"))
        };
        let first = [(member.id(), "mine"), (text("nobody"), "lost")];
        let second = [(member.id(), "ignored")];
        let valid = sync(&first[..]);
        let cases = [
            (0, "no group id", valid.clone().with_group_id(id(""))),
            (0, "an unknown group", valid.clone().with_group_id(id("missing"))),
            (0, "an unknown member", valid.clone().with_member_id(text("nobody"))),
            (0, "another generation", valid.clone().with_generation_id(9)),
            (3, "an unknown instance", valid.clone().with_group_instance_id(Some(text("pod")))),
            (5, "another protocol", valid.clone().with_protocol_name(Some(text("other")))),
            (5, "no protocol", valid.clone().with_protocol_name(None)),
            (0, "the leader", valid),
            (0, "the leader again", sync(&second[..])),
        ];
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(case, version, request, as_is).await?;
        }
    }
    let valid = Member::alone(&run.client, "beating").await?.heartbeat_request();
    let cases = [
        (0, "no group id", valid.clone().with_group_id(id(""))),
        (0, "an unknown group", valid.clone().with_group_id(id("missing"))),
        (0, "an unknown member", valid.clone().with_member_id(text("nobody"))),
        (0, "another generation", valid.clone().with_generation_id(9)),
        (3, "an unknown instance", valid.clone().with_group_instance_id(Some(text("pod")))),
        (0, "a member", valid),
    ];
    for version in run.versions::<HeartbeatRequest>() {
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(case, version, request, as_is).await?;
        }
    }
    Ok(())
}

async fn leave(run: &mut Run) -> Result<()> {
    for version in run.versions::<LeaveGroupRequest>() {
        let group = format!("left-{version}");
        let member = Member::alone(&run.client, &group).await?;
        let leaver = MemberIdentity::default().with_member_id(member.id());
        let instance = MemberIdentity::default().with_group_instance_id(Some(text("pod")));
        let request = match version {
            ..3 => LeaveGroupRequest::default().with_member_id(member.id()),
            _ => LeaveGroupRequest::default().with_members(vec![leaver, instance]),
        };
        let cases = [
            ("no group id", ""),
            ("an unknown group", "missing"),
            ("a member", &group),
            ("the member again", &group),
        ];
        for (case, group) in cases {
            run.ask(case, version, &request.clone().with_group_id(id(group)), as_is).await?;
        }
    }
    Ok(())
}

async fn commit(run: &mut Run) -> Result<()> {
    let valid = Member::alone(&run.client, "committed").await?.commit_request(TOPIC, 5);
    let outside = valid.clone().with_generation_id_or_member_epoch(-1).with_member_id(text(""));
    let changed = |topic, index, metadata: &str| {
        let mut request = valid.clone();
        request.topics[0].name = topic_name(topic);
        let partition = &mut request.topics[0].partitions[0];
        (partition.partition_index, partition.committed_leader_epoch) = (index, 3);
        partition.committed_metadata = Some(text(metadata));
        request
    };
    let cases = [
        ("a member", changed(TOPIC, 0, "note")),
        ("an unknown topic", changed("missing", 0, "")),
        ("an unknown partition", changed(TOPIC, 2, "")),
        ("long metadata", changed(TOPIC, 1, &"x".repeat(4097))),
        ("an unknown member", valid.clone().with_member_id(text("nobody"))),
        ("another generation", valid.clone().with_generation_id_or_member_epoch(9)),
        ("an unknown group", valid.clone().with_group_id(id("missing"))),
        ("an outsider", outside.clone()),
        ("no group id", outside.clone().with_group_id(id(""))),
        ("no members", outside.with_group_id(id("simple"))),
    ];
    for version in run.versions::<OffsetCommitRequest>() {
        for (case, request) in &cases {
            run.ask(case, version, request, as_is).await?;
        }
    }
    Ok(())
}

async fn fetch(run: &mut Run) -> Result<()> {
    let cases = [
        (1, "some partitions", "committed", Some(TOPIC)),
        (1, "an unknown topic", "committed", Some("missing")),
        (1, "an unknown group", "missing", Some(TOPIC)),
        (1, "no group id", "", Some(TOPIC)),
        (2, "everything", "committed", None),
        (2, "all of an unknown group", "missing", None),
    ];
    for version in run.versions::<OffsetFetchRequest>() {
        for &(_, case, group, topic) in cases.iter().filter(|case| case.0 <= version) {
            let (topic, indexes) = (topic.map(topic_name), vec![0, 1, 2]);
            let request = if version < 8 {
                let wanted = OffsetFetchRequestTopic::default().with_partition_indexes(indexes);
                let topics = topic.map(|name| vec![wanted.with_name(name)]);
                OffsetFetchRequest::default().with_group_id(id(group)).with_topics(topics)
            } else {
                let wanted = OffsetFetchRequestTopics::default().with_partition_indexes(indexes);
                let group = OffsetFetchRequestGroup::default().with_group_id(id(group));
                let group = group.with_topics(topic.map(|name| vec![wanted.with_name(name)]));
                OffsetFetchRequest::default().with_groups(vec![group])
            };
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}

async fn list_and_describe(run: &mut Run) -> Result<()> {
    let all = ListGroupsRequest::default;
    let cases = [
        (0, "everything", all()),
        (4, "by state", all().with_states_filter(vec![text("empty"), text("nonsense")])),
        (5, "by type", all().with_types_filter(vec![text("Classic")])),
        (5, "by another type", all().with_types_filter(vec![text("share")])),
    ];
    let sort =
        |answer: &mut ListGroupsResponse| answer.groups.sort_by_key(|it| it.group_id.clone());
    for version in run.versions::<ListGroupsRequest>() {
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(case, version, request, sort).await?;
        }
    }
    for version in run.versions::<DescribeGroupsRequest>() {
        for group in ["synced-0", "static-5", "left-0", "simple", "missing", ""] {
            let request = DescribeGroupsRequest::default()
                .with_groups(vec![id(group)])
                .with_include_authorized_operations(version >= 3);
            run.ask(&format!("group {group}"), version, &request, as_is).await?;
        }
    }
    Ok(())
}

async fn delete(run: &mut Run) -> Result<()> {
    let mut reader = Member::new(&run.client, "reading").await?;
    reader.join.protocol_type = text("consumer");
    reader.join.protocols[0].metadata =
        (&b"\0\0\0\0\0\x01\0\x08consumed\xff\xff\xff\xff"[..]).into();
    reader.join().await?;
    reader.sync(&[]).await?;
    let cases = [
        ("reading", TOPIC),
        ("reading", "marks"),
        ("committed", TOPIC),
        ("simple", "missing"),
        ("simple", TOPIC),
        ("simple", "marks"),
        ("missing", TOPIC),
        ("", TOPIC),
    ];
    for (group, topic) in cases {
        let wanted = OffsetDeleteRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
        let request = OffsetDeleteRequest::default().with_group_id(id(group));
        run.ask(&format!("{topic} of {group}"), 0, &request.with_topics(vec![wanted]), as_is)
            .await?;
    }
    let left = run.client.committed_offsets("simple", TOPIC).await?;
    run.note::<OffsetDeleteRequest>("what is left", 0, left);

    for version in run.versions::<DeleteGroupsRequest>() {
        let empty = format!("left-{version}");
        for (case, group) in [("members", "committed"), ("empty", &empty), ("gone", &empty)] {
            let request = DeleteGroupsRequest::default().with_groups_names(vec![id(group); 2]);
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}
