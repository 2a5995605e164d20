//! The example in which an application writes to the broker in its own pod.

use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, eventually, repo_path};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, resource, wait_for_reason};

#[tokio::test]
async fn an_applications_last_record_survives_its_pods_shutdown() -> Result<()> {
    let demo = Demo { kube: Kube::new("sidecar").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    // With one broker, no other pod can take the last record in its place.
    let example = fs::read_to_string(repo_path("examples/sidecar.yaml"))?;
    let image = kube.load_kcat_image().await?;
    kube.apply(&example.replace("brokers: 3", "brokers: 1").replace("edenhill/kcat:1.7.1", &image))
        .await?;
    kube.wait_for_condition("ekc/beacons", "Ready").await?;

    let wait_for_record = async |record: &str| {
        eventually(&format!("the topic holds {record:?}"), async || {
            let records = demo.read("beacons", "beacons").await?;
            ensure!(records.contains(record), "it holds {records:?}");
            Ok(())
        })
        .await
    };
    wait_for_record("beacons-0 alive, beside broker 0 in zone-").await?;
    kube.kubectl(&["delete", "pod/beacons-0", "--wait=false"]).await?;
    wait_for_record("beacons-0 stopping").await
}

#[tokio::test]
async fn a_roll_stops_at_the_first_pod_whose_application_does_not_stay_up() -> Result<()> {
    let demo = Demo { kube: Kube::new("settling").await? };
    demo.kube.install_operator(&[]).await?;
    let image = demo.kube.load_kcat_image().await?;
    let template = |script: &str| {
        let limits = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        let app = json!({"name": "app", "image": image, "command": ["/bin/sh", "-c", script], "securityContext": limits});
        json!({"spec": {"containers": [app]}})
    };
    let lasting = template("trap exit TERM; sleep 9999 & wait");
    let spec = json!({"brokers": 3, "auth": "None", "podTemplate": lasting});
    demo.kube.apply(&resource("KafkaCluster", "demo", spec)).await?;
    demo.wait_until_ready().await?;

    let pods = demo.uids("pods").await?;
    demo.edit(json!({"podTemplate": template("sleep 3; exit 1")})).await?;
    let message = wait_for_reason(&demo.kube, CLUSTER, "PodNotStarting").await?;
    ensure!(message.contains("Container app"), "{message}");
    assert_eq!(demo.restarted_since(&pods).await?.len(), 1);
    Ok(())
}
