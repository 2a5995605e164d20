//! Checks a message against its layout before `kafka-protocol` decodes it.
//!
//! That decoder reserves memory for an array's claimed length before reading an element, so a few
//! bytes could abort the process. This walk reads the same lengths in the same order, allocates
//! nothing, and passes a message only if every element is really there and the decoded form fits
//! an allowance. Values are left to the decoder.

use kafka_protocol::messages::ApiKey;

use super::cursor::Cursor;
use super::{CodecError, malformed};

/// Sizes in the decoded form: `Bytes`, `Vec` or `BTreeMap`, and a B-tree node for an unknown tag.
const BYTES_COST: usize = 32;
const COLLECTION_COST: usize = 24;
const UNKNOWN_TAG_COST: usize = 512;

pub(super) struct Layout {
    pub(super) api: ApiKey,
    pub(super) request: &'static [Field],
    pub(super) response: &'static [Field],
}

#[derive(Clone, Copy)]
pub(super) struct Field {
    pub(super) wire_type: WireType,
    pub(super) tag: Option<u32>,
    since: i16,
    until: i16,
}

#[derive(Clone, Copy)]
pub(super) enum WireType {
    Fixed(usize),
    String,
    Bytes,
    FixedList(usize),
    StringList,
    List { fields: &'static [Field], element_cost: usize },
    Nested(&'static [Field]),
    Optional(&'static [Field]),
}

/// An array of structs.
pub(super) const fn list(fields: &'static [Field]) -> Field {
    Field::new(WireType::List { fields, element_cost: cost_of(fields) })
}

/// One struct.
pub(super) const fn nested(fields: &'static [Field]) -> Field {
    Field::new(WireType::Nested(fields))
}

/// One struct, after a byte that says whether it is there.
pub(super) const fn optional(fields: &'static [Field]) -> Field {
    Field::new(WireType::Optional(fields))
}

/// About the `size_of` the decoded struct.
const fn cost_of(mut fields: &[Field]) -> usize {
    let mut cost = COLLECTION_COST;
    while let [field, rest @ ..] = fields {
        cost += match field.wire_type {
            WireType::Fixed(size) => size,
            WireType::String | WireType::Bytes => BYTES_COST,
            WireType::FixedList(_) | WireType::StringList | WireType::List { .. } => {
                COLLECTION_COST
            }
            WireType::Nested(fields) | WireType::Optional(fields) => cost_of(fields),
        };
        fields = rest;
    }
    cost.next_multiple_of(8)
}

impl Field {
    pub(super) const STRING: Self = Self::new(WireType::String);
    pub(super) const STRING_LIST: Self = Self::new(WireType::StringList);
    pub(super) const BYTES: Self = Self::new(WireType::Bytes);

    const fn new(wire_type: WireType) -> Self {
        Self { wire_type, tag: None, since: 0, until: i16::MAX }
    }

    pub(super) const fn fixed(size: usize) -> Self {
        Self::new(WireType::Fixed(size))
    }

    pub(super) const fn fixed_list(size: usize) -> Self {
        Self::new(WireType::FixedList(size))
    }

    pub(super) const fn since(self, since: i16) -> Self {
        Self { since, ..self }
    }

    /// Up to and including this version.
    pub(super) const fn until(self, until: i16) -> Self {
        Self { until, ..self }
    }

    pub(super) const fn tag(self, tag: u32) -> Self {
        Self { tag: Some(tag), ..self }
    }

    pub(super) fn is_in(&self, version: i16) -> bool {
        self.since <= version && version <= self.until
    }
}

/// Returns the size of `body` once decoded. Fails if that is over `allowance`, or if a length
/// claims more bytes than follow it. Bytes after the message are ignored, as Kafka ignores them.
pub(super) fn check(
    fields: &[Field],
    body: &[u8],
    version: i16,
    flexible: bool,
    allowance: usize,
) -> Result<usize, CodecError> {
    let mut walk = Walk { version, flexible, allowance };
    walk.structure(fields, &mut Cursor::new(body))?;
    Ok(allowance - walk.allowance)
}

struct Walk {
    version: i16,
    /// Lengths are varints, and every struct ends with tagged fields (KIP-482).
    flexible: bool,
    allowance: usize,
}

impl Walk {
    fn structure(&mut self, fields: &[Field], input: &mut Cursor<'_>) -> Result<(), CodecError> {
        for field in fields {
            if field.tag.is_none() && field.is_in(self.version) {
                self.value(&field.wire_type, input)?;
            }
        }
        if self.flexible {
            for _ in 0..input.unsigned_varint()? {
                self.tagged_field(fields, input)?;
            }
        }
        Ok(())
    }

    fn tagged_field(&mut self, fields: &[Field], input: &mut Cursor<'_>) -> Result<(), CodecError> {
        let (tag, bytes) = input.tagged_field()?;
        let Some(field) = fields.iter().find(|field| field.tag == Some(tag)) else {
            // `kafka-protocol` would keep a larger tag as a negative number, which its encoder
            // counts but doesn't write.
            i32::try_from(tag).map_err(|_| malformed(format_args!("tag {tag} is too large")))?;
            return self.spend(1, UNKNOWN_TAG_COST);
        };
        if !field.is_in(self.version) {
            return Err(malformed(format_args!("tag {tag} is not in version {}", self.version)));
        }
        // The decoder ignores a known tag's size. If the size were wrong, the decoder would go on
        // from another offset than this walk, and read lengths that were never checked.
        let mut inside = Cursor::new(bytes);
        self.value(&field.wire_type, &mut inside)?;
        match inside.remaining() {
            0 => Ok(()),
            _ => Err(malformed(format_args!("tag {tag} is longer than its value"))),
        }
    }

    fn value(&mut self, wire_type: &WireType, input: &mut Cursor<'_>) -> Result<(), CodecError> {
        match *wire_type {
            WireType::Fixed(size) => input.take(size).map(drop),
            WireType::String => self.string(input),
            WireType::Bytes => {
                let len = self.length(input)?;
                input.take(len).map(drop)
            }
            WireType::FixedList(size) => {
                let count = self.count(input, size)?;
                input.take(count * size).map(drop)
            }
            WireType::StringList => {
                (0..self.count(input, BYTES_COST)?).try_for_each(|_| self.string(input))
            }
            WireType::List { fields, element_cost } => (0..self.count(input, element_cost)?)
                .try_for_each(|_| self.structure(fields, input)),
            WireType::Nested(fields) => self.structure(fields, input),
            WireType::Optional(fields) => match input.take(1)? {
                [1] => self.structure(fields, input),
                _ => Ok(()),
            },
        }
    }

    fn string(&self, input: &mut Cursor<'_>) -> Result<(), CodecError> {
        let len = if self.flexible { self.length(input)? } else { input.i16()?.max(0) as usize };
        // Kafka's limit. A stored string may be returned at an older version, with a 16-bit length.
        if len > i16::MAX as usize {
            return Err(malformed("a string is over 32767 bytes"));
        }
        input.take(len).map(drop)
    }

    /// A negative length (null) counts as empty. The decoder refuses those that aren't allowed.
    fn length(&self, input: &mut Cursor<'_>) -> Result<usize, CodecError> {
        Ok(if self.flexible {
            input.unsigned_varint()?.saturating_sub(1) as usize
        } else {
            input.i32()?.max(0) as usize
        })
    }

    fn count(&mut self, input: &mut Cursor<'_>, element_cost: usize) -> Result<usize, CodecError> {
        let count = self.length(input)?;
        if count > input.remaining() {
            return Err(CodecError::Truncated);
        }
        self.spend(count, element_cost)?;
        Ok(count)
    }

    fn spend(&mut self, count: usize, cost: usize) -> Result<(), CodecError> {
        match self.allowance.checked_sub(count.saturating_mul(cost)) {
            Some(left) => self.allowance = left,
            None => return Err(CodecError::TooManyElements),
        }
        Ok(())
    }
}
