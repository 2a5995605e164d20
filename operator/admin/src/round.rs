//! One round of requests to every live broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_planner::{
    BROKER_NODE, Broker, BrokerId, Capability, DISK_MOVE_RATE, FOLLOWER_THROTTLED_RATE,
    FailureKind, LEADER_THROTTLED_RATE, Observed, Throttle, UNREADABLE_RATE,
};
use evenkeel_protocol::client;
use futures::{StreamExt, future::join_all, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeLogDirsRequest, DescribeLogDirsResponse, MetadataRequest,
    MetadataResponse,
};
use tokio::time::Instant;

use crate::{
    Admin, ConfigEntry, ConfigSource, Error,
    brokers::CORDONED_LOG_DIRS,
    capabilities::INTER_BROKER_LISTENER,
    configs::{self, ConfigResource},
    error::check,
    log_dirs::LogDirs,
    pool::Endpoint,
    remote::{self, StartsAtTail},
    view::MetadataView,
};

/// How long a broker has to answer its first, small request. That bounds the delay from a dead one.
const FIRST_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A response may list every partition, so this bounds memory.
const BROKERS_AT_ONCE: usize = 16;

pub(crate) type Settings = BTreeMap<String, ConfigEntry>;

/// A round in which the brokers have had a first, small request.
pub(crate) struct Round {
    /// With no partitions yet.
    pub observed: Observed,
    pub brokers: BTreeMap<BrokerId, Broker>,
    answered: Vec<(Endpoint, Settings)>,
    failure: Option<Error>,
}

/// What the brokers said of the topics.
pub(crate) struct Answers {
    pub view: MetadataView,
    pub log_dirs: BTreeMap<BrokerId, LogDirs>,
    /// Settings are read from one broker for as long as it lives, so they never go back in time.
    pub source_broker: BrokerId,
    /// The least of all brokers.
    pub starts_at_tail: StartsAtTail,
}

impl Round {
    /// All small requests go first, so that decoding a large answer counts against no broker.
    pub async fn begin(admin: &Admin, overview: &MetadataResponse) -> Result<Self, Error> {
        let observed = Observed {
            cluster_id: overview.cluster_id.as_ref().map(ToString::to_string),
            controller: Some(overview.controller_id.0).filter(|&id| id >= 0),
            ..Observed::default()
        };
        let brokers = admin.registered(overview).await;
        let mut round = Self { observed, brokers, answered: Vec::new(), failure: None };
        let ask = async |node| {
            let began = Instant::now();
            (admin.ask_settings(&node).await, began.elapsed(), node)
        };
        for (outcome, took, node) in join_all(admin.pool.nodes().into_iter().map(ask)).await {
            match outcome {
                Ok(settings) => {
                    round.observed.answer_times.insert(id_of(&node), took);
                    round.answered.push((node, settings));
                }
                Err(error) => round.note_silent(id_of(&node), error)?,
            }
        }
        let settings = Vec::from_iter(round.answered.iter().map(|(_, settings)| settings));
        round.observed.capabilities = admin.capabilities(overview, &settings);
        Ok(round)
    }

    /// The brokers that count as live, and those of them that have answered.
    pub fn attendance(&self) -> [BTreeSet<BrokerId>; 2] {
        let live = self.brokers.values().filter(|broker| !broker.down).map(|broker| broker.id);
        let answering = self.observed.answer_times.keys().copied();
        [live.collect(), answering.filter(|id| !self.observed.silent.contains_key(id)).collect()]
    }

    /// Sends both requests to each broker that has answered so far.
    pub async fn ask_all(
        &mut self,
        admin: &Admin,
        metadata: &MetadataRequest,
        log_dirs: &DescribeLogDirsRequest,
    ) -> Result<Answers, Error> {
        let ask = async |(node, settings): (Endpoint, Settings)| {
            (id_of(&node), settings, admin.ask_both(&node, metadata, log_dirs).await)
        };
        let starts_at_tail = self.answered.iter().map(|(_, it)| remote::starts_at_tail(it)).min();
        let starts_at_tail = starts_at_tail.unwrap_or(StartsAtTail::Never);
        let asking: Vec<_> = std::mem::take(&mut self.answered).into_iter().map(ask).collect();
        let mut outcomes = stream::iter(asking).buffer_unordered(BROKERS_AT_ONCE);
        let (mut view, mut all_dirs) = (MetadataView::default(), BTreeMap::new());
        let mut diskless = BTreeMap::new();
        while let Some((id, settings, outcome)) = outcomes.next().await {
            let (metadata, dirs) = match outcome {
                Ok(answers) => answers,
                Err(error) => {
                    self.note_silent(id, error)?;
                    continue;
                }
            };
            // A broker with no disk can't store new metadata, so it would dispute every change.
            if !dirs.results.is_empty() && dirs.results.iter().all(|dir| dir.error_code != 0) {
                diskless.insert(id, metadata);
            } else {
                view.add(&metadata);
                self.note_settings(id, &settings);
            }
            let cordoned = settings.get(CORDONED_LOG_DIRS).and_then(|it| it.value.clone());
            all_dirs.insert(id, LogDirs { response: dirs, cordoned: cordoned.unwrap_or_default() });
        }
        let dirs = || all_dirs.values().flat_map(|it: &LogDirs| &it.response.results);
        let lacks = &mut self.observed.capabilities.lacks;
        lacks.extend(dirs().next().is_none().then_some(Capability::Sizes));
        lacks.extend(
            dirs()
                .all(|it| it.error_code == 0 && it.total_bytes <= 0)
                .then_some(Capability::DiskSpace),
        );
        let Some(&source_broker) = self.observed.rates.keys().chain(diskless.keys()).next() else {
            return Err(self.failure.take().unwrap_or(Error::NoBrokers));
        };
        if self.observed.rates.is_empty() {
            diskless.values().for_each(|metadata| view.add(metadata));
        }
        Ok(Answers { view, log_dirs: all_dirs, source_broker, starts_at_tail })
    }

