//! Writing and reading records. Batches go through `kafka-protocol`, not through the code under test.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest};
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, RecordSet,
    TimestampType,
};

use super::{Client, check, topic_name};
use crate::wait::eventually;

/// Flexible versions that still name topics, where later ones give only an id.
const PRODUCE_VERSION: i16 = 9;
const FETCH_VERSION: i16 = 12;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

impl Client {
    /// Writes these values as one batch with `acks=all`, and returns the offset of the first.
    pub async fn produce(
        &self,
        topic: &str,
        partition: i32,
        values: &[impl AsRef<[u8]>],
    ) -> Result<i64> {
        let batch = encode_batch(values.iter().map(record));
        produce_to(
            &mut self.leader_connection(topic, partition).await?,
            topic,
            partition,
            -1,
            batch,
        )
        .await
    }

    /// Every record of a partition, from its start to its high watermark. Waits for a leader that serves them.
    pub async fn read_all(&self, topic: &str, partition: i32) -> Result<Vec<Record>> {
        eventually(&format!("{topic}-{partition} can be read"), async || {
            let mut leader = self.leader_connection(topic, partition).await?;
            let mut next =
                list_offsets(&mut leader, topic, &[partition], EARLIEST).await?[&partition];
            let end = list_offsets(&mut leader, topic, &[partition], LATEST).await?[&partition];
            let mut records = Vec::new();
            while next < end {
                let mut data = fetch_from(&mut leader, topic, partition, next)
                    .await?
                    .records
                    .unwrap_or_default();
                let from = next;
                while let Some(batch) = split_batch(&mut data) {
                    // Not the last record's offset, which compaction may have removed.
                    next = (&batch[..]).get_i64() + i64::from((&batch[23..]).get_i32()) + 1;
                    let decoded =
                        decode_batches(batch)?.into_iter().flat_map(|batch| batch.records);
                    records
                        .extend(decoded.filter(|record| record.offset >= from && !record.control));
                }
                ensure!(
                    next > from,
                    "a fetch at {from} gave nothing, though the log ends at {end}"
                );
            }
            Ok(records)
        })
        .await
    }

    /// A partition's log start offset.
    pub async fn start_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        self.offset_at(topic, partition, EARLIEST).await
    }

    /// The first offset on its leader's disk.
    pub async fn local_start_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        self.offset_at(topic, partition, EARLIEST_LOCAL).await
    }

    /// The last offset in the object store, or -1.
    pub async fn last_uploaded_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        self.offset_at(topic, partition, LATEST_TIERED).await
    }

    async fn offset_at(&self, topic: &str, partition: i32, time: i64) -> Result<i64> {
        let mut leader = self.leader_connection(topic, partition).await?;
        Ok(list_offsets(&mut leader, topic, &[partition], time).await?[&partition])
    }

    /// Waits until no transaction is open on a topic, so that `read_committed` reaches its end.
    pub async fn wait_until_stable(&self, topic: &str) -> Result<()> {
        eventually(&format!("no transaction is open on {topic}"), async || {
            for (index, end) in (0..).zip(self.end_offsets(topic).await?) {
                let mut leader = self.leader_connection(topic, index).await?;
                let stable = fetch_from(&mut leader, topic, index, end).await?.last_stable_offset;
                ensure!(stable >= end, "partition {index} is stable up to {stable} of {end}");
            }
            Ok(())
        })
        .await
    }

    /// The high watermark of each partition, by index.
    pub async fn end_offsets(&self, topic: &str) -> Result<Vec<i64>> {
        let mut by_leader: BTreeMap<_, Vec<i32>> = BTreeMap::new();
        for (index, partition) in (0..).zip(self.partitions(topic).await?) {
            let leader =
                partition.leader.with_context(|| format!("{topic}-{index} has no leader"))?;
            by_leader.entry(leader).or_default().push(index);
        }
        let mut offsets = BTreeMap::new();
        for (leader, partitions) in by_leader {
            offsets.extend(
                list_offsets(&mut self.connect_to(leader).await?, topic, &partitions, LATEST)
                    .await?,
            );
        }
        Ok(offsets.into_values().collect())
    }
}

/// Sends one batch to this broker with `acks` of 1 or -1, and returns its base offset.
pub async fn produce_to(
    broker: &mut Connection,
    topic: &str,
    partition: i32,
    acks: i16,
    batch: Bytes,
) -> Result<i64> {
    let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
    let topic =
        TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]);
    let request = ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(25_000)
        .with_topic_data(vec![topic]);
    let answer = broker.send_at(PRODUCE_VERSION, &request).await?;
    let result = answer
        .responses
        .first()
        .and_then(|topic| topic.partition_responses.first())
        .context("an empty answer")?;
    check(result.error_code, result.error_message.as_ref())?;
    Ok(result.base_offset)
}

