//! Validating what a producer sent.

use std::borrow::Cow;

use super::codec::MAX_INFLATED_BYTES;
use super::{
    Batch, BatchBuilder, Compression, HEADER_BYTES, Header, Marker, NO_TIMESTAMP, Records,
    attribute, field, put, seal,
};
use crate::{BadRecords, BatchError, LogConfig, RecordFault};

/// What a producer's batch is checked against.
#[derive(Clone, Copy, Debug)]
pub struct Rules<'a> {
    pub config: &'a LogConfig,
    pub now_ms: i64,
    /// False for Produce requests before version 7 (KIP-110).
    pub allow_zstd: bool,
}

/// A batch that is fit to append. It borrows the producer's records unless they were recompressed.
#[derive(Clone, Debug)]
pub struct CheckedBatch<'a> {
    pub(crate) header: [u8; HEADER_BYTES],
    pub(crate) body: Cow<'a, [u8]>,
}

impl<'a> CheckedBatch<'a> {
    /// Checks one partition's bytes from a Produce request. It reads every record, so call it before
    /// taking the partition's lock.
    pub fn check(bytes: &'a [u8], rules: &Rules<'_>) -> Result<Self, BatchError> {
        Self::check_within(bytes, rules, MAX_INFLATED_BYTES)
    }

    /// Like [`Self::check`], with a lower limit on what the records may inflate to.
    pub fn check_within(
        bytes: &'a [u8],
        rules: &Rules<'_>,
        max_inflated_bytes: usize,
    ) -> Result<Self, BatchError> {
        if bytes.is_empty() {
            return Err(BatchError::NotOneBatch);
        }
        let batch = Batch::parse(bytes)?;
        if batch.bytes().len() != bytes.len() {
            return Err(BatchError::NotOneBatch);
        }
        check_size(bytes.len(), rules.config)?;
        batch.verify()?;
        let sent_codec = check_header(batch.header, rules)?;

        // Only the broker may set the timestamp type and the delete horizon.
        let mut header = *batch.header.0;
        let attributes =
            batch.header.attributes() & !(attribute::LOG_APPEND_TIME | attribute::DELETE_HORIZON);
        put(&mut header, field::ATTRIBUTES, attributes.to_be_bytes());

        let codec = rules.config.compression.filter(|&codec| codec != sent_codec);
        let mut rewritten = codec.map(|codec| {
            BatchBuilder::replacing(Header(&header), codec).level(rules.config.compression_level)
        });
        let max_bytes = max_inflated_bytes.min(MAX_INFLATED_BYTES);
        let records = Records::within(Header(&header), batch.body(), max_bytes)?
            .each_inflating_to(rules.config.max_decompressed_record_bytes);
        let max_timestamp = check_records(Header(&header), records, rules, rewritten.as_mut())?;
        put(&mut header, field::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        let mut checked = match rewritten {
            Some(builder) => builder.finish(),
            None => Self { header, body: Cow::Borrowed(batch.body()) },
        };
        check_size(checked.size(), rules.config)?;

        if rules.config.log_append_time {
            let attributes = checked.header().attributes() | attribute::LOG_APPEND_TIME;
            put(&mut checked.header, field::ATTRIBUTES, attributes.to_be_bytes());
            put(&mut checked.header, field::MAX_TIMESTAMP, rules.now_ms.to_be_bytes());
        }
        if checked.header != *batch.header.0 {
            seal(&mut checked.header, &checked.body);
        }
        Ok(checked)
    }

    /// The batch that ends a transaction.
    pub fn marker(marker: Marker, now_ms: i64) -> CheckedBatch<'static> {
        BatchBuilder::marker(marker, now_ms)
    }

    /// The header. Its base offset and leader epoch mean nothing yet.
    pub fn header(&self) -> Header<'_> {
        Header(&self.header)
    }

    /// The size in bytes, as it will be stored.
    pub fn size(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }

    /// Copies the records, for a write that must outlive its request's buffer.
    pub fn into_owned(self) -> CheckedBatch<'static> {
        CheckedBatch { header: self.header, body: Cow::Owned(self.body.into_owned()) }
    }
}

fn check_size(bytes: usize, config: &LogConfig) -> Result<(), BatchError> {
    if bytes > config.max_message_bytes as usize {
        return Err(BatchError::TooLarge { bytes, limit: config.max_message_bytes as usize });
    }
    if bytes > config.segment_bytes as usize {
        return Err(BatchError::LargerThanSegment { bytes, limit: config.segment_bytes as usize });
    }
    Ok(())
}

fn check_header(header: Header<'_>, rules: &Rules<'_>) -> Result<Compression, BatchError> {
    let invalid = |why| Err(BatchError::Invalid(why));
    if header.is_control() {
        return invalid("clients may not write control batches");
    }
    if header.record_count() < 1 {
        return invalid("it has no records");
    }
    if header.last_offset_delta() != header.record_count() - 1 {
        return invalid("its last offset doesn't match its record count");
    }
    if header.producer_id() >= 0 && (header.base_sequence() < 0 || header.producer_epoch() < 0) {
        return invalid("it has a producer id, but no epoch or sequence number");
    }
    if header.producer_id() < 0 && header.is_transactional() {
        return invalid("it is transactional, but has no producer id");
    }
    match header.compression()? {
        Compression::Zstd if !rules.allow_zstd => Err(BatchError::ZstdNotAllowed),
        codec => Ok(codec),
    }
}

/// Returns the highest timestamp, since the one in the header can't be trusted.
fn check_records(
    header: Header<'_>,
    mut records: Records<'_>,
    Rules { config, now_ms, .. }: &Rules<'_>,
    mut rewritten: Option<&mut BatchBuilder>,
) -> Result<i64, BatchError> {
    let min = now_ms.saturating_sub(config.timestamp_before_max_ms);
    let max = now_ms.saturating_add(config.timestamp_after_max_ms);
    let (mut index, mut max_timestamp, mut bad) = (0, NO_TIMESTAMP, None);
    while let Some(record) = records.next_record()? {
        let timestamp = record.timestamp;
        let is_untimely = (timestamp < min || timestamp > max)
            && timestamp != NO_TIMESTAMP
            && !config.log_append_time;
        if config.compact && record.key.is_none() {
            BadRecords::add(&mut bad, index, RecordFault::NoKey);
        } else if is_untimely {
            BadRecords::add(&mut bad, index, RecordFault::Timestamp { timestamp, min, max });
        } else if record.offset != header.base_offset().wrapping_add(index.into()) {
            BadRecords::add(&mut bad, index, RecordFault::Offset);
        } else if let Some(builder) = &mut rewritten {
            builder.keep(&record);
        }
        index += 1;
        max_timestamp = max_timestamp.max(timestamp);
    }
    bad.map_or(Ok(max_timestamp), |bad| Err(BatchError::Records(bad)))
}
