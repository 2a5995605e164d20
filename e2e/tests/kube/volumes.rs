//! Mistakes in `storage` are corrected, and a cluster rests on its volumes.

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Kube, eventually};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, PARTITIONS, resource, text, wait_for_reason};

#[tokio::test]
async fn a_wrong_class_and_size_are_taken_back_and_a_stopped_cluster_starts_again() -> Result<()> {
    let demo = Demo { kube: Kube::new("volumes").await? };
    demo.kube.install_operator(&[]).await?;
    a_claim_of_a_missing_class_is_replaced(&demo).await?;
    let plan = json!({"cluster": "demo", "topics": [{"name": "orders", "partitions": PARTITIONS}]});
    demo.kube.apply(&resource("PartitionPlan", "orders", plan)).await?;
    demo.kube.wait_for_condition("pp/orders", "Ready").await?;
    let (mut writer, claims) = (demo.start_writer().await?, demo.uids("pvc").await?);
    a_growth_that_fails_is_reported_and_taken_back(&demo).await?;

    demo.edit(json!({"stopped": true})).await?;
    wait_for_reason(&demo.kube, CLUSTER, "Stopped").await?;
    ensure!(demo.uids("pods").await?.is_empty());
    demo.edit(json!({"stopped": false})).await?;
    demo.wait_until_ready().await?;
    writer.wait_for_progress(PARTITIONS).await?;
    assert_eq!(demo.uids("pvc").await?, claims);
    demo.check_records(writer.finish().await?).await
}

async fn a_claim_of_a_missing_class_is_replaced(demo: &Demo) -> Result<()> {
    let storage = json!({"storageClassName": "missing", "size": "20Gi"});
    let spec = json!({"brokers": 3, "auth": "None", "storage": storage});
    demo.kube.apply(&resource("KafkaCluster", "demo", spec)).await?;
    let names_the_field =
        |it: &serde_json::Value| it["status"].to_string().contains("storage.storageClassName");
    demo.kube.wait_for(CLUSTER, "the cause is named", names_the_field).await?;
    demo.edit(json!({"storage": {"storageClassName": null, "size": "10Gi"}})).await?;
    demo.wait_until_ready().await
}

async fn a_growth_that_fails_is_reported_and_taken_back(demo: &Demo) -> Result<()> {
    let resize = async |size: &str| demo.edit(json!({"storage": {"size": size}})).await;
    let refusal = resize("20GB").await.err().context("it was accepted")?.to_string();
    ensure!(refusal.contains("with no B") && !refusal.contains("shrink"), "{refusal}");

    resize("10Ti").await?;
    let message = wait_for_reason(&demo.kube, CLUSTER, "VolumeNotGrowing").await?;
    ensure!(message.contains("has 10Gi of 10Ti") && message.contains("at most 1Ti"), "{message}");
    ensure!(resize("9Gi").await.is_err(), "a volume can't shrink");
    resize("10Gi").await?;
    demo.wait_until_ready().await?;
    eventually("the claim no longer asks for 10Ti", async || {
        let claim = demo.kube.get("pvc/demo-2").await?;
        ensure!(text(&claim["spec"]["resources"]["requests"]["storage"]) != "10Ti");
        Ok(())
    })
    .await
}
