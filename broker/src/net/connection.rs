//! One client's connection: requests are read ahead, and answered in order.
//!
//! A Produce is appended as soon as it is read, while earlier ones still wait for their replicas.
//! Any other request runs alone, so that it sees the effects of all before it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use evenkeel_wire::{CodecError, FrameReader, Stream, WriteHalf, parse_request};
use futures::FutureExt;
use futures::future::OptionFuture;
use kafka_protocol::messages::ApiKey;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Outgoing;
use super::requests::Requests;
use crate::access::Pass;
use crate::broker::Broker;
use crate::call::{Call, Listener};
use crate::handlers::{self, Answer, produce};
use crate::metrics::COUNTS;

/// Writes that may await their replicas before the connection stops reading.
const MAX_UNANSWERED: usize = 256;
/// A stranger can make the broker hold no more than this.
const MAX_FRAME_BEFORE_LOGIN: usize = 64 * 1024;
/// Slows the guessing of passwords.
const FAILED_LOGIN_DELAY: Duration = Duration::from_millis(100);
/// How long a connection that is ending may take over the answers that it owes.
const FAREWELL: Duration = Duration::from_secs(2);
const FOREVER: Duration = Duration::from_secs(365 * 24 * 60 * 60);

struct Owed {
    answer: Answer,
    api: ApiKey,
    since: Instant,
}

struct Connection {
    broker: Arc<Broker>,
    listener: Listener,
    peer_address: SocketAddr,
    requests: Requests,
    writer: WriteHalf,
    pass: Pass,
    unanswered: VecDeque<Owed>,
    /// Whether the last of `unanswered` must end before another request starts.
    blocked: bool,
    max_frame: usize,
    max_idle: Duration,
}

/// Serves Kafka's protocol on `stream` until either side ends it.
pub(super) async fn serve(
    broker: Arc<Broker>,
    stream: Stream,
    peer_address: SocketAddr,
    listener: Listener,
) -> io::Result<()> {
    broker.replicas.opened().await;
    let config = Guard::into_inner(broker.config());
    let pass = Pass::new(broker.clone(), listener, peer_address, stream.is_tls());
    let (reader, writer) = stream.into_split();
    let budget = (listener != Listener::Internal).then(|| broker.request_memory.clone());
    let mut connection = Connection {
        pass,
        requests: Requests::new(FrameReader::new(reader, MAX_FRAME_BEFORE_LOGIN), budget),
        broker: broker.clone(),
        listener,
        peer_address,
        writer,
        unanswered: VecDeque::new(),
        blocked: false,
        max_frame: config.socket_request_max_bytes,
        max_idle: config.connections_max_idle.unwrap_or(FOREVER).min(FOREVER),
    };
    connection.lift_limit_after_login();
    let ended = connection.run().await;
    // The client may have sent its last requests and hung up. They still take effect.
    let _ = timeout(FAREWELL, connection.answer_all()).await;
    ended
}

impl Connection {
    async fn run(&mut self) -> io::Result<()> {
        let stopping = self.broker.stopping.clone();
        let mut stopping = pin!(stopping.cancelled());
        let mut idle = pin!(sleep(self.max_idle));
        let mut last_active = Instant::now();
        // Reading one frame ahead shows a hang-up even while a request is parked.
        let mut next: Option<Bytes> = None;
        let mut alarm = self.pass.alarm();
        while !self.pass.login.has_failed() {
            // A Fetch that is parked must bring a removed user nothing more.
            self.pass.check().inspect_err(|_| self.unanswered.clear())?;
            let muted_until = self.pass.muted_until();
            if let Some(frame) = next.take_if(|_| muted_until.is_none() && self.may_start()) {
                self.start(frame).await?;
                // What arrived together is answered together.
                if self.requests.frames.has_frame() {
                    next = self.requests.next(true).await?;
                }
                continue;
            }
            let may_start = self.may_start();
            tokio::select! {
                biased;
                first = next_answer(&mut self.unanswered) => {
                    self.answer_all_that_are_ready(first?).await?;
                    last_active = Instant::now();
                }
                frame = self.requests.next(may_start), if next.is_none() && muted_until.is_none() => {
                    let Some(frame) = frame? else { return Ok(()) };
                    next = Some(frame);
                    last_active = Instant::now();
                }
                () = &mut stopping => return Ok(()),
                () = &mut alarm, if self.pass.needs_alarm() => alarm = self.pass.alarm(),
                () = sleep_until_some(muted_until) => last_active = Instant::now(),
                () = &mut idle, if self.unanswered.is_empty() => {
                    if last_active.elapsed() >= self.max_idle {
                        return Ok(());
                    }
                    idle.as_mut().reset(last_active + self.max_idle);
                }
            }
        }
        Err(self.pass.login.failure())
    }

