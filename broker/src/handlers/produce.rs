//! Produce. It has two halves: the appends, in order of arrival, and the wait for the replicas.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_log::{BadRecords, BatchError, CheckedBatch, RecordFault, Rules};
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{ClusterState, PartitionId, Topic};
use evenkeel_protocol::{decode_request, encode_response};
use evenkeel_replication::{Acks, PendingWrite};
use futures::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::PartitionProduceData;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use tokio::time::Instant;

use super::PendingResponse;
use super::leader_hint::LeaderHint;
use super::transactions::writes::Guards;
use crate::call::Call;
use crate::clock;
use crate::counts::COUNTS;
use crate::memory::LIMITS;
use crate::replicas::Partition;

const FIRST_ZSTD_VERSION: i16 = 7;
const FIRST_HINT_VERSION: i16 = 10;
/// A few bytes can take long to inflate, so after this other connections get the thread.
const TURN: Duration = Duration::from_millis(2);

/// A batch that is in the log.
struct Written {
    partition: Arc<Partition>,
    ticket: PendingWrite,
    log_start: i64,
    log_append_time: Option<i64>,
}

struct Refusal {
    code: i16,
    message: Option<String>,
    /// Each with its index in the batch.
    bad_records: Vec<(i32, RecordFault)>,
    log_start: i64,
}

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Self {
        Self { code: error.code(), message: None, bad_records: Vec::new(), log_start: -1 }
    }
}

impl Refusal {
    fn because(code: i16, why: impl ToString) -> Self {
        Self { code, message: Some(why.to_string()), bad_records: Vec::new(), log_start: -1 }
    }

    fn of_batch(error: BatchError, partition: &Partition) -> Self {
        let refusal = Self::because(error.code(), &error);
        match error {
            // Kafka finds these before it looks for the log.
            BatchError::NotOneBatch | BatchError::ZstdNotAllowed => refusal,
            BatchError::Records(bad) => Self { bad_records: bad.listed, ..refusal.by(partition) },
            _ => refusal.by(partition),
        }
    }

    /// Adds where the log starts, unless the error is one for which Kafka leaves that out.
    fn by(self, partition: &Partition) -> Self {
        match ResponseError::try_from_code(self.code) {
            Some(
                ResponseError::UnknownTopicOrPartition
                | ResponseError::NotLeaderOrFollower
                | ResponseError::MessageTooLarge
                | ResponseError::RecordListTooLarge
                | ResponseError::CorruptMessage
                | ResponseError::KafkaStorageError,
            ) => self,
            _ => Self { log_start: log_start(partition).unwrap_or(-1), ..self },
        }
    }
}

fn log_start(partition: &Partition) -> Result<i64, ResponseError> {
    partition.read(|replica| replica.start_offset().unwrap_or(-1))
}

type Appends = Vec<(TopicName, Vec<(i32, Result<Written, Refusal>)>)>;

/// Appends a request's batches, and returns the answer to wait for, unless `acks` is 0.
///
/// An error closes the connection, which is also how a producer that gets no answers learns of one.
pub async fn start(
    call: Call,
    correlation_id: i32,
    body: Bytes,
) -> io::Result<Option<PendingResponse>> {
    let throttle_time_ms = call.charge(body.len());
    let request: ProduceRequest = decode_request(body, call.version)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    let (acks, deadline) = (request.acks, clock::deadline_after(request.timeout_ms));
    let cluster = call.broker.control.state();
    // The connection's next request waits for this too, so writes stay in their order.
    let guards = match request.transactional_id {
        Some(_) => Box::pin(Guards::get(&call, &cluster, &request)).await,
        None => Guards::default(),
    };
    let mut appends = Appends::with_capacity(request.topic_data.len());
    let in_transaction = (request.transactional_id.as_ref())
        .map_or(Ok(()), |id| call.require(Operation::Write, Resource::TransactionalId(id)));
    let mut turn_began = Instant::now();
    // For the whole request, or many small batches could ask for a huge answer.
    let mut listable = BadRecords::MOST_LISTED;
    for data in request.topic_data {
        let topic = in_transaction
            .and_then(|()| call.require(Operation::Write, Resource::Topic(&data.name)))
            .and_then(|()| {
                cluster.topic_named(&data.name).ok_or(ResponseError::UnknownTopicOrPartition)
            });
        let mut results = Vec::with_capacity(data.partition_data.len());
        for batch in &data.partition_data {
            let mut result = append(&call, &cluster, topic, batch, &guards, acks, deadline).await;
            if let Err(Refusal { bad_records, .. }) = &mut result {
                bad_records.truncate(listable);
                bad_records.shrink_to_fit();
                listable -= bad_records.len();
            }
            results.push((batch.index, result));
            if turn_began.elapsed() >= TURN {
                tokio::task::yield_now().await;
                turn_began = Instant::now();
            }
        }
        // The request's own copy of the name would keep all its records in memory.
        appends.push((TopicName(data.name.to_string().into()), results));
    }

    if acks == 0 {
        let refusal = appends
            .iter()
            .flat_map(|(_, results)| results)
            .find_map(|(_, result)| result.as_ref().err());
        return match refusal {
            Some(refusal) => Err(io::Error::other(format!(
                "a write with acks=0 failed with error {}",
                refusal.code
            ))),
            None => Ok(None),
        };
    }
    let call = Call { client_id: Default::default(), ..call };
    let answer = async move {
        let response = acknowledge(&call, appends, deadline).await;
        let response = response.with_throttle_time_ms(throttle_time_ms);
        Ok(encode_response(correlation_id, call.version, &response)?.into())
    };
    Ok(Some(answer.boxed()))
}

