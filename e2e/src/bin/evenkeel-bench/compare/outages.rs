//! Turns at getting back to work.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::side::Side;
use super::table::Target::AtMost;
use super::table::Turn;
use crate::load::{Load, Pace};
use crate::probe::write_to_all;

/// The longest wait of a producer that writes one record after another. Each round kills another
/// broker.
pub async fn failover(side: &mut Side, round: u16) -> Result<Turn> {
    // Recovering it after each kill would only lengthen the run.
    if let Some(large) = side.filled.take() {
        side.delete_topic(&large).await?;
    }
    let (topic, client) = (side.new_topic_name(), side.cluster.client());
    let replicas = [0, 1, 2].map(|place| (i32::from(round) + place) % 3);
    side.cluster.start_all().await?;
    client.create_topic_on(&topic, &[&replicas], &[]).await?;
    let leader = client.wait_until_in_sync(&topic).await?[0].leader;
    ensure!(leader == Some(replicas[0]), "{leader:?} leads, not the first of {replicas:?}");

    let load = Load { partitions: 1, ..Load::new(Pace::OneAtATime) };
    let writing = load.start(&side.cluster, &topic).await?;
    side.cluster.kill(replicas[0])?;
    // So that a write surely begins after the kill.
    sleep(Duration::from_millis(200)).await;
    let written = writing.stop().await?;
    load.verify(&side.cluster, &topic, &written).await?;
    let name = "kill -9 of a leader, to the next write";
    Ok(Turn::default().figure(name, written.worst_ms, "ms", AtMost(0.2)))
}

/// After a clean stop. Apache Kafka's controller is up already, and is not timed.
pub async fn start(side: &mut Side) -> Result<Turn> {
    let (topic, client) = (side.new_topic_name(), side.cluster.client());
    client.create_topic(&topic, 1, 1, &[]).await?;
    side.cluster.stop(0).await?;
    side.cluster.spawn(0)?;
    let began = Instant::now();
    write_to_all(&client, &topic, 1, None).await?;
    let milliseconds = began.elapsed().as_secs_f64() * 1000.0;
    ensure!(!client.read_all(&topic, 0).await?.is_empty(), "the write is not in the log");
    let name = "Start of one broker, to the first write";
    Ok(Turn::default().figure(name, milliseconds, "ms", AtMost(0.05)))
}