    fn may_start(&self) -> bool {
        self.unanswered.is_empty() || !self.blocked && self.unanswered.len() < MAX_UNANSWERED
    }

    async fn start(&mut self, frame: Bytes) -> io::Result<()> {
        if self.pass.login.expects_raw_token() {
            let answer = self.pass.login.answer_raw_token(&frame).await;
            self.answer_login(ApiKey::SaslAuthenticate, answer);
            return Ok(());
        }
        let (header, body) = parse_request(frame).map_err(invalid)?;
        handlers::check_served(&header).map_err(invalid)?;
        let (rights, meter) = self.pass.terms(&header);
        let call = Call {
            broker: self.broker.clone(),
            version: header.version,
            listener: self.listener,
            client_id: header.client_id.clone(),
            peer_address: self.peer_address,
            rights,
            meter,
        };
        let (api, since) = (header.api_key, Instant::now());
        let owe = |answer| Owed { answer, api, since };
        match api {
            ApiKey::SaslHandshake | ApiKey::SaslAuthenticate => {
                let answer = self.pass.login.answer(&header, body).await;
                self.answer_login(api, answer.map_err(invalid)?);
            }
            key if key != ApiKey::ApiVersions && !self.pass.login.is_complete() => {
                let message = format!("{key:?} came before a login, which this listener requires");
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
            }
            ApiKey::Produce => {
                let answer = produce::start(call, header.correlation_id, body).await?;
                self.unanswered.extend(answer.map(owe));
                self.blocked = false;
            }
            _ => {
                let answer = handlers::start(call, &header, body).map_err(invalid)?;
                self.unanswered.push_back(owe(answer));
                self.blocked = true;
            }
        }
        Ok(())
    }

    fn answer_login(&mut self, api: ApiKey, frame: Bytes) {
        let delay = self.pass.login.has_failed().then(|| sleep(FAILED_LOGIN_DELAY));
        let answer = OptionFuture::from(delay).map(|_| Ok(frame.into())).boxed();
        self.unanswered.push_back(Owed { answer, api, since: Instant::now() });
        self.blocked = true;
        self.lift_limit_after_login();
    }

    fn lift_limit_after_login(&mut self) {
        if self.pass.login.is_complete() {
            self.requests.frames.set_max_size(self.max_frame);
        }
    }

    async fn answer_all_that_are_ready(&mut self, mut answers: Outgoing) -> io::Result<()> {
        while let Some(next) = next_answer(&mut self.unanswered).now_or_never() {
            answers.append(next?);
        }
        // A client that reads nothing is as idle as one that sends nothing.
        let sent = tokio::select! {
            biased;
            sent = timeout(self.max_idle, answers.send(&mut self.writer)) => {
                sent.unwrap_or_else(|late| Err(late.into()))
            }
            overdue = self.requests.overdue() => Err(overdue),
        };
        // Nothing may follow half a frame.
        sent.inspect_err(|_| self.unanswered.clear())
    }

    async fn answer_all(&mut self) -> io::Result<()> {
        while !self.unanswered.is_empty() {
            let first = next_answer(&mut self.unanswered).await?;
            self.answer_all_that_are_ready(first).await?;
        }
        Ok(())
    }
}

/// Takes the oldest answer once it is ready. Never ready while none is owed.
fn next_answer(unanswered: &mut VecDeque<Owed>) -> impl Future<Output = io::Result<Outgoing>> {
    poll_fn(|cx| {
        let Some(oldest) = unanswered.front_mut() else { return Poll::Pending };
        let answer: Result<Outgoing, CodecError> = std::task::ready!(oldest.answer.poll_unpin(cx));
        COUNTS.note_request(oldest.api, oldest.since.elapsed());
        unanswered.pop_front();
        if answer.is_err() {
            // Nothing may be sent after a hole.
            unanswered.clear();
        }
        Poll::Ready(answer.map_err(invalid))
    })
}

/// Never ready for `None`.
async fn sleep_until_some(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
