//! `kubectl-evenkeel` finding a cluster by its name.

use std::process::Command;

use anyhow::Result;
use evenkeel_e2e::{Kube, Output, PATIENCE, Partition, Process, binary};
use serde_json::{Value, json};

use crate::stock;

pub async fn plugin(kube: &Kube, args: &str, input: &str) -> Result<Output> {
    let mut command = Command::new(binary("kubectl-evenkeel")?);
    command.args(args.split(' ')).args(["--namespace", kube.namespace()]);
    // `recover` waits while every broker is restarted.
    Process::start_with_input(kube.inside(&command), input)?.finish_within(3 * PATIENCE).await
}

#[tokio::test]
async fn the_plugin_plans_through_port_forwards_and_watches_the_operator() -> Result<()> {
    let kube = Kube::new("plugin").await?;
    stock::start_the_examples(&kube).await?;
    let status: Value =
        plugin(&kube, "status --cluster demo -o json", "").await?.success()?.parse()?;
    assert_eq!(status["brokers"].as_array().map(Vec::len), Some(4));
    let misspelt = plugin(&kube, "status --cluster dmeo", "").await?;
    assert!(
        misspelt.stderr.contains("has no KafkaCluster dmeo, but it has demo"),
        "{}",
        misspelt.stderr
    );

    kube.kubectl(&["delete", "pp/orders"]).await?;
    let before = stock::partitions(&kube).await?;
    let drain = plugin(&kube, "plan --cluster demo --remove-brokers 0 --name drain", "").await?;
    kube.apply(&drain.success()?).await?;
    let watched = plugin(&kube, "watch drain", "").await?.success()?;
    assert!(watched.contains("InPlace"), "{watched}");
    assert!(
        stock::partitions(&kube).await?.iter().all(|partition| !partition.replicas.contains(&0))
    );

    // The way back outlasts the operator.
    kube.kubectl(&["delete", "pods", "--selector=app.kubernetes.io/name=evenkeel-operator"])
        .await?;
    kube.apply(&plugin(&kube, "undo drain --name back", "").await?.success()?).await?;
    plugin(&kube, "watch back", "").await?.success()?;
    let lists = |all: Vec<Partition>| Vec::from_iter(all.into_iter().map(|it| it.replicas));
    assert_eq!(lists(stock::partitions(&kube).await?), lists(before));

    let leads = async |id| {
        kube.wait_for_condition("ekc/demo", "Ready").await?;
        anyhow::Ok(stock::partitions(&kube).await?.iter().any(|it| it.leader == Some(id)))
    };
    for (demote, is_leader) in [(json!([1]), false), (json!(null), true)] {
        kube.patch("ekc/demo", json!({"spec": {"leaderRebalance": {"demote": demote}}})).await?;
        assert_eq!(leads(1).await?, is_leader, "with demote: {demote}");
    }

    let beyond = json!({"topic": stock::TOPIC, "partition": 99, "replicas": [1]}).to_string();
    kube.apply(&plugin(&kube, "import --cluster demo --name beyond", &beyond).await?.success()?)
        .await?;
    let stalled = plugin(&kube, "watch pp/beyond", "").await?;
    assert_eq!(stalled.status.code(), Some(1));
    assert!(stalled.stderr.contains("UnknownPartition"), "{}", stalled.stderr);
    let nothing = plugin(&kube, "undo beyond", "").await?;
    assert!(nothing.stderr.contains("there is nothing to undo"), "{}", nothing.stderr);
    Ok(())
}
