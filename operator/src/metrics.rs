//! The operator's Prometheus metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use evenkeel_crds::{HealingPhase, KafkaClusterStatus, PartitionPlanStatus, condition::Condition};
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::{
        MetricType,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use crate::cache::Key;

/// The statuses that one pass over a cluster left.
#[derive(Default)]
pub struct Statuses {
    /// The cluster's status, unless the cluster is missing.
    pub cluster: Option<KafkaClusterStatus>,
    /// The status of each of its plans, by name.
    pub plans: Vec<(String, PartitionPlanStatus)>,
}

/// Everything that `/metrics` serves.
pub struct Metrics {
    registry: Registry,
    clusters: Clusters,
    pass_duration: Histogram,
    leader: Gauge,
    memory: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let (clusters, leader) = (Clusters::default(), Gauge::default());
        let pass_duration = Histogram::new(exponential_buckets(0.005, 2.0, 14));
        let mut registry = Registry::default();
        registry.register(
            "evenkeel_operator_leader",
            "Whether this operator holds the Lease",
            leader.clone(),
        );
        registry.register_with_unit(
            "evenkeel_operator_reconcile_duration",
            "How long a pass over one cluster took",
            Unit::Seconds,
            pass_duration.clone(),
        );
        registry.register_collector(Box::new(clusters.clone()));
        let memory = Gauge::default();
        registry.register_with_unit(
            "process_resident_memory",
            "The operator's resident memory",
            Unit::Bytes,
            memory.clone(),
        );
        Self { registry, clusters, pass_duration, leader, memory }
    }
}

impl Metrics {
    /// Records a finished pass.
    pub fn record_pass(&self, cluster: &Key, took: Duration, failed: bool, statuses: Statuses) {
        self.pass_duration.observe(took.as_secs_f64());
        let mut clusters = self.clusters.0.lock();
        let series = clusters.entry(cluster.clone()).or_default();
        series.errors += u64::from(failed);
        series.samples = samples(statuses);
    }

    /// Ends the series of a cluster that is gone.
    pub fn forget(&self, cluster: &Key) {
        self.clusters.0.lock().remove(cluster);
    }

    /// Records a change of leadership. A standby reports on no cluster.
    pub fn set_leader(&self, leading: bool) {
        self.leader.set(leading.into());
        self.clusters.0.lock().clear();
    }

    /// The metrics as OpenMetrics text.
    pub fn encode(&self) -> String {
        self.memory.set(resident_bytes().unwrap_or(0));
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("writing to a String can't fail");
        page
    }
}

fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<i64>().ok()? * 1024)
}

/// A gauge's name and help text.
type Metric = (&'static str, &'static str);

const CLUSTER_CONDITION: Metric =
    ("evenkeel_cluster_condition", "Whether a KafkaCluster's condition is true.");
const IMBALANCE: Metric =
    ("evenkeel_cluster_leader_imbalance_percent", "A broker's leader imbalance.");
const PLAN_CONDITION: Metric =
    ("evenkeel_plan_condition", "Whether a PartitionPlan's condition is true.");
const PLAN_PARTITIONS: Metric = ("evenkeel_plan_partitions", "A plan's partitions, by state.");
const PLAN_BYTES: Metric =
    ("evenkeel_plan_remaining_bytes", "What a plan's moves still have to copy.");
const HEALING: Metric = ("evenkeel_cluster_healing_brokers", "Brokers, by their phase of healing.");
const LOADS: [Metric; 6] = [
    ("evenkeel_cluster_broker_replicas", "How many replicas a broker holds."),
    ("evenkeel_cluster_broker_leaders", "How many partitions a broker leads."),
    ("evenkeel_cluster_broker_bytes", "The size of a broker's replicas."),
    ("evenkeel_cluster_broker_in_bytes_per_second", "What is written to a broker's replicas."),
    ("evenkeel_cluster_leader_in_bytes_per_second", "What producers send a broker."),
    ("evenkeel_cluster_leader_out_bytes_per_second", "What consumer groups read from a broker."),
];
const GAUGES: [Metric; 6] =
    [CLUSTER_CONDITION, IMBALANCE, HEALING, PLAN_CONDITION, PLAN_PARTITIONS, PLAN_BYTES];

