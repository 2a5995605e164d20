//! Metadata: the brokers, and who leads each partition. It also creates topics on first use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{
    BrokerId, ClusterState, NewTopic, Partition, Topic, check_topic_name, is_internal_topic,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use uuid::Uuid;

use super::{
    CATCH_UP_TIMEOUT, Forwarder, cluster_operations, controller_id, distinct, is_listed,
    no_such_topic, permit_creation, state_that, text, to_wire, topic_name, topics,
};
use crate::call::Call;

/// After this the client hears that the topic is unknown, and asks again.
const AUTO_CREATE_TIMEOUT: Duration = Duration::from_secs(1);

/// The most topics that one request creates. The client's next request brings the rest.
const AUTO_CREATE_BATCH: usize = 100;

const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 12;

const DENIED: ResponseError = ResponseError::TopicAuthorizationFailed;

pub async fn handle(call: Call, request: MetadataRequest) -> MetadataResponse {
    // A broker is unfenced just after it starts to serve, and should not answer without itself.
    let me = call.broker.settings.node_id;
    let is_up = |state: &ClusterState| state.broker(me).is_some_and(|it| !it.fenced || it.stopping);
    Forwarder::within(&call, CATCH_UP_TIMEOUT).wait_for(is_up).await;
    await_verdict(&call).await;

    let wanted = request.topics.filter(|topics| call.version > 0 || !topics.is_empty());
    let (state, mut topics) = match wanted {
        None => {
            let state = call.broker.control.state();
            let shown = state
                .topics()
                .filter(|it| call.may(Operation::Describe, Resource::Topic(&it.name)));
            let topics = shown.map(|topic| describe(&call, &state, topic)).collect();
            (state, topics)
        }
        Some(wanted) if wanted.iter().all(|it| it.topic_id.is_nil() && it.name.is_some()) => {
            let names = wanted.into_iter().filter_map(|topic| topic.name).collect();
            by_name(&call, names, request.allow_auto_topic_creation).await
        }
        Some(wanted) if call.version < FIRST_VERSION_WITH_TOPIC_IDS => return refuse(wanted),
        Some(wanted) if wanted.iter().all(|it| it.topic_id.is_nil()) => return refuse(wanted),
        Some(wanted) => by_id(&call, wanted.iter().map(|topic| topic.topic_id).collect()).await,
    };
    if request.include_topic_authorized_operations {
        for topic in topics.iter_mut().filter(|it| it.error_code != DENIED.code()) {
            let name = topic.name.as_ref().map_or("", |name| name.as_str());
            topic.topic_authorized_operations = call.rights.operations_on(Resource::Topic(name));
        }
    }
    let mut response = MetadataResponse::default()
        .with_brokers(brokers(&call, &state))
        .with_cluster_id(state.cluster_id().map(text))
        .with_controller_id(controller_id(&call, &state))
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = cluster_operations(&call);
    }
    response
}

/// A client asks the moment that it loses a leader. Told of the same one, it would not ask again
/// for up to a second.
async fn await_verdict(call: &Call) {
    let departures = &call.broker.replicas.departures;
    if let Some(deadline) = departures.in_doubt_until(&call.broker.control.state()) {
        let forwarder = Forwarder::within(call, deadline - tokio::time::Instant::now());
        forwarder.wait_for(|state| departures.in_doubt_until(state).is_none()).await;
    }
}

type Found = (Arc<ClusterState>, Vec<MetadataResponseTopic>);

async fn by_name(call: &Call, names: Vec<TopicName>, may_create: bool) -> Found {
    let (mut names, mut denied): (Vec<_>, Vec<_>) = (distinct(names, Clone::clone).into_iter())
        .map(|(name, _)| name)
        .partition(|name| call.require(Operation::Describe, Resource::Topic(name)).is_ok());
    let is_missing = |state: &ClusterState, name: &TopicName| {
        state.topic_named(name).is_none() && check_topic_name(name).is_ok()
    };
    let mut state = state_that(call, |state| !names.iter().any(|it| is_missing(state, it))).await;
    let creates = may_create && call.broker.config().auto_create_topics;
    denied.extend(names.extract_if(.., |name| {
        creates && state.topic_named(name).is_none() && permit_creation(call, name).is_err()
    }));
    let missing: Vec<_> = names.iter().filter(|name| is_missing(&state, name)).collect();
    if creates && !missing.is_empty() {
        auto_create(call, &missing[..missing.len().min(AUTO_CREATE_BATCH)]).await;
        state = call.broker.control.state();
    }
    let topics = names.into_iter().map(|name| match state.topic_named(&name) {
        Some(topic) => describe(call, &state, topic),
        None => MetadataResponseTopic::default()
            .with_error_code(no_such_topic(&name).code())
            .with_is_internal(is_internal_topic(&name))
            .with_name(Some(name)),
    });
    let denied = denied.into_iter().map(|name| {
        MetadataResponseTopic::default().with_error_code(DENIED.code()).with_name(Some(name))
    });
    let topics = topics.chain(denied).collect();
    (state, topics)
}

