//! What the control plane's tasks share, and the threads that they run on.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, anyhow, ensure};
use evenkeel_disk::DataDir;
use evenkeel_host::{spawn_network_thread, spawn_thread};
use evenkeel_metadata::{BrokerEpoch, BrokerInfo, Changes, ClusterState};
use evenkeel_peer::{Links, PeerId, Peers};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::driver::ControllerEvent;
use super::protocol::ControlRequest;
use super::{ControlConfig, LogReports, Update};
use crate::raft::{Leader, Publish, RaftNode};

pub struct ControlPlane {
    pub config: ControlConfig,
    pub dir: Arc<DataDir>,
    pub logs: Arc<dyn LogReports>,
    pub me: PeerId,
    /// Raft's thread, where every connection lives.
    pub runtime: Handle,
    pub node: Arc<RaftNode>,
    pub peers: Arc<Peers>,
    pub links: Links<ControlRequest>,
    pub state: watch::Sender<Arc<ClusterState>>,
    /// Takes the states that Raft applies, and those that are copied while it can't.
    pub publish: Arc<Mutex<Publish>>,
    /// The controller: known from Raft or, until that reaches this broker, from asking around.
    pub leader: watch::Sender<Option<Leader>>,
    /// Whether the controller answered the last heartbeat.
    pub in_touch: watch::Sender<bool>,
    /// Reaches the controller while this broker is it.
    pub inbox: Mutex<Option<mpsc::UnboundedSender<ControllerEvent>>>,
    pub unclean_elections: AtomicU64,
    pub possible_losses: AtomicU64,
    pub failure: watch::Sender<Option<String>>,
    /// Ends the heartbeats.
    pub leaving: CancellationToken,
    /// Ends both threads.
    pub stopped: CancellationToken,
}

impl ControlPlane {
    /// Starts both threads. Returns once the metadata files have been read.
    pub async fn launch(
        config: ControlConfig,
        dir: Arc<DataDir>,
        peers: Arc<Peers>,
        logs: Arc<dyn LogReports>,
        updates: mpsc::UnboundedSender<Update>,
    ) -> anyhow::Result<Arc<Self>> {
        let (report, opened) = oneshot::channel();
        spawn_network_thread("raft", async move || {
            let plane = Self::open(config, dir, peers, logs, updates).await.map(Arc::new);
            let running = plane.as_ref().ok().cloned();
            report.send(plane).ok();
            if let Some(plane) = running {
                plane.supervise(plane.take_part()).await;
                // After a failure the process still has to say goodbye.
                plane.stopped.cancelled().await;
            }
        })?;
        let plane = opened.await.context("the control plane's thread ended")??;
        let deciding = plane.clone();
        spawn_thread("controller", async move || {
            deciding.supervise(async { Ok(deciding.control_when_leading().await) }).await;
        })?;
        Ok(plane)
    }

    async fn open(
        config: ControlConfig,
        dir: Arc<DataDir>,
        peers: Arc<Peers>,
        logs: Arc<dyn LogReports>,
        updates: mpsc::UnboundedSender<Update>,
    ) -> anyhow::Result<Self> {
        let state = watch::Sender::default();
        let publish = Arc::new(Mutex::new(publisher(peers.clone(), state.clone(), updates)));
        let shared = publish.clone();
        let for_raft: Publish = Box::new(move |state, changes| (shared.lock())(state, changes));
        let node = Arc::new(RaftNode::start(&dir, peers.clone(), for_raft).await?);
        let me = peers.id();
        ensure!(
            config.registration.internal_address.is_some()
                || node.membership().voters().iter().all(|it| *it == me),
            "the data directory belongs to a cluster of several brokers, so this one needs \
             --internal-listen"
        );
        Ok(Self {
            config,
            dir,
            logs,
            me,
            runtime: Handle::current(),
            node,
            links: Links::new(peers.clone()),
            peers,
            state,
            publish,
            leader: watch::Sender::default(),
            in_touch: watch::Sender::default(),
            inbox: Mutex::default(),
            unclean_elections: AtomicU64::default(),
            possible_losses: AtomicU64::default(),
            failure: watch::Sender::default(),
            leaving: CancellationToken::new(),
            stopped: CancellationToken::new(),
        })
    }

