//! A transactional producer, of either protocol (KIP-98, KIP-890).

use std::collections::BTreeMap;

use evenkeel_host::unix_ms;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, GroupId,
    InitProducerIdRequest, TransactionalId, TxnOffsetCommitRequest,
};

use super::Shift;
use super::groups::CONSUMED;
use crate::client::{Client, Coordinator, Record, TopicPartition, batch, rest, text, topic};
use crate::history::Fate;

pub const TIMEOUT_MS: i32 = 8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    V1,
    V2,
}

/// Each step returns `None` if the transaction must be given up.
pub struct Transactor {
    pub client: Client,
    id: &'static str,
    protocol: Protocol,
    producer_id: i64,
    epoch: i16,
    pub sequences: BTreeMap<TopicPartition, i32>,
    /// The open transaction's number in the history.
    number: usize,
    /// Whether a request has gone unanswered in this epoch. In the first protocol it may then arrive
    /// during the next transaction, and be taken for a part of that.
    has_strays: bool,
}

impl Transactor {
    pub async fn new(client: Client, id: &'static str, protocol: Protocol) -> Self {
        let (producer_id, epoch, sequences, number, has_strays) = Default::default();
        let mut transactor =
            Self { client, id, protocol, producer_id, epoch, sequences, number, has_strays };
        transactor.init().await;
        transactor
    }

    /// Takes a new epoch, which ends any open transaction.
    pub async fn init(&mut self) {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id()))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        loop {
            match self.client.send_to_coordinator(self.key(), 4, &request).await {
                Some(answer) if answer.error_code == 0 => {
                    (self.producer_id, self.epoch, self.has_strays) =
                        (answer.producer_id.0, answer.producer_epoch, false);
                    return self.sequences.clear();
                }
                _ => self.client.forget(),
            }
        }
    }

    pub fn begin(&mut self) {
        self.number = self.client.history.borrow_mut().transactions.begin();
    }

    /// Adds a partition to the transaction. In the second protocol the first write does that.
    pub async fn add(&mut self, partition: TopicPartition) -> Option<()> {
        let added = AddPartitionsToTxnTopic::default()
            .with_name(topic(partition.0))
            .with_partitions(vec![partition.1]);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id())
            .with_v3_and_below_producer_id(self.producer_id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![added]);
        while self.protocol == Protocol::V1 {
            let response = self.client.send_to_coordinator(self.key(), 3, &request).await;
            let code = response.map(|it| {
                it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            });
            if self.is_done(code)? {
                break;
            }
        }
        Some(())
    }

    /// Writes one record to a partition that has been added.
    pub async fn write(&mut self, partition: TopicPartition) -> Option<()> {
        let value = self.client.history.borrow_mut().new_value();
        self.client.history.borrow_mut().transactions.add_value(self.number, &value);
        let (records, timestamp_ms) = ([Record::of(value)], unix_ms());
        let sequence = self.sequences.get(&partition).copied().unwrap_or(0);
        let batch = batch(&records, Some((self.producer_id, self.epoch, sequence)), true);
        loop {
            let to = (self.client.placement(partition).await.0, self.version(11, 12));
            let answer = self.client.produce(to, partition, &batch, -1, Some(self.id)).await;
            if let Some(Ok(offset)) = answer {
                self.client.history.borrow_mut().note_acknowledged(
                    partition,
                    offset,
                    &records,
                    timestamp_ms,
                );
                self.sequences.insert(partition, sequence + 1);
                return Some(());
            }
            self.is_done(answer.and_then(Result::err))?;
        }
    }

    /// Commits the transaction's number as an offset, for a group that is named as this producer is.
    pub async fn send_offset(&mut self) -> Option<()> {
        let group = GroupId(text(self.id));
        self.client.history.borrow_mut().transactions.add_offset(self.number, self.id);
        let add = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.id())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group.clone());
        while self.protocol == Protocol::V1 {
            let code =
                self.client.send_to_coordinator(self.key(), 3, &add).await.map(|it| it.error_code);
            if self.is_done(code)? {
                break;
            }
        }
        let offset = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(CONSUMED.1)
            .with_committed_offset(self.number as i64);
        let commit = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group)
            .with_topics(vec![
                TxnOffsetCommitRequestTopic::default()
                    .with_name(topic(CONSUMED.0))
                    .with_partitions(vec![offset]),
            ]);
        loop {
            let response = self
                .client
                .send_to_coordinator((Coordinator::Group, self.id), self.version(4, 5), &commit)
                .await;
            if self.is_done(response.map(|it| it.topics[0].partitions[0].error_code))? {
                return Some(());
            }
        }
    }

    pub async fn end(&mut self, commit: bool) -> Option<()> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commit);
        if commit {
            self.client.history.borrow_mut().transactions.set_fate(self.number, Fate::InDoubt);
        }
        let ended = loop {
            let response =
                self.client.send_to_coordinator(self.key(), self.version(4, 5), &request).await;
            if self.is_done(response.as_ref().map(|it| it.error_code))? {
                break response?;
            }
        };
        if commit {
            self.client.history.borrow_mut().transactions.set_fate(self.number, Fate::Committed);
        }
        if self.protocol == Protocol::V2 {
            (self.producer_id, self.epoch) = (ended.producer_id.0, ended.producer_epoch);
            self.sequences.clear();
        }
        Some(())
    }

    /// Whether a request that got this error code, or none, has succeeded or is to be sent again.
    fn is_done(&mut self, code: Option<i16>) -> Option<bool> {
        self.has_strays |= code.is_none();
        match code.map(ResponseError::try_from_code) {
            Some(None) => return Some(true),
            Some(Some(error))
                if !error.is_retriable() && error != ResponseError::ConcurrentTransactions =>
            {
                return None;
            }
            _ => self.client.forget(),
        }
        Some(false)
    }

    fn id(&self) -> TransactionalId {
        TransactionalId(text(self.id))
    }

    fn key(&self) -> (Coordinator, &'static str) {
        (Coordinator::Transaction, self.id)
    }

    fn version(&self, first: i16, second: i16) -> i16 {
        if self.protocol == Protocol::V1 { first } else { second }
    }

    /// One transaction of random records, which it commits, aborts or walks away from.
    async fn transact(&mut self, partitions: &[TopicPartition]) -> Option<()> {
        self.begin();
        for _ in 0..rand::random_range(1..4) {
            let partition = partitions[rand::random_range(0..partitions.len())];
            self.add(partition).await?;
            self.write(partition).await?;
        }
        if rand::random_ratio(1, 2) {
            self.send_offset().await?;
        }
        rest(0..60).await;
        rand::random_ratio(19, 20).then_some(())?;
        self.end(rand::random_ratio(2, 3)).await
    }
}

pub async fn transact(
    client: Client,
    id: &'static str,
    protocol: Protocol,
    partitions: Vec<TopicPartition>,
    shift: Shift,
) {
    let mut transactor = Transactor::new(client, id, protocol).await;
    while shift.goes_on() {
        let has_ended = transactor.transact(&partitions).await.is_some();
        // One that is left open at the end must time out.
        if shift.goes_on() && (!has_ended || protocol == Protocol::V1 && transactor.has_strays) {
            transactor.init().await;
        }
        rest(0..100).await;
    }
}
