//! A TCP connection, with or without TLS.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, tcp};
use tokio_rustls::TlsStream;

/// How much of a file is in memory at once when it can't go out by `sendfile`.
const COPY_CHUNK_BYTES: usize = 64 * 1024;

/// A connection, dialled or accepted. Flush after writing: TLS buffers.
#[derive(Debug)]
pub enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// The reading side of a [`Stream`].
#[derive(Debug)]
pub enum ReadHalf {
    Plain(tcp::OwnedReadHalf),
    Tls(tokio::io::ReadHalf<Box<TlsStream<TcpStream>>>),
}

/// The writing side of a [`Stream`]. Its own methods leave nothing unflushed; none is cancel-safe.
#[derive(Debug)]
pub enum WriteHalf {
    Plain(tcp::OwnedWriteHalf),
    Tls(tokio::io::WriteHalf<Box<TlsStream<TcpStream>>>),
}

impl Stream {
    /// Wraps a socket without TLS, and turns Nagle's algorithm off.
    pub fn plain(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self::Plain(socket))
    }

    /// Whether the connection is encrypted.
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The socket underneath, for its addresses and options.
    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls.get_ref().0,
        }
    }

    /// Splits into halves for separate tasks. Only those of a TLS stream share a lock.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        match self {
            Self::Plain(socket) => {
                let (read, write) = socket.into_split();
                (ReadHalf::Plain(read), WriteHalf::Plain(write))
            }
            Self::Tls(tls) => {
                let (read, write) = tokio::io::split(tls);
                (ReadHalf::Tls(read), WriteHalf::Tls(write))
            }
        }
    }
}

impl WriteHalf {
    /// Sends `header` so that it may share a packet with what follows (`MSG_MORE`).
    ///
    /// The kernel holds it back for up to 200 ms, so at least one more byte must follow at once.
    pub async fn write_more(&mut self, header: &[u8]) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Self::Plain(half) = self {
            return linux::send_more(half.as_ref(), header).await;
        }
        self.write_all(header).await?;
        self.flush().await
    }

    /// Sends `len` bytes of `file` from `position`, leaving the file's cursor alone.
    ///
    /// Fails with `UnexpectedEof` if the file is shorter. Pages that aren't cached are read on
    /// the calling thread.
    pub async fn send_file(
        &mut self,
        file: impl AsFd,
        position: u64,
        len: usize,
    ) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Self::Plain(half) = self {
            return linux::send_file(half.as_ref(), file.as_fd(), position, len).await;
        }
        self.copy_file(file.as_fd(), position, len).await
    }

    async fn copy_file(
        &mut self,
        file: BorrowedFd<'_>,
        position: u64,
        len: usize,
    ) -> io::Result<()> {
        let mut chunk = vec![0; len.min(COPY_CHUNK_BYTES)];
        let mut sent = 0;
        while sent < len {
            let wanted = chunk.len().min(len - sent);
            let read = rustix::io::retry_on_intr(|| {
                rustix::io::pread(file, &mut chunk[..wanted], position + sent as u64)
            })?;
            if read == 0 {
                return Err(file_too_short());
            }
            self.write_all(&chunk[..read]).await?;
            sent += read;
        }
        self.flush().await
    }
}

fn file_too_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the file ended before the range being sent")
}

#[cfg(target_os = "linux")]
mod linux {
    use std::io;
    use std::os::fd::BorrowedFd;

    use rustix::io::retry_on_intr;
    use rustix::net::SendFlags;
    use tokio::io::Interest;
    use tokio::net::TcpStream;

    pub(super) async fn send_more(socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
        let flags = SendFlags::MORE | SendFlags::NOSIGNAL;
        while !bytes.is_empty() {
            let send = || Ok(retry_on_intr(|| rustix::net::send(socket, bytes, flags))?);
            let sent = socket.async_io(Interest::WRITABLE, send).await?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    pub(super) async fn send_file(
        socket: &TcpStream,
        file: BorrowedFd<'_>,
        mut position: u64,
        mut len: usize,
    ) -> io::Result<()> {
        while len > 0 {
            let mut send = || rustix::fs::sendfile(socket, file, Some(&mut position), len);
            match socket.async_io(Interest::WRITABLE, || Ok(retry_on_intr(&mut send)?)).await? {
                0 => return Err(super::file_too_short()),
                sent => len -= sent,
            }
        }
        Ok(())
    }
}

macro_rules! delegate {
    ($this:expr, $method:ident($($argument:expr),*)) => {
        match $this.get_mut() {
            Self::Plain(inner) => Pin::new(inner).$method($($argument),*),
            Self::Tls(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

macro_rules! impl_read {
    ($type:ty) => {
        impl AsyncRead for $type {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                delegate!(self, poll_read(cx, buf))
            }
        }
    };
}

macro_rules! impl_write {
    ($type:ty) => {
        impl AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                delegate!(self, poll_write(cx, buf))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                delegate!(self, poll_write_vectored(cx, bufs))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                delegate!(self, poll_flush(cx))
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                delegate!(self, poll_shutdown(cx))
            }
        }
    };
}

impl_read!(Stream);
impl_read!(ReadHalf);
impl_write!(Stream);
impl_write!(WriteHalf);
