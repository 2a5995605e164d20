//! What the control plane's tasks share, and the threads that they run on.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, anyhow, ensure};
use evenkeel_metadata::{BrokerEpoch, BrokerInfo, Changes, ClusterState};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::driver::Event;
use super::protocol::Question;
use super::{LogReports, Update};
use crate::data_dir::DataDir;
use crate::disk::DiskMonitor;
use crate::raft::peers::{Links, Peers};
use crate::raft::{Member, Node, Publish, Reign};
use crate::settings::Settings;

pub struct Plane {
    pub settings: Arc<Settings>,
    pub dir: Arc<DataDir>,
    pub disk: Arc<DiskMonitor>,
    pub logs: Arc<dyn LogReports>,
    pub me: Member,
    pub incarnation: Uuid,
    /// Raft's thread, where every connection lives.
    pub runtime: Handle,
    pub node: Arc<Node>,
    pub peers: Arc<Peers>,
    pub links: Links<Question>,
    pub state: watch::Sender<Arc<ClusterState>>,
    /// Takes the states that Raft applies, and those that are copied while it can't.
    pub publish: Arc<Mutex<Publish>>,
    /// The controller: known from Raft or, until that reaches this broker, from asking around.
    pub reign: watch::Sender<Option<Reign>>,
    /// Whether the controller answered the last heartbeat.
    pub in_touch: watch::Sender<bool>,
    /// Reaches the controller while this broker is it.
    pub inbox: Mutex<Option<mpsc::UnboundedSender<Event>>>,
    pub unclean_elections: AtomicU64,
    pub failure: watch::Sender<Option<String>>,
    /// Ends the heartbeats.
    pub leaving: CancellationToken,
    /// Ends both threads.
    pub stopped: CancellationToken,
}

/// A registered broker's Raft identity.
pub fn member_of(broker: &BrokerInfo) -> Member {
    Member { node: broker.id(), disk: broker.registration.disk }
}

impl Plane {
    /// Starts both threads. Returns once the metadata files have been read.
    pub fn launch(
        settings: Arc<Settings>,
        dir: Arc<DataDir>,
        disk: Arc<DiskMonitor>,
        logs: Arc<dyn LogReports>,
        updates: mpsc::UnboundedSender<Update>,
    ) -> anyhow::Result<Arc<Self>> {
        let (report, opened) = std::sync::mpsc::channel();
        spawn_thread("raft", async move || {
            let plane = Self::open(settings, dir, disk, logs, updates).await.map(Arc::new);
            let running = plane.as_ref().ok().cloned();
            report.send(plane).ok();
            if let Some(plane) = running {
                plane.supervise(plane.take_part()).await;
                // After a failure the process still has to say goodbye.
                plane.stopped.cancelled().await;
            }
        })?;
        let plane = opened.recv().context("the control plane's thread ended")??;
        let deciding = plane.clone();
        spawn_thread("controller", async move || {
            deciding.supervise(async { Ok(deciding.control_when_leading().await) }).await;
        })?;
        Ok(plane)
    }

    async fn open(
        settings: Arc<Settings>,
        dir: Arc<DataDir>,
        disk: Arc<DiskMonitor>,
        logs: Arc<dyn LogReports>,
        updates: mpsc::UnboundedSender<Update>,
    ) -> anyhow::Result<Self> {
        let address = settings.internal_advertise.as_ref().map(ToString::to_string);
        let (cluster_id, security) = (settings.cluster_id.clone(), settings.peer_security());
        let peers = Arc::new(Peers::new(dir.clone(), address, cluster_id, security));
        let state = watch::Sender::default();
        let publish = Arc::new(Mutex::new(publisher(peers.clone(), state.clone(), updates)));
        let shared = publish.clone();
        let for_raft: Publish = Box::new(move |state, changes| (shared.lock())(state, changes));
        let node = Arc::new(Node::start(&dir.metadata_path(), peers.clone(), for_raft).await?);
        let me = peers.member();
        ensure!(
            settings.internal_listen.is_some() || node.seats().voters().iter().all(|it| *it == me),
            "the data directory belongs to a cluster of several brokers, so this one needs \
             --internal-listen"
        );
        Ok(Self {
            settings,
            dir,
            disk,
            logs,
            me,
            incarnation: peers.hello().incarnation,
            runtime: Handle::current(),
            node,
            links: Links::new(peers.clone()),
            peers,
            state,
            publish,
            reign: watch::Sender::default(),
            in_touch: watch::Sender::default(),
            inbox: Mutex::default(),
            unclean_elections: AtomicU64::default(),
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
            error = self.node.follow(|term, reign| self.note_election(term, reign)) => Err(error),
            error = self.node.contradicted() => Err(error),
            never = self.node.watch_leader() => Ok(never),
            never = self.fit_raft_to_disk() => Ok(never),
            never = self.copy_state_while_unusable() => Ok(never),
            never = self.follow_format_level() => Ok(never),
            refused = belonging => refused,
        }
    }

    fn note_election(&self, term: u64, leader: Option<Reign>) {
        self.reign.send_if_modified(|known| {
            let over = |reign: &mut Reign| {
                Some(*reign) != leader && (reign.term < term || reign.member == self.me)
            };
            known.take_if(over).is_some()
        });
        if let Some(reign) = leader {
            self.note_reign(reign);
        }
    }

    /// Takes `reign` for the current one, unless a later one is known.
    pub fn note_reign(&self, reign: Reign) {
        self.reign.send_if_modified(|known| {
            let is_news = *known < Some(reign);
            if is_news {
                tracing::info!(term = reign.term, "broker {} is the controller", reign.member.node);
                *known = Some(reign);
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
        (broker.registration.incarnation == self.incarnation).then_some(broker.epoch)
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

fn spawn_thread(name: &str, work: impl AsyncFnOnce() + Send + 'static) -> anyhow::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().thread_name(name).build()?;
    std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(work()))?;
    Ok(())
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
            let address = |broker: &BrokerInfo| {
                Some((
                    member_of(broker),
                    broker.registration.internal_address.as_ref()?.to_string(),
                ))
            };
            peers.set_registered(state.brokers().filter_map(address).collect());
        }
        let mine = |broker: &BrokerInfo| broker.registration.incarnation == me.incarnation;
        let was_registered = registered;
        // A process that was replaced must not copy or lead under the epoch of its replacement.
        registered = state.broker(me.member.node).map_or(registered, mine);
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
