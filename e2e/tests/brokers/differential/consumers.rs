//! ConsumerGroupHeartbeat and ConsumerGroupDescribe, and other requests to such a group.

use anyhow::Result;
use evenkeel_e2e::client::{text, topic_name};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, DeleteGroupsRequest,
    DescribeGroupsRequest, OffsetCommitRequest,
};

use super::groups::{TOPIC, id};
use super::run::{Run, as_is};
use crate::member::Member;

type Heartbeat = ConsumerGroupHeartbeatRequest;

/// It follows the classic groups' script, whose topic and groups it uses.
pub async fn all(run: &mut Run) -> Result<()> {
    for version in run.versions::<Heartbeat>() {
        let group = format!("assigned-{version}");
        let member = Heartbeat::default().with_group_id(id(&group)).with_member_id(text("a"));
        let join = (member.clone())
            .with_rebalance_timeout_ms(60_000)
            .with_subscribed_topic_names(Some(vec![topic_name(TOPIC)]))
            .with_topic_partitions(Some(Vec::new()));
        refused_joins(run, version, &join).await?;

        let joined = run.connection.send_at(version, &join).await?;
        let epoch = joined.member_epoch;
        run.note::<Heartbeat>("joining", version, joined);
        let stay = member.with_member_epoch(epoch);
        let cases = [
            ("staying", stay.clone()),
            ("a later epoch", stay.clone().with_member_epoch(99)),
            ("an unknown member", stay.clone().with_member_id(text("nobody"))),
            ("an unknown instance", stay.clone().with_instance_id(Some(text("pod")))),
            ("an unknown group", stay.clone().with_group_id(id("missing"))),
        ];
        for (case, request) in cases {
            run.ask(case, version, &request, as_is).await?;
        }
        describe(run, version, "a member", &group).await?;
        if version == 1 {
            other_requests(run, &group, epoch).await?;
        }
        let owned = vec![TopicPartitions::default().with_partitions(vec![0])];
        run.ask("owning something", version, &join.with_topic_partitions(Some(owned)), as_is)
            .await?;
        run.ask("leaving", version, &stay.with_member_epoch(-1), as_is).await?;
        for (case, group) in [("classic", "committed"), ("unknown", "missing"), ("no id", "")] {
            describe(run, version, case, group).await?;
        }
    }
    Ok(())
}

async fn refused_joins(run: &mut Run, version: i16, join: &Heartbeat) -> Result<()> {
    let cases = [
        (0, "no group id", join.clone().with_group_id(id(""))),
        (1, "no member id", join.clone().with_member_id(text(""))),
        (0, "an empty instance id", join.clone().with_instance_id(Some(text("")))),
        (0, "no rebalance timeout", join.clone().with_rebalance_timeout_ms(-1)),
        (0, "no subscription", join.clone().with_subscribed_topic_names(None)),
        (0, "no list of partitions", join.clone().with_topic_partitions(None)),
        (0, "a bad epoch", join.clone().with_member_epoch(-3)),
        (0, "an unknown assignor", join.clone().with_server_assignor(Some(text("best")))),
        (1, "a bad pattern", join.clone().with_subscribed_topic_regex(Some(text("(")))),
        (0, "a group of others", join.clone().with_group_id(id("committed"))),
    ];
    for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
        run.ask(case, version, request, as_is).await?;
    }
    Ok(())
}

async fn describe(run: &mut Run, version: i16, case: &str, group: &str) -> Result<()> {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![id(group)]);
    run.ask(case, version, &request.with_include_authorized_operations(true), as_is).await
}

async fn other_requests(run: &mut Run, group: &str, epoch: i32) -> Result<()> {
    let outsider = Member::new(&run.client, group).await?.commit_request(TOPIC, 1);
    let at = |epoch| {
        outsider.clone().with_member_id(text("a")).with_generation_id_or_member_epoch(epoch)
    };
    let cases =
        [("a consumer", at(epoch)), ("a later epoch", at(99)), ("no consumer", outsider.clone())];
    for (case, request) in cases {
        run.ask::<OffsetCommitRequest>(case, 9, &request, as_is).await?;
    }
    let describe = DescribeGroupsRequest::default().with_groups(vec![id(group)]);
    run.ask("a consumer group", 6, &describe, as_is).await?;
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![id(group)]);
    run.ask("a consumer group", 2, &delete, as_is).await
}
