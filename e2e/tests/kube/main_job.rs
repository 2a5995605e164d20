//! Edit a PartitionPlan, and replicas and leaders follow.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use evenkeel_e2e::{BrokerId, Entry, Kube, Process};
use serde_json::json;

use crate::stock::{self, PARTITIONS, TOPIC};

const BEFORE: [&[BrokerId]; 3] = [&[0, 1, 2], &[1, 2, 3], &[2, 3, 0]];
/// Other brokers, only another order, and another replication factor.
const AFTER: [&[BrokerId]; 3] = [&[3, 1, 2], &[3, 2, 1], &[2, 3, 0, 1]];

#[tokio::test]
async fn an_edited_plan_is_carried_out_under_load_though_the_operator_and_a_broker_die()
-> Result<()> {
    let kube = Kube::new("main-job").await?;
    stock::start_the_examples(&kube).await?;
    let mut writer = stock::start_writing(&kube).await?;
    edit_plan(&kube, &BEFORE).await?;
    expect_ready(&kube, &BEFORE).await?;
    time_small_edits(&kube).await?;

    // At this rate the move would outlast the test, so the faults are sure to strike in its middle.
    let mut acknowledged = write_megabytes(&kube).await?;
    kube.patch("ekc/demo", json!({"spec": {"moves": {"throttle": "20Ki"}}})).await?;
    kube.wait_for_condition("ekc/demo", "Ready").await?;
    edit_plan(&kube, &AFTER).await?;
    kube.wait_for("pp/orders", "partition 0 moves", |plan| {
        plan["status"]["moves"]
            .as_array()
            .is_some_and(|moves| moves.iter().any(|step| step["partition"] == 0))
    })
    .await?;
    kill_the_operator(&kube).await?;
    writer.wait_for_progress(PARTITIONS).await?;
    delete_a_broker_pod(&kube, "demo-1").await?;
    writer.wait_for_progress(PARTITIONS).await?;
    let moving = &stock::partitions(&kube).await?[0];
    assert!(
        moving.replicas.len() == 4 && !moving.isr.contains(&3),
        "the move is still on: {moving:?}"
    );

    kube.patch("ekc/demo", json!({"spec": {"moves": {"throttle": "100Mi"}}})).await?;
    expect_ready(&kube, &AFTER).await?;
    a_plan_that_names_broker_9_stalls_until_it_is_mended(&kube).await?;

    writer.wait_for_progress(PARTITIONS).await?;
    acknowledged.extend(writer.finish().await?);
    stock::read_back(&kube, acknowledged).await
}

async fn edit_plan(kube: &Kube, placements: &[&[BrokerId]]) -> Result<()> {
    let exact =
        |(index, replicas)| json!({"topic": TOPIC, "partition": index, "replicas": replicas});
    let partitions: Vec<_> = placements.iter().enumerate().map(exact).collect();
    kube.patch("pp/orders", json!({"spec": {"partitions": partitions}})).await
}

async fn expect_ready(kube: &Kube, placements: &[&[BrokerId]]) -> Result<()> {
    kube.wait_for_condition("pp/orders", "Ready").await?;
    expect_in_place(kube, placements).await
}

/// Looks once and doesn't wait, since `Ready` must never come before the brokers agree.
async fn expect_in_place(kube: &Kube, placements: &[&[BrokerId]]) -> Result<()> {
    for (found, &wanted) in stock::partitions(kube).await?.iter().zip(placements) {
        assert_eq!(
            (&found.replicas[..], found.leader, found.isr.len()),
            (wanted, Some(wanted[0]), wanted.len())
        );
    }
    Ok(())
}

async fn time_small_edits(kube: &Kube) -> Result<()> {
    let mut times = Vec::new();
    for first in [AFTER[0], BEFORE[0]].repeat(2) {
        let placements = [first, BEFORE[1], BEFORE[2]];
        let edited = Instant::now();
        edit_plan(kube, &placements).await?;
        kube.wait_for_condition("pp/orders", "Ready").await?;
        times.push(edited.elapsed());
        expect_in_place(kube, &placements).await?;
    }
    // Not `eprintln!`, which the test runner would hide.
    Ok(writeln!(
        std::io::stderr(),
        "from `kubectl patch` to Ready, moving a small leader: {times:.2?}"
    )?)
}

/// About 5 MB a partition, since the value is also the key.
async fn write_megabytes(kube: &Kube) -> Result<Vec<Entry>> {
    let padding = "x".repeat(10_000);
    let lines: String = (0..1500).map(|number| format!("bulk-{number} {padding}\n")).collect();
    Entry::parse_all(
        &Process::start_with_input(stock::producer(kube).await?, lines)?
            .finish()
            .await?
            .success()?,
    )
}

async fn kill_the_operator(kube: &Kube) -> Result<()> {
    let name = kube
        .kubectl(&[
            "get",
            "pods",
            "--selector=app.kubernetes.io/name=evenkeel-operator",
            "--output=name",
        ])
        .await?;
    let pod = kube.get(name.trim()).await?;
    assert_eq!(
        pod["status"]["containerStatuses"][0]["restartCount"], 0,
        "the operator crashed by itself"
    );
    kube.kill_container(&pod).await?;
    let restarted =
        |pod: &serde_json::Value| pod["status"]["containerStatuses"][0]["restartCount"] == 1;
    kube.wait_for(name.trim(), "the operator restarts", restarted).await.map(drop)
}

async fn delete_a_broker_pod(kube: &Kube, name: &str) -> Result<()> {
    let (pod, claim) = (format!("pod/{name}"), format!("pvc/{name}"));
    let (old_pod, old_claim) = (kube.get(&pod).await?, kube.get(&claim).await?);
    kube.kubectl(&["delete", &pod]).await?;
    kube.wait_for(&pod, "the pod returns", |new| {
        new["metadata"]["uid"] != old_pod["metadata"]["uid"]
    })
    .await?;
    kube.wait_for_condition(&pod, "Ready").await?;
    assert_eq!(kube.get(&claim).await?["spec"]["volumeName"], old_claim["spec"]["volumeName"]);
    Ok(())
}

async fn a_plan_that_names_broker_9_stalls_until_it_is_mended(kube: &Kube) -> Result<()> {
    edit_plan(kube, &[&[9, 1, 2], AFTER[1], AFTER[2]]).await?;
    let stalled = kube.wait_for_condition("pp/orders", "Stalled").await?;
    assert_eq!(stalled["reason"], "UnknownBroker");
    assert!(
        stalled["message"].as_str().is_some_and(|message| message.contains("broker 9")),
        "{stalled}"
    );
    expect_in_place(kube, &AFTER).await?;
    edit_plan(kube, &AFTER).await?;
    expect_ready(kube, &AFTER).await
}
