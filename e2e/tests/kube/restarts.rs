//! Changing a cluster's pods while a stock producer writes to it.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use evenkeel_e2e::{Client, Process, eventually};
use serde_json::json;

use crate::demo::{CLUSTER, Demo, NEXT_IMAGE, PARTITIONS, items, resource, text, wait_for_reason};

#[tokio::test]
async fn no_change_to_the_pods_costs_a_write() -> Result<()> {
    let demo = Demo::start("restarts", &[]).await?;
    let mut writer = demo.start_writer().await?;

    brokers_are_spread_over_the_racks(&demo).await?;
    dynamic_settings_and_larger_volumes_restart_nothing(&demo).await?;
    a_template_that_kubernetes_would_refuse_restarts_nothing(&demo).await?;
    a_bad_image_or_setting_stops_at_one_broker(&demo).await?;
    a_roll_is_held_by_suspend_and_then_takes_one_broker_at_a_time(&demo).await?;

    writer.wait_for_progress(PARTITIONS).await?;
    let acknowledged = writer.finish().await?;
    a_cluster_that_is_deleted_and_applied_again_keeps_its_id(&demo).await?;
    demo.check_records(acknowledged).await?;
    delete_claims_takes_the_claims_along(&demo).await
}

async fn brokers_are_spread_over_the_racks(demo: &Demo) -> Result<()> {
    let cluster = demo.kube.get(CLUSTER).await?;
    let mut racks: Vec<_> =
        items(&cluster["status"]["brokers"]).iter().map(|row| text(&row["rack"])).collect();
    racks.sort();
    ensure!(racks == ["zone-a", "zone-b", "zone-c"], "the racks are {racks:?}");
    Ok(())
}

/// More than the claims have, unless they can't grow, as on kind.
async fn larger_size(demo: &Demo) -> Result<&'static str> {
    let classes = demo.kube.get("storageclasses").await?;
    if items(&classes["items"]).iter().any(|class| class["allowVolumeExpansion"] == true) {
        return Ok("11Gi");
    }
    // Not `eprintln!`, which the test runner would hide.
    writeln!(std::io::stderr(), "SKIPPED: growing a volume, which no StorageClass here allows")?;
    Ok("10Gi")
}

async fn dynamic_settings_and_larger_volumes_restart_nothing(demo: &Demo) -> Result<()> {
    let before = demo.uids("pods").await?;
    let write_large_record = async || {
        let mut kcat = crate::demo::kcat()?;
        kcat.args(["-P", "-b", &demo.kube.bootstrap("demo"), "-t", "large"]);
        Process::start_with_input(demo.kube.inside(&kcat), "x".repeat(500_000))?
            .finish()
            .await?
            .success()
    };
    let size = larger_size(demo).await?;
    demo.edit(json!({"config": {"message.max.bytes": 400_000}, "storage": {"size": size}})).await?;
    demo.wait_until_ready().await?;
    let refusal = write_large_record().await;
    ensure!(format!("{refusal:?}").contains("too large"), "{refusal:?}");
    demo.kube
        .wait_for("pvc/demo-2", "the volume has grown", |claim| {
            claim["status"]["capacity"]["storage"] == size
        })
        .await?;

    demo.edit(json!({"config": {"message.max.bytes": "lots"}})).await?;
    ensure!(demo.wait_until_stalled("InvalidConfig").await?.contains("message.max.bytes"));

    demo.edit(json!({"config": null})).await?;
    demo.wait_until_ready().await?;
    write_large_record().await?;
    ensure!(demo.restarted_since(&before).await?.is_empty());
    Ok(())
}

