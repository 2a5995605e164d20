//! The control plane: this broker's copy of the metadata, its place in the cluster and, while it
//! leads Raft, the controller.
//!
//! It runs on two threads of its own, so that clients cannot starve it. One keeps Raft and the
//! connections going. On the other the controller decides, which may take long.

mod discovery;
mod disk;
mod driver;
mod format;
mod membership;
mod plane;
mod protocol;
mod session;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use evenkeel_disk::DataDir;
use evenkeel_host::Socket;
use evenkeel_metadata::{
    BrokerEpoch, BrokerId, Changes, ClusterState, FormatLevel, LogReport, PartitionId,
    Registration, Reply, Request, StaticConfig,
};
use evenkeel_peer::{Channel, PeerId, Peers};
use evenkeel_protocol::admission::Admission;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};

use self::plane::ControlPlane;
use self::protocol::{ControlRequest, ControlResponse};
use crate::raft::QuorumStatus;

/// What the control plane must know of how the broker was started.
pub struct ControlConfig {
    /// What this process registers as.
    pub registration: Registration,
    /// The internal addresses of the first brokers.
    pub first_peers: Vec<String>,
    pub static_config: StaticConfig,
}

/// A new state, and how it differs from the one before.
///
/// The first is the state that holds this process's registration, with [`Changes::everything`].
/// Older ones are history being replayed, and acting on them would be harmful. None comes once
/// another process has registered under this broker's id.
#[derive(Clone, Debug)]
pub struct Update {
    pub state: Arc<ClusterState>,
    pub changes: Changes,
}

/// Says how far this broker's logs reach, for elections.
pub trait LogReports: Send + Sync {
    /// Answers once the replicas reflect `at_least_version`. Unreadable ones are left out.
    fn report(
        self: Arc<Self>,
        at_least_version: u64,
        partitions: Vec<PartitionId>,
    ) -> BoxFuture<'static, Vec<(PartitionId, LogReport)>>;
}

/// No controller answered in time. The request may or may not have taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no controller answered in time; most of the voters must be up and reach each other")]
pub struct Unavailable;

/// The rest of the broker's handle on the control plane. It is cheap to clone.
#[derive(Clone)]
pub struct Control {
    plane: Arc<ControlPlane>,
}

impl Control {
    /// Opens the metadata in `dir`, and starts to find the cluster and register with it.
    pub async fn start(
        config: ControlConfig,
        dir: Arc<DataDir>,
        peers: Arc<Peers>,
        logs: Arc<dyn LogReports>,
    ) -> anyhow::Result<(Self, mpsc::UnboundedReceiver<Update>)> {
        let (updates, receiver) = mpsc::unbounded_channel();
        let plane = ControlPlane::launch(config, dir, peers, logs, updates).await?;
        Ok((Self { plane }, receiver))
    }

    /// The newest state applied here: never older than an [`Update`] that has been received.
    pub fn state(&self) -> Arc<ClusterState> {
        self.plane.state()
    }

    /// The finalized format level, also while a restarted broker has yet to replay the metadata.
    pub fn format_level(&self) -> FormatLevel {
        self.state().format_level().max(self.plane.dir.format_level())
    }

    /// Follows [`Control::state`].
    pub fn watch(&self) -> watch::Receiver<Arc<ClusterState>> {
        self.plane.state.subscribe()
    }

    /// Waits until this process's registration is applied here.
    pub async fn registered(&self) -> BrokerEpoch {
        self.plane.until(|state| self.plane.epoch_in(state)).await
    }

    /// This process's epoch, while it is registered.
    pub fn broker_epoch(&self) -> Option<BrokerEpoch> {
        self.plane.epoch_in(&self.state())
    }

    /// The broker last known to be the controller.
    pub fn controller(&self) -> Option<BrokerId> {
        self.plane.leader.borrow().map(|leader| leader.member.node)
    }

    /// Whether the controller answered the last heartbeat.
    pub fn is_in_touch(&self) -> bool {
        *self.plane.in_touch.borrow()
    }

