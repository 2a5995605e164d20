//! Just enough of DER to take key stores and names apart.

pub(super) const BOOLEAN: u8 = 0x01;
pub(super) const INTEGER: u8 = 0x02;
pub(super) const BITS: u8 = 0x03;
pub(super) const OCTETS: u8 = 0x04;
pub(super) const OID: u8 = 0x06;
pub(super) const SEQUENCE: u8 = 0x30;
pub(super) const SET: u8 = 0x31;
pub(super) const IMPLICIT_0: u8 = 0x80;
pub(super) const EXPLICIT_0: u8 = 0xa0;
pub(super) const EXPLICIT_1: u8 = 0xa1;
pub(super) const EXPLICIT_3: u8 = 0xa3;

/// A run of values. Each method gives `None` if the next one is missing or of another type.
#[derive(Clone, Copy)]
pub(super) struct Der<'a>(pub(super) &'a [u8]);

impl<'a> Der<'a> {
    /// The next value's contents, whatever its type.
    pub(super) fn any(&mut self) -> Option<&'a [u8]> {
        let [_tag, first, rest @ ..] = self.0 else { return None };
        let mut rest = rest;
        let len = match *first {
            0..=0x7f => usize::from(*first),
            0x81..=0x84 => big_endian(rest.split_off(..usize::from(first - 0x80))?)? as usize,
            _ => return None,
        };
        let contents = rest.split_off(..len)?;
        self.0 = rest;
        Some(contents)
    }

    pub(super) fn take(&mut self, tag: u8) -> Option<&'a [u8]> {
        if self.0.first() == Some(&tag) { self.any() } else { None }
    }

    pub(super) fn enter(&mut self, tag: u8) -> Option<Self> {
        self.take(tag).map(Der)
    }

    pub(super) fn number(&mut self) -> Option<u32> {
        big_endian(self.take(INTEGER)?)
    }

    /// A sequence that starts with an object identifier: that, and what follows it.
    pub(super) fn identified(&mut self) -> Option<(&'a [u8], Self)> {
        let mut inside = self.enter(SEQUENCE)?;
        Some((inside.take(OID)?, inside))
    }
}

pub(super) fn big_endian(bytes: &[u8]) -> Option<u32> {
    (bytes.len() <= 4).then(|| bytes.iter().fold(0, |number, byte| number << 8 | u32::from(*byte)))
}

/// One value, if it is under 256 bytes.
pub(super) fn short(tag: u8, contents: &[u8]) -> Option<Vec<u8>> {
    let len = u8::try_from(contents.len()).ok()?;
    let long_form: &[u8] = if len < 0x80 { &[] } else { &[0x81] };
    Some([&[tag][..], long_form, &[len], contents].concat())
}
