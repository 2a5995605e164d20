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
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_protocol::{CodecError, Stream, parse_request};
use futures::FutureExt;
use futures::future::OptionFuture;
use kafka_protocol::messages::ApiKey;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::hang_up::{self, Writer};
use super::requests::{AdmittedRequest, Requests, STALL_LIMIT};
use crate::access::Permit;
use crate::broker::Broker;
use crate::call::Call;
use crate::counts::RequestDurations;
use crate::handlers::{self, PendingResponse, produce};
use crate::outgoing::Outgoing;
use crate::settings::Listener;

/// Writes that may await their replicas before the connection stops reading.
const MAX_UNANSWERED: usize = 256;
/// Slows the guessing of passwords.
const FAILED_LOGIN_DELAY: Duration = Duration::from_millis(100);
/// How long a connection that is ending may take over the answers that it owes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const FOREVER: Duration = Duration::from_secs(365 * 24 * 60 * 60);

struct Owed {
    answer: PendingResponse,
    api: ApiKey,
    since: Instant,
}

struct ClientConnection {
    broker: Arc<Broker>,
    listener: Listener,
    peer_address: SocketAddr,
    is_librdkafka: bool,
    requests: Requests,
    writer: Writer,
    permit: Permit,
    on_login: Option<oneshot::Sender<()>>,
    unanswered: VecDeque<Owed>,
    /// Whether the last of `unanswered` must end before another request starts.
    blocked: bool,
    /// Whether a request that needs a login is being answered, or waited out for a quota.
    is_serving: bool,
    /// The end of the last answer's [`Outgoing::pause`].
    paused_until: Option<Instant>,
    max_idle: Duration,
}

/// Serves Kafka's protocol on `stream` until either side ends it.
pub(super) async fn serve(
    broker: Arc<Broker>,
    stream: Stream,
    peer_address: SocketAddr,
    listener: Listener,
    on_login: Option<oneshot::Sender<()>>,
) -> io::Result<()> {
    broker.replicas.opened().await;
    let max_idle = broker.config().connections_max_idle.unwrap_or(FOREVER).min(FOREVER);
    let permit = Permit::new(broker.gate.clone(), listener, peer_address, &stream, max_idle);
    let (reader, writer) = hang_up::split(stream);
    let mut connection = ClientConnection {
        permit,
        on_login,
        requests: Requests::new(broker.clone(), reader),
        broker: broker.clone(),
        listener,
        peer_address,
        is_librdkafka: false,
        writer,
        unanswered: VecDeque::new(),
        blocked: false,
        is_serving: false,
        paused_until: None,
        max_idle,
    };
    connection.lift_limit_after_login();
    let ended = connection.run().await;
    // The client may have sent its last requests and hung up. They still take effect.
    let _ = timeout(DRAIN_TIMEOUT, connection.answer_all()).await;
    ended
}

impl ClientConnection {
    async fn run(&mut self) -> io::Result<()> {
        let stopping = self.broker.stopping.clone();
        let mut stopping = pin!(stopping.cancelled());
        let mut idle = pin!(sleep(self.max_idle));
        let mut last_active = Instant::now();
        // Reading one frame ahead shows a hang-up even while a request is parked.
        let mut next: Option<AdmittedRequest> = None;
        let mut alarm = self.permit.alarm();
        while !self.permit.login.has_failed() {
            if self.is_serving {
                self.permit.note_serving();
            }
            // A Fetch that is parked must bring a removed user nothing more.
            self.permit.check().inspect_err(|_| self.unanswered.clear())?;
            self.paused_until.take_if(|until| *until <= Instant::now());
            let muted_until = self.permit.muted_until().max(self.paused_until);
            self.is_serving &= !self.unanswered.is_empty() || muted_until.is_some();
            let (may_start, unanswered) = (self.may_start(), self.unanswered.len());
            if may_start && muted_until.is_none() {
                // What arrived together is answered together.
                if next.is_none() && self.requests.has_frame() {
                    let ready = self.requests.next(true, unanswered).now_or_never();
                    next = ready.transpose()?.flatten();
                }
                if let Some(request) = next.take() {
                    let expires_at = self.permit.login.expires_at();
                    self.start(request).await?;
                    if self.permit.login.expires_at() != expires_at {
                        alarm = self.permit.alarm();
                    }
                    last_active = Instant::now();
                    continue;
                }
            }
            let may_read = next.is_none() && muted_until.is_none();
            tokio::select! {
                biased;
                first = next_answer(&mut self.unanswered, &self.broker.request_durations) => {
                    self.answer_all_that_are_ready(first?).await?;
                    last_active = Instant::now();
                }
                request = self.requests.next(may_start, unanswered), if may_read => {
                    let Some(request) = request? else { return Ok(()) };
                    next = Some(request);
                }
                () = &mut stopping => return Ok(()),
                () = &mut alarm, if self.permit.needs_alarm() => alarm = self.permit.alarm(),
                () = sleep_until_some(muted_until) => last_active = Instant::now(),
                () = &mut idle, if self.unanswered.is_empty() => {
                    if last_active.elapsed() >= self.max_idle {
                        return Ok(());
                    }
                    idle.as_mut().reset(last_active + self.max_idle);
                }
            }
        }
        Err(self.permit.login.failure())
    }

