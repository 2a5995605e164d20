//! CreateTopics, CreatePartitions and DeleteTopics.

use anyhow::Result;
use evenkeel_e2e::BrokerId;
use evenkeel_e2e::client::{text, topic_name};
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest,
    DeleteTopicsResponse,
};
use uuid::Uuid;

use super::run::{Run, as_is, ids};

fn sized(name: &str, partitions: i32, replication_factor: i16) -> CreatableTopic {
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(replication_factor)
}

fn placed(name: &str, lists: &[(i32, &[BrokerId])]) -> CreatableTopic {
    let assignment = |&(index, replicas): &(_, &[_])| {
        CreatableReplicaAssignment::default()
            .with_partition_index(index)
            .with_broker_ids(ids(replicas))
    };
    sized(name, -1, -1).with_assignments(lists.iter().map(assignment).collect())
}

fn configured(name: &str, key: &str, value: Option<&str>) -> CreatableTopic {
    let config = CreatableTopicConfig::default().with_name(text(key)).with_value(value.map(text));
    sized(name, 1, 1).with_configs(vec![config])
}

fn creations(suffix: i16) -> Vec<(&'static str, Vec<CreatableTopic>)> {
    let name = |stem: &str| format!("{stem}{suffix}");
    vec![
        ("plain", vec![sized(&name("plain.v"), 1, 1)]),
        ("again", vec![sized(&name("plain.v"), 1, 1)]),
        ("a colliding name", vec![sized(&name("plain_v"), 1, 1)]),
        ("defaults", vec![sized(&name("defaults"), -1, -1)]),
        ("placed", vec![placed(&name("placed"), &[(1, &[0]), (0, &[1])])]),
        ("configured", vec![configured(&name("configured"), "retention.ms", Some("5000"))]),
        ("no topics", vec![]),
        ("one twice", vec![sized("x", 1, 1), sized(&name("once"), 1, 1), sized("x", 2, 1)]),
        (
            "bad names",
            ["", ".", "..", "a b", "é", &"x".repeat(250)].map(|it| sized(it, 1, 1)).into(),
        ),
        ("the metadata log's name", vec![sized("__cluster_metadata", 1, 1)]),
        (
            "bad sizes",
            vec![sized("a", 0, 1), sized("b", -2, 1), sized("c", 1, 0), sized("d", 1, -2)],
        ),
        ("too few brokers", vec![sized("x", 1, 4)]),
        ("too many partitions", vec![sized("x", 10_001, 1), sized("y", 1, 1)]),
        ("a gap in the assignment", vec![placed("x", &[(0, &[0]), (2, &[0])])]),
        ("a partition assigned twice", vec![placed("x", &[(0, &[0]), (0, &[1])])]),
        ("uneven assignment", vec![placed("x", &[(0, &[0]), (1, &[0, 1])])]),
        (
            "bad replicas",
            vec![placed("a", &[(0, &[])]), placed("b", &[(0, &[0, 0])]), placed("c", &[(0, &[9])])],
        ),
        ("assignment and size", vec![placed("x", &[(0, &[0])]).with_num_partitions(1)]),
        ("an unknown config", vec![configured("x", "no.such.config", Some("1"))]),
        ("a bad config", vec![configured("x", "cleanup.policy", Some("never"))]),
        ("a null config", vec![configured("x", "retention.ms", None)]),
    ]
}

pub async fn create_topics(run: &mut Run) -> Result<()> {
    let tidy = |answer: &mut CreateTopicsResponse| {
        answer.topics.sort_by_key(|topic| topic.name.clone());
        // DescribeConfigs compares the others.
        let shown = ["cleanup.policy", "retention.ms"];
        for configs in answer.topics.iter_mut().filter_map(|topic| topic.configs.as_mut()) {
            configs.retain(|config| shown.contains(&config.name.as_str()));
        }
    };
    for version in run.versions::<CreateTopicsRequest>() {
        for (case, topics) in creations(version) {
            run.ask(case, version, &CreateTopicsRequest::default().with_topics(topics), tidy)
                .await?;
        }
        let request = CreateTopicsRequest::default().with_topics(vec![sized("dry", 2, 3)]);
        run.ask("validate only", version, &request.with_validate_only(true), tidy).await?;
    }
    run.settle().await?;
    let topics = run.client.metadata(None).await?.topics;
    let mut sizes: Vec<_> = topics.iter().map(|it| (&it.name, it.partitions.len())).collect();
    sizes.sort();
    run.note::<CreateTopicsRequest>("what exists afterwards", 0, sizes);
    Ok(())
}

