//! The journal's entries, as they are stored.
//!
//! Each is a CRC-32C of all that follows, the length of the rest, its voucher's number, its segment's
//! base offset, its position there, its folder's name, its topic's id if it founds that folder, and
//! the bytes. The name and the id each follow a byte of length.

use std::io;

use crate::disk::File;

const PREFIX_BYTES: usize = 8;
/// More than any entry has, so that a torn length is not believed.
const MOST_BYTES: u32 = 1 << 20;

/// Where an entry's bytes belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place<'a> {
    pub voucher: u64,
    pub base_offset: i64,
    pub position: u64,
    pub folder: &'a str,
    /// The topic's id, if the folder and the segment may be yet to be made.
    pub founds: Option<[u8; 16]>,
}

/// Adds an entry with `len` bytes of `segment`. After an error, `buffer` is as it was.
pub(super) fn push(
    buffer: &mut Vec<u8>,
    place: Place<'_>,
    segment: &dyn File,
    len: usize,
) -> io::Result<()> {
    let (start, name_len) =
        (buffer.len(), u8::try_from(place.folder.len()).map_err(io::Error::other)?);
    buffer.extend([0; PREFIX_BYTES]);
    buffer.extend(
        [place.voucher, place.base_offset as u64, place.position]
            .map(u64::to_be_bytes)
            .as_flattened(),
    );
    buffer.push(name_len);
    buffer.extend(place.folder.as_bytes());
    let topic_id = place.founds.as_slice().as_flattened();
    buffer.push(topic_id.len() as u8);
    buffer.extend(topic_id);
    let records = buffer.len();
    buffer.resize(records + len, 0);
    segment
        .read_at(&mut buffer[records..], place.position)
        .inspect_err(|_| buffer.truncate(start))?;
    let entry = &mut buffer[start..];
    let rest_len = (entry.len() - PREFIX_BYTES) as u32;
    entry[4..PREFIX_BYTES].copy_from_slice(&rest_len.to_be_bytes());
    let crc = crc_fast::crc32_iscsi(&entry[4..]);
    entry[..4].copy_from_slice(&crc.to_be_bytes());
    Ok(())
}

/// Reads the entry at `position` into `buffer`, whose length is then the entry's. `None` if no
/// sound one is there.
pub(super) fn read<'a>(
    file: &dyn File,
    (position, size): (u64, u64),
    buffer: &'a mut Vec<u8>,
) -> io::Result<Option<(Place<'a>, &'a [u8])>> {
    let Some(room) = size.checked_sub(position + PREFIX_BYTES as u64) else { return Ok(None) };
    let mut prefix = [[0; 4]; 2];
    file.read_at(prefix.as_flattened_mut(), position)?;
    let [crc, rest_len] = prefix.map(u32::from_be_bytes);
    if rest_len > MOST_BYTES || u64::from(rest_len) > room {
        return Ok(None);
    }
    buffer.resize(PREFIX_BYTES + rest_len as usize, 0);
    file.read_at(buffer, position)?;
    Ok(parse(&buffer[PREFIX_BYTES..]).filter(|_| crc_fast::crc32_iscsi(&buffer[4..]) == crc))
}

fn parse(mut rest: &[u8]) -> Option<(Place<'_>, &[u8])> {
    let mut number = || Some(u64::from_be_bytes(rest.split_off(..8)?.try_into().ok()?));
    let (voucher, base_offset, position) = (number()?, number()? as i64, number()?);
    let mut text = || {
        let len = *rest.split_off_first()?;
        rest.split_off(..len.into())
    };
    let (folder, founds) = (str::from_utf8(text()?).ok()?, text()?.try_into().ok());
    Some((Place { voucher, base_offset, position, folder, founds }, rest))
}
