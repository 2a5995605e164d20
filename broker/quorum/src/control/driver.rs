//! Gives the controller its events while this broker leads Raft, and carries out its decisions.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use evenkeel_metadata::{
    BrokerEpoch, BrokerId, Controller, LogAnswer, LogQuery, Notice, Output, Registration, Request,
    RequestId,
};
use evenkeel_peer::PeerId;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::membership::{self, MembershipChange};
use super::plane::ControlPlane;
use super::protocol::{ControlRequest, ControlResponse};
use crate::raft::Leader;

const TICK: Duration = Duration::from_millis(100);
const TICKS_BETWEEN_REVIEWS: u32 = 3;
/// Two seconds. A shorter silence of all others is never taken for this broker's own fault.
const FEWEST_UNHEARD_TICKS: u32 = 20;

/// What happens to the controller.
pub enum ControllerEvent {
    Request(Request, oneshot::Sender<ControlResponse>),
    /// The process with this epoch is certainly dead.
    Gone(BrokerId, BrokerEpoch),
    Logs(BrokerId, LogAnswer),
    Proposed(anyhow::Result<()>),
    MembershipChanged(anyhow::Result<()>),
}

impl ControlPlane {
    /// Returns whether this broker is the controller, and so took the event.
    pub fn tell_controller(&self, event: ControllerEvent) -> bool {
        self.inbox.lock().as_ref().is_some_and(|inbox| inbox.send(event).is_ok())
    }

    /// Has `broker` fenced at once, if its registered process is gone.
    pub async fn probe(&self, broker: BrokerId) {
        let Some(info) = self.state().broker(broker).cloned() else { return };
        let incarnation = info.registration.incarnation;
        // A process that had this broker's data directory has given up the lock on it.
        let gone = if PeerId::from(&info) == self.me {
            incarnation != self.config.registration.incarnation
        } else if let Some(address) = &info.registration.internal_address {
            self.peers.is_gone(incarnation, &address.to_string()).await
        } else {
            false
        };
        if gone {
            self.tell_controller(ControllerEvent::Gone(broker, info.epoch));
        }
    }

    /// Is the controller whenever Raft makes this broker the leader.
    pub async fn control_when_leading(self: &Arc<Self>) -> Infallible {
        let mut leaders = self.leader.subscribe();
        loop {
            let Some(leader) = self.node.leadership() else {
                leaders.changed().await.expect("the plane holds the sender");
                continue;
            };
            let (inbox, mut events) = mpsc::unbounded_channel();
            match self.node.settle().await.and_then(|()| Driver::new(self, leader, inbox)) {
                Ok(driver) => {
                    let Err(reason) = driver.run(&mut events).await;
                    *self.inbox.lock() = None;
                    tracing::info!("no longer acting as the controller: {reason:#}");
                    while let Ok(event) = events.try_recv() {
                        if let ControllerEvent::Request(_, asker) = event {
                            asker.send(ControlResponse::Declined).ok();
                        }
                    }
                }
                Err(reason) => tracing::debug!("cannot act as the controller yet: {reason:#}"),
            }
            timeout(TICK / 10, leaders.changed()).await.ok();
        }
    }
}

/// One uninterrupted time as the controller. Whatever goes wrong ends it, and the next starts afresh from the
/// committed state, with new clocks for every broker.
struct Driver<'a> {
    plane: &'a Arc<ControlPlane>,
    leader: Leader,
    controller: Controller,
    /// Not shared with the next driver, so that a late outcome cannot reach that.
    inbox: mpsc::UnboundedSender<ControllerEvent>,
    askers: HashMap<RequestId, oneshot::Sender<ControlResponse>>,
    last_request_id: RequestId,
    is_changing_membership: bool,
    /// Ticks since another broker last got through with a heartbeat or a registration.
    unheard_ticks: u32,
}

