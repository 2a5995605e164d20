//! One message: its size, and its value in postcard.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Writes one message and flushes. Not cancel-safe.
pub async fn send<T: Serialize + ?Sized>(
    sink: &mut (impl AsyncWrite + Unpin),
    message: &T,
) -> io::Result<()> {
    sink.write_all(&encode(message)?).await?;
    sink.flush().await
}

/// Reads one message of at most `max_size` bytes, and nothing beyond it.
///
/// Not cancel-safe: in a `select!`, use a `FrameReader` and [`decode`].
pub async fn receive<T: DeserializeOwned>(
    source: &mut (impl AsyncRead + Unpin),
    max_size: usize,
) -> io::Result<T> {
    decode(&receive_frame(source, max_size).await?)
}

pub(crate) async fn receive_frame(
    source: &mut (impl AsyncRead + Unpin),
    max_size: usize,
) -> io::Result<Vec<u8>> {
    let (size, mut body) = (source.read_u32().await? as usize, Vec::new());
    if size > max_size {
        return Err(invalid(format!("a message of {size} bytes is over the limit of {max_size}")));
    }
    let read = source.take(size as u64).read_to_end(&mut body).await?;
    if read == size { Ok(body) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// One message as [`send`] writes it, size included.
pub(crate) fn encode<T: Serialize + ?Sized>(message: &T) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(invalid)?;
    let size = u32::try_from(frame.len() - 4).map_err(|_| invalid("a message is over 4 GiB"))?;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    Ok(frame)
}

/// The message in a frame, its size already removed.
pub fn decode<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(invalid)
}

pub(crate) fn invalid(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}
