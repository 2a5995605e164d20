//! Limits the connections of a port that strangers can reach, without letting them close it.
//!
//! Refusing connections past a limit would hand the port to whoever fills it. So a new connection
//! always gets in, and evicts the oldest one of the address that has the most.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use evenkeel_host::Socket;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep};

/// How long an HTTP client may stay without being answered.
pub const MAX_HTTP_IDLE: Duration = Duration::from_secs(30);
/// The most that an HTTP client may send without being answered.
const MAX_HTTP_REQUEST_BYTES: usize = 32 * 1024;

/// A bounded set of connections.
#[derive(Debug)]
pub struct ConnectionLimit {
    max: usize,
    /// Oldest first. Dropping a sender evicts its connection.
    admitted: Mutex<VecDeque<(IpAddr, oneshot::Sender<Infallible>)>>,
}

impl ConnectionLimit {
    /// An empty set with room for `max`.
    pub fn new(max: usize) -> Self {
        Self { max, admitted: Mutex::default() }
    }

    /// Counts a new connection, and says whether another was evicted for it.
    pub fn admit(&self, address: IpAddr) -> (Admission, bool) {
        let (sender, receiver) = oneshot::channel();
        let mut admitted = self.admitted.lock();
        admitted.retain(|(_, sender)| !sender.is_closed());
        admitted.push_back((address, sender));
        let is_over = admitted.len() > self.max;
        if is_over {
            let counts = admitted.iter().counts_by(|(address, _)| *address);
            let most = counts.values().max();
            let oldest = admitted.iter().position(|(address, _)| counts.get(address) == most);
            admitted.remove(oldest.expect("some address has the most"));
        }
        (Admission(receiver), is_over)
    }
}

/// A connection counts against its [`ConnectionLimit`] until this is dropped.
#[derive(Debug)]
pub struct Admission(oneshot::Receiver<Infallible>);

impl Admission {
    /// Runs `work`, unless the connection is evicted first.
    pub async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        tokio::select! {
            biased;
            error = poll_fn(|cx| self.poll_evicted(cx)) => Err(error),
            done = work => Ok(done),
        }
    }

    /// Ready, from then on, once the connection is evicted.
    pub fn poll_evicted(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        if !self.0.is_terminated() {
            let Err(_dropped) = ready!(Pin::new(&mut self.0).poll(cx));
        }
        Poll::Ready(io::Error::other("its port is full, and a newer connection took its place"))
    }
}

/// A socket for an HTTP server. It fails once it is evicted, or has gone unanswered for too long or
/// for too many bytes.
#[derive(Debug)]
pub struct HttpSocket {
    socket: Socket,
    admission: Admission,
    max_idle: Duration,
    deadline: Pin<Box<Sleep>>,
    unanswered_bytes: usize,
}

impl HttpSocket {
    /// Only bytes that are written put off `max_idle`, so a request can't trickle in for ever.
    pub fn new(socket: impl Into<Socket>, admission: Admission, max_idle: Duration) -> Self {
        let deadline = Box::pin(sleep(max_idle));
        Self { socket: socket.into(), admission, max_idle, deadline, unanswered_bytes: 0 }
    }

    fn check(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if let Poll::Ready(error) = self.admission.poll_evicted(cx) {
            Err(error)
        } else if self.deadline.as_mut().poll(cx).is_ready() {
            Err(io::ErrorKind::TimedOut.into())
        } else if self.unanswered_bytes > MAX_HTTP_REQUEST_BYTES {
            Err(io::Error::new(io::ErrorKind::InvalidData, "the request is too large"))
        } else {
            Ok(())
        }
    }
}

impl AsyncRead for HttpSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check(cx)?;
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        self.unanswered_bytes += buf.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HttpSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check(cx)?;
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, buf))?;
        let deadline = Instant::now() + self.max_idle;
        self.deadline.as_mut().reset(deadline);
        self.unanswered_bytes = 0;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn evicted(admissions: &mut [Admission]) -> Vec<usize> {
        let cx = &mut Context::from_waker(Waker::noop());
        (0..admissions.len()).filter(|&it| admissions[it].poll_evicted(cx).is_ready()).collect()
    }

    #[test]
    fn a_crowd_from_one_address_evicts_only_itself() {
        let limit = ConnectionLimit::new(4);
        let admit = |host| limit.admit([10, 0, 0, host].into()).0;
        let mut admissions = Vec::from([1, 2, 2, 2, 2, 2, 3].map(admit));
        assert_eq!(evicted(&mut admissions), [1, 2, 3]);
        admissions.pop();
        admissions.push(admit(4));
        assert_eq!(evicted(&mut admissions), [1, 2, 3], "one that has ended frees its place");
    }

    #[test]
    fn among_equals_the_oldest_goes() {
        let limit = ConnectionLimit::new(2);
        let mut admissions = [3, 1, 2, 4].map(|host| limit.admit([10, 0, 0, host].into()).0);
        assert_eq!(evicted(&mut admissions), [0, 1]);
    }
}