async fn a_template_that_kubernetes_would_refuse_restarts_nothing(demo: &Demo) -> Result<()> {
    let before = demo.uids("pods").await?;
    for (field, cause) in
        [("hostNetwrok", "hostNetwrok is not a known field"), ("hostPID", "PodSecurity")]
    {
        demo.edit(json!({"podTemplate": {"spec": {field: true}}})).await?;
        let message = demo.wait_until_stalled("InvalidConfig").await?;
        ensure!(message.contains(cause), "{message}");
        demo.edit(json!({"podTemplate": null})).await?;
    }
    demo.wait_until_ready().await?;
    ensure!(demo.restarted_since(&before).await?.is_empty());
    Ok(())
}

async fn a_bad_image_or_setting_stops_at_one_broker(demo: &Demo) -> Result<()> {
    let before = demo.uids("pods").await?;
    let never_pull =
        json!({"spec": {"containers": [{"name": "broker", "imagePullPolicy": "Never"}]}});
    demo.edit(json!({"image": "evenkeel:missing", "podTemplate": never_pull})).await?;
    ensure!(demo.wait_until_stalled("PodNotStarting").await?.contains("evenkeel:missing"));
    let broken = demo.restarted_since(&before).await?;
    ensure!(broken.len() == 1, "{broken:?} were restarted");

    let healthy = before.keys().find(|pod| !broken.contains(pod)).map_or("", String::as_str);
    let refusal = try_evicting(demo, healthy).await;
    ensure!(format!("{refusal:?}").contains("disruption budget"), "{refusal:?}");

    demo.edit(json!({"image": null, "podTemplate": null, "config": {"log.retension.hours": 1}}))
        .await?;
    let message = demo.wait_until_stalled("InvalidConfig").await?;
    ensure!(message.contains("log.retention.hours"), "the nearest setting is not named: {message}");

    demo.edit(json!({"config": null})).await?;
    demo.wait_until_ready().await?;
    ensure!(demo.restarted_since(&before).await? == broken);
    eventually("an eviction is allowed again", async || try_evicting(demo, healthy).await)
        .await
        .map(drop)
}

/// Asks what `kubectl drain` asks, as a dry run.
async fn try_evicting(demo: &Demo, pod: &str) -> Result<String> {
    let path =
        format!("/api/v1/namespaces/{}/pods/{pod}/eviction?dryRun=All", demo.kube.namespace());
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    let create = demo.kube.kubectl_command(&["create", "--raw", &path, "--filename=-"]);
    Process::start_with_input(create, eviction.to_string())?.finish().await?.success()
}

async fn a_roll_is_held_by_suspend_and_then_takes_one_broker_at_a_time(demo: &Demo) -> Result<()> {
    // No restart can keep this partition at its minimum ISR, and it must not hold the roll for ever.
    let config = json!({"min.insync.replicas": 2});
    let lone = json!({"name": "lone", "partitions": 1, "replicationFactor": 1, "config": config});
    demo.kube
        .apply(&resource("PartitionPlan", "lone", json!({"cluster": "demo", "topics": [lone]})))
        .await?;
    demo.kube.wait_for_condition("pp/lone", "Ready").await?;
    let before = demo.uids("pods").await?;
    demo.edit(json!({
        "suspend": true,
        "image": demo.kube.load_image(Some(NEXT_IMAGE)).await?,
        "resources": {"requests": {"memory": "64Mi"}},
        "podTemplate": {"metadata": {"annotations": {"team": "a"}}},
        "config": {"group.max.size": 500},
    }))
    .await?;
    wait_for_reason(&demo.kube, CLUSTER, "Suspended").await?;
    ensure!(demo.restarted_since(&before).await?.is_empty());

    let each_change = r#"--output=jsonpath={.metadata.name} {.metadata.deletionTimestamp}{.status.conditions[?(@.type=="Ready")].status}{"\n"}"#;
    let watch = ["get", "pods", "--selector=evenkeel.dev/cluster=demo", "--watch", each_change];
    let mut watch = Process::start(demo.kube.kubectl_command(&watch))?;
    watch
        .wait_for_output("the watch has begun", |seen| (seen.lines().count() >= 3).then_some(()))
        .await?;
    let client = Client::new(&demo.kube.bootstrap("demo"));
    let roll = async {
        demo.edit(json!({"suspend": false})).await?;
        demo.wait_until_ready().await
    };
    tokio::select! {
        ready = roll => ready?,
        misstep = first_misstep(&client, &watch) => bail!(misstep),
    }
    ensure!(demo.restarted_since(&before).await?.len() == 3);
    let pod = demo.kube.get("pod/demo-0").await?;
    let broker = &pod["spec"]["containers"][0];
    ensure!(broker["image"] == NEXT_IMAGE && broker["resources"]["requests"]["memory"] == "64Mi");
    ensure!(pod["metadata"]["annotations"]["team"] == "a");

    let (changes, mut down) = (watch.stdout(), BTreeSet::new());
    for (pod, state) in changes.lines().filter_map(|line| line.split_once(' ')) {
        if state == "True" {
            down.remove(pod)
        } else {
            down.insert(pod)
        };
        ensure!(down.len() <= 1, "{down:?} were down together:\n{changes}");
    }
    let warnings =
        demo.kube.kubectl(&["get", "events", "--field-selector=reason=RestartUnprotected"]).await?;
    ensure!(warnings.contains("lone-0"), "the partition with one replica is not named: {warnings}");
    eventually("leaders have returned", async || {
        let imbalance = demo.figures("imbalancePercent").await?;
        ensure!(imbalance.values().all(|percent| *percent == 0), "the imbalance is {imbalance:?}");
        Ok(())
    })
    .await
}

