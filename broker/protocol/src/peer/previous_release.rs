//! The handshake of release 0.1, which can't negotiate: each side opens with a bare nonce.
//!
//! A broker dials with it until it has seen the format level rise. So it is accepted after that
//! too: a broker that is blank, or was away, must get in to learn the level, and a broker of 0.1
//! to be told by the controller why it is refused.
//!
//! The release after this one deletes the module. While a cluster is rolled to that one, a blank
//! broker must run it too.

use std::io;

use super::{MAX_HANDSHAKE_BYTES, Nonce, Openings, receive, send};
use crate::Stream;
use crate::secret::random_bytes;

pub const HANDSHAKE_VERSION: u8 = 1;
const FORMAT_LEVEL: u16 = 1;

pub fn may_be_running(format_level: u16) -> bool {
    format_level <= FORMAT_LEVEL
}

/// Whether a dialler's first message is this handshake's. An offer is longer.
pub fn sent(opening: &[u8]) -> bool {
    opening.len() == size_of::<Nonce>()
}

pub async fn open(stream: &mut Stream) -> io::Result<Openings> {
    let ours: Nonce = random_bytes();
    send(stream, &ours).await?;
    let theirs: Nonce = receive(stream, MAX_HANDSHAKE_BYTES).await?;
    Ok([ours.into(), theirs.into()])
}

pub async fn answer(stream: &mut Stream, theirs: Vec<u8>) -> io::Result<Openings> {
    let ours: Nonce = random_bytes();
    send(stream, &ours).await?;
    Ok([theirs, ours.into()])
}
