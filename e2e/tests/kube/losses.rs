//! Claims are deleted by mistake. The operator says so, and goes on only when a person accepts it.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Client, Kube, eventually};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, PARTITIONS, resource, text, wait_for_reason};
use crate::plugin::plugin;
use crate::secrets::login;

const OURS: &str = "--selector=evenkeel.dev/cluster=demo";

#[tokio::test]
async fn each_loss_of_claims_stalls_the_cluster_until_it_is_accepted() -> Result<()> {
    let demo = Demo { kube: Kube::new("losses").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    let spec = json!({"brokers": 2, "balance": {"mode": "Manual"}});
    kube.apply(&resource("KafkaCluster", "demo", spec)).await?;
    demo.wait_until_ready().await?;
    let client = Client::new(&kube.bootstrap("demo")).with_config(login(kube, "demo-admin").await?);
    let quorum = eventually("the cluster answers", async || client.quorum().await).await?;
    // Two brokers have one voter, whose loss would be that of the quorum.
    let holder = 1 - quorum.leader;
    let topics =
        json!([{"name": "lone", "partitions": 1, "replicationFactor": 1, "onlyBrokers": [holder]}]);
    kube.apply(&resource("PartitionPlan", "lone", json!({"cluster": "demo", "topics": topics})))
        .await?;
    kube.wait_for_condition("pp/lone", "Ready").await?;
    client.produce("lone", 0, &["lost"]).await?;
    let nothing = plugin(kube, "recover --cluster demo --yes", "").await?.success()?;
    ensure!(nothing.contains("Nothing to recover"), "{nothing}");

    a_partitions_only_claim_is_lost(&demo, holder).await?;
    client.produce("lone", 0, &["after the election"]).await?;
    every_claim_is_lost(&demo).await?;
    kube.wait_for_condition("pp/lone", "Ready").await?;
    let read = eventually("the old login works", async || client.read_all("lone", 0).await).await?;
    ensure!(read.is_empty());
    Ok(())
}

async fn a_partitions_only_claim_is_lost(demo: &Demo, holder: i32) -> Result<()> {
    let kube = &demo.kube;
    kube.kubectl(&["delete", &format!("pvc/demo-{holder}"), "--wait=false"]).await?;
    ensure!(demo.wait_until_stalled("ClaimDeleted").await?.contains(&format!("broker {holder}")));
    kube.kubectl(&["delete", &format!("pod/demo-{holder}")]).await?;
    ensure!(wait_for_reason(kube, CLUSTER, "DataLost").await?.contains("lone-0"));
    kube.wait_for_condition(&format!("pod/demo-{holder}"), "Ready").await?;

    let declined = plugin(kube, "recover --cluster demo", "no\n").await?;
    let shown = format!("lone-0: broker {holder} holds 0");
    ensure!(!declined.status.success() && declined.stderr.contains(&shown), "{}", declined.stderr);
    ensure!(
        kube.get(CLUSTER).await?["metadata"]["annotations"]["evenkeel.dev/accept-data-loss"]
            .is_null()
    );
    plugin(kube, "recover --cluster demo", "yes\n").await?.success()?;
    demo.wait_until_ready().await
}

/// The annotation that accepted the earlier loss is still there.
async fn every_claim_is_lost(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    let old_id = kube.get(CLUSTER).await?["status"]["clusterId"].take();
    let pods = demo.uids("pods").await?;
    kube.kubectl(&["delete", "pvc", OURS, "--wait=false"]).await?;
    demo.edit(json!({"podTemplate": {"metadata": {"annotations": {"roll": "now"}}}})).await?;
    ensure!(wait_for_reason(kube, CLUSTER, "ClaimDeleted").await?.contains("brokers 0, 1"));
    ensure!(demo.restarted_since(&pods).await?.is_empty(), "a roll let the claims go");

    kube.kubectl(&["delete", "pods", OURS]).await?;
    kube.kubectl(&["wait", "--for=delete", "pvc", OURS, "--timeout=60s"]).await?;
    kube.kubectl(&["delete", "pods", "--selector=app.kubernetes.io/name=evenkeel-operator"])
        .await?;
    demo.edit(json!({"moves": {"maxPerBroker": 4}})).await?;
    ensure!(wait_for_reason(kube, CLUSTER, "DataLost").await?.contains("No claim"));
    ensure!(demo.uids("pvc").await?.is_empty() && demo.uids("pods").await?.is_empty());

    plugin(kube, "recover --cluster demo --yes", "").await?.success()?;
    demo.wait_until_ready().await?;
    let status = kube.get(CLUSTER).await?["status"].take();
    ensure!(status["clusterId"].is_string() && status["clusterId"] != old_id, "{status}");
    Ok(())
}

#[tokio::test]
async fn a_deleted_claims_records_are_saved_by_retiring_or_from_a_retained_volume() -> Result<()> {
    let demo = Demo { kube: Kube::new("rescue").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 1}))).await?;
    demo.wait_until_ready().await?;
    let client = Client::new(&kube.bootstrap("demo")).with_config(login(kube, "demo-admin").await?);
    eventually("the cluster answers", async || client.brokers().await).await?;
    client.create_topic("lone", 1, 1, &[]).await?;
    client.produce("lone", 0, &["kept"]).await?;

    kube.kubectl(&["delete", "pvc/demo-0", "--wait=false"]).await?;
    ensure!(demo.wait_until_stalled("ClaimDeleted").await?.contains("spec.retire"));
    demo.edit(json!({"retire": [0]})).await?;
    demo.wait_until_ready().await?;

    let claim = kube.get("pvc/demo-1").await?;
    let volume = format!("pv/{}", text(&claim["spec"]["volumeName"]));
    kube.patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await?;
    kube.kubectl(&["delete", "pvc/demo-1", "pod/demo-1"]).await?;
    wait_for_reason(kube, CLUSTER, "DataLost").await?;
    kube.wait_for(&volume, "it is released", |it| it["status"]["phase"] == "Released").await?;
    let shown = plugin(kube, "recover --cluster demo", "").await?.stderr;
    ensure!(shown.contains(text(&claim["spec"]["volumeName"])), "{shown}");

    kube.patch(&volume, json!({"spec": {"claimRef": {"uid": null, "resourceVersion": null}}}))
        .await?;
    let metadata = json!({"name": "demo-1", "labels": claim["metadata"]["labels"]});
    let restored = json!({"apiVersion": "v1", "kind": claim["kind"], "metadata": metadata, "spec": claim["spec"]});
    kube.apply(&restored.to_string()).await?;
    demo.wait_until_ready().await?;
    kube.patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).await?;
    let read = eventually("it can be read", async || client.read_all("lone", 0).await).await?;
    ensure!(read.len() == 1);
    Ok(())
}

