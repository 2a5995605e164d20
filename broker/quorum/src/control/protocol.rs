//! What brokers ask each other on the control channel, and how a request finds the controller.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_host::{Backoff, Socket};
use evenkeel_metadata::{LogAnswer, LogQuery, Reply, Request};
use evenkeel_peer::{CallError, Channel, PeerId, Rpc};
use evenkeel_protocol::admission::Admission;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Unavailable;
use super::discovery::Survey;
use super::driver::ControllerEvent;
use super::plane::ControlPlane;
use crate::raft::QuorumStatus;

const FIRST_RETRY: Duration = Duration::from_millis(2);
const SLOWEST_RETRY: Duration = Duration::from_millis(100);
/// How long a replaced controller still has to answer what cannot be asked twice.
const REPLACED_CONTROLLER_GRACE: Duration = Duration::from_millis(500);
/// The controller asks again sooner than this.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Variants are only ever added at the end.
#[derive(Clone, Serialize, Deserialize)]
pub enum ControlRequest {
    /// To any broker: whether it leads, and where the voters are.
    Survey,
    /// From the controller: how far these logs reach.
    Logs(LogQuery),
    /// This and the rest are for the controller.
    Ask(Request),
    Version,
    Quorum,
    /// Level 2. From a broker whose disk can't take Raft's entries.
    State {
        newer_than: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum ControlResponse {
    /// Nothing was done: the broker is not the controller, or not ready.
    Declined,
    /// The controller was replaced with the request under way.
    Interrupted,
    Survey(Survey),
    Logs(LogAnswer),
    Reply {
        reply: Reply,
        version: u64,
    },
    Version(u64),
    Quorum(QuorumStatus),
    /// Encoded, unless there is no newer one.
    State(Option<Bytes>),
}

impl Rpc for ControlRequest {
    type Response = ControlResponse;
    const CHANNEL: Channel = Channel::Control;
    const SILENCE_LIMIT: Duration = Duration::from_secs(3);
}

impl ControlPlane {
    /// Serves one connection from another broker until it ends.
    pub async fn serve(
        self: Arc<Self>,
        channel: Channel,
        socket: Socket,
        admission: Admission,
    ) -> io::Result<()> {
        let accepted = self.peers.accept(channel, socket.move_here()?, admission).await?;
        let Some(inbound) = accepted else { return Ok(()) };
        if channel == Channel::Raft {
            return self.node.clone().serve(inbound).await;
        }
        let Some(caller) = inbound.caller.clone() else { return Ok(()) };
        let has_session = AtomicBool::new(false);
        let answer = |request| {
            let is_new = matches!(request, ControlRequest::Ask(_))
                && !has_session.swap(true, Ordering::Relaxed);
            let plane = self.clone();
            async move {
                if is_new {
                    plane.node.reset_backoff(caller.id).await;
                }
                plane.answer(request).await
            }
        };
        let ended = inbound.serve(answer).await;
        if has_session.into_inner() && self.node.leadership().is_some() {
            self.probe(caller.id.node).await;
        }
        ended
    }

    async fn answer(&self, request: ControlRequest) -> ControlResponse {
        let answer = match request {
            ControlRequest::Survey => Some(ControlResponse::Survey(self.survey())),
            ControlRequest::Logs(query) => self.report_logs(query).await.map(ControlResponse::Logs),
            _ if self.node.is_muted() => None,
            ControlRequest::State { newer_than } => {
                Some(ControlResponse::State(self.encoded_state(newer_than).await))
            }
            ControlRequest::Ask(request) => {
                let (asker, reply) = oneshot::channel();
                if self.tell_controller(ControllerEvent::Request(request, asker)) {
                    return reply.await.unwrap_or(ControlResponse::Interrupted);
                }
                None
            }
            ControlRequest::Version => {
                let confirmed = self.node.confirm_lead().await;
                confirmed.ok().map(|()| ControlResponse::Version(self.state().version()))
            }
            ControlRequest::Quorum => {
                let confirmed = self.node.confirm_lead().await;
                confirmed.ok().and_then(|()| self.node.quorum()).map(ControlResponse::Quorum)
            }
        };
        answer.unwrap_or(ControlResponse::Declined)
    }

    async fn report_logs(&self, query: LogQuery) -> Option<LogAnswer> {
        let LogQuery { at_least_version, partitions } = query;
        let report = async {
            let broker_epoch = self.epoch_in(&*self.reach(at_least_version).await)?;
            let reports = self.logs.clone().report(at_least_version, partitions).await;
            Some(LogAnswer { broker_epoch, at_least_version, reports })
        };
        timeout(REPORT_TIMEOUT, report).await.ok()?
    }

    /// Asks one member, which may be this one.
    pub async fn call(
        &self,
        member: PeerId,
        request: ControlRequest,
    ) -> Result<ControlResponse, CallError> {
        if member == self.me {
            return Ok(self.answer(request).await);
        }
        self.links.call(member, request).await
    }

    /// Asks whoever is the controller, and asks again while that can do no harm.
    pub async fn call_controller(
        &self,
        request: ControlRequest,
        deadline: Instant,
    ) -> Result<ControlResponse, Unavailable> {
        let repeatable = !matches!(&request, ControlRequest::Ask(it) if !it.is_safe_to_retry());
        let mut leaders = self.leader.subscribe();
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        let attempts = async {
            loop {
                let leader = *leaders.borrow_and_update();
                if let Some(leader) = leader {
                    let replaced = async {
                        self.leader.subscribe().wait_for(|now| *now != Some(leader)).await.ok();
                        sleep(if repeatable { Duration::ZERO } else { REPLACED_CONTROLLER_GRACE })
                            .await;
                    };
                    let outcome = tokio::select! {
                        outcome = self.call(leader.member, request.clone()) => outcome,
                        () = replaced => Err(CallError::Lost),
                    };
                    match outcome {
                        Ok(ControlResponse::Declined) | Err(CallError::NotSent(_)) => {}
                        Ok(ControlResponse::Interrupted) | Err(CallError::Lost) if repeatable => {}
                        Ok(ControlResponse::Interrupted) | Err(CallError::Lost) => {
                            return Err(Unavailable);
                        }
                        Ok(answer) => return Ok(answer),
                    }
                }
                backoff.wait_unless(leaders.changed()).await;
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or(Err(Unavailable))
    }
}
