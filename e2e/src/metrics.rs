//! Pages of metrics, and what the chart and the docs expect of them.

use std::fs::read_to_string;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::{BrokerId, Cluster, eventually, repo_path};

const OPERATORS: [&str; 3] = ["evenkeel_operator_", "evenkeel_cluster_", "evenkeel_plan_"];

/// A program that serves metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Broker,
    Operator,
}

/// The value of one series, written as on the page.
pub fn value(page: &str, series: &str) -> Result<f64> {
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("{series} is not in:\n{page}"))?.parse()?)
}

impl Cluster {
    /// The value of one series of a broker.
    pub async fn metric(&self, broker: BrokerId, series: &str) -> Result<f64> {
        value(&self.broker(broker).http_get("/metrics").await?.1, series)
    }

    /// Waits until a series has this value.
    pub async fn wait_for_metric(&self, broker: BrokerId, series: &str, wanted: f64) -> Result<()> {
        eventually(&format!("{series} is {wanted}"), async || {
            let value = self.metric(broker, series).await?;
            ensure!(value == wanted, "it is {value}");
            Ok(())
        })
        .await
    }
}

/// Fails unless `page` has each series of the program's that the alerts and the dashboard select,
/// and the docs list the same metrics as the page.
pub fn check_page(program: Program, page: &str) -> Result<()> {
    let is_ours = |name: &str| {
        name.starts_with("process_")
            || OPERATORS.iter().any(|it| name.starts_with(it)) == (program == Program::Operator)
    };
    let selector = Regex::new(r"\b((?:evenkeel|process)_\w+)(\{[^}]*\})?")?;
    // Those with a variable are a target's labels, which Prometheus adds.
    let fixed_label = Regex::new(r#"\w+="\w+""#)?;
    for file in ["alerts.yaml", "dashboard.json"] {
        let text = read_to_string(repo_path("charts/evenkeel/monitoring").join(file))?;
        let text = text.replace("\\\"", "\"");
        let used: Vec<_> = selector.captures_iter(&text).filter(|it| is_ours(&it[1])).collect();
        ensure!(!used.is_empty(), "{file} uses nothing of the {program:?}");
        for found in used {
            let labels = found.get(2).map_or("", |labels| labels.as_str());
            let matches = |line: &str| {
                line.split(['{', ' ']).next() == Some(&found[1])
                    && fixed_label.find_iter(labels).all(|label| line.contains(label.as_str()))
            };
            ensure!(page.lines().any(matches), "{file} uses {}, not in:\n{page}", &found[0]);
        }
    }

    let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let mut served: Vec<_> = types
        .map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }))
        .collect();
    let docs = read_to_string(repo_path("docs/monitoring.md"))?;
    let mut listed: Vec<_> =
        selector.captures_iter(&docs).map(|it| it[1].to_owned()).filter(|it| is_ours(it)).collect();
    served.retain(|name| !listed.contains(name));
    ensure!(served.is_empty(), "docs/monitoring.md lacks {served:?}");
    listed.retain(|name| !page.contains(&format!("# TYPE {} ", name.trim_end_matches("_total"))));
    ensure!(listed.is_empty(), "docs/monitoring.md lists {listed:?}, which is not served");
    Ok(())
}