/// Looks at the cluster until the roll has done something wrong, and says what.
async fn first_misstep(client: &Client, pod_changes: &Process) -> String {
    let mut looks = tokio::time::interval(Duration::from_millis(100));
    let (mut stopped, mut controller) = (BTreeSet::new(), None);
    loop {
        looks.tick().await;
        // A connection to a stopping broker may fail.
        let mut partitions = client.partitions("orders").await.into_iter().flatten();
        if let Some(found) = partitions.find(|partition| partition.isr.len() < 2) {
            return format!("a broker stopped before the last had caught up: {found:?}");
        }
        // An election may come at any time, so each stop is judged by the last look before it.
        let latest = client.quorum().await.ok().map(|quorum| format!("demo-{}", quorum.leader));
        let changes = pod_changes.stdout();
        let states = changes.split_inclusive('\n').filter_map(|line| line.split_once(' '));
        for (pod, _) in states.filter(|(_, state)| state.starts_with(char::is_numeric)) {
            let is_early = stopped.insert(pod.to_owned()) && stopped.len() < 3;
            if is_early && controller.as_deref() == Some(pod) {
                return format!("the controller {pod} was not the last to stop:\n{changes}");
            }
        }
        controller = latest;
    }
}

async fn a_cluster_that_is_deleted_and_applied_again_keeps_its_id(demo: &Demo) -> Result<()> {
    let (old, claims) = (demo.kube.get(CLUSTER).await?, demo.uids("pvc").await?);
    demo.kube.kubectl(&["delete", CLUSTER]).await?;
    demo.kube.apply(&resource("KafkaCluster", "demo", old["spec"].clone())).await?;
    demo.wait_until_ready().await?;
    let id = &old["status"]["clusterId"];
    ensure!(id.is_string() && demo.kube.get(CLUSTER).await?["status"]["clusterId"] == *id);
    ensure!(demo.uids("pvc").await? == claims);
    Ok(())
}

async fn delete_claims_takes_the_claims_along(demo: &Demo) -> Result<()> {
    demo.edit(json!({"storage": {"deleteClaims": true}})).await?;
    demo.wait_until_ready().await?;
    demo.kube.kubectl(&["delete", CLUSTER]).await?;
    demo.kube
        .wait_for("pvc", "the claims are gone", |list| items(&list["items"]).is_empty())
        .await
        .map(drop)
}
