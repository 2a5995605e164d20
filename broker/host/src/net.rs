//! TCP connections.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::simulation::{Accepted, SimulatedSocket, simulated};

/// A connection, dialled or accepted.
#[derive(Debug)]
pub enum Socket {
    Tcp(TcpStream),
    Simulated(Box<dyn SimulatedSocket>),
}

impl From<TcpStream> for Socket {
    fn from(socket: TcpStream) -> Self {
        Self::Tcp(socket)
    }
}

/// Dials `host:port`. It fails with `ConnectionRefused` only if every address of the host refused,
/// which shows that the host is up and the process is not.
pub async fn connect(address: &str) -> io::Result<Socket> {
    if let Some(connecting) = simulated(|host| host.connect(address)) {
        return connecting.await.map(Socket::Simulated);
    }
    let mut failure = None;
    for resolved in tokio::net::lookup_host(address).await? {
        match TcpStream::connect(resolved).await {
            Ok(socket) => return Ok(socket.into()),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                failure.get_or_insert(error);
            }
            // This machine lacks the address family, which says nothing about the other one.
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable && resolved.is_ipv6() => {}
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other(format!("{address} has no usable address"))))
}

impl Socket {
    /// The operating system's socket, for its options and its descriptor.
    pub fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Simulated(_) => None,
        }
    }

    /// Turns Nagle's algorithm off.
    pub fn set_nodelay(&self) -> io::Result<()> {
        self.tcp().map_or(Ok(()), |socket| socket.set_nodelay(true))
    }

    /// Waits for the next byte, and leaves it unread.
    pub async fn peek(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        let next = match self {
            Self::Tcp(socket) => (socket.peek(&mut byte).await? > 0).then_some(byte[0]),
            Self::Simulated(socket) => poll_fn(|cx| socket.poll_peek(cx)).await?,
        };
        next.ok_or(ErrorKind::UnexpectedEof.into())
    }

    /// Has the current runtime drive it, in place of the one that accepted it.
    pub fn move_here(self) -> io::Result<Self> {
        match self {
            Self::Tcp(socket) => TcpStream::from_std(socket.into_std()?).map(Self::Tcp),
            simulated => Ok(simulated),
        }
    }
}

/// A listening socket.
#[derive(Debug)]
pub enum ListenSocket {
    Tcp(TcpListener),
    Simulated(UnboundedReceiver<Accepted>),
}

impl ListenSocket {
    /// Listens on `host:port`.
    pub async fn bind(address: &str) -> io::Result<Self> {
        match simulated(|host| host.listen(address)) {
            Some(accepted) => accepted.map(Self::Simulated),
            None => TcpListener::bind(address).await.map(Self::Tcp),
        }
    }

    /// The address that it is bound to. A simulated one has a name instead.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr(),
            Self::Simulated(_) => Err(ErrorKind::Unsupported.into()),
        }
    }

    /// The next connection, and where it came from.
    pub async fn accept(&mut self) -> io::Result<(Socket, SocketAddr)> {
        match self {
            Self::Tcp(listener) => listener.accept().await.map(|(it, from)| (it.into(), from)),
            Self::Simulated(accepted) => {
                let (socket, from) = accepted.recv().await.ok_or(ErrorKind::NotConnected)?;
                Ok((Socket::Simulated(socket), from))
            }
        }
    }
}

/// Implements `AsyncRead` for an enum whose two variants each hold a reader.
#[macro_export]
macro_rules! delegate_read {
    ($type:ty: $one:ident | $other:ident) => {
        impl AsyncRead for $type {
            $crate::delegate!($one | $other, poll_read(buf: &mut ReadBuf<'_>) -> ());
        }
    };
}

/// Implements `AsyncWrite` for an enum whose two variants each hold a writer.
#[macro_export]
macro_rules! delegate_write {
    ($type:ty: $one:ident | $other:ident) => {
        impl AsyncWrite for $type {
            $crate::delegate!($one | $other, poll_write(buf: &[u8]) -> usize);
            $crate::delegate!($one | $other, poll_write_vectored(bufs: &[IoSlice<'_>]) -> usize);
            $crate::delegate!($one | $other, poll_flush() -> ());
            $crate::delegate!($one | $other, poll_shutdown() -> ());

            fn is_write_vectored(&self) -> bool {
                true
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! delegate {
    ($one:ident | $other:ident, $method:ident($($name:ident: $type:ty)?) -> $output:ty) => {
        fn $method(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            $($name: $type)?
        ) -> Poll<io::Result<$output>> {
            match self.get_mut() {
                Self::$one(inner) => Pin::new(inner).$method(cx, $($name)?),
                Self::$other(inner) => Pin::new(inner).$method(cx, $($name)?),
            }
        }
    };
}

delegate_read!(Socket: Tcp | Simulated);
delegate_write!(Socket: Tcp | Simulated);