/// One fetch from this broker, as a consumer that doesn't wait.
pub async fn fetch_from(
    broker: &mut Connection,
    topic: &str,
    partition: i32,
    offset: i64,
) -> Result<PartitionData> {
    let wanted = FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(4 << 20);
    let topic = FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![wanted]);
    let mut answer =
        broker.send_at(FETCH_VERSION, &FetchRequest::default().with_topics(vec![topic])).await?;
    check(answer.error_code, None)?;
    let data = answer
        .responses
        .pop()
        .and_then(|mut topic| topic.partitions.pop())
        .context("an empty answer")?;
    check(data.error_code, None)?;
    Ok(data)
}

async fn list_offsets(
    broker: &mut Connection,
    topic: &str,
    partitions: &[i32],
    time: i64,
) -> Result<BTreeMap<i32, i64>> {
    let wanted = partitions.iter().map(|&index| {
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time)
    });
    let topic =
        ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(wanted.collect());
    let answer = broker
        .send(&ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]))
        .await?;
    let results = answer.topics.iter().flat_map(|topic| &topic.partitions);
    results
        .map(|result| {
            check(result.error_code, None).map(|()| (result.partition_index, result.offset))
        })
        .collect()
}

/// A record with this value and the present time, and no key or producer id.
pub fn record(value: impl AsRef<[u8]>) -> Record {
    Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis()
            as i64,
        key: None,
        value: Some(Bytes::copy_from_slice(value.as_ref())),
        headers: Default::default(),
    }
}

/// One uncompressed batch. Offsets count up from 0, and sequence numbers from the first record's.
pub fn encode_batch(records: impl IntoIterator<Item = Record>) -> Bytes {
    let mut records: Vec<_> = records.into_iter().collect();
    let first_sequence = records.first().map_or(-1, |record| record.sequence);
    for (index, record) in (0..).zip(&mut records) {
        (record.offset, record.sequence) = (index.into(), first_sequence.wrapping_add(index));
    }
    let mut batch = BytesMut::new();
    let options = RecordEncodeOptions { version: 2, compression: Compression::None };
    RecordBatchEncoder::encode(&mut batch, &records, &options)
        .expect("records of a test fit in a batch");
    batch.freeze()
}

/// The whole batches in a fetch answer or a segment file, with their codecs.
pub fn decode_batches(mut data: Bytes) -> Result<Vec<RecordSet>> {
    let batches = std::iter::from_fn(|| split_batch(&mut data));
    batches
        .map(|mut batch| {
            RecordBatchDecoder::decode_with_custom_compression(&mut batch, Some(decompress))
        })
        .collect()
}

/// The records' values as text, and a null one as empty.
pub fn values(records: &[Record]) -> Vec<String> {
    records
        .iter()
        .map(|record| String::from_utf8_lossy(record.value.as_deref().unwrap_or_default()).into())
        .collect()
}

/// `None` at the end, where an answer may hold part of a batch.
fn split_batch(data: &mut Bytes) -> Option<Bytes> {
    let size = 12 + data.get(8..12)?.get_u32() as usize;
    (size <= data.len()).then(|| data.split_to(size))
}

fn decompress(data: &mut Bytes, codec: Compression) -> Result<Bytes> {
    let mut data = std::mem::take(data);
    let mut plain = Vec::new();
    match codec {
        Compression::None => return Ok(data),
        Compression::Gzip => {
            _ = flate2::read::MultiGzDecoder::new(&data[..]).read_to_end(&mut plain)?
        }
        Compression::Lz4 => {
            _ = lz4_flex::frame::FrameDecoder::new(&data[..]).read_to_end(&mut plain)?
        }
        Compression::Zstd => plain = zstd::decode_all(&data[..])?,
        // Java's framing: a header, then blocks that each follow their length.
        Compression::Snappy if data.starts_with(b"\x82SNAPPY\0") => {
            data.advance(16);
            while data.has_remaining() {
                let size = data.try_get_u32()? as usize;
                plain.extend(snap::raw::Decoder::new().decompress_vec(&data.split_to(size))?);
            }
        }
        Compression::Snappy => plain = snap::raw::Decoder::new().decompress_vec(&data)?,
    }
    Ok(plain.into())
}
