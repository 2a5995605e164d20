//! Observes a cluster: its brokers, partitions, moves and settings.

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
use futures::{StreamExt, future::join_all, stream};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeLogDirsRequest, DescribeLogDirsResponse,
    ListPartitionReassignmentsRequest, MetadataRequest, MetadataResponse,
};
use tokio::time::{Instant, timeout};

use crate::{
    Admin, ConfigEntry, ConfigSource, Error,
    brokers::CORDONED_LOG_DIRS,
    configs::{self, ConfigResource},
    error::check,
    pool::{Endpoint, SERVER_TIMEOUT_MS},
    view::{self, ListedMoves, MetadataView},
};

/// How long a broker has to answer its first, small request. That bounds the delay from a dead one.
const FIRST_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long an observation waits for the controller to describe the quorum.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(5);

/// Each response lists every partition, so this bounds memory.
const BROKERS_AT_ONCE: usize = 16;
const TOPICS_AT_ONCE: usize = 1000;

/// A broker's answer to the first, small request.
struct FirstAnswer {
    id: BrokerId,
    node: Endpoint,
    settings: Result<BTreeMap<String, ConfigEntry>, Error>,
    took: Duration,
}

/// What one broker reports.
struct BrokerObservation {
    settings: BTreeMap<String, ConfigEntry>,
    metadata: MetadataResponse,
    log_dirs: DescribeLogDirsResponse,
}

impl BrokerObservation {
    fn has_no_disk(&self) -> bool {
        let dirs = &self.log_dirs.results;
        !dirs.is_empty() && dirs.iter().all(|dir| dir.error_code != 0)
    }
}

