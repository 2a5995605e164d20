//! What Prometheus and a log collector get from a running operator and its brokers.

use anyhow::{Result, ensure};
use evenkeel_e2e::metrics::{Program, check_page, value};
use evenkeel_e2e::{Kube, eventually, repo_path};
use serde_json::Value;

use crate::demo::{items, text};

/// `operator` is the pod that holds the Lease, with JSON logs.
pub async fn the_chart_monitors_what_is_served(kube: &Kube, operator: &str) -> Result<()> {
    let path =
        format!("/api/v1/namespaces/{}/pods/{operator}:8080/proxy/metrics", kube.namespace());
    let scrape = async || kube.kubectl(&["get", "--raw", &path]).await;
    eventually("the operator's page is complete", async || {
        check_page(Program::Operator, &scrape().await?)
    })
    .await?;
    the_monitors_name_the_pods_ports_and_labels(kube, operator).await?;

    let passes =
        async || value(&scrape().await?, "evenkeel_operator_reconcile_duration_seconds_count");
    let logs = async || {
        let mut logs = Vec::new();
        for pod in [operator, "demo-0", "demo-1", "demo-2"] {
            logs.push(kube.kubectl(&["logs", pod]).await?);
        }
        anyhow::Ok(logs)
    };
    let logs = eventually("a whole pass goes by with nothing logged", async || {
        let (before, first) = (logs().await?, passes().await?);
        eventually("two passes end", async || {
            ensure!(passes().await? >= first + 2.0);
            Ok(())
        })
        .await?;
        let after = logs().await?;
        ensure!(after == before, "they logged:\n{}", after.join("\n"));
        Ok(after)
    })
    .await?;
    let lines: Vec<Value> = logs[0].lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    ensure!(lines.iter().any(|line| line["identity"] == operator), "{}", logs[0]);
    Ok(())
}

async fn the_monitors_name_the_pods_ports_and_labels(kube: &Kube, operator: &str) -> Result<()> {
    let chart = repo_path("charts/evenkeel").display().to_string();
    let only = "--show-only=templates/monitoring.yaml";
    let enabled = "--set=monitoring.podMonitors.enabled=true";
    let monitors = kube.helm(&["template", "evenkeel", &chart, only, enabled]).await?;
    let ports: Vec<_> =
        monitors.lines().filter_map(|it| it.trim().strip_prefix("- port: ")).collect();
    ensure!(ports.len() == 2, "{monitors}");
    let broker = kube.get("pod/demo-0").await?;
    for (pod, port) in
        [(&kube.get(&format!("pod/{operator}")).await?, ports[0]), (&broker, ports[1])]
    {
        let probed = &pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]["port"];
        let is_http = |it: &Value| {
            text(&it["name"]) == port && (it["name"] == *probed || it["containerPort"] == *probed)
        };
        ensure!(items(&pod["spec"]["containers"][0]["ports"]).iter().any(is_http), "{port}: {pod}");
    }
    for (label, expected) in [("evenkeel.dev/cluster", "demo"), ("evenkeel.dev/broker", "0")] {
        let discovered =
            format!("[__meta_kubernetes_pod_label_{}]", label.replace(['.', '/'], "_"));
        ensure!(monitors.contains(&discovered) && broker["metadata"]["labels"][label] == expected);
    }
    Ok(())
}
