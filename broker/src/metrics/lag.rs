//! How far behind the groups that are coordinated here are. Their partitions are led anywhere, so a
//! scrape asks the leaders where those end.

use std::cmp::Reverse;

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
    let ends = broker.replicas.ask_high_watermarks(&cluster, wanted).await;
    let mut worst = Worst::default();
    for shard in &shards {
        let _ = shard.peek(|groups, _| {
            for (group, topic, mut offsets) in groups.positions() {
                let lag = offsets.try_fold(0_i64, |sum, (index, offset)| {
                    let end = ends.get(&cluster.partition_named(topic, index)?.0)?;
                    Some(sum.saturating_add((end - offset).max(0)))
                });
                worst.add(group, topic, lag);
            }
        });
    }
    worst.register(registry);
}

/// The largest lags, and a count of the rest.
#[derive(Default)]
struct Worst {
    lags: Vec<(Reverse<i64>, String, String)>,
    seen: usize,
}

impl Worst {
    /// A lag that lacks a partition would look like progress, so it is left out.
    fn add(&mut self, group: &str, topic: &str, lag: Option<i64>) {
        self.seen += 1;
        if let Some(lag) = lag.filter(|_| group.len() <= MAX_GROUP_ID_BYTES) {
            self.lags.push((Reverse(lag), group.to_owned(), topic.to_owned()));
        }
        if self.lags.len() >= 2 * MOST_SERIES {
            self.trim();
        }
    }

    fn trim(&mut self) {
        self.lags.sort_unstable();
        self.lags.truncate(MOST_SERIES);
    }

    fn register(mut self, registry: &mut Registry) {
        self.trim();
        let omitted = ConstGauge::new((self.seen - self.lags.len()) as i64);
        registry.register("group_lags_omitted", "Lags that are not shown", omitted);
        let family = Family::<[(&'static str, String); 2], Gauge>::default();
        for (Reverse(lag), group, topic) in self.lags {
            family.get_or_create(&[("group", group), ("topic", topic)]).set(lag);
        }
        let help = "Records after a group's committed offsets, over a topic's partitions";
        registry.register("group_lag_records", help, family);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_largest_lags_are_shown_and_the_rest_are_counted() {
        let mut worst = Worst::default();
        for lag in (0..5000).map(|n| n * 7 % 5000) {
            worst.add(&format!("g{lag}"), "t", Some(lag));
        }
        worst.add("leaderless", "t", None);
        worst.add(&"x".repeat(256), "t", Some(9999));
        let (mut registry, mut page) = (Registry::default(), String::new());
        worst.register(&mut registry);
        prometheus_client::encoding::text::encode(&mut page, &registry).unwrap();
        let shown = page.lines().filter_map(|line| line.split_once("} ")?.1.parse().ok());
        let mut shown: Vec<i64> = shown.collect();
        shown.sort_unstable();
        assert_eq!(shown, Vec::from_iter(4000..5000));
        assert!(page.contains("\ngroup_lags_omitted 4002\n"));
    }
}
