//! The checkpoint: all that a log knows at one flushed offset, so that a restart reads only beyond it.

use std::borrow::Cow;
use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{self, Disk};
use crate::epochs::Epochs;
use crate::producers::{AbortedTransaction, Producers};
use crate::segment::Summary;

pub(crate) const FILE: &str = "checkpoint";
const FORMAT_VERSION: u16 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint<'a> {
    pub topic_id: [u8; 16],
    pub start_offset: i64,
    pub compacted_offset: i64,
    /// Never empty. Earlier files that are not listed are garbage; later ones are the unflushed tail.
    pub segments: Vec<Summary>,
    pub epochs: Cow<'a, Epochs>,
    pub producers: Cow<'a, Producers>,
    pub aborted: Cow<'a, [AbortedTransaction]>,
}

/// A CRC-32C of the rest, the format's version, and the value in postcard.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let prefix = [&[0; 4][..], &FORMAT_VERSION.to_be_bytes()].concat();
    let mut bytes = postcard::to_extend(value, prefix).expect("plain data always encodes");
    let crc = crc_fast::crc32_iscsi(&bytes[4..]);
    bytes[..4].copy_from_slice(&crc.to_be_bytes());
    bytes
}

/// `None` if the file is missing or damaged; an error if a newer broker wrote it.
pub(crate) fn load<T: DeserializeOwned>(disk: &dyn Disk, path: &Path) -> io::Result<Option<T>> {
    let bytes = disk::read_all(disk, path)?.unwrap_or_default();
    let intact = bytes
        .split_first_chunk()
        .filter(|(crc, rest)| u32::from_be_bytes(**crc) == crc_fast::crc32_iscsi(rest));
    let Some((version, body)) = intact.and_then(|(_, rest)| rest.split_first_chunk()) else {
        return Ok(None);
    };
    match u16::from_be_bytes(*version) {
        FORMAT_VERSION => Ok(postcard::from_bytes(body).ok()),
        version => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!(
                "{} has format {version}, and this broker reads only format {FORMAT_VERSION}",
                path.display()
            ),
        )),
    }
}
