//! Apache Kafka's own tools for topics, configs, reassignment and elections.

use std::fs;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Cluster, ClusterBuilder, Flavor, eventually, values};
use serde_json::{Value, json};

use crate::tools::run;

const TOPICS: &str = "TopicCommand";
const CONFIGS: &str = "ConfigCommand";
const REASSIGN: &str = "reassign.ReassignPartitionsCommand";
const ELECT: &str = "LeaderElectionCommand";

async fn brokers(count: i32) -> Result<Cluster> {
    ClusterBuilder::new(Flavor::under_test(), count).start().await
}

/// Runs a tool, and checks that its output has each of these, however they are spaced.
async fn expect(cluster: &Cluster, class: &str, args: &str, wanted: &[&str]) -> Result<String> {
    let output = run(cluster, class, args).await?;
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for wanted in wanted {
        ensure!(words.contains(wanted), "{class} {args} did not print {wanted:?}:\n{output}");
    }
    Ok(output)
}

/// Writes a file for a tool to read, and returns its path.
fn file(cluster: &Cluster, name: &str, content: Value) -> Result<String> {
    let path = cluster.dir().join(name);
    fs::write(&path, content.to_string())?;
    Ok(path.display().to_string())
}

#[tokio::test]
async fn kafka_topics_creates_grows_describes_and_deletes() -> Result<()> {
    let cluster = brokers(2).await?;
    let create = "--create --topic orders --replica-assignment 1:0 --config retention.ms=5000";
    expect(&cluster, TOPICS, create, &["Created topic orders."]).await?;
    run(&cluster, TOPICS, "--alter --topic orders --partitions 2").await?;
    let described = [
        "PartitionCount: 2 ReplicationFactor: 2",
        "retention.ms=5000",
        "Partition: 0 Leader: 1 Replicas: 1,0 Isr: 1,0",
    ];
    expect(&cluster, TOPICS, "--describe", &described).await?;
    run(&cluster, TOPICS, "--delete --topic orders").await?;
    assert_eq!(run(&cluster, TOPICS, "--list").await?.trim(), "");
    Ok(())
}

#[tokio::test]
async fn kafka_configs_sets_and_shows_the_configs_of_topics_and_brokers() -> Result<()> {
    let cluster = brokers(2).await?;
    cluster.client().create_topic_on("orders", &[&[0]], &[("segment.ms", "9000")]).await?;
    for change in [
        "--topic orders --add-config cleanup.policy=[compact,delete] --delete-config segment.ms",
        "--broker-defaults --add-config log.retention.ms=7000",
        "--broker 1 --add-config log.retention.ms=6000",
    ] {
        expect(&cluster, CONFIGS, &format!("--alter {change}"), &["Completed updating"]).await?;
    }
    let policy = ["cleanup.policy=compact,delete"];
    let topic = expect(&cluster, CONFIGS, "--describe --topic orders", &policy).await?;
    assert!(!topic.contains("segment.ms"), "{topic}");
    let synonyms = "DYNAMIC_BROKER_CONFIG:log.retention.ms=6000, DYNAMIC_DEFAULT_BROKER_CONFIG:log.retention.ms=7000";
    expect(&cluster, CONFIGS, "--describe --broker 1 --all", &[synonyms]).await?;
    Ok(())
}

