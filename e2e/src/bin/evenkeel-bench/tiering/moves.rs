//! A partition on two brokers gets a third replica, while a producer writes to it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, PATIENCE, eventually};
use tokio::time::sleep;

use super::with_directory;
use crate::figures::{MEBIBYTE, Spread, digits, print_heading};
use crate::load::{Length, Load, Pace};
use crate::usage::settle_disk;

const BEFORE: [i32; 2] = [0, 1];
const AFTER: [i32; 3] = [0, 1, 2];
const LOAD: Load = Load { partitions: 1, ..Load::new(Pace::PerSecond(2000)) };
/// How long the producer writes before each move, so that there is a tail.
const TAIL: Duration = Duration::from_secs(5);
const COPIED: &str = "evenkeel_replicated_bytes_total";

pub async fn measure(mebibytes: f64, rounds: u16) -> Result<()> {
    print_heading(&["Move", "Until in sync", "Copied"]);
    let mut medians = Vec::new();
    for size in [mebibytes / 10.0, mebibytes] {
        let store = tempfile::tempdir()?;
        let cluster = with_directory(Cluster::evenkeel(3), &store).start().await?;
        fill(&cluster, size).await?;
        let (mut times, mut copies) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            let (seconds, copied) =
                time_move(&cluster, async || cluster.metric(2, COPIED).await).await?;
            times.push(seconds);
            copies.push(copied / MEBIBYTE);
        }
        let (time, copied) = (Spread::of(times), Spread::of(copies).show("MiB"));
        println!("| Evenkeel, tiered, {size:.0} MiB | {} | {copied} |", time.show("s"));
        medians.push(time.median);
    }
    let sized_by_the_kernel = ["socket.send", "socket.receive", "replica.socket.receive"];
    let kafka = sized_by_the_kernel.iter().fold(Cluster::apache_kafka(3), |builder, name| {
        builder.set(&format!("{name}.buffer.bytes"), -1)
    });
    let kafka = kafka.full_speed().start().await?;
    fill(&kafka, mebibytes).await?;
    let (seconds, _) = time_move(&kafka, async || Ok(0.0)).await?;
    println!("| Apache Kafka, untiered, {mebibytes:.0} MiB | {} s | all |", digits(seconds));
    let [growth, gain] = [medians[1] / medians[0], seconds / medians[1]].map(digits);
    println!(
        "\nTen times the size takes {growth} times as long. Apache Kafka takes {gain} times as long."
    );
    Ok(())
}

async fn fill(cluster: &Cluster, mebibytes: f64) -> Result<()> {
    cluster.client().create_topic_on("moved", &[&BEFORE], &[]).await?;
    let load = Load { partitions: 1, record_bytes: 16 << 10, ..Load::new(Pace::FlatOut) };
    load.write(cluster, "moved", Length::Bytes(mebibytes * MEBIBYTE)).await?;
    settle_disk().await
}

/// The seconds until the new replica is in sync, and how much `copied` has grown. Then it goes again.
async fn time_move(cluster: &Cluster, copied: impl AsyncFn() -> Result<f64>) -> Result<(f64, f64)> {
    let (client, writing) = (cluster.client(), LOAD.start(cluster, "moved").await?);
    sleep(TAIL).await;
    let (before, began) = (copied().await?, Instant::now());
    client.reassign("moved", 0, &AFTER).await?;
    while client.partition("moved", 0).await?.isr != AFTER {
        ensure!(began.elapsed() < 4 * PATIENCE, "the move has not ended");
        sleep(Duration::from_millis(5)).await;
    }
    let figures = (began.elapsed().as_secs_f64(), copied().await? - before);
    LOAD.verify(cluster, "moved", &writing.stop().await?).await?;
    client.reassign("moved", 0, &BEFORE).await?;
    eventually("the replica is gone", async || {
        ensure!(!cluster.broker(2).data_dir.join("moved-0").exists());
        Ok(())
    })
    .await?;
    Ok(figures)
}
