//! Turns at moving: partition 0 of a topic is on brokers 0 and 1, and broker 2 is to get it too.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::{Client, PATIENCE};
use tokio::time::sleep;

use super::machine::Machine;
use super::side::Side;
use super::table::Target::{AtLeast, Over, Under};
use super::table::Turn;
use crate::figures::MEBIBYTE;
use crate::load::{Length, Load, Pace};
use crate::usage::settle_disk;

const BEFORE: [i32; 2] = [0, 1];
const AFTER: [i32; 3] = [0, 1, 2];
const THROTTLE_MIB: f64 = 50.0;

pub async fn unthrottled(side: &mut Side, mebibytes: u32, machine: &Machine) -> Result<Turn> {
    let (topic, client) = (filled(side, mebibytes).await?, side.cluster.client());
    let raw_speed = machine.raw_copy_now()?;
    let began = Instant::now();
    client.reassign(&topic, 0, &AFTER).await?;
    while client.partition(&topic, 0).await?.isr != AFTER {
        ensure!(began.elapsed() < 2 * PATIENCE, "the move has not ended");
        sleep(Duration::from_millis(20)).await;
    }
    // Evenkeel has done this already.
    segments(side, 2, &topic)?.iter().try_for_each(fs::File::sync_data)?;
    let speed = f64::from(mebibytes) / began.elapsed().as_secs_f64();
    let (source, copy) = (log_bytes(side, 0, &topic)?, log_bytes(side, 2, &topic)?);
    ensure!(copy == source, "the new replica has {copy} bytes of {source}");
    take_back(side, &topic).await?;

    let name = format!("Move of {mebibytes} MiB, until it is durable");
    let share = 100.0 * speed / raw_speed;
    Ok(Turn::default().figure(&name, speed, "MiB/s", AtLeast(1.3)).figure(
        &format!("{name}, against the raw copy"),
        share,
        "%",
        Over(85.0),
    ))
}

/// The producer writes to every partition, the moving one too.
pub async fn throttled(side: &mut Side, mebibytes: u32, seconds: f64, rate: u32) -> Result<Turn> {
    let (topic, client) = (filled(side, mebibytes).await?, side.cluster.client());
    // A small partition is moved more slowly, so that the move outlasts the writing.
    let throttle = THROTTLE_MIB.min(f64::from(mebibytes) / (10.0 * seconds));
    set_throttle(&client, &topic, throttle).await?;
    let load = Load::new(Pace::PerSecond(rate));
    let (calm, _) = load.write(&side.cluster, &topic, Length::Seconds(seconds)).await?;
    client.reassign(&topic, 0, &AFTER).await?;
    let (moving, _) = load.write(&side.cluster, &topic, Length::Seconds(seconds)).await?;
    ensure!(client.partition(&topic, 0).await?.isr == BEFORE, "the move ended too soon");
    ensure!(log_bytes(side, 2, &topic)? > 0, "the move never began");
    client.cancel_reassignment(&topic, 0).await?;
    side.wait_until_gone(&format!("{topic}-0"), &[2]).await?;
    load.verify(&side.cluster, &topic, &calm).await?;
    load.verify(&side.cluster, &topic, &moving).await?;

    let name = format!("p99 during a move at {throttle:.0} MiB/s, against none");
    Ok(Turn::default().figure(&name, moving.p99_ms / calm.p99_ms, "times", Under(2.0)))
}

async fn filled(side: &mut Side, mebibytes: u32) -> Result<String> {
    if let Some(topic) = &side.filled {
        return Ok(topic.clone());
    }
    let (topic, client) = (side.new_topic_name(), side.cluster.client());
    let replicas = [&AFTER[..], &[1, 2, 0], &[2, 0, 1], &[0, 2, 1], &[1, 0, 2], &[2, 1, 0]];
    client.create_topic_on(&topic, &replicas, &[]).await?;
    take_back(side, &topic).await?;
    let load = Load { partitions: 1, record_bytes: 16 << 10, ..Load::new(Pace::FlatOut) };
    let length = Length::Bytes(f64::from(mebibytes) * MEBIBYTE);
    let (written, _) = load.write(&side.cluster, &topic, length).await?;
    load.verify(&side.cluster, &topic, &written).await?;
    settle_disk().await?;
    Ok(side.filled.insert(topic).clone())
}

async fn take_back(side: &Side, topic: &str) -> Result<()> {
    side.cluster.client().reassign(topic, 0, &BEFORE).await?;
    side.wait_until_gone(&format!("{topic}-0"), &[2]).await
}

/// As `kafka-reassign-partitions` and the operator set it.
async fn set_throttle(client: &Client, topic: &str, mebibytes_per_second: f64) -> Result<()> {
    let listed = [
        ("leader.replication.throttled.replicas", "0:0,0:1"),
        ("follower.replication.throttled.replicas", "0:2"),
    ];
    client.set_topic_configs(topic, &listed).await?;
    let rate = format!("{:.0}", mebibytes_per_second * MEBIBYTE);
    let rates = [
        ("leader.replication.throttled.rate", rate.as_str()),
        ("follower.replication.throttled.rate", rate.as_str()),
    ];
    for broker in AFTER {
        client.set_broker_configs(Some(broker), &rates).await?;
    }
    Ok(())
}

fn log_bytes(side: &Side, broker: i32, topic: &str) -> Result<u64> {
    segments(side, broker, topic)?.iter().map(|file| Ok(file.metadata()?.len())).sum()
}

fn segments(side: &Side, broker: i32, topic: &str) -> Result<Vec<fs::File>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(side.cluster.broker(broker).data_dir.join(format!("{topic}-0")))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "log") {
            files.push(fs::File::open(path)?);
        }
    }
    Ok(files)
}
