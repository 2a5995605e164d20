//! A plan moves the groups' offsets. That topic can't be deleted, so it gets a cluster of its own.

use anyhow::{Result, ensure};
use evenkeel_e2e::StockClient::{Confluent, FranzGo};
use evenkeel_e2e::{Client, Cluster, Entry, Process, Signal, Writer, eventually};

use crate::rig::Rig;

/// Waits until `group` has committed more than `floor` of `topic`, and panics if it is told less.
async fn commits_beyond(client: &Client, group: &str, topic: &str, floor: i64) -> Result<i64> {
    eventually("the group commits more", async || {
        let offset = client.committed_offsets(group, topic).await?[0];
        assert!(offset >= floor, "the commit of {floor} went back to {offset}");
        ensure!(offset > floor, "it is still at {offset}");
        Ok(offset)
    })
    .await
}

#[tokio::test]
async fn no_commit_is_lost_while_a_plan_moves_the_offsets_of_a_running_group() -> Result<()> {
    let builder = Cluster::evenkeel(5)
        .set("auto.leader.rebalance.enable", false)
        .set("offsets.topic.num.partitions", 1)
        .set("group.initial.rebalance.delay.ms", 0);
    let mut rig = Rig::new(builder.start().await?);
    let (client, bootstrap) = (rig.client.clone(), rig.cluster.bootstrap());
    rig.topic("orders", &[&[0, 1, 2]], &[]).await?;
    rig.topic("archive", &[&[0, 1, 2]], &[]).await?;

    // A running group would soon write over a lost commit. One that has left can't.
    rig.write("archive", 0, b"only").await?;
    let mut retired = Process::start(Confluent.consume(&bootstrap, "archive", "retired")?)?;
    let last_commit = commits_beyond(&client, "retired", "archive", -1).await?;
    retired.signal(Signal::TERM)?;
    retired.wait().await?;

    let writer = Writer::start(FranzGo.produce(&bootstrap, "orders", "none")?, "w", 200, 0)?;
    let consumer = Process::start(Confluent.consume(&bootstrap, "orders", "shop")?)?;
    let mut committed = commits_beyond(&client, "shop", "orders", -1).await?;
    // Each broker is left out once, so no copy from before the plan remains.
    for target in [[3, 4, 0], [1, 2, 4], [0, 3, 1]] {
        rig.place("__consumer_offsets", 0, &target);
        rig.run_until_ready().await?;
        committed = commits_beyond(&client, "shop", "orders", committed).await?;
        let kept = eventually("the coordinator answers", async || {
            client.committed_offsets("retired", "archive").await
        })
        .await?;
        assert_eq!(kept, [last_commit], "on {target:?}");
    }

    let written = writer.finish().await?.len();
    eventually("the group reads and commits all", async || {
        let committed = client.committed_offsets("shop", "orders").await?;
        ensure!(committed == [written as i64], "{committed:?} of {written}\n{}", consumer.stderr());
        let read = Entry::parse_all(&consumer.stdout())?.len();
        assert!(read <= written, "{read} of {written} were read, so some twice");
        ensure!(read == written, "{read} of {written} were read");
        Ok(())
    })
    .await
}