#[tokio::test]
async fn kafka_configs_shows_what_a_broker_started_with_and_changes_groups_and_loggers()
-> Result<()> {
    let builder = Cluster::evenkeel(1).racks(&["north"]).set("num.io.threads", 5);
    let builder = builder.set("ssl.key.password", "hunter2").set("vendor.login", "hunter2");
    let mut cluster = builder.start().await?;
    let address = format!("advertised.listeners=PLAINTEXT://{}", cluster.broker(0).address());
    let dir = format!("log.dirs={}", cluster.broker(0).data_dir.display());
    let shown = [
        &address,
        &dir,
        "broker.rack=north",
        "node.id=0",
        "num.io.threads=5",
        "ssl.key.password=null sensitive=true",
        "vendor.login=null sensitive=true",
    ];
    expect(&cluster, CONFIGS, "--describe --broker 0 --all", &shown).await?;

    let session = "consumer.session.timeout.ms=50000";
    run(&cluster, CONFIGS, &format!("--alter --group shop --add-config {session}")).await?;
    cluster.stop(0).await?;
    cluster.start(0).await?;
    expect(&cluster, CONFIGS, "--describe --entity-type groups", &["shop", session]).await?;

    let client = cluster.client();
    client.create_topic_on("before", &[&[0]], &[]).await?;
    client.delete_topic("before").await?;
    let levels = "evenkeel_broker=DEBUG,evenkeel_broker.tiering=ERROR";
    run(&cluster, CONFIGS, &format!("--alter --broker-logger 0 --add-config {levels}")).await?;
    client.create_topic_on("after", &[&[0]], &[]).await?;
    client.delete_topic("after").await?;
    eventually("only the later deletion is logged", async || {
        let log = cluster.broker(0).log();
        let logged = ["before", "after"].map(|it| log.contains(&format!("a replica topic={it}")));
        ensure!(logged == [false, true], "{log}");
        Ok(())
    })
    .await?;
    let levels = [
        "root=INFO",
        "evenkeel_broker.net=DEBUG",
        "evenkeel_broker.tiering=ERROR",
        "evenkeel_log=INFO",
        "openraft=OFF",
    ];
    expect(&cluster, CONFIGS, "--describe --broker-logger 0", &levels).await?;
    Ok(())
}

#[tokio::test]
async fn kafka_reassign_partitions_generates_throttles_lists_cancels_and_verifies() -> Result<()> {
    let mut cluster = brokers(3).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0]], &[]).await?;
    client.produce("orders", 0, &["one", "two"]).await?;

    let topics =
        file(&cluster, "topics.json", json!({"version": 1, "topics": [{"topic": "orders"}]}))?;
    let generate = format!("--generate --topics-to-move-json-file {topics} --broker-list 2");
    let generated = run(&cluster, REASSIGN, &generate).await?;
    let proposed = generated.lines().rfind(|line| line.starts_with('{')).context("no proposal")?;
    let plan = file(&cluster, "plan.json", serde_json::from_str(proposed)?)?;
    let with_plan = |action| format!("{action} --reassignment-json-file {plan}");

    // With its target down, the move stays in progress for as long as the tools take.
    // The tool itself starts no move to a broker that is down.
    cluster.stop(2).await?;
    client.reassign("orders", 0, &[2]).await?;
    let listed = ["orders-0: replicas: 2,0. adding: 2. removing: 0."];
    expect(&cluster, REASSIGN, "--list", &listed).await?;
    let cancel = with_plan("--cancel --preserve-throttles");
    expect(&cluster, REASSIGN, &cancel, &["Successfully cancelled"]).await?;
    assert!(client.reassignments().await?.is_empty());

    cluster.start(2).await?;
    let throttled = with_plan("--execute --throttle 1000000");
    expect(&cluster, REASSIGN, &throttled, &["throttle limit was set to 1000000"]).await?;
    let describe = "--describe --topic orders";
    expect(&cluster, CONFIGS, describe, &["follower.replication.throttled.replicas=0:2"]).await?;
    client.wait_for("orders", 0, "the move ends", |partition| partition.replicas == [2]).await?;
    let verified = ["orders-0 is completed", "Clearing topic-level throttles"];
    expect(&cluster, REASSIGN, &with_plan("--verify"), &verified).await?;
    assert!(!run(&cluster, CONFIGS, describe).await?.contains("throttled"));
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    Ok(())
}

#[tokio::test]
async fn kafka_leader_election_elects_the_preferred_replica_or_a_stale_one() -> Result<()> {
    let mut cluster = brokers(5).await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[3, 4]], &[]).await?;
    client.reassign("orders", 0, &[4, 3]).await?;
    let elected = ["Successfully completed leader election"];
    expect(&cluster, ELECT, "--election-type preferred --all-topic-partitions", &elected).await?;
    client.wait_for("orders", 0, "the first replica leads", |it| it.leader == Some(4)).await?;
    client.wait_until_agreed("orders").await?;

    client.produce("orders", 0, &["kept"]).await?;
    cluster.stop(3).await?;
    client.produce("orders", 0, &["lost"]).await?;
    cluster.stop(4).await?;
    cluster.start(3).await?;
    expect(&cluster, ELECT, "--election-type unclean --topic orders --partition 0", &elected)
        .await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["kept"]);
    Ok(())
}
