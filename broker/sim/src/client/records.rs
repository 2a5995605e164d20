//! Writing and reading records.

use std::collections::BTreeSet;

use evenkeel_log::batch::batches;
use evenkeel_log::{BatchBuilder, Compression};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest, TransactionalId};

use super::{Client, TopicPartition, text, topic};
use crate::network::HostId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: Option<String>,
    /// `None` for a tombstone. No two records have the same value.
    pub value: Option<String>,
}

impl Record {
    pub fn of(value: String) -> Self {
        Self { key: None, value: Some(value) }
    }
}

/// What one Fetch brought. The history has checked it.
#[derive(Debug, Default)]
pub struct Fetched {
    pub log_start: i64,
    pub last_stable: i64,
    pub high_watermark: i64,
    /// Without markers, and without aborted records if only committed ones were asked for.
    pub records: Vec<(i64, Record)>,
    /// Where to read on.
    pub next_offset: i64,
}

/// A batch with the true time, from a producer with this id, epoch and first sequence number.
pub fn batch(
    records: &[Record],
    producer: Option<(i64, i16, i32)>,
    is_transactional: bool,
) -> Vec<u8> {
    let mut builder = BatchBuilder::new(Compression::None);
    if let Some((id, epoch, sequence)) = producer {
        builder = builder.producer(id, epoch, sequence);
    }
    if is_transactional {
        builder = builder.transactional();
    }
    for Record { key, value } in records {
        let (key, value) = (key.as_deref().map(str::as_bytes), value.as_deref().map(str::as_bytes));
        builder.push(evenkeel_host::unix_ms(), key, value);
    }
    builder.into_bytes()
}

pub fn produce_request(
    partition: TopicPartition,
    batch: &[u8],
    acks: i16,
    transactional_id: Option<&str>,
) -> ProduceRequest {
    let data = PartitionProduceData::default()
        .with_index(partition.1)
        .with_records(Some(batch.to_vec().into()));
    let data =
        TopicProduceData::default().with_name(topic(partition.0)).with_partition_data(vec![data]);
    ProduceRequest::default()
        .with_transactional_id(transactional_id.map(|id| TransactionalId(text(id))))
        .with_acks(acks)
        .with_timeout_ms(30_000)
        .with_topic_data(vec![data])
}

impl Client {
    /// The batch's offset, or the broker's error code. `None` if no response came.
    pub async fn produce(
        &mut self,
        (broker, version): (HostId, i16),
        partition: TopicPartition,
        batch: &[u8],
        acks: i16,
        transactional_id: Option<&str>,
    ) -> Option<Result<i64, i16>> {
        let request = produce_request(partition, batch, acks, transactional_id);
        let response = self.send(broker, version, &request).await?;
        let answer = &response.responses[0].partition_responses[0];
        Some(if answer.error_code == 0 { Ok(answer.base_offset) } else { Err(answer.error_code) })
    }

