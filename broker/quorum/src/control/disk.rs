//! What the control plane does when this broker's disk is bad. None of it needs that disk.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_host::spawn_blocking;
use evenkeel_metadata::{BrokerEpoch, Changes, ClusterState, DiskFault, DiskReport, Request};
use tokio::time::{Instant, sleep, timeout};

use super::plane::ControlPlane;
use super::protocol::{ControlRequest, ControlResponse};

const INTERVAL: Duration = Duration::from_millis(200);
const ASK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a request for newer metadata is held. It is within the connection's limit on silence.
const LONGEST_POLL: Duration = Duration::from_secs(1);
/// Allows for the metadata of the largest cluster.
const COPY_TIMEOUT: Duration = Duration::from_secs(10);
/// No notification comes when Raft's log is stuck, or when the metadata still holds a disk fault of
/// the last process. So both are polled for.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

impl ControlPlane {
    /// Keeps a voter that can't write from leading Raft, or campaigning.
    pub async fn fit_raft_to_disk(&self) -> Infallible {
        let mut changes = self.dir.volume().watch();
        let (mut was_stalled, mut campaigns_from) = (false, Instant::now());
        loop {
            let health = changes.borrow_and_update().clone();
            // After a stall that all shared, the leader needs a moment to be heard again.
            if std::mem::replace(&mut was_stalled, health.stalled) {
                campaigns_from = Instant::now() + IDLE_INTERVAL;
            }
            let stalled = health.stalled || Instant::now() < campaigns_from;
            let muted = health.failure.is_some() || self.node.log_is_stuck();
            if self.node.set_disk(stalled, muted) {
                if muted {
                    self.in_touch.send_replace(false);
                } else if let Some(leader) = self.node.leadership() {
                    self.note_leader(leader);
                }
                self.leader.send_modify(|_| ());
            }
            timeout(IDLE_INTERVAL, changes.changed()).await.ok();
        }
    }

    /// Tells the controller of the disk, for as long as either of them has a doubt.
    pub async fn report_disk(&self, broker_epoch: BrokerEpoch) -> Infallible {
        let (broker, mut changes) = (self.me.node, self.dir.volume().watch());
        // Until then a fault of the last process could be taken back before it is seen again.
        sleep(IDLE_INTERVAL).await;
        loop {
            let (report, state) = (changes.borrow_and_update().report(), self.state());
            let is_news = report != DiskReport::Sound || state.disk_fault(broker).is_some();
            let is_due = is_news && state.format_level() >= 2;
            if is_due {
                let request = Request::Disk { broker, broker_epoch, report };
                self.ask(request, ASK_TIMEOUT).await;
            }
            timeout(if is_due { INTERVAL } else { IDLE_INTERVAL }, changes.changed()).await.ok();
        }
    }

    /// Takes the metadata straight from the controller while Raft can't store it here. The broker
    /// would otherwise go on telling clients that it leads.
    pub async fn copy_state_while_unusable(&self) -> Infallible {
        let mut changes = self.dir.volume().watch();
        loop {
            let report = changes.borrow_and_update().report();
            let is_unusable =
                report == DiskReport::Bad(DiskFault::Unusable) || self.node.log_is_stuck();
            if is_unusable && self.state().format_level() >= 2 {
                if let Some(state) = self.ask_for_state().await {
                    (self.publish.lock())(&state, Changes::everything());
                }
                sleep(INTERVAL).await;
            } else {
                timeout(IDLE_INTERVAL, changes.changed()).await.ok();
            }
        }
    }

    async fn ask_for_state(&self) -> Option<ClusterState> {
        let request = ControlRequest::State { newer_than: self.state().version() };
        match self.call_controller(request, Instant::now() + COPY_TIMEOUT).await {
            Ok(ControlResponse::State(Some(bytes))) => {
                spawn_blocking(move || ClusterState::decode(&bytes).ok()).await.ok()?
            }
            _ => None,
        }
    }

    /// The committed state, encoded, if it is or soon becomes newer than that version.
    pub async fn encoded_state(&self, newer_than: u64) -> Option<Bytes> {
        let state = timeout(LONGEST_POLL, self.reach(newer_than + 1)).await.ok()?;
        spawn_blocking(move || state.encode().into()).await.ok()
    }
}
