//! Followers, the ISR and the high watermark, on real processes.

use std::cell::Cell;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{encode_batch, fetch_from, produce_to, record};
use evenkeel_e2e::{BrokerId, Client, Cluster, eventually, kafka_error, values};
use kafka_protocol::ResponseError;
use kafka_protocol::records::Record;

/// Any two can be stopped without harm to the quorum.
async fn five_brokers(settings: &[(&str, &str)]) -> Result<Cluster> {
    let builder =
        settings.iter().fold(Cluster::evenkeel(5), |builder, (key, value)| builder.set(key, value));
    builder.start().await
}

/// Silence then fences nobody, so a paused follower is only a slow one.
const NO_FENCING: (&str, &str) = ("broker.session.timeout.ms", "600000");

fn segment(cluster: &Cluster, broker: BrokerId, topic: &str) -> Result<Vec<u8>> {
    Ok(fs::read(cluster.broker(broker).first_segment(topic))?)
}

async fn wait_for_same_logs(cluster: &Cluster, topic: &str, brokers: &[BrokerId]) -> Result<()> {
    eventually("the replicas hold the same bytes", async || {
        let logs =
            brokers.iter().map(|&id| segment(cluster, id, topic)).collect::<Result<Vec<_>>>()?;
        ensure!(logs.iter().all(|log| *log == logs[0]));
        Ok(())
    })
    .await
}

async fn write_acks_1(client: &Client, broker: BrokerId, value: &str) -> Result<i64> {
    produce_to(&mut client.connect_to(broker).await?, "orders", 0, 1, encode_batch([record(value)]))
        .await
}

#[tokio::test]
async fn consumers_see_only_what_the_whole_isr_holds() -> Result<()> {
    let mut cluster = five_brokers(&[NO_FENCING]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 4]], &[]).await?;
    client.produce("orders", 0, &["committed"]).await?;
    cluster.pause(4)?;
    assert_eq!(write_acks_1(&client, 0, "pending").await?, 1);
    assert_eq!(write_acks_1(&client, 0, "pending").await?, 2);

    let mut leader = client.connect_to(0).await?;
    for offset in [1, 2, 3] {
        let data = fetch_from(&mut leader, "orders", 0, offset).await?;
        assert_eq!((data.high_watermark, data.records.map(|bytes| bytes.len())), (1, Some(0)));
    }
    cluster.resume(4)?;
    client.produce("orders", 0, &["last"]).await?;
    assert_eq!(
        values(&client.read_all("orders", 0).await?),
        ["committed", "pending", "pending", "last"]
    );
    Ok(())
}

#[tokio::test]
async fn a_lagging_follower_leaves_the_isr_and_returns_and_min_insync_replicas_holds() -> Result<()>
{
    let mut cluster = five_brokers(&[NO_FENCING, ("replica.lag.time.max.ms", "2000")]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 4]], &[("min.insync.replicas", "2")]).await?;
    let mut leader = client.connect_to(0).await?;
    cluster.pause(4)?;

    let waited = produce_to(&mut leader, "orders", 0, -1, encode_batch([record("unsure")])).await;
    assert_eq!(kafka_error(&waited), Some(ResponseError::NotEnoughReplicasAfterAppend));
    let refused = produce_to(&mut leader, "orders", 0, -1, encode_batch([record("refused")])).await;
    assert_eq!(kafka_error(&refused), Some(ResponseError::NotEnoughReplicas));

    cluster.resume(4)?;
    client.wait_until_in_sync("orders").await?;
    client.produce("orders", 0, &["sure"]).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["unsure", "sure"]);
    Ok(())
}

