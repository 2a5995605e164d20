//! Kafka's primitive types, as its internal topics store them.

use bytes::BufMut;
use integer_encoding::VarInt;
use uuid::Uuid;

/// Bytes that are not what their format says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record is malformed: {0}")]
pub struct Malformed(pub &'static str);

const CUT_OFF: Malformed = Malformed("it is cut off");
const NULL: Malformed = Malformed("a required field is null");

/// Reads one key or value. It reserves no memory for a length that the bytes merely claim.
pub(crate) struct FieldReader<'a> {
    bytes: &'a [u8],
    flexible: bool,
}

impl<'a> FieldReader<'a> {
    /// Reads the leading version too. Versions from `flexible_from` on are flexible (KIP-482).
    pub fn versioned(bytes: &'a [u8], flexible_from: i16) -> Result<(i16, Self), Malformed> {
        let mut reader = Self { bytes, flexible: false };
        let version = reader.i16()?;
        reader.flexible = version >= flexible_from;
        Ok((version, reader))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.bytes.split_off(..len).ok_or(CUT_OFF)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| CUT_OFF)
    }

    pub fn i8(&mut self) -> Result<i8, Malformed> {
        self.fixed().map(i8::from_be_bytes)
    }

    pub fn i16(&mut self) -> Result<i16, Malformed> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, Malformed> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, Malformed> {
        self.fixed().map(i64::from_be_bytes)
    }

    pub fn uuid(&mut self) -> Result<Uuid, Malformed> {
        self.fixed().map(Uuid::from_bytes)
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        let decoded = usize::decode_var(self.bytes).filter(|&(_, size)| size <= 5);
        let (value, size) = decoded.ok_or(Malformed("a varint is cut off, or over five bytes"))?;
        self.take(size).map(|_| value)
    }

    fn length(&mut self) -> Result<Option<usize>, Malformed> {
        Ok(if self.flexible { self.varint()?.checked_sub(1) } else { self.i32()?.try_into().ok() })
    }

    pub fn nullable_string(&mut self) -> Result<Option<String>, Malformed> {
        let length = if self.flexible { self.length()? } else { self.i16()?.try_into().ok() };
        let Some(length) = length else { return Ok(None) };
        let text = str::from_utf8(self.take(length)?);
        Ok(Some(text.map_err(|_| Malformed("a string is not UTF-8"))?.to_owned()))
    }

    pub fn string(&mut self) -> Result<String, Malformed> {
        self.nullable_string()?.ok_or(NULL)
    }

    /// Null reads as empty.
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.length()?;
        self.take(length.unwrap_or(0))
    }

    pub fn array<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (0..self.length()?.ok_or(NULL)?).map(|_| item(self)).collect()
    }

    /// Reads the tagged fields that end a structure.
    pub fn each_tagged(
        &mut self,
        mut field: impl FnMut(usize, Self) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        for _ in 0..if self.flexible { self.varint()? } else { 0 } {
            let (tag, size) = (self.varint()?, self.varint()?);
            field(tag, Self { bytes: self.take(size)?, flexible: true })?;
        }
        Ok(())
    }

    /// Reads the tagged fields that end a structure, and gives the one with this tag.
    pub fn tagged(&mut self, wanted: usize) -> Result<Option<Self>, Malformed> {
        let mut found = None;
        self.each_tagged(|tag, field| {
            if tag == wanted {
                found = Some(field);
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// Skips the tagged fields that end a structure.
    pub fn end(&mut self) -> Result<(), Malformed> {
        self.tagged(0).map(drop)
    }
}

/// Writes one key or value.
pub(crate) struct FieldWriter {
    bytes: Vec<u8>,
    flexible: bool,
}

impl FieldWriter {
    /// Begins with the version. Versions from `flexible_from` have compact lengths and tags.
    pub fn versioned(version: i16, flexible_from: i16) -> Self {
        let mut bytes = Vec::with_capacity(64);
        bytes.put_i16(version);
        Self { bytes, flexible: version >= flexible_from }
    }

    /// For the inside of a tagged field.
    pub fn field() -> Self {
        Self { bytes: Vec::new(), flexible: true }
    }

    pub fn i8(&mut self, value: i8) -> &mut Self {
        self.bytes.put_i8(value);
        self
    }

    pub fn i16(&mut self, value: i16) -> &mut Self {
        self.bytes.put_i16(value);
        self
    }

    pub fn uuid(&mut self, value: Uuid) -> &mut Self {
        self.bytes.put_slice(value.as_bytes());
        self
    }

    pub fn i32(&mut self, value: i32) -> &mut Self {
        self.bytes.put_i32(value);
        self
    }

    pub fn i64(&mut self, value: i64) -> &mut Self {
        self.bytes.put_i64(value);
        self
    }

    fn varint(&mut self, value: usize) {
        let mut bytes = [0; 10];
        let size = value.encode_var(&mut bytes);
        self.bytes.put_slice(&bytes[..size]);
    }

    fn length(&mut self, length: usize) {
        if self.flexible { self.varint(length + 1) } else { self.bytes.put_i32(length as i32) }
    }

    pub fn nullable_string(&mut self, text: Option<&str>) -> &mut Self {
        if self.flexible {
            self.varint(text.map_or(0, |text| text.len() + 1));
        } else {
            let length = text.map_or(Ok(-1), |text| text.len().try_into());
            self.bytes.put_i16(length.expect("no request with a longer string is decoded"));
        }
        self.bytes.put_slice(text.unwrap_or_default().as_bytes());
        self
    }

    pub fn string(&mut self, text: &str) -> &mut Self {
        self.nullable_string(Some(text))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(bytes.len());
        self.bytes.put_slice(bytes);
        self
    }

    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut item: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let items = items.into_iter();
        self.length(items.len());
        items.fold(self, &mut item)
    }

    /// Ends a flexible structure with no tagged field.
    pub fn end(&mut self) -> &mut Self {
        self.varint(0);
        self
    }

    /// Ends a flexible structure with one tagged field.
    pub fn tagged(&mut self, tag: usize, bytes: &[u8]) -> &mut Self {
        self.all_tagged(&[(tag, bytes)])
    }

    /// Ends a flexible structure with these tagged fields, which are in the order of their tags.
    pub fn all_tagged(&mut self, fields: &[(usize, impl AsRef<[u8]>)]) -> &mut Self {
        self.varint(fields.len());
        for (tag, bytes) in fields {
            self.varint(*tag);
            self.varint(bytes.as_ref().len());
            self.bytes.put_slice(bytes.as_ref());
        }
        self
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }
}

/// For formats that have no flexible version.
pub(crate) const NEVER_FLEXIBLE: i16 = i16::MAX;
