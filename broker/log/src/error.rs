//! Errors, each of which is one of Kafka's error codes.

use std::io;

const KAFKA_STORAGE_ERROR: i16 = 56;

/// Why a batch is unacceptable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// `CORRUPT_MESSAGE`: the bytes changed on their way, so sending them again may help.
    #[error("corrupt batch: {0}")]
    Corrupt(&'static str),
    /// `INVALID_RECORD`
    #[error("invalid batch: {0}")]
    Invalid(&'static str),
    /// `INVALID_RECORD`
    #[error("a partition needs exactly one batch")]
    NotOneBatch,
    /// `MESSAGE_TOO_LARGE`
    #[error("the batch has {bytes} bytes or more, and the limit is {limit}")]
    TooLarge { bytes: usize, limit: usize },
    /// `RECORD_LIST_TOO_LARGE`
    #[error("the batch has {bytes} bytes, and segment.bytes is {limit}")]
    LargerThanSegment { bytes: usize, limit: usize },
    /// `INVALID_TIMESTAMP` if any record has a bad timestamp, and else `INVALID_RECORD`.
    #[error(transparent)]
    Records(Box<BadRecords>),
    /// `UNSUPPORTED_COMPRESSION_TYPE`
    #[error("zstd needs Produce version 7 or later")]
    ZstdNotAllowed,
}

impl BatchError {
    /// Kafka's error code.
    pub fn code(&self) -> i16 {
        match self {
            Self::Corrupt(_) => 2,
            Self::Invalid(_) | Self::NotOneBatch => 87,
            Self::TooLarge { .. } => 10,
            Self::LargerThanSegment { .. } => 18,
            Self::Records(bad) if matches!(bad.cause, RecordFault::Timestamp { .. }) => 32,
            Self::Records(_) => 87,
            Self::ZstdNotAllowed => 76,
        }
    }
}

/// Why one record is unacceptable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordFault {
    #[error("its offset does not follow the one before")]
    Offset,
    #[error("a compacted topic needs a key in every record")]
    NoKey,
    #[error("timestamp {timestamp} is outside the range that the topic accepts, [{min}, {max}]")]
    Timestamp { timestamp: i64, min: i64, max: i64 },
}

/// The records for which a batch is refused (KIP-467).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{count} of the batch's records are refused: {cause}")]
pub struct BadRecords {
    /// The first [`Self::MOST_LISTED`], each with its index in the batch.
    pub listed: Vec<(i32, RecordFault)>,
    count: usize,
    /// The first bad timestamp, which decides the error code in Kafka, or else the first fault.
    cause: RecordFault,
}

impl BadRecords {
    /// As many as librdkafka puts in a batch. A small batch can inflate to millions.
    pub const MOST_LISTED: usize = 10_000;

    pub(crate) fn add(all: &mut Option<Box<Self>>, index: i32, fault: RecordFault) {
        let all = all
            .get_or_insert_with(|| Box::new(Self { listed: Vec::new(), count: 0, cause: fault }));
        let is_timestamp = |fault| matches!(fault, RecordFault::Timestamp { .. });
        if is_timestamp(fault) && !is_timestamp(all.cause) {
            all.cause = fault;
        }
        all.count += 1;
        if all.count <= Self::MOST_LISTED {
            all.listed.push((index, fault));
        }
    }
}

/// Why nothing was appended.
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    /// `OUT_OF_ORDER_SEQUENCE_NUMBER`
    #[error("expected sequence number {expected}, but got {got}")]
    OutOfOrderSequence { expected: i32, got: i32 },
    /// `INVALID_PRODUCER_EPOCH`
    #[error("producer epoch {got} is older than the current one, {current}")]
    StaleProducerEpoch { current: i16, got: i16 },
    /// `INVALID_TXN_STATE`
    #[error("the producer has an open transaction, and the batch is not part of it")]
    TransactionOpen,
    /// `TRANSACTION_COORDINATOR_FENCED`
    #[error("coordinator epoch {got} is older than the current one, {current}")]
    StaleCoordinatorEpoch { current: i32, got: i32 },
    /// What the leader sent is corrupt, or doesn't continue this log.
    #[error(transparent)]
    Batch(#[from] BatchError),
    /// `KAFKA_STORAGE_ERROR`, which clients retry. The disk may be full.
    #[error(transparent)]
    Storage(#[from] io::Error),
}

impl AppendError {
    /// Kafka's error code.
    pub fn code(&self) -> i16 {
        match self {
            Self::OutOfOrderSequence { .. } => 45,
            Self::StaleProducerEpoch { .. } => 47,
            Self::TransactionOpen => 48,
            Self::StaleCoordinatorEpoch { .. } => 52,
            Self::Batch(error) => error.code(),
            Self::Storage(_) => KAFKA_STORAGE_ERROR,
        }
    }
}

/// Why nothing was read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// `OFFSET_OUT_OF_RANGE`
    #[error("the offset is outside the log")]
    OutOfRange,
    /// `KAFKA_STORAGE_ERROR`, until the segment has been repaired.
    #[error("the log is damaged at offset {offset}")]
    Damaged { offset: i64 },
    /// `KAFKA_STORAGE_ERROR`
    #[error(transparent)]
    Storage(#[from] io::Error),
}

impl ReadError {
    /// Kafka's error code.
    pub fn code(&self) -> i16 {
        match self {
            Self::OutOfRange => 1,
            Self::Damaged { .. } | Self::Storage(_) => KAFKA_STORAGE_ERROR,
        }
    }
}

impl From<ReadError> for io::Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Storage(error) => error,
            other => Self::new(io::ErrorKind::InvalidData, other),
        }
    }
}