#[tokio::test]
async fn a_returning_leader_cuts_off_what_diverges_and_catches_up() -> Result<()> {
    let mut cluster = five_brokers(&[]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[3, 4]], &[("min.insync.replicas", "2")]).await?;
    client.produce("orders", 0, &["shared"]).await?;
    cluster.stop(4).await?;
    write_acks_1(&client, 3, "never committed").await?;
    cluster.kill(3)?;

    cluster.start(4).await?;
    client.wait_for("orders", 0, "the eligible replica leads", |p| p.leader == Some(4)).await?;
    eventually("it takes a write", async || write_acks_1(&client, 4, "in its place").await).await?;
    cluster.start(3).await?;
    client.wait_until_in_sync("orders").await?;
    wait_for_same_logs(&cluster, "orders", &[3, 4]).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["shared", "in its place"]);
    assert_eq!(cluster.metric(3, "evenkeel_lost_records_total").await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn a_retry_is_no_duplicate_after_a_failover_a_restart_or_a_move() -> Result<()> {
    let mut cluster = five_brokers(&[]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    let batch = |sequence| {
        encode_batch([Record {
            producer_id: 7,
            producer_epoch: 0,
            sequence,
            ..record(format!("{sequence}"))
        }])
    };
    // Like a producer: it sends the last batch again, then a new one, and retries what fails.
    let resume_at = async |sequence: i32| -> Result<()> {
        for sequence in (sequence - 1).max(0)..=sequence {
            let send = async || {
                produce_to(
                    &mut client.leader_connection("orders", 0).await?,
                    "orders",
                    0,
                    -1,
                    batch(sequence),
                )
                .await
            };
            assert_eq!(eventually("the write is taken", send).await?, i64::from(sequence));
        }
        Ok(())
    };
    resume_at(0).await?;
    cluster.kill(0)?;
    resume_at(1).await?;
    cluster.kill_all()?;
    cluster.start_all().await?;
    resume_at(2).await?;
    client.reassign("orders", 0, &[3, 4]).await?;
    client.wait_for("orders", 0, "the move ends", |p| p.replicas == [3, 4]).await?;
    resume_at(3).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["0", "1", "2", "3"]);
    Ok(())
}

#[tokio::test]
async fn a_move_copies_every_byte_and_deletes_the_old_replica() -> Result<()> {
    let cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1]], &[]).await?;
    for _ in 0..12 {
        client.produce("orders", 0, &[vec![b'x'; 500_000]]).await?;
    }
    client.reassign("orders", 0, &[2, 1]).await?;
    client.wait_for("orders", 0, "the move ends", |p| p.replicas == [2, 1]).await?;
    wait_for_same_logs(&cluster, "orders", &[1, 2]).await?;
    eventually("the old replica is gone", async || {
        ensure!(!cluster.broker(0).data_dir.join("orders-0").exists());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_throttle_on_either_side_holds_a_move_back_but_no_in_sync_follower() -> Result<()> {
    let cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    for side in ["leader", "follower"] {
        let (listed, rate) = (
            format!("{side}.replication.throttled.replicas"),
            format!("{side}.replication.throttled.rate"),
        );
        client.create_topic_on(side, &[&[0, 1]], &[(&listed, "*")]).await?;
        client.set_broker_configs(None, &[(&rate, "1")]).await?;
        // At one byte a second, these would never be acknowledged.
        for _ in 0..10 {
            client.produce(side, 0, &[vec![b'x'; 100_000]]).await?;
        }
        let began = Instant::now();
        client.reassign(side, 0, &[0, 2]).await?;
        eventually("a first batch is copied", async || segment(&cluster, 2, side)).await?;
        client.produce(side, 0, &["during the move"]).await?;
        assert!(segment(&cluster, 2, side)?.len() < 200_000);

        client.set_broker_configs(None, &[(&rate, "1000000")]).await?;
        client.wait_for(side, 0, "the move ends", |p| p.replicas == [0, 2]).await?;
        assert!(
            began.elapsed() > Duration::from_millis(800),
            "a megabyte took {:?}",
            began.elapsed()
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_moves_throttle_does_not_hold_back_an_old_replica_that_restarts() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    let listed = [("leader.replication.throttled.replicas", "*")];
    client.create_topic_on("orders", &[&[0, 1]], &listed).await?;
    client.set_broker_configs(None, &[("leader.replication.throttled.rate", "1")]).await?;
    for _ in 0..10 {
        client.produce("orders", 0, &[vec![b'x'; 100_000]]).await?;
    }
    client.reassign("orders", 0, &[0, 1, 2]).await?;
    eventually("a first batch is copied", async || segment(&cluster, 2, "orders")).await?;

    cluster.stop(1).await?;
    client.wait_for("orders", 0, "broker 1 leaves the ISR", |p| p.isr == [0]).await?;
    client.produce("orders", 0, &["while it was down"]).await?;
    cluster.start(1).await?;
    client.wait_for("orders", 0, "only broker 1 catches up", |p| p.isr == [0, 1]).await?;
    Ok(())
}

#[tokio::test]
async fn committed_records_can_be_read_after_a_restart_that_leaves_the_isr_too_small() -> Result<()>
{
    let mut cluster = five_brokers(&[]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[3, 4]], &[("min.insync.replicas", "2")]).await?;
    client.produce("orders", 0, &["committed"]).await?;
    cluster.stop(4).await?;
    cluster.restart(3).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["committed"]);
    Ok(())
}

#[tokio::test]
async fn a_broker_that_missed_a_topics_deletion_serves_none_of_its_records() -> Result<()> {
    let mut cluster = five_brokers(&[]).await?;
    let client = cluster.client();
    for topic in ["orders", "gone"] {
        client.create_topic_on(topic, &[&[4]], &[]).await?;
        client.produce(topic, 0, &["old"]).await?;
    }
    cluster.stop(4).await?;
    client.delete_topic("orders").await?;
    client.delete_topic("gone").await?;
    client.create_topic_on("orders", &[&[0]], &[]).await?;
    client.produce("orders", 0, &["new"]).await?;
    client.reassign("orders", 0, &[4]).await?;

    cluster.start(4).await?;
    client.wait_for("orders", 0, "the move ends", |p| p.replicas == [4]).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["new"]);
    assert!(!cluster.broker(4).data_dir.join("gone-0").exists());
    Ok(())
}

#[tokio::test]
async fn a_replica_whose_folder_was_removed_does_not_lead_its_partition_into_a_loss() -> Result<()>
{
    let mut cluster = five_brokers(&[]).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[3, 4]], &[("min.insync.replicas", "2")]).await?;
    client.produce("orders", 0, &["committed"]).await?;
    cluster.stop(4).await?;
    cluster.stop(3).await?;
    fs::remove_dir_all(cluster.broker(3).data_dir.join("orders-0"))?;

    cluster.start(3).await?;
    cluster.start(4).await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["committed"]);
    Ok(())
}

