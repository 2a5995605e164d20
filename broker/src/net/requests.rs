//! Reads a connection's requests within the memory that all clients share.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_protocol::{FrameReader, ReadHalf, decoded_size, parse_request};
use kafka_protocol::messages::ApiKey;
use tokio::time::{Instant, sleep, timeout};

use crate::broker::Broker;
use crate::memory::{Budget, Charge, LIMITS, Share};

/// A stranger can make the broker hold no more than this.
const MAX_FRAME_BEFORE_LOGIN: usize = 64 * 1024;
/// Requests up to this size have a budget of their own, and get through while writers wait.
const SMALL_BYTES: usize = 64 * 1024;
/// While a request waits, TLS holds one of its records decrypted, and room for the next.
const TLS_BUFFER_BYTES: usize = 36 * 1024;
/// Handling takes this, and a multiple of the decoded request for its work and its answer.
const HANDLING_BYTES: (usize, usize) = (1024, 4);
/// How long a request may hold its share while its bytes trickle in.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);
/// How long a request or an answer may stand still, once others wait for its memory.
pub(super) const STALL_LIMIT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How often a request that is held back by unsent answers looks at them again.
const ANSWERS_INTERVAL: Duration = Duration::from_millis(50);

/// A request that gives its share back when the last piece of it is dropped.
struct Charged {
    frame: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.frame
    }
}

/// A request that has its share, and not yet all its bytes.
struct Arrival {
    budget: Arc<Budget>,
    share: Share,
    since: Instant,
    bytes: usize,
    grew_at: Instant,
}

/// A request that there is memory to handle.
pub(super) struct AdmittedRequest {
    pub frame: Bytes,
    /// Of [`Memory::handling`](crate::memory::Memory::handling).
    pub share: Option<Share>,
}

pub(super) struct Requests {
    broker: Arc<Broker>,
    frames: FrameReader<ReadHalf>,
    is_tls: bool,
    /// A stranger takes no share, and so can keep none from others. Nor does the operator, so
    /// that a crowded broker can still be operated.
    takes_shares: bool,
    tls_buffers: Option<Charge>,
    arriving: Option<Arrival>,
    /// Has all its bytes, and waits for memory to be handled in.
    arrived: Option<Bytes>,
}

impl Requests {
    /// Reads a stranger's requests, until [`Self::trust`].
    pub fn new(broker: Arc<Broker>, source: ReadHalf) -> Self {
        Self {
            is_tls: matches!(source, ReadHalf::Buffered(_)),
            frames: FrameReader::new(source, MAX_FRAME_BEFORE_LOGIN.min(broker.allowance())),
            broker,
            takes_shares: false,
            tls_buffers: None,
            arriving: None,
            arrived: None,
        }
    }

    /// Allows requests of any size that the broker takes.
    pub fn trust(&mut self, takes_shares: bool) {
        let configured = self.broker.config().socket_request_max_bytes;
        self.frames.set_max_size(configured.min(LIMITS.one_request_bytes()));
        self.takes_shares = takes_shares;
    }

    /// Whether the next request has been read from the socket.
    pub fn has_frame(&self) -> bool {
        self.arrived.is_some() || self.frames.has_frame()
    }

    /// The next request; `None` if the client has hung up. One that needs a share stays in its
    /// socket, which slows its sender, while the budget is spent, and until it `may_start`: it
    /// would otherwise hold its share for as long as an earlier request is parked. Cancel-safe.
    pub async fn next(
        &mut self,
        may_start: bool,
        unanswered: usize,
    ) -> io::Result<Option<AdmittedRequest>> {
        if self.arrived.is_none() {
            self.arrived = self.next_frame(may_start).await?;
        }
        let share = match &self.arrived {
            Some(_) if !may_start => pending().await,
            // The writes that a connection has in flight divide its allowance.
            Some(frame) if self.takes_shares => {
                let free = self.broker.allowance() / (unanswered + 1);
                reserve_handling(&self.broker, frame, free).await?
            }
            _ => None,
        };
        Ok(self.arrived.take().map(|frame| AdmittedRequest { frame, share }))
    }

