//! Stock consumers with `group.protocol=consumer`, whose partitions the broker assigns.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evenkeel_e2e::StockClient::{Confluent, FranzGo, Java};
use evenkeel_e2e::{Flavor, eventually, kafka_tool};

use crate::members::{GROUP, Group, TOPIC, reports};

const CONSUMER: &str = "group.protocol=consumer";

#[tokio::test]
async fn three_clients_hand_partitions_over_while_their_coordinator_dies() -> Result<()> {
    let mut group = Group::start(3).await?;
    group.add(Java, TOPIC, &[CONSUMER])?;
    group.settle(&[10]).await?;
    for stock in [Confluent, FranzGo, Confluent, FranzGo] {
        group.add(stock, TOPIC, &[CONSUMER])?;
    }
    let before = group.settle(&[2; 5]).await?;
    let kept = |(_, owned): &(u64, _)| before[0].is_subset(owned);
    assert!(reports(&group.members[0]).iter().skip_while(|it| it.1.is_empty()).all(kept));

    group.client.wait_until_in_sync("__consumer_offsets").await?;
    group.cluster.kill(group.client.coordinator(GROUP).await?)?;
    group.stop(4).await?;
    group.kill(3).await?;
    let after = group.settle(&[3, 3, 4]).await?;
    assert!(before.iter().zip(after).all(|(before, after)| before.is_subset(&after)));
    group.check_single_owners()
}

#[tokio::test]
async fn regular_expressions_take_in_a_new_topic() -> Result<()> {
    let mut group = Group::start(1).await?;
    for stock in [Java, Confluent, FranzGo] {
        group.add(stock, "^ord.*", &[CONSUMER])?;
    }
    group.settle(&[3, 3, 4]).await?;
    group.client.create_topic("stock", 1, 1, &[]).await?;
    group.client.create_topic("orders-late", 2, 1, &[]).await?;
    group.settle(&[4, 4, 4]).await?;
    group.check_single_owners()
}

#[tokio::test]
async fn static_consumers_get_their_ranges_back() -> Result<()> {
    let mut group = Group::start(1).await?;
    let settings = |instance| [CONSUMER, "group.remote.assignor=range", instance];
    let members = [
        (Java, "group.instance.id=a"),
        (Confluent, "group.instance.id=b"),
        (FranzGo, "group.instance.id=c"),
    ];
    for (stock, instance) in members {
        group.add(stock, TOPIC, &settings(instance))?;
    }
    let mut expected = group.settle(&[3, 3, 4]).await?;
    assert!(expected[0].iter().cloned().eq((0..4).map(|index| format!("{TOPIC}-{index}"))));

    for (stock, instance) in members {
        group.stop(0).await?;
        let heard = |group: &Group| [0, 1].map(|other| reports(&group.members[other]).len());
        let before = heard(&group);
        group.add(stock, TOPIC, &settings(instance))?;
        expected.rotate_left(1);
        assert_eq!(group.settle(&[3, 3, 4]).await?, expected);
        for other in [0, 1] {
            let since = &reports(&group.members[other])[before[other]..];
            assert!(since.iter().all(|it| it.1 == expected[other]), "{stock:?} caused {since:?}");
        }
    }
    group.check_single_owners()
}

#[tokio::test]
async fn a_classic_group_is_upgraded_one_member_at_a_time() -> Result<()> {
    let mut group = Group::start(3).await?;
    let classic = ["heartbeat.interval.ms=200", "partition.assignment.strategy=cooperative-sticky"];
    // The first to join assigns. librdkafka adds data to its assignments, which Kafka won't upgrade.
    let mut members = [(Confluent, &classic[..]), (FranzGo, &classic[..1])];
    if group.cluster.flavor() != Flavor::Evenkeel {
        members.reverse();
    }
    for ((stock, settings), counts) in members.into_iter().zip([&[10][..], &[5, 5]]) {
        group.add(stock, TOPIC, settings)?;
        group.settle(counts).await?;
    }

    group.add(Java, TOPIC, &[CONSUMER])?;
    group.settle(&[3, 3, 4]).await?;
    group.client.wait_until_in_sync("__consumer_offsets").await?;
    let coordinator = group.client.coordinator(GROUP).await?;
    group.cluster.kill(coordinator)?;
    group.cluster.start(coordinator).await?;
    group.client.wait_until_in_sync("__consumer_offsets").await?;
    group.stop(0).await?;
    group.settle(&[5, 5]).await?;
    group.add(Confluent, TOPIC, &[CONSUMER])?;
    group.stop(0).await?;
    group.settle(&[5, 5]).await?;
    group.check_single_owners()?;

    let bootstrap = group.cluster.bootstrap();
    let args = ["--bootstrap-server", &bootstrap, "--describe", "--state", "--group", GROUP];
    let state = kafka_tool("consumer.group.ConsumerGroupCommand", &args).await?;
    assert!(state.contains("uniform"), "{state}");
    if group.cluster.flavor() == Flavor::Evenkeel {
        kafkas_decoder_reads_the_log(&group).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_group_that_is_rolled_back_assigns_as_its_classic_members_choose() -> Result<()> {
    let mut group = Group::start(1).await?;
    let classic = ["heartbeat.interval.ms=200", "partition.assignment.strategy=roundrobin"];
    group.add(Confluent, TOPIC, &[CONSUMER])?;
    group.settle(&[10]).await?;
    group.add(Confluent, TOPIC, &classic)?;
    group.add(Confluent, TOPIC, &classic)?;
    group.settle(&[3, 3, 4]).await?;
    group.stop(0).await?;
    let evens = BTreeSet::from_iter([0, 2, 4, 6, 8].map(|index| format!("{TOPIC}-{index}")));
    eventually("the members take turns", async || {
        let owned = group.settle(&[5, 5]).await?;
        ensure!(owned.contains(&evens), "{owned:?}");
        Ok(())
    })
    .await?;
    group.check_single_owners()
}

async fn kafkas_decoder_reads_the_log(group: &Group) -> Result<()> {
    let segment = group.cluster.broker(0).first_segment("__consumer_offsets").display().to_string();
    let dump = kafka_tool("DumpLogSegments", &["--offsets-decoder", "--files", &segment]).await?;
    let fields = [
        r#""name":"cooperative-sticky""#,
        r#""subscribedTopicNames":["orders"]"#,
        r#""assignmentEpoch":"#,
        r#""topicPartitions":[{"#,
        r#""partitionsPendingRevocation":[{"#,
    ];
    for wanted in fields {
        assert!(dump.contains(wanted), "{wanted} is not in {dump}");
    }
    assert!(!dump.contains("Error"), "{dump}");
    Ok(())
}
