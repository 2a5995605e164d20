//! A TCP connection, with or without TLS.

use std::io::{self, IoSlice};
#[cfg(target_os = "linux")]
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use evenkeel_host::{Socket, delegate_read, delegate_write};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::tcp;
use tokio_rustls::TlsStream;

use crate::tls::ClientCertificate;

/// A connection, dialled or accepted. Flush after writing: TLS buffers.
#[derive(Debug)]
pub enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

/// The reading side of a [`Stream`].
#[derive(Debug)]
pub enum ReadHalf {
    Direct(tcp::OwnedReadHalf),
    /// Its bytes pass through buffers of this process, as under TLS.
    Buffered(tokio::io::ReadHalf<Stream>),
}

/// The writing side of a [`Stream`]. Its own methods leave nothing unflushed; none is cancel-safe.
#[derive(Debug)]
pub enum WriteHalf {
    Direct(tcp::OwnedWriteHalf),
    Buffered(tokio::io::WriteHalf<Stream>),
}

impl Stream {
    /// Wraps a socket without TLS, and turns Nagle's algorithm off.
    pub fn plain(socket: impl Into<Socket>) -> io::Result<Self> {
        let socket = socket.into();
        socket.set_nodelay()?;
        Ok(Self::Plain(socket))
    }

    /// Whether the connection is encrypted.
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The certificate that the other side proved to be its own, if it showed one.
    pub fn client_certificate(&self) -> Option<ClientCertificate> {
        let Self::Tls(tls) = self else { return None };
        ClientCertificate::read(tls.get_ref().1.peer_certificates()?.first()?)
    }

    /// The socket underneath, for its options.
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls.get_ref().0,
        }
    }

    /// A value that only the two ends of this TLS session have (RFC 5705); zeros without TLS.
    pub fn channel_binding(&self, label: &[u8]) -> Result<[u8; 32], rustls::Error> {
        let Self::Tls(tls) = self else { return Ok([0; 32]) };
        match &**tls {
            TlsStream::Client(tls) => tls.get_ref().1.export_keying_material([0; 32], label, None),
            TlsStream::Server(tls) => tls.get_ref().1.export_keying_material([0; 32], label, None),
        }
    }

    /// Splits into halves for separate tasks. Only buffered ones share a lock.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        if let Self::Plain(Socket::Tcp(socket)) = self {
            let (read, write) = socket.into_split();
            return (ReadHalf::Direct(read), WriteHalf::Direct(write));
        }
        let (read, write) = tokio::io::split(self);
        (ReadHalf::Buffered(read), WriteHalf::Buffered(write))
    }
}

impl WriteHalf {
    /// Sends `header` so that it may share a packet with what follows (`MSG_MORE`).
    ///
    /// The kernel holds it back for up to 200 ms, so at least one more byte must follow at once.
    pub async fn write_more(&mut self, header: &[u8]) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Self::Direct(half) = self {
            return linux::send_more(half.as_ref(), header).await;
        }
        self.write_all(header).await?;
        self.flush().await
    }

    /// Sends `len` bytes of `file` from `position` by `sendfile`. Returns `false`, having sent
    /// nothing, if this connection needs them copied through memory.
    ///
    /// Fails with `UnexpectedEof` if the file is shorter. Pages that aren't cached are read on
    /// the calling thread.
    #[cfg(target_os = "linux")]
    pub async fn send_file(
        &mut self,
        file: BorrowedFd<'_>,
        position: u64,
        len: usize,
    ) -> io::Result<bool> {
        if let Self::Direct(half) = self {
            return linux::send_file(half.as_ref(), file, position, len).await.map(|()| true);
        }
        Ok(false)
    }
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
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                sent => len -= sent,
            }
        }
        Ok(())
    }
}

delegate_read!(Stream: Plain | Tls);
delegate_write!(Stream: Plain | Tls);
delegate_read!(ReadHalf: Direct | Buffered);
delegate_write!(WriteHalf: Direct | Buffered);
