//! Watches a volume, on threads that nothing else can hold up.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_host::spawn_thread;
use evenkeel_log::disk::{Disk, File};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::Volume;
use crate::health::{Health, HealthCheck, Room, SAMPLE_INTERVAL, Sample};

const PROBE_FILE: &str = ".probe";
/// An idle broker must know of a bad disk before it is asked to lead.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

impl Volume {
    /// Keeps [`Volume::health`] current from now on. `on_hang` is called as each hang is found.
    pub fn monitor(self: &Arc<Self>, on_hang: fn()) -> io::Result<()> {
        // The probe measures the room, since even asking for the free space may hang.
        let (room, last_room) = watch::channel(Room::default());
        let (probing, checking) = (self.clone(), self.clone());
        spawn_thread("disk-probe", async move || probing.probe_forever(room).await)?;
        spawn_thread("disk-health", async move || checking.check_forever(last_room, on_hang).await)
    }

    async fn probe_forever(&self, room: watch::Sender<Room>) {
        // Kept open, so that it is on the file system of the logs even if another is mounted there.
        let mut probe: Option<Arc<dyn File>> = None;
        loop {
            if let Ok((_, measured)) = self.measure() {
                room.send_replace(measured);
            }
            // The volume notes the errors, as it does those of any other call.
            probe = probe.or_else(|| self.create(&self.dir().join(PROBE_FILE)).ok());
            if let Some(file) = &probe {
                let write = || file.write_at(&mut [IoSlice::new(b"\n")], 0);
                let _ = self.sync_here(|| write().and_then(|()| file.sync())).await;
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    async fn check_forever(&self, room: watch::Receiver<Room>, on_hang: fn()) {
        let mut check = HealthCheck::default();
        loop {
            sleep(SAMPLE_INTERVAL).await;
            let (error, ran_out) = self.activity.take_errors();
            let (calls, room) = (self.activity.calls(), *room.borrow());
            let (old, new) = (self.health(), check.handle(Sample { calls, error, ran_out, room }));
            if new != old {
                self.set_health(new.clone());
                if new.is_hung() && !old.is_hung() {
                    on_hang();
                }
                // Last, since the log may be on this disk too.
                self.log_change(&old, &new);
            }
        }
    }

    fn log_change(&self, old: &Health, new: &Health) {
        let data_dir = self.dir().display();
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