impl<'a> Driver<'a> {
    fn new(
        plane: &'a Arc<ControlPlane>,
        leader: Leader,
        inbox: mpsc::UnboundedSender<ControllerEvent>,
    ) -> anyhow::Result<Self> {
        let (state, now) = (plane.state(), self::now());
        let config = plane.config.static_config.clone();
        let mut controller = Controller::new(plane.me.node, (*state).clone(), config, now);
        let voters = plane.node.committed_membership().voters();
        controller.handle_voters(voters.iter().copied().map(Into::into).collect());
        if state.cluster_id().is_none() {
            let cluster_id = plane.dir.cluster_id().context("the cluster has no id")?;
            let initial_voters = voters.iter().map(|voter| voter.node).collect();
            controller.handle_request(0, Request::Bootstrap { cluster_id, initial_voters }, now);
        }
        // The controller probes all but itself, though this id may be registered to a dead process.
        let own = plane.clone();
        *plane.inbox.lock() = Some(inbox.clone());
        plane.runtime.spawn(async move { own.probe(own.me.node).await });
        let askers = HashMap::new();
        Ok(Self {
            plane,
            leader,
            controller,
            inbox,
            askers,
            last_request_id: 0,
            is_changing_membership: false,
            unheard_ticks: 0,
        })
    }

    async fn run(
        mut self,
        events: &mut mpsc::UnboundedReceiver<ControllerEvent>,
    ) -> anyhow::Result<Infallible> {
        let mut leaders = self.plane.leader.subscribe();
        let mut clock = interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut ticks = 0_u32;
        loop {
            while let Some(output) = self.controller.poll() {
                self.carry_out(output);
            }
            let tick = tokio::select! {
                Some(event) = events.recv() => self.handle(event).map(|()| false)?,
                _ = clock.tick() => true,
                _ = leaders.changed() => false,
            };
            // Heartbeats that are waiting count before the clocks are read.
            for _ in 0..events.len() {
                self.handle(events.try_recv()?)?;
            }
            ensure!(self.plane.node.leadership() == Some(self.leader), "another broker leads");
            if tick {
                ticks = ticks.wrapping_add(1);
                self.transfer_if_unreachable().await;
                self.controller.handle_tick(now());
                if ticks.is_multiple_of(TICKS_BETWEEN_REVIEWS) {
                    // Cut off, it would take every broker for dead.
                    ensure!(self.plane.node.has_quorum(), "most voters do not answer");
                    self.review_membership();
                }
            }
        }
    }

    fn handle(&mut self, event: ControllerEvent) -> anyhow::Result<()> {
        let now = self::now();
        for member in self.plane.node.take_reversions() {
            self.controller.handle_restored(member.node);
        }
        match event {
            ControllerEvent::Request(request, asker) => {
                if let Request::Heartbeat { broker, .. }
                | Request::Register(Registration { id: broker, .. }) = &request
                    && *broker != self.plane.me.node
                {
                    self.unheard_ticks = 0;
                }
                self.last_request_id += 1;
                self.askers.insert(self.last_request_id, asker);
                self.controller.handle_request(self.last_request_id, request, now);
            }
            ControllerEvent::Gone(broker, epoch) => {
                self.controller.handle_refused(broker, epoch, now)
            }
            ControllerEvent::Logs(broker, answer) => {
                self.controller.handle_log_answer(broker, answer, now)
            }
            ControllerEvent::Proposed(Err(error)) => {
                bail!("a decision was not committed: {error:#}")
            }
            ControllerEvent::Proposed(Ok(())) => {
                self.controller.handle_committed(now);
                self.review_membership();
            }
            ControllerEvent::MembershipChanged(Err(error)) => {
                tracing::debug!("the membership was not changed: {error:#}");
                self.is_changing_membership = false;
            }
            ControllerEvent::MembershipChanged(Ok(())) => {
                self.is_changing_membership = false;
                self.review_membership();
            }
        }
        Ok(())
    }