type Labels = Vec<(&'static str, String)>;
type Sample = (Metric, Labels, i64);

fn samples(statuses: Statuses) -> Vec<Sample> {
    let with = |labels: &[_], key, value: &str| [labels, &[(key, value.to_owned())]].concat();
    let condition = |metric, labels: &[_], it: &Condition| {
        (metric, with(labels, "condition", &it.type_), (it.status == "True").into())
    };
    let (cluster, mut samples) = (statuses.cluster.unwrap_or_default(), Vec::new());
    samples.extend(cluster.conditions.iter().map(|it| condition(CLUSTER_CONDITION, &[], it)));
    for broker in cluster.brokers {
        let labels = vec![("broker", broker.id.to_string())];
        let load = broker.load;
        let figures = [
            load.replicas,
            load.leaders,
            load.bytes,
            load.bytes_in_per_second,
            load.leader_bytes_in_per_second,
            load.leader_bytes_out_per_second,
        ];
        samples
            .extend(LOADS.into_iter().zip(figures).map(|(it, value)| (it, labels.clone(), value)));
        samples.push((IMBALANCE, labels, broker.imbalance_percent.into()));
    }
    for phase in HealingPhase::ALL {
        let count = cluster.healing.iter().filter(|outage| outage.phase == phase).count();
        samples.push((HEALING, vec![("phase", format!("{phase:?}"))], count as i64));
    }
    for (name, plan) in statuses.plans {
        let (labels, counts) = (vec![("plan", name)], plan.partitions.unwrap_or_default());
        samples.extend(plan.conditions.iter().map(|it| condition(PLAN_CONDITION, &labels, it)));
        for (state, count) in
            [("in_place", counts.in_place), ("moving", counts.moving), ("waiting", counts.waiting)]
        {
            samples.push((PLAN_PARTITIONS, with(&labels, "state", state), count));
        }
        samples.push((PLAN_BYTES, labels, plan.bytes_remaining.unwrap_or(0)));
    }
    samples
}

#[derive(Debug, Default)]
struct Series {
    errors: u64,
    samples: Vec<Sample>,
}

/// Replaced whole on each pass, so that the series of a deleted plan or broker end with it.
#[derive(Clone, Debug, Default)]
struct Clusters(Arc<Mutex<BTreeMap<Key, Series>>>);

impl Collector for Clusters {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let clusters = self.0.lock();
        // Prometheus sets `namespace` to the operator's own, and often `cluster` to Kubernetes'.
        let labels = |key: &Key, more: &[(&'static str, String)]| {
            let own =
                [("kafka_namespace", key.namespace.clone()), ("kafka_cluster", key.name.clone())];
            [&own, more].concat()
        };
        let (name, help) =
            ("evenkeel_operator_reconcile_errors", "Passes over a cluster that failed.");
        let mut errors = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        for (key, series) in clusters.iter() {
            errors
                .encode_family(&labels(key, &[]))?
                .encode_counter::<Labels, _, u64>(&series.errors, None)?;
        }
        for gauge in GAUGES.into_iter().chain(LOADS) {
            let mut family =
                encoder.encode_descriptor(gauge.0, gauge.1, None, MetricType::Gauge)?;
            for (key, series) in clusters.iter() {
                for (_, more, value) in series.samples.iter().filter(|sample| sample.0 == gauge) {
                    family.encode_family(&labels(key, more))?.encode_gauge(value)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_plans_series_end_and_errors_keep_counting() {
        let (metrics, demo) =
            (Metrics::default(), Key { namespace: "shop".into(), name: "demo".into() });
        let plan = PartitionPlanStatus { bytes_remaining: Some(7), ..Default::default() };
        let statuses = Statuses { cluster: None, plans: vec![("orders".into(), plan)] };
        metrics.record_pass(&demo, Duration::ZERO, true, statuses);
        let bytes = r#"evenkeel_plan_remaining_bytes{kafka_namespace="shop",kafka_cluster="demo",plan="orders"} 7"#;
        assert!(metrics.encode().contains(bytes), "{}", metrics.encode());

        metrics.record_pass(&demo, Duration::ZERO, true, Statuses::default());
        assert!(!metrics.encode().contains("orders"));
        assert!(
            metrics
                .encode()
                .contains(r#"errors_total{kafka_namespace="shop",kafka_cluster="demo"} 2"#)
        );
    }
}
