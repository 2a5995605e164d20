//! This process's session with the controller: registering, heartbeats and leaving.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::bail;
use evenkeel_metadata::{BrokerEpoch, ClusterState, Reply, Request};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep, timeout};

use super::plane::ControlPlane;
use super::protocol::{ControlRequest, ControlResponse};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(500);
const REGISTER_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for an election.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(5);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);

impl ControlPlane {
    /// Registers, and sends heartbeats from then on. Ends only if the cluster refuses this broker.
    pub async fn keep_session(&self) -> anyhow::Result<Infallible> {
        let session = async {
            let epoch = loop {
                if let Some(epoch) = self.register().await? {
                    break epoch;
                }
                sleep(RETRY).await;
            };
            tracing::info!(epoch, cluster = self.dir.cluster_id(), "registered with the cluster");
            tokio::select! {
                refused = self.send_heartbeats(epoch) => refused,
                never = self.report_disk(epoch) => Ok(never),
                never = self.tell_static_node(epoch) => Ok(never),
            }
        };
        match self.leaving.run_until_cancelled(session).await {
            Some(refused) => refused,
            None => std::future::pending().await,
        }
    }

    pub async fn ask(&self, request: Request, limit: Duration) -> Option<(Reply, u64)> {
        match self.call_controller(ControlRequest::Ask(request), Instant::now() + limit).await {
            Ok(ControlResponse::Reply { reply, version }) => Some((reply, version)),
            _ => None,
        }
    }

    /// Returns the epoch once the registration is applied here; `None` if it is to be tried again.
    async fn register(&self) -> anyhow::Result<Option<BrokerEpoch>> {
        let registration = self.config.registration.clone();
        // The answer may be held back for a session, and a silent connection would be given up.
        let keep_talking = async {
            loop {
                sleep(RETRY).await;
                self.call_controller(ControlRequest::Survey, Instant::now() + RETRY).await.ok();
            }
        };
        let answer = tokio::select! {
            answer = self.ask(Request::Register(registration), REGISTER_TIMEOUT) => answer,
            never = keep_talking => never,
        };
        match answer {
            Some((Reply::Registered(_), _)) => {
                let applied = self.until(|state| self.epoch_in(state));
                let epoch = timeout(10 * RETRY, applied).await.ok();
                if epoch.is_none() {
                    tracing::warn!(
                        "the controller has sent no metadata yet; check that it can reach {}",
                        self.peers.hello().address.unwrap_or_default()
                    );
                }
                Ok(epoch)
            }
            Some((Reply::Refused(refusal), _)) if refusal.error.is_retriable() => Ok(None),
            Some((Reply::Refused(refusal), _)) => {
                bail!("the cluster refused broker {}: {refusal}", self.me.node)
            }
            _ => Ok(None),
        }
    }

    async fn send_heartbeats(&self, broker_epoch: BrokerEpoch) -> anyhow::Result<Infallible> {
        let broker = self.me.node;
        let interval =
            self.state().broker_config(broker, &self.config.static_config).heartbeat_interval;
        let mut leaders = self.leader.subscribe();
        loop {
            if self.state().format_level() < 2 && self.dir.volume().health().failure.is_some() {
                // Release 0.1 knows no report of a disk, but fences a broker that falls silent.
                sleep(interval).await;
                continue;
            }
            // A broker that is still recovering its logs must not be unfenced and given leaderships.
            let logs_are_open =
                timeout(interval, self.logs.clone().report(0, Vec::new())).await.is_ok();
            let applied_version = if logs_are_open { self.state().version() } else { 0 };
            let heartbeat = Request::Heartbeat { broker, broker_epoch, applied_version };
            let answer = self.ask(heartbeat, HEARTBEAT_TIMEOUT).await;
            self.in_touch.send_if_modified(|was| {
                std::mem::replace(was, answer.is_some()) != answer.is_some()
            });
            match answer {
                Some((Reply::Refused(refusal), _)) => self.check_refusal(refusal.error).await?,
                Some(_) if logs_are_open => {}
                _ => continue,
            }
            // A new controller watches the connection that a heartbeat opens, so it gets one now.
            timeout(interval, leaders.changed()).await.ok();
        }
    }

    /// A registration has no room for it, since its layout is that of format level 1.
    async fn tell_static_node(&self, broker_epoch: BrokerEpoch) -> Infallible {
        let (broker, node) = (self.me.node, self.config.static_config.node());
        loop {
            let is_untold = |state: &ClusterState| {
                state.format_level() >= 2 && state.static_node(broker) != node
            };
            self.until(|state| is_untold(state).then_some(())).await;
            let request =
                Request::SetStaticNode { broker, broker_epoch, node: node.map(Into::into) };
            self.ask(request, HEARTBEAT_TIMEOUT).await;
            sleep(RETRY).await;
        }
    }

    /// Fails if a heartbeat's refusal is final.
    async fn check_refusal(&self, refusal: ResponseError) -> anyhow::Result<()> {
        let broker = self.me.node;
        match refusal {
            ResponseError::StaleBrokerEpoch => bail!(
                "another process has registered as broker {broker} while this one was out of \
                 touch; give each broker its own --node-id"
            ),
            // The majority may depend on this broker until its vote has gone to another.
            ResponseError::BrokerIdNotRegistered if !self.is_needed().await => {
                bail!(
                    "broker {broker} was removed from the cluster; starting it again adds it back"
                )
            }
            _ => Ok(()),
        }
    }

    async fn is_needed(&self) -> bool {
        match self.call_controller(ControlRequest::Quorum, Instant::now() + HEARTBEAT_TIMEOUT).await
        {
            Ok(ControlResponse::Quorum(quorum)) => {
                quorum.leader.member == self.me
                    || quorum.members.iter().any(|it| it.votes && it.member == self.me)
            }
            _ => true,
        }
    }

    /// See [`Control::hand_over`](super::Control::hand_over).
    pub async fn hand_over(&self) {
        let broker = self.me.node;
        let Some(broker_epoch) = self.epoch_in(&self.state()) else { return };
        let Some((_, version)) =
            self.ask(Request::Stop { broker, broker_epoch }, STOP_TIMEOUT).await
        else {
            self.in_touch.send_replace(false);
            return tracing::warn!("no controller answers, so no leadership is handed over");
        };
        let relieved = |state: &ClusterState| {
            state.version() >= version && !state.has_leadership_to_hand_over(broker)
        };
        let waiting = self.until(|state| relieved(state).then_some(()));
        if timeout(HAND_OVER_TIMEOUT, waiting).await.is_err() {
            tracing::warn!("some leaderships were not handed over in {HAND_OVER_TIMEOUT:?}");
        }
        let state = self.state();
        if self.node.transfer_leadership(|transferee| state.is_active(transferee.node)).await {
            let mut leaders = self.leader.subscribe();
            let succeeded =
                leaders.wait_for(|leader| leader.is_some_and(|it| it.member != self.me));
            timeout(TRANSFER_TIMEOUT, succeeded).await.ok();
        }
    }

    /// See [`Control::stop`](super::Control::stop).
    pub async fn stop(&self) {
        self.leaving.cancel();
        let reachable = *self.in_touch.borrow() && self.failure.borrow().is_none();
        if let Some(broker_epoch) = self.epoch_in(&self.state()).filter(|_| reachable) {
            self.ask(Request::Stopped { broker: self.me.node, broker_epoch }, RETRY).await;
        }
        timeout(STOP_TIMEOUT, self.node.stop()).await.ok();
        self.stopped.cancel();
    }
}
