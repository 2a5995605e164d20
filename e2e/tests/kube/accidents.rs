//! Nodes and the control plane fail. Brokers need nothing of Kubernetes to fail over.

use anyhow::{Context, Result, bail, ensure};
use evenkeel_e2e::{Kube, PATIENCE, eventually_within};
use serde_json::{Value, json};

use crate::demo::{items, resource, text, wait_for_reason};
use crate::stock::{self, PARTITIONS};

async fn pod_of_a_leader(kube: &Kube) -> Result<Value> {
    let leader = stock::partitions(kube).await?[0].leader.context("partition 0 has no leader")?;
    kube.get(&format!("pod/demo-{leader}")).await
}

#[tokio::test]
async fn writes_go_on_when_nodes_die_are_drained_or_never_return() -> Result<()> {
    let kube = Kube::exclusive("node-dies").await?;
    kube.install_operator(&[]).await?;
    // Three brokers, so that no node holds two replicas of a partition.
    let template = json!({"metadata": {"labels": {"test": kube.namespace()}}});
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 3, "podTemplate": template})))
        .await?;
    kube.kubectl(&["apply", "-f", "examples/plan.yaml"]).await?;
    kube.wait_for_condition("ekc/demo", "Ready").await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    let mut writer = stock::start_writing(&kube).await?;

    // Each broker leads some partitions. The operator's node is spared.
    let pods = kube.get("pods").await?["items"].take();
    let (operator, brokers): (Vec<_>, Vec<_>) =
        items(&pods).iter().partition(|pod| pod["metadata"]["labels"]["test"].is_null());
    let apart: Vec<_> =
        brokers.into_iter().filter(|pod| node_of(pod) != node_of(operator[0])).collect();
    let [dying, drained] = apart[..] else { bail!("the brokers are not spread over the nodes") };

    // A budget that is still closed from the start would pass for one that the fault has closed.
    let allows_one = |budget: &Value| budget["spec"]["minAvailable"] == 2;
    kube.wait_for("pdb/demo", "one broker may be evicted", allows_one).await?;
    for object in ["ekc/demo", "pp/orders"] {
        kube.wait_for_condition(object, "FaultTolerant").await?;
    }
    kube.fault(&["stop-node", node_of(dying)]).await?;
    // First, since a producer may take as long to give up on a silent node as Kubernetes does.
    a_drain_is_held_though_every_pod_is_ready(&kube, dying, drained).await?;
    a_dead_node_is_named_before_kubernetes_notices(&kube, dying).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    ensure!(kube.get("ekc/demo").await?["status"]["healing"][0]["phase"] == "Waiting");
    kube.fault(&["start-node", node_of(dying)]).await?;
    let is_forgiven = |cluster: &Value| cluster["status"]["healing"].is_null();
    kube.wait_for("ekc/demo", "a broker that is back in time is not healed", is_forgiven).await?;
    ensure!(items(&kube.get("pvc").await?["items"]).len() == 3);
    drain(&kube, node_of(drained), 80).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    kube.kubectl(&["uncordon", node_of(drained)]).await?;
    wait_until_replaced(&kube, drained).await?;

    a_broker_whose_node_is_gone_refills_on_another(&kube, dying).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    stock::read_back(&kube, writer.finish().await?).await
}

fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

fn name_of(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

/// Of this test's brokers only.
async fn drain(kube: &Kube, node: &str, seconds: u32) -> Result<String> {
    let ours = format!("--pod-selector=test={}", kube.namespace());
    kube.kubectl(&["drain", node, &ours, &format!("--timeout={seconds}s")]).await
}

/// Kubernetes takes most of a minute to notice a dead node, so counting ready pods would allow it.
async fn a_drain_is_held_though_every_pod_is_ready(
    kube: &Kube,
    dead: &Value,
    drained: &Value,
) -> Result<()> {
    let allows_none = |budget: &Value| budget["spec"]["minAvailable"] == 3;
    kube.wait_for("pdb/demo", "the operator has seen the ISRs shrink", allows_none).await?;
    let held = drain(kube, node_of(drained), 2).await;
    ensure!(format!("{held:?}").contains("disruption budget"), "{held:?}");
    let ready = ["wait", "--for=condition=Ready", "--timeout=0", "pod", name_of(dead)];
    kube.kubectl(&ready).await.context("Kubernetes had noticed, so nothing was tested").map(drop)
}

async fn a_dead_node_is_named_before_kubernetes_notices(kube: &Kube, dead: &Value) -> Result<()> {
    let (node, id) = (node_of(dead), text(&dead["metadata"]["labels"]["evenkeel.dev/broker"]));
    let message = wait_for_reason(kube, "ekc/demo", "NodeDown").await?;
    ensure!(message.contains(&format!("Node {node} is down, with broker {id}.")), "{message}");
    kube.kubectl(&["wait", "--for=condition=Ready", "--timeout=0", "node", node]).await?;
    for object in ["ekc/demo", "pp/orders"] {
        for condition in ["Available=True", "Replicated=False", "FaultTolerant=False"] {
            kube.kubectl(&["wait", &format!("--for=condition={condition}"), object]).await?;
        }
    }
    Ok(())
}

async fn wait_until_replaced(kube: &Kube, old: &Value) -> Result<Value> {
    let pod = format!("pod/{}", name_of(old));
    let is_new = |new: &Value| new["metadata"]["uid"] != old["metadata"]["uid"];
    eventually_within(2 * PATIENCE, "the pod is made again", async || {
        ensure!(is_new(&kube.get(&pod).await?));
        Ok(())
    })
    .await?;
    kube.wait_for_condition(&pod, "Ready").await?;
    stock::wait_until_in_sync(kube).await?;
    kube.get(&pod).await
}

async fn a_broker_whose_node_is_gone_refills_on_another(kube: &Kube, old: &Value) -> Result<()> {
    let (node, name) = (node_of(old), name_of(old));
    kube.fault(&["stop-node", node]).await?;
    kube.kubectl(&["delete", "node", node]).await?;
    kube.kubectl(&["delete", "pvc,pod", name, "--wait=false"]).await?;
    ensure!(node_of(&wait_until_replaced(kube, old).await?) != node);
    kube.wait_for_condition("ekc/demo", "Ready").await.map(drop)
}

#[tokio::test]
async fn writes_go_on_when_a_broker_dies_while_the_control_plane_is_down() -> Result<()> {
    let kube = Kube::exclusive("no-control").await?;
    stock::start_the_examples(&kube).await?;
    let mut writer = stock::start_writing(&kube).await?;
    let pod = pod_of_a_leader(&kube).await?;

    kube.fault(&["stop-control"]).await?;
    assert!(kube.kubectl(&["get", "pods", "--request-timeout=2s"]).await.is_err());
    kube.kill_container(&pod).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    // The kubelet restarts the container by itself.
    stock::wait_until_in_sync(&kube).await?;
    stock::read_back(&kube, writer.finish().await?).await
}
