//! The requests that describe the cluster or change it. Any broker takes them: changes go on to
//! the controller, and are answered once they show in this broker's own metadata.

pub mod acls;
pub mod alter_configs;
pub mod cluster;
pub mod config_resources;
pub mod describe_configs;
pub mod describe_partitions;
pub mod elect_leaders;
pub mod features;
pub mod find_coordinator;
pub mod metadata;
pub mod quotas;
pub mod reassignments;
pub mod topics;
pub mod users;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ApiError, BrokerId, BrokerInfo, ClusterState, Reply, Request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{self, TopicName};
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, timeout_at};

use crate::call::Call;

/// For requests that name no timeout of their own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(25);

/// The longest that a description waits to learn of something that has only just happened.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(500);

type Outcome<T = ()> = Result<T, ApiError>;

/// One request's dealings with the controller, which share a deadline.
struct Forwarder<'a> {
    call: &'a Call,
    deadline: Instant,
}

impl<'a> Forwarder<'a> {
    /// Older clients send a timeout of 0 and expect the change to be made all the same.
    fn new(call: &'a Call, timeout_ms: i32) -> Self {
        let timeout = match timeout_ms {
            ..=0 => DEFAULT_TIMEOUT,
            _ => Duration::from_millis(timeout_ms as u64),
        };
        Self::within(call, timeout)
    }

    fn within(call: &'a Call, timeout: Duration) -> Self {
        Self { call, deadline: Instant::now() + timeout }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    async fn ask(&self, request: Request) -> Outcome<Reply> {
        let broker = &self.call.broker;
        let answer = broker.control.ask(request, self.time_left()).await;
        // So that the client's next request to this broker meets the change.
        let version = broker.control.state().version();
        timeout_at(self.deadline, broker.replicas.caught_up(version)).await.ok();
        match answer {
            Ok(Reply::Refused(refusal)) => Err(refusal),
            Ok(reply) => Ok(reply),
            Err(cause) => Err(timed_out(format!("The change may or may not be made: {cause}."))),
        }
    }

    /// Asks for a change to several items, and gives each one's outcome.
    async fn ask_each(&self, request: Request) -> Outcome<Vec<Outcome>> {
        match self.ask(request).await? {
            Reply::Each(outcomes) => Ok(outcomes),
            other => Err(unexpected(&other)),
        }
    }

    /// Asks about the items that passed the handler's own checks, and gives every item's outcome.
    async fn ask_checked<T>(
        &self,
        items: Vec<Outcome<T>>,
        request: impl FnOnce(Vec<T>) -> Request,
    ) -> Vec<Outcome> {
        let (checks, passed) = split(items);
        let answers = match passed.is_empty() {
            true => Ok(Vec::new()),
            false => self.ask_each(request(passed)).await,
        };
        merge(checks, answers)
    }

    async fn fresh_state(&self) -> Outcome<Arc<ClusterState>> {
        let state = self.call.broker.control.fresh_state(self.time_left()).await;
        state.map_err(|cause| timed_out(format!("The metadata cannot be read: {cause}.")))
    }

    /// The first state that passes the test, or the newest at the deadline.
    async fn wait_for(&self, test: impl Fn(&ClusterState) -> bool) -> Arc<ClusterState> {
        let mut states = self.call.broker.control.watch();
        let passed = async { states.wait_for(|state| test(state)).await.map(|it| it.clone()).ok() };
        let passed = timeout_at(self.deadline, passed).await.ok().flatten();
        passed.unwrap_or_else(|| self.call.broker.control.state())
    }
}

/// This broker's state, caught up first if it lacks something that the client names. A topic that
/// was created through one broker is then at once known to every other.
pub(super) async fn state_that(
    call: &Call,
    knows_all: impl Fn(&ClusterState) -> bool,
) -> Arc<ClusterState> {
    let control = &call.broker.control;
    let state = control.state();
    if knows_all(&state) || control.controller().is_none() {
        return state;
    }
    control.fresh_state(CATCH_UP_TIMEOUT).await.unwrap_or(state)
}

/// Each item's check, and the items that passed.
fn split<T>(items: Vec<Outcome<T>>) -> (Vec<Outcome>, Vec<T>) {
    let mut passed = Vec::new();
    let checks = items.into_iter().map(|item| item.map(|item| passed.push(item))).collect();
    (checks, passed)
}

/// Undoes [`split`], with the controller's answers in place of the items.
fn merge<T>(checks: Vec<Outcome>, answers: Outcome<Vec<Outcome<T>>>) -> Vec<Outcome<T>> {
    let mut answers = answers.map(Vec::into_iter);
    let mut next = || match &mut answers {
        Ok(answers) => answers.next().unwrap_or_else(|| Err(unexpected(&Reply::Done))),
        Err(refusal) => Err(refusal.clone()),
    };
    checks.into_iter().map(|check| check.and_then(|()| next())).collect()
}

/// Keeps the first item with each key, and says whether the key came again.
fn distinct<T, K: Ord>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, bool)> {
    let mut positions = BTreeMap::new();
    let mut kept = Vec::<(T, bool)>::new();
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(kept.len());
        match kept.get_mut(position) {
            Some((_, repeated)) => *repeated = true,
            None => kept.push((item, false)),
        }
    }
    kept
}

