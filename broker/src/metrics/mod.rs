//! The broker's Prometheus metrics: what it counts as it works, and what it reads off when asked.

mod lag;
mod readings;

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, Partition};
use kafka_protocol::messages::ApiKey;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub use lag::tell_ends;

use crate::broker::Broker;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A process runs one broker, so these are the broker's.
pub static COUNTS: LazyLock<Counts> = LazyLock::new(Counts::new);

type ByApi = Family<[(&'static str, String); 1], Histogram>;

/// What is counted as it happens.
pub struct Counts {
    pub produced_bytes: Counter,
    pub consumed_bytes: Counter,
    pub replicated_bytes: Counter,
    pub refused_connections: Counter,
    pub refused_transactional_ids: Counter,
    pub evicted_connections: Counter,
    pub lost_records: Counter,
    isr_shrinks: Counter,
    isr_expansions: Counter,
    request_durations: ByApi,
    /// The same histograms by API key, which spares each request a look-up by name.
    by_api_key: Vec<Option<Histogram>>,
}

impl Counts {
    fn new() -> Self {
        let request_durations =
            ByApi::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 9)));
        let mut by_api_key = Vec::new();
        for (key, _) in crate::handlers::SERVED {
            by_api_key.resize(by_api_key.len().max(*key as usize + 1), None);
            by_api_key[*key as usize] =
                Some(request_durations.get_or_create(&[("api", format!("{key:?}"))]).clone());
        }
        Self {
            produced_bytes: Counter::default(),
            consumed_bytes: Counter::default(),
            replicated_bytes: Counter::default(),
            refused_connections: Counter::default(),
            refused_transactional_ids: Counter::default(),
            evicted_connections: Counter::default(),
            lost_records: Counter::default(),
            isr_shrinks: Counter::default(),
            isr_expansions: Counter::default(),
            request_durations,
            by_api_key,
        }
    }

    pub fn note_request(&self, key: ApiKey, took: Duration) {
        if let Some(Some(histogram)) = self.by_api_key.get(key as usize) {
            histogram.observe(took.as_secs_f64());
        }
    }

    /// Only the leader counts, so that a sum over brokers counts each change once.
    pub fn note_isr_change(&self, me: BrokerId, old: &Partition, new: &Partition) {
        if new.leader == Some(me) {
            // A replica that a move has dropped did not fall behind.
            let left =
                old.isr.iter().filter(|id| !new.isr.contains(id) && new.replicas.contains(id));
            self.isr_shrinks.inc_by(left.count() as u64);
            self.isr_expansions
                .inc_by(new.isr.iter().filter(|id| !old.isr.contains(id)).count() as u64);
        }
    }

    fn register(&self, registry: &mut Registry) {
        let counters = [
            ("produced_bytes", "Batches that producers have appended here", &self.produced_bytes),
            ("consumed_bytes", "Batches sent to consumers", &self.consumed_bytes),
            ("replicated_bytes", "Batches copied from leaders", &self.replicated_bytes),
            ("refused_connections", "Connections past the limit", &self.refused_connections),
            (
                "refused_transactional_ids",
                "New transactional ids past the limit",
                &self.refused_transactional_ids,
            ),
            (
                "evicted_connections",
                "Connections that newer ones replaced on a full internal or HTTP port",
                &self.evicted_connections,
            ),
            (
                "lost_records",
                "Committed offsets that replicas here lost, and one for each election that may lose some",
                &self.lost_records,
            ),
            (
                "isr_shrinks",
                "Times that a follower left the ISR of a partition led here",
                &self.isr_shrinks,
            ),
            (
                "isr_expansions",
                "Times that a follower joined the ISR of a partition led here",
                &self.isr_expansions,
            ),
        ];
        for (name, help, counter) in counters {
            registry.register(name, help, counter.clone());
        }
        let help = "From reading a request until its answer is ready, long polls included";
        registry.register("request_duration_seconds", help, self.request_durations.clone());
    }
}

/// Every metric, as of now.
pub async fn render(broker: &Broker) -> Result<String, fmt::Error> {
    let mut page = Registry::default();
    readings::register_process(&mut page);
    let registry = page.sub_registry_with_prefix("evenkeel");
    lag::register(broker, registry).await;
    readings::register(broker, registry);
    COUNTS.register(registry);
    registry.register(
        "unclean_elections",
        "Elections that may have lost records, decided while this broker was the controller",
        ConstCounter::new(broker.control.unclean_elections()),
    );
    let mut text = String::new();
    encode(&mut text, &page)?;
    Ok(text)
}