impl Admin {
    /// Asks every live broker and the controller. `config_names` are the topic settings to read,
    /// beside those that moves depend on. Write rates appear from a second call, seconds later.
    pub async fn observe(&self, config_names: &BTreeSet<String>) -> Result<Observed, Error> {
        let overview = self.pool.discover().await?;
        let mut observed = Observed {
            cluster_id: overview.cluster_id.as_ref().map(ToString::to_string),
            controller: Some(overview.controller_id.0).filter(|&id| id >= 0),
            ..Observed::default()
        };
        let moves_before = self.list_moves().await?;
        let mut brokers = self.registered(&overview).await;

        let (mut view, mut log_dirs, mut failure) =
            (MetadataView::default(), BTreeMap::new(), None);
        let mut diskless_metadata = BTreeMap::new();
        // All small requests first, so that decoding a large answer counts against no other broker.
        let firsts = join_all(self.pool.nodes().into_iter().map(|it| self.ask_settings(it))).await;
        for first in firsts.iter().filter(|it| it.settings.is_ok()) {
            observed.answer_times.insert(first.id, first.took);
        }
        let observations: Vec<_> = firsts.into_iter().map(|it| self.observe_broker(it)).collect();
        let mut observations = stream::iter(observations).buffer_unordered(BROKERS_AT_ONCE);
        while let Some((id, outcome)) = observations.next().await {
            match outcome {
                // A broker with no disk can't store new metadata, so it would dispute every change.
                Ok(observation) if observation.has_no_disk() => {
                    log_dirs.insert(id, observation.log_dirs);
                    diskless_metadata.insert(id, observation.metadata);
                }
                Ok(observation) => {
                    view.add(&observation.metadata);
                    log_dirs.insert(id, observation.log_dirs);
                    observed.rates.insert(id, own_rates(&observation.settings));
                    brokers
                        .entry(id)
                        .and_modify(|b| b.cordoned = is_cordoned(&observation.settings));
                    if let Some(entry) = observation.settings.get(BROKER_NODE) {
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
        // Settings are read from one broker for as long as it lives, so they never go back in time.
        let Some(&source_broker) = observed.rates.keys().chain(diskless_metadata.keys()).next()
        else {
            return Err(failure.unwrap_or(Error::NoBrokers));
        };
        if observed.rates.is_empty() {
            diskless_metadata.values().for_each(|metadata| view.add(metadata));
        }
        let (partitions, disputed) = view.finish(&moves_before, self.list_moves().await?);
        for &id in partitions.iter().flat_map(|partition| &partition.replicas) {
            brokers.entry(id).or_insert_with(|| Broker { id, down: true, ..Broker::default() });
        }
        for (id, broker) in &mut brokers {
            let reported = || observed.node_settings.get(id).cloned().flatten();
            broker.node = self.nodes.lock().get(id).cloned().or_else(reported);
        }
        observed.disputed = disputed;
        observed.snapshot.brokers = brokers.into_values().collect();
        observed.snapshot.partitions = partitions;
        view::add_sizes(&mut observed.snapshot, &log_dirs);
        self.confirm_hidden(&mut observed.snapshot, source_broker).await?;
        self.add_topic_settings(&mut observed, source_broker, config_names).await?;
        self.add_rates(&mut observed).await;
        observed.quorum = self.quorum().await;
        Ok(observed)
    }

    async fn quorum(&self) -> Option<Quorum> {
        match timeout(QUORUM_TIMEOUT, self.describe_quorum()).await.ok()? {
            // Brokers that use ZooKeeper don't offer the request.
            Err(Error::Client(client::Error::Unsupported { .. })) => Some(Quorum::default()),
            outcome => outcome.ok(),
        }
    }

    /// Observes twice, `window` apart, so that the result has write rates, and read rates too if
    /// that is at least [`evenkeel_planner::ReadRates::LEAST_SPAN`].
    pub async fn observe_with_rates(&self, window: Duration) -> Result<Observed, Error> {
        self.observe(&BTreeSet::new()).await?;
        tokio::time::sleep(window).await;
        self.sampler.lock().make_due();
        self.observe(&BTreeSet::new()).await
    }

    async fn list_moves(&self) -> Result<ListedMoves, Error> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(None);
        let asking = self.pool.ask_any(&request, |a| check(a.error_code, a.error_message.as_ref()));
        Ok(view::moves(&asking.await?))
    }

    /// The live brokers, and the fenced ones too where the cluster lists them (KIP-1073, Kafka 4.0).
    async fn registered(&self, overview: &MetadataResponse) -> BTreeMap<BrokerId, Broker> {
        let broker = |id: BrokerId, rack: Option<&str>, down| {
            let rack = rack.filter(|rack| !rack.is_empty()).map(str::to_owned);
            (id, Broker { id, rack, down, ..Broker::default() })
        };
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        let described = match self.pool.nodes().first() {
            Some(node) => self.pool.ask_within(FIRST_RESPONSE_TIMEOUT, node, &request).await.ok(),
            None => None,
        };
        let all = described.iter().flat_map(|response| &response.brokers);
        let all = all.map(|b| broker(b.broker_id.0, b.rack.as_deref(), true));
        let live = overview.brokers.iter().map(|b| broker(b.node_id.0, b.rack.as_deref(), false));
        let mut brokers: BTreeMap<_, _> = all.collect();
        brokers.extend(live);
        brokers
    }

    async fn ask_settings(&self, node: Endpoint) -> FirstAnswer {
        let (id, began) = (node.id.expect("the pool lists only brokers"), Instant::now());
        let names =
            [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE, CORDONED_LOG_DIRS, BROKER_NODE];
        let request = configs::describe([ConfigResource::Broker(Some(id))], Some(&names));
        let response = self.pool.ask_within(FIRST_RESPONSE_TIMEOUT, &node, &request).await;
        let settings = response.and_then(|response| {
            configs::entries(response.results.first().ok_or(Error::Incomplete)?)
        });
        FirstAnswer { id, node, settings, took: began.elapsed() }
    }

    async fn observe_broker(
        &self,
        first: FirstAnswer,
    ) -> (BrokerId, Result<BrokerObservation, Error>) {
        let FirstAnswer { id, node, settings, .. } = first;
        let observing = async {
            let settings = settings?;
            let metadata =
                self.pool.ask(&node, &MetadataRequest::default().with_topics(None)).await?;
            check(metadata.error_code, None)?;
            let request = DescribeLogDirsRequest::default().with_topics(None);
            let log_dirs = self.pool.ask(&node, &request).await?;
            check(log_dirs.error_code, None)?;
            Ok(BrokerObservation { settings, metadata, log_dirs })
        };
        (id, observing.await)
    }

    async fn add_topic_settings(
        &self,
        observed: &mut Observed,
        source_broker: BrokerId,
        config_names: &BTreeSet<String>,
    ) -> Result<(), Error> {
        let ours = [MIN_INSYNC_REPLICAS, LEADER_THROTTLED_REPLICAS, FOLLOWER_THROTTLED_REPLICAS];
        let names: BTreeSet<_> = config_names.iter().map(String::as_str).chain(ours).collect();
        let names = Vec::from_iter(names);
        let mut topics: Vec<_> = observed.snapshot.partitions.iter().map(|p| &p.topic).collect();
        topics.dedup();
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
    let own = entries.into_iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    let overrides = own.filter_map(|(name, entry)| Some((name, entry.value?))).collect();
    TopicSettings { overrides, chosen_min_isr }
}

/// The rates set on the broker itself. A cluster's default or a static rate needs no restoring.
fn own_rates(settings: &BTreeMap<String, ConfigEntry>) -> Throttle {
    let own = |name| settings.get(name).filter(|e| e.source == ConfigSource::Broker)?.value.clone();
    Throttle { leader: own(LEADER_THROTTLED_RATE), follower: own(FOLLOWER_THROTTLED_RATE) }
}

fn is_cordoned(settings: &BTreeMap<String, ConfigEntry>) -> bool {
    settings.get(CORDONED_LOG_DIRS).is_some_and(|entry| entry.value.as_deref() == Some("*"))
}
