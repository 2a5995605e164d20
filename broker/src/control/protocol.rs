//! What brokers ask each other on the control channel, and how a question finds the controller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_metadata::{LogAnswer, LogQuery, Reply, Request};
use evenkeel_protocol::admission::Admission;
use evenkeel_protocol::peer::{Channel, PeerError};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Unavailable;
use super::discovery::Survey;
use super::driver::Event;
use super::plane::Plane;
use crate::raft::connection::{self, CallError};
use crate::raft::{Member, Quorum};

const FIRST_RETRY: Duration = Duration::from_millis(2);
const SLOWEST_RETRY: Duration = Duration::from_millis(100);
/// How long a replaced controller still has to answer what cannot be asked twice.
const LAST_WORD: Duration = Duration::from_millis(500);
/// The controller asks again sooner than this.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Variants are only ever added at the end.
#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    /// For anyone: do you lead, and where are the voters?
    Survey,
    /// From the controller: how far do these logs reach?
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
pub enum Answer {
    /// Nothing was done: the broker is not the controller, or not ready.
    Declined,
    /// The controller lost its seat with the request under way.
    Interrupted,
    Survey(Survey),
    Logs(LogAnswer),
    Reply {
        reply: Reply,
        version: u64,
    },
    Version(u64),
    Quorum(Quorum),
    /// Encoded, unless there is no newer one.
    State(Option<Bytes>),
}

impl connection::Question for Question {
    type Answer = Answer;
    const CHANNEL: Channel = Channel::Control;
    const PATIENCE: Duration = Duration::from_secs(3);
}

impl Plane {
    /// Serves one connection from another broker until it ends.
    pub async fn accept(
        self: Arc<Self>,
        channel: Channel,
        socket: std::net::TcpStream,
        admission: Admission,
    ) {
        let from = socket.peer_addr().map(|address| address.ip().to_string()).unwrap_or_default();
        let greeting = async {
            socket.set_nonblocking(true)?;
            self.peers.accept(channel, TcpStream::from_std(socket)?, admission).await
        };
        let (stream, caller) = match greeting.await {
            Ok(Some(greeted)) => greeted,
            Ok(None) => return,
            Err(error) => {
                return match error.downcast_ref::<PeerError>() {
                    Some(error) if error.is_mismatch() => {
                        tracing::warn!(%from, "refused a broker: {error}");
                    }
                    _ => tracing::debug!(%from, "a broker's greeting failed: {error:#}"),
                };
            }
        };
        if channel == Channel::Raft {
            return self.node.clone().serve(stream, caller).await;
        }
        let has_session = AtomicBool::new(false);
        let answer = |question| {
            let is_new =
                matches!(question, Question::Ask(_)) && !has_session.swap(true, Ordering::Relaxed);
            let plane = self.clone();
            async move {
                if is_new {
                    plane.node.welcome_back(caller.member).await;
                }
                plane.answer(question).await
            }
        };
        if let Err(error) = connection::serve(stream, answer).await {
            tracing::debug!(%error, member = %caller.member, "a control connection ended");
        }
        if has_session.into_inner() && self.node.reign().is_some() {
            self.probe(caller.member.node).await;
        }
    }

    async fn answer(&self, question: Question) -> Answer {
        let answer = match question {
            Question::Survey => Some(Answer::Survey(self.survey())),
            Question::Logs(query) => self.report_logs(query).await.map(Answer::Logs),
            _ if self.node.is_muted() => None,
            Question::State { newer_than } => {
                Some(Answer::State(self.encoded_state(newer_than).await))
            }
            Question::Ask(request) => {
                let (asker, reply) = oneshot::channel();
                if self.tell_controller(Event::Request(request, asker)) {
                    return reply.await.unwrap_or(Answer::Interrupted);
                }
                None
            }
            Question::Version => {
                let confirmed = self.node.confirm_lead().await;
                confirmed.ok().map(|()| Answer::Version(self.state().version()))
            }
            Question::Quorum => {
                let confirmed = self.node.confirm_lead().await;
                confirmed.ok().and_then(|()| self.node.quorum()).map(Answer::Quorum)
            }
        };
        answer.unwrap_or(Answer::Declined)
    }

    async fn report_logs(&self, query: LogQuery) -> Option<LogAnswer> {
        let LogQuery { at_least_version, partitions } = query;
        let report = async {
            let broker_epoch = self.epoch_in(&*self.reach(at_least_version).await)?;
            let reports = self.logs.report(at_least_version, partitions).await;
            Some(LogAnswer { broker_epoch, at_least_version, reports })
        };
        timeout(REPORT_TIMEOUT, report).await.ok()?
    }

    /// Asks one member, which may be this one.
    pub async fn call(&self, member: Member, question: Question) -> Result<Answer, CallError> {
        if member == self.me {
            return Ok(self.answer(question).await);
        }
        self.links.call(member, question).await
    }

    /// Asks whoever is the controller, and asks again while that can do no harm.
    pub async fn call_controller(
        &self,
        question: Question,
        deadline: Instant,
    ) -> Result<Answer, Unavailable> {
        let repeatable = !matches!(&question, Question::Ask(it) if !it.is_safe_to_retry());
        let mut reigns = self.reign.subscribe();
        let mut pause = FIRST_RETRY;
        let attempts = async {
            loop {
                let reign = *reigns.borrow_and_update();
                if let Some(reign) = reign {
                    let replaced = async {
                        self.reign.subscribe().wait_for(|now| *now != Some(reign)).await.ok();
                        sleep(if repeatable { Duration::ZERO } else { LAST_WORD }).await;
                    };
                    let outcome = tokio::select! {
                        outcome = self.call(reign.member, question.clone()) => outcome,
                        () = replaced => Err(CallError::Lost),
                    };
                    match outcome {
                        Ok(Answer::Declined) | Err(CallError::NotSent(_)) => {}
                        Ok(Answer::Interrupted) | Err(CallError::Lost) if repeatable => {}
                        Ok(Answer::Interrupted) | Err(CallError::Lost) => return Err(Unavailable),
                        Ok(answer) => return Ok(answer),
                    }
                }
                pause = match timeout(pause, reigns.changed()).await {
                    Ok(_) => FIRST_RETRY,
                    Err(_) => (pause * 2).min(SLOWEST_RETRY),
                };
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or(Err(Unavailable))
    }
}
