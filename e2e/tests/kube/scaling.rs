//! Brokers come and go while a stock producer writes.

use std::process::Command;

use anyhow::{Result, ensure};
use evenkeel_e2e::{binary, run};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, wait_for_reason};

#[tokio::test]
async fn brokers_are_filled_drained_and_replaced_without_losing_a_write() -> Result<()> {
    let demo = Demo::start("scaling", &[]).await?;
    let mut writer = demo.start_writer().await?;

    a_new_broker_is_filled_unasked(&demo).await?;
    a_broker_is_removed_only_once_it_is_empty(&demo).await?;
    a_broker_that_lost_its_volume_refills_under_its_id(&demo).await?;
    a_dead_broker_is_retired_and_a_strangers_pod_is_left_alone(&demo).await?;

    writer.wait_for_progress(PARTITIONS).await?;
    demo.check_records(writer.finish().await?).await
}

async fn scale(demo: &Demo, brokers: usize) -> Result<()> {
    demo.kube.kubectl(&["scale", CLUSTER, &format!("--replicas={brokers}")]).await.map(drop)
}

async fn expect_brokers(demo: &Demo, ids: &[i64]) -> Result<()> {
    let names: Vec<_> = ids.iter().map(|id| format!("demo-{id}")).collect();
    for kind in ["pods", "pvc"] {
        let found = Vec::from_iter(demo.uids(kind).await?.into_keys());
        ensure!(found == names, "the {kind} are {found:?}");
    }
    let replicas = demo.figures("replicas").await?;
    ensure!(
        replicas.keys().eq(ids) && replicas.values().all(|count| *count > 0),
        "replicas: {replicas:?}"
    );
    ensure!(replicas.values().sum::<i64>() == 3 * PARTITIONS as i64, "replicas: {replicas:?}");
    Ok(())
}

async fn a_new_broker_is_filled_unasked(demo: &Demo) -> Result<()> {
    scale(demo, 4).await?;
    demo.wait_until_ready().await?;
    expect_brokers(demo, &[0, 1, 2, 3]).await?;
    // Two of the four share a node, and neither replicas nor voters may be on both.
    demo.kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;
    // Dialled directly, the brokers are all that the plugin can learn their nodes from.
    let mut plugin = Command::new(binary("kubectl-evenkeel")?);
    plugin.args([
        "snapshot",
        "--rate-window=0",
        "--bootstrap-server",
        &demo.kube.bootstrap("demo"),
    ]);
    let snapshot: Value = run(demo.kube.inside(&plugin)).await?.parse()?;
    let cluster = demo.kube.get(CLUSTER).await?;
    for row in items(&cluster["status"]["brokers"]).iter().chain(items(&snapshot["brokers"])) {
        let pod = demo.kube.get(&format!("pod/demo-{}", row["id"])).await?;
        ensure!(row["node"] == pod["spec"]["nodeName"], "{row}");
    }
    Ok(())
}

async fn a_broker_is_removed_only_once_it_is_empty(demo: &Demo) -> Result<()> {
    let placement = json!({"topic": "orders", "partition": 0, "replicas": [3, 1, 2]});
    demo.kube.patch("pp/orders", json!({"spec": {"partitions": [placement]}})).await?;
    demo.kube.wait_for_condition("pp/orders", "Ready").await?;
    scale(demo, 3).await?;
    let stalled = demo.kube.wait_for_condition(CLUSTER, "Stalled").await?;
    ensure!(stalled["message"].to_string().contains("orders-0"), "{stalled}");

    let (pods, claims) = (demo.uids("pods").await?, demo.uids("pvc").await?);
    demo.kube.kubectl(&["delete", "pod/demo-3", "--wait=false"]).await?;
    demo.wait_for_new_pod("demo-3", &pods).await?;
    ensure!(demo.uids("pvc").await? == claims, "a draining broker lost its volume");

    scale(demo, 4).await?;
    demo.wait_until_ready().await?;
    ensure!(demo.uids("pvc").await? == claims, "scaling back up did not keep the broker");

    demo.kube.patch("pp/orders", json!({"spec": {"partitions": null}})).await?;
    scale(demo, 3).await?;
    demo.wait_until_ready().await?;
    expect_brokers(demo, &[0, 1, 2]).await
}

async fn a_broker_that_lost_its_volume_refills_under_its_id(demo: &Demo) -> Result<()> {
    let (pods, claims) = (demo.uids("pods").await?, demo.uids("pvc").await?);
    demo.kube.kubectl(&["delete", "pvc/demo-0", "pod/demo-0", "--wait=false"]).await?;
    demo.wait_for_new_pod("demo-0", &pods).await?;
    demo.wait_until_ready().await?;
    ensure!(demo.uids("pvc").await?["demo-0"] != claims["demo-0"]);
    expect_brokers(demo, &[0, 1, 2]).await
}

/// Someone else's pod takes the name of broker 1's, which keeps that broker dead.
async fn a_dead_broker_is_retired_and_a_strangers_pod_is_left_alone(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=0"]).await?;
    kube.kubectl(&[
        "wait",
        "--for=delete",
        "pods",
        "--selector=app.kubernetes.io/name=evenkeel-operator",
        "--timeout=90s",
    ])
    .await?;
    kube.kubectl(&["delete", "pod/demo-1"]).await?;
    let security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let spec = json!({
        "schedulingGates": [{"name": "never"}],
        "containers": [{"name": "app", "image": "busybox:local", "securityContext": security}],
    });
    kube.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "demo-1"}, "spec": spec})
            .to_string(),
    )
    .await?;
    let stranger = kube.get("pod/demo-1").await?;
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=1"]).await?;
    ensure!(wait_for_reason(kube, CLUSTER, "Conflict").await?.contains("Pod demo-1"));

    let allows_none = |budget: &Value| budget["spec"]["minAvailable"] == 3;
    kube.wait_for("pdb/demo", "the two others may not be evicted", allows_none).await?;

    demo.edit(json!({"retire": [1]})).await?;
    demo.wait_until_ready().await?;
    expect_brokers(demo, &[0, 2, 3]).await?;
    ensure!(kube.get("pod/demo-1").await? == stranger);

    demo.edit(json!({"retire": []})).await?;
    demo.wait_until_ready().await?;
    expect_brokers(demo, &[0, 2, 3]).await
}
