//! Ends clients' connections when the disk hangs. Their tasks may be stuck in a call to it, and
//! their clients would wait out a whole request timeout before they looked for another leader.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use evenkeel_protocol::{ReadHalf, Stream, WriteHalf};
use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown};

/// Numbers rather than duplicates, which would double the descriptors that clients take.
static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// The writing half of a connection that [`hang_up_on_clients`] can end.
pub(super) struct Writer {
    socket: Option<RawFd>,
    /// It keeps the socket open, so it must not be replaced.
    pub half: WriteHalf,
}

pub(super) fn split(stream: Stream) -> (ReadHalf, Writer) {
    let socket = stream.socket().tcp().map(AsRawFd::as_raw_fd);
    let (reader, half) = stream.into_split();
    SOCKETS.lock().extend(socket);
    (reader, Writer { socket, half })
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            SOCKETS.lock().remove(socket);
        }
    }
}

/// Ends every connection that speaks Kafka's protocol. It needs no runtime.
#[allow(unsafe_code, reason = "the task that owns a socket may be stuck")]
pub fn hang_up_on_clients() {
    for &socket in SOCKETS.lock().iter() {
        // SAFETY: a `Writer` unlists its socket, under the lock held here, before that closes.
        let _ = shutdown(unsafe { BorrowedFd::borrow_raw(socket) }, Shutdown::Both);
    }
}
