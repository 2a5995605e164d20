//! Stock clients on a cluster whose records are in MinIO.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use evenkeel_e2e::{
    Cluster, ClusterBuilder, Entry, History, Minio, Outcome, Process, Signal, StockClient,
    TransactionHistory, Transactor, Writer, eventually, read_topic, run, tool,
};

fn brokers(count: i32) -> ClusterBuilder {
    let builder = Cluster::evenkeel(count).offloading_at_once();
    let builder = builder.set("group.initial.rebalance.delay.ms", 0);
    builder.set("offsets.topic.num.partitions", 1).set("transaction.state.log.num.partitions", 1)
}

async fn read(cluster: &Cluster, topic: &str) -> Result<Vec<Entry>> {
    let mut reader = read_topic(&cluster.bootstrap(), topic)?;
    reader.arg("-e");
    Entry::parse_all(&run(reader).await?)
}

#[tokio::test]
async fn tiering_is_turned_on_under_load_and_a_move_copies_only_the_tail() -> Result<()> {
    let (minio, mut cluster) = (Minio::start().await?, brokers(3).start().await?);
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1]], &[("local.retention.ms", "-1")]).await?;
    let producer = || StockClient::Confluent.produce(&cluster.bootstrap(), "orders", "none");
    let padding = "x".repeat(10_000);
    let bulk: String = (0..2000).map(|number| format!("bulk-{number} {padding}\n")).collect();
    let bulk = Process::start_with_input(producer()?, bulk)?.finish().await?.success()?;
    let mut writer = Writer::start(producer()?, "steady", 100, 100)?;
    writer.wait_for_progress(1).await?;

    for id in cluster.ids() {
        let broker = cluster.broker_mut(id);
        broker.flags.extend(["--remote-url".into(), Minio::URL.into()]);
        broker.variables = minio.login();
        cluster.restart(id).await?;
        client.wait_until_in_sync("orders").await?;
    }
    cluster.wait_for_backup().await?;
    client.reassign("orders", 0, &[2]).await?;
    client.wait_for("orders", 0, "it has moved", |it| it.replicas == [2]).await?;
    let copied = cluster.metric(2, "evenkeel_replicated_bytes_total").await?;
    ensure!(copied < 2e6, "it copied {copied} bytes of 20 MB");
    writer.wait_for_progress(1).await?;
    let acknowledged = [Entry::parse_all(&bulk)?, writer.finish().await?].concat();

    let mut java =
        Process::start(StockClient::Java.consume(&cluster.bootstrap(), "orders", "g")?)?;
    let has_all = |output: &str| (output.lines().count() >= acknowledged.len()).then_some(());
    java.wait_for_output("it has read all", has_all).await?;
    java.signal(Signal::TERM)?;
    let consumed = Entry::parse_all(&java.finish().await?.stdout)?;
    History { acknowledged, consumed, log: read(&cluster, "orders").await? }.check()?;

    client.delete_topic("orders").await?;
    minio.wait_until_gone("/segments/").await
}

#[tokio::test]
async fn aborted_records_stay_hidden_and_times_are_found_in_the_store_and_after_a_restore()
-> Result<()> {
    let minio = Minio::start().await?;
    let cluster = brokers(1).store(&minio).start().await?;
    let client = cluster.client();
    client.create_topic("orders", Transactor::PARTITIONS, 1, &[]).await?;
    let shop = StockClient::Confluent.transact(&cluster.bootstrap(), "orders", "shop")?;
    let mut shop = Transactor::start(shop, "shop", 20)?;
    for _ in 0..3 {
        shop.wait_for(Outcome::Aborted).await?;
        cluster.wait_for_backup().await?;
    }
    let mut history = TransactionHistory::default();
    shop.finish(&mut history).await?;
    client.wait_until_stable("orders").await?;
    let end = client.end_offsets("orders").await?[0];
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    cluster.wait_until_offloaded("orders").await?;
    client.produce("orders", 0, &["late-0"]).await?;
    cluster.wait_until_offloaded("orders").await?;
    cluster.wait_for_backup().await?;

    let source = cluster.id().await?;
    let restored = brokers(1).store(&minio).flags(&["--restore-from", &source]).start().await?;
    for cluster in [&cluster, &restored] {
        history.log = read(cluster, "orders").await?;
        history.log.retain(|entry| entry.writer != "late");
        history.check()?;
        history.check_offset(&cluster.client(), "orders", "shop").await?;
        let found = eventually("the time is looked up", async || {
            let mut kcat = Command::new(tool("kcat")?.join("bin/kcat"));
            kcat.args([
                "-Q",
                "-b",
                &cluster.bootstrap(),
                "-t",
                &format!("orders:0:{}", now_ms + 1),
            ]);
            run(kcat).await
        });
        assert_eq!(found.await?.trim(), format!("orders [0] offset {end}"));
    }
    Ok(())
}
