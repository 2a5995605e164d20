//! Tiered storage on MinIO: turned on under load, through healing and scaling, to a restore.

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Authority, Entry, History, Kube, Minio, metrics};
use serde_json::{Value, json};

use crate::an_outage::{broker_on, wait_for_phase, write_megabytes};
use crate::demo::{CLUSTER, Demo, PARTITIONS, items, resource, text, wait_for_reason};

const BULK_MEGABYTES: u32 = 40;

async fn apply_login(kube: &Kube, minio: &Minio, key: &str) -> Result<()> {
    let mut keys = minio.login();
    keys.insert("AWS_SECRET_ACCESS_KEY".into(), format!("{key}\n"));
    keys.extend(minio.ca().map(|pem| ("ca.crt".into(), pem.into())));
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": keys});
    kube.apply(&secret.to_string()).await
}

fn store() -> Value {
    json!({"url": Minio::URL, "secretName": "login"})
}

#[tokio::test]
async fn a_tiered_cluster_heals_and_scales_by_tails_and_is_restored_once_its_namespace_is_gone()
-> Result<()> {
    let kube = Kube::exclusive("tiering").await?;
    let hub =
        kube.kubectl(&["get", "--raw=/api/v1/namespaces/default/endpoints/kubernetes"]).await?;
    let hub: Value = serde_json::from_str(&hub)?;
    let hub = text(&hub["subsets"][0]["addresses"][0]["ip"]);
    let minio = Minio::start_on(hub, Some(Authority::new()?)).await?;
    let zoned = ["get", "nodes", "--selector=topology.kubernetes.io/zone", "--output=name"];
    let names = kube.kubectl(&zoned).await?.replace("node/", "");
    let nodes = Vec::from_iter(names.lines());
    let pinned = format!(r"nodeSelector.kubernetes\.io/hostname={}", nodes[0]);
    let demo = Demo::start_in(kube, &[&pinned]).await?;
    let bulk = write_megabytes(&demo.kube, "bulk", BULK_MEGABYTES).await?;
    let mut writer = demo.start_writer().await?;

    a_bad_login_is_reported_and_a_good_one_begins_backups(&demo, &minio).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    healing_scaling_and_moving_copy_only_tails(&demo, nodes[1]).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    let orders = writer.finish().await?;

    // Until Kubernetes notices the dead node, it may schedule the next operator there.
    let is_shunned =
        |node: &Value| items(&node["spec"]["taints"]).iter().any(|it| it["effect"] == "NoSchedule");
    demo.kube.wait_for(&format!("node/{}", nodes[1]), "it is tainted", is_shunned).await?;
    let id = wait_for_backup(&demo.kube).await?;
    demo.kube.kubectl(&["delete", "namespace", demo.kube.namespace(), "--wait=false"]).await?;
    let restored = Demo { kube: demo.kube.neighbour("restored").await? };
    restore(&restored, &minio, &id).await?;
    restored.check_records(orders).await?;
    let log = Entry::parse_all(&restored.read("demo", "bulk").await?)?;
    History { acknowledged: bulk, log, ..History::default() }.check()
}

async fn a_bad_login_is_reported_and_a_good_one_begins_backups(
    demo: &Demo,
    minio: &Minio,
) -> Result<()> {
    let (kube, pods) = (&demo.kube, demo.uids("pods").await?);
    demo.edit(json!({"tieredStorage": store(), "config": {"remote.upload.interval.ms": 2000}}))
        .await?;
    let message = wait_for_reason(kube, CLUSTER, "InvalidConfig").await?;
    ensure!(message.contains("Secret login") && message.contains("does not exist"), "{message}");
    assert_eq!(demo.restarted_since(&pods).await?, [""; 0]);

    apply_login(kube, minio, "a-wrong-key").await?;
    let failing = kube.wait_for(CLUSTER, "the store's answer is reported", |cluster| {
        let mut conditions = items(&cluster["status"]["conditions"]).iter();
        conditions.any(|it| it["type"] == "Stalled" && it["reason"] == "StoreFailing")
    });
    let status = failing.await?["status"].to_string();
    ensure!(
        status.contains("SignatureDoesNotMatch") && !status.contains("a-wrong-key"),
        "{status}"
    );

    apply_login(kube, minio, Minio::KEY).await?;
    kube.wait_for_condition(CLUSTER, "BackedUp").await?;
    demo.wait_until_ready().await?;
    let refusal =
        demo.edit(json!({"tieredStorage": null})).await.err().context("it was removed")?;
    ensure!(refusal.to_string().contains("can't be removed"), "{refusal}");
    Ok(())
}