pub async fn create_partitions(run: &mut Run) -> Result<()> {
    run.client.create_topic_on("growing", &[&[0, 1]], &[]).await?;
    let grow = |name: &str, count, lists: Option<&[&[BrokerId]]>| {
        let list = |it: &&[_]| CreatePartitionsAssignment::default().with_broker_ids(ids(it));
        CreatePartitionsTopic::default()
            .with_name(topic_name(name))
            .with_count(count)
            .with_assignments(lists.map(|lists| lists.iter().map(list).collect()))
    };
    for version in run.versions::<CreatePartitionsRequest>() {
        let now = 1 + 2 * i32::from(version);
        let one_more = |lists| vec![grow("growing", now + 1, Some(lists))];
        for (case, topics) in [
            ("validate only", vec![grow("growing", 100, None)]),
            ("unknown", vec![grow("missing", 2, None)]),
            ("the same count", vec![grow("growing", now, None)]),
            ("a lower count", vec![grow("growing", -1, None)]),
            ("too many", vec![grow("growing", 20_000, None)]),
            ("twice", vec![grow("growing", 50, None), grow("growing", 60, None)]),
            ("too few lists", one_more(&[])),
            ("too few replicas", one_more(&[&[0]])),
            ("an unknown broker", one_more(&[&[0, 9]])),
            ("placed", one_more(&[&[1, 0]])),
            ("plain", vec![grow("growing", now + 2, None)]),
        ] {
            let request = CreatePartitionsRequest::default()
                .with_topics(topics)
                .with_timeout_ms(30_000)
                .with_validate_only(case == "validate only");
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}

pub async fn delete_topics(run: &mut Run) -> Result<()> {
    let tidy = |answer: &mut DeleteTopicsResponse| {
        answer.responses.sort_by_key(|it| (it.name.clone(), it.error_code));
    };
    let request = || DeleteTopicsRequest::default().with_timeout_ms(30_000);
    let named = |name| DeleteTopicState::default().with_name(Some(topic_name(name)));
    for version in run.versions::<DeleteTopicsRequest>() {
        run.client.create_topic_on("doomed", &[&[0]], &[]).await?;
        for (case, names) in [
            ("twice", &["doomed", "doomed"][..]),
            ("plain", &["doomed", "missing", "a b"]),
            ("again", &["doomed"]),
            ("no topics", &[]),
        ] {
            let request = match version {
                ..6 => request().with_topic_names(names.iter().map(|it| topic_name(it)).collect()),
                _ => request().with_topics(names.iter().map(|it| named(it)).collect()),
            };
            run.ask(case, version, &request, tidy).await?;
        }
        run.settle().await?;
    }
    run.client.create_topic_on("doomed", &[&[0]], &[]).await?;
    let id = run.client.metadata(Some(&["doomed"])).await?.topics[0].topic_id;
    let by_id = |id| DeleteTopicState::default().with_topic_id(id);
    for (case, topics) in [
        ("neither name nor id", vec![by_id(Uuid::nil())]),
        ("both name and id", vec![named("doomed").with_topic_id(id)]),
        ("an id twice", vec![by_id(id), by_id(id)]),
        ("by name and again by id", vec![named("doomed"), by_id(id)]),
        ("by id", vec![by_id(id), by_id(Uuid::new_v4())]),
    ] {
        run.ask(case, 6, &request().with_topics(topics), tidy).await?;
    }
    Ok(())
}