/// Whether clients on this call's listener are told of a broker.
fn is_listed(call: &Call, state: &ClusterState, id: BrokerId) -> bool {
    state
        .broker(id)
        .is_some_and(|broker| !broker.fenced && call.listener.address_of(broker).is_some())
}

/// Clients send changes to this broker, so it must be a listed one. Any of them would do.
fn controller_id(call: &Call, state: &ClusterState) -> messages::BrokerId {
    let best = call.broker.control.controller().into_iter().chain([call.broker.settings.node_id]);
    let mut choices = best.chain(state.brokers().map(BrokerInfo::id));
    choices.find(|&id| is_listed(call, state, id)).unwrap_or(-1).into()
}

/// [`Call::require`], with words for the client.
fn permit(call: &Call, operation: Operation, resource: Resource<'_>) -> Outcome {
    call.require(operation, resource).map_err(|error| {
        let (kind, name) = resource.kind_and_name();
        let who = call.rights.principal().unwrap_or_default();
        ApiError::new(error, format!("{who} is not allowed {operation:?} on {kind:?} {name:.255}."))
    })
}

/// The cluster's authorized operations. As in Kafka, only who may describe it learns of them.
fn cluster_operations(call: &Call) -> i32 {
    let may_know = call.may(Operation::Describe, Resource::Cluster);
    if may_know { call.rights.operations_on(Resource::Cluster) } else { 0 }
}

/// Topics may be created by a grant on the cluster, or on their name.
fn permit_creation(call: &Call, topic: &str) -> Outcome {
    match call.may(Operation::Create, Resource::Cluster) {
        true => Ok(()),
        false => permit(call, Operation::Create, Resource::Topic(topic)),
    }
}

fn invalid_request(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

fn timed_out(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::RequestTimedOut, message)
}

fn unexpected(reply: &Reply) -> ApiError {
    ApiError::new(ResponseError::UnknownServerError, format!("The controller answered {reply:?}."))
}

/// Why no topic has this name.
fn no_such_topic(name: &str) -> ApiError {
    evenkeel_metadata::check_topic_name(name).err().unwrap_or_else(|| {
        let message = format!("There is no topic named {name}.");
        ApiError::new(ResponseError::UnknownTopicOrPartition, message)
    })
}

fn code<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, ApiError::code)
}

fn message<T>(outcome: &Outcome<T>) -> Option<StrBytes> {
    outcome.as_ref().err().map(|refusal| text(&refusal.message))
}

fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

fn to_wire(ids: &[BrokerId]) -> Vec<messages::BrokerId> {
    ids.iter().map(|&id| id.into()).collect()
}

fn from_wire(ids: &[messages::BrokerId]) -> Vec<BrokerId> {
    ids.iter().map(|id| id.0).collect()
}
