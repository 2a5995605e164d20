//! What a simulation puts in the operating system's place.

use std::cell::RefCell;
use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

thread_local! {
    static HOST: RefCell<Option<Rc<dyn SimulatedHost>>> = const { RefCell::new(None) };
}

/// One simulated process. Its threads are tasks on one runtime, inside a `LocalSet`.
pub trait SimulatedHost {
    /// Dials `host:port`.
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn SimulatedSocket>>>;
    /// Accepts connections to `host:port`, until the receiver is dropped.
    fn listen(&self, address: &str) -> io::Result<UnboundedReceiver<Accepted>>;
    /// When the process started, by its runtime's clock.
    fn started(&self) -> Instant;
    /// The wall clock, which may step either way.
    fn unix_ms(&self) -> i64;
    /// Passes the time that something would have taken.
    fn delay(&self, delay: Delay) -> BoxFuture<'static, ()>;
}

/// One end of a simulated connection.
pub trait SimulatedSocket: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin {
    /// The next byte, which stays unread; `None` at the end of the stream.
    fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<u8>>>;
}

/// A new connection, and where it came from.
pub type Accepted = (Box<dyn SimulatedSocket>, SocketAddr);

/// What takes time on a real machine, and none in a simulation unless it is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// Handing work to another thread, or its result back.
    Thread,
    /// A sync, which lasts for as long as the disk hangs.
    Disk,
}

/// Runs `step` as a part of the process `host`.
pub fn simulate<T>(host: Rc<dyn SimulatedHost>, step: impl FnOnce() -> T) -> T {
    let outer = HOST.replace(Some(host));
    let result = step();
    HOST.set(outer);
    result
}

/// Asks the simulated host. `None` on a real machine.
pub(crate) fn simulated<T>(ask: impl FnOnce(&dyn SimulatedHost) -> T) -> Option<T> {
    HOST.with_borrow(|host| host.as_deref().map(ask))
}
