//! What librdkafka sees of a cluster named `demo` and its topic `orders`. The operator's word is not taken.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{
    BrokerId, Entry, History, Kube, Partition, StockClient, Writer, eventually, read_topic, run,
};
use serde_json::Value;

use crate::secrets::{kcat_login, librdkafka_settings};

pub const TOPIC: &str = "orders";
/// As in `examples/plan.yaml`.
pub const PARTITIONS: usize = 6;

/// Installs the operator, applies the first two examples, and waits until both are ready.
pub async fn start_the_examples(kube: &Kube) -> Result<()> {
    kube.install_operator(&[]).await?;
    kube.kubectl(&["apply", "-f", "examples/plan.yaml", "-f", "examples/cluster.yaml"]).await?;
    kube.wait_for_condition("ekc/demo", "Ready").await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    Ok(())
}

/// An idempotent producer with `acks=all`.
pub async fn producer(kube: &Kube) -> Result<Command> {
    let mut producer = StockClient::Confluent.produce(&kube.bootstrap("demo"), TOPIC, "none")?;
    Ok(kube.inside(producer.args(librdkafka_settings(kube, "demo").await?)))
}

/// Starts writing, and returns once every partition has taken a record.
pub async fn start_writing(kube: &Kube) -> Result<Writer> {
    let mut writer = Writer::start(producer(kube).await?, "steady", 50, 20)?;
    writer.wait_for_progress(PARTITIONS).await?;
    Ok(writer)
}

/// The topic's partitions, by index. kcat doesn't show leader epochs.
pub async fn partitions(kube: &Kube) -> Result<Vec<Partition>> {
    let mut kcat = crate::demo::kcat()?;
    kcat.args(["-L", "-J", "-m", "20", "-b", &kube.bootstrap("demo"), "-t", TOPIC]);
    kcat.args(kcat_login(kube, "demo").await?);
    let metadata: Value = serde_json::from_str(&run(kube.inside(&kcat)).await?)?;
    let mut listed = metadata["topics"][0]["partitions"]
        .as_array()
        .context("kcat listed no partitions")?
        .clone();
    listed.sort_by_key(|partition| partition["partition"].as_i64());
    let id = |value: &Value| value.as_i64().map(|id| id as BrokerId).filter(|&id| id >= 0);
    let ids = |list: &Value| {
        list.as_array().into_iter().flatten().filter_map(|broker| id(&broker["id"])).collect()
    };
    let partitions = listed.iter().map(|partition| {
        let mut isr: Vec<_> = ids(&partition["isrs"]);
        isr.sort_unstable();
        Partition {
            leader: id(&partition["leader"]),
            leader_epoch: -1,
            replicas: ids(&partition["replicas"]),
            isr,
        }
    });
    Ok(partitions.collect())
}

/// Waits until every replica of every partition is in sync.
pub async fn wait_until_in_sync(kube: &Kube) -> Result<()> {
    eventually("every replica is in sync", async || {
        let partitions = partitions(kube).await?;
        ensure!(
            partitions.iter().all(|partition| partition.isr.len() == partition.replicas.len()),
            "{partitions:?}"
        );
        Ok(())
    })
    .await
}

/// Reads the whole topic, and fails unless it holds each acknowledged record once, in order.
pub async fn read_back(kube: &Kube, acknowledged: Vec<Entry>) -> Result<()> {
    let mut reader = read_topic(&kube.bootstrap("demo"), TOPIC)?;
    reader.arg("-e").args(kcat_login(kube, "demo").await?);
    let log = Entry::parse_all(&run(kube.inside(&reader)).await?)?;
    History { acknowledged, consumed: Vec::new(), log }.check()
}
