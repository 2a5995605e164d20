//! One look at a cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_planner::{
    BROKER_NODE, Broker, BrokerId, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS,
    FailureKind, LEADER_THROTTLED_RATE, LEADER_THROTTLED_REPLICAS, MIN_INSYNC_REPLICAS, Observed,
    Partition, Quorum, Throttle, TopicSettings,
};
use evenkeel_protocol::client;
use futures::{StreamExt, stream};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeLogDirsRequest, DescribeLogDirsResponse,
    ListPartitionReassignmentsRequest, MetadataRequest, MetadataResponse,
};
use tokio::time::timeout;

use crate::{
    Admin, ConfigEntry, ConfigSource, Error,
    brokers::CORDONED_LOG_DIRS,
    configs::{self, Resource},
    error::check,
    pool::{Node, SERVER_TIMEOUT_MS},
    view::{self, Moves, View},
};

/// How long a broker has to answer its first, small question. A dead one delays a look by no more.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// How long a look waits for the controller to describe the quorum.
const QUORUM_ANSWER: Duration = Duration::from_secs(5);

/// Each answer lists every partition, so this bounds memory.
const BROKERS_AT_ONCE: usize = 16;
const TOPICS_AT_ONCE: usize = 1000;

/// What one broker says.
struct Testimony {
    settings: BTreeMap<String, ConfigEntry>,
    metadata: MetadataResponse,
    log_dirs: DescribeLogDirsResponse,
}

impl Testimony {
    fn has_no_disk(&self) -> bool {
        let dirs = &self.log_dirs.results;
        !dirs.is_empty() && dirs.iter().all(|dir| dir.error_code != 0)
    }
}

impl Admin {
    /// Asks every live broker and the controller. `config_names` are the topic settings to read,
    /// beside those that moves depend on. Write rates appear from the second look, seconds later.
    pub async fn observe(&self, config_names: &BTreeSet<String>) -> Result<Observed, Error> {
        let overview = self.pool.discover().await?;
        let mut observed = Observed {
            cluster_id: overview.cluster_id.as_ref().map(ToString::to_string),
            controller: Some(overview.controller_id.0).filter(|&id| id >= 0),
            ..Observed::default()
        };
        let moves_before = self.list_moves().await?;
        let mut brokers = self.registered(&overview).await;

        let (mut view, mut log_dirs, mut failure) = (View::default(), BTreeMap::new(), None);
        let mut last_resort = BTreeMap::new();
        let hearings: Vec<_> = self.pool.nodes().into_iter().map(|node| self.hear(node)).collect();
        let mut hearings = stream::iter(hearings).buffer_unordered(BROKERS_AT_ONCE);
        while let Some((id, outcome)) = hearings.next().await {
            match outcome {
                // It can't store new metadata, so it would dispute every change and confirm none.
                Ok(testimony) if testimony.has_no_disk() => {
                    log_dirs.insert(id, testimony.log_dirs);
                    last_resort.insert(id, testimony.metadata);
                }
                Ok(testimony) => {
                    view.add(&testimony.metadata);
                    log_dirs.insert(id, testimony.log_dirs);
                    observed.rates.insert(id, own_rates(&testimony.settings));
                    brokers.entry(id).and_modify(|b| b.cordoned = is_cordoned(&testimony.settings));
                    if let Some(entry) = testimony.settings.get(BROKER_NODE) {
                        let node = entry.value.clone().filter(|node| !node.is_empty());
                        observed.node_settings.insert(id, node);
                    }
                }
                Err(error) if error.kind() == FailureKind::Denied => return Err(error),
                Err(error) => {
                    observed.silent.insert(id, error.to_string());
                    failure = Some(error);
                }
            }
        }
        // Always the same broker while it lives, so that settings never seem to go back in time.
        let Some(&witness) = observed.rates.keys().chain(last_resort.keys()).next() else {
            return Err(failure.unwrap_or(Error::NoBrokers));
        };
        if observed.rates.is_empty() {
            last_resort.values().for_each(|metadata| view.add(metadata));
        }
        let (partitions, disputed) = view.finish(&moves_before, self.list_moves().await?);
        for &id in partitions.iter().flat_map(|partition| &partition.replicas) {
            brokers.entry(id).or_insert_with(|| Broker { id, down: true, ..Broker::default() });
        }
        for (id, broker) in &mut brokers {
            let told = || observed.node_settings.get(id).cloned().flatten();
            broker.node = self.nodes.lock().get(id).cloned().or_else(told);
        }
        observed.disputed = disputed;
        observed.snapshot.brokers = brokers.into_values().collect();
        observed.snapshot.partitions = partitions;
        view::add_sizes(&mut observed.snapshot, &log_dirs);
        self.confirm_hidden(&mut observed.snapshot, witness).await?;
        self.add_topic_settings(&mut observed, witness, config_names).await?;
        self.add_write_rates(&mut observed).await;
        observed.quorum = self.quorum().await;
        Ok(observed)
    }

    async fn quorum(&self) -> Option<Quorum> {
        match timeout(QUORUM_ANSWER, self.describe_quorum()).await.ok()? {
            // Brokers that use ZooKeeper don't offer the request.
            Err(Error::Client(client::Error::Unsupported { .. })) => Some(Quorum::default()),
            outcome => outcome.ok(),
        }
    }