    fn note_silent(&mut self, id: BrokerId, error: Error) -> Result<(), Error> {
        if error.kind() == FailureKind::Denied {
            return Err(error);
        }
        self.observed.silent.insert(id, error.to_string());
        self.failure = Some(error);
        Ok(())
    }

    fn note_settings(&mut self, id: BrokerId, settings: &Settings) {
        self.observed.rates.insert(id, own_rates(settings));
        self.observed.disk_rates.extend(own_rate(settings, DISK_MOVE_RATE).map(|rate| (id, rate)));
        self.observed.remote.extend(remote::status(settings).map(|status| (id, status)));
        self.brokers.entry(id).and_modify(|broker| broker.cordoned = is_cordoned(settings));
        if let Some(entry) = settings.get(BROKER_NODE) {
            let node = entry.value.clone().filter(|node| !node.is_empty());
            self.observed.node_settings.insert(id, node);
        }
    }
}

impl Admin {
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

    pub(crate) async fn ask_settings(&self, node: &Endpoint) -> Result<Settings, Error> {
        let names =
            [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE, CORDONED_LOG_DIRS, BROKER_NODE];
        let names =
            [&names[..], &[DISK_MOVE_RATE, INTER_BROKER_LISTENER], &remote::SETTINGS].concat();
        let request = configs::describe([ConfigResource::Broker(node.id)], Some(&names));
        let response = self.pool.ask_within(FIRST_RESPONSE_TIMEOUT, node, &request).await?;
        match configs::entries(response.results.first().ok_or(Error::Incomplete)?) {
            // Serverless services have no brokers to describe.
            Err(Error::Response {
                code:
                    ResponseError::InvalidRequest
                    | ResponseError::UnsupportedVersion
                    | ResponseError::UnknownTopicOrPartition,
                ..
            }) => Ok(Settings::new()),
            outcome => outcome,
        }
    }

    async fn ask_both(
        &self,
        node: &Endpoint,
        metadata: &MetadataRequest,
        log_dirs: &DescribeLogDirsRequest,
    ) -> Result<(MetadataResponse, DescribeLogDirsResponse), Error> {
        let metadata = self.pool.ask(node, metadata).await?;
        check(metadata.error_code, None)?;
        let answer = self.pool.ask(node, log_dirs).await;
        let mut log_dirs = match answer.and_then(|it| check(it.error_code, None).map(|()| it)) {
            // The list of moves takes the same right, so a refusal here is the service's own.
            Err(Error::Client(client::Error::Unsupported { .. }))
            | Err(Error::Response {
                code:
                    ResponseError::ClusterAuthorizationFailed
                    | ResponseError::UnsupportedVersion
                    | ResponseError::PolicyViolation,
                ..
            }) => DescribeLogDirsResponse::default(),
            outcome => outcome?,
        };
        // Redpanda lists its bucket.
        log_dirs.results.retain(|dir| !dir.log_dir.starts_with("remote://"));
        Ok((metadata, log_dirs))
    }
}

fn id_of(node: &Endpoint) -> BrokerId {
    node.id.expect("the pool lists only brokers")
}

fn own_rates(settings: &Settings) -> Throttle {
    let [leader, follower] =
        [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE].map(|it| own_rate(settings, it));
    Throttle { leader, follower }
}

/// A rate set on the broker itself. A cluster's default or a static rate needs no restoring.
pub(crate) fn own_rate(settings: &Settings, name: &str) -> Option<String> {
    let entry = settings.get(name).filter(|entry| entry.source == ConfigSource::Broker)?;
    Some(entry.value.clone().unwrap_or_else(|| UNREADABLE_RATE.to_owned()))
}

fn is_cordoned(settings: &Settings) -> bool {
    settings.get(CORDONED_LOG_DIRS).is_some_and(|entry| entry.value.as_deref() == Some("*"))
}
