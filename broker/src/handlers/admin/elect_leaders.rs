//! ElectLeaders. It answers when the new leaders lead, not when the elections begin.

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ApiError, ClusterState, Election, PartitionId, Request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};

use super::{Forwarder, Outcome, code, invalid_request, message, permit, timed_out, topic_name};
use crate::call::Call;

pub async fn handle(call: Call, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let forwarder = Forwarder::new(&call, request.timeout_ms);
    let election = match request.election_type {
        0 => Ok(Election::Preferred),
        1 => Ok(Election::Unclean),
        other => Err(invalid_request(format!("There is no election type {other}."))),
    };
    let ready = match permit(&call, Operation::Alter, Resource::Cluster).and(election) {
        Ok(election) => forwarder.fresh_state().await.map(|state| (election, state)),
        Err(refusal) => Err(refusal),
    };
    let everything = request.topic_partitions.is_none();
    let asked = request.topic_partitions.unwrap_or_else(|| match &ready {
        Ok((election, state)) => all_in_need(state, *election),
        Err(_) => Vec::new(),
    });
    let outcomes = match &ready {
        Ok((election, state)) => elect(&forwarder, state, *election, &asked).await,
        Err(refusal) => {
            asked.iter().flat_map(|it| &it.partitions).map(|_| Err(refusal.clone())).collect()
        }
    };
    let mut outcomes = outcomes.into_iter();
    let results = asked.into_iter().map(|topic| {
        let rows = topic.partitions.into_iter().zip(&mut outcomes).map(|(index, outcome)| {
            PartitionResult::default()
                .with_partition_id(index)
                .with_error_code(code(&outcome))
                .with_error_message(message(&outcome))
        });
        let not_needed = ResponseError::ElectionNotNeeded.code();
        let rows = rows.filter(|row| !everything || row.error_code != not_needed);
        ReplicaElectionResult::default()
            .with_topic(topic.topic)
            .with_partition_result(rows.collect())
    });
    ElectLeadersResponse::default()
        .with_error_code(if call.version > 0 { code(&ready) } else { 0 })
        .with_replica_election_results(results.collect())
}

fn all_in_need(state: &ClusterState, election: Election) -> Vec<TopicPartitions> {
    let topics = state.topics().map(|topic| {
        let in_need = topic.partitions().filter(|(_, partition)| match election {
            Election::Preferred => partition.leader != partition.preferred(),
            Election::Unclean => partition.leader.is_none(),
        });
        TopicPartitions::default()
            .with_topic(topic_name(&topic.name))
            .with_partitions(in_need.map(|(id, _)| id.index).collect())
    });
    topics.collect()
}

/// One outcome for each partition asked for, in order.
async fn elect(
    forwarder: &Forwarder<'_>,
    state: &ClusterState,
    election: Election,
    asked: &[TopicPartitions],
) -> Vec<Outcome> {
    let mut ids = Vec::new();
    for TopicPartitions { topic, partitions, .. } in asked {
        ids.extend(partitions.iter().map(|&index| {
            state.partition_named(topic, index).map(|(id, _)| id).ok_or_else(|| {
                let message = format!("No such partition as {}-{index}.", topic.as_str());
                ApiError::new(ResponseError::UnknownTopicOrPartition, message)
            })
        }));
    }
    let request = |partitions| Request::ElectLeaders { election, partitions };
    let answers = forwarder.ask_checked(ids.clone(), request).await;
    let begun: Vec<_> = answers.into_iter().zip(ids).map(|(answer, id)| answer.and(id)).collect();
    let all_ended = |state: &ClusterState| {
        begun.iter().flatten().all(|&id| ending(state, election, id).is_some())
    };
    let state = forwarder.wait_for(all_ended).await;
    let ended = |id| {
        ending(&state, election, id)
            .unwrap_or_else(|| Err(timed_out("The election is still going on.")))
    };
    begun.into_iter().map(|id| id.and_then(ended)).collect()
}

/// How an election that has begun ended, if it has.
fn ending(state: &ClusterState, election: Election, id: PartitionId) -> Option<Outcome> {
    let failed = |error, message| Some(Err(ApiError::new(error, message)));
    let Some(partition) = state.partition(id) else {
        return failed(ResponseError::UnknownTopicOrPartition, "The topic was deleted.");
    };
    match election {
        Election::Preferred if partition.leader == partition.preferred() => Some(Ok(())),
        Election::Preferred if partition.successor == partition.preferred() => None,
        Election::Preferred => failed(
            ResponseError::PreferredLeaderNotAvailable,
            "The preferred replica did not catch up in time to take over.",
        ),
        Election::Unclean if partition.leader.is_some() => Some(Ok(())),
        Election::Unclean if partition.replicas.iter().any(|&id| state.is_active(id)) => None,
        Election::Unclean => {
            failed(ResponseError::EligibleLeadersNotAvailable, "Every replica is down.")
        }
    }
}