    /// Runs `work` until the plane stops. Its failure or panic is the broker's.
    async fn supervise(&self, work: impl Future<Output = anyhow::Result<Infallible>>) {
        let work = AssertUnwindSafe(work).catch_unwind();
        let Some(ended) = self.stopped.run_until_cancelled(work).await else { return };
        let Err(error) = ended.unwrap_or_else(|_| Err(anyhow!("the control plane panicked")));
        if !self.leaving.is_cancelled() && self.failure.borrow().is_none() {
            self.failure.send_replace(Some(format!("{error:#}")));
        }
    }

    async fn take_part(self: &Arc<Self>) -> anyhow::Result<Infallible> {
        let belonging = async {
            self.find_cluster().await?;
            tokio::select! {
                never = self.search_while_lost() => Ok(never),
                refused = self.keep_session() => refused,
            }
        };
        tokio::select! {
            error = self.node.follow(|term, leader| self.note_election(term, leader)) => Err(error),
            error = self.node.contradicted() => Err(error),
            never = self.node.run_failure_detector() => Ok(never),
            never = self.fit_raft_to_disk() => Ok(never),
            never = self.copy_state_while_unusable() => Ok(never),
            never = self.follow_format_level() => Ok(never),
            refused = belonging => refused,
        }
    }

    fn note_election(&self, term: u64, elected: Option<Leader>) {
        self.leader.send_if_modified(|known| {
            let is_over = |known: &mut Leader| {
                Some(*known) != elected && (known.term < term || known.member == self.me)
            };
            known.take_if(is_over).is_some()
        });
        if let Some(leader) = elected {
            self.note_leader(leader);
        }
    }

    /// Takes `leader` for the current one, unless a later one is known.
    pub fn note_leader(&self, leader: Leader) {
        self.leader.send_if_modified(|known| {
            let is_news = *known < Some(leader);
            if is_news {
                tracing::info!(
                    term = leader.term,
                    "broker {} is the controller",
                    leader.member.node
                );
                *known = Some(leader);
            }
            is_news
        });
    }

    pub fn state(&self) -> Arc<ClusterState> {
        self.state.borrow().clone()
    }

    /// This process's epoch, if `state` holds its registration.
    pub fn epoch_in(&self, state: &ClusterState) -> Option<BrokerEpoch> {
        let broker = state.broker(self.me.node)?;
        (broker.registration.incarnation == self.config.registration.incarnation)
            .then_some(broker.epoch)
    }

    /// Waits for a state in which `find` finds something.
    pub async fn until<T>(&self, find: impl Fn(&Arc<ClusterState>) -> Option<T>) -> T {
        let mut states = self.state.subscribe();
        loop {
            let state = states.borrow_and_update().clone();
            if let Some(found) = find(&state) {
                return found;
            }
            states.changed().await.expect("the plane holds the sender");
        }
    }

    /// Waits until `version` is applied here.
    pub async fn reach(&self, version: u64) -> Arc<ClusterState> {
        self.until(|state| (state.version() >= version).then(|| state.clone())).await
    }
}

fn publisher(
    peers: Arc<Peers>,
    newest: watch::Sender<Arc<ClusterState>>,
    updates: mpsc::UnboundedSender<Update>,
) -> Publish {
    let me = peers.hello();
    let mut registered = false;
    Box::new(move |state, mut changes| {
        // After a copy from the controller, Raft goes through those versions again.
        if state.version() < newest.borrow().version() {
            return;
        }
        if changes.everything || !changes.brokers.is_empty() {
            peers.note_registrations(state);
        }
        let mine = |broker: &BrokerInfo| broker.registration.incarnation == me.incarnation;
        let was_registered = registered;
        // A process that was replaced must not copy or lead under the epoch of its replacement.
        registered = state.broker(me.id.node).map_or(registered, mine);
        if registered && !was_registered {
            changes = Changes::everything();
        }
        let state = Arc::new(state.clone());
        // In this order, so that whoever acts on an update never then reads an older state.
        newest.send_replace(state.clone());
        if registered {
            updates.send(Update { state, changes }).ok();
        }
    })
}
