//! A simulated process: a runtime of its own, whose clock moves only when the world steps it.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use evenkeel_host::{Accepted, Delay, SimulatedHost, SimulatedSocket, simulate};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::task::{JoinHandle, LocalSet, yield_now};
use tokio::time::{Instant, advance, sleep, sleep_until};

use crate::network::{self, HostId, SharedNetwork};
use crate::trace;

/// The true time at which every run begins.
pub const START_UNIX_MS: i64 = 1_800_000_000_000;
/// How long a dial waits for an answer before it tries again.
const REDIAL: Duration = Duration::from_secs(1);

/// What outlasts a process, besides its disk's contents.
pub struct Hardware {
    pub id: HostId,
    pub network: SharedNetwork,
    /// How far its wall clock is from the true time.
    pub skew_ms: Cell<i64>,
    /// The most that a sync takes; `None` while the disk hangs.
    pub sync_ms: watch::Sender<Option<u64>>,
}

pub struct Process {
    host: Rc<Host>,
    tasks: LocalSet,
    runtime: Runtime,
}

struct Host {
    hardware: Rc<Hardware>,
    started: Instant,
    started_ms: u64,
}

impl Process {
    pub fn new(hardware: Rc<Hardware>, now_ms: u64) -> Self {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.expect("a runtime with only a clock needs nothing from the system");
        let started = runtime.block_on(async { Instant::now() });
        let host = Rc::new(Host { hardware, started, started_ms: now_ms });
        Self { host, tasks: LocalSet::new(), runtime }
    }

    pub fn spawn<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        self.tasks.spawn_local(task)
    }

    /// Runs it from `from_ms` to `to_ms`. If it was not run until `from_ms`, its clock jumps there,
    /// as after SIGSTOP.
    pub fn step(&self, from_ms: u64, to_ms: u64) {
        let Host { hardware, started, started_ms } = &*self.host;
        let at = |ms: u64| *started + Duration::from_millis(ms - started_ms);
        trace::locate(to_ms, Some(hardware.id));
        let step = async {
            if Instant::now() < at(from_ms) {
                advance(at(from_ms) - Instant::now()).await;
            }
            sleep_until(at(to_ms)).await;
        };
        simulate(self.host.clone(), || self.tasks.block_on(&self.runtime, step));
        trace::locate(to_ms, None);
    }

    /// Drops every task where it stands.
    pub fn kill(self) {
        let Self { host, tasks, runtime } = self;
        simulate(host, || {
            let entered = runtime.enter();
            drop(tasks);
            drop(entered);
            drop(runtime);
        });
    }
}

fn parse(address: &str) -> io::Result<SocketAddr> {
    address.parse().map_err(|_| ErrorKind::InvalidInput.into())
}

impl SimulatedHost for Host {
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn SimulatedSocket>>> {
        let (network, from, to) = (self.hardware.network.clone(), self.hardware.id, parse(address));
        let connect = async move {
            let (to, round_trip_ms) = (to?, 2 * network.lock().latency());
            sleep(Duration::from_millis(round_trip_ms)).await;
            loop {
                match network::dial(&network, from, to) {
                    Some(socket) => return Ok(Box::new(socket?) as Box<dyn SimulatedSocket>),
                    None => sleep(REDIAL).await,
                }
            }
        };
        connect.boxed()
    }

    fn listen(&self, address: &str) -> io::Result<UnboundedReceiver<Accepted>> {
        Ok(self.hardware.network.lock().listen(self.hardware.id, parse(address)?))
    }

    fn started(&self) -> Instant {
        self.started
    }

    fn unix_ms(&self) -> i64 {
        let true_ms = self.started_ms + self.started.elapsed().as_millis() as u64;
        START_UNIX_MS + true_ms as i64 + self.hardware.skew_ms.get()
    }

    fn delay(&self, delay: Delay) -> BoxFuture<'static, ()> {
        let mut sync_ms = self.hardware.sync_ms.subscribe();
        let delay = async move {
            let most_ms = match delay {
                Delay::Thread => 1,
                Delay::Disk => {
                    sync_ms.wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or(0)
                }
            };
            match rand::random_range(0..=most_ms) {
                0 => yield_now().await,
                ms => sleep(Duration::from_millis(ms)).await,
            }
        };
        delay.boxed()
    }
}
