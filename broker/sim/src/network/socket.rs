//! One end of a connection.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use evenkeel_host::SimulatedSocket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{End, Pipe, Segment, SharedNetwork};

/// How a broker's connection to another begins: these bytes, a version, and the channel.
const PREAMBLE: &[u8] = b"EVKL";

pub struct Endpoint {
    network: SharedNetwork,
    /// The pipe that it writes to. It reads the connection's other one.
    outbound: u64,
}

impl Endpoint {
    pub(super) fn new(network: &SharedNetwork, outbound: u64) -> Self {
        Self { network: network.clone(), outbound }
    }

    /// Runs `read` once bytes have arrived, or the other end has closed.
    fn poll_inbound<T>(
        &self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut Pipe) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let mut network = self.network.lock();
        match network.pipes.get_mut(&(self.outbound ^ 1)) {
            Some(pipe) if !pipe.arrived.is_empty() || pipe.ended == Some(End::Close) => {
                Poll::Ready(read(pipe))
            }
            Some(pipe) if pipe.ended.is_none() => {
                pipe.reader = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
        }
    }
}

impl SimulatedSocket for Endpoint {
    fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        self.poll_inbound(cx, |pipe| Ok(pipe.arrived.front().copied()))
    }
}

impl AsyncRead for Endpoint {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_inbound(cx, |pipe| {
            let room = buf.remaining().min(pipe.arrived.len());
            let count = pipe.arrived.read(buf.initialize_unfilled_to(room))?;
            buf.advance(count);
            pipe.unread_bytes -= count;
            pipe.writer.take().into_iter().for_each(Waker::wake);
            Ok(())
        })
    }
}

impl AsyncWrite for Endpoint {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (mut network, id) = (self.network.lock(), self.outbound);
        let window_bytes = network.window_bytes;
        let Some(pipe) =
            network.pipes.get_mut(&id).filter(|it| it.has_writer && it.ended.is_none())
        else {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        };
        if pipe.unread_bytes >= window_bytes {
            pipe.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let mut bytes = Vec::new();
        bufs.iter().for_each(|buf| bytes.extend_from_slice(buf));
        if let Some(&[_version, channel]) = bytes.strip_prefix(PREAMBLE) {
            for id in [id, id ^ 1] {
                network.pipes.entry(id).and_modify(|pipe| pipe.path.channel = Some(channel));
            }
        }
        let count = bytes.len();
        network.send(id, Segment::Bytes(bytes));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.network.lock().send(self.outbound, Segment::End(End::Close));
        Poll::Ready(Ok(()))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.network.lock().close(self.outbound);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.outbound)
    }
}
