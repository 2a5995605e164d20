//! A cluster starts on one node, and spreads as others come. A label stands for a node group here.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, eventually};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, resource, text};

#[tokio::test]
async fn brokers_wait_for_a_promised_node_start_without_one_and_spread_later() -> Result<()> {
    let demo = Demo { kube: Kube::new("spreading").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    let label = format!("{}=yes", kube.namespace());
    let add_node = async |node| kube.kubectl(&["label", "node", node, &label]).await;
    add_node("node1").await?;
    let template = json!({"spec": {"nodeSelector": {kube.namespace(): "yes"}}});
    let spec = json!({"brokers": 3, "auth": "None", "podTemplate": template});
    kube.apply(&resource("KafkaCluster", "demo", spec)).await?;

    let [promised, other] = eventually("two pods are pending", async || {
        let pods = kube.get("pods").await?;
        let is_held = |pod: &&Value| pod["status"].to_string().contains("topology spread");
        let held = Vec::from_iter(items(&pods["items"]).iter().filter(is_held).cloned());
        <[Value; 2]>::try_from(held).map_err(|held| anyhow::anyhow!("{} are", held.len()))
    })
    .await?;
    promise_a_node(kube, &promised).await?;
    let name = |pod: &Value| format!("pod/{}", text(&pod["metadata"]["name"]));
    kube.wait_for(&name(&other), "it shares the node", |pod| pod["spec"]["nodeName"] == "node1")
        .await?;
    add_node("node2").await?;
    demo.add_orders().await?;
    let pod = kube.get(&name(&promised)).await?;
    ensure!(
        pod["metadata"]["uid"] == promised["metadata"]["uid"] && pod["spec"]["nodeName"] == "node2"
    );

    let mut writer = demo.start_writer().await?;
    add_node("node3").await?;
    kube.wait_for(CLUSTER, "each node has one broker", |cluster| {
        let rows = items(&cluster["status"]["brokers"]);
        let nodes = BTreeSet::from_iter(rows.iter().filter_map(|row| row["node"].as_str()));
        (rows.len(), nodes.len()) == (3, 3)
    })
    .await?;
    demo.wait_until_ready().await?;
    kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;

    let pods = demo.uids("pods").await?;
    kube.kubectl(&["delete", &name(&promised)]).await?;
    demo.wait_for_new_pod(text(&promised["metadata"]["name"]), &pods).await?;
    let again = kube.get(&name(&promised)).await?["spec"].to_string();
    ensure!(!again.contains("DoNotSchedule"), "a pod that has its volume insists: {again}");
    writer.wait_for_progress(PARTITIONS).await?;
    demo.check_records(writer.finish().await?).await
}

/// As cluster-autoscaler does.
async fn promise_a_node(kube: &Kube, pod: &Value) -> Result<()> {
    let Value::Object(of) = &pod["metadata"] else { anyhow::bail!("a pod has metadata") };
    let about =
        json!({"kind": "Pod", "namespace": of["namespace"], "name": of["name"], "uid": of["uid"]});
    let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "promise"}, "involvedObject": about, "reason": "TriggeredScaleUp"});
    kube.apply(&event.to_string()).await
}
