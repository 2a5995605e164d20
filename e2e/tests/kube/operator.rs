//! The operator as a workload: its Lease, its reach, its cost at rest, and its removal.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Kube, PATIENCE, Process, eventually, eventually_within};
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, NEXT_IMAGE, PARTITIONS, items, resource, text, wait_for_reason};
use crate::monitoring::the_chart_monitors_what_is_served;

#[tokio::test]
async fn the_operator_is_quiet_replaceable_and_keeps_clusters_apart() -> Result<()> {
    let demo = Demo::start("operator", &["replicas=2"]).await?;
    let brokers = demo.uids("pods").await?;
    let mut writer = demo.start_writer().await?;

    an_attached_cluster_is_managed_while_another_is_unreachable(&demo.kube).await?;
    a_plan_that_cannot_be_read_says_so(&demo.kube).await?;
    a_standby_takes_over(&demo.kube).await?;
    two_hundred_plans_at_rest_are_never_written(&demo.kube).await?;
    nothing_made_carries_the_clusters_own_labels_or_writes_its_spec(&demo).await?;

    demo.kube.load_image(Some(NEXT_IMAGE)).await?;
    demo.kube.install_operator(&["image.tag=next", "log.format=json"]).await?;
    let operator = wait_for_the_next_operator(&demo.kube).await?;
    demo.edit(json!({"moves": {"maxPerBroker": 4}})).await?;
    demo.wait_until_ready().await?;
    // Without a plan, there would be no plan's metrics to check.
    let plan = json!({"cluster": "demo", "topics": [{"name": "watched", "partitions": 1}]});
    demo.kube.apply(&resource("PartitionPlan", "watched", plan)).await?;
    demo.kube.wait_for_condition("pp/watched", "Ready").await?;
    the_chart_monitors_what_is_served(&demo.kube, &operator).await?;
    demo.kube.helm(&["uninstall", "evenkeel", "--wait"]).await?;
    demo.kube.get(CLUSTER).await.context("uninstalling removed the CRDs")?;
    writer.wait_for_progress(PARTITIONS).await?;
    ensure!(
        demo.restarted_since(&brokers).await?.is_empty(),
        "upgrading or uninstalling restarted a broker"
    );
    demo.check_records(writer.finish().await?).await
}

async fn an_attached_cluster_is_managed_while_another_is_unreachable(kube: &Kube) -> Result<()> {
    let attach = |servers: &str, secret: &str| json!({"attach": {"bootstrapServers": servers, "secretName": secret}});
    kube.apply(&resource("KafkaCluster", "lost", attach(&kube.bootstrap("absent"), ""))).await?;
    kube.apply(&resource("PartitionPlan", "lost", json!({"cluster": "lost"}))).await?;
    kube.apply(&resource("KafkaCluster", "attached", attach(&kube.bootstrap("demo"), "login")))
        .await?;
    ensure!(wait_for_reason(kube, "ekc/attached", "InvalidConfig").await?.contains("Secret login"));
    kube.kubectl(&[
        "create",
        "secret",
        "generic",
        "login",
        "--from-literal=client.properties=client.id=test",
    ])
    .await?;
    kube.wait_for_condition("ekc/attached", "Ready").await?;
    let (attached, demo) = (kube.get("ekc/attached").await?, kube.get(CLUSTER).await?);
    ensure!(attached["status"]["clusterId"] == demo["status"]["clusterId"]);
    ensure!(items(&attached["status"]["brokers"]).len() == 3);

    let topics = json!([{"name": "elsewhere", "partitions": 1, "replicationFactor": 1}]);
    let partitions = json!([{"topic": "elsewhere", "partition": 0, "replicas": [2, 1]}]);
    let plan = json!({"cluster": "attached", "topics": topics, "partitions": partitions});
    kube.apply(&resource("PartitionPlan", "elsewhere", plan)).await?;
    kube.wait_for_condition("pp/elsewhere", "Ready").await?;
    ensure!(wait_for_reason(kube, "ekc/lost", "Connecting").await?.contains("absent"));

    kube.kubectl(&["delete", "ekc/lost", "ekc/attached", "--timeout=90s"]).await?;
    kube.kubectl(&["delete", "pp/lost", "pp/elsewhere", "--timeout=90s"]).await.map(drop)
}

/// It stays, so that the standby has to list it along with the others.
async fn a_plan_that_cannot_be_read_says_so(kube: &Kube) -> Result<()> {
    kube.apply(&resource("PartitionPlan", "unreadable", json!({"cluster": "absent"}))).await?;
    wait_for_reason(kube, "pp/unreadable", "ClusterNotFound").await?;
    let too_large = json!({"topic": "t", "partition": 1u64 << 40, "from": [], "to": []});
    let patch = json!({"status": {"moves": [too_large]}}).to_string();
    kube.kubectl(&[
        "patch",
        "pp/unreadable",
        "--subresource=status",
        "--type=merge",
        "--patch",
        &patch,
    ])
    .await?;
    ensure!(wait_for_reason(kube, "pp/unreadable", "InvalidConfig").await?.contains("can't read"));
    Ok(())
}

async fn lease_holder(kube: &Kube) -> Result<String> {
    Ok(text(&kube.get("lease/evenkeel").await?["spec"]["holderIdentity"]).to_owned())
}

