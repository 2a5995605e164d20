//! Reads Kafka's primitive types from a slice, without allocating.

use integer_encoding::VarInt;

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
        let (value, size) = match u64::decode_var(self.0) {
            Some((value, size @ ..=5)) => (value, size),
            None if self.0.len() < 5 => return Err(CodecError::Truncated),
            _ => return Err(malformed("a varint is over five bytes")),
        };
        self.take(size)?;
        u32::try_from(value).map_err(|_| malformed("a varint is over 32 bits"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_is_refused_if_it_is_cut_off_overlong_or_over_32_bits() {
        let read = |bytes: &[u8]| Cursor::new(bytes).unsigned_varint();
        assert_eq!(read(&[0xff, 0xff, 0xff, 0xff, 0x0f]), Ok(u32::MAX));
        assert_eq!(read(&[0x80; 4]), Err(CodecError::Truncated));
        let overlong = Err(malformed("a varint is over five bytes"));
        assert_eq!(read(&[0x80, 0x80, 0x80, 0x80, 0x80, 0]), overlong);
        assert_eq!(read(&[0x80; 5]), overlong);
        let overflowing = Err(malformed("a varint is over 32 bits"));
        assert_eq!(read(&[0x80, 0x80, 0x80, 0x80, 0x10]), overflowing);
    }
}
