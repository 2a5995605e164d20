//! The object store's metrics. A broker without tiered storage has none.

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::broker::Broker;

pub(super) fn register(broker: &Broker, registry: &mut Registry) {
    let tiering = &broker.tiering;
    if !tiering.is_in_use() {
        return;
    }
    let interval = broker.config().remote_upload_interval.as_secs_f64().ceil();
    let gauges = [
        (
            "remote_failing",
            "1 while this broker can't use the object store",
            tiering.trouble().is_some().into(),
        ),
        (
            "remote_bytes",
            "What the store has of the partitions that are led here",
            tiering.remote_bytes() as i64,
        ),
        (
            "remote_cache_bytes",
            "The memory of blocks that consumers read from it",
            tiering.cached_bytes() as i64,
        ),
        ("remote_upload_interval_seconds", "remote.upload.interval.ms", interval as i64),
    ];
    let backup = tiering.backup_ms().map(|ms| {
        (
            "backup_timestamp_seconds",
            "The newest complete backup, on the broker that takes them",
            ms / 1000,
        )
    });
    for (name, help, value) in gauges.into_iter().chain(backup) {
        registry.register(name, help, ConstGauge::new(value));
    }
    let Some(counts) = tiering.requests() else { return };
    let by_kind = Family::<[(&str, &str); 1], Counter>::default();
    for (kind, count) in [
        ("put", &counts.puts),
        ("get", &counts.gets),
        ("list", &counts.lists),
        ("delete", &counts.deletes),
    ] {
        by_kind.get_or_create(&[("kind", kind)]).inc_by(count.load(Relaxed));
    }
    registry.register("remote_requests", "Requests to the store; a listing counts once", by_kind);
    for (name, help, count) in [
        ("remote_failures", "Requests to the store that failed", &counts.failures),
        ("remote_uploaded_bytes", "Bytes written to the store", &counts.uploaded_bytes),
        ("remote_downloaded_bytes", "Bytes read from the store", &counts.downloaded_bytes),
    ] {
        registry.register(name, help, ConstCounter::new(count.load(Relaxed)));
    }
}
