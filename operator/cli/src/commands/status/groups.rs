//! Consumer groups' lag, and what stands out in it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use evenkeel_admin::Group;
use evenkeel_planner::balance::format_bytes;
use evenkeel_planner::{PartitionKey, Snapshot};
use serde::Serialize;

use crate::output::count;
use crate::table;

/// A partition stands out at this many times the mean of its topic's others.
const HOT: u64 = 3;
/// Less lag than this, in records, is ordinary.
const NOTABLE_LAG: u64 = 1000;
const NOTABLE_RATE: u64 = 10 * 1024;
/// Only JSON lists every partition.
const PARTITIONS_SHOWN: usize = 12;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupLag {
    name: String,
    state: String,
    consumers: usize,
    lag: u64,
    missed: u64,
    partitions: Vec<PartitionLag>,
    /// Those that were given no partition.
    idle_consumers: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PartitionLag {
    topic: String,
    partition: i32,
    committed_offset: Option<i64>,
    end_offset: Option<i64>,
    /// Unknown if nothing is committed, or if the partition has no leader.
    lag: Option<u64>,
    /// The records that were removed before the group read them. They are not in its lag.
    missed: u64,
    consumer: Option<String>,
}

impl GroupLag {
    pub fn of(group: &Group, ranges: &BTreeMap<PartitionKey, Range<i64>>) -> Self {
        let mut readers = BTreeMap::new();
        for member in &group.members {
            readers.extend(member.partitions.iter().map(|key| (key, &member.id)));
        }
        let keys: BTreeSet<&PartitionKey> =
            group.offsets.keys().chain(readers.keys().copied()).collect();
        let partitions = keys.into_iter().map(|key| {
            let (committed, range) = (group.offsets.get(key).copied(), ranges.get(key));
            let (known, between) =
                (committed.zip(range), |from: i64, to: i64| to.max(from).abs_diff(from));
            PartitionLag {
                topic: key.topic.clone(),
                partition: key.partition,
                committed_offset: committed,
                end_offset: range.map(|range| range.end),
                lag: known.map(|(committed, range)| between(committed.max(range.start), range.end)),
                missed: known.map_or(0, |(committed, range)| between(committed, range.start)),
                consumer: readers.get(key).map(|&id| id.clone()),
            }
        });
        let partitions: Vec<PartitionLag> = partitions.collect();
        // While a group rebalances, nobody has partitions.
        let idle = group
            .members
            .iter()
            .filter(|member| group.state == "Stable" && member.partitions.is_empty());
        Self {
            name: group.name.clone(),
            state: group.state.clone(),
            consumers: group.members.len(),
            lag: partitions
                .iter()
                .filter_map(|partition| partition.lag)
                .fold(0, u64::saturating_add),
            missed: partitions.iter().map(|it| it.missed).fold(0, u64::saturating_add),
            partitions,
            idle_consumers: idle
                .map(|member| format!("{} at {}", member.id, member.host.trim_start_matches('/')))
                .collect(),
        }
    }

    /// Its idle consumers, and the partitions where its lag gathers.
    pub fn findings(&self) -> Vec<String> {
        let (name, assigned) =
            (&self.name, self.partitions.iter().filter(|p| p.consumer.is_some()).count());
        let mut findings: Vec<String> = (self.idle_consumers.iter())
            .map(|consumer| {
                let (consumers, partitions) = (count(self.consumers, "consumer"), count(assigned, "partition"));
                format!("consumer {consumer} of group {name} is idle: {consumers} share {partitions}; add partitions, or stop it")
            })
            .collect();
        for topic in self.partitions.chunk_by(|a, b| a.topic == b.topic) {
            let lags: Vec<u64> = topic.iter().map(|partition| partition.lag.unwrap_or(0)).collect();
            findings.extend(standout(&lags, NOTABLE_LAG).map(|(at, others)| {
                let PartitionLag { topic, partition, .. } = &topic[at];
                format!("group {name} is {} records behind on {topic}-{partition}, but about {others} on the others; the partition is hot, or its consumer is slow", lags[at])
            }));
        }
        findings
    }

    pub fn render(&self, with_bars: bool) -> String {
        let mut worst: Vec<&PartitionLag> = self.partitions.iter().collect();
        worst.sort_by_key(|partition| std::cmp::Reverse(partition.lag));
        let most = worst.first().and_then(|partition| partition.lag).unwrap_or(0);
        let rows = worst.iter().take(PARTITIONS_SHOWN).map(|partition| {
            let mut lag = partition.lag.map_or("-".into(), |lag| lag.to_string());
            if with_bars {
                lag = format!("{lag} {}", table::bar(partition.lag.unwrap_or(0), most, 8));
            }
            let consumer = partition.consumer.clone().unwrap_or("-".into());
            vec![format!("  {}-{}", partition.topic, partition.partition), consumer, lag]
        });
        let header = ["  PARTITION", "CONSUMER", if with_bars { "LAG     " } else { "LAG" }];
        let mut text = format!(
            "Group {}: {}, {}, lag {}",
            self.name,
            self.state,
            count(self.consumers, "consumer"),
            self.lag
        );
        if self.missed > 0 {
            text += &format!(
                "; it missed {} that had been removed",
                count(self.missed as usize, "record")
            );
        }
        if !worst.is_empty() {
            text += &format!("\n{}", table::render(&header, &rows.collect::<Vec<_>>(), 2));
        }
        if worst.len() > PARTITIONS_SHOWN {
            text += &format!(
                "\n  and {} more with no more lag; -o json lists them",
                worst.len() - PARTITIONS_SHOWN
            );
        }
        text
    }
}

/// The partitions that are written much faster than the rest of their topic.
pub fn hot_partitions(snapshot: &Snapshot) -> Vec<String> {
    let topics = snapshot.partitions.chunk_by(|a, b| a.topic == b.topic);
    let hot = topics.filter(|topic| !topic[0].topic.starts_with("__")).filter_map(|topic| {
        let rates: Vec<u64> = topic.iter().map(|partition| partition.bytes_in_per_second).collect();
        let (at, others) = standout(&rates, NOTABLE_RATE)?;
        Some(format!(
            "{} is hot: it is written {}/s, and the topic's others about {}/s; look at the producers' keys",
            topic[at].key(),
            format_bytes(rates[at]),
            format_bytes(others),
        ))
    });
    hot.collect()
}

/// The index of the largest value and the mean of the others, if it dwarfs them.
fn standout(values: &[u64], notable: u64) -> Option<(usize, u64)> {
    let (at, &most) = values.iter().enumerate().max_by_key(|&(_, value)| value)?;
    let others = values.iter().copied().fold(0, u64::saturating_add) - most;
    let mean = others.checked_div(values.len() as u64 - 1)?;
    (most >= notable && most / HOT >= mean).then_some((at, mean))
}

#[cfg(test)]
mod tests {
    use evenkeel_admin::GroupMember;

    use super::*;

    fn group(state: &str) -> GroupLag {
        group_from(state, 0)
    }

    fn group_from(state: &str, log_start: i64) -> GroupLag {
        let key = |partition| PartitionKey::new("orders", partition);
        let member = |id: &str, partitions: &[i32]| GroupMember {
            id: id.into(),
            host: "/10.0.0.1".into(),
            partitions: partitions.iter().copied().map(key).collect(),
        };
        let group = Group {
            name: "shop".into(),
            state: state.into(),
            members: vec![member("busy", &[0, 1, 2]), member("spare", &[])],
            offsets: [(key(0), 90), (key(1), 100)].into(),
        };
        GroupLag::of(&group, &[(key(0), 0..100), (key(1), log_start..5100), (key(2), 0..7)].into())
    }

    #[test]
    fn records_that_retention_removed_are_missed_and_no_lag() {
        let text = group_from("Stable", 5100).render(false);
        assert!(text.contains("lag 10; it missed 5000 records that had been removed"), "{text}");
        let partly = group_from("Stable", 1100);
        assert_eq!((partly.lag, partly.missed), (4010, 1000));
    }

    #[test]
    fn lag_is_listed_worst_first_and_is_unknown_without_a_commit() {
        let lines = [
            "Group shop: Stable, 2 consumers, lag 5010",
            "  PARTITION  CONSUMER   LAG",
            "  orders-1   busy      5000",
            "  orders-0   busy        10",
            "  orders-2   busy         -",
        ];
        assert_eq!(group("Stable").render(false), lines.join("\n"));
    }

    #[test]
    fn a_consumer_without_partitions_is_idle_unless_the_group_is_rebalancing() {
        let findings = group("Stable").findings();
        assert!(findings[0].starts_with("consumer spare at 10.0.0.1 of group shop is idle"));
        assert!(findings[1].starts_with("group shop is 5000 records behind on orders-1"));
        assert_eq!(group("PreparingRebalance").findings(), findings[1..]);
    }
}