    /// Looks twice, `window` apart, so that the result has write rates.
    pub async fn observe_with_rates(&self, window: Duration) -> Result<Observed, Error> {
        self.observe(&BTreeSet::new()).await?;
        tokio::time::sleep(window).await;
        self.sampler.lock().make_due();
        self.observe(&BTreeSet::new()).await
    }

    async fn list_moves(&self) -> Result<Moves, Error> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(None);
        let asking = self.pool.ask_any(&request, |a| check(a.error_code, a.error_message.as_ref()));
        Ok(view::moves(&asking.await?))
    }

    /// The live brokers, and the fenced ones too where the cluster tells (Kafka does from 4.0).
    async fn registered(&self, overview: &MetadataResponse) -> BTreeMap<BrokerId, Broker> {
        let broker = |id: BrokerId, rack: Option<&str>, down| {
            let rack = rack.filter(|rack| !rack.is_empty()).map(str::to_owned);
            (id, Broker { id, rack, down, ..Broker::default() })
        };
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        let described = match self.pool.nodes().first() {
            Some(node) => self.pool.ask_within(FIRST_ANSWER, node, &request).await.ok(),
            None => None,
        };
        let all = described.iter().flat_map(|answer| &answer.brokers);
        let all = all.map(|b| broker(b.broker_id.0, b.rack.as_deref(), true));
        let live = overview.brokers.iter().map(|b| broker(b.node_id.0, b.rack.as_deref(), false));
        let mut brokers: BTreeMap<_, _> = all.collect();
        brokers.extend(live);
        brokers
    }

    async fn hear(&self, node: Node) -> (BrokerId, Result<Testimony, Error>) {
        let id = node.id.expect("the pool lists only brokers");
        let hearing = async {
            let names =
                [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE, CORDONED_LOG_DIRS, BROKER_NODE];
            let request = configs::describe([Resource::Broker(Some(id))], Some(&names));
            let settings = self.pool.ask_within(FIRST_ANSWER, &node, &request).await?;
            let settings = configs::entries(settings.results.first().ok_or(Error::Unanswered)?)?;
            let metadata =
                self.pool.ask(&node, &MetadataRequest::default().with_topics(None)).await?;
            check(metadata.error_code, None)?;
            let request = DescribeLogDirsRequest::default().with_topics(None);
            let log_dirs = self.pool.ask(&node, &request).await?;
            check(log_dirs.error_code, None)?;
            Ok(Testimony { settings, metadata, log_dirs })
        };
        (id, hearing.await)
    }

    async fn add_topic_settings(
        &self,
        observed: &mut Observed,
        witness: BrokerId,
        config_names: &BTreeSet<String>,
    ) -> Result<(), Error> {
        let ours = [MIN_INSYNC_REPLICAS, LEADER_THROTTLED_REPLICAS, FOLLOWER_THROTTLED_REPLICAS];
        let names: BTreeSet<_> = config_names.iter().map(String::as_str).chain(ours).collect();
        let names = Vec::from_iter(names);
        let mut topics: Vec<_> = observed.snapshot.partitions.iter().map(|p| &p.topic).collect();
        topics.dedup();
        let requests: Vec<_> = (topics.chunks(TOPICS_AT_ONCE))
            .map(|topics| {
                configs::describe(topics.iter().map(|t| Resource::Topic(t)), Some(&names))
            })
            .collect();
        let node = self.pool.node(witness).await?;
        for request in requests {
            for result in self.pool.ask(&node, &request).await?.results {
                // A topic that has just been deleted, or that this login may not describe.
                let Ok(entries) = configs::entries(&result) else { continue };
                let range = observed.snapshot.topic_range(&result.resource_name);
                let settings = digest(entries, &mut observed.snapshot.partitions[range]);
                observed.topics.insert(result.resource_name.to_string(), settings);
            }
        }
        Ok(())
    }
}

/// Picks out a topic's own settings, and gives its partitions their minimum ISR.
fn digest(entries: BTreeMap<String, ConfigEntry>, partitions: &mut [Partition]) -> TopicSettings {
    let entry = entries.get(MIN_INSYNC_REPLICAS);
    let told = entry.and_then(|entry| entry.value.as_ref()?.trim().parse::<usize>().ok());
    let chosen_min_isr = told.filter(|_| entry.is_some_and(|e| e.source != ConfigSource::Default));
    for partition in partitions {
        // Kafka's default is 1. Evenkeel's is 2, for partitions with three replicas or more.
        let by_default = if partition.original().len() >= 3 { told.unwrap_or(2) } else { 1 };
        partition.min_isr = Some(chosen_min_isr.unwrap_or(by_default));
    }
    let own = entries.into_iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    let overrides = own.filter_map(|(name, entry)| Some((name, entry.value?))).collect();
    TopicSettings { overrides, chosen_min_isr }
}

/// Not the cluster's default or a static rate, which come back by themselves when ours is deleted.
fn own_rates(settings: &BTreeMap<String, ConfigEntry>) -> Throttle {
    let own = |name| settings.get(name).filter(|e| e.source == ConfigSource::Broker)?.value.clone();
    Throttle { leader: own(LEADER_THROTTLED_RATE), follower: own(FOLLOWER_THROTTLED_RATE) }
}

fn is_cordoned(settings: &BTreeMap<String, ConfigEntry>) -> bool {
    settings.get(CORDONED_LOG_DIRS).is_some_and(|entry| entry.value.as_deref() == Some("*"))
}
