//! Reading the records of a batch, with no allocation for each.

use integer_encoding::VarInt;

use super::Header;
use super::codec::{Inflater, MAX_INFLATED_BYTES};
use crate::BatchError;

const MALFORMED: BatchError = BatchError::Invalid("a record is malformed");
pub(super) const MAX_VARLONG_BYTES: usize = 10;

/// One record, borrowed from its batch or from the decompressor's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    /// `None` in a tombstone.
    pub value: Option<&'a [u8]>,
    /// As encoded, with their count.
    pub(super) headers: &'a [u8],
}

/// Yields a batch's records. Each borrows from this, so it is no [`Iterator`].
pub struct Records<'a> {
    plain: &'a [u8],
    inflater: Option<Inflater<'a>>,
    base_offset: i64,
    base_timestamp: i64,
    log_append_time: Option<i64>,
    remaining: i32,
    max_inflated_record_bytes: u32,
}

impl<'a> Records<'a> {
    pub(super) fn new(header: Header<'_>, body: &'a [u8]) -> Result<Self, BatchError> {
        Self::within(header, body, MAX_INFLATED_BYTES)
    }

    /// Reading fails once they inflate to more than `max_bytes`.
    pub(super) fn within(
        header: Header<'_>,
        body: &'a [u8],
        max_bytes: usize,
    ) -> Result<Self, BatchError> {
        let codec = header.compression()?;
        Ok(Self {
            plain: body,
            inflater: if body.is_empty() { None } else { Inflater::new(codec, body, max_bytes) },
            base_offset: header.base_offset(),
            base_timestamp: header.base_timestamp(),
            log_append_time: header.has_log_append_time().then(|| header.max_timestamp()),
            remaining: header.record_count(),
            max_inflated_record_bytes: u32::MAX,
        })
    }

    /// Reading fails at a compressed record that is larger than this, before it is inflated.
    pub(super) fn each_inflating_to(self, max_inflated_record_bytes: u32) -> Self {
        Self { max_inflated_record_bytes, ..self }
    }

    /// The next record, or `None` after as many as the header counts.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        let ahead = match &mut self.inflater {
            Some(inflater) => inflater.peek(MAX_VARLONG_BYTES)?,
            None => self.plain,
        };
        match (self.remaining > 0, ahead.is_empty()) {
            (true, false) => self.remaining -= 1,
            (false, true) => return Ok(None),
            _ => return Err(BatchError::Invalid("its record count is wrong")),
        }
        let mut rest = ahead;
        let length = varint(&mut rest).and_then(|n| u32::try_from(n).ok()).ok_or(MALFORMED)?;
        let prefix = ahead.len() - rest.len();
        let size = prefix + length as usize;
        let bytes = match &mut self.inflater {
            Some(_) if length > self.max_inflated_record_bytes => {
                return Err(BatchError::Invalid("a record is over max.decompressed.message.bytes"));
            }
            Some(inflater) => (inflater.peek(size)?.len() >= size).then(|| inflater.take(size)),
            None => self.plain.split_off(..size),
        };
        let bytes = &bytes.ok_or(MALFORMED)?[prefix..];
        let mut record = parse(bytes, self.base_offset, self.base_timestamp).ok_or(MALFORMED)?;
        record.timestamp = self.log_append_time.unwrap_or(record.timestamp);
        Ok(Some(record))
    }
}

#[inline]
fn parse(bytes: &[u8], base_offset: i64, base_timestamp: i64) -> Option<Record<'_>> {
    let (_attributes, mut rest) = bytes.split_first()?;
    let timestamp = base_timestamp.wrapping_add(varlong(&mut rest)?);
    let offset = base_offset.wrapping_add(varint(&mut rest)?.into());
    let (key, value) = (nullable(&mut rest)?, nullable(&mut rest)?);
    let headers = rest;
    for _ in 0..u32::try_from(varint(&mut rest)?).ok()? {
        let _name_is_never_null = nullable(&mut rest)??;
        nullable(&mut rest)?;
    }
    rest.is_empty().then_some(Record { offset, timestamp, key, value, headers })
}

#[inline]
fn nullable<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint(bytes)? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

#[inline]
fn varint(bytes: &mut &[u8]) -> Option<i32> {
    zigzag(bytes, 5)?.try_into().ok()
}

#[inline]
fn varlong(bytes: &mut &[u8]) -> Option<i64> {
    zigzag(bytes, MAX_VARLONG_BYTES)
}

#[inline(always)]
fn zigzag(bytes: &mut &[u8], max_bytes: usize) -> Option<i64> {
    let (value, size) = i64::decode_var(bytes).filter(|&(_, size)| size <= max_bytes)?;
    *bytes = &bytes[size..];
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_is_refused_if_it_is_cut_off_overlong_or_over_32_bits() {
        let read = |mut bytes: &[u8]| varint(&mut bytes);
        assert_eq!(read(&[0xff, 0xff, 0xff, 0xff, 0x0f]), Some(i32::MIN));
        assert_eq!(read(&[0x80]), None);
        assert_eq!(read(&[0x80, 0x80, 0x80, 0x80, 0x80, 0]), None);
        assert_eq!(read(&[0x80, 0x80, 0x80, 0x80, 0x10]), None);
    }
}
