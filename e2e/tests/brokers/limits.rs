//! What a broker does at its limits, and what it shows of itself.

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{decode_batches, encode_batch, fetch_from, produce_to, record};
use evenkeel_e2e::{Cluster, eventually};
use futures::future::try_join_all;
use kafka_protocol::messages::ApiVersionsRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

async fn metric(cluster: &Cluster, broker: i32, name: &str) -> Result<f64> {
    let (_, page) = cluster.broker(broker).http_get("/metrics").await?;
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("{name} is not in:\n{page}"))?.parse()?)
}

async fn wait_for_metric(cluster: &Cluster, broker: i32, name: &str, expected: f64) -> Result<()> {
    eventually(name, async || {
        let value = metric(cluster, broker, name).await?;
        ensure!(value == expected, "it is {value}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn large_writes_wait_for_memory_while_small_ones_go_on() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("queued.max.request.bytes", 500_000).start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    let mut hog = TcpStream::connect(cluster.broker(0).address()).await?;
    hog.write_all(&500_000u32.to_be_bytes()).await?;
    assert_eq!(client.produce("orders", 0, &["small"]).await?, 0);

    // Each is above the whole budget, and so is served alone.
    let large = (0..4).map(async |_| client.produce("orders", 0, &[vec![b'x'; 900_000]]).await);
    let small_then_hang_up = async {
        for offset in 1..=20 {
            assert_eq!(client.produce("orders", 0, &["small"]).await?, offset);
        }
        drop(hog);
        Ok(())
    };
    let (mut offsets, ()) = tokio::try_join!(try_join_all(large), small_then_hang_up)?;
    offsets.sort_unstable();
    assert_eq!(offsets, [21, 22, 23, 24]);
    Ok(())
}

#[tokio::test]
async fn the_broker_caps_a_fetch_that_asks_for_more() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("fetch.max.bytes", 1024).start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    for size in [2000, 400, 400, 400] {
        client.produce("orders", 0, &["x".repeat(size)]).await?;
    }
    let mut leader = client.connect().await?;
    for (offset, batches) in [(0, 1), (1, 2)] {
        let records = fetch_from(&mut leader, "orders", 0, offset).await?.records;
        assert_eq!(decode_batches(records.unwrap_or_default())?.len(), batches, "from {offset}");
    }
    Ok(())
}

#[tokio::test]
async fn a_request_over_the_size_limit_closes_its_connection() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("socket.request.max.bytes", 10_000).start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    let too_large = encode_batch([record(vec![0; 10_000])]);
    assert!(produce_to(&mut client.connect().await?, "orders", 0, 1, too_large).await.is_err());
    assert_eq!(client.produce("orders", 0, &[vec![0; 9000]]).await?, 0);
    eventually("the log names the limit", async || {
        ensure!(cluster.broker(0).log().contains("over the limit of 10000"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_and_so_are_idle_ones() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    client.set_broker_configs(None, &[("max.connections", "2")]).await?;
    wait_for_metric(&cluster, 0, "evenkeel_connections", 0.0).await?;
    let (mut first, second) = (client.connect().await?, client.connect().await?);
    assert!(client.connect().await.is_err());
    assert_eq!(first.send_at(0, &ApiVersionsRequest::default()).await?.error_code, 0);
    drop(second);
    eventually("its place is free", async || client.connect().await).await?;

    let cluster = Cluster::evenkeel(1).set("connections.max.idle.ms", 1000).start().await?;
    let mut idle = TcpStream::connect(cluster.broker(0).address()).await?;
    assert_eq!(tokio::time::timeout(evenkeel_e2e::PATIENCE, idle.read(&mut [0])).await??, 0);
    Ok(())
}

#[tokio::test]
async fn metrics_and_readiness_follow_what_happens() -> Result<()> {
    let mut cluster =
        Cluster::evenkeel(3).set("broker.session.timeout.ms", 600_000).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    let batch = encode_batch([record("v")]);
    let bytes = batch.len() as f64;
    produce_to(&mut client.connect_to(0).await?, "orders", 0, -1, batch).await?;
    client.read_all("orders", 0).await?;
    for name in
        ["evenkeel_produced_bytes_total", "evenkeel_consumed_bytes_total", "evenkeel_log_bytes"]
    {
        assert_eq!(metric(&cluster, 0, name).await?, bytes, "{name}");
    }
    assert_eq!(metric(&cluster, 1, "evenkeel_replicated_bytes_total").await?, bytes);
    assert_eq!(
        metric(&cluster, 0, r#"evenkeel_request_duration_seconds_count{api="Produce"}"#).await?,
        1.0
    );

    cluster.kill(2)?;
    wait_for_metric(&cluster, 0, "evenkeel_isr_shrinks_total", 1.0).await?;
    assert_eq!(metric(&cluster, 0, "evenkeel_under_replicated_partitions").await?, 1.0);
    cluster.start(2).await?;
    eventually("it is ready", async || {
        ensure!(cluster.broker(2).http_get("/readyz").await?.0 == 200);
        Ok(())
    })
    .await?;
    wait_for_metric(&cluster, 0, "evenkeel_isr_expansions_total", 1.0).await?;
    assert_eq!(metric(&cluster, 0, "evenkeel_under_replicated_partitions").await?, 0.0);

    cluster.kill_all()?;
    cluster.spawn(0)?;
    eventually("it lives", async || cluster.broker(0).http_get("/livez").await).await?;
    assert_eq!(cluster.broker(0).http_get("/readyz").await?.0, 503);
    Ok(())
}
