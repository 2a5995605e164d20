//! The chart's alerts and dashboard, on a Prometheus that scrapes a real cluster.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{
    Client, Kube, PATIENCE, Port, Process, eventually, eventually_within, repo_path, run, tool,
};
use serde_json::{Value, json};

use crate::demo::{Demo, items, resource, text};

/// What a dashboard's query names if it has nothing to show on a healthy cluster with no store.
const SHOWN_ONLY_AT_TIMES: [&str; 4] = [
    "evenkeel_plan_remaining_bytes",
    "evenkeel_cluster_healing",
    "evenkeel_backup",
    "evenkeel_remote",
];

struct Prometheus {
    url: String,
    folder: tempfile::TempDir,
    _process: (Process, Port),
}

#[tokio::test]
async fn every_panel_has_figures_and_an_alert_fires_and_clears() -> Result<()> {
    let demo = Demo::start("prometheus", &[]).await?;
    let (kube, client) = (&demo.kube, Client::new(&demo.kube.bootstrap("demo")));
    let prometheus = Prometheus::start(kube).await?;
    let writer = demo.start_writer().await?;
    let lone =
        json!([{"name": "lone", "partitions": 1, "replicationFactor": 1, "onlyBrokers": [2]}]);
    kube.apply(&resource("PartitionPlan", "lone", json!({"cluster": "demo", "topics": lone})))
        .await?;
    kube.wait_for_condition("pp/lone", "Ready").await?;
    client.produce("lone", 0, &["unread"]).await?;
    client.commit_offset("reader", "lone", 0).await?;

    for query in dashboard_queries(kube.namespace())? {
        eventually(&format!("{query} has figures"), async || {
            let is_empty = prometheus.query(&query).await?.is_empty();
            ensure!(!is_empty || SHOWN_ONLY_AT_TIMES.iter().any(|it| query.contains(it)));
            Ok(())
        })
        .await?;
    }
    writer.finish().await?;
    let failures = prometheus.query("sum(prometheus_rule_evaluation_failures_total)").await?;
    assert_eq!(failures[0]["value"][1], "0");
    prometheus.wait_for_alerts("ALERTS", &[]).await?;

    // No node has this label, so the broker's next pod stays away.
    let away = json!({"spec": {"nodeSelector": {"away": "true"}}});
    demo.edit(json!({"suspend": true, "podTemplate": away})).await?;
    crate::demo::wait_for_reason(kube, crate::demo::CLUSTER, "Suspended").await?;
    kube.kubectl(&["delete", "pod/demo-2"]).await?;
    let firing = r#"ALERTS{alertstate="firing"}"#;
    prometheus.wait_for_alerts(firing, &["EvenkeelPartitionsOffline"]).await?;
    demo.edit(json!({"suspend": false, "podTemplate": null})).await?;
    demo.wait_until_ready().await?;
    write_targets(kube, prometheus.folder.path()).await?;
    prometheus.wait_for_alerts(firing, &[]).await
}

fn dashboard_queries(namespace: &str) -> Result<Vec<String>> {
    let dashboard: Value =
        fs::read_to_string(repo_path("charts/evenkeel/monitoring/dashboard.json"))?.parse()?;
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let query = |target: &Value| {
        let query = text(&target["expr"]).replace("$__rate_interval", "1m");
        query.replace("$namespace", namespace).replace("$cluster", "demo")
    };
    let queries = Vec::from_iter(targets.map(query));
    ensure!(queries.len() > 40);
    Ok(queries)
}

/// What discovery in Kubernetes would find. Debian's build has none.
async fn write_targets(kube: &Kube, folder: &Path) -> Result<()> {
    let pods = kube.get("pods").await?;
    for (file, port_name) in [("operator.json", "http"), ("brokers.json", "broker-http")] {
        let target = |pod: &Value| {
            let port = items(&pod["spec"]["containers"][0]["ports"])
                .iter()
                .find(|it| it["name"] == port_name)?;
            let mut labels = json!({"__meta_kubernetes_namespace": kube.namespace()});
            for (key, value) in pod["metadata"]["labels"].as_object()? {
                labels[format!(
                    "__meta_kubernetes_pod_label_{}",
                    key.replace(['.', '/', '-'], "_")
                )] = value.clone();
            }
            let address = format!("{}:{}", text(&pod["status"]["podIP"]), port["containerPort"]);
            Some(json!({"targets": [address], "labels": labels}))
        };
        fs::write(
            folder.join(file),
            Value::from_iter(items(&pods["items"]).iter().filter_map(target)).to_string(),
        )?;
    }
    Ok(())
}

impl Prometheus {
    async fn start(kube: &Kube) -> Result<Self> {
        let (folder, port) = (tempfile::tempdir()?, Port::reserve()?);
        write_targets(kube, folder.path()).await?;
        let (only, enabled) =
            ("--show-only=templates/monitoring.yaml", "--set=monitoring.podMonitors.enabled=true");
        let monitors =
            kube.helm(&["template", "evenkeel", "charts/evenkeel", only, enabled]).await?;
        let monitor = monitors.rsplit("---").next().context("there is no monitor")?;
        let monitor =
            monitor.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label");
        let monitor: Value = evenkeel_crds::yaml::from_str(&monitor)?;
        let job = |name: &str, relabelings: &Value| {
            let files = json!([{"files": [format!("{name}.json")]}]);
            json!({"job_name": name, "file_sd_configs": files, "relabel_configs": relabelings})
        };
        let address = format!("127.0.0.1:{}", port.number());
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [repo_path("charts/evenkeel/monitoring/alerts.yaml")],
            "scrape_configs": [
                job("operator", &json!([])),
                job("brokers", &monitor["spec"]["podMetricsEndpoints"][0]["relabelings"]),
                {"job_name": "prometheus", "static_configs": [{"targets": [address]}]},
            ],
        });
        fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let mut command = Command::new(tool("prometheus")?.join("bin/prometheus"));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={address}")).current_dir(folder.path());
        Ok(Self {
            url: format!("http://{address}"),
            _process: (Process::start(command)?, port),
            folder,
        })
    }

    async fn query(&self, query: &str) -> Result<Vec<Value>> {
        let mut promtool = Command::new(tool("promtool")?.join("bin/promtool"));
        promtool.args(["query", "instant", "--format=json", &self.url, query]);
        Ok(serde_json::from_str(&run(promtool).await?)?)
    }

    async fn wait_for_alerts(&self, query: &str, expected: &[&str]) -> Result<()> {
        eventually_within(2 * PATIENCE, &format!("{query} is {expected:?}"), async || {
            let alerts = self.query(query).await?;
            let names =
                BTreeSet::from_iter(alerts.iter().map(|it| text(&it["metric"]["alertname"])));
            ensure!(names.iter().eq(expected), "{names:?}");
            Ok(())
        })
        .await
    }
}
