//! A broker as a process of the operating system: its runtime, limits, signals and files.

use std::path::Path;
use std::sync::Arc;
use std::task::Poll;

use evenkeel_disk::{DataDir, Volume};
use evenkeel_log::OsDisk;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::memory::{LIMITS, release_free_memory_forever, tune_allocator};
use crate::server::serve;
use crate::settings::Settings;

/// More open segment files than this gain nothing.
const MOST_OPEN_LOG_FILES: u64 = 16_384;

/// Runs a broker until SIGTERM or SIGINT, or until it can't go on.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    tune_allocator();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = LIMITS.threads() {
        runtime.worker_threads(threads);
    }
    let runtime = runtime.enable_all().thread_name("broker").build()?;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let signals = futures::stream::poll_fn(|cx| match terminate.poll_recv(cx) {
            Poll::Pending => interrupt.poll_recv(cx),
            received => received,
        });
        let volume = Volume::new(Arc::new(OsDisk), &settings.data_dir, descriptors_for_logs())?;
        tokio::spawn(release_free_memory_forever());
        serve(settings, volume, signals).await
    });
    // What still runs, such as removing a deleted log, is safe to cut off.
    runtime.shutdown_background();
    result
}

/// Reports how new a stopped broker's metadata is and, with `confirm`, makes it the only voter.
pub fn recover_quorum(data_dir: &Path, confirm: bool) -> anyhow::Result<String> {
    let dir = DataDir::open_stopped(Volume::new(Arc::new(OsDisk), data_dir, 1)?)?;
    evenkeel_quorum::recover_quorum(&dir, confirm)
}

/// Raises the limit on open files as far as allowed, and leaves most of it to connections.
fn descriptors_for_logs() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (allowed / 3).clamp(16, MOST_OPEN_LOG_FILES) as usize
}
