//! A running KafkaCluster named `demo`, and what the tests ask about it.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Entry, History, Kube, StockClient, Writer, eventually, read_topic, run, tool};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::secrets::kcat_login;

pub const CLUSTER: &str = "ekc/demo";
pub const PARTITIONS: usize = 12;
/// This build under another name, which stands for the next release.
pub const NEXT_IMAGE: &str = "evenkeel:next";

pub struct Demo {
    pub kube: Kube,
}

/// A KafkaCluster or a PartitionPlan.
pub fn resource(kind: &str, name: &str, spec: Value) -> String {
    json!({"apiVersion": "evenkeel.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}).to_string()
}

/// The text of a JSON string, or nothing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a JSON list, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// librdkafka's command line.
pub fn kcat() -> Result<Command> {
    Ok(Command::new(tool("kcat")?.join("bin/kcat")))
}

/// Waits until `Ready` of the current generation gives `reason`, and returns its message.
pub async fn wait_for_reason(kube: &Kube, object: &str, reason: &str) -> Result<String> {
    let message = |found: &Value| {
        let ready = items(&found["status"]["conditions"]).iter().find(|c| c["type"] == "Ready")?;
        let current = ready["observedGeneration"] == found["metadata"]["generation"];
        (current && ready["reason"] == reason).then(|| text(&ready["message"]).to_owned())
    };
    let found = kube
        .wait_for(object, &format!("{object} says {reason}"), |found| message(found).is_some())
        .await?;
    message(&found).context("it was just found")
}

impl Demo {
    /// Three brokers with no TLS or logins, and the topic `orders` with three replicas.
    pub async fn start(test: &str, chart_values: &[&str]) -> Result<Self> {
        Self::start_in(Kube::new(test).await?, chart_values).await
    }

    pub async fn start_in(kube: Kube, chart_values: &[&str]) -> Result<Self> {
        let demo = Self { kube };
        demo.kube.install_operator(chart_values).await?;
        demo.kube
            .apply(&resource("KafkaCluster", "demo", json!({"brokers": 3, "auth": "None"})))
            .await?;
        demo.add_orders().await?;
        Ok(demo)
    }

    /// Declares the topic `orders`, and waits for it and for the cluster.
    pub async fn add_orders(&self) -> Result<()> {
        let topic = json!({"name": "orders", "partitions": PARTITIONS, "replicationFactor": 3});
        let plan = json!({"cluster": "demo", "topics": [topic]});
        self.kube.apply(&resource("PartitionPlan", "orders", plan)).await?;
        self.wait_until_ready().await?;
        self.kube.wait_for_condition("pp/orders", "Ready").await.map(drop)
    }

    /// Each broker's row in the status.
    pub async fn rows(&self) -> Result<Vec<Value>> {
        Ok(items(&self.kube.get(CLUSTER).await?["status"]["brokers"]).to_vec())
    }

    pub async fn edit(&self, spec: Value) -> Result<()> {
        self.kube.patch(CLUSTER, json!({"spec": spec})).await
    }

    /// Also waits for kube-proxy, which may hear of the ready pods a second after the operator.
    pub async fn wait_until_ready(&self) -> Result<()> {
        self.kube.wait_for_condition(CLUSTER, "Ready").await?;
        let dial = || TcpStream::connect(self.kube.bootstrap("demo"));
        let is_routed = async || Ok(timeout(Duration::from_secs(2), dial()).await?.map(drop)?);
        eventually("the Service has a route to a broker", is_routed).await
    }

    /// Waits until the cluster is stalled for `reason`, and returns the message.
    pub async fn wait_until_stalled(&self, reason: &str) -> Result<String> {
        let stalled = self.kube.wait_for_condition(CLUSTER, "Stalled").await?;
        ensure!(stalled["reason"] == reason, "expected {reason}: {stalled}");
        Ok(text(&stalled["message"]).to_owned())
    }

    /// The uid of each of the cluster's `pods` or `pvc`, by name.
    pub async fn uids(&self, kind: &str) -> Result<BTreeMap<String, String>> {
        let list = self
            .kube
            .kubectl(&["get", kind, "--selector=evenkeel.dev/cluster=demo", "--output=json"])
            .await?;
        let list: Value = serde_json::from_str(&list)?;
        let field = |item: &Value, name| text(&item["metadata"][name]).to_owned();
        Ok(items(&list["items"])
            .iter()
            .map(|item| (field(item, "name"), field(item, "uid")))
            .collect())
    }

    /// The pods that are no longer those in `before`.
    pub async fn restarted_since(&self, before: &BTreeMap<String, String>) -> Result<Vec<String>> {
        let now = self.uids("pods").await?;
        Ok(before.keys().filter(|name| now.get(*name) != before.get(*name)).cloned().collect())
    }

    /// Waits until a pod has been replaced, and the new one is ready.
    pub async fn wait_for_new_pod(
        &self,
        name: &str,
        before: &BTreeMap<String, String>,
    ) -> Result<()> {
        let pod = format!("pod/{name}");
        self.kube
            .wait_for(&pod, "the pod is back", |pod| pod["metadata"]["uid"] != before[name])
            .await?;
        self.kube.wait_for_condition(&pod, "Ready").await.map(drop)
    }

    /// One figure of each broker's row in the status, by id.
    pub async fn figures(&self, name: &str) -> Result<BTreeMap<i64, i64>> {
        let cluster = self.kube.get(CLUSTER).await?;
        let figure = |row: &Value| Some((row["id"].as_i64()?, row[name].as_i64()?));
        Ok(items(&cluster["status"]["brokers"]).iter().filter_map(figure).collect())
    }

    /// Starts librdkafka writing to `orders` with `acks=all`.
    pub async fn start_writer(&self) -> Result<Writer> {
        let producer =
            StockClient::Confluent.produce(&self.kube.bootstrap("demo"), "orders", "none")?;
        let mut writer = Writer::start(self.kube.inside(&producer), "writer", 100, 100)?;
        writer.wait_for_progress(PARTITIONS).await?;
        Ok(writer)
    }

    /// Reads a whole topic, a record on each line.
    pub async fn read(&self, cluster: &str, topic: &str) -> Result<String> {
        eventually("the topic can be read", async || {
            let mut reader = read_topic(&self.kube.bootstrap(cluster), topic)?;
            reader.arg("-e").args(kcat_login(&self.kube, cluster).await?);
            run(self.kube.inside(&reader)).await
        })
        .await
    }

    /// Fails unless `orders` holds each of these once, in order.
    pub async fn check_records(&self, acknowledged: Vec<Entry>) -> Result<()> {
        let log = Entry::parse_all(&self.read("demo", "orders").await?)?;
        History { acknowledged, log, ..History::default() }.check()
    }
}
