//! The broker's Prometheus metrics.

use std::fmt;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::broker::Broker;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Every metric, as of now.
pub fn render(broker: &Broker) -> Result<String, fmt::Error> {
    let (cluster, me) = (broker.control.state(), broker.settings.node_id);
    let held: Vec<_> = cluster.partitions_on(me).map(|(_, partition)| partition).collect();
    let led = || held.iter().filter(|partition| partition.leader == Some(me));
    let gauges = [
        ("replicas", "Replicas on this broker", held.len()),
        ("leaders", "Partitions that this broker leads", led().count()),
        (
            "under_replicated_partitions",
            "Partitions led here that have a replica out of sync, other than one being added",
            led()
                .filter(|p| {
                    p.replicas.iter().any(|id| !p.isr.contains(id) && !p.adding.contains(id))
                })
                .count(),
        ),
        (
            "under_min_isr_partitions",
            "Partitions led here that refuse acks=all writes",
            led().filter(|partition| partition.is_under_min_isr()).count(),
        ),
        (
            "offline_partitions",
            "Partitions in the cluster that have no leader",
            cluster.leaderless().count(),
        ),
        (
            "is_controller",
            "1 on the controller",
            usize::from(broker.control.controller() == Some(me)),
        ),
        (
            "damaged_replicas",
            "Replicas on this broker with a damaged segment that is yet to be mended",
            broker
                .replicas
                .all()
                .iter()
                .filter(|p| p.read(|r| r.log().is_suspect()) == Ok(true))
                .count(),
        ),
        (
            "disk_full",
            "1 while writes are refused because the disk is down to its reserve",
            usize::from(crate::maintenance::disk_is_full(broker)),
        ),
        ("connections", "Open client connections", broker.client_connections()),
    ];
    let mut registry = Registry::with_prefix("evenkeel");
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    let mut text = String::new();
    encode(&mut text, &registry)?;
    Ok(text)
}