pub(super) async fn auto_create(call: &Call, names: &[&TopicName]) {
    let new = names.iter().map(|name| Ok(NewTopic::with_defaults(Uuid::new_v4(), name.as_str())));
    let forwarder = Forwarder::within(call, AUTO_CREATE_TIMEOUT);
    for (name, outcome) in
        names.iter().zip(topics::create_all(&forwarder, new.collect(), false).await)
    {
        match outcome {
            Ok(_) => tracing::info!(topic = name.as_str(), "created a topic on first use"),
            Err(refusal) if refusal.error == ResponseError::TopicAlreadyExists => {}
            Err(refusal) => {
                tracing::warn!(
                    topic = name.as_str(),
                    "cannot create a topic on first use: {refusal}"
                );
            }
        }
    }
}

/// As in Kafka, a request that has any id is answered for its ids alone.
async fn by_id(call: &Call, mut ids: BTreeSet<Uuid>) -> Found {
    ids.remove(&Uuid::nil());
    let state = state_that(call, |state| ids.iter().all(|&id| state.topic(id).is_some())).await;
    let find = |id| -> Result<&Topic, ResponseError> {
        let topic = state.topic(id).ok_or(ResponseError::UnknownTopicId)?;
        call.require(Operation::Describe, Resource::Topic(&topic.name)).map(|()| topic)
    };
    let topics = ids.into_iter().map(|id| match find(id) {
        Ok(topic) => describe(call, &state, topic),
        Err(error) => MetadataResponseTopic::default()
            .with_error_code(error.code())
            .with_name(None)
            .with_topic_id(id),
    });
    let topics = topics.collect();
    (state, topics)
}

fn refuse(wanted: Vec<MetadataRequestTopic>) -> MetadataResponse {
    let code = ResponseError::InvalidRequest.code();
    let topics = wanted.into_iter().map(|topic| {
        MetadataResponseTopic::default()
            .with_error_code(code)
            .with_name(Some(topic.name.unwrap_or_default()))
            .with_topic_id(topic.topic_id)
    });
    MetadataResponse::default().with_error_code(code).with_topics(topics.collect())
}

fn brokers(call: &Call, state: &ClusterState) -> Vec<MetadataResponseBroker> {
    // If one answer drops a broker and moves its partitions, librdkafka loses them for a second.
    let lingers = |id| call.is_librdkafka && call.broker.replicas.departures.is_recent(id);
    let listed = state.brokers().filter(|it| !it.fenced || lingers(it.id())).filter_map(|broker| {
        let address = call.listener.address_of(broker)?;
        let row = MetadataResponseBroker::default()
            .with_node_id(broker.id().into())
            .with_host(text(&address.host))
            .with_port(address.port.into())
            .with_rack(broker.rack().map(text));
        Some(row)
    });
    listed.collect()
}

fn describe(call: &Call, state: &ClusterState, topic: &Topic) -> MetadataResponseTopic {
    let partitions = topic.partitions().map(|(id, partition)| {
        describe_partition(call, state, partition).with_partition_index(id.index)
    });
    MetadataResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
}

fn describe_partition(
    call: &Call,
    state: &ClusterState,
    partition: &Partition,
) -> MetadataResponsePartition {
    let mut offline: Vec<BrokerId> = partition.replicas.clone();
    offline.retain(|&id| !is_listed(call, state, id));
    let leader = partition.leader.filter(|leader| !offline.contains(leader));
    let mut row = MetadataResponsePartition::default()
        .with_leader_id(leader.unwrap_or(-1).into())
        .with_leader_epoch(partition.leader_epoch)
        .with_replica_nodes(to_wire(&partition.replicas))
        .with_isr_nodes(to_wire(&partition.isr))
        .with_offline_replicas(to_wire(&offline));
    // Clients of version 0 expect to find every replica among the brokers.
    if call.version == 0 && !offline.is_empty() {
        row.replica_nodes.retain(|id| !offline.contains(id));
        row.isr_nodes.retain(|id| !offline.contains(id));
        row.error_code = ResponseError::ReplicaNotAvailable.code();
    }
    if leader.is_none() {
        row.error_code = ResponseError::LeaderNotAvailable.code();
    }
    row
}
