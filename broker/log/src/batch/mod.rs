//! Kafka's version 2 record batches: views of their bytes, validation and building.

mod builder;
mod check;
mod codec;
mod records;

pub use builder::BatchBuilder;
pub use check::{CheckedBatch, Rules};
pub use codec::Compression;
pub use records::{Record, Records};

use crate::BatchError;

/// The bytes of a batch before its first record.
pub const HEADER_BYTES: usize = 61;
/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

/// Where each field of the header starts.
pub(crate) mod field {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    /// The checksum covers everything from here on.
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

mod attribute {
    pub const CODEC: i16 = 0x07;
    pub const LOG_APPEND_TIME: i16 = 0x08;
    pub const TRANSACTIONAL: i16 = 0x10;
    pub const CONTROL: i16 = 0x20;
    pub const DELETE_HORIZON: i16 = 0x40;
}

const MAGIC: u8 = 2;

/// A view of a batch's header.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a>(pub(crate) &'a [u8; HEADER_BYTES]);

impl<'a> Header<'a> {
    /// Views the start of `bytes`, if that is plausibly a header.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        if bytes.get(field::MAGIC).is_some_and(|&magic| magic != MAGIC) {
            return Err(BatchError::Invalid("only version 2 record batches are supported"));
        }
        let header = Self(bytes.first_chunk().ok_or(BatchError::Corrupt("its header is cut off"))?);
        if i32::from_be_bytes(header.get(field::LENGTH))
            < (HEADER_BYTES - field::LEADER_EPOCH) as i32
        {
            return Err(BatchError::Corrupt("its length is less than a header's"));
        }
        Ok(header)
    }

    #[inline]
    fn get<const N: usize>(self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("fields lie within the header")
    }

    /// The size of the whole batch in bytes.
    pub fn size(self) -> usize {
        u32::from_be_bytes(self.get(field::LENGTH)) as usize + field::LEADER_EPOCH
    }

    /// The offset that the batch's first record had when it was written.
    pub fn base_offset(self) -> i64 {
        i64::from_be_bytes(self.get(field::BASE_OFFSET))
    }

    /// The offset that the batch's last record had when it was written.
    pub fn last_offset(self) -> i64 {
        self.base_offset().saturating_add(self.last_offset_delta().into())
    }

    /// The offset after [`Header::last_offset`].
    pub fn end_offset(self) -> i64 {
        self.last_offset().saturating_add(1)
    }

    pub(crate) fn last_offset_delta(self) -> i32 {
        i32::from_be_bytes(self.get(field::LAST_OFFSET_DELTA))
    }

    /// The epoch of the leader that appended the batch.
    pub fn leader_epoch(self) -> i32 {
        i32::from_be_bytes(self.get(field::LEADER_EPOCH))
    }

    pub(crate) fn crc(self) -> u32 {
        u32::from_be_bytes(self.get(field::CRC))
    }

    fn attributes(self) -> i16 {
        i16::from_be_bytes(self.get(field::ATTRIBUTES))
    }

    pub fn compression(self) -> Result<Compression, BatchError> {
        Compression::from_id(self.attributes() & attribute::CODEC)
    }

    /// Whether every record counts as having [`Header::max_timestamp`], set by the broker.
    pub fn has_log_append_time(self) -> bool {
        self.attributes() & attribute::LOG_APPEND_TIME != 0
    }

    /// Whether the batch is part of a transaction, or its marker.
    pub fn is_transactional(self) -> bool {
        self.attributes() & attribute::TRANSACTIONAL != 0
    }

    /// Whether the batch holds a marker rather than users' records.
    pub fn is_control(self) -> bool {
        self.attributes() & attribute::CONTROL != 0
    }

    /// The time from which compaction may remove the batch's tombstones or marker (KIP-534).
    pub fn delete_horizon_ms(self) -> Option<i64> {
        (self.attributes() & attribute::DELETE_HORIZON != 0).then(|| self.base_timestamp())
    }

    fn base_timestamp(self) -> i64 {
        i64::from_be_bytes(self.get(field::BASE_TIMESTAMP))
    }

    pub fn max_timestamp(self) -> i64 {
        i64::from_be_bytes(self.get(field::MAX_TIMESTAMP))
    }

    /// The id of the idempotent producer, or -1.
    pub fn producer_id(self) -> i64 {
        i64::from_be_bytes(self.get(field::PRODUCER_ID))
    }

    /// The epoch of the idempotent producer, or -1.
    pub fn producer_epoch(self) -> i16 {
        i16::from_be_bytes(self.get(field::PRODUCER_EPOCH))
    }

    /// The sequence number of the first record, or -1.
    pub fn base_sequence(self) -> i32 {
        i32::from_be_bytes(self.get(field::BASE_SEQUENCE))
    }

    /// How many records the batch holds now.
    pub fn record_count(self) -> i32 {
        i32::from_be_bytes(self.get(field::RECORD_COUNT))
    }
}

/// A view of one whole batch.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub header: Header<'a>,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Views the batch at the start of `bytes`. Its checksum is not checked.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = Header::parse(bytes)?;
        let bytes = bytes.get(..header.size()).ok_or(BatchError::Corrupt("it is cut off"))?;
        Ok(Self { header, bytes })
    }

    /// The header and the records.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub(crate) fn body(self) -> &'a [u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// Checks the CRC-32C.
    pub fn verify(self) -> Result<(), BatchError> {
        if crc_fast::crc32_iscsi(&self.bytes[field::ATTRIBUTES..]) != self.header.crc() {
            return Err(BatchError::Corrupt("its checksum is wrong"));
        }
        Ok(())
    }

    /// Reads the records, decompressing as it goes.
    pub fn records(self) -> Result<Records<'a>, BatchError> {
        Records::new(self.header, self.body())
    }

    /// The transaction marker, if the batch is one.
    pub fn marker(self) -> Option<Marker> {
        Marker::read(self.header, self.body())
    }
}

/// The whole batches in `bytes`, up to a partial one at the end or through the first error.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, BatchError>> {
    std::iter::from_fn(move || {
        if bytes.len() < HEADER_BYTES || Header::parse(bytes).is_ok_and(|h| h.size() > bytes.len())
        {
            return None;
        }
        let batch = Batch::parse(bytes);
        bytes = batch.as_ref().map_or(&[], |batch| &bytes[batch.bytes.len()..]);
        Some(batch)
    })
}

/// The end of a transaction on one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    pub commit: bool,
}

impl Marker {
    pub(crate) fn read(header: Header<'_>, body: &[u8]) -> Option<Self> {
        if !header.is_control() {
            return None;
        }
        let mut records = Records::new(header, body).ok()?;
        let record = records.next_record().ok()??;
        let commit = match record.key?.get(2..4)? {
            [0, 0] => false,
            [0, 1] => true,
            _ => return None,
        };
        Some(Self {
            producer_id: header.producer_id(),
            producer_epoch: header.producer_epoch(),
            coordinator_epoch: i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?),
            commit,
        })
    }
}

pub(crate) fn put<const N: usize>(header: &mut [u8; HEADER_BYTES], at: usize, value: [u8; N]) {
    header[at..at + N].copy_from_slice(&value);
}

/// Sets the length and the checksum.
fn seal(header: &mut [u8; HEADER_BYTES], body: &[u8]) {
    let length = HEADER_BYTES - field::LEADER_EPOCH + body.len();
    put(header, field::LENGTH, (length as u32).to_be_bytes());
    let mut crc = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    crc.update(&header[field::ATTRIBUTES..]);
    crc.update(body);
    put(header, field::CRC, (crc.finalize() as u32).to_be_bytes());
}
