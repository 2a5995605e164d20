//! Topics that exist are taken into Git, and deleted from there.

use anyhow::{Result, ensure};
use evenkeel_e2e::Client;
use serde_json::{Value, json};

use crate::demo::{Demo, PARTITIONS, items, text, wait_for_reason};
use crate::plugin::plugin;

#[tokio::test]
async fn exported_topics_are_kept_made_again_with_a_warning_and_deleted_on_request() -> Result<()> {
    let demo = Demo::start("topics", &[]).await?;
    let (kube, client) = (&demo.kube, Client::new(&demo.kube.bootstrap("demo")));
    let mut writer = demo.start_writer().await?;
    kube.kubectl(&["delete", "pp/orders"]).await?;
    let configs = [("cleanup.policy", "compact,delete"), ("retention.ms", "9007199254740993")];
    // YAML would take this name for a number.
    client.create_topic_on("1e3", &[&[2, 0], &[1, 2]], &configs).await?;
    client.create_topic("old", 2, 3, &[]).await?;

    let exported = plugin(kube, "export --cluster demo", "").await?.success()?;
    kube.apply(&exported).await?;
    kube.apply(
        &plugin(kube, "export --cluster demo --topics 1* --placements --name one", "")
            .await?
            .success()?,
    )
    .await?;
    for plan in ["pp/demo-topics", "pp/one-topics", "pp/one-placements"] {
        kube.wait_for_condition(plan, "Ready").await?;
        let changes = kube.kubectl(&["events", "--for", plan]).await?;
        ensure!(!["Topic", "Moves", "Adding"].iter().any(|it| changes.contains(it)), "{changes}");
    }
    let mut topics = kube.get("pp/demo-topics").await?["spec"]["topics"].take();
    let config = Value::from_iter(configs);
    assert_eq!(
        topics[0],
        json!({"name": "1e3", "partitions": 2, "replicationFactor": 2, "config": config})
    );
    assert_eq!(topics[1], json!({"name": "old", "partitions": 2, "replicationFactor": 3}));

    client.delete_topic("old").await?;
    let warns = |plan: &Value| plan["status"].to_string().contains("without the old records: old");
    kube.wait_for("pp/demo-topics", "the topic is made again", warns).await?;
    // Events are sent in the background, so one may follow the status that it tells of.
    let is_warning = |it: &Value| it["reason"] == "TopicRecreated" && it["type"] == "Warning";
    kube.wait_for("events", "an Event warns", |all| items(&all["items"]).iter().any(is_warning))
        .await?;

    topics[1]["state"] = "Absent".into();
    kube.patch("pp/demo-topics", json!({"spec": {"mode": "DryRun", "topics": topics}})).await?;
    let message = wait_for_reason(kube, "pp/demo-topics", "DryRun").await?;
    ensure!(
        message.contains("old (2 partitions") && message.contains("would be deleted"),
        "{message}"
    );
    ensure!(client.partitions("old").await?.len() == 2);
    kube.patch("pp/demo-topics", json!({"spec": {"mode": "Keep"}})).await?;
    kube.wait_for_condition("pp/demo-topics", "Ready").await?;
    let left: Value =
        plugin(kube, "export --cluster demo -o json", "").await?.success()?.parse()?;
    let left = items(&left["items"][0]["spec"]["topics"]).iter();
    assert_eq!(Vec::from_iter(left.map(|topic| text(&topic["name"]))), ["1e3", "orders"]);

    writer.wait_for_progress(PARTITIONS).await?;
    demo.check_records(writer.finish().await?).await
}
