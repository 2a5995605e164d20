//! Metadata, DescribeCluster and DescribeTopicPartitions.

use anyhow::Result;
use evenkeel_e2e::client::topic_name;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse, MetadataRequest, MetadataResponse,
};
use uuid::Uuid;

use super::run::Run;

const FIRST_WITH_AUTO_CREATE_FLAG: i16 = 4;

pub async fn all(run: &mut Run, when: &str) -> Result<()> {
    if run.cluster.running().contains(&2) {
        run.client.create_topic_on("shown", &[&[0, 1], &[1, 2], &[2, 0]], &[]).await?;
        run.client.create_topic_on("shown-alone", &[&[2]], &[]).await?;
    }
    run.settle().await?;
    metadata(run, when).await?;
    describe_cluster(run, when).await?;
    describe_topic_partitions(run, when).await
}

fn named(names: &[&str]) -> MetadataRequest {
    let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default().with_topics(Some(names.iter().map(topic).collect()))
}

/// A failover takes two leader epochs here, and one in Kafka.
fn has_risen(epoch: &mut i32) {
    *epoch = (*epoch).min(1);
}

fn tidy(answer: &mut MetadataResponse) {
    answer.brokers.sort_by_key(|broker| broker.node_id);
    answer.topics.sort_by_key(|topic| topic.name.clone());
    for topic in &mut answer.topics {
        topic.partitions.sort_by_key(|partition| partition.partition_index);
        topic.partitions.iter_mut().for_each(|partition| has_risen(&mut partition.leader_epoch));
        // The clusters chose differently where the others go.
        if !topic.name.as_ref().is_some_and(|name| name.starts_with("shown")) {
            topic.partitions.clear();
        }
    }
}

async fn metadata(run: &mut Run, when: &str) -> Result<()> {
    let id = run.client.metadata(Some(&["shown"])).await?.topics[0].topic_id;
    let by_id = |id| MetadataRequestTopic::default().with_name(None).with_topic_id(id);
    let listing = |topics| MetadataRequest::default().with_topics(Some(topics));
    for version in run.versions::<MetadataRequest>() {
        let operations = named(&["shown"])
            .with_include_topic_authorized_operations(true)
            .with_include_cluster_authorized_operations(version <= 10);
        let cases = [
            (0, "an empty list", named(&[])),
            (0, "by name", named(&["shown", "shown-alone", "shown"])),
            (0, "a bad name", named(&["a b"])),
            (1, "everything", MetadataRequest::default().with_topics(None)),
            (4, "unknown", named(&["missing", "a b"]).with_allow_auto_topic_creation(false)),
            (8, "authorized operations", operations),
            (10, "by id", listing(vec![by_id(id), by_id(Uuid::new_v4())])),
        ];
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(&format!("{case}, {when}"), version, request, tidy).await?;
        }
    }
    Ok(())
}

pub async fn auto_creation(run: &mut Run) -> Result<()> {
    for version in [0, FIRST_WITH_AUTO_CREATE_FLAG] {
        let name = format!("automatic{version}");
        // Whether this very answer has the topic is a matter of speed.
        run.connection.send_at(version, &named(&[&name])).await?;
        let partitions = run.client.wait_until_in_sync(&name).await?;
        let sizes: Vec<_> = partitions.iter().map(|partition| partition.replicas.len()).collect();
        run.note::<MetadataRequest>("the topic that was created", version, sizes);
    }
    Ok(())
}

async fn describe_cluster(run: &mut Run, when: &str) -> Result<()> {
    let tidy = |answer: &mut DescribeClusterResponse| answer.brokers.sort_by_key(|it| it.broker_id);
    let plain = DescribeClusterRequest::default;
    for version in run.versions::<DescribeClusterRequest>() {
        let cases = [
            (0, "plain", plain()),
            (0, "authorized operations", plain().with_include_cluster_authorized_operations(true)),
            (1, "controllers", plain().with_endpoint_type(2)),
            (1, "an unknown endpoint type", plain().with_endpoint_type(9)),
            (2, "fenced brokers too", plain().with_include_fenced_brokers(true)),
        ];
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(&format!("{case}, {when}"), version, request, tidy).await?;
        }
    }
    Ok(())
}

async fn describe_topic_partitions(run: &mut Run, when: &str) -> Result<()> {
    let tidy = |answer: &mut DescribeTopicPartitionsResponse| {
        answer.topics.sort_by_key(|topic| topic.name.clone());
        let partitions = answer.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|partition| has_risen(&mut partition.leader_epoch));
    };
    let page = |names: &[&str], limit, cursor: Option<(&str, i32)>| {
        let topic = |name: &&str| TopicRequest::default().with_name(topic_name(name));
        let cursor = cursor.map(|(name, index)| {
            Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index)
        });
        DescribeTopicPartitionsRequest::default()
            .with_topics(names.iter().map(topic).collect())
            .with_response_partition_limit(limit)
            .with_cursor(cursor)
    };
    let both = ["shown-alone", "shown"];
    for version in run.versions::<DescribeTopicPartitionsRequest>() {
        for (case, request) in [
            ("plain", page(&["shown", "missing", "a b"], 100, None)),
            ("a lone replica", page(&["shown-alone"], 100, None)),
            ("a page that ends inside a topic", page(&both, 2, None)),
            ("a page that ends with a topic", page(&both, 2, Some(("shown", 1)))),
            ("a page of everything", page(&[], 1, Some(("shown", 1)))),
            ("a limit of 0", page(&both, 0, None)),
            ("a cursor past the end", page(&["shown"], 2, Some(("shown", 9)))),
            ("a negative cursor", page(&both, 2, Some(("shown", -1)))),
            ("a cursor in another topic", page(&both, 2, Some(("other", 0)))),
        ] {
            run.ask(&format!("{case}, {when}"), version, &request, tidy).await?;
        }
    }
    Ok(())
}
