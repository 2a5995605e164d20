//! Keeps a picture of a cluster up to date, at a cost that follows what changes.
//!
//! The first look asks every live broker about every topic, and so does one after a broker has come
//! or gone. Later, two brokers list everything, and all are asked only about the topics that have
//! changed or are in motion. While replicas move, most looks read just the topics in motion.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use evenkeel_planner::{Broker, BrokerId, Capability, Observed, Partition, Quorum, Snapshot};
use evenkeel_protocol::client;
use itertools::Itertools;
use kafka_protocol::messages::{
    ApiKey, DescribeLogDirsRequest, ListPartitionReassignmentsRequest, MetadataRequest,
    describe_log_dirs_request::DescribableLogDirTopic, metadata_request::MetadataRequestTopic,
};
use tokio::time::{Instant, timeout};

use crate::{
    Admin, Error,
    configs::topic_name,
    error::check,
    log_dirs,
    pool::SERVER_TIMEOUT_MS,
    round::Round,
    view::{self, ListedMoves},
};

/// How long an observation waits for the controller to describe the quorum.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(5);

/// Everything is read again after ten times as long as that took, within these bounds.
const READ_ALL_AFTER: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30)];

type Topics = BTreeSet<String>;

/// Observes one cluster again and again.
#[derive(Debug, Default)]
pub(crate) struct Observer {
    last: Option<Look>,
    looks: usize,
}

#[derive(Debug)]
struct Look {
    observed: Arc<Observed>,
    attendance: [BTreeSet<BrokerId>; 2],
    /// The topics that were moving, or in dispute.
    unsettled: Topics,
    read_all_at: Instant,
}

impl Observer {
    /// With a `focus`, it may read only those topics and the unsettled ones. The result is copied
    /// if the caller still holds the last one.
    pub async fn look(
        &mut self,
        admin: &Admin,
        config_names: &BTreeSet<String>,
        focus: Option<Topics>,
    ) -> Result<Arc<Observed>, Error> {
        let began = Instant::now();
        let overview = admin.pool.discover().await?;
        let moves_before = admin.list_moves().await?;
        let mut round = Round::begin(admin, &overview).await?;
        self.last.take_if(|last| {
            last.attendance != round.attendance()
                || last.observed.cluster_id != round.observed.cluster_id
        });
        let mut in_motion = focus.clone().unwrap_or_default();
        let read_all_at = self.last.as_ref().map(|last| last.read_all_at);
        let focus = focus.filter(|_| read_all_at.is_some_and(|at| began < at));
        let is_partial = focus.is_some();
        let asked = self.topics_to_ask(admin, focus, &moves_before).await;

        let known = self.last.as_ref().map(|last| &last.observed.snapshot);
        let sizes = log_dirs_request(known.zip(asked.as_ref()).filter(|_| is_partial));
        let answers = round.ask_all(admin, &metadata_request(asked.as_ref()), &sizes).await?;
        let (mut fresh, disputed) = answers.view.finish(&moves_before, admin.list_moves().await?);
        if !round.observed.capabilities.has(Capability::Isr) {
            fresh.iter_mut().for_each(|it| it.out_of_sync.clone_from(&it.adding));
        }
        if !round.observed.capabilities.keeps_replica_order() {
            fresh.iter_mut().for_each(|it| it.replicas.sort_unstable());
        }
        let moving = fresh.iter().filter(|it| it.is_moving()).map(|it| &it.topic);
        let unsettled = moving.chain(disputed.iter().map(|key| &key.topic)).dedup().cloned();
        let (unsettled, attendance) = (unsettled.collect(), round.attendance());

        let last = self.last.take().map(|last| Arc::unwrap_or_clone(last.observed));
        let Observed { mut snapshot, topics, rates, .. } = last.unwrap_or_default();
        // A broker whose disk is back has not been asked about the other topics.
        let is_sequel = asked.is_none() || rates.keys().eq(round.observed.rates.keys());
        let Round { mut observed, mut brokers, .. } = round;
        let mut holders: BTreeSet<_> = fresh.iter().flat_map(|it| &it.replicas).copied().collect();
        view::replace_topics(&mut snapshot, asked.as_ref(), fresh);
        match is_partial {
            true => holders.extend(snapshot.brokers.iter().map(|broker| broker.id)),
            false => holders.extend(snapshot.partitions.iter().flat_map(|it| &it.replicas)),
        }
        for id in holders {
            brokers.entry(id).or_insert_with(|| Broker { id, down: true, ..Broker::default() });
        }
        for (id, broker) in &mut brokers {
            let reported = || observed.node_settings.get(id).cloned().flatten();
            broker.node = admin.nodes.lock().get(id).cloned().or_else(reported);
            broker.weight = admin.weights.lock().get(id).copied();
        }
        let earlier = std::mem::replace(&mut snapshot.brokers, brokers.into_values().collect());
        if !is_partial {
            snapshot.partitions.iter_mut().for_each(forget_measures);
        }
        let largest = log_dirs::add_sizes(&mut snapshot, &answers.log_dirs);
        (observed.snapshot, observed.topics, observed.disputed) = (snapshot, topics, disputed);
        in_motion.extend(asked.iter().flatten().cloned());
        observed.focus = asked.filter(|_| is_partial);

        admin
            .add_topic_settings(&mut observed, answers.source_broker, config_names, &in_motion)
            .await?;
        if is_partial {
            keep_hidden(&mut observed.snapshot, earlier);
        } else {
            admin.confirm_hidden(&mut observed.snapshot, answers.source_broker).await?;
            admin.add_rates(&mut observed, answers.starts_at_tail).await;
        }
        admin.add_tails(&mut observed, largest);
        observed.quorum = admin.quorum().await;

        let [least, most] = READ_ALL_AFTER;
        let read_all_at = (read_all_at.filter(|_| is_partial))
            .unwrap_or_else(|| Instant::now() + (began.elapsed() * 10).clamp(least, most));
        let observed = Arc::new(observed);
        let look = Look { observed: Arc::clone(&observed), attendance, unsettled, read_all_at };
        self.last = is_sequel.then_some(look);
        Ok(observed)
    }

