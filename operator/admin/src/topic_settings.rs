//! Reads the topics' settings into an observation.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_planner::{
    BrokerId, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, MIN_INSYNC_REPLICAS,
    Observed, Partition, TopicSettings,
};
use itertools::Itertools;

use crate::{
    Admin, ConfigEntry, ConfigSource, Error,
    configs::{self, ConfigResource},
    remote,
};

const TOPICS_AT_ONCE: usize = 1000;
const REMOTE_STORAGE: &str = "remote.storage.enable";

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
    ) -> Result<(), Error> {
        let ours = [
            MIN_INSYNC_REPLICAS,
            LEADER_THROTTLED_REPLICAS,
            FOLLOWER_THROTTLED_REPLICAS,
            REMOTE_STORAGE,
        ];
        let names: BTreeSet<_> = config_names.iter().map(String::as_str).chain(ours).collect();
        let names = Vec::from_iter(names);
        let Observed { snapshot, topics: known, focus, .. } = observed;
        let topics: Vec<_> = match focus {
            Some(focus) => {
                focus.iter().for_each(|topic| drop(known.remove(topic)));
                focus.iter().filter(|topic| !snapshot.topic_range(topic).is_empty()).collect()
            }
            None => {
                known.clear();
                snapshot.partitions.iter().map(|p| &p.topic).dedup().collect()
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
    let own = entries.into_iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    let overrides = own.filter_map(|(name, entry)| Some((name, entry.value?))).collect();
    TopicSettings { overrides, chosen_min_isr, is_tiered }
}
