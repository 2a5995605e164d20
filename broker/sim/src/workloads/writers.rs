//! Producers outside transactions.

use evenkeel_host::unix_ms;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::{DeleteRecordsRequest, InitProducerIdRequest};

use super::Shift;
use crate::client::{Client, Record, TopicPartition, batch, rest, topic};
use crate::network::HostId;

const PRODUCE_VERSION: i16 = 11;
const ALL: i16 = -1;

/// An idempotent producer of one partition, with `acks=all`.
pub struct Producer {
    pub client: Client,
    partition: TopicPartition,
    pub id: i64,
    sequence: i32,
}

impl Producer {
    pub async fn new(mut client: Client, partition: TopicPartition) -> Self {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        loop {
            if let Some(answer) =
                client.send(client.any_broker(), 4, &request).await.filter(|it| it.error_code == 0)
            {
                return Self { client, partition, id: answer.producer_id.0, sequence: 0 };
            }
            rest(20..100).await;
        }
    }

    pub fn new_records(&self, count: usize) -> Vec<Record> {
        (0..count).map(|_| Record::of(self.client.history.borrow_mut().new_value())).collect()
    }

    /// Sends one batch, again and again, until it is acknowledged.
    pub async fn write(&mut self, records: &[Record]) {
        while !self.try_write(None, records).await {}
    }

    /// Sends it once, to `broker` or else the leader. Unless this succeeds, the next call must have
    /// the same records.
    pub async fn try_write(&mut self, broker: Option<HostId>, records: &[Record]) -> bool {
        let (partition, timestamp_ms) = (self.partition, unix_ms());
        let batch = batch(records, Some((self.id, 0, self.sequence)), false);
        let broker = match broker {
            Some(broker) => broker,
            None => self.client.placement(partition).await.0,
        };
        match self.client.produce((broker, PRODUCE_VERSION), partition, &batch, ALL, None).await {
            Some(Ok(offset)) => {
                self.client.history.borrow_mut().note_acknowledged(
                    partition,
                    offset,
                    records,
                    timestamp_ms,
                );
                self.sequence += records.len() as i32;
                return true;
            }
            Some(Err(code))
                if !ResponseError::try_from_code(code).is_some_and(|it| it.is_retriable()) =>
            {
                let is_excused = self.client.history.borrow_mut().ledger(partition).is_excused;
                assert!(
                    is_excused,
                    "a producer of {partition} was refused for good, with code {code}"
                );
                // Its earlier batches may be lost, so it starts over.
                let client = Client::new(self.client.brokers.clone(), self.client.history.clone());
                *self = Self::new(client, partition).await;
            }
            _ => self.client.forget(),
        }
        false
    }
}

pub async fn write_in_order(client: Client, partition: TopicPartition, shift: Shift) {
    let mut producer = Producer::new(client, partition).await;
    while shift.goes_on() {
        producer.write(&producer.new_records(rand::random_range(1..4))).await;
        rest(0..120).await;
    }
}

/// Sets keys, changes them, and deletes them. New ones come into use, so a deleted one stays so.
pub async fn write_table(client: Client, partition: TopicPartition, shift: Shift) {
    let mut producer = Producer::new(client, partition).await;
    while shift.goes_on() {
        let written = producer.client.history.borrow_mut().ledger(partition).acknowledged();
        let mut records = producer.new_records(rand::random_range(1..4));
        for record in &mut records {
            record.key = Some(format!("key {}", written / 6 + rand::random_range(0..12)));
            record.value.take_if(|_| rand::random_ratio(2, 5));
        }
        producer.write(&records).await;
        rest(0..120).await;
    }
}

/// Sends one record once, with no producer id. Only `acks=all` promises anything.
pub async fn write_once(
    client: &mut Client,
    broker: HostId,
    partition: TopicPartition,
    acks: i16,
) -> bool {
    let (records, timestamp_ms) =
        ([Record::of(client.history.borrow_mut().new_value())], unix_ms());
    let answer = client
        .produce((broker, PRODUCE_VERSION), partition, &batch(&records, None, false), acks, None)
        .await;
    if let (Some(Ok(offset)), ALL) = (answer, acks) {
        client.history.borrow_mut().note_acknowledged(partition, offset, &records, timestamp_ms);
    }
    matches!(answer, Some(Ok(_)))
}

/// Writes without retries. With `acks=1` it stays with a deposed leader, and makes logs diverge.
pub async fn write_carelessly(
    mut client: Client,
    partition: TopicPartition,
    acks: i16,
    shift: Shift,
) {
    while shift.goes_on() {
        let (leader, _) = client.placement(partition).await;
        if !write_once(&mut client, leader, partition, acks).await {
            client.forget();
        }
        rest(0..200).await;
    }
}

/// Now and then deletes the records up to a little below the end.
pub async fn delete_records(mut client: Client, partition: TopicPartition, shift: Shift) {
    while shift.goes_on() {
        rest(500..4000).await;
        client.forget();
        let (leader, _) = client.placement(partition).await;
        let Some(end) = client.list_offset(leader, partition, -1, -1).await else { continue };
        let offset = (end - rand::random_range(0..30)).max(0);
        delete_below(&mut client, leader, partition, offset).await;
    }
}

/// Sends DeleteRecords once. Returns whether it succeeded.
pub async fn delete_below(
    client: &mut Client,
    leader: HostId,
    partition: TopicPartition,
    offset: i64,
) -> bool {
    let wanted =
        DeleteRecordsPartition::default().with_partition_index(partition.1).with_offset(offset);
    let wanted =
        DeleteRecordsTopic::default().with_name(topic(partition.0)).with_partitions(vec![wanted]);
    let request = DeleteRecordsRequest::default().with_topics(vec![wanted]).with_timeout_ms(1000);
    let history = client.history.clone();
    history
        .borrow_mut()
        .ledgers
        .entry(partition)
        .and_modify(|it| it.deletable_below = it.deletable_below.max(offset));
    // Without the catalog, a replica that was away may bring them back by leading.
    let is_tiered = client.list_offset(leader, partition, -5, -1).await > Some(-1);
    let response = client.send(leader, 2, &request).await;
    let is_done = response.is_some_and(|it| it.topics[0].partitions[0].error_code == 0);
    if is_done && is_tiered {
        history
            .borrow_mut()
            .ledgers
            .entry(partition)
            .and_modify(|it| it.deleted_below = it.deleted_below.max(offset));
    }
    is_done
}
