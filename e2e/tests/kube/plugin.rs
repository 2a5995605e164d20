//! `kubectl-evenkeel` finding a cluster by its name.

use std::process::Command;

use anyhow::Result;
use evenkeel_e2e::{Kube, Output, Process, binary};
use serde_json::{Value, json};

use crate::stock;

pub async fn plugin(kube: &Kube, args: &str, input: &str) -> Result<Output> {
    let mut command = Command::new(binary("kubectl-evenkeel")?);
    command.args(args.split(' ')).args(["--namespace", kube.namespace()]);
    Process::start_with_input(kube.inside(&command), input)?.finish().await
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
    let drain = plugin(&kube, "plan --cluster demo --remove-brokers 0 --name drain", "").await?;
    kube.apply(&drain.success()?).await?;
    let watched = plugin(&kube, "watch drain", "").await?.success()?;
    assert!(watched.contains("InPlace"), "{watched}");
    assert!(
        stock::partitions(&kube).await?.iter().all(|partition| !partition.replicas.contains(&0))
    );

    let beyond = json!({"topic": stock::TOPIC, "partition": 99, "replicas": [1]}).to_string();
    kube.apply(&plugin(&kube, "import --cluster demo --name beyond", &beyond).await?.success()?)
        .await?;
    let stalled = plugin(&kube, "watch pp/beyond", "").await?;
    assert_eq!(stalled.status.code(), Some(1));
    assert!(stalled.stderr.contains("UnknownPartition"), "{}", stalled.stderr);
    Ok(())
}
