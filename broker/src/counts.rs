//! What the broker counts as it works, for its metrics.

use std::sync::LazyLock;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, Partition};
use kafka_protocol::messages::ApiKey;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// A process runs one broker, so these are the broker's.
pub static COUNTS: LazyLock<Counts> = LazyLock::new(Counts::default);

/// What is counted as it happens.
#[derive(Default)]
pub struct Counts {
    pub produced_bytes: Counter,
    pub consumed_bytes: Counter,
    pub replicated_bytes: Counter,
    pub refused_connections: Counter,
    pub refused_transactional_ids: Counter,
    pub evicted_connections: Counter,
    pub lost_records: Counter,
    pub journal_syncs: Counter,
    pub journal_entries: Counter,
    isr_shrinks: Counter,
    isr_expansions: Counter,
}

impl Counts {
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

    pub fn register(&self, registry: &mut Registry) {
        let counters = [
            ("produced_bytes", "Batches that producers have appended here", &self.produced_bytes),
            ("consumed_bytes", "Batches sent to consumers", &self.consumed_bytes),
            ("replicated_bytes", "Batches copied from leaders", &self.replicated_bytes),
            ("journal_syncs", "Syncs of the journal", &self.journal_syncs),
            ("journal_entries", "Syncs of logs that those stood in for", &self.journal_entries),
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
    }
}

/// How long requests take, for each API.
pub struct RequestDurations {
    by_name: Family<[(&'static str, String); 1], Histogram>,
    /// The same histograms by API key, which spares each request a look-up by name.
    by_key: Vec<Option<Histogram>>,
}

impl RequestDurations {
    pub fn new(served: impl Iterator<Item = ApiKey>) -> Self {
        let histogram: fn() -> _ = || Histogram::new(exponential_buckets(0.000_25, 4.0, 9));
        let (by_name, mut by_key) = (Family::new_with_constructor(histogram), Vec::new());
        for key in served {
            by_key.resize(by_key.len().max(key as usize + 1), None);
            by_key[key as usize] =
                Some(by_name.get_or_create(&[("api", format!("{key:?}"))]).clone());
        }
        Self { by_name, by_key }
    }

    pub fn observe(&self, key: ApiKey, took: Duration) {
        if let Some(Some(histogram)) = self.by_key.get(key as usize) {
            histogram.observe(took.as_secs_f64());
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "From reading a request until its answer is ready, long polls included";
        registry.register("request_duration_seconds", help, self.by_name.clone());
    }
}
