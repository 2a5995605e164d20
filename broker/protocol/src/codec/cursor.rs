//! Reads Kafka's primitive types from a slice, without allocating.

use super::{CodecError, malformed};

pub(super) struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(super) fn remaining(&self) -> usize {
        self.0.len()
    }

    pub(super) fn take(&mut self, len: usize) -> Result<&'a [u8], CodecError> {
        self.0.split_off(..len).ok_or(CodecError::Truncated)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], CodecError> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CodecError::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub(super) fn i16(&mut self) -> Result<i16, CodecError> {
        self.array().map(i16::from_be_bytes)
    }

    pub(super) fn i32(&mut self) -> Result<i32, CodecError> {
        self.array().map(i32::from_be_bytes)
    }

    pub(super) fn unsigned_varint(&mut self) -> Result<u32, CodecError> {
        let mut value = 0;
        for shift in [0, 7, 14, 21, 28] {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map_err(|_| malformed("a varint is over 32 bits"));
            }
        }
        Err(malformed("a varint is over five bytes"))
    }

    /// The next tagged field's tag and bytes.
    pub(super) fn tagged_field(&mut self) -> Result<(u32, &'a [u8]), CodecError> {
        let tag = self.unsigned_varint()?;
        let size = self.unsigned_varint()?;
        Ok((tag, self.take(size as usize)?))
    }

    pub(super) fn skip_tagged_fields(&mut self) -> Result<(), CodecError> {
        for _ in 0..self.unsigned_varint()? {
            self.tagged_field()?;
        }
        Ok(())
    }
}