    /// A controller that can dial but not be dialled keeps its majority, and would fence every other
    /// broker for its silence. So it gives way first, if any voter answers.
    async fn transfer_if_unreachable(&mut self) {
        self.unheard_ticks += 1;
        if self.unheard_ticks < FEWEST_UNHEARD_TICKS {
            return;
        }
        let (me, state) = (self.plane.me.node, self.plane.state());
        let config = state.broker_config(me, &self.plane.config.static_config);
        let limit = (config.session_timeout * 2 / 3).max(config.heartbeat_interval * 3);
        if TICK * self.unheard_ticks >= limit {
            self.unheard_ticks = 0;
            if self
                .plane
                .node
                .transfer_leadership(|transferee| state.broker(transferee.node).is_some())
                .await
            {
                tracing::warn!("no other broker reaches this one's internal listener");
            }
        }
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Propose(entry) => {
                let (node, entry) = (self.plane.node.clone(), entry.encode());
                self.spawn(
                    async move { Some(ControllerEvent::Proposed(node.propose(entry).await)) },
                );
            }
            Output::Reply { request_id, reply, version } => {
                if let Some(asker) = self.askers.remove(&request_id) {
                    asker.send(ControlResponse::Reply { reply, version }).ok();
                }
            }
            Output::QueryLogs { broker, query } => {
                self.spawn(query_logs(self.plane.clone(), broker, query));
            }
            Output::Probe { broker, .. } => {
                let plane = self.plane.clone();
                self.plane.runtime.spawn(async move { plane.probe(broker).await });
            }
            Output::Notice(notice) => {
                if matches!(notice, Notice::UncleanElection { .. }) {
                    self.plane.unclean_elections.fetch_add(1, Ordering::Relaxed);
                }
                if notice.is_loss() {
                    // How many, only a replica that still holds them could tell.
                    self.plane.possible_losses.fetch_add(1, Ordering::Relaxed);
                }
                if notice.is_warning() {
                    tracing::warn!("{notice}");
                } else {
                    tracing::info!("{notice}");
                }
            }
        }
    }

    /// Takes the next step toward the voters and learners that the cluster should have.
    fn review_membership(&mut self) {
        if self.is_changing_membership {
            return;
        }
        let membership = self.plane.node.committed_membership();
        if let [voters] = &membership.quorums[..] {
            self.controller.handle_voters(voters.iter().copied().map(Into::into).collect());
        }
        let wanted = self.controller.wanted_voters().into_iter().map(Into::into).collect();
        let registered = self.plane.state().brokers().map(PeerId::from).collect();
        let keeping_up = self.plane.node.keeping_up();
        let Some(step) =
            membership::next_step(self.plane.me, &membership, &registered, &keeping_up, wanted)
        else {
            return;
        };
        self.is_changing_membership = true;
        let node = self.plane.node.clone();
        self.spawn(async move {
            Some(ControllerEvent::MembershipChanged(match step {
                MembershipChange::AddLearners(members) => node.add_learners(members).await,
                MembershipChange::RemoveLearners(members) => node.remove_learners(members).await,
                MembershipChange::SetVoters(voters) => {
                    let ids: Vec<_> = voters.iter().map(|voter| voter.node).collect();
                    let changed = node.set_voters(voters).await;
                    changed.inspect(|()| tracing::info!("the voters are now brokers {ids:?}"))
                }
                MembershipChange::TransferLeadership => {
                    node.transfer_leadership(|_| true).await;
                    tokio::time::sleep(5 * TICK).await;
                    Ok(())
                }
            }))
        });
    }

    fn spawn(&self, work: impl Future<Output = Option<ControllerEvent>> + Send + 'static) {
        let inbox = self.inbox.clone();
        self.plane.runtime.spawn(async move { work.await.map(|event| inbox.send(event).is_ok()) });
    }
}

async fn query_logs(
    plane: Arc<ControlPlane>,
    broker: BrokerId,
    query: LogQuery,
) -> Option<ControllerEvent> {
    let member = PeerId::from(plane.state().broker(broker)?);
    match plane.call(member, ControlRequest::Logs(query)).await {
        Ok(ControlResponse::Logs(answer)) => Some(ControllerEvent::Logs(broker, answer)),
        _ => None,
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}