#[tokio::test]
async fn a_lost_quorum_is_recovered_once_a_person_has_seen_what_that_loses() -> Result<()> {
    let demo = Demo::start("quorum", &[]).await?;
    let (kube, client) = (&demo.kube, Client::new(&demo.kube.bootstrap("demo")));
    client.create_topic_on("lone", &[&[0], &[2]], &[]).await?;
    client.produce("lone", 1, &["kept"]).await?;
    kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;
    let (mut writer, id) =
        (demo.start_writer().await?, kube.get(CLUSTER).await?["status"]["clusterId"].take());

    // With the operator away, both are gone before either returns.
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=0"]).await?;
    let operator = "--selector=app.kubernetes.io/name=evenkeel-operator";
    kube.kubectl(&["delete", "pods", operator]).await?;
    kube.kubectl(&["delete", "pod/demo-0", "pod/demo-1", "pvc/demo-0", "pvc/demo-1"]).await?;
    // The survivor starts again with no controller to tell it what is committed.
    kube.kubectl(&["delete", "pod/demo-2"]).await?;
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=1"]).await?;
    kube.wait_for(CLUSTER, "the loss is known", |it| it["status"]["dataLoss"].is_object()).await?;
    let message = wait_for_reason(kube, CLUSTER, "QuorumLost").await?;
    ensure!(message.contains("The disks of brokers 0, 1 are gone"), "{message}");

    let pods = demo.uids("pods").await?;
    let shown = plugin(kube, "recover --cluster demo", "no\n").await?.stderr;
    ensure!(shown.contains("the metadata of broker 2") && shown.contains("lone-0"), "{shown}");
    ensure!(!shown.contains("lone-1") && !shown.contains("orders"), "{shown}");
    ensure!(demo.restarted_since(&pods).await?.is_empty());

    let restart_operator = async {
        let has_begun = |it: &serde_json::Value| {
            it["metadata"]["annotations"]["evenkeel.dev/recovery"].is_string()
        };
        kube.wait_for("pvc/demo-2", "the recovery has begun", has_begun).await?;
        kube.kubectl(&["delete", "pods", operator]).await
    };
    tokio::try_join!(plugin(kube, "recover --cluster demo", "yes\n"), restart_operator)?
        .0
        .success()?;
    demo.wait_until_ready().await?;
    kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;
    ensure!(kube.get(CLUSTER).await?["status"]["clusterId"] == id);

    // The survivor's pod still has its flag, which must do nothing a second time.
    let survivor = kube.get("pod/demo-2").await?;
    kube.kill_container(&survivor).await?;
    let has_restarted = |pod: &serde_json::Value| {
        let status = &pod["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["ready"] == true
    };
    kube.wait_for("pod/demo-2", "it is back", has_restarted).await?;
    ensure!(!kube.kubectl(&["logs", "demo-2"]).await?.contains("recovered the quorum"));
    writer.wait_for_progress(PARTITIONS).await?;
    ensure!(client.read_all("lone", 1).await?.len() == 1);
    demo.check_records(writer.finish().await?).await
}
