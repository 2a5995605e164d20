//! Writing batches: the broker's own, and those that compaction rewrites.

use std::borrow::Cow;

use integer_encoding::VarInt;

use super::records::MAX_VARLONG_BYTES;
use super::{
    CheckedBatch, Compression, HEADER_BYTES, Header, MAGIC, Marker, NO_TIMESTAMP, Record,
    attribute, field, put, seal,
};

/// Builds one batch.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    /// Up to date but for the length and the checksum.
    header: [u8; HEADER_BYTES],
    compression: Compression,
    level: Option<i32>,
    records: Vec<u8>,
}

impl BatchBuilder {
    /// An empty batch at offset 0, from no particular producer.
    pub fn new(compression: Compression) -> Self {
        let mut header = [0xff; HEADER_BYTES];
        header[field::MAGIC] = MAGIC;
        put(&mut header, field::BASE_OFFSET, [0; 8]);
        put(&mut header, field::ATTRIBUTES, (compression as i16).to_be_bytes());
        put(&mut header, field::RECORD_COUNT, [0; 4]);
        Self { header, compression, level: None, records: Vec::new() }
    }

    /// Names the producer. The broker's own batches pass -1 as the sequence, which skips its check.
    pub fn producer(mut self, id: i64, epoch: i16, base_sequence: i32) -> Self {
        put(&mut self.header, field::PRODUCER_ID, id.to_be_bytes());
        put(&mut self.header, field::PRODUCER_EPOCH, epoch.to_be_bytes());
        put(&mut self.header, field::BASE_SEQUENCE, base_sequence.to_be_bytes());
        self
    }

    /// Makes the batch part of its producer's transaction.
    pub fn transactional(self) -> Self {
        self.with_attributes(attribute::TRANSACTIONAL, 0)
    }

    /// Adds a record at the next offset.
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> &mut Self {
        let header = Header(&self.header);
        let (offset, delta) = (header.end_offset(), header.last_offset_delta() + 1);
        put(&mut self.header, field::LAST_OFFSET_DELTA, delta.to_be_bytes());
        self.keep(&Record { offset, timestamp, key, value, headers: &[0] });
        self
    }

    /// The batch as a producer would send it.
    pub fn into_bytes(self) -> Vec<u8> {
        let batch = self.finish();
        [&batch.header[..], &batch.body].concat()
    }

    /// The batch, ready to append. No topic's rules are applied to it.
    pub fn finish(mut self) -> CheckedBatch<'static> {
        let mut body = Vec::new();
        if self.records.is_empty() {
            self = self.with_attributes(0, attribute::CODEC | attribute::DELETE_HORIZON);
        } else {
            body = self.compression.compress(self.records, self.level);
        }
        seal(&mut self.header, &body);
        CheckedBatch { header: self.header, body: Cow::Owned(body) }
    }

    pub(crate) fn marker(marker: Marker, now_ms: i64) -> CheckedBatch<'static> {
        let mut builder = Self::new(Compression::None)
            .producer(marker.producer_id, marker.producer_epoch, -1)
            .with_attributes(attribute::TRANSACTIONAL | attribute::CONTROL, 0);
        let value = [&[0, 0][..], &marker.coordinator_epoch.to_be_bytes()].concat();
        builder.push(now_ms, Some(&[0, 0, 0, marker.commit.into()]), Some(&value));
        builder.finish()
    }

    /// A batch with no records that stands for `offsets`, so that readers step over them.
    pub(crate) fn placeholder(offsets: std::ops::Range<i64>, leader_epoch: i32) -> Self {
        let mut builder = Self::new(Compression::None);
        let delta = (offsets.end - 1 - offsets.start) as i32;
        put(&mut builder.header, field::BASE_OFFSET, offsets.start.to_be_bytes());
        put(&mut builder.header, field::LEADER_EPOCH, leader_epoch.to_be_bytes());
        put(&mut builder.header, field::LAST_OFFSET_DELTA, delta.to_be_bytes());
        builder
    }

    /// An empty batch with the offsets, epoch and producer of `original`, for [`Self::keep`].
    pub(crate) fn replacing(original: Header<'_>, compression: Compression) -> Self {
        let mut header = *original.0;
        put(&mut header, field::RECORD_COUNT, [0; 4]);
        put(&mut header, field::MAX_TIMESTAMP, NO_TIMESTAMP.to_be_bytes());
        Self { header, compression, level: None, records: Vec::new() }
            .with_attributes(compression as i16, attribute::CODEC | attribute::DELETE_HORIZON)
    }

    /// How hard gzip or zstd compresses. `None` is the codec's default.
    pub(crate) fn level(self, level: Option<i32>) -> Self {
        Self { level, ..self }
    }

    /// Must come before any record, since timestamps are stored relative to the horizon.
    pub(crate) fn delete_horizon(mut self, horizon_ms: i64) -> Self {
        put(&mut self.header, field::BASE_TIMESTAMP, horizon_ms.to_be_bytes());
        self.with_attributes(attribute::DELETE_HORIZON, 0)
    }

    /// Adds a record at the offset that it already has.
    pub(crate) fn keep(&mut self, record: &Record<'_>) {
        let header = Header(&self.header);
        let (count, offset_delta) =
            (header.record_count(), record.offset.wrapping_sub(header.base_offset()));
        let max_timestamp = header.max_timestamp().max(record.timestamp);
        let first = count == 0 && header.delete_horizon_ms().is_none();
        let base_timestamp = if first { record.timestamp } else { header.base_timestamp() };
        put(&mut self.header, field::BASE_TIMESTAMP, base_timestamp.to_be_bytes());
        put(&mut self.header, field::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        put(&mut self.header, field::RECORD_COUNT, (count + 1).to_be_bytes());

        let timestamp_delta = record.timestamp.wrapping_sub(base_timestamp);
        let length = |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64);
        let numbers = [timestamp_delta, offset_delta, length(record.key), length(record.value)];
        let (key, value) = (record.key.unwrap_or_default(), record.value.unwrap_or_default());
        let size = numbers.map(i64::required_space).iter().sum::<usize>() + key.len() + value.len();
        let out = &mut self.records;
        put_varint(out, (1 + size + record.headers.len()) as i64);
        out.push(0);
        numbers[..3].iter().for_each(|&number| put_varint(out, number));
        out.extend_from_slice(key);
        put_varint(out, numbers[3]);
        out.extend_from_slice(value);
        out.extend_from_slice(record.headers);
    }

    fn with_attributes(mut self, set: i16, clear: i16) -> Self {
        let attributes = Header(&self.header).attributes() & !clear | set;
        put(&mut self.header, field::ATTRIBUTES, attributes.to_be_bytes());
        self
    }
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    let mut bytes = [0; MAX_VARLONG_BYTES];
    let size = value.encode_var(&mut bytes);
    out.extend_from_slice(&bytes[..size]);
}
