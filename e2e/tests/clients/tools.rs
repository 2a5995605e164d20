//! Apache Kafka's own tools for records, groups and logs.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use evenkeel_e2e::{
    Cluster, ClusterBuilder, Flavor, Process, kafka_tool, kafka_tool_command, values,
};
use serde_json::{Value, json};

async fn three_brokers() -> Result<Cluster> {
    let builder =
        ClusterBuilder::new(Flavor::under_test(), 3).set("group.initial.rebalance.delay.ms", 0);
    let cluster = builder.start().await?;
    cluster.client().create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    Ok(cluster)
}

/// Runs a tool on the cluster, with arguments that hold no spaces.
pub async fn run(cluster: &Cluster, class: &str, args: &str) -> Result<String> {
    let bootstrap = cluster.bootstrap();
    let args: Vec<_> =
        ["--bootstrap-server", &bootstrap].into_iter().chain(args.split(' ')).collect();
    kafka_tool(class, &args).await
}

/// The words of the first line that begins with `prefix`.
fn row<'a>(output: &'a str, prefix: &str) -> Result<Vec<&'a str>> {
    let line = output.lines().find(|line| line.starts_with(prefix));
    Ok(line
        .with_context(|| format!("no line begins with {prefix} in:\n{output}"))?
        .split_whitespace()
        .collect())
}

#[tokio::test]
async fn the_console_tools_write_and_read_and_a_group_shows_its_lag_and_is_reset() -> Result<()> {
    const CONSUMER: &str = "consumer.ConsoleConsumer";
    const GROUPS: &str = "consumer.group.ConsumerGroupCommand";
    let cluster = three_brokers().await?;
    let args = ["--bootstrap-server", &cluster.bootstrap(), "--topic", "orders"];
    let producer = kafka_tool_command("ConsoleProducer", &args)?;
    Process::start_with_input(producer, "one\ntwo\nthree\nfour\nfive\n")?
        .finish()
        .await?
        .success()?;

    let read =
        run(&cluster, CONSUMER, "--topic orders --group shop --from-beginning --max-messages 3")
            .await?;
    assert!(read.ends_with("one\ntwo\nthree\n"), "{read}");
    let described = run(&cluster, GROUPS, "--describe --group shop").await?;
    assert_eq!(
        row(&described, "shop")?[..6],
        ["shop", "orders", "0", "3", "5", "2"],
        "offset, end and lag"
    );

    run(&cluster, GROUPS, "--reset-offsets --group shop --topic orders --to-offset 1 --execute")
        .await?;
    let read = run(&cluster, CONSUMER, "--topic orders --group shop --max-messages 2").await?;
    assert!(read.ends_with("two\nthree\n"), "{read}");
    assert_eq!(run(&cluster, GROUPS, "--list").await?, "shop\n");
    run(&cluster, GROUPS, "--delete --group shop").await?;
    assert_eq!(cluster.client().committed_offsets("shop", "orders").await?, [-1]);
    Ok(())
}

#[tokio::test]
async fn the_log_tools_size_dump_and_trim_a_partition() -> Result<()> {
    let cluster = three_brokers().await?;
    let client = cluster.client();
    client.produce("orders", 0, &["one", "two"]).await?;
    client.produce("orders", 0, &["three"]).await?;

    let segment = cluster.broker(1).first_segment("orders");
    let args = ["--print-data-log", "--files", &segment.to_string_lossy()];
    let dump = kafka_tool("DumpLogSegments", &args).await?;
    let payloads: Vec<_> =
        dump.lines().filter_map(|line| Some(line.split_once(" payload: ")?.1)).collect();
    assert_eq!(payloads, ["one", "two", "three"], "{dump}");
    assert_eq!(dump.matches("isvalid: true").count(), 2, "{dump}");

    let listed = run(&cluster, "LogDirsCommand", "--describe --topic-list orders").await?;
    let listed: Value =
        serde_json::from_str(listed.lines().last().context("kafka-log-dirs printed nothing")?)?;
    let brokers = listed["brokers"].as_array().context("kafka-log-dirs listed no brokers")?;
    let size_on = |broker: &Value| {
        (broker["broker"].as_u64(), broker["logDirs"][0]["partitions"][0]["size"].as_u64())
    };
    let size = fs::metadata(&segment)?.len();
    assert_eq!(
        brokers.iter().map(size_on).collect::<BTreeSet<_>>(),
        [0, 1, 2].map(|id| (Some(id), Some(size))).into()
    );

    let file = cluster.dir().join("delete.json");
    fs::write(
        &file,
        json!({"version": 1, "partitions": [{"topic": "orders", "partition": 0, "offset": 1}]})
            .to_string(),
    )?;
    let args =
        ["--bootstrap-server", &cluster.bootstrap(), "--offset-json-file", &file.to_string_lossy()];
    let deleted = kafka_tool("DeleteRecordsCommand", &args).await?;
    assert_eq!(row(&deleted, "partition:")?, ["partition:", "orders-0", "low_watermark:", "1"]);
    assert_eq!(values(&client.read_all("orders", 0).await?), ["two", "three"]);
    assert_eq!(
        run(&cluster, "GetOffsetShell", "--topic orders --time earliest").await?,
        "orders:0:1\n"
    );
    assert_eq!(
        run(&cluster, "GetOffsetShell", "--topic orders --time latest").await?,
        "orders:0:3\n"
    );
    Ok(())
}

#[tokio::test]
async fn the_perf_tools_write_and_read_every_record() -> Result<()> {
    let cluster = three_brokers().await?;
    let args = "--topic orders --num-records 5000 --record-size 100 --throughput -1";
    let written = run(&cluster, "ProducerPerformance", args).await?;
    assert!(written.contains("5000 records sent"), "{written}");
    assert_eq!(cluster.client().end_offsets("orders").await?, [5000]);

    let read =
        run(&cluster, "ConsumerPerformance", "--topic orders --num-records 5000 --timeout 60000")
            .await?;
    let figures = read.lines().last().context("kafka-consumer-perf-test printed nothing")?;
    assert_eq!(figures.split(", ").nth(4), Some("5000"), "{read}");
    Ok(())
}
