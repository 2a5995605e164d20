//! AlterPartitionReassignments, ListPartitionReassignments, ElectLeaders and UnregisterBroker.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::topic_name;
use evenkeel_e2e::{BrokerId, eventually, kafka_error};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest as Reassign, CreateTopicsRequest, ElectLeadersRequest,
    ElectLeadersResponse, ListPartitionReassignmentsRequest as List, UnregisterBrokerRequest,
};

use super::run::{Run, as_is, ids};

type Target<'a> = Option<&'a [BrokerId]>;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

fn reassign(topic: &str, index: i32, target: Target<'_>) -> Reassign {
    let partition =
        ReassignablePartition::default().with_partition_index(index).with_replicas(target.map(ids));
    let topic = ReassignableTopic::default().with_name(topic_name(topic));
    Reassign::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

/// Sends a target for a topic's first partition, and notes what becomes of it.
async fn step(
    run: &mut Run,
    case: &str,
    version: i16,
    topic: &str,
    target: Target<'_>,
) -> Result<()> {
    run.ask(case, version, &reassign(topic, 0, target), as_is).await?;
    let listed = ListPartitionReassignmentsTopics::default()
        .with_name(topic_name(topic))
        .with_partition_indexes(vec![0, 7]);
    let case = format!("after {case} at version {version}");
    run.ask(&case, 0, &List::default().with_topics(Some(vec![listed])), as_is).await?;
    run.settle().await?;
    let partition = run.client.partition(topic, 0).await?;
    run.note::<Reassign>(&case, version, partition);
    Ok(())
}

async fn elect(
    run: &mut Run,
    case: &str,
    version: i16,
    kind: i8,
    topic: Option<&str>,
) -> Result<()> {
    let asked = topic.map(|topic| {
        vec![TopicPartitions::default().with_topic(topic_name(topic)).with_partitions(vec![0, 7])]
    });
    let request =
        ElectLeadersRequest::default().with_election_type(kind).with_topic_partitions(asked);
    let tidy = |answer: &mut ElectLeadersResponse| {
        answer.replica_election_results.sort_by_key(|result| result.topic.clone());
    };
    run.ask(case, version, &request, tidy).await
}

pub async fn with_all_up(run: &mut Run) -> Result<()> {
    for version in run.versions::<Reassign>() {
        let topic = &format!("moved{version}");
        run.client.create_topic_on(topic, &[&[0, 1, 2]], &[]).await?;
        for (case, request) in [
            ("an unknown topic", reassign("missing", 0, Some(&[0]))),
            ("an unknown partition", reassign(topic, 7, Some(&[0]))),
            ("no replicas", reassign(topic, 0, Some(&[]))),
            ("a broker twice", reassign(topic, 0, Some(&[0, 0]))),
            ("an unknown broker", reassign(topic, 0, Some(&[0, 9]))),
            ("nothing to cancel", reassign(topic, 0, None)),
            ("nothing", Reassign::default()),
        ] {
            run.ask(case, version, &request, as_is).await?;
        }
        if version > 0 {
            let request =
                reassign(topic, 0, Some(&[0])).with_allow_replication_factor_change(false);
            run.ask("a forbidden shrink", version, &request, as_is).await?;
        }
        step(run, "a new order", version, topic, Some(&[2, 1, 0])).await?;
        step(run, "a shrink", version, topic, Some(&[1, 0])).await?;
        run.ask("a shrink that drops the leader", version, &reassign(topic, 0, Some(&[1])), as_is)
            .await?;
        let shrunk = run.client.wait_for(topic, 0, "it shrinks", |it| it.replicas == [1]).await?;
        run.note::<Reassign>("after the leader was dropped", version, shrunk);
    }

    run.client.create_topic_on("elected", &[&[0, 1]], &[]).await?;
    for version in run.versions::<ElectLeadersRequest>() {
        for (case, topic) in [("preferred", Some("elected")), ("all preferred", None)] {
            let leader = run.client.leader("elected", 0).await?;
            run.client.reassign("elected", 0, &[1 - leader, leader]).await?;
            elect(run, case, version, PREFERRED, topic).await?;
            run.settle().await?;
            let partition = run.client.partition("elected", 0).await?;
            run.note::<ElectLeadersRequest>(&format!("after {case}"), version, partition);
        }
        elect(run, "not needed", version, PREFERRED, Some("elected")).await?;
        elect(run, "an unknown topic", version, PREFERRED, Some("missing")).await?;
        if version > 0 {
            elect(run, "unclean, not needed", version, UNCLEAN, Some("elected")).await?;
            elect(run, "an unknown type", version, 9, Some("elected")).await?;
        }
    }
    Ok(())
}

/// A move to a broker that is down stays in progress, and so can be looked at.
pub async fn with_one_down(run: &mut Run) -> Result<()> {
    run.client.create_topic_on("orphaned", &[&[2, 0]], &[]).await?;
    run.cluster.stop(2).await?;
    eventually("broker 2 is fenced", async || {
        ensure!(!run.client.brokers().await?.contains_key(&2), "it is still listed");
        Ok(())
    })
    .await?;
    elect(run, "preferred, but down", 2, PREFERRED, Some("orphaned")).await?;
    elect(run, "unclean, but all down", 2, UNCLEAN, Some("shown-alone")).await?;
    step(run, "a shrink to a dead replica", 0, "orphaned", Some(&[2])).await?;
    step(run, "cancelling that shrink", 0, "orphaned", None).await?;

    for version in run.versions::<Reassign>() {
        let topic = &format!("stuck{version}");
        run.client.create_topic_on(topic, &[&[1, 0]], &[]).await?;
        step(run, "a start", version, topic, Some(&[2, 0])).await?;
        step(run, "the same target", version, topic, Some(&[2, 0])).await?;
        run.ask(&format!("everything, at version {version}"), 0, &List::default(), as_is).await?;
        step(run, "another target", version, topic, Some(&[1, 2])).await?;
        step(run, "a target of all replicas", version, topic, Some(&[2, 0, 1])).await?;
        step(run, "a cancel", version, topic, None).await?;
    }
    run.client.create_topic_on("regretted", &[&[1, 0]], &[]).await?;
    run.client.reassign("regretted", 0, &[2, 0]).await?;
    run.client.reassign("regretted", 0, &[1, 0]).await?;
    let moving = run.client.reassignments().await?;
    run.note::<Reassign>("back to the old replicas", 0, moving);

    let on_dead = run.client.create_topic_on("x", &[&[2]], &[]).await;
    run.note::<CreateTopicsRequest>("only on a dead broker", 0, kafka_error(&on_dead));
    Ok(())
}

pub async fn cordon_and_unregister(run: &mut Run) -> Result<()> {
    run.client.create_topic_on("guarded", &[&[0, 1]], &[]).await?;
    run.client.set_broker_configs(Some(1), &[("cordoned.log.dirs", "*")]).await?;
    // Kafka's controller hears of it only with the broker's next heartbeat.
    let refusal =
        eventually("a cordoned broker is refused, even where it is a replica", async || {
            let moved = run.client.reassign("guarded", 0, &[1, 0]).await;
            ensure!(moved.is_err(), "it was accepted");
            Ok(kafka_error(&moved))
        });
    let refusal = refusal.await?;
    run.note::<Reassign>("a cordoned broker", 0, refusal);
    let too_wide = run.client.create_topic("x", 1, 3, &[]).await;
    run.note::<CreateTopicsRequest>("too few uncordoned brokers", 0, kafka_error(&too_wide));

    for version in run.versions::<UnregisterBrokerRequest>() {
        for (case, id) in [("unknown", 9), ("plain", 2), ("again", 2)] {
            let request = UnregisterBrokerRequest::default().with_broker_id(id.into());
            run.ask(case, version, &request, as_is).await?;
        }
    }
    super::describe::all(run, "one gone").await
}
