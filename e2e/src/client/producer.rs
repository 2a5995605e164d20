//! A transactional producer that sends each request by hand.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, DescribeTransactionsRequest, EndTxnRequest,
    FindCoordinatorRequest, GroupId, InitProducerIdRequest, ProduceRequest, TransactionalId,
    TxnOffsetCommitRequest,
};
use kafka_protocol::records::Record;

use super::{Client, check, encode_batch, record, text, topic_name};
use crate::cluster::BrokerId;
use crate::wait::eventually;

/// Which of the two transaction protocols a producer speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    /// It enrols each partition before writing to it.
    First,
    /// KIP-890's: a write enrols its partition, and every end bumps the epoch.
    Second,
}

impl Generation {
    /// Both.
    pub const ALL: [Self; 2] = [Self::First, Self::Second];

    fn produce_version(self) -> i16 {
        if self == Self::First { 11 } else { 12 }
    }

    /// Of EndTxn and TxnOffsetCommit.
    pub fn version(self) -> i16 {
        if self == Self::First { 4 } else { 5 }
    }
}

/// Methods that give an error code repeat their request while it is one that every client retries.
#[derive(Debug, Clone)]
pub struct Producer {
    /// Its `transactional.id`.
    pub name: TransactionalId,
    /// Its producer id.
    pub id: i64,
    /// Its epoch.
    pub epoch: i16,
    /// Its protocol.
    pub generation: Generation,
    /// How far in the past its records' timestamps are.
    pub age_ms: i64,
    client: Client,
    sequences: BTreeMap<(String, i32), i32>,
}

impl Client {
    /// The broker that coordinates a transactional id.
    pub async fn transaction_coordinator(&self, name: &str) -> Result<BrokerId> {
        let request = FindCoordinatorRequest::default().with_key_type(1).with_key(text(name));
        let answer = self.connect().await?.send_at(3, &request).await?;
        check(answer.error_code, answer.error_message.as_ref())?;
        Ok(answer.node_id.0)
    }
}

impl Producer {
    /// Starts a producer whose transactions outlast any test, and fences any earlier one of its name.
    pub async fn start(client: &Client, name: &str, generation: Generation) -> Result<Self> {
        Self::with_timeout(client, name, generation, 900_000).await
    }

    /// The same with a `transaction.timeout.ms`.
    pub async fn with_timeout(
        client: &Client,
        name: &str,
        generation: Generation,
        timeout_ms: i32,
    ) -> Result<Self> {
        let mut producer = Self {
            name: text(name).into(),
            id: -1,
            epoch: -1,
            generation,
            age_ms: 0,
            client: client.clone(),
            sequences: BTreeMap::new(),
        };
        let request = producer.init_request().with_transaction_timeout_ms(timeout_ms);
        let answer = eventually("the producer gets its epoch", async || {
            let answer = producer.coordinator().await?.send_at(5, &request).await?;
            settled(answer.error_code).map(|_| answer)
        })
        .await?;
        check(answer.error_code, None)?;
        (producer.id, producer.epoch) = (answer.producer_id.0, answer.producer_epoch);
        Ok(producer)
    }

    /// A connection to its coordinator.
    pub async fn coordinator(&self) -> Result<Connection> {
        self.client.connect_to(self.client.transaction_coordinator(&self.name).await?).await
    }

    /// Asks for the epoch after its own.
    pub fn init_request(&self) -> InitProducerIdRequest {
        InitProducerIdRequest::default()
            .with_transactional_id(Some(self.name.clone()))
            .with_transaction_timeout_ms(900_000)
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
    }

