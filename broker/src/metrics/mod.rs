//! The broker's Prometheus page: what it has counted, and what it reads off when asked.

mod lag;
mod readings;
mod tiering;

use std::fmt;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use crate::broker::Broker;
use crate::counts::COUNTS;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Every metric, as of now.
pub async fn render(broker: &Broker) -> Result<String, fmt::Error> {
    let mut page = Registry::default();
    readings::register_process(&mut page);
    let registry = page.sub_registry_with_prefix("evenkeel");
    lag::register(broker, registry).await;
    readings::register(broker, registry);
    tiering::register(broker, registry);
    COUNTS.register(registry);
    broker.request_durations.register(registry);
    registry.register(
        "lost_records",
        "Committed offsets that replicas here lost, and one for each election that may lose some",
        ConstCounter::new(COUNTS.lost_records.get() + broker.control.possible_losses()),
    );
    registry.register(
        "unclean_elections",
        "Elections that may have lost records, decided while this broker was the controller",
        ConstCounter::new(broker.control.unclean_elections()),
    );
    let mut text = String::new();
    encode(&mut text, &page)?;
    Ok(text)
}
