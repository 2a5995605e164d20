//! What a broker does at its limits.

mod memory;
mod ports;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{
    Generation, Producer, decode_batches, encode_batch, fetch_from, produce_to, record, text,
    topic_name,
};
use evenkeel_e2e::{Cluster, PATIENCE, eventually, kafka_error};
use evenkeel_log::{BatchBuilder, Compression};
use evenkeel_protocol::encode_request;
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, GroupId, ProduceRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::member::Member;

const MEMORY_USED: &str = "evenkeel_request_memory_bytes";

#[tokio::test]
async fn large_writes_wait_for_memory_while_small_ones_go_on() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("queued.max.request.bytes", 500_000).start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    let mut hog = TcpStream::connect(cluster.broker(0).address()).await?;
    hog.write_all(&500_000u32.to_be_bytes()).await?;
    cluster.wait_for_metric(0, MEMORY_USED, 500_000.0).await?;
    assert_eq!(client.produce("orders", 0, &["small"]).await?, 0);

    // Each is above the whole budget, and so is served alone.
    let large = (0..4).map(async |_| client.produce("orders", 0, &[vec![b'x'; 900_000]]).await);
    let small_then_hang_up = async {
        for offset in 1..=20 {
            assert_eq!(client.produce("orders", 0, &["small"]).await?, offset);
            hog.write_all(&[0]).await?;
        }
        eventually("all four wait", async || {
            hog.write_all(&[0]).await?;
            ensure!(cluster.metric(0, "evenkeel_requests_waiting_for_memory").await? == 4.0);
            Ok(())
        })
        .await?;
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
    cluster.wait_for_log(0, "over the limit of 10000").await
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_and_so_are_idle_ones() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    client.set_broker_configs(None, &[("max.connections", "2")]).await?;
    cluster.wait_for_metric(0, "evenkeel_connections", 0.0).await?;
    let (mut first, second) = (client.connect().await?, client.connect().await?);
    assert!(client.connect().await.is_err());
    assert_eq!(first.send_at(0, &ApiVersionsRequest::default()).await?.error_code, 0);
    drop(second);
    eventually("its place is free", async || client.connect().await).await?;

    let cluster = Cluster::evenkeel(1).set("connections.max.idle.ms", 1000).start().await?;
    let mut idle = TcpStream::connect(cluster.broker(0).address()).await?;
    assert_eq!(timeout(PATIENCE, idle.read(&mut [0])).await??, 0);
    Ok(())
}

#[tokio::test]
async fn clients_cannot_take_the_descriptors_that_logs_need() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).prepare().await?;
    cluster.broker_mut(0).wrapper = vec!["prlimit".into(), "--nofile=200".into()];
    cluster.start_all().await?;
    let client = cluster.client();
    client.create_topic("orders", 20, 1, &[]).await?;
    cluster.wait_for_metric(0, "evenkeel_connections", 0.0).await?;
    let mut first = client.connect().await?;
    let mut crowd = Vec::new();
    for _ in 0..249 {
        crowd.push(client.connect().await);
    }
    assert_eq!(cluster.metric(0, "evenkeel_refused_connections_total").await?, 150.0);
    assert!(cluster.broker(0).log().contains("half the limit on open files (100) is reached"));
    for partition in 0..20 {
        produce_to(&mut first, "orders", partition, -1, encode_batch([record("v")])).await?;
    }
    Ok(())
}

#[tokio::test]
async fn neither_a_stalled_sender_nor_a_slow_reader_holds_up_others() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("queued.max.request.bytes", 70_000).start().await?;
    let (client, large) = (cluster.client(), [vec![b'x'; 1_000_000]]);
    client.create_topic("orders", 1, 1, &[]).await?;
    let mut stalled = TcpStream::connect(cluster.broker(0).address()).await?;
    stalled.write_all(&70_000u32.to_be_bytes()).await?;
    cluster.wait_for_metric(0, MEMORY_USED, 70_000.0).await?;
    // More than sockets buffer.
    for _ in 0..20 {
        client.produce("orders", 0, &large).await?;
    }
    assert_eq!(timeout(PATIENCE, stalled.read(&mut [0])).await??, 0);

    // One never reads its answer, and one waits for ever. A large request queues behind each.
    let mut readers = Vec::new();
    for (offset, min_bytes) in [(0, 1), (20, i32::MAX)] {
        let partition =
            FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(i32::MAX);
        let topic =
            FetchTopic::default().with_topic(topic_name("orders")).with_partitions(vec![partition]);
        let fetch = FetchRequest::default()
            .with_min_bytes(min_bytes)
            .with_max_wait_ms(i32::MAX)
            .with_topics(vec![topic]);
        let mut bytes = encode_request(0, "slow", 12, &fetch)?.to_vec();
        bytes.extend(70_000u32.to_be_bytes().into_iter().chain([0; 70_000]));
        let mut reader = TcpStream::connect(cluster.broker(0).address()).await?;
        reader.write_all(&bytes).await?;
        readers.push(reader);
    }
    readers[0].peek(&mut [0]).await?;
    assert_eq!(client.produce("orders", 0, &large).await?, 20);
    let records = fetch_from(&mut client.connect().await?, "orders", 0, 20).await?.records;
    assert_eq!(decode_batches(records.unwrap_or_default())?.len(), 1);
    cluster.wait_for_metric(0, MEMORY_USED, 0.0).await
}

