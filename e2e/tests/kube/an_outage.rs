//! Nodes die, and nobody acts.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Entry, Kube, PATIENCE, Process, StockClient, eventually_within};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, text, wait_for_reason};
use crate::stock::partitions;

const OPERATOR: &str = "--selector=app.kubernetes.io/name=evenkeel-operator";

#[tokio::test]
async fn a_lost_node_is_healed_unless_it_returns_or_a_second_is_lost() -> Result<()> {
    let kube = Kube::exclusive("healing").await?;
    let zoned = ["get", "nodes", "--selector=topology.kubernetes.io/zone", "--output=name"];
    let names = kube.kubectl(&zoned).await?.replace("node/", "");
    let nodes = &Vec::from_iter(names.lines());
    // The operator stays on the first, so that only brokers are lost.
    let pinned = format!(r"nodeSelector.kubernetes\.io/hostname={}", nodes[0]);
    let demo = Demo::start_in(kube, &[&pinned]).await?;
    demo.kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;
    let mut writer = demo.start_writer().await?;
    write_megabytes(&demo.kube, "bulk", 2).await?;
    demo.edit(json!({"healing": {"afterSeconds": 10}, "moves": {"throttle": 1024}})).await?;
    demo.wait_until_ready().await?;

    nothing_is_touched_while_the_operator_is_cut_off(&demo, nodes[0]).await?;
    a_broker_that_returns_midway_stays(&demo, nodes).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    demo.edit(json!({"moves": null})).await?;
    let lost =
        a_broker_that_stays_away_is_rebuilt_whenever_the_operator_restarts(&demo, nodes).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    a_broker_starts_in_the_zone_that_returns(&demo, nodes, lost).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    let acknowledged = writer.finish().await?;
    nothing_is_touched_while_two_nodes_are_down(&demo, nodes).await?;
    demo.check_records(acknowledged).await
}

/// To a new topic of two partitions. Returns the acknowledgements.
pub async fn write_megabytes(kube: &Kube, topic: &str, megabytes: u32) -> Result<Vec<Entry>> {
    let topics = json!([{"name": topic, "partitions": 2, "replicationFactor": 3}]);
    let plan = json!({"cluster": "demo", "topics": topics});
    kube.apply(&crate::demo::resource("PartitionPlan", topic, plan)).await?;
    kube.wait_for_condition(&format!("pp/{topic}"), "Ready").await?;
    let producer = StockClient::Confluent.produce(&kube.bootstrap("demo"), topic, "none")?;
    let padding = "x".repeat(5_000);
    let lines: String =
        (0..200 * megabytes).map(|number| format!("bulk-{number} {padding}\n")).collect();
    Entry::parse_all(
        &Process::start_with_input(kube.inside(&producer), lines)?.finish().await?.success()?,
    )
}

pub async fn broker_on(kube: &Kube, node: &str) -> Result<i64> {
    let cluster = kube.get(CLUSTER).await?;
    let row = items(&cluster["status"]["brokers"]).iter().find(|row| row["node"] == node);
    row.and_then(|row| row["id"].as_i64()).with_context(|| format!("no broker is on {node}"))
}

/// Waits until `status.healing` has a broker in this phase, or with "" none at all.
pub async fn wait_for_phase(kube: &Kube, phase: &str) -> Result<Value> {
    eventually_within(2 * PATIENCE, &format!("healing is {phase:?}"), async || {
        let status = kube.get(CLUSTER).await?["status"].take();
        ensure!(text(&status["healing"][0]["phase"]) == phase, "{status}");
        Ok(status["healing"][0].clone())
    })
    .await
}

async fn restart_operator(kube: &Kube) -> Result<()> {
    kube.kubectl(&["delete", "pods", OPERATOR]).await.map(drop)
}

async fn nothing_is_touched_while_the_operator_is_cut_off(demo: &Demo, node: &str) -> Result<()> {
    let kube = &demo.kube;
    let before = (demo.uids("pvc").await?, demo.uids("pods").await?);
    let id = "--output=jsonpath={.items[0].status.containerStatuses[0].containerID}";
    let operator = kube.kubectl(&["get", "pods", OPERATOR, id]).await?;
    kube.fault(&["block", node, &operator, "9092-9099"]).await?;
    wait_for_reason(kube, CLUSTER, "Connecting").await?;
    // Longer than the grace period.
    tokio::time::sleep(Duration::from_secs(12)).await;
    kube.fault(&["block", node, &operator, ""]).await?;
    demo.wait_until_ready().await?;
    ensure!((demo.uids("pvc").await?, demo.uids("pods").await?) == before);
    let events = kube.kubectl(&["events"]).await?;
    ensure!(!events.contains("BrokerLost") && !events.contains("MovesStarted"), "{events}");
    Ok(())
}

