//! The fields of a certificate that webpki keeps to itself, or won't read in version 1.

use super::der::{
    BITS, BOOLEAN, Der, EXPLICIT_0, EXPLICIT_3, IMPLICIT_0, INTEGER, OCTETS, SEQUENCE,
};

const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
const NAME_CONSTRAINTS: &[u8] = b"\x55\x1d\x1e";

pub(super) struct Fields<'a> {
    pub(super) issuer: &'a [u8],
    pub(super) subject: &'a [u8],
    /// The contents of its BIT STRING.
    pub(super) public_key: &'a [u8],
    is_version_1: bool,
    extensions: Der<'a>,
}

impl<'a> Fields<'a> {
    pub(super) fn of(certificate: &'a [u8]) -> Option<Self> {
        let mut fields = Der(certificate).enter(SEQUENCE)?.enter(SEQUENCE)?;
        let is_version_1 = fields.take(EXPLICIT_0).is_none();
        let (_serial, _algorithm) = (fields.take(INTEGER)?, fields.take(SEQUENCE)?);
        let (issuer, _validity) = (fields.take(SEQUENCE)?, fields.take(SEQUENCE)?);
        let (subject, mut key) = (fields.take(SEQUENCE)?, fields.enter(SEQUENCE)?);
        let public_key = key.take(SEQUENCE).and(key.take(BITS))?;
        let _unique_ids = (fields.take(IMPLICIT_0 + 1), fields.take(IMPLICIT_0 + 2));
        let extensions = fields.enter(EXPLICIT_3).and_then(|mut it| it.enter(SEQUENCE));
        Some(Self {
            issuer,
            subject,
            public_key,
            is_version_1,
            extensions: extensions.unwrap_or(Der(&[])),
        })
    }

    /// Whether it may sign other certificates. Version 1 has no way to say, and old roots are such.
    pub(super) fn is_authority(&self) -> bool {
        let flag = || self.extension(BASIC_CONSTRAINTS)?.enter(SEQUENCE)?.take(BOOLEAN);
        self.is_version_1 || flag().is_some_and(|flag| flag != [0])
    }

    pub(super) fn constrains_names(&self) -> bool {
        self.extension(NAME_CONSTRAINTS).is_some()
    }

    fn extension(&self, wanted: &[u8]) -> Option<Der<'a>> {
        let mut extensions = self.extensions;
        let (_, mut rest) =
            std::iter::from_fn(|| extensions.identified()).find(|(oid, _)| *oid == wanted)?;
        let _critical = rest.take(BOOLEAN);
        rest.enter(OCTETS)
    }
}
