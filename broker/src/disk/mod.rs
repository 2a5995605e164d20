//! Watches the data directory's disk, on threads that nothing else can hold up.

mod verdict;

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{Builder, sleep};
use std::time::Duration;

use evenkeel_log::disk::{File, Space};
use evenkeel_log::{Disk, OsDisk};
use parking_lot::Mutex;
use tokio::sync::watch;

use verdict::{Health, Judge, LOOK_INTERVAL, Look, Room};

const PROBE_FILE: &str = ".probe";
/// An idle broker must know of a bad disk before it is asked to lead.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// The disk of one data directory, and what is thought of it.
pub struct DiskMonitor {
    disk: Arc<OsDisk>,
    dir: PathBuf,
    /// As of the last probe, since even asking for the free space may hang.
    room: Mutex<Room>,
    health: watch::Sender<Health>,
}

impl DiskMonitor {
    /// Starts to watch, for as long as the process runs. `on_hang` is called as each hang is found.
    pub fn start(disk: Arc<OsDisk>, dir: &Path, on_hang: fn()) -> io::Result<Arc<Self>> {
        let (room, health) = Default::default();
        let monitor = Arc::new(Self { disk, dir: dir.into(), room, health });
        let (probing, judging) = (monitor.clone(), monitor.clone());
        Builder::new().name("disk-probe".into()).spawn(move || probing.probe_forever())?;
        Builder::new().name("disk-health".into()).spawn(move || judging.judge_forever(on_hang))?;
        Ok(monitor)
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    pub fn watch(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Whether any call to the disk, and any lock that is held across one, may never return.
    pub fn is_hung(&self) -> bool {
        self.health.borrow().is_hung()
    }

    /// The file system's size and free space, and whether it is full, as of now if it can be asked.
    pub fn space(&self) -> Option<(Space, bool)> {
        let health = Some(self.health()).filter(|health| health.failure.is_none())?;
        let (space, room) = self.measure().ok()?;
        Some((space, room.is_full() || health.room == Room::Exhausted))
    }

    fn measure(&self) -> io::Result<(Space, Room)> {
        let space = self.disk.space(&self.dir)?;
        Ok((space, Room::of(space, self.disk.reserve(space))))
    }

    fn probe_forever(&self) {
        // Kept open, so that it is on the file system of the logs even if another is mounted there.
        let mut probe: Option<Arc<dyn File>> = None;
        loop {
            if let Ok((_, room)) = self.measure() {
                *self.room.lock() = room;
            }
            // The disk notes the errors, as it does those of any other call.
            probe = probe.or_else(|| self.disk.create(&self.dir.join(PROBE_FILE)).ok());
            if let Some(file) = &probe {
                let _ = file.write_at(&mut [IoSlice::new(b"\n")], 0).and_then(|()| file.sync());
            }
            sleep(PROBE_INTERVAL);
        }
    }

    fn judge_forever(&self, on_hang: fn()) {
        let (mut judge, activity) = (Judge::default(), self.disk.activity());
        loop {
            sleep(LOOK_INTERVAL);
            let (error, ran_out) = activity.take_errors();
            let room = *self.room.lock();
            let new = judge.look(Look { calls: activity.calls(), error, ran_out, room });
            let old = self.health();
            if new != old {
                activity.refuse_records(new.failure.is_some());
                self.health.send_replace(new.clone());
                if self.is_hung() && old.failure != new.failure {
                    on_hang();
                }
                // Last, since the log may be on this disk too.
                self.log_change(&old, &new);
            }
        }
    }

    fn log_change(&self, old: &Health, new: &Health) {
        let data_dir = self.dir.display();
        match (&old.failure, &new.failure) {
            (None, Some(failure)) => tracing::error!(
                %data_dir,
                "the disk has failed, so this broker gives up the partitions that another can \
                 serve: {failure}"
            ),
            (Some(_), None) => tracing::info!(%data_dir, "the disk works again"),
            _ => {}
        }
        match (old.room.is_full(), new.room.is_full()) {
            (false, true) => tracing::error!(
                %data_dir,
                "the disk is full, down to disk.reserve.bytes, so writes are refused: \
                 delete records or a topic, shorten retention, or grow the disk"
            ),
            (true, false) => tracing::info!(%data_dir, "the disk has room again"),
            _ => {}
        }
    }
}