    fn may_start(&self) -> bool {
        self.unanswered.is_empty() || !self.blocked && self.unanswered.len() < MAX_UNANSWERED
    }

    async fn start(&mut self, AdmittedRequest { frame, share }: AdmittedRequest) -> io::Result<()> {
        if self.permit.login.expects_raw_token() {
            let answer = self.permit.login.answer_raw_token(&frame).await;
            self.answer_login(ApiKey::SaslAuthenticate, answer);
            return Ok(());
        }
        let (header, body) = parse_request(frame).map_err(invalid)?;
        handlers::check_served(&header).map_err(invalid)?;
        if header.api_key == ApiKey::ApiVersions {
            self.is_librdkafka = handlers::names_librdkafka(header.version, body.clone());
        }
        if !matches!(
            header.api_key,
            ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate
        ) {
            self.permit.login.admit(header.api_key)?;
            self.is_serving = true;
        }
        let (rights, meter) = self.permit.terms(&header);
        let call = Call {
            broker: self.broker.clone(),
            version: header.version,
            listener: self.listener,
            client_id: header.client_id.clone(),
            peer_address: self.peer_address,
            is_librdkafka: self.is_librdkafka,
            rights,
            meter,
            share: share.map(Arc::new),
        };
        let (api, since) = (header.api_key, Instant::now());
        let owe = |answer| Owed { answer, api, since };
        match api {
            ApiKey::SaslHandshake | ApiKey::SaslAuthenticate => {
                let answer = self.permit.login.answer(&header, body).await;
                self.answer_login(api, answer.map_err(invalid)?);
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
        let delay = self.permit.login.has_failed().then(|| sleep(FAILED_LOGIN_DELAY));
        let answer = OptionFuture::from(delay).map(|_| Ok(frame.into())).boxed();
        self.unanswered.push_back(Owed { answer, api, since: Instant::now() });
        self.blocked = true;
        self.lift_limit_after_login();
    }

    fn lift_limit_after_login(&mut self) {
        if self.permit.login.is_complete() {
            self.requests.trust(self.listener != Listener::Internal);
        }
        if let Some(on_login) = self.on_login.take_if(|_| self.permit.login.user().is_some()) {
            let _ = on_login.send(());
        }
    }

    async fn answer_all_that_are_ready(&mut self, mut answers: Outgoing) -> io::Result<()> {
        while let Some(next) =
            next_answer(&mut self.unanswered, &self.broker.request_durations).now_or_never()
        {
            answers.append(next?);
        }
        let pause = answers.pause;
        // Nothing may follow half a frame.
        self.send(answers).await.inspect_err(|_| self.unanswered.clear())?;
        self.paused_until = (!pause.is_zero()).then(|| Instant::now() + pause);
        Ok(())
    }

    async fn send(&mut self, answers: Outgoing) -> io::Result<()> {
        let (held_bytes, has_moved) =
            (answers.held_bytes(&self.writer.half), AtomicBool::new(false));
        let note = || has_moved.store(true, Ordering::Relaxed);
        let mut sending = pin!(answers.send_noting(&mut self.writer.half, note));
        if let Some(sent) = sending.as_mut().now_or_never() {
            return sent;
        }
        let memory = &self.broker.memory;
        let is_free = self.listener == Listener::Internal || held_bytes <= self.broker.allowance();
        let full = || invalid("too many answers wait for their clients to read them");
        let charge = (!is_free).then(|| memory.answers.charge(held_bytes).ok_or_else(full));
        let charge = charge.transpose()?;
        let holds_requests = !self.unanswered.is_empty() || self.requests.has_frame();
        // A client that reads nothing is as idle as one that sends nothing.
        let idle_at = Instant::now() + self.max_idle;
        while Instant::now() < idle_at {
            has_moved.store(false, Ordering::Relaxed);
            tokio::select! {
                biased;
                sent = &mut sending => return sent,
                overdue = self.requests.overdue() => return Err(overdue),
                () = sleep_until(idle_at.min(Instant::now() + STALL_LIMIT)) => {}
            }
            let is_in_the_way = charge.is_some() && memory.withholds_records()
                || holds_requests && memory.waiting() > 0;
            if is_in_the_way && !has_moved.load(Ordering::Relaxed) {
                let fault = format!("an answer went unread for {STALL_LIMIT:?}");
                return Err(invalid(format!("{fault} while others waited for its memory")));
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    async fn answer_all(&mut self) -> io::Result<()> {
        while !self.unanswered.is_empty() {
            let first = next_answer(&mut self.unanswered, &self.broker.request_durations).await?;
            self.answer_all_that_are_ready(first).await?;
        }
        Ok(())
    }
}

/// Takes the oldest answer once it is ready. Never ready while none is owed.
fn next_answer(
    unanswered: &mut VecDeque<Owed>,
    durations: &RequestDurations,
) -> impl Future<Output = io::Result<Outgoing>> {
    poll_fn(|cx| {
        let Some(oldest) = unanswered.front_mut() else { return Poll::Pending };
        let answer: Result<Outgoing, CodecError> = std::task::ready!(oldest.answer.poll_unpin(cx));
        durations.observe(oldest.api, oldest.since.elapsed());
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
