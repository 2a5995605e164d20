//! Reads a connection's requests within the memory that all clients share.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_wire::{FrameReader, ReadHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

/// Requests up to this size are always read, so that heartbeats get through while writers wait.
const FREE_BYTES: usize = 64 * 1024;
/// How long a request may hold its share while its bytes trickle in.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);

/// `queued.max.request.bytes`.
pub struct MemoryBudget {
    bytes: Arc<Semaphore>,
    total: usize,
}

impl MemoryBudget {
    pub fn new(total: Option<usize>) -> Arc<Self> {
        let total = total.unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS);
        Arc::new(Self { bytes: Arc::new(Semaphore::new(total)), total })
    }

    /// A request above the whole budget takes all of it, and so is served alone.
    async fn reserve(&self, size: usize) -> OwnedSemaphorePermit {
        let share = u32::try_from(size.min(self.total)).unwrap_or(u32::MAX);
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

pub(super) struct Requests {
    pub frames: FrameReader<ReadHalf>,
    /// The operator's listener has none, so that a crowded broker can still be operated.
    budget: Option<Arc<MemoryBudget>>,
    arriving: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Requests {
    pub fn new(frames: FrameReader<ReadHalf>, budget: Option<Arc<MemoryBudget>>) -> Self {
        Self { frames, budget, arriving: None }
    }

    /// The next request; `None` if the client has hung up. While the budget is spent, a large one
    /// stays in its socket, which slows its sender. Cancel-safe.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let Some(size) = self.frames.next_size().await? else { return Ok(None) };
        let Some(budget) = self.budget.as_ref().filter(|_| size > FREE_BYTES) else {
            return self.frames.next().await;
        };
        let deadline = match &self.arriving {
            Some((_, deadline)) => *deadline,
            None => {
                self.arriving.insert((budget.reserve(size).await, Instant::now() + ARRIVAL_LIMIT)).1
            }
        };
        let frame = timeout_at(deadline, self.frames.next()).await??;
        let charge = |(frame, (_share, _))| Bytes::from_owner(Charged { frame, _share });
        Ok(frame.zip(self.arriving.take()).map(charge))
    }
}
