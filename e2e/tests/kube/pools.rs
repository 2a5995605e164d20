//! A cluster moves to another class and to smaller volumes, and gets a larger broker.

use anyhow::{Result, ensure};
use evenkeel_e2e::{PATIENCE, eventually_within};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, resource, text, wait_for_reason};

#[tokio::test]
async fn a_cluster_moves_to_a_pool_of_slow_small_volumes_and_is_balanced_by_size() -> Result<()> {
    let demo = Demo::start("pools", &[]).await?;
    let mut writer = demo.start_writer().await?;

    // These volumes take 90 s to come, for a new cluster too.
    let slow = json!({"storageClassName": "slow", "size": "5Gi"});
    let late = json!({"brokers": 1, "auth": "None", "storage": slow});
    demo.kube.apply(&resource("KafkaCluster", "late", late)).await?;
    let topics = json!([{"name": "a", "partitions": 1}]);
    demo.kube
        .apply(&resource("PartitionPlan", "late", json!({"cluster": "late", "topics": topics})))
        .await?;
    let mut small = json!({"name": "small", "brokers": 3, "storage": slow});
    demo.edit(json!({"brokers": 0, "pools": [small]})).await?;
    nothing_stalls_until_all_is_ready(&demo).await?;
    let claims = demo.uids("pvc").await?;
    assert_eq!(Vec::from_iter(claims.keys()), ["demo-3", "demo-4", "demo-5"]);
    let claim = demo.kube.get("pvc/demo-3").await?["spec"].take();
    ensure!(
        claim["storageClassName"] == "slow" && claim["resources"]["requests"]["storage"] == "5Gi"
    );
    demo.kube.wait_for_condition(CLUSTER, "FaultTolerant").await?;

    let pods = demo.uids("pods").await?;
    let template = json!({"spec": {"nodeSelector": {"topology.kubernetes.io/zone": "zone-b"}}});
    let resources = json!({"requests": {"memory": "300Mi"}});
    let large = json!({"name": "large", "brokers": 1, "storage": {"size": "15Gi"}, "resources": resources, "podTemplate": template});
    demo.edit(json!({"pools": [small, large]})).await?;
    demo.wait_until_ready().await?;
    let rows = demo.rows().await?;
    let in_zone = rows.iter().filter(|row| row["rack"] == "zone-b");
    let shares = Vec::from_iter(in_zone.map(|row| (text(&row["pool"]), row["replicas"].as_i64())));
    assert_eq!(shares, [("large", Some(9)), ("small", Some(3))]);
    let pod = demo.kube.get("pod/demo-0").await?;
    let requests = &pod["spec"]["containers"][0]["resources"]["requests"];
    assert_eq!(requests, &json!({"cpu": "100m", "memory": "300Mi"}));

    small["storage"]["size"] = "4Gi".into();
    demo.edit(json!({"pools": [small, large]})).await?;
    ensure!(wait_for_reason(&demo.kube, CLUSTER, "InvalidConfig").await?.contains("can't shrink"));
    small["storage"]["size"] = "5Gi".into();
    demo.edit(json!({"pools": [small]})).await?;
    demo.wait_until_ready().await?;
    ensure!(demo.uids("pvc").await? == claims && demo.restarted_since(&pods).await?.is_empty());
    writer.wait_for_progress(PARTITIONS).await?;
    demo.check_records(writer.finish().await?).await
}

async fn nothing_stalls_until_all_is_ready(demo: &Demo) -> Result<()> {
    let mut stalls = Vec::new();
    eventually_within(3 * PATIENCE, "all is ready", async || {
        let (all, mut is_ready) = (demo.kube.get("evenkeel").await?, true);
        for object in items(&all["items"]) {
            let conditions = items(&object["status"]["conditions"]).iter();
            let mut holding = conditions.filter(|it| it["status"] == "True");
            stalls.extend(holding.clone().filter(|it| it["type"] == "Stalled").cloned());
            let generation = &object["metadata"]["generation"];
            is_ready &=
                holding.any(|it| it["type"] == "Ready" && it["observedGeneration"] == *generation);
        }
        if !is_ready {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
        ensure!(is_ready, "not yet");
        Ok(())
    })
    .await?;
    ensure!(stalls.is_empty(), "{}", stalls[0]);
    Ok(())
}