    async fn next_frame(&mut self, may_start: bool) -> io::Result<Option<Bytes>> {
        // An idle connection waits here, so the allowance is as of when its bytes come.
        let next_size = poll_fn(|cx| {
            self.frames.limit_read_ahead(self.broker.allowance());
            pin!(self.frames.next_size()).poll(cx)
        });
        let Some(size) = next_size.await? else { return Ok(None) };
        if self.arriving.is_none() {
            if !self.takes_shares || size <= self.broker.allowance() {
                self.tls_buffers = None;
                return self.frames.next().await;
            }
            self.reserve(size, may_start).await?;
        }
        let frame = loop {
            match timeout(CHECK_INTERVAL, self.frames.next()).await {
                Ok(frame) => break frame?,
                Err(_) => self.check_arrival()?,
            }
        };
        self.tls_buffers = None;
        let charge =
            |(frame, it): (_, Arrival)| Bytes::from_owner(Charged { frame, _share: it.share });
        Ok(frame.zip(self.arriving.take()).map(charge))
    }

    async fn reserve(&mut self, size: usize, may_start: bool) -> io::Result<()> {
        let memory = &self.broker.memory;
        if self.is_tls && self.tls_buffers.is_none() {
            let full = || invalid("too many requests over TLS wait for memory".into());
            self.tls_buffers = Some(memory.connections.charge(TLS_BUFFER_BYTES).ok_or_else(full)?);
        }
        if !may_start {
            return pending().await;
        }
        let budget =
            if size > SMALL_BYTES { &memory.large_requests } else { &memory.small_requests };
        let (share, now) = (budget.reserve(size).await, Instant::now());
        let budget = budget.clone();
        self.arriving = Some(Arrival { budget, share, since: now, bytes: 0, grew_at: now });
        Ok(())
    }

    /// Ends if a request has held its share too long. For while [`Self::next`] is not being called.
    pub async fn overdue(&mut self) -> io::Error {
        while self.arriving.is_some() {
            sleep(CHECK_INTERVAL).await;
            if let Err(error) = self.check_arrival() {
                return error;
            }
        }
        pending().await
    }

    fn check_arrival(&mut self) -> io::Result<()> {
        let Some(arrival) = &mut self.arriving else { return Ok(()) };
        if self.frames.arrived() > arrival.bytes {
            (arrival.bytes, arrival.grew_at) = (self.frames.arrived(), Instant::now());
        }
        let fault = if arrival.since.elapsed() >= ARRIVAL_LIMIT {
            format!("a request took over {ARRIVAL_LIMIT:?} to arrive")
        } else if arrival.grew_at.elapsed() >= STALL_LIMIT && arrival.budget.waiting() > 0 {
            format!("a request stalled for {STALL_LIMIT:?} while others waited for its memory")
        } else {
            return Ok(());
        };
        self.arriving = None;
        Err(invalid(fault))
    }
}

/// Waits until there is memory to decode and answer a request.
async fn reserve_handling(
    broker: &Broker,
    frame: &Bytes,
    free: usize,
) -> io::Result<Option<Share>> {
    // What is malformed is refused when it starts, before anything is allocated for it.
    let Ok((header, body)) = parse_request(frame.clone()) else { return Ok(None) };
    let (base, factor) = HANDLING_BYTES;
    let bytes = base + factor * decoded_size(&header, &body).unwrap_or(0);
    let (api, limit) = (header.api_key, LIMITS.one_request_bytes());
    if bytes > limit {
        return Err(invalid(format!(
            "a {api:?} request would take {bytes} bytes of memory, and one may have {limit}"
        )));
    }
    // Their answers are small or, for Fetch, cut down to what there is room for.
    let always_starts = matches!(
        api,
        ApiKey::Produce | ApiKey::Fetch | ApiKey::Heartbeat | ApiKey::ConsumerGroupHeartbeat
    );
    while !always_starts && broker.memory.withholds_answers() {
        sleep(ANSWERS_INTERVAL).await;
    }
    if bytes <= free {
        return Ok(None);
    }
    Ok(Some(broker.memory.handling.reserve(bytes).await))
}

fn invalid(fault: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, fault)
}
