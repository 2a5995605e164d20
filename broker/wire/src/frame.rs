//! Reads frames that start with their size as a big-endian 32-bit integer.

use std::future::poll_fn;
use std::io;
use std::pin::pin;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

const PREFIX_BYTES: usize = 4;
/// One read takes in this much, so pipelined requests share a system call.
const READ_BYTES: usize = 48 * 1024;
/// A frame below this is copied out, so that keeping it doesn't pin a whole read buffer.
const SMALL_FRAME_BYTES: usize = 8 * 1024;

/// Cuts a byte stream into frames. Waiting between frames, it holds no buffer.
#[derive(Debug)]
pub struct FrameReader<R> {
    source: R,
    max_size: usize,
    /// Read, but not yet part of a frame. Empty while `large` is being filled.
    buffer: BytesMut,
    large: Option<LargeFrame>,
}

/// A frame whose remaining bytes are read straight into its own allocation.
#[derive(Debug)]
struct LargeFrame {
    size: usize,
    body: Vec<u8>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    /// Frames above `max_size` bytes fail with `InvalidData`.
    pub fn new(source: R, max_size: usize) -> Self {
        Self { source, max_size, buffer: BytesMut::new(), large: None }
    }

    /// Changes the limit for frames not yet begun, as after a login.
    pub fn set_max_size(&mut self, max_size: usize) {
        self.max_size = max_size;
    }

    /// The source, to write to it. Reading from it would skip buffered bytes.
    pub fn get_mut(&mut self) -> &mut R {
        &mut self.source
    }

    /// Whether [`next`](Self::next) has a whole frame to return without reading.
    pub fn has_frame(&self) -> bool {
        self.claimed_size().is_some_and(|size| self.buffer.len() - PREFIX_BYTES >= size)
    }

    /// The size of the frame that [`next`](Self::next) will return, with nothing reserved for it
    /// yet; `None` if the stream ended between frames. Cancel-safe.
    pub async fn next_size(&mut self) -> io::Result<Option<usize>> {
        if let Some(large) = &self.large {
            return Ok(Some(large.size));
        }
        loop {
            match self.claimed_size() {
                Some(size) => return check_size(size, self.max_size).map(Some),
                None if self.fill().await? > 0 => {}
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(cut_short()),
            }
        }
    }

    /// The next frame without its size; `None` if the stream ended between frames. Cancel-safe.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let Some(size) = self.next_size().await? else {
            return Ok(None);
        };
        loop {
            if let Some(large) = &mut self.large {
                read_up_to(&mut self.source, &mut large.body, size).await?;
                return Ok(self.large.take().map(|large| large.body.into()));
            } else if self.has_frame() {
                return Ok(Some(self.take_buffered(size)));
            } else if size >= SMALL_FRAME_BYTES {
                let arrived = &self.buffer[PREFIX_BYTES..];
                let mut body = Vec::with_capacity(capacity_for(arrived.len(), size));
                body.extend_from_slice(arrived);
                self.large = Some(LargeFrame { size, body });
                self.buffer = BytesMut::new();
            } else if self.fill().await? == 0 {
                return Err(cut_short());
            }
        }
    }

    fn claimed_size(&self) -> Option<usize> {
        self.buffer.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize)
    }

    fn take_buffered(&mut self, size: usize) -> Bytes {
        self.buffer.advance(PREFIX_BYTES);
        if size >= SMALL_FRAME_BYTES {
            return self.buffer.split_to(size).freeze();
        }
        let frame = Bytes::copy_from_slice(&self.buffer[..size]);
        self.buffer.advance(size);
        frame
    }

    async fn fill(&mut self) -> io::Result<usize> {
        let read = poll_fn(|cx| {
            if !self.buffer.try_reclaim(READ_BYTES - self.buffer.len()) {
                let mut fresh = BytesMut::with_capacity(READ_BYTES);
                fresh.extend_from_slice(&self.buffer);
                self.buffer = fresh;
            }
            let poll = pin!(self.source.read_buf(&mut self.buffer)).poll(cx);
            if poll.is_pending() && self.buffer.is_empty() {
                self.buffer = BytesMut::new();
            }
            poll
        });
        match read.await {
            // Few clients say goodbye in TLS; the sizes already show whether anything was cut off.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(0),
            other => other,
        }
    }
}

pub(crate) fn check_size(size: usize, max_size: usize) -> io::Result<usize> {
    if size <= max_size {
        return Ok(size);
    }
    let message = match (size as u32).to_be_bytes() {
        [0x15 | 0x16, 3, ..] => "the other side speaks TLS, and this side doesn't".to_owned(),
        [b'H', b'T', b'T', b'P'] | [b'G', b'E', b'T', b' '] | [b'P', b'O', b'S', b'T'] => {
            "the other side speaks HTTP, not Kafka's protocol".to_owned()
        }
        _ => format!("a frame of {size} bytes is over the limit of {max_size}"),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

/// Reads until `body` holds `size` bytes, and no further. Cancel-safe.
pub(crate) async fn read_up_to<R: AsyncRead + Unpin>(
    source: &mut R,
    body: &mut Vec<u8>,
    size: usize,
) -> io::Result<()> {
    while body.len() < size {
        if body.len() == body.capacity() {
            body.reserve_exact(capacity_for(body.len(), size) - body.len());
        }
        let missing = size - body.len();
        if source.read_buf(&mut (&mut *body).limit(missing)).await? == 0 {
            return Err(cut_short());
        }
    }
    Ok(())
}

/// Room is earned by bytes that arrived. One full read earns enough for a usual 1 MiB batch, so
/// that is never moved again; far larger frames about double.
fn capacity_for(arrived: usize, size: usize) -> usize {
    let earned = arrived.saturating_mul(32).min(arrived.saturating_mul(2).saturating_add(2 << 20));
    size.min(earned.max(READ_BYTES))
}

fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed in the middle of a frame")
}