    /// The topics to ask every broker about. `None` is all.
    async fn topics_to_ask(
        &mut self,
        admin: &Admin,
        focus: Option<Topics>,
        moves: &ListedMoves,
    ) -> Option<Topics> {
        self.looks += 1;
        let last = self.last.as_ref()?;
        let snapshot = &last.observed.snapshot;
        let mut topics = last.unsettled.clone();
        topics.extend(moves.keys().map(|key| &key.topic).dedup().cloned());
        topics.extend(focus.iter().flatten().cloned());
        // Kafka logs a denial for each request that names a topic which the login may not describe.
        topics.retain(|topic| !snapshot.topic_range(topic).is_empty());
        if focus.is_some() {
            return Some(topics);
        }
        // Two, and in turns, so that one whose metadata is stuck hides no change.
        let mut others = Vec::from_iter(last.observed.rates.keys().copied());
        let first = others.iter().position(|&id| Some(id) == last.observed.controller).unwrap_or(0);
        let first = (first < others.len()).then(|| others.remove(first))?;
        let second = others.get(self.looks % others.len().max(1)).copied();
        for id in [first].into_iter().chain(second) {
            let node = admin.pool.node(id).await.ok()?;
            let mut all = admin.pool.ask(&node, &metadata_request(None)).await.ok()?;
            check(all.error_code, None).ok()?;
            if !last.observed.capabilities.keeps_replica_order() {
                let partitions = all.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
                partitions.for_each(|it| it.replica_nodes.sort_unstable());
            }
            topics.extend(view::changed_topics(snapshot, &all));
        }
        Some(topics)
    }
}

impl Admin {
    /// Asks every live broker about every topic. `config_names` are the topic settings to read,
    /// beside those that moves depend on. Write rates appear from a second call, seconds later.
    pub async fn observe(&self, config_names: &BTreeSet<String>) -> Result<Observed, Error> {
        let observed = Observer::default().look(self, config_names, None).await?;
        Ok(Arc::unwrap_or_clone(observed))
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
        if !self.pool.offers(ApiKey::ListPartitionReassignments) {
            return Ok(ListedMoves::new());
        }
        let request = ListPartitionReassignmentsRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_topics(None);
        let asking = self.pool.ask_any(&request, |a| check(a.error_code, a.error_message.as_ref()));
        Ok(view::moves(&asking.await?))
    }
}

fn metadata_request(topics: Option<&Topics>) -> MetadataRequest {
    let topic = |name: &String| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default()
        .with_allow_auto_topic_creation(false)
        .with_topics(topics.map(|topics| topics.iter().map(topic).collect()))
}

fn log_dirs_request(only: Option<(&Snapshot, &Topics)>) -> DescribeLogDirsRequest {
    let topics = only.map(|(snapshot, topics)| {
        let topic = |name: &String| {
            let partitions = &snapshot.partitions[snapshot.topic_range(name)];
            DescribableLogDirTopic::default()
                .with_topic(topic_name(name))
                .with_partitions(partitions.iter().map(|it| it.partition).collect())
        };
        topics.iter().map(topic).collect()
    });
    DescribeLogDirsRequest::default().with_topics(topics)
}

fn forget_measures(partition: &mut Partition) {
    (partition.size_bytes, partition.local_bytes, partition.min_isr) = (0, None, None);
    (partition.bytes_in_per_second, partition.bytes_out_per_second) = (0, 0);
    partition.copied_bytes.clear();
    partition.log_dirs.clear();
    partition.future_replicas.clear();
}

/// Only a list of all that a broker holds shows the topics that the login may not describe.
fn keep_hidden(snapshot: &mut Snapshot, earlier: Vec<Broker>) {
    snapshot.brokers.iter_mut().for_each(|broker| broker.hidden_replicas.clear());
    for old in earlier {
        if let Some(broker) = snapshot.brokers.iter_mut().find(|broker| broker.id == old.id) {
            broker.hidden_replicas = old.hidden_replicas;
            broker.may_hide_replicas = old.may_hide_replicas;
        }
    }
}