/// A rollout ends before its old pods have stopped, and one of those may still hold the Lease.
async fn wait_for_the_next_operator(kube: &Kube) -> Result<String> {
    eventually("the upgraded operator holds the Lease", async || {
        let holder = lease_holder(kube).await?;
        let pod = kube.get(&format!("pod/{holder}")).await?;
        ensure!(pod["spec"]["containers"][0]["image"] == NEXT_IMAGE, "{holder} holds it");
        Ok(holder)
    })
    .await
}

async fn a_standby_takes_over(kube: &Kube) -> Result<()> {
    let first = lease_holder(kube).await?;
    kube.kubectl(&["delete", "pod", &first]).await?;
    kube.patch("pp/orders", json!({"spec": {"mode": "Once"}})).await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    ensure!(lease_holder(kube).await? != first);
    kube.kubectl(&["delete", "pp/unreadable"]).await.map(drop)
}

/// The value of one series of the working operator.
async fn metric(kube: &Kube, series: &str) -> Result<f64> {
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}:8080/proxy/metrics",
        kube.namespace(),
        lease_holder(kube).await?
    );
    evenkeel_e2e::metrics::value(&kube.kubectl(&["get", "--raw", &path]).await?, series)
}

async fn two_hundred_plans_at_rest_are_never_written(kube: &Kube) -> Result<()> {
    let plan = |index| {
        let name = format!("idle-{index}");
        resource(
            "PartitionPlan",
            &name,
            json!({"cluster": "demo", "topics": [{"name": name, "partitions": 1}]}),
        )
    };
    let plans = (0..200).map(plan).collect::<Vec<_>>().join("\n");
    let create = kube.kubectl_command(&["create", "--validate=false", "--filename=-"]);
    Process::start_with_input(create, plans)?.finish().await?.success()?;
    let is_settled = |plan: &Value| {
        let holding = items(&plan["status"]["conditions"]).iter().filter(|c| c["status"] == "True");
        let all = ["Ready", "Available", "Replicated", "FaultTolerant", "LeadersBalanced"];
        holding.map(|condition| text(&condition["type"])).eq(all)
    };
    let before = kube
        .wait_for("pp", "all plans are ready", |list| items(&list["items"]).iter().all(is_settled))
        .await?;

    let passes = async || metric(kube, "evenkeel_operator_reconcile_duration_seconds_count").await;
    let (first, started) = (passes().await?, Instant::now());
    // The operator rests for up to 30 s after each.
    eventually_within(2 * PATIENCE, "a few more passes have run", async || {
        ensure!(passes().await? >= first + 3.0);
        Ok(())
    })
    .await?;
    let (count, took) = (passes().await? - first, started.elapsed());
    ensure!(
        took > Duration::from_secs_f64(count / 2.0),
        "{count} passes in {took:?}: it is not at rest"
    );
    ensure!(kube.get("pp").await?["items"] == before["items"], "a plan at rest was written");

    let labels = format!(r#"kafka_namespace="{}",kafka_cluster="demo""#, kube.namespace());
    ensure!(
        metric(
            kube,
            &format!(r#"evenkeel_plan_partitions{{{labels},plan="idle-7",state="in_place"}}"#)
        )
        .await?
            == 1.0
    );
    let memory = metric(kube, "process_resident_memory_bytes").await? / f64::from(1 << 20);
    println!("with 200 plans at rest the operator holds {memory:.1} MiB");
    ensure!(memory < 40.0, "the operator holds {memory:.1} MiB");
    let all = format!("/apis/evenkeel.dev/v1alpha1/namespaces/{}/partitionplans", kube.namespace());
    kube.kubectl(&["delete", "--raw", &all]).await.map(drop)
}

async fn nothing_made_carries_the_clusters_own_labels_or_writes_its_spec(
    demo: &Demo,
) -> Result<()> {
    let kube = &demo.kube;
    kube.kubectl(&["label", CLUSTER, "app.kubernetes.io/instance=tracked"]).await?;
    let secret = kube.get("secret/demo-cluster-secret").await?;
    // The Service last: only it is watched, so its deletion has the operator find all three gone.
    let made = ["secret/demo-cluster-secret", "pdb/demo", "service/demo"];
    kube.kubectl(&["delete", made[0], made[1], made[2]]).await?;
    for object in made {
        kube.wait_for(object, "it is made again", |_| true).await?;
    }
    ensure!(
        kube.get("secret/demo-cluster-secret").await?["data"] == secret["data"],
        "the secret changed"
    );

    let all = "pods,pvc,services,configmaps,secrets,pdb,pp";
    let tracked = kube
        .kubectl(&["get", all, "--selector=app.kubernetes.io/instance=tracked", "--output=name"])
        .await?;
    ensure!(tracked.is_empty(), "{tracked} carry the tracking label");
    ensure!(kube.get(CLUSTER).await?["metadata"]["generation"] == 1);
    Ok(())
}

#[tokio::test]
async fn an_operator_that_is_limited_to_a_namespace_has_no_rights_in_another() -> Result<()> {
    let kube = Kube::new("rights").await?;
    kube.install_operator(&[]).await?;
    let account = format!("--as=system:serviceaccount:{}:evenkeel", kube.namespace());
    let can = async |args: &[&str]| {
        kube.kubectl(&[&["auth", "can-i", &account], args].concat()).await.is_ok()
    };
    ensure!(can(&["create", "pods"]).await);
    ensure!(!can(&["create", "pods", "--namespace=default"]).await);
    ensure!(!can(&["list", "secrets"]).await);
    Ok(())
}