#[tokio::test]
async fn inflating_is_capped_and_takes_turns_with_other_clients() -> Result<()> {
    const COPIES: usize = 5000;
    let zeros = |bytes: usize| {
        let mut batch = BatchBuilder::new(Compression::Zstd);
        batch.push(0, None, Some(&vec![0; bytes]));
        batch.into_bytes().into()
    };
    let mut cluster = Cluster::evenkeel(1).prepare().await?;
    cluster.broker_mut(0).wrapper = vec!["env".into(), "TOKIO_WORKER_THREADS=1".into()];
    cluster.start_all().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    let (mut greedy, mut other) = (client.connect().await?, client.connect().await?);
    let refused = produce_to(&mut greedy, "orders", 0, 1, zeros(129 << 20)).await;
    assert_eq!(kafka_error(&refused), Some(ResponseError::MessageTooLarge));

    let data = PartitionProduceData::default().with_records(Some(zeros(8 << 20)));
    let topic = TopicProduceData::default()
        .with_name(topic_name("orders"))
        .with_partition_data(vec![data; COPIES]);
    let request = ProduceRequest::default().with_acks(1).with_topic_data(vec![topic]);
    greedy.send_raw(&encode_request(0, "greedy", 9, &request)?).await?;
    for written in 0.. {
        let offset = produce_to(&mut other, "orders", 0, 1, encode_batch([record("v")])).await?;
        if offset > written {
            assert!(offset < written + COPIES as i64, "it waited for the whole request");
            break;
        }
    }
    Ok(())
}

#[tokio::test]
async fn partitions_and_groups_past_their_limits_are_refused() -> Result<()> {
    let cluster = Cluster::evenkeel(1)
        .set("max.partitions", 10)
        .set("max.groups.per.partition", 1)
        .set("offsets.topic.num.partitions", 1)
        .start()
        .await?;
    let client = cluster.client();
    let mut member = Member::new(&client, "first").await?;
    client.create_topic("orders", 9, 1, &[]).await?;
    let refused = client.create_topic("more", 1, 1, &[]).await;
    assert_eq!(kafka_error(&refused), Some(ResponseError::PolicyViolation));
    assert!(refused.is_err_and(|error| format!("{error:#}").contains("max.partitions (10)")));

    assert_eq!(member.commit("orders", 0).await?, 0);
    member.join.group_id = GroupId(text("second"));
    assert_eq!(member.commit("orders", 0).await?, ResponseError::PolicyViolation.code());
    Ok(())
}

#[tokio::test]
async fn new_transactional_ids_past_the_limit_are_refused_and_known_ones_go_on() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1)
        .set("max.transactional.ids.per.partition", 3)
        .set("transaction.state.log.num.partitions", 1)
        .start()
        .await?;
    let client = cluster.client();
    let start = async |id: &str| Producer::start(&client, id, Generation::Second).await;
    // A long id counts as several.
    let long = "x".repeat(300);
    for _ in 0..2 {
        start("short").await?;
        start(&long).await?;
        assert_eq!(kafka_error(&start("third").await), Some(ResponseError::PolicyViolation));
        assert_eq!(cluster.metric(0, "evenkeel_transactional_ids").await?, 3.0);
        assert_eq!(cluster.metric(0, "evenkeel_transactional_ids_limit").await?, 3.0);
        assert_eq!(cluster.metric(0, "evenkeel_refused_transactional_ids_total").await?, 1.0);
        cluster.restart(0).await?;
    }
    cluster.wait_for_log(0, "max.transactional.ids.per.partition").await
}
