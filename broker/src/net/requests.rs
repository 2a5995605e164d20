//! Reads a connection's requests within the memory that all clients share.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_wire::{FrameReader, ReadHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

/// Requests up to this size are always read, so that heartbeats get through while writers wait.
const FREE_BYTES: usize = 64 * 1024;
/// How long a request may hold its share while its bytes trickle in.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);
/// How long it may go without a byte, once others wait.
const STALL_LIMIT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// `queued.max.request.bytes`.
pub struct MemoryBudget {
    bytes: Arc<Semaphore>,
    total: usize,
    waiting: AtomicUsize,
}

/// Counts one request as waiting, until it has its share or gives up.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl MemoryBudget {
    pub fn new(total: Option<usize>) -> Arc<Self> {
        let total = total.unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS);
        Arc::new(Self {
            bytes: Arc::new(Semaphore::new(total)),
            total,
            waiting: AtomicUsize::new(0),
        })
    }

    /// The bytes that requests hold.
    pub fn used(&self) -> usize {
        self.total - self.bytes.available_permits()
    }

    /// How many requests wait for their share.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::Relaxed)
    }

    /// A request above the whole budget takes all of it, and so is served alone.
    async fn reserve(&self, size: usize) -> OwnedSemaphorePermit {
        let share = u32::try_from(size.min(self.total)).unwrap_or(u32::MAX);
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        self.bytes.clone().acquire_many_owned(share).await.expect("the budget is never closed")
    }
}

/// A request that gives its share back when the last piece of it is dropped.
struct Charged {
    frame: Bytes,
    _share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.frame
    }
}

/// A request that has its share, and not yet all its bytes.
struct Arrival {
    share: OwnedSemaphorePermit,
    since: Instant,
    bytes: usize,
    grew_at: Instant,
}

pub(super) struct Requests {
    pub frames: FrameReader<ReadHalf>,
    /// The operator's listener has none, so that a crowded broker can still be operated.
    budget: Option<Arc<MemoryBudget>>,
    arriving: Option<Arrival>,
}

impl Requests {
    pub fn new(frames: FrameReader<ReadHalf>, budget: Option<Arc<MemoryBudget>>) -> Self {
        Self { frames, budget, arriving: None }
    }

    /// The next request; `None` if the client has hung up. A large one stays in its socket, which
    /// slows its sender, while the budget is spent, and until it `may_start`: it would otherwise
    /// hold its share for as long as an earlier request is parked. Cancel-safe.
    pub async fn next(&mut self, may_start: bool) -> io::Result<Option<Bytes>> {
        let Some(size) = self.frames.next_size().await? else { return Ok(None) };
        let Some(budget) = self.budget.as_ref().filter(|_| size > FREE_BYTES) else {
            return self.frames.next().await;
        };
        if self.arriving.is_none() {
            if !may_start {
                return pending().await;
            }
            let (share, now) = (budget.reserve(size).await, Instant::now());
            self.arriving = Some(Arrival { share, since: now, bytes: 0, grew_at: now });
        }
        let frame = loop {
            match timeout(CHECK_INTERVAL, self.frames.next()).await {
                Ok(frame) => break frame?,
                Err(_) => self.check_arrival()?,
            }
        };
        let charge =
            |(frame, it): (_, Arrival)| Bytes::from_owner(Charged { frame, _share: it.share });
        Ok(frame.zip(self.arriving.take()).map(charge))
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
        let (Some(arrival), Some(budget)) = (&mut self.arriving, &self.budget) else {
            return Ok(());
        };
        if self.frames.arrived() > arrival.bytes {
            (arrival.bytes, arrival.grew_at) = (self.frames.arrived(), Instant::now());
        }
        let fault = if arrival.since.elapsed() >= ARRIVAL_LIMIT {
            format!("a request took over {ARRIVAL_LIMIT:?} to arrive")
        } else if arrival.grew_at.elapsed() >= STALL_LIMIT && budget.waiting() > 0 {
            format!("a request stalled for {STALL_LIMIT:?} while others waited for its memory")
        } else {
            return Ok(());
        };
        self.arriving = None;
        Err(io::Error::new(io::ErrorKind::InvalidData, fault))
    }
}
