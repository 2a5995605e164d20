//! Reads the topics' settings into an observation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evenkeel_planner::{
    BrokerId, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, MIN_INSYNC_REPLICAS,
    Observed, Partition, TopicSettings,
};
use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    Admin, ConfigEntry, ConfigSource, Error,
    configs::{self, ConfigResource},
    remote,
};

const TOPICS_AT_ONCE: usize = 1000;
const REMOTE_STORAGE: &str = "remote.storage.enable";
const PLACEMENT_CONSTRAINTS: &str = "confluent.placement.constraints";
/// How many topics at rest are read in one look, where each read is one of ZooKeeper's.
const TOPICS_IN_TURN: usize = 100;
/// A topic is read in every look for this long after a step has named it.
const WATCHED_FOR: Duration = Duration::from_secs(60);

/// Whose turn it is, where not every topic's settings are read each time.
#[derive(Default)]
pub(crate) struct Rota {
    next: usize,
    names: BTreeSet<String>,
    changed: BTreeMap<String, Instant>,
}

impl Rota {
    pub fn note_change(&mut self, topic: String) {
        self.changed.insert(topic, Instant::now());
    }

    /// Those of the topics at rest that are not read this time.
    fn skipped(&mut self, mut resting: Vec<&String>, names: &BTreeSet<String>) -> BTreeSet<String> {
        self.changed.retain(|_, at| at.elapsed() < WATCHED_FOR);
        resting.retain(|topic| !self.changed.contains_key(*topic));
        if std::mem::replace(&mut self.names, names.clone()) != *names
            || resting.len() <= TOPICS_IN_TURN
        {
            return BTreeSet::new();
        }
        let first = self.next % resting.len();
        self.next = first + TOPICS_IN_TURN;
        resting.rotate_left(first);
        resting.into_iter().skip(TOPICS_IN_TURN).cloned().collect()
    }
}

impl Admin {
    /// Every setting that is set on each of these topics itself.
    pub async fn topic_overrides(
        &self,
        topics: &[&str],
    ) -> Result<BTreeMap<String, Result<BTreeMap<String, String>, Error>>, Error> {
        let mut all = BTreeMap::new();
        for topics in topics.chunks(TOPICS_AT_ONCE) {
            let request =
                configs::describe(topics.iter().map(|it| ConfigResource::Topic(it)), None);
            for result in self.pool.ask_any(&request, |_| Ok(())).await?.results {
                let own = configs::entries(&result).map(|it| topic_settings(it, &mut []).overrides);
                all.insert(result.resource_name.to_string(), own);
            }
        }
        Ok(all)
    }

    /// Reads those of the topics in focus.
    pub(crate) async fn add_topic_settings(
        &self,
        observed: &mut Observed,
        source_broker: BrokerId,
        config_names: &BTreeSet<String>,
        in_motion: &BTreeSet<String>,
    ) -> Result<(), Error> {
        let ours = [
            MIN_INSYNC_REPLICAS,
            LEADER_THROTTLED_REPLICAS,
            FOLLOWER_THROTTLED_REPLICAS,
            REMOTE_STORAGE,
            PLACEMENT_CONSTRAINTS,
        ];
        let names: BTreeSet<_> = config_names.iter().map(String::as_str).chain(ours).collect();
        let names = Vec::from_iter(names);
        let Observed { snapshot, topics: known, focus, stale_settings: stale, .. } = observed;
        let topics: Vec<_> = match focus {
            Some(focus) => {
                focus.iter().for_each(|topic| drop(known.remove(topic)));
                focus.iter().filter(|topic| !snapshot.topic_range(topic).is_empty()).collect()
            }
            None => {
                let all = snapshot.partitions.iter().map(|p| &p.topic).dedup();
                let rests = |it: &&String| known.contains_key(*it) && !in_motion.contains(*it);
                let resting =
                    if self.is_on_zookeeper() { all.filter(rests).collect() } else { Vec::new() };
                *stale = self.rota.lock().skipped(resting, config_names);
                known.retain(|topic, _| stale.contains(topic));
                for (topic, settings) in known.iter() {
                    let (range, min_isr) =
                        (snapshot.topic_range(topic), settings.chosen_min_isr.or(Some(1)));
                    snapshot.partitions[range].iter_mut().for_each(|it| it.min_isr = min_isr);
                }
                let all = snapshot.partitions.iter().map(|p| &p.topic).dedup();
                all.filter(|topic| !stale.contains(*topic)).collect()
            }
        };
        let requests: Vec<_> = (topics.chunks(TOPICS_AT_ONCE))
            .map(|topics| {
                configs::describe(topics.iter().map(|t| ConfigResource::Topic(t)), Some(&names))
            })
            .collect();
        let node = self.pool.node(source_broker).await?;
        for request in requests {
            for result in self.pool.ask(&node, &request).await?.results {
                // A topic that has just been deleted, or that this login may not describe.
                let Ok(entries) = configs::entries(&result) else { continue };
                let range = observed.snapshot.topic_range(&result.resource_name);
                let settings = topic_settings(entries, &mut observed.snapshot.partitions[range]);
                observed.topics.insert(result.resource_name.to_string(), settings);
            }
        }
        Ok(())
    }
}

/// Picks out a topic's own settings, and gives its partitions their minimum ISR.
fn topic_settings(
    entries: BTreeMap<String, ConfigEntry>,
    partitions: &mut [Partition],
) -> TopicSettings {
    let entry = entries.get(MIN_INSYNC_REPLICAS);
    let reported = entry.and_then(|entry| entry.value.as_ref()?.trim().parse::<usize>().ok());
    let chosen_min_isr =
        reported.filter(|_| entry.is_some_and(|e| e.source != ConfigSource::Default));
    for partition in partitions {
        // Kafka's default is 1. Evenkeel's is 2, for partitions with three replicas or more.
        let by_default = if partition.original().len() >= 3 { reported.unwrap_or(2) } else { 1 };
        partition.min_isr = Some(chosen_min_isr.unwrap_or(by_default));
    }
    let is_tiered = remote::is_true(&entries, REMOTE_STORAGE);
    let constraints =
        entries.get(PLACEMENT_CONSTRAINTS).and_then(|it| it.value.as_deref()?.parse().ok());
    let has_observers =
        constraints.is_some_and(|it: serde_json::Value| it["observers"][0].is_object());
    let own = entries.into_iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    let overrides = own.filter_map(|(name, entry)| Some((name, entry.value?))).collect();
    TopicSettings { overrides, chosen_min_isr, is_tiered, has_observers }
}
