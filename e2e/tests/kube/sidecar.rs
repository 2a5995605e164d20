//! The example in which an application writes to the broker in its own pod.

use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, eventually, repo_path};

use crate::demo::Demo;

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