#[tokio::test]
async fn sigterm_of_each_leader_in_turn_loses_nothing_even_at_acks_1() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    let done = Cell::new(false);
    let restart_leaders = async {
        for _ in 0..3 {
            let leader =
                client.wait_until_in_sync("orders").await?[0].leader.context("a leader")?;
            cluster.restart(leader).await?;
        }
        done.set(true);
        Ok(())
    };
    let write_without_pause = async {
        let mut acknowledged = Vec::new();
        while !done.get() {
            let connect = async || client.leader_connection("orders", 0).await;
            let mut leader = eventually("there is a leader", connect).await?;
            while !done.get() {
                let value = acknowledged.len().to_string();
                match produce_to(&mut leader, "orders", 0, 1, encode_batch([record(&value)])).await
                {
                    Ok(offset) => acknowledged.push((offset as usize, value)),
                    Err(_) => break,
                }
            }
        }
        anyhow::Ok(acknowledged)
    };
    let ((), acknowledged) = tokio::try_join!(restart_leaders, write_without_pause)?;
    client.produce("orders", 0, &["the end"]).await?;
    let stored = values(&client.read_all("orders", 0).await?);
    assert!(!acknowledged.is_empty());
    for (offset, value) in acknowledged {
        assert_eq!(stored.get(offset), Some(&value), "at offset {offset}");
    }
    Ok(())
}

#[tokio::test]
async fn without_an_operator_the_brokers_give_leadership_back_themselves() -> Result<()> {
    let mut cluster = five_brokers(&[("leader.imbalance.check.interval.seconds", "1")]).await?;
    let client = cluster.client();
    client.create_topic("orders", 5, 3, &[]).await?;
    cluster.stop(4).await?;
    let stand_in = client.wait_for("orders", 4, "broker 0 leads", |p| p.leader == Some(0)).await?;
    assert_eq!(stand_in.replicas, [4, 0, 1]);
    cluster.start(4).await?;
    client.wait_for("orders", 4, "broker 4 leads again", |p| p.leader == Some(4)).await?;
    Ok(())
}