    /// For versions up to 3.
    pub fn enrol_request(&self, topic: &str, partitions: &[i32]) -> AddPartitionsToTxnRequest {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name(topic));
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.name.clone())
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(partitions.to_vec())])
    }

    /// Enrols a group's offsets.
    pub fn enrol_group_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(GroupId(text(group)))
    }

    /// Its next record for a partition.
    pub fn produce_request(&self, topic: &str, partition: i32) -> ProduceRequest {
        let plain = record(self.name.as_bytes());
        let batch = encode_batch([Record {
            transactional: true,
            producer_id: self.id,
            producer_epoch: self.epoch,
            sequence: self.sequences.get(&(topic.into(), partition)).copied().unwrap_or(0),
            timestamp: plain.timestamp - self.age_ms,
            ..plain
        }]);
        let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
        let topic = TopicProduceData::default().with_name(topic_name(topic));
        ProduceRequest::default()
            .with_transactional_id(Some(self.name.clone()))
            .with_acks(-1)
            .with_timeout_ms(25_000)
            .with_topic_data(vec![topic.with_partition_data(vec![data])])
    }

    /// An offset of partition 0, from no member in particular.
    pub fn offset_request(&self, group: &str, topic: &str, offset: i64) -> TxnOffsetCommitRequest {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(topic_name(topic));
        TxnOffsetCommitRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic.with_partitions(vec![partition])])
    }

    /// A commit or an abort.
    pub fn end_request(&self, commit: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commit)
    }

    /// Enrols a partition, if its generation does.
    pub async fn enrol(&self, topic: &str, partition: i32) -> Result<()> {
        if self.generation == Generation::Second {
            return Ok(());
        }
        let request = self.enrol_request(topic, &[partition]);
        let code = eventually("the partition is enrolled", async || {
            let answer = self.coordinator().await?.send_at(3, &request).await?;
            settled(
                answer.results_by_topic_v3_and_below[0].results_by_partition[0]
                    .partition_error_code,
            )
        });
        check(code.await?, None)
    }

    /// Writes a record as its generation does.
    pub async fn write(&mut self, topic: &str, partition: i32) -> Result<()> {
        self.enrol(topic, partition).await?;
        check(self.produce(topic, partition).await?, None)
    }

    /// Sends only the record, and gives the error code.
    pub async fn produce(&mut self, topic: &str, partition: i32) -> Result<i16> {
        let request = self.produce_request(topic, partition);
        let code = eventually("the write is answered", async || {
            let mut leader = self.client.leader_connection(topic, partition).await?;
            let answer = leader.send_at(self.generation.produce_version(), &request).await?;
            settled(answer.responses[0].partition_responses[0].error_code)
        })
        .await?;
        *self.sequences.entry((topic.into(), partition)).or_default() += i32::from(code == 0);
        Ok(code)
    }

    /// Enrols a group, if its generation does.
    pub async fn enrol_group(&self, group: &str) -> Result<()> {
        if self.generation == Generation::Second {
            return Ok(());
        }
        let code = eventually("the group is enrolled", async || {
            let request = self.enrol_group_request(group);
            settled(self.coordinator().await?.send_at(3, &request).await?.error_code)
        });
        check(code.await?, None)
    }

    /// Sends offsets as its generation does, and gives the error code.
    pub async fn send_offsets(&self, request: &TxnOffsetCommitRequest) -> Result<i16> {
        self.enrol_group(&request.group_id).await?;
        eventually("the offsets are answered", async || {
            let coordinator = self.client.coordinator(&request.group_id).await?;
            let mut connection = self.client.connect_to(coordinator).await?;
            let answer = connection.send_at(self.generation.version(), request).await?;
            settled(answer.topics[0].partitions[0].error_code)
        })
        .await
    }

    /// Commits or aborts, and gives the error code once the markers are written.
    pub async fn end(&mut self, commit: bool) -> Result<i16> {
        let (version, request) = (self.generation.version(), self.end_request(commit));
        let answer = eventually("the end is answered", async || {
            let answer = self.coordinator().await?.send_at(version, &request).await?;
            settled(answer.error_code).map(|_| answer)
        })
        .await?;
        if answer.error_code == 0 && self.generation == Generation::Second {
            (self.id, self.epoch) = (answer.producer_id.0, answer.producer_epoch);
            self.sequences.clear();
        }
        self.state().await.map(|_| answer.error_code)
    }

    /// What its coordinator says of it, once no markers are on their way.
    pub async fn state(&self) -> Result<TransactionState> {
        let request =
            DescribeTransactionsRequest::default().with_transactional_ids(vec![self.name.clone()]);
        eventually("the markers are written", async || {
            let mut answer = self.coordinator().await?.send(&request).await?;
            let state = answer.transaction_states.pop().context("an empty answer")?;
            settled(state.error_code)?;
            ensure!(!state.transaction_state.starts_with("Prepare"), "{state:?}");
            Ok(state)
        })
        .await
    }
}

/// Fails on the codes of a coordinator that is loading, moving or busy, and on the one that stands
/// for those in Produce.
fn settled(code: i16) -> Result<i16> {
    if matches!(code, 14..=16 | 19 | 51) {
        check(code, None)?;
    }
    Ok(code)
}
