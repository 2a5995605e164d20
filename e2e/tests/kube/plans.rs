//! What plans need of Kubernetes: their statuses, the record, and what deletion leaves behind.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, Process, StockClient, eventually};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, items, resource, text, wait_for_reason};
use crate::stock::partitions;

const CRAWL: &str = "1024";

#[tokio::test]
async fn plans_are_rehearsed_cancelled_and_deleted_and_leave_nothing_behind() -> Result<()> {
    let demo = Demo::start("plans", &[]).await?;
    let kube = &demo.kube;
    let early = json!({"cluster": "attached", "mode": "DryRun"});
    kube.apply(&resource("PartitionPlan", "early", early)).await?;
    let topics = json!([{"name": "orders", "replicationFactor": 1, "onlyBrokers": [0]}]);
    kube.patch("pp/orders", json!({"spec": {"mode": "Once", "topics": topics}})).await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    write_a_megabyte_to_each_partition(kube).await?;

    a_dry_run_shows_the_move_and_cancel_takes_the_real_one_back(&demo).await?;
    a_younger_plan_conflicts_and_takes_over_when_the_older_is_deleted(kube).await?;
    an_attached_cluster_that_is_deleted_mid_move_takes_the_move_back(kube).await?;
    continuous_balancing_is_a_plan_that_the_cluster_owns(&demo).await
}

async fn write_a_megabyte_to_each_partition(kube: &Kube) -> Result<()> {
    let producer = StockClient::Confluent.produce(&kube.bootstrap("demo"), "orders", "none")?;
    let padding = "x".repeat(5_000);
    let lines: String = (0..1200).map(|number| format!("bulk-{number} {padding}\n")).collect();
    Process::start_with_input(kube.inside(&producer), lines)?.finish().await?.success().map(drop)
}

fn placing(cluster: &str, mode: &str, replicas: &[i32]) -> Value {
    let placement = json!({"topic": "orders", "partition": 0, "replicas": replicas});
    json!({"cluster": cluster, "mode": mode, "partitions": [placement]})
}

/// As librdkafka sees them.
async fn wait_for_replicas(kube: &Kube, wanted: &[i32]) -> Result<()> {
    eventually("the brokers agree", async || {
        let replicas = partitions(kube).await?.remove(0).replicas;
        ensure!(replicas == wanted, "the replicas are {replicas:?}, not {wanted:?}");
        Ok(())
    })
    .await
}

async fn a_dry_run_shows_the_move_and_cancel_takes_the_real_one_back(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    kube.apply(&resource("PartitionPlan", "first", placing("demo", "DryRun", &[1]))).await?;
    wait_for_reason(kube, "pp/first", "DryRun").await?;
    let status = kube.get("pp/first").await?["status"].take();
    ensure!(status["moves"][0]["to"] == json!([1]), "{status}");
    let row = &status["brokers"][1];
    ensure!(row["before"]["replicas"] == 0 && row["after"]["leaders"] == 1, "{status}");
    ensure!(status["bytesRemaining"].as_i64() > Some(500_000), "{status}");
    wait_for_replicas(kube, &[0]).await?;

    // Only now: a dry run would rightly find it too low for the writes that it may just have sampled.
    demo.edit(json!({"moves": {"throttle": CRAWL}})).await?;
    // Clusters and plans are watched apart, so a later plan could be seen before this throttle.
    demo.wait_until_ready().await?;
    kube.patch("pp/first", json!({"spec": {"mode": "Keep"}})).await?;
    wait_for_reason(kube, "pp/first", "Moving").await?;
    let status = kube.get("pp/first").await?["status"].take();
    ensure!(
        status["throttleBytesPerSecond"] == 1024 && status["summary"]["eta"].is_string(),
        "{status}"
    );
    wait_for_replicas(kube, &[1, 0]).await?;
    // Deleting the namespace now would not hang, and deleting the cluster would keep the way back.
    let (cluster, record) = (kube.get(CLUSTER).await?, kube.get("configmap/demo-moves").await?);
    ensure!(items(&cluster["metadata"]["finalizers"]).is_empty(), "{cluster}");
    ensure!(items(&record["metadata"]["ownerReferences"]).is_empty(), "{record}");

    kube.patch("pp/first", json!({"spec": {"mode": "Cancel"}})).await?;
    wait_for_reason(kube, "pp/first", "Cancelled").await?;
    wait_for_replicas(kube, &[0]).await?;
    kube.wait_for("events", "the Events tell the story", |events| {
        let has = |reason| items(&events["items"]).iter().any(|event| event["reason"] == reason);
        ["MovesStarted", "TinyThrottle", "MovesCancelled"].into_iter().all(has)
    })
    .await
    .map(drop)
}

async fn a_younger_plan_conflicts_and_takes_over_when_the_older_is_deleted(
    kube: &Kube,
) -> Result<()> {
    kube.patch("pp/first", json!({"spec": {"mode": "Keep"}})).await?;
    kube.apply(&resource("PartitionPlan", "second", placing("demo", "Keep", &[2]))).await?;
    ensure!(wait_for_reason(kube, "pp/second", "Conflict").await?.contains("plan first"));
    wait_for_replicas(kube, &[1, 0]).await?;
    kube.kubectl(&["delete", "pp/first"]).await?;
    wait_for_replicas(kube, &[2, 0]).await?;
    kube.kubectl(&["delete", "pp/second"]).await?;
    wait_for_replicas(kube, &[0]).await?;
    eventually("nothing is left to undo", async || {
        let map = kube.get("configmap/demo-moves").await?;
        let record = text(&map["data"]["record.json"]);
        ensure!(!record.contains("orders") && !record.contains("earlierRates"), "{record}");
        Ok(())
    })
    .await
}

async fn an_attached_cluster_that_is_deleted_mid_move_takes_the_move_back(
    kube: &Kube,
) -> Result<()> {
    let stalled = kube.wait_for_condition("pp/early", "Stalled").await?;
    ensure!(stalled["reason"] == "ClusterNotFound", "{stalled}");
    kube.patch("pp/early", json!({"spec": placing("attached", "Keep", &[1])})).await?;
    let attach = json!({"bootstrapServers": kube.bootstrap("demo")});
    let spec = json!({"attach": attach, "moves": {"throttle": CRAWL}});
    kube.apply(&resource("KafkaCluster", "attached", spec)).await?;
    wait_for_replicas(kube, &[1, 0]).await?;
    kube.kubectl(&["delete", "ekc/attached", "--timeout=90s"]).await?;
    wait_for_replicas(kube, &[0]).await?;
    kube.kubectl(&["wait", "--for=delete", "configmap/attached-moves", "--timeout=80s"]).await?;
    Ok(())
}

async fn continuous_balancing_is_a_plan_that_the_cluster_owns(demo: &Demo) -> Result<()> {
    ensure!(demo.kube.get("pp/demo-balance").await.is_err(), "nothing called for it yet");
    demo.edit(json!({"balance": {"mode": "Continuous"}, "moves": {"throttle": "100Mi"}})).await?;
    let owned = |plan: &Value| plan["metadata"]["ownerReferences"][0]["name"] == "demo";
    demo.kube.wait_for("pp/demo-balance", "the cluster has a plan", owned).await?;
    demo.kube.wait_for_condition("pp/demo-balance", "Ready").await?;
    let partitions = partitions(&demo.kube).await?;
    let held = [0, 1, 2].map(|id| partitions.iter().filter(|p| p.replicas == [id]).count());
    ensure!(held == [4; 3], "{partitions:?}");
    Ok(())
}
