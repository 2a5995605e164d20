//! How far behind the groups that are coordinated here are. Their partitions are led anywhere, so a
//! scrape asks the leaders where those start and end.

use std::cmp::Reverse;
use std::ops::Range;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use rustc_hash::FxHashSet;

use crate::broker::Broker;

/// Clients choose how many groups there are and what they are called, but not the size of the page.
const MOST_SERIES: usize = 1000;
const MAX_GROUP_ID_BYTES: usize = 255;

pub(super) async fn register(broker: &Broker, registry: &mut Registry) {
    if broker.replicas.volume.is_hung() {
        return;
    }
    let (cluster, shards) = (broker.control.state(), broker.groups.all());
    let mut wanted = FxHashSet::default();
    for shard in &shards {
        // One that is still loading has nothing to show yet.
        let _ = shard.peek(|groups, _| {
            for (_, topic, offsets) in groups.positions() {
                let find = |(index, _)| Some(cluster.partition_named(topic, index)?.0);
                wanted.extend(offsets.filter_map(find));
            }
        });
    }
    let ranges = broker.replicas.ask_offset_ranges(&cluster, wanted).await;
    let mut worst = Worst::default();
    for shard in &shards {
        let _ = shard.peek(|groups, _| {
            for (group, topic, mut offsets) in groups.positions() {
                let lag = offsets.try_fold(Lag::default(), |sum, (index, offset)| {
                    Some(sum.plus(offset, ranges.get(&cluster.partition_named(topic, index)?.0)?))
                });
                worst.add(group, topic, lag);
            }
        });
    }
    worst.register(registry);
}

/// The records after committed offsets.
#[derive(Clone, Copy, Default)]
struct Lag {
    readable: i64,
    /// Removed before the group read them.
    missed: i64,
}

impl Lag {
    fn plus(self, committed: i64, log: &Range<i64>) -> Self {
        // A client commits -1 for "no position".
        let committed = if committed < 0 { log.start } else { committed };
        Self {
            readable: self.readable.saturating_add((log.end - committed.max(log.start)).max(0)),
            missed: self.missed.saturating_add((log.start - committed).max(0)),
        }
    }
}

/// The largest lags, and a count of the rest.
#[derive(Default)]
struct Worst {
    lags: Vec<(Lag, String, String)>,
    seen: usize,
}

impl Worst {
    /// A lag that lacks a partition would look like progress, so it is left out.
    fn add(&mut self, group: &str, topic: &str, lag: Option<Lag>) {
        self.seen += 1;
        if let Some(lag) = lag.filter(|_| group.len() <= MAX_GROUP_ID_BYTES) {
            self.lags.push((lag, group.to_owned(), topic.to_owned()));
        }
        if self.lags.len() >= 2 * MOST_SERIES {
            self.trim();
        }
    }

    fn trim(&mut self) {
        self.lags.sort_by_key(|(lag, ..)| Reverse(lag.readable.saturating_add(lag.missed)));
        self.lags.truncate(MOST_SERIES);
    }

    fn register(mut self, registry: &mut Registry) {
        self.trim();
        let omitted = ConstGauge::new((self.seen - self.lags.len()) as i64);
        registry.register("group_lags_omitted", "Lags that are not shown", omitted);
        let [readable, missed] = <[Family<[(&'static str, String); 2], Gauge>; 2]>::default();
        for (lag, group, topic) in self.lags {
            let labels = [("group", group), ("topic", topic)];
            readable.get_or_create(&labels).set(lag.readable);
            missed.get_or_create(&labels).set(lag.missed);
        }
        let help = "Records that a group has yet to read, over a topic's partitions";
        registry.register("group_lag_records", help, readable);
        let help = "Records after a group's committed offsets that have been removed";
        registry.register("group_missed_records", help, missed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_largest_lags_are_shown_and_the_rest_are_counted() {
        let mut worst = Worst::default();
        for lag in (0..5000).map(|n| n * 7 % 5000) {
            worst.add(&format!("g{lag}"), "t", Some(Lag { readable: lag, missed: 0 }));
        }
        worst.add("leaderless", "t", None);
        worst.add(&"x".repeat(256), "t", Some(Lag { readable: 9999, missed: 0 }));
        let (mut registry, mut page) = (Registry::default(), String::new());
        worst.register(&mut registry);
        prometheus_client::encoding::text::encode(&mut page, &registry).unwrap();
        let lags = page.lines().filter(|line| line.starts_with("group_lag_records"));
        let shown = lags.filter_map(|line| line.split_once("} ")?.1.parse().ok());
        let mut shown: Vec<i64> = shown.collect();
        shown.sort_unstable();
        assert_eq!(shown, Vec::from_iter(4000..5000));
        assert!(page.contains("\ngroup_lags_omitted 4002\n"));
    }
}