    /// The term and the index of the last entry that this broker holds, committed or not.
    pub fn last_entry(&self) -> Option<(u64, u64)> {
        self.plane.node.last_entry()
    }

    /// The voters as of that entry: one set, or two during a change.
    pub fn quorums(&self) -> Vec<BTreeSet<PeerId>> {
        self.plane.node.membership().quorums
    }

    /// The state as of that entry, which a recovery would start from. [`Self::state`] may be far
    /// older in a broker that has had no controller since it started.
    pub async fn newest_state(&self) -> anyhow::Result<ClusterState> {
        self.plane.node.replay().await
    }

    /// Whether this broker acts as the controller, which it stops doing without a majority.
    pub fn is_in_control(&self) -> bool {
        self.plane.inbox.lock().is_some()
    }

    /// How many unclean elections this process has decided as the controller.
    pub fn unclean_elections(&self) -> u64 {
        self.plane.unclean_elections.load(Ordering::Relaxed)
    }

    /// How many of its decisions, unclean elections or not, may have lost committed records.
    pub fn possible_losses(&self) -> u64 {
        self.plane.possible_losses.load(Ordering::Relaxed)
    }

    /// Forwards to the controller, retrying through a failover only where that is safe. Returns
    /// after the result is applied here.
    pub async fn ask(&self, request: Request, timeout: Duration) -> Result<Reply, Unavailable> {
        let deadline = Instant::now() + timeout;
        let ControlResponse::Reply { reply, version } =
            self.call(ControlRequest::Ask(request), deadline).await?
        else {
            return Err(Unavailable);
        };
        // The outcome is known, and is worth more to the caller than a timeout.
        timeout_at(deadline, self.plane.reach(version)).await.ok();
        Ok(reply)
    }

    /// A state at least as new as the controller's was when this was called.
    pub async fn fresh_state(&self, timeout: Duration) -> Result<Arc<ClusterState>, Unavailable> {
        let deadline = Instant::now() + timeout;
        let ControlResponse::Version(version) =
            self.call(ControlRequest::Version, deadline).await?
        else {
            return Err(Unavailable);
        };
        timeout_at(deadline, self.plane.reach(version)).await.map_err(|_| Unavailable)
    }

    /// The voters and learners, as the controller sees them.
    pub async fn quorum(&self, timeout: Duration) -> Result<QuorumStatus, Unavailable> {
        match self.call(ControlRequest::Quorum, Instant::now() + timeout).await? {
            ControlResponse::Quorum(quorum) => Ok(quorum),
            _ => Err(Unavailable),
        }
    }

    /// Serves a Raft or Control connection, on the control plane's thread, until it ends.
    pub async fn serve(
        &self,
        channel: Channel,
        socket: Socket,
        admission: Admission,
    ) -> io::Result<()> {
        self.plane.runtime.spawn(self.plane.clone().serve(channel, socket, admission)).await?
    }

    /// Gives up every leadership that another broker can take, then that of the quorum. It
    /// takes under ten seconds, whatever happens.
    pub async fn hand_over(&self) {
        let plane = self.plane.clone();
        self.plane.runtime.spawn(async move { plane.hand_over().await }).await.ok();
    }

    /// Tells the controller that this broker serves nothing any more, and stops Raft.
    pub async fn stop(&self) {
        let plane = self.plane.clone();
        self.plane.runtime.spawn(async move { plane.stop().await }).await.ok();
    }

    /// Waits until the cluster refuses this broker, or Raft fails. The process must
    /// then exit.
    pub async fn failed(&self) -> anyhow::Error {
        let mut failure = self.plane.failure.subscribe();
        let reason = failure.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        anyhow::anyhow!(reason.expect("the plane holds the sender, so the wait ends in a reason"))
    }

    /// Runs on the plane's thread, which must own the connections.
    async fn call(
        &self,
        request: ControlRequest,
        deadline: Instant,
    ) -> Result<ControlResponse, Unavailable> {
        let plane = self.plane.clone();
        let call = async move { plane.call_controller(request, deadline).await };
        self.plane.runtime.spawn(call).await.unwrap_or(Err(Unavailable))
    }
}
