//! A broker's machine, and what can happen to it.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use evenkeel_broker::Settings;
use evenkeel_disk::Volume;
use evenkeel_sim_disk::MemoryDisk;
use futures::FutureExt;
use futures::channel::mpsc::{self, UnboundedSender};
use tokio::task::JoinHandle;

use crate::process::{Hardware, Process};
use crate::trace;

/// The data directory is the whole disk.
pub const DATA_DIR: &str = "/";
pub const DISK_BYTES: u64 = 256 << 20;
/// The most that a sound disk takes to sync.
pub const SYNC_MS: u64 = 2;
/// Few, so that logs must open their files again.
const OPEN_FILES: usize = 32;

pub struct Machine {
    pub hardware: Rc<Hardware>,
    pub disk: MemoryDisk,
    /// For its next start.
    pub settings: Settings,
    running: Option<Running>,
    /// Whether its process may end with an error, as when its disk has failed it.
    pub may_fail: bool,
}

struct Running {
    process: Process,
    broker: JoinHandle<anyhow::Result<()>>,
    signals: UnboundedSender<()>,
    is_paused: bool,
    is_stopping: bool,
}

impl Machine {
    pub fn new(hardware: Hardware, settings: Settings) -> Self {
        let disk = MemoryDisk::new();
        disk.set_capacity(Some(DISK_BYTES));
        Self { hardware: Rc::new(hardware), disk, settings, running: None, may_fail: false }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Whether it runs, and has not been told to stop.
    pub fn is_serving(&self) -> bool {
        self.running.as_ref().is_some_and(|running| !running.is_stopping)
    }

    /// Turns it on and starts the broker that ships, unless one runs.
    pub fn start(&mut self, now_ms: u64) {
        if self.is_running() {
            return;
        }
        self.note("starts");
        self.hardware.network.lock().set_power(self.hardware.id, true);
        let (signals, received) = mpsc::unbounded();
        let (settings, disk) = (self.settings.clone(), Arc::new(self.disk.clone()));
        let process = Process::new(self.hardware.clone(), now_ms);
        let broker = process.spawn(async move {
            let volume = Volume::new(disk, Path::new(DATA_DIR), OPEN_FILES)?;
            evenkeel_broker::serve(settings, volume, received).await
        });
        self.running =
            Some(Running { process, broker, signals, is_paused: false, is_stopping: false });
    }

    pub fn step(&mut self, from_ms: u64, to_ms: u64) {
        let Some(running) = self.running.as_mut().filter(|running| !running.is_paused) else {
            return;
        };
        running.process.step(from_ms, to_ms);
        if !running.broker.is_finished() {
            return;
        }
        match (&mut running.broker).now_or_never() {
            Some(Ok(Ok(()))) => self.note("has stopped"),
            Some(Ok(Err(error))) if self.may_fail => self.note(&format!("has failed: {error:#}")),
            ended => panic!("broker {} ended by itself: {ended:?}", self.hardware.id),
        }
        self.end_process();
    }

    /// SIGTERM.
    pub fn stop(&mut self) {
        self.note("is told to stop");
        if let Some(running) = &mut self.running {
            running.is_stopping = true;
            running.signals.unbounded_send(()).ok();
        }
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.note("is killed");
        self.end_process();
    }

    /// SIGSTOP, or SIGCONT.
    pub fn set_paused(&mut self, is_paused: bool) {
        if let Some(running) = self.running.as_mut().filter(|it| it.is_paused != is_paused) {
            running.is_paused = is_paused;
            self.note(if is_paused { "is paused" } else { "goes on" });
        }
    }

    /// What was not synced is lost or torn. The disk works again afterwards.
    pub fn cut_power(&mut self) {
        self.note("loses power");
        self.hardware.network.lock().set_power(self.hardware.id, false);
        self.end_process();
        self.disk.power_cut(rand::random());
        self.disk.heal();
        self.set_sync_ms(Some(SYNC_MS));
    }

    /// Kills the broker, and puts `copy` in the place of its disk.
    pub fn replace_disk(&mut self, copy: &MemoryDisk) {
        self.note("gets another disk");
        self.end_process();
        self.disk.restore(copy);
    }

    /// The most that a sync takes from now on; with `None`, none returns.
    pub fn set_sync_ms(&self, sync_ms: Option<u64>) {
        self.hardware.sync_ms.send_replace(sync_ms);
    }

    /// Ends every fault of its disk and its clock, and any pause.
    pub fn repair(&mut self) {
        self.set_paused(false);
        self.set_sync_ms(Some(SYNC_MS));
        self.disk.heal();
        self.disk.fill(None);
        self.hardware.skew_ms.set(0);
    }

    fn end_process(&mut self) {
        if let Some(Running { process, broker, .. }) = self.running.take() {
            drop(broker);
            self.disk.detached(|| process.kill());
            self.hardware.network.lock().end_process(self.hardware.id);
        }
    }

    fn note(&self, what: &str) {
        trace::note(format_args!("broker {} {what}", self.hardware.id));
    }
}