    /// Reads from any replica, from `offset` or else from the start of its log. `None` if it
    /// refuses, or serves a damaged batch.
    pub async fn fetch(
        &mut self,
        broker: HostId,
        partition: TopicPartition,
        offset: i64,
        only_committed: bool,
    ) -> Option<Fetched> {
        let wanted = FetchPartition::default()
            .with_partition(partition.1)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20);
        let wanted =
            FetchTopic::default().with_topic(topic(partition.0)).with_partitions(vec![wanted]);
        let request = FetchRequest::default()
            .with_max_wait_ms(100)
            .with_min_bytes(1)
            .with_isolation_level(only_committed.into())
            .with_topics(vec![wanted]);
        let response = self.send(broker, 12, &request).await?;
        let answer = response.responses.first()?.partitions.first()?;
        if answer.error_code == ResponseError::OffsetOutOfRange.code() {
            let start = self.list_offset(broker, partition, -2, -1).await?;
            self.history.borrow_mut().note_log_start(broker, partition, start);
            return Box::pin(self.fetch(
                broker,
                partition,
                Some(start).filter(|it| *it > offset)?,
                only_committed,
            ))
            .await;
        }
        (answer.error_code == 0).then_some(())?;
        let mut fetched = Fetched {
            log_start: answer.log_start_offset,
            last_stable: answer.last_stable_offset,
            high_watermark: answer.high_watermark,
            records: Vec::new(),
            next_offset: offset,
        };
        let aborts = answer.aborted_transactions.iter().flatten();
        let mut aborts = BTreeSet::from_iter(aborts.map(|it| (it.first_offset, it.producer_id.0)));
        let mut aborted_producers = BTreeSet::new();
        for batch in batches(answer.records.as_deref().unwrap_or_default()) {
            let batch = batch.ok().filter(|batch| batch.verify().is_ok())?;
            let header = batch.header;
            let offsets = header.base_offset()..header.end_offset();
            self.history.borrow_mut().ledger(partition).check_next(
                broker,
                fetched.next_offset,
                offsets,
            );
            fetched.next_offset = header.end_offset();
            aborted_producers
                .extend(aborts.extract_if(..(header.end_offset(), 0), |_| true).map(|it| it.1));
            if header.is_control() {
                aborted_producers.remove(&header.producer_id());
            } else if !header.is_transactional()
                || !aborted_producers.contains(&header.producer_id())
            {
                let mut records = batch.records().ok()?;
                while let Some(record) = records.next_record().ok()? {
                    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                    let parsed =
                        Record { key: record.key.map(text), value: record.value.map(text) };
                    fetched
                        .records
                        .extend((record.offset >= offset).then_some((record.offset, parsed)));
                }
            }
        }
        self.history.borrow_mut().note_fetch(broker, partition, &fetched);
        Some(fetched)
    }

    /// All that a replica shows, up to where it ended at the last Fetch.
    pub async fn read_all(
        &mut self,
        broker: HostId,
        partition: TopicPartition,
        only_committed: bool,
    ) -> Option<Fetched> {
        self.read_from(broker, partition, 0, only_committed).await
    }

    pub async fn read_from(
        &mut self,
        broker: HostId,
        partition: TopicPartition,
        offset: i64,
        only_committed: bool,
    ) -> Option<Fetched> {
        let (mut all, mut empty_answers) =
            (Fetched { next_offset: offset, ..Fetched::default() }, 0);
        loop {
            let from = all.next_offset;
            let mut more = self.fetch(broker, partition, from, only_committed).await?;
            all.records.append(&mut more.records);
            all = Fetched { records: all.records, ..more };
            if all.next_offset >= if only_committed { all.last_stable } else { all.high_watermark }
            {
                return Some(all);
            }
            // A download may take longer than a Fetch waits.
            empty_answers = if all.next_offset > from { 0 } else { empty_answers + 1 };
            (empty_answers < 5).then_some(())?;
        }
    }

    /// ListOffsets, for -1 (the end), -2 (the start), -4 (the local start), -5 (the last that is
    /// uploaded) or a time. Only a leader answers for the end.
    pub async fn list_offset(
        &mut self,
        broker: HostId,
        partition: TopicPartition,
        timestamp: i64,
        leader_epoch: i32,
    ) -> Option<i64> {
        const CONSUMER: i32 = -1;
        const DEBUGGER: i32 = -2;
        let wanted = ListOffsetsPartition::default()
            .with_partition_index(partition.1)
            .with_timestamp(timestamp)
            .with_current_leader_epoch(leader_epoch);
        let wanted =
            ListOffsetsTopic::default().with_name(topic(partition.0)).with_partitions(vec![wanted]);
        let asker = if timestamp == -1 { CONSUMER } else { DEBUGGER };
        let request =
            ListOffsetsRequest::default().with_replica_id(asker.into()).with_topics(vec![wanted]);
        let response = self.send(broker, 9, &request).await?;
        let answer = &response.topics[0].partitions[0];
        (answer.error_code == 0).then_some(answer.offset)
    }
}
