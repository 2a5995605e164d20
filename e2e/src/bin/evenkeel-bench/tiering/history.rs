//! One consumer reads a partition that only MinIO has, beside a plain download of the same objects.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use evenkeel_e2e::client::{check, topic_name};
use evenkeel_e2e::{Cluster, Minio, PATIENCE, StoreProxy, Weather};
use futures::TryStreamExt;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use object_store::ObjectStoreExt;

use crate::figures::{GIBIBYTE, MEBIBYTE, Spread, print_heading};
use crate::load::{Length, Load, Pace};
use crate::usage::settle_disk;

const DISTANCE: Duration = Duration::from_millis(50);
/// The last that names topics.
const FETCH_VERSION: i16 = 12;

pub async fn measure(rounds: u16) -> Result<()> {
    let minio = Minio::start().await?;
    let proxy = StoreProxy::start(&minio).await?;
    let builder = Cluster::evenkeel(1).store(&minio).offloading_at_once();
    let mut cluster = builder.set("remote.upload.interval.ms", 10_000).start().await?;
    cluster.client().create_topic("history", 1, 1, &[]).await?;
    let load = Load { partitions: 1, ..Load::new(Pace::FlatOut) };
    let (written, _) = load.write(&cluster, "history", Length::Bytes(GIBIBYTE)).await?;
    cluster.wait_until_offloaded("history").await?;
    load.verify(&cluster, "history", &written).await?;
    settle_disk().await?;

    print_heading(&["History", "Download", "Consumer", "Of the download"]);
    proxy.set(Weather::Delay(DISTANCE));
    for (name, endpoint) in [("MinIO", minio.endpoint()), ("50 ms away", proxy.endpoint())] {
        cluster.broker_mut(0).variables.insert("AWS_ENDPOINT".into(), endpoint.into());
        let mut turns = Vec::new();
        for _ in 0..rounds {
            // So that it has nothing in memory.
            cluster.restart(0).await?;
            cluster.wait_until_offloaded("history").await?;
            turns.push((download(&minio).await?, consume(&cluster).await?));
        }
        let [raw, consumer] =
            [Spread::of(turns.iter().map(|it| it.0)), Spread::of(turns.iter().map(|it| it.1))];
        let share = Spread::of(turns.iter().map(|(raw, consumer)| 100.0 * consumer / raw));
        println!(
            "| {name} | {} | {} | {} |",
            raw.show("MiB/s"),
            consumer.show("MiB/s"),
            share.show("%")
        );
    }
    Ok(())
}

/// Each object whole, one after the other, and never delayed.
async fn download(minio: &Minio) -> Result<f64> {
    let (bucket, objects) = (minio.bucket()?, minio.objects("/segments/").await?);
    let (began, mut bytes) = (Instant::now(), 0);
    for object in objects {
        let mut body = bucket.get(&object.location).await?.into_stream();
        while let Some(chunk) = body.try_next().await? {
            bytes += chunk.len();
        }
    }
    Ok(bytes as f64 / MEBIBYTE / began.elapsed().as_secs_f64())
}

/// With a consumer's default limits. It reads only the batches' headers.
async fn consume(cluster: &Cluster) -> Result<f64> {
    let end = cluster.client().end_offsets("history").await?[0];
    let mut leader = cluster.client().connect().await?;
    let (began, mut next, mut bytes) = (Instant::now(), 0, 0);
    while next < end {
        ensure!(began.elapsed() < PATIENCE, "it is at offset {next} of {end}");
        let wanted =
            FetchPartition::default().with_fetch_offset(next).with_partition_max_bytes(1 << 20);
        let topic =
            FetchTopic::default().with_topic(topic_name("history")).with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_min_bytes(1).with_max_wait_ms(500);
        let mut answer = leader.send_at(FETCH_VERSION, &request.with_topics(vec![topic])).await?;
        let data =
            answer.responses.pop().and_then(|mut it| it.partitions.pop()).context("no answer")?;
        check(data.error_code, None)?;
        let mut batches = data.records.unwrap_or_default();
        bytes += batches.len();
        while batches.has_remaining() {
            let (base_offset, length) = (batches.get_i64(), batches.get_u32());
            let last_offset_delta = batches.split_to(length as usize).slice(11..).get_i32();
            next = base_offset + i64::from(last_offset_delta) + 1;
        }
    }
    Ok(bytes as f64 / MEBIBYTE / began.elapsed().as_secs_f64())
}
