//! How a footer or a manifest is stored: postcard, then its length, its format and a CRC-32C of all that.

use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT_VERSION: u16 = 1;
pub(crate) const TRAILER_BYTES: usize = 4 + 2 + 4;

/// Why stored bytes can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("its checksum is wrong")]
    Damaged,
    #[error("it has format {0}, and this broker reads only format {FORMAT_VERSION}")]
    NewerFormat(u16),
}

pub(crate) fn plain(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

pub(crate) fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = plain(value);
    bytes.extend((bytes.len() as u32).to_be_bytes());
    bytes.extend(FORMAT_VERSION.to_be_bytes());
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_be_bytes());
    bytes
}

/// The size of the sealed value that these bytes end with, by its own account.
pub(crate) fn sealed_bytes(tail: &[u8]) -> Result<usize, Unreadable> {
    let [a, b, c, d, ..] = *tail.last_chunk::<TRAILER_BYTES>().ok_or(Unreadable::Damaged)?;
    Ok(u32::from_be_bytes([a, b, c, d]) as usize + TRAILER_BYTES)
}

/// The sealed value that these bytes end with.
pub(crate) fn unseal<T: DeserializeOwned>(tail: &[u8]) -> Result<T, Unreadable> {
    let sealed = &tail[tail.len().checked_sub(sealed_bytes(tail)?).ok_or(Unreadable::Damaged)?..];
    let (checked, crc) = sealed.split_last_chunk().ok_or(Unreadable::Damaged)?;
    let (body, &[.., high, low]) = checked.split_last_chunk::<6>().ok_or(Unreadable::Damaged)?;
    match u16::from_be_bytes([high, low]) {
        _ if crc_fast::crc32_iscsi(checked) != u32::from_be_bytes(*crc) => Err(Unreadable::Damaged),
        FORMAT_VERSION => postcard::from_bytes(body).map_err(|_| Unreadable::Damaged),
        version => Err(Unreadable::NewerFormat(version)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_or_missing_byte_is_noticed() {
        let sealed = seal(&"orders");
        assert_eq!(unseal(&[b"what comes before", &sealed[..]].concat()), Ok("orders".to_owned()));
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert_eq!(unseal::<String>(&changed), Err(Unreadable::Damaged), "byte {at}");
            assert_eq!(unseal::<String>(&sealed[..at]), Err(Unreadable::Damaged), "{at} bytes");
        }
    }
}