async fn healing_scaling_and_moving_copy_only_tails(demo: &Demo, node: &str) -> Result<()> {
    let (kube, before) = (&demo.kube, demo.uids("pods").await?);
    let lost = broker_on(kube, node).await?;
    demo.edit(json!({"healing": {"afterSeconds": 10}})).await?;
    kube.fault(&["stop-node", node]).await?;
    wait_for_phase(kube, "Rebuilt").await?;
    demo.edit(json!({"brokers": 4})).await?;
    demo.wait_until_ready().await?;

    let mut new = Vec::from_iter(demo.figures("replicas").await?.into_keys());
    new.retain(|id| *id != lost && !before.contains_key(&format!("demo-{id}")));
    ensure!(new.len() == 2, "{new:?}");
    let placements = [0, 1].map(|it| json!({"topic": "bulk", "partition": it, "replicas": new}));
    let plan = json!({"cluster": "demo", "partitions": placements});
    kube.kubectl(&["delete", "pp/bulk"]).await?;
    kube.apply(&resource("PartitionPlan", "moved", plan)).await?;
    kube.wait_for_condition("pp/moved", "Ready").await?;
    for id in new {
        let path =
            format!("/api/v1/namespaces/{}/pods/demo-{id}:9094/proxy/metrics", kube.namespace());
        let page = kube.kubectl(&["get", "--raw", &path]).await?;
        let copied = metrics::value(&page, "evenkeel_replicated_bytes_total")?;
        ensure!(
            copied < f64::from(BULK_MEGABYTES) * 1e6 / 4.0,
            "broker {id} has copied {copied} bytes"
        );
    }
    Ok(())
}

/// Waits for a backup that begins after this call, and returns the cluster's id.
async fn wait_for_backup(kube: &Kube) -> Result<String> {
    let mut now = std::process::Command::new("date");
    now.args(["--utc", "+%FT%TZ"]);
    let now = evenkeel_e2e::run(now).await?;
    let is_new = |cluster: &Value| text(&cluster["status"]["lastBackupTime"]) > now.trim();
    let cluster = kube.wait_for(CLUSTER, "the backup is new", is_new).await?;
    Ok(text(&cluster["status"]["clusterId"]).to_owned())
}

/// With fewer brokers, with TLS and logins, and beside a plan that would make `orders` afresh.
async fn restore(demo: &Demo, minio: &Minio, id: &str) -> Result<()> {
    let (kube, mut store) = (&demo.kube, store());
    kube.install_operator(&[]).await?;
    apply_login(kube, minio, Minio::KEY).await?;
    store["restoreFrom"] = "misspelt".into();
    let topics = json!([{"name": "orders", "partitions": PARTITIONS}]);
    kube.apply(&resource("PartitionPlan", "orders", json!({"cluster": "demo", "topics": topics})))
        .await?;
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 2, "tieredStorage": store})))
        .await?;
    let message = wait_for_reason(kube, CLUSTER, "RestoreFailing").await?;
    ensure!(message.contains(id), "{message}");

    demo.edit(json!({"tieredStorage": {"restoreFrom": id}})).await?;
    demo.wait_until_ready().await?;
    kube.wait_for_condition(CLUSTER, "BackedUp").await?;
    kube.wait_for_condition("pp/orders", "Ready").await.map(drop)
}
