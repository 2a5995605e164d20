//! What a user can learn of topics that it may not describe, and whom it can pose as.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{check, text, topic_name};
use evenkeel_e2e::{Cluster, eventually};
use evenkeel_metadata::access::Operation::*;
use evenkeel_metadata::access::{Permission, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

use super::rows::{fetch, joining, produce};
use super::{acl, create_acls, one_broker, user};

#[tokio::test]
async fn a_topic_that_is_denied_looks_like_one_that_does_not_exist() -> Result<()> {
    let cluster = one_broker().await?;
    let admin = cluster.client();
    admin.create_topic("secret", 1, 1, &[]).await?;
    admin.create_topic("orders", 1, 1, &[]).await?;
    let grants = [(Read, Resource::Group("shop")), (Read, Resource::Topic("orders"))];
    let client = user(&cluster, "ann", &grants).await?;
    let mut connection = client.connect().await?;
    let commit = |names: &[&str]| {
        let topics = names.iter().map(|name| {
            offset_commit_request::OffsetCommitRequestTopic::default()
                .with_name(topic_name(name))
                .with_partitions(vec![<_>::default()])
        });
        OffsetCommitRequest::default()
            .with_group_id(GroupId(text("shop")))
            .with_topics(topics.collect())
    };
    eventually("the admin commits offsets of both", async || {
        admin.coordinator("shop").await?;
        let answer = admin.connect().await?.send_at(9, &commit(&["orders", "secret"])).await?;
        answer.topics.iter().try_for_each(|it| check(it.partitions[0].error_code, None))
    })
    .await?;

    let mut answers = BTreeSet::new();
    for name in ["secret", "absent"] {
        let topic =
            metadata_request::MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let metadata = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_include_topic_authorized_operations(true);
        let configs = describe_configs_request::DescribeConfigsResource::default()
            .with_resource_type(2)
            .with_resource_name(text(name));
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(name)]);
        let all = (
            connection.send(&metadata).await?,
            connection.send_at(11, &produce(name)).await?,
            connection.send_at(12, &fetch(name, 0)).await?,
            connection
                .send(&DescribeConfigsRequest::default().with_resources(vec![configs]))
                .await?,
            connection.send_at(5, &delete.with_timeout_ms(25_000)).await?,
            connection.send_at(9, &commit(&[name])).await?,
        );
        answers.insert(format!("{all:?}").replace(name, "NAME"));
    }
    ensure!(answers.len() == 1, "{answers:#?}");

    let everything =
        OffsetFetchRequest::default().with_group_id(GroupId(text("shop"))).with_topics(None);
    let offsets = connection.send_at(7, &everything).await?.topics;
    assert_eq!(Vec::from_iter(offsets.iter().map(|it| it.name.as_str())), ["orders"]);
    let metadata =
        MetadataRequest::default().with_topics(None).with_include_topic_authorized_operations(true);
    let topics = connection.send(&metadata).await?.topics;
    let operations = topics.iter().map(|it| it.topic_authorized_operations);
    assert_eq!(Vec::from_iter(operations), [(1 << Read as i32) | (1 << Describe as i32)]);
    Ok(())
}

#[tokio::test]
async fn a_regular_expression_brings_only_topics_that_the_member_may_describe() -> Result<()> {
    let mut cluster =
        Cluster::evenkeel(1).logins().set("offsets.topic.num.partitions", 1).start().await?;
    let admin = cluster.client();
    let mut ids = Vec::new();
    for name in ["stock-open", "stock-secret"] {
        admin.create_topic(name, 1, 1, &[]).await?;
        ids.push(admin.metadata(Some(&[name])).await?.topics[0].topic_id);
    }
    let grants = [(Read, Resource::Group("shop")), (Read, Resource::Topic("stock-open"))];
    let client = user(&cluster, "ann", &grants).await?;
    let join = joining("shop").with_subscribed_topic_regex(Some(text("stock-.*")));
    let assigned = async || {
        let answer = eventually("the member joins", async || {
            client.coordinator("shop").await?;
            let answer = client.connect().await?.send(&join).await?;
            check(answer.error_code, None).map(|()| answer)
        });
        let answer = answer.await?;
        let topics = answer.assignment.into_iter().flat_map(|it| it.topic_partitions);
        anyhow::Ok((answer.member_epoch, BTreeSet::from_iter(topics.map(|it| it.topic_id))))
    };
    let first = assigned().await?;
    assert_eq!(first.1, BTreeSet::from([ids[0]]));
    cluster.restart(0).await?;
    assert_eq!(assigned().await?, first, "a new coordinator knows whose member it is");

    let grant = (Describe, Resource::Topic("stock-secret"));
    create_acls(&admin, vec![acl("ann", Permission::Allow, grant)]).await?;
    assert_eq!(assigned().await?.1, BTreeSet::from_iter(ids));
    Ok(())
}

#[tokio::test]
async fn a_client_that_poses_as_a_follower_commits_nothing_and_sees_no_more() -> Result<()> {
    // The follower must stay in the ISR while it is paused.
    let builder = Cluster::evenkeel(3).logins().set("broker.session.timeout.ms", 120_000);
    let mut cluster = builder.set("replica.lag.time.max.ms", 120_000).start().await?;
    let admin = cluster.client();
    let leader = admin.controller().await?;
    let follower = (leader + 1) % 3;
    admin.create_topic_on("orders", &[&[leader, follower]], &[]).await?;
    admin.produce("orders", 0, &["committed"]).await?;
    let reader = user(&cluster, "ann", &[(Read, Resource::Topic("orders"))]).await?;
    let (mut ann, mut boss) = (reader.connect_to(leader).await?, admin.connect_to(leader).await?);
    cluster.pause(follower)?;
    let written = boss.send_at(11, &produce("orders").with_acks(1)).await?;
    assert_eq!(written.responses[0].partition_responses[0].base_offset, 1);

    let posing = |offset| fetch("orders", offset).with_replica_id(follower.into());
    let refused = &ann.send_at(12, &posing(0)).await?.responses[0].partitions[0];
    assert_eq!(refused.error_code, ResponseError::TopicAuthorizationFailed.code());
    for offset in [2, 1] {
        let read = &boss.send_at(12, &posing(offset)).await?.responses[0].partitions[0];
        assert_eq!((read.high_watermark, read.records.as_ref().map_or(0, |it| it.len())), (1, 0));
    }
    let latest = list_offsets_request::ListOffsetsPartition::default().with_timestamp(-1);
    let topic = list_offsets_request::ListOffsetsTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(vec![latest]);
    let list =
        ListOffsetsRequest::default().with_replica_id(follower.into()).with_topics(vec![topic]);
    assert_eq!(ann.send(&list).await?.topics[0].partitions[0].offset, 1);
    Ok(())
}
