//! Every stock client writes with its codecs, reads in a group, commits, and resumes after a leader dies.

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{decode_batches, fetch_from};
use evenkeel_e2e::{
    Client, Cluster, ClusterBuilder, Entry, Flavor, History, Process, Signal, StockClient,
    eventually, values,
};

const TOPIC: &str = "orders";
const GROUP: &str = "shop";
const PARTITIONS: i32 = 3;

macro_rules! matrix {
    ($($name:ident: $client:ident,)*) => {
        pub const CLIENTS: &[StockClient] = &[$(StockClient::$client),*];

        $(#[tokio::test]
        async fn $name() -> Result<()> {
            story(StockClient::$client).await
        })*
    };
}

matrix! {
    java: Java,
    confluent_kafka: Confluent,
    kcat: Kcat,
    franz_go: FranzGo,
    sarama: Sarama,
    kafkajs: KafkaJs,
    kafka_python: KafkaPython,
    aiokafka: AioKafka,
}

async fn story(stock: StockClient) -> Result<()> {
    let builder =
        ClusterBuilder::new(Flavor::under_test(), 3).set("group.initial.rebalance.delay.ms", 0);
    let mut cluster = builder.start().await?;
    let client = cluster.client();
    client.create_topic(TOPIC, PARTITIONS, 3, &[]).await?;

    let mut acknowledged = Vec::new();
    for codec in stock.codecs() {
        acknowledged.extend(write(stock, &cluster, codec, codec).await?);
    }
    each_batch_has_its_writers_codec(stock, &client).await?;

    let mut consumer = Process::start(stock.consume(&cluster.bootstrap(), TOPIC, GROUP)?)?;
    catch_up(&mut consumer, &client, &read_log(&client).await?).await?;
    acknowledged.extend(write_while_a_leader_dies(stock, &mut cluster).await?);
    let mut consumed = catch_up(&mut consumer, &client, &read_log(&client).await?).await?;
    consumer.signal(Signal::TERM)?;
    consumer.wait().await?;

    acknowledged.extend(write(stock, &cluster, "later", "none").await?);
    let log = read_log(&client).await?;
    let later: Vec<_> = log.iter().filter(|entry| entry.writer == "later").cloned().collect();
    let mut successor = Process::start(stock.consume(&cluster.bootstrap(), TOPIC, GROUP)?)?;
    let resumed = catch_up(&mut successor, &client, &later).await?;
    assert_eq!(resumed.len(), later.len(), "the next consumer starts where the last one committed");
    consumed.extend(resumed);

    let distinct: BTreeSet<_> = log.iter().map(|entry| (&entry.writer, entry.number)).collect();
    assert_eq!(distinct.len(), 30 * stock.codecs().len() + 100 + 30);
    if stock == StockClient::Kcat {
        // It reports only by its exit status, which said that all of these were acknowledged.
        acknowledged.clone_from(&log);
    }
    if stock.is_idempotent() {
        return History { acknowledged, consumed, log }.check();
    }
    // A retry may have written twice, but what the client was told must be so.
    assert_eq!(acknowledged.iter().chain(&consumed).find(|entry| !log.contains(entry)), None);
    Ok(())
}

/// The padding is there because clients send a batch plain if compressing doesn't shrink it.
fn lines(writer: &str, numbers: Range<u32>) -> String {
    numbers.map(|number| format!("{writer}-{number} {}\n", "x".repeat(300))).collect()
}

async fn write(
    stock: StockClient,
    cluster: &Cluster,
    writer: &str,
    codec: &str,
) -> Result<Vec<Entry>> {
    let producer = Process::start_with_input(
        stock.produce(&cluster.bootstrap(), TOPIC, codec)?,
        lines(writer, 0..30),
    )?;
    Entry::parse_all(&producer.finish().await?.success()?)
}

/// The broker that dies leads a partition and coordinates the group.
async fn write_while_a_leader_dies(
    stock: StockClient,
    cluster: &mut Cluster,
) -> Result<Vec<Entry>> {
    let client = cluster.client();
    let before = client.end_offsets(TOPIC).await?;
    let (producer, mut input) =
        Process::start_with_pipe(stock.produce(&cluster.bootstrap(), TOPIC, "none")?)?;
    input.write_all(lines("steady", 0..50).as_bytes())?;
    eventually("the producer has reached every leader", async || {
        let now = client.end_offsets(TOPIC).await?;
        ensure!(
            now.iter().zip(&before).all(|(now, before)| now > before),
            "{before:?} became {now:?}"
        );
        Ok(())
    })
    .await?;

    let victim = client.coordinator(GROUP).await?;
    assert!(
        client.partitions(TOPIC).await?.iter().any(|partition| partition.leader == Some(victim))
    );
    cluster.kill(victim)?;
    input.write_all(lines("steady", 50..100).as_bytes())?;
    drop(input);
    Entry::parse_all(&producer.finish().await?.success()?)
}

async fn each_batch_has_its_writers_codec(stock: StockClient, client: &Client) -> Result<()> {
    let mut stored = BTreeSet::new();
    for partition in 0..PARTITIONS {
        let data =
            fetch_from(&mut client.leader_connection(TOPIC, partition).await?, TOPIC, partition, 0)
                .await?;
        for batch in decode_batches(data.records.unwrap_or_default())? {
            let codec = format!("{:?}", batch.compression).to_lowercase();
            assert_eq!(
                values(&batch.records).iter().find(|value| !value.starts_with(&codec)),
                None,
                "in {codec}"
            );
            stored.insert(codec);
        }
    }
    assert_eq!(stored.len(), stock.codecs().len(), "{stored:?}");
    Ok(())
}

/// Waits until the consumer has printed all of `wanted` and committed the end of the topic.
async fn catch_up(consumer: &mut Process, client: &Client, wanted: &[Entry]) -> Result<Vec<Entry>> {
    let has_all = |output: &str| {
        Entry::parse_all(output)
            .ok()
            .filter(|printed| wanted.iter().all(|entry| printed.contains(entry)))
    };
    let consumed = consumer.wait_for_output("the consumer prints every record", has_all).await?;
    eventually("the group commits the end of the topic", async || {
        let (committed, ends) =
            (client.committed_offsets(GROUP, TOPIC).await?, client.end_offsets(TOPIC).await?);
        ensure!(committed == ends, "it is at {committed:?} of {ends:?}\n{}", consumer.stderr());
        Ok(consumed.clone())
    })
    .await
}

async fn read_log(client: &Client) -> Result<Vec<Entry>> {
    let mut text = String::new();
    for partition in 0..PARTITIONS {
        let records = client.read_all(TOPIC, partition).await?;
        for (record, value) in records.iter().zip(values(&records)) {
            text += &format!("{partition} {} {value}\n", record.offset);
        }
    }
    Entry::parse_all(&text)
}
