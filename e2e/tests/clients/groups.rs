//! Stock consumers share a topic in the classic protocol.

use anyhow::{Result, ensure};
use evenkeel_e2e::StockClient::{self, Confluent, FranzGo};
use evenkeel_e2e::{Entry, Process, Signal, Writer, eventually};

use crate::members::{GROUP, Group, TOPIC, reports};

const OFFSETS: &str = "__consumer_offsets";
const QUICK: &str = "heartbeat.interval.ms=200";

async fn five_share_ten_and_one_dies(stock: StockClient, strategy: &str) -> Result<()> {
    let mut group = Group::start(1).await?;
    let strategy = format!("partition.assignment.strategy={strategy}");
    for _ in 0..5 {
        group.add(stock, TOPIC, &[&strategy, QUICK, "session.timeout.ms=6000"])?;
    }
    group.settle(&[2; 5]).await?;
    group.kill(0).await?;
    group.settle(&[2, 2, 3, 3]).await?;
    group.check_single_owners()
}

#[tokio::test]
async fn range_gives_five_consumers_two_each_and_hands_on_a_dead_ones() -> Result<()> {
    five_share_ten_and_one_dies(Confluent, "range").await
}

#[tokio::test]
async fn so_does_round_robin() -> Result<()> {
    five_share_ten_and_one_dies(Confluent, "roundrobin").await
}

#[tokio::test]
async fn so_does_sticky() -> Result<()> {
    five_share_ten_and_one_dies(FranzGo, "sticky").await
}

#[tokio::test]
async fn so_does_cooperative_sticky() -> Result<()> {
    five_share_ten_and_one_dies(Confluent, "cooperative-sticky").await
}

#[tokio::test]
async fn a_static_consumer_restarts_without_disturbing_the_others() -> Result<()> {
    let mut group = Group::start(1).await?;
    group.add(Confluent, TOPIC, &[QUICK, "group.instance.id=a"])?;
    group.add(Confluent, TOPIC, &[QUICK, "group.instance.id=b"])?;
    let before = group.settle(&[5, 5]).await?;
    let changes = reports(&group.members[0]).len();

    group.stop(1).await?;
    group.add(Confluent, TOPIC, &[QUICK, "group.instance.id=b"])?;
    assert_eq!(group.settle(&[5, 5]).await?, before);
    assert_eq!(reports(&group.members[0]).len(), changes);
    Ok(())
}

#[tokio::test]
async fn a_consumer_that_stops_polling_loses_its_partitions() -> Result<()> {
    let mut group = Group::start(1).await?;
    let settings = [QUICK, "session.timeout.ms=6000", "max.poll.interval.ms=6000"];
    group.add(Confluent, TOPIC, &settings)?;
    group.add(Confluent, TOPIC, &settings)?;
    group.settle(&[5, 5]).await?;

    let mut stuck = group.members.remove(0);
    stuck.signal(Signal::USR1)?;
    group.settle(&[10]).await?;
    assert_eq!(stuck.exit_status(), None);
    Ok(())
}

#[tokio::test]
async fn a_group_reads_on_undisturbed_while_its_offsets_move() -> Result<()> {
    let mut group = Group::start(3).await?;
    let added = group.cluster.add_broker().await?;
    let (client, bootstrap) = (&group.client, group.cluster.bootstrap());
    let mut writer = Writer::start(FranzGo.produce(&bootstrap, TOPIC, "none")?, "w", 200, 0)?;
    let consumer = Process::start(Confluent.consume(&bootstrap, TOPIC, GROUP)?)?;

    let mut committed = 0;
    for target in [[added, 1, 2], [0, 1, 2], [added, 1, 2]] {
        writer.wait_for_progress(10).await?;
        committed = eventually("the group commits more", async || {
            let sum: i64 = client.committed_offsets(GROUP, TOPIC).await?.iter().sum();
            assert!(sum >= committed || committed == 0, "{committed} went back to {sum}");
            ensure!(sum > committed);
            Ok(sum)
        })
        .await?;
        client.reassign(OFFSETS, 0, &target).await?;
        client.wait_for(OFFSETS, 0, "the move ends", |it| it.replicas == target).await?;
        // It may lead already.
        client.elect_preferred(OFFSETS, 0).await.ok();
        client.wait_for(OFFSETS, 0, "the first leads", |it| it.leader == Some(target[0])).await?;
    }
    let written = writer.finish().await?.len();
    eventually("the group commits the end of the topic", async || {
        let committed = client.committed_offsets(GROUP, TOPIC).await?;
        ensure!(committed == client.end_offsets(TOPIC).await?, "{}", consumer.stderr());
        // Another of its threads may commit a record before it is printed.
        ensure!(Entry::parse_all(&consumer.stdout())?.len() >= written, "it is still printing");
        Ok(())
    })
    .await?;
    assert_eq!(Entry::parse_all(&consumer.stdout())?.len(), written, "none is read twice");
    Ok(())
}