async fn a_broker_that_returns_midway_stays(demo: &Demo, nodes: &[&str]) -> Result<()> {
    let (kube, claims) = (&demo.kube, demo.uids("pvc").await?);
    kube.fault(&["stop-node", nodes[1]]).await?;
    wait_for_reason(kube, CLUSTER, "Healing").await?;
    let is_copying = |plan: &Value| !items(&plan["status"]["moves"]).is_empty();
    kube.wait_for("pp/demo-balance", "a replica is being rebuilt", is_copying).await?;
    kube.fault(&["start-node", nodes[1]]).await?;
    wait_for_phase(kube, "").await?;
    demo.edit(json!({"moves": {"throttle": "100Mi"}})).await?;
    demo.wait_until_ready().await?;
    eventually_within(PATIENCE, "the replacement is gone", async || {
        let now = demo.uids("pvc").await?;
        ensure!(now == claims, "{now:?}, not {claims:?}");
        Ok(())
    })
    .await
}

async fn a_broker_that_stays_away_is_rebuilt_whenever_the_operator_restarts(
    demo: &Demo,
    nodes: &[&str],
) -> Result<i64> {
    let (kube, lost) = (&demo.kube, broker_on(&demo.kube, nodes[1]).await?);
    demo.edit(json!({"healing": {"afterSeconds": 600}})).await?;
    demo.wait_until_ready().await?;
    kube.fault(&["stop-node", nodes[1]]).await?;
    let waiting = wait_for_phase(kube, "Waiting").await?;
    restart_operator(kube).await?;
    demo.edit(json!({"healing": {"afterSeconds": 601}})).await?;
    let message = wait_for_reason(kube, CLUSTER, "NodeDown").await?;
    ensure!(message.contains("Healing begins at"), "{message}");
    ensure!(wait_for_phase(kube, "Waiting").await? == waiting, "the grace period began again");

    demo.edit(json!({"healing": {"afterSeconds": 10}})).await?;
    wait_for_phase(kube, "Rebuilding").await?;
    restart_operator(kube).await?;
    wait_for_phase(kube, "Rebuilt").await?;
    restart_operator(kube).await?;
    demo.wait_until_ready().await?;
    for partition in partitions(kube).await? {
        let is_whole = partition.isr.len() == 3 && !partition.replicas.contains(&(lost as i32));
        ensure!(is_whole, "{partition:?}");
    }
    let tolerant = kube.wait_for_condition(CLUSTER, "FaultTolerant=False").await?;
    ensure!(tolerant["reason"] == "SharedNode", "{tolerant}");
    // Its pod may yet run, for all that Kubernetes knows.
    ensure!(
        kube.get(&format!("pvc/demo-{lost}")).await?["metadata"]["deletionTimestamp"].is_null()
    );
    Ok(lost)
}

async fn a_broker_starts_in_the_zone_that_returns(
    demo: &Demo,
    nodes: &[&str],
    lost: i64,
) -> Result<()> {
    let (kube, name) = (&demo.kube, format!("demo-{lost}"));
    let old_claim = demo.uids("pvc").await?.remove(&name);
    kube.fault(&["start-node", nodes[1]]).await?;
    wait_for_phase(kube, "Spreading").await?;
    restart_operator(kube).await?;
    wait_for_phase(kube, "").await?;
    kube.wait_for(CLUSTER, "each node has one broker", |cluster| {
        let rows = items(&cluster["status"]["brokers"]);
        rows.len() == 3
            && BTreeSet::from_iter(rows.iter().map(|row| text(&row["node"])))
                == nodes.iter().copied().collect()
    })
    .await?;
    demo.wait_until_ready().await?;
    kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;
    ensure!(demo.uids("pvc").await?.remove(&name) != old_claim);
    Ok(())
}

async fn nothing_is_touched_while_two_nodes_are_down(demo: &Demo, nodes: &[&str]) -> Result<()> {
    let kube = &demo.kube;
    demo.edit(json!({"healing": {"afterSeconds": 20}})).await?;
    demo.wait_until_ready().await?;
    let (claims, before) = (demo.uids("pvc").await?, partitions(kube).await?);
    kube.fault(&["stop-node", nodes[1]]).await?;
    wait_for_phase(kube, "Waiting").await?;
    kube.fault(&["stop-node", nodes[2]]).await?;
    wait_for_phase(kube, "Withheld").await?;
    let message = wait_for_reason(kube, CLUSTER, "NodeDown").await?;
    ensure!(message.contains("Nothing is healed while"), "{message}");

    demo.edit(json!({"healing": null})).await?;
    for node in &nodes[1..] {
        kube.fault(&["start-node", node]).await?;
    }
    wait_for_phase(kube, "").await?;
    demo.wait_until_ready().await?;
    ensure!(demo.uids("pvc").await? == claims);
    let after = partitions(kube).await?;
    ensure!(
        before.iter().zip(&after).all(|(a, b)| a.replicas == b.replicas),
        "{before:?} {after:?}"
    );
    Ok(())
}
