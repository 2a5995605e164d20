//! Threads, and work that may block one. In a simulation each is a task.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::task::JoinHandle;

use crate::simulation::{Delay, simulated};

/// Runs `work` on a thread of its own, which has timers and no sockets. It may block that thread.
pub fn spawn_thread(name: &str, work: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
    spawn_runtime(Builder::new_current_thread().enable_time(), name, work)
}

/// Like [`spawn_thread`], with sockets too.
pub fn spawn_network_thread(
    name: &str,
    work: impl AsyncFnOnce() + Send + 'static,
) -> io::Result<()> {
    spawn_runtime(Builder::new_current_thread().enable_all(), name, work)
}

fn spawn_runtime(
    builder: &mut Builder,
    name: &str,
    work: impl AsyncFnOnce() + Send + 'static,
) -> io::Result<()> {
    if simulated(|_| ()).is_some() {
        tokio::task::spawn_local(async move { work().await });
        return Ok(());
    }
    let runtime = builder.thread_name(name).build()?;
    std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(work())).map(drop)
}

/// Runs `work` on one of the current runtime's threads for blocking.
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    match simulated(|host| [Delay::Thread; 2].map(|delay| host.delay(delay))) {
        None => tokio::task::spawn_blocking(work),
        Some([there, back]) => tokio::spawn(async move {
            there.await;
            let result = work();
            back.await;
            result
        }),
    }
}

/// Runs `work` here. On a worker of a shared runtime, the worker's other tasks move away first.
pub fn block_in_place<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Marks where the caller is about to block on a sync, or just has. A simulated disk answers at
/// once, so its time passes here, while other tasks run. On a real machine this does nothing.
pub async fn wait_for_disk() {
    if let Some(delay) = simulated(|host| host.delay(Delay::Disk)) {
        delay.await;
    }
}

/// Threads that are kept apart from a runtime's. They start as they are needed.
#[derive(Debug)]
pub struct ThreadPool(Option<Runtime>);

impl ThreadPool {
    pub fn new(name: &str, most_threads: usize) -> io::Result<Self> {
        if simulated(|_| ()).is_some() {
            return Ok(Self(None));
        }
        let mut builder = Builder::new_current_thread();
        Ok(Self(Some(builder.max_blocking_threads(most_threads).thread_name(name).build()?)))
    }

    /// Gives `work` a thread until it ends. It has no timers and no sockets.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        match &self.0 {
            Some(threads) => drop(threads.spawn_blocking(|| futures::executor::block_on(work))),
            None => drop(tokio::spawn(work)),
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // A thread may be in a call that never returns.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
