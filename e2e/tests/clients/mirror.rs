//! MirrorMaker 2 moves an application in from Apache Kafka and back, as docs/migrating.md says.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{Generation, Producer};
use evenkeel_e2e::{
    Client, Cluster, Entry, Process, Signal, StockClient, eventually, kafka_tool_command,
    repo_path, tool, values,
};

const TOPIC: &str = "orders";
const GROUP: &str = "shop";

/// The page's settings, then what a test must change: addresses, and copies for a single broker.
fn start_mirror(kafka: &Cluster, evenkeel: &Cluster, flow: &str) -> Result<Process> {
    let page = fs::read_to_string(repo_path("docs/migrating.md"))?;
    let (_, rest) = page.split_once("```properties\n").context("the page has no settings")?;
    let (settings, _) = rest.split_once("```").context("the settings never end")?;
    let mut settings =
        settings.replace("kafka->evenkeel", flow).replace("factor = 3", "factor = 1");
    settings += &format!(
        "kafka.bootstrap.servers = {}\nevenkeel.bootstrap.servers = {}\n",
        kafka.bootstrap(),
        evenkeel.bootstrap()
    );
    settings += "offset.storage.partitions = 1\nstatus.storage.partitions = 1\n";
    let file = evenkeel.dir().join("mirror.properties");
    fs::write(&file, settings)?;
    let class = "org.apache.kafka.connect.mirror.MirrorMaker";
    let mut command = kafka_tool_command(class, &[&file.to_string_lossy()])?;
    command.env("CLASSPATH", tool("mirror")?.join("libs/*"));
    Process::start(command)
}

fn orders(numbers: Range<u64>) -> Vec<String> {
    numbers.map(|number| format!("order-{number}")).collect()
}

/// Writes these orders, and has the group read on. It must get exactly them.
async fn serve(cluster: &Cluster, numbers: Range<u64>) -> Result<()> {
    let client = cluster.client();
    client.produce(TOPIC, 0, &orders(numbers.clone())).await?;
    let mut consumer =
        Process::start(StockClient::Confluent.consume(&cluster.bootstrap(), TOPIC, GROUP)?)?;
    let last = format!("order-{}\n", numbers.end - 1);
    consumer
        .wait_for_output("it reads the last order", |it| it.ends_with(&last).then_some(()))
        .await?;
    consumer.signal(Signal::TERM)?;
    let read = Entry::parse_all(&consumer.finish().await?.success()?)?;
    assert_eq!(read.iter().map(|it| it.number).collect::<Vec<_>>(), numbers.collect::<Vec<_>>());
    Ok(())
}

async fn wait_for_copy(mirror: Process, target: &Client, count: u64) -> Result<()> {
    eventually("the records and the group's offset arrive", async || {
        let offsets = target.committed_offsets(GROUP, TOPIC).await?;
        ensure!(offsets == [count as i64], "the group is at {offsets:?}");
        Ok(())
    })
    .await
    .with_context(|| mirror.stderr())?;
    assert_eq!(values(&target.read_all(TOPIC, 0).await?), orders(0..count));
    Ok(())
}

/// Takes up two offsets, so that the group's must be translated.
async fn abort_a_write(client: &Client) -> Result<()> {
    let mut producer = Producer::start(client, "undecided", Generation::Second).await?;
    producer.write(TOPIC, 0).await?;
    ensure!(producer.end(false).await? == 0, "the abort failed");
    Ok(())
}

#[tokio::test]
async fn mirror_maker_moves_a_topic_and_its_group_in_from_kafka_and_back() -> Result<()> {
    let evenkeel = Cluster::evenkeel(3)
        .set("offsets.topic.num.partitions", 3)
        .set("transaction.state.log.num.partitions", 3)
        .set("group.initial.rebalance.delay.ms", 0);
    let (kafka, evenkeel) = tokio::try_join!(Cluster::apache_kafka(1).start(), evenkeel.start())?;
    kafka.client().create_topic(TOPIC, 1, 1, &[]).await?;
    abort_a_write(&kafka.client()).await?;
    serve(&kafka, 0..100).await?;

    let mirror = start_mirror(&kafka, &evenkeel, "kafka->evenkeel")?;
    wait_for_copy(mirror, &evenkeel.client(), 100).await?;
    abort_a_write(&evenkeel.client()).await?;
    serve(&evenkeel, 100..150).await?;

    kafka.client().delete_topic(TOPIC).await?;
    let mirror = start_mirror(&kafka, &evenkeel, "evenkeel->kafka")?;
    wait_for_copy(mirror, &kafka.client(), 150).await?;
    serve(&kafka, 150..160).await
}
