//! The example in which an application writes to the broker in its own pod.

use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, eventually, repo_path};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, items, resource, wait_for_reason};

#[tokio::test]
async fn an_applications_last_record_survives_its_pods_shutdown() -> Result<()> {
    let demo = Demo { kube: Kube::new("sidecar").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    // With one broker, no other pod can take the last record in its place.
    let example = fs::read_to_string(repo_path("examples/sidecar.yaml"))?;
    let image = kube.load_kcat_image().await?;
    let example = example.replace("brokers: 3", "brokers: 1").replace("Factor: 3", "Factor: 1");
    kube.apply(&example.replace("edenhill/kcat:1.7.1", &image)).await?;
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

#[tokio::test]
async fn applications_write_and_read_within_their_pods_through_restarts_and_scaling() -> Result<()>
{
    let kube = &Kube::new("local").await?;
    kube.install_operator(&[]).await?;
    let example = fs::read_to_string(repo_path("examples/sidecar.yaml"))?;
    kube.apply(&example.replace("edenhill/kcat:1.7.1", &kube.load_kcat_image().await?)).await?;
    let wait_until_local = async |ids: &[i64]| {
        kube.wait_for_condition("ekc/beacons", "Ready").await?;
        let cluster = kube.get("ekc/beacons").await?;
        ensure!(
            items(&cluster["status"]["brokers"]).iter().map(|row| &row["id"]).eq(ids),
            "{cluster}"
        );
        for &id in ids {
            let wanted = format!("partition {id}, leader {id},");
            eventually(&wanted, async || {
                ensure!(in_pod(kube, id, "k -L").await?.contains(&wanted));
                Ok(())
            })
            .await?;
            let write = r#"n=0; while [ $n -lt 1000 ]; do printf '%01000d\n' 0; n=$((n + 1)); done | k -P -p $EVENKEEL_BROKER_ID"#;
            let bytes = bytes_within_pod(kube, id, write).await?;
            ensure!(
                bytes >= MEGABYTE,
                "of broker {id}'s megabyte, {bytes} bytes stayed in its pod"
            );
        }
        Ok(())
    };
    wait_until_local(&[0, 1, 2]).await?;
    let read = r#"k -C -e -o beginning -X client.rack="$EVENKEEL_CLIENT_RACK" -f ''"#;
    let bytes = bytes_within_pod(kube, 1, read).await?;
    ensure!(bytes >= 3 * MEGABYTE, "of three megabytes, {bytes} bytes were read within the pod");

    kube.kubectl(&["delete", "pod/beacons-0"]).await?;
    kube.patch("ekc/beacons", json!({"spec": {"retire": [1]}})).await?;
    wait_until_local(&[0, 2, 3]).await
}

const MEGABYTE: u64 = 1_000_000;

/// Runs a script in the application's container, where `k` is kcat on its topic.
async fn in_pod(kube: &Kube, id: i64, script: &str) -> Result<String> {
    let k = r#"k() { kcat -q -F librdkafka.properties -b "$KAFKA_BOOTSTRAP_SERVERS" -t beacons "$@"; }"#;
    let script = format!(r#"set -e; cd "$EVENKEEL_LOGIN_DIR"; {k}; {script}"#);
    kube.kubectl(&["exec", &format!("beacons-{id}"), "-c", "app", "--", "sh", "-c", &script]).await
}

/// What crosses the pod's loopback while the script runs.
async fn bytes_within_pod(kube: &Kube, id: i64, script: &str) -> Result<u64> {
    let count = r#"while read -r name bytes _; do [ "$name" != lo: ] || echo "$bytes"; done </proc/net/dev"#;
    let counts = in_pod(kube, id, &format!("{count}; {script}; {count}")).await?;
    let counts: Vec<u64> = counts.lines().map(str::parse).collect::<Result<_, _>>()?;
    Ok(counts[1] - counts[0])
}
