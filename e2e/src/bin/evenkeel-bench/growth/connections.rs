//! Many producers at once. They speak the raw protocol: a thousand stock clients would leave the
//! brokers no CPU.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{encode_batch, produce_to, record};
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::start_cluster;
use crate::figures::{MEBIBYTE, digits, p99};
use crate::usage::{Meter, peak_resident_bytes};

pub const COLUMNS: &[&str] =
    &["Connections", "Requests a second", "p99", "CPU for 100,000", "Peak memory of a broker"];

const TOPIC: &str = "load";
const PARTITIONS: i32 = 6;

pub async fn measure(count: u32, seconds: u32) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let cluster = start_cluster(3).await?;
    let client = cluster.client();
    client.create_topic(TOPIC, PARTITIONS, 3, &[]).await?;
    let mut connections = Vec::new();
    for partition in (0..PARTITIONS).cycle().take(count as usize) {
        connections.push((partition, client.leader_connection(TOPIC, partition).await?));
    }

    let (batch, meter) = (encode_batch([record([b'x'; 1024])]), Meter::start(&cluster)?);
    let end = Instant::now() + Duration::from_secs(seconds.into());
    let producers = connections.iter_mut().map(async |(partition, connection)| {
        let mut times = Vec::new();
        while times.is_empty() || Instant::now() < end {
            let began = Instant::now();
            produce_to(connection, TOPIC, *partition, -1, batch.clone()).await?;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        anyhow::Ok(times)
    });
    let times = try_join_all(producers).await?.concat();
    let (usage, requests) = (meter.read()?, times.len() as f64);
    let stored = client.end_offsets(TOPIC).await?.iter().sum::<i64>() as f64;
    ensure!(stored == requests, "{requests} writes were acknowledged, and {stored} stored");
    println!(
        "| {count} | {} | {} ms | {} s | {} MiB |",
        digits(requests / usage.seconds),
        digits(p99(times)),
        digits(usage.cpu_seconds / (requests / 100_000.0)),
        digits(peak_resident_bytes(&cluster)? / MEBIBYTE)
    );
    Ok(())
}