async fn append(
    call: &Call,
    cluster: &ClusterState,
    topic: Result<&Topic, ResponseError>,
    data: &PartitionProduceData,
    guards: &Guards,
    acks: i16,
    deadline: Instant,
) -> Result<Written, Refusal> {
    let topic = topic?;
    topic.partition(data.index).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let acks = match acks {
        0 | 1 => Acks::Leader,
        -1 => Acks::All,
        _ => return Err(ResponseError::InvalidRequiredAcks.into()),
    };
    if topic.is_internal() {
        let why = format!("Only the brokers write to {}.", topic.name);
        return Err(Refusal::because(ResponseError::InvalidTopicException.code(), why));
    }
    let partition = call
        .broker
        .replicas
        .find(cluster, PartitionId { topic: topic.id, index: data.index })
        .await?;

    let config = partition.configs().log;
    let rules = Rules {
        config: &config,
        now_ms: clock::now().unix_ms,
        allow_zstd: call.version >= FIRST_ZSTD_VERSION,
    };
    let batch = check(call, data.records.as_deref().unwrap_or_default(), &rules)
        .await
        .map_err(|error| Refusal::of_batch(error, &partition))?;
    let guard = (batch.header().is_transactional())
        .then(|| guards.of(call.version, partition.id, batch.header()))
        .transpose()
        .map_err(|(error, why)| Refusal::because(error.code(), why))?;
    let ticket = partition
        .write(deadline, |replica| match &guard {
            None => replica.write(&batch, acks, clock::now()),
            Some(guard) => replica.write_in_transaction(&batch, guard, clock::now()),
        })
        .await
        .map_err(|error| Refusal::because(error.code(), error).by(&partition))?;
    COUNTS.produced_bytes.inc_by(batch.size() as u64);
    Ok(Written {
        log_start: log_start(&partition)?,
        log_append_time: config.log_append_time.then_some(rules.now_ms),
        partition,
        ticket,
    })
}

/// Checks a batch. Those that inflate to much take turns, since each may have to be held whole.
async fn check<'a>(
    call: &Call,
    bytes: &'a [u8],
    rules: &Rules<'_>,
) -> Result<CheckedBatch<'a>, BatchError> {
    let (together, alone) = LIMITS.inflated_bytes();
    match CheckedBatch::check_within(bytes, rules, together) {
        Err(BatchError::TooLarge { limit, .. }) if limit == together => {
            let _turn = call.broker.memory.inflating.lock().await;
            CheckedBatch::check_within(bytes, rules, alone)
        }
        checked => checked,
    }
}

async fn acknowledge(call: &Call, appends: Appends, deadline: Instant) -> ProduceResponse {
    let mut response = ProduceResponse::default();
    for (name, results) in appends {
        let mut partitions = Vec::with_capacity(results.len());
        for (index, result) in results {
            let answer = PartitionProduceResponse::default().with_index(index);
            partitions.push(match settle(result, deadline).await {
                Ok(written) => answer
                    .with_base_offset(written.ticket.appended.base_offset)
                    .with_log_start_offset(written.log_start)
                    .with_log_append_time_ms(written.log_append_time.unwrap_or(-1)),
                Err(Refusal { code, message, bad_records, log_start }) => answer
                    .with_log_start_offset(log_start)
                    .with_record_errors(bad_records.into_iter().map(record_error).collect())
                    .with_error_code(code)
                    .with_base_offset(-1)
                    .with_error_message(message.map(Into::into))
                    .with_current_leader(
                        hint(call, &name, index, code, &mut response.node_endpoints)
                            .unwrap_or_default(),
                    ),
            });
        }
        response.responses.push(
            TopicProduceResponse::default().with_name(name).with_partition_responses(partitions),
        );
    }
    response
}

async fn settle(appended: Result<Written, Refusal>, deadline: Instant) -> Result<Written, Refusal> {
    let written = appended?;
    match written.partition.outcome(&written.ticket, deadline).await {
        Ok(_) => Ok(written),
        Err(error) => Err(Refusal { log_start: written.log_start, ..error.into() }),
    }
}

fn record_error((index, fault): (i32, RecordFault)) -> BatchIndexAndErrorMessage {
    BatchIndexAndErrorMessage::default()
        .with_batch_index(index)
        .with_batch_index_error_message(Some(fault.to_string().into()))
}

fn hint(
    call: &Call,
    topic: &str,
    index: i32,
    code: i16,
    endpoints: &mut Vec<NodeEndpoint>,
) -> Option<LeaderIdAndEpoch> {
    let cluster = call.broker.control.state();
    let (id, _) =
        cluster.partition_named(topic, index).filter(|_| call.version >= FIRST_HINT_VERSION)?;
    let leader = LeaderHint::new(&cluster, call.listener, id, code)?;
    if endpoints.iter().all(|known| known.node_id != leader.id) {
        endpoints.push(
            NodeEndpoint::default()
                .with_node_id(leader.id.into())
                .with_host(leader.address.host.clone().into())
                .with_port(leader.address.port.into())
                .with_rack(leader.rack.map(|rack| rack.to_owned().into())),
        );
    }
    Some(
        LeaderIdAndEpoch::default()
            .with_leader_id(leader.id.into())
            .with_leader_epoch(leader.epoch),
    )
}
