//! Brokers need nothing of Kubernetes to fail over.

use anyhow::{Context, Result};
use evenkeel_e2e::Kube;
use serde_json::Value;

use crate::stock::{self, PARTITIONS};

async fn pod_of_a_leader(kube: &Kube) -> Result<Value> {
    let leader = stock::partitions(kube).await?[0].leader.context("partition 0 has no leader")?;
    kube.get(&format!("pod/demo-{leader}")).await
}

#[tokio::test]
async fn writes_go_on_when_a_node_dies() -> Result<()> {
    let kube = Kube::exclusive("node-dies").await?;
    kube.install_operator(&[]).await?;
    // Three brokers, so that no node holds two replicas of a partition.
    let cluster = "{apiVersion: evenkeel.dev/v1alpha1, kind: KafkaCluster, metadata: {name: demo}, spec: {brokers: 3}}";
    kube.apply(&format!("---\n{cluster}")).await?;
    kube.kubectl(&["apply", "-f", "examples/plan.yaml"]).await?;
    kube.wait_for_condition("ekc/demo", "Ready").await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    let mut writer = stock::start_writing(&kube).await?;

    let pod = pod_of_a_leader(&kube).await?;
    let node = pod["spec"]["nodeName"].as_str().context("the pod has no node")?;
    kube.fault(&["stop-node", node]).await?;
    writer.wait_for_progress(PARTITIONS).await?;

    kube.fault(&["start-node", node]).await?;
    stock::wait_until_in_sync(&kube).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    stock::read_back(&kube, writer.finish().await?).await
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
