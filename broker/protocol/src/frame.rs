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
    read_bytes: usize,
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
        Self { source, max_size, read_bytes: READ_BYTES, buffer: BytesMut::new(), large: None }
    }

    /// Changes the limit for frames not yet begun, as after a login.
    pub fn set_max_size(&mut self, max_size: usize) {
        self.max_size = max_size;
    }

    /// Lowers how much is read before the size of its frame is known.
    pub fn limit_read_ahead(&mut self, bytes: usize) {
        self.read_bytes = bytes.clamp(PREFIX_BYTES, READ_BYTES);
    }

    /// The source, to write to it. Reading from it would skip buffered bytes.
    pub fn get_mut(&mut self) -> &mut R {
        &mut self.source
    }

    /// Whether [`next`](Self::next) has a whole frame to return without reading.
    pub fn has_frame(&self) -> bool {
        self.claimed_size().is_some_and(|size| self.buffer.len() - PREFIX_BYTES >= size)
    }

    /// How many bytes have been read that [`next`](Self::next) has yet to return.
    pub fn arrived(&self) -> usize {
        self.large.as_ref().map_or(self.buffer.len(), |large| PREFIX_BYTES + large.body.len())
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
            } else if size >= SMALL_FRAME_BYTES || PREFIX_BYTES + size > self.read_bytes {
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
            if !self.buffer.try_reclaim(self.read_bytes - self.buffer.len()) {
                let mut fresh = BytesMut::with_capacity(self.read_bytes);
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

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};

    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokio::io::ReadBuf;

    use super::*;
    use crate::testing::allocated_by;

    /// Gives what has arrived, and then blocks or ends.
    #[derive(Default)]
    struct Source {
        arrived: VecDeque<u8>,
        ended: bool,
        reads: usize,
    }

    impl AsyncRead for Source {
        fn poll_read(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
            buf: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            self.reads += 1;
            if self.arrived.is_empty() && !self.ended {
                return Poll::Pending;
            }
            let len = buf.remaining().min(self.arrived.len());
            buf.put_slice(&self.arrived.make_contiguous()[..len]);
            self.arrived.drain(..len);
            Poll::Ready(Ok(()))
        }
    }

    fn reader(arrived: &[u8]) -> FrameReader<Source> {
        FrameReader::new(
            Source { arrived: arrived.to_vec().into(), ..Source::default() },
            100 << 20,
        )
    }

    /// Polls once and drops the future, as a `select!` may.
    fn once<T>(future: impl Future<Output = T>) -> Poll<T> {
        pin!(future).poll(&mut Context::from_waker(Waker::noop()))
    }

    fn framed(body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32).to_be_bytes(), body].concat()
    }

    proptest! {
        #[test]
        fn frames_survive_any_chunking_and_cancellation(
            sizes in vec(prop_oneof![0..20usize, 8000..8400usize, 0..150_000usize], 0..10),
            chunks in vec(prop_oneof![1..9usize, 1..100_000usize], 0..20),
            read_ahead in vec(prop_oneof![0..30usize, 0..100_000usize], 1..5),
        ) {
            let pattern = (0..251).collect::<Vec<u8>>().repeat(700);
            let bodies: Vec<_> = sizes.iter().enumerate().map(|(i, size)| &pattern[i..i + size]).collect();
            let stream = bodies.iter().map(|body| framed(body)).collect::<Vec<_>>().concat();
            let (mut rest, mut reader, mut frames) = (&stream[..], reader(&[]), Vec::new());
            let mut read_ahead = read_ahead.into_iter().cycle();
            for chunk in chunks.into_iter().chain([usize::MAX]) {
                reader.limit_read_ahead(read_ahead.next().unwrap());
                reader.source.arrived.extend(rest.split_off(..chunk.min(rest.len())).unwrap());
                while let Poll::Ready(frame) = once(reader.next()) {
                    frames.push(frame.unwrap().unwrap());
                }
            }
            prop_assert!(frames == bodies);
        }
    }

    #[test]
    fn pipelined_frames_share_one_read_and_an_idle_reader_holds_nothing() {
        let mut reader = reader(&framed(b"ping").repeat(100));
        for _ in 0..100 {
            assert!(matches!(once(reader.next()), Poll::Ready(Ok(Some(frame))) if frame == "ping"));
        }
        assert_eq!(reader.source.reads, 1);
        assert!(once(reader.next()).is_pending());
        assert_eq!(reader.buffer.capacity(), 0);
    }

    #[test]
    fn a_claimed_size_is_reported_but_not_reserved() {
        let mut reader = reader(&[5, 0, 0, 0, 1, 2, 3]);
        assert!(matches!(once(reader.next_size()), Poll::Ready(Ok(Some(0x0500_0000)))));
        let (poll, allocated) = allocated_by(|| once(reader.next()));
        assert!(poll.is_pending() && allocated <= READ_BYTES, "{allocated}");
    }

    #[test]
    fn a_batch_of_a_mebibyte_is_allocated_once() {
        let mut reader = reader(&framed(&vec![7; 1 << 20]));
        let (poll, allocated) = allocated_by(|| once(reader.next()));
        assert!(matches!(poll, Poll::Ready(Ok(Some(frame))) if frame.len() == 1 << 20));
        assert_eq!(allocated, READ_BYTES + (1 << 20));
    }

    #[test]
    fn the_stream_may_end_only_between_frames_of_an_allowed_size() {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        let cases: [(&[u8], _); 6] = [
            (&[], Ok(None)),
            (&[0, 0], Err(UnexpectedEof)),
            (&[0, 0, 0, 2, 1], Err(UnexpectedEof)),
            (&[0, 1, 0, 0, 1], Err(UnexpectedEof)),
            (&[7, 0, 0, 0], Err(InvalidData)),
            (&[0xff; 4], Err(InvalidData)),
        ];
        for (bytes, expected) in cases {
            let mut reader = reader(bytes);
            reader.source.ended = true;
            assert_eq!(once(reader.next()).map_err(|error| error.kind()), Poll::Ready(expected));
        }
    }
}
