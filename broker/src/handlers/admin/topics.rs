//! CreateTopics, CreatePartitions and DeleteTopics.

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::config::Overrides;
use evenkeel_metadata::{
    ApiError, ClusterState, CreatedTopic, NewPartitions, NewTopic, Reply, Request, TopicId,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use uuid::Uuid;

use super::describe_configs::topic_configs;
use super::{
    Forwarder, Outcome, code, distinct, from_wire, invalid_request, merge, message, permit,
    permit_creation, split, text, topic_name, unexpected,
};
use crate::call::Call;

const FIRST_VERSION_WITH_CONFIGS: i16 = 5;
const FIRST_VERSION_WITH_DELETION_DISABLED: i16 = 3;

pub async fn create(call: Call, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let asked = distinct(request.topics, |topic| topic.name.clone());
    let new: Vec<_> = (asked.iter())
        .map(|(topic, repeated)| {
            once(*repeated)
                .and_then(|()| permit_creation(&call, &topic.name))
                .map(|()| new_topic(topic))
        })
        .collect();
    let forwarder = Forwarder::new(&call, request.timeout_ms);
    let outcomes = create_all(&forwarder, new.clone(), request.validate_only).await;
    let state = call.broker.control.state();
    let results = asked.into_iter().zip(new).zip(outcomes).map(|(((topic, _), new), outcome)| {
        let row = match (new, &outcome) {
            (Ok(new), Ok(created)) => describe_created(&call, &state, new, *created),
            _ => CreatableTopicResult::default(),
        };
        row.with_name(topic.name)
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

/// Creates the topics that passed their checks, once the cluster has formed.
pub(super) async fn create_all(
    forwarder: &Forwarder<'_>,
    topics: Vec<Outcome<NewTopic>>,
    validate_only: bool,
) -> Vec<Outcome<CreatedTopic>> {
    let (checks, topics) = split(topics);
    if topics.is_empty() {
        return merge(checks, Ok(Vec::new()));
    }
    let state = forwarder.wait_for(ClusterState::is_formed).await;
    let answers = match state.check_formed() {
        Err(forming) => Err(ApiError { error: ResponseError::RequestTimedOut, ..forming }),
        Ok(()) => match forwarder.ask(Request::CreateTopics { topics, validate_only }).await {
            Ok(Reply::Created(outcomes)) => Ok(outcomes),
            Ok(other) => Err(unexpected(&other)),
            Err(refusal) => Err(refusal),
        },
    };
    merge(checks, answers)
}

fn new_topic(topic: &CreatableTopic) -> NewTopic {
    let assignments = topic.assignments.iter();
    let configs = topic.configs.iter();
    NewTopic {
        id: Uuid::new_v4(),
        name: topic.name.to_string(),
        partitions: Some(topic.num_partitions).filter(|&count| count != -1),
        replication_factor: Some(topic.replication_factor).filter(|&factor| factor != -1),
        assignments: assignments
            .map(|it| (it.partition_index, from_wire(&it.broker_ids)))
            .collect(),
        configs: configs
            .map(|it| (it.name.to_string(), it.value.as_deref().map(Into::into)))
            .collect(),
    }
}

fn describe_created(
    call: &Call,
    state: &ClusterState,
    new: NewTopic,
    created: CreatedTopic,
) -> CreatableTopicResult {
    let row = CreatableTopicResult::default().with_topic_id(new.id);
    if call.version < FIRST_VERSION_WITH_CONFIGS {
        return row;
    } else if !call.may(Operation::DescribeConfigs, Resource::Topic(&new.name)) {
        return row.with_topic_config_error_code(ResponseError::TopicAuthorizationFailed.code());
    }
    let row = row
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.replication_factor);
    let asked: Overrides = new.configs.into_iter().filter_map(|(k, v)| Some((k, v?))).collect();
    let own = state.topic(new.id).map_or(&asked, |topic| topic.overrides());
    let configs = topic_configs(call, state, own, created.replication_factor as usize);
    let configs = configs.into_iter().map(|config| {
        CreatableTopicConfigs::default()
            .with_name(text(config.name))
            .with_value(config.value.as_deref().map(text))
            .with_config_source(config.source as i8)
    });
    row.with_configs(Some(configs.collect()))
}

pub async fn add_partitions(
    call: Call,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let asked = distinct(request.topics, |topic| topic.name.clone());
    let new = asked.iter().map(|(topic, repeated)| {
        let lists = topic.assignments.as_ref();
        let permitted = || permit(&call, Operation::Alter, Resource::Topic(&topic.name));
        once(*repeated).and_then(|()| permitted()).map(|()| NewPartitions {
            topic: topic.name.to_string(),
            count: topic.count,
            assignments: lists.map(|all| all.iter().map(|it| from_wire(&it.broker_ids)).collect()),
        })
    });
    let (new, validate_only) = (new.collect(), request.validate_only);
    let outcomes = Forwarder::new(&call, request.timeout_ms)
        .ask_checked(new, |topics| Request::CreatePartitions { topics, validate_only })
        .await;
    let results = asked.into_iter().zip(outcomes).map(|((topic, _), outcome)| {
        CreatePartitionsTopicResult::default()
            .with_name(topic.name)
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

pub async fn delete(call: Call, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let named = request
        .topic_names
        .into_iter()
        .map(|name| DeleteTopicState::default().with_name(Some(name)));
    let asked =
        distinct(named.chain(request.topics).collect(), |it| (it.name.clone(), it.topic_id));
    let forwarder = Forwarder::new(&call, request.timeout_ms);
    let state = forwarder.fresh_state().await;
    let resolved = asked.into_iter().map(|(topic, repeated)| {
        let row = DeletableTopicResult::default().with_name(topic.name);
        let mut row = row.with_topic_id(topic.topic_id);
        let id =
            once(repeated).and(state.clone()).and_then(|state| resolve(&call, &state, &mut row));
        (row, id)
    });
    // A topic that was given both by name and by id shows as a repeat only now.
    let resolved = distinct(resolved.collect(), |(row, _)| (row.name.clone(), row.topic_id));
    let (mut rows, ids): (Vec<_>, Vec<_>) =
        resolved.into_iter().map(|((row, id), repeated)| (row, once(repeated).and(id))).unzip();
    for (row, outcome) in
        rows.iter_mut().zip(forwarder.ask_checked(ids, Request::DeleteTopics).await)
    {
        row.error_code = code(&outcome);
        row.error_message = message(&outcome);
        if row.error_code == ResponseError::TopicDeletionDisabled.code()
            && call.version < FIRST_VERSION_WITH_DELETION_DISABLED
        {
            row.error_code = ResponseError::InvalidRequest.code();
        }
    }
    DeleteTopicsResponse::default().with_responses(rows)
}

/// Finds the topic that a row names by name or by id, and fills in the other if the client may know.
fn resolve(call: &Call, state: &ClusterState, row: &mut DeletableTopicResult) -> Outcome<TopicId> {
    let may_delete_all = call.may(Operation::Delete, Resource::Cluster);
    let allowed = |operation, name: &str| match may_delete_all {
        true => Ok(()),
        false => permit(call, operation, Resource::Topic(name)),
    };
    let topic = match (&row.name, row.topic_id) {
        (Some(name), id) if id.is_nil() => {
            allowed(Operation::Describe, name)?;
            state.topic_named(name).ok_or_else(|| {
                let message = format!("There is no topic named {}.", name.as_str());
                ApiError::new(ResponseError::UnknownTopicOrPartition, message)
            })
        }
        (None, id) if !id.is_nil() => state.topic(id).ok_or_else(|| {
            ApiError::new(ResponseError::UnknownTopicId, format!("No topic has the id {id}."))
        }),
        _ => Err(invalid_request("Give either a topic's name or its id.")),
    }?;
    if let Err(denial) = allowed(Operation::Delete, &topic.name) {
        if !call.may(Operation::Describe, Resource::Topic(&topic.name)) {
            return Err(ApiError::new(denial.error, "This topic may not be deleted."));
        }
        row.name = Some(topic_name(&topic.name));
        return Err(denial);
    }
    row.name = Some(topic_name(&topic.name));
    row.topic_id = topic.id;
    Ok(topic.id)
}

fn once(repeated: bool) -> Outcome {
    if repeated {
        Err(invalid_request("The request names this topic more than once."))
    } else {
        Ok(())
    }
}
