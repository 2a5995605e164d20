//! The last release's operator, CRDs and running clusters are upgraded by the documented steps.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Kube, Process, last_release};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, resource, text};

/// The other cluster: one broker beside an application, with TLS and logins.
const SIDECAR: &str = "ekc/beacons";

#[tokio::test]
async fn the_last_release_upgrades_with_no_restart_and_then_rolls_with_no_failed_write()
-> Result<()> {
    let Some(release) = last_release()? else { return Ok(()) };
    // Every namespace shares the CRDs.
    let demo = Demo { kube: Kube::exclusive("upgrade").await? };
    let kube = &demo.kube;
    start_the_release(&demo, &release).await?;
    let mut writer = demo.start_writer().await?;
    let (pods, released) = (broker_pods(kube).await?, sidecars_secrets(kube).await?);

    kube.install_operator(&[]).await?;
    for (cluster, auth) in [(CLUSTER, "None"), (SIDECAR, "SCRAM")] {
        let is_taken_up = |found: &Value| found["status"]["formatLevel"] == 1;
        let found = kube.wait_for(cluster, "the new operator has seen it", is_taken_up).await?;
        ensure!(found["status"]["auth"] == auth, "{}", found["status"]);
        kube.patch(cluster, json!({"spec": {"moves": {"maxPerBroker": 4}}})).await?;
        kube.wait_for_condition(cluster, "Ready").await?;
    }
    ensure!(broker_pods(kube).await? == pods, "the new operator restarted a broker");
    let exposed = demo.edit(json!({"expose": {"type": "NodePort"}})).await;
    ensure!(format!("{exposed:?}").contains("has no logins"), "{exposed:?}");

    // The brokers' certificate is issued anew, for their Services' names.
    let secrets = sidecars_secrets(kube).await?;
    let changed = secrets.keys().filter(|name| released.get(*name) != secrets.get(*name));
    assert_eq!(Vec::from_iter(changed), ["beacons-broker-certs"]);
    kube.kubectl(&["delete", SIDECAR, "--cascade=foreground"]).await?;
    ensure!(sidecars_secrets(kube).await? == secrets, "the Secrets went before the claims");

    // The new operator's pod must suit the old image.
    let before = demo.uids("pods").await?;
    kube.kubectl(&["delete", "pod/demo-1", "--wait=false"]).await?;
    demo.wait_for_new_pod("demo-1", &before).await?;

    let image = kube.load_image(None).await?;
    demo.edit(json!({"image": image, "upgrade": {"finalize": "Manual"}})).await?;
    demo.wait_until_ready().await?;
    ensure!(demo.restarted_since(&before).await?.len() == 3);
    writer.wait_for_progress(PARTITIONS).await?;
    an_hour_of_health_finalizes_only_with_auto(&demo).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    demo.check_records(writer.finish().await?).await
}

async fn start_the_release(demo: &Demo, release: &Path) -> Result<()> {
    let kube = &demo.kube;
    kube.install_release(release).await?;
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 3}))).await?;
    let topic = json!({"name": "orders", "partitions": PARTITIONS, "replicationFactor": 3});
    kube.apply(&resource("PartitionPlan", "orders", json!({"cluster": "demo", "topics": [topic]})))
        .await?;
    let example = fs::read_to_string(release.join("source/examples/sidecar.yaml"))?;
    let secured = "brokers: 1\n  auth: SCRAM\n  tls: {enabled: true}\n  users: [{name: shop}]";
    let image = kube.load_kcat_image().await?;
    kube.apply(&example.replace("brokers: 3", secured).replace("edenhill/kcat:1.7.1", &image))
        .await?;
    for object in [CLUSTER, SIDECAR, "pp/orders"] {
        kube.wait_for_condition(object, "Ready").await?;
    }
    Ok(())
}

/// The uid of each, and when it was deleted.
async fn broker_pods(kube: &Kube) -> Result<String> {
    let fields = "--output=jsonpath={.items[*].metadata['uid','deletionTimestamp']}";
    kube.kubectl(&["get", "pods", "--selector=evenkeel.dev/cluster", fields]).await
}

/// The password or key in each.
async fn sidecars_secrets(kube: &Kube) -> Result<BTreeMap<String, Value>> {
    let list = kube.get("secrets").await?;
    let mut found = BTreeMap::new();
    for secret in items(&list["items"]) {
        let name = text(&secret["metadata"]["name"]);
        if name.starts_with("beacons-") {
            let value =
                ["password", "tls.key", "secret"].iter().find_map(|key| secret["data"].get(key));
            found.insert(name.to_owned(), value.context("it holds nothing secret")?.clone());
        }
    }
    ensure!(found.len() == 5, "{:?}", found.keys());
    Ok(found)
}

/// The hour is put into the status, where an earlier operator would have left it.
async fn an_hour_of_health_finalizes_only_with_auto(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    let is_counting = |found: &Value| found["status"]["pendingUpgrade"]["healthySince"].is_string();
    kube.wait_for(CLUSTER, "the hour has begun", is_counting).await?;
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=0"]).await?;
    let operator = "--selector=app.kubernetes.io/name=evenkeel-operator";
    kube.kubectl(&["wait", "--for=delete", "pods", operator, "--timeout=90s"]).await?;
    let long_ago = "2020-01-01T00:00:00Z";
    let mut cluster = kube.get(CLUSTER).await?;
    cluster["status"]["pendingUpgrade"]["healthySince"] = long_ago.into();
    let as_operator =
        ["--server-side", "--subresource=status", "--field-manager=evenkeel-operator"];
    let apply = kube.kubectl_command(&[&["apply", "--filename=-"][..], &as_operator].concat());
    Process::start_with_input(apply, cluster.to_string())?.finish().await?.success()?;
    kube.kubectl(&["scale", "deployment/evenkeel", "--replicas=1"]).await?;

    demo.edit(json!({"moves": {"maxPerBroker": 3}})).await?;
    demo.wait_until_ready().await?;
    let status = kube.get(CLUSTER).await?["status"].take();
    ensure!(status["formatLevel"] == 1, "Manual finalized: {status}");
    ensure!(status["pendingUpgrade"]["healthySince"] == long_ago, "{status}");

    demo.edit(json!({"upgrade": null})).await?;
    kube.wait_for(CLUSTER, "level 2 is final", |found| found["status"]["formatLevel"] == 2).await?;
    // That was the operator's own word. This pass has asked the brokers.
    demo.edit(json!({"moves": {"maxPerBroker": 2}})).await?;
    demo.wait_until_ready().await?;
    let status = kube.get(CLUSTER).await?["status"].take();
    ensure!(status["formatLevel"] == 2 && status["pendingUpgrade"].is_null(), "{status}");
    Ok(())
}
