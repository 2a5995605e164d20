//! What a broker shows of itself: metrics, probes and its log.

use std::process::Command;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{encode_batch, produce_to, record, topic_name};
use evenkeel_e2e::metrics::{Program, check_page};
use evenkeel_e2e::{Cluster, Process, eventually, tool};
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use serde_json::Value;

use crate::member::Member;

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
        assert_eq!(cluster.metric(0, name).await?, bytes, "{name}");
    }
    assert_eq!(cluster.metric(1, "evenkeel_replicated_bytes_total").await?, bytes);
    assert_eq!(
        cluster.metric(0, r#"evenkeel_request_duration_seconds_count{api="Produce"}"#).await?,
        1.0
    );

    cluster.kill(2)?;
    cluster.wait_for_metric(0, "evenkeel_isr_shrinks_total", 1.0).await?;
    assert_eq!(cluster.metric(0, "evenkeel_under_replicated_partitions").await?, 1.0);
    cluster.start(2).await?;
    eventually("it is ready", async || {
        ensure!(cluster.broker(2).http_get("/readyz").await?.0 == 200);
        Ok(())
    })
    .await?;
    cluster.wait_for_metric(0, "evenkeel_isr_expansions_total", 1.0).await?;
    assert_eq!(cluster.metric(0, "evenkeel_under_replicated_partitions").await?, 0.0);

    cluster.kill_all()?;
    cluster.spawn(0)?;
    eventually("it lives", async || cluster.broker(0).http_get("/livez").await).await?;
    assert_eq!(cluster.broker(0).http_get("/readyz").await?.0, 503);
    Ok(())
}

#[tokio::test]
async fn lag_is_summed_over_leaders_and_the_page_has_what_the_chart_uses() -> Result<()> {
    const GROUP: &str = "a\"} 1\n\\b";
    const LAG: &str = r#"evenkeel_group_lag_records{group="a\"} 1\n\\b",topic="orders"}"#;
    let store = tempfile::tempdir()?;
    let url = format!("--remote-url=file://{}", store.path().display());
    let builder = Cluster::evenkeel(3).tls().secret("known to the brokers alone");
    let builder = builder.flags(&[&url]).set("remote.upload.interval.ms", 500);
    let mut cluster = builder.set("offsets.topic.num.partitions", 1).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0], &[1], &[2]], &[]).await?;
    let mut member = Member::new(&client, GROUP).await?;
    for (partition, offset) in [(0, 0), (1, 3), (2, 99)] {
        client.produce("orders", partition, &["v"; 10]).await?;
        let mut commit = member.commit_request("orders", offset);
        commit.topics[0].partitions[0].partition_index = partition;
        let answer = member.connection.send_at(8, &commit).await?;
        assert_eq!(answer.topics[0].partitions[0].error_code, 0);
    }
    let coordinator = client.coordinator(GROUP).await?;
    cluster.wait_for_metric(coordinator, LAG, 17.0).await?;
    // Broker 1 removes two records that the group has yet to read, and broker 0 all ten.
    for (partition, offset) in [(0, 10), (1, 5)] {
        let wanted =
            DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name("orders"))
            .with_partitions(vec![wanted]);
        let request =
            DeleteRecordsRequest::default().with_timeout_ms(25_000).with_topics(vec![topic]);
        let answer = client.connect_to(partition).await?.send(&request).await?;
        assert_eq!(answer.topics[0].partitions[0].error_code, 0);
    }
    cluster.wait_for_metric(coordinator, LAG, 5.0).await?;
    cluster.wait_for_metric(coordinator, &LAG.replace("lag", "missed"), 12.0).await?;
    cluster.wait_for_backup().await?;
    let (_, page) = cluster.broker(coordinator).http_get("/metrics").await?;
    let takes_backups = client.leader("__remote_segments", 0).await?;
    let (_, backups) = cluster.broker(takes_backups).http_get("/metrics").await?;
    check_page(Program::Broker, &format!("{page}{backups}"))?;
    let mut promtool = Command::new(tool("promtool")?.join("bin/promtool"));
    promtool.args(["tsdb", "create-blocks-from", "openmetrics"]);
    // It imports with the parser that Prometheus scrapes with, but wants a time on each sample.
    let stamp = |line: &str| format!("{line}{}\n", if line.starts_with('#') { "" } else { " 1" });
    let file = cluster.dir().join("metrics");
    std::fs::write(&file, page.lines().map(stamp).collect::<String>())?;
    promtool.arg(file).arg(cluster.dir().join("blocks"));
    Process::start(promtool)?.finish().await?.success()?;

    let controller = client.controller().await?;
    cluster.wait_for_metric(controller, "evenkeel_is_controller", 1.0).await?;
    let others = |kept| (0..3).filter(move |id| *id != kept);
    let lost = others(coordinator).find(|id| *id != controller).unwrap_or_default();
    cluster.kill(lost)?;
    cluster.wait_for_metric(coordinator, "evenkeel_group_lags_omitted", 1.0).await?;
    cluster.wait_for_metric(controller, "evenkeel_offline_partitions", 1.0).await?;
    for id in others(controller).filter(|id| *id != lost) {
        cluster.kill(id)?;
    }
    cluster.wait_for_metric(controller, "evenkeel_is_controller", 0.0).await
}

#[tokio::test]
async fn logs_are_json_on_request_and_silent_while_all_is_well() -> Result<()> {
    let builder = Cluster::evenkeel(1).set("group.initial.rebalance.delay.ms", 0);
    let mut cluster = builder.set("offsets.topic.num.partitions", 1).prepare().await?;
    let env = ["env", "RUST_LOG=", "EVENKEEL_LOG_FORMAT=json"];
    cluster.broker_mut(0).wrapper = env.map(String::from).into();
    cluster.start_all().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[("segment.bytes", "1048576")]).await?;
    let mut member = Member::alone(&client, "billing").await?;
    let started = cluster.broker(0).log();

    for offset in 0..30 {
        client.produce("orders", 0, &[vec![b'x'; 100_000]]).await?;
        assert_eq!((member.heartbeat().await?, member.commit("orders", offset).await?), (0, 0));
        for path in ["/metrics", "/readyz", "/livez"] {
            assert_eq!(cluster.broker(0).http_get(path).await?.0, 200);
        }
    }
    assert_eq!(client.read_all("orders", 0).await?.len(), 30);
    let log = cluster.broker(0).log();
    assert_eq!(log, started);

    let lines: Vec<Value> = log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert!(lines.iter().all(|line| line["level"] == "INFO"), "{log}");
    assert!(lines.iter().any(|it| it["message"] == "serving" && it["node_id"] == 0), "{log}");
    Ok(())
}
