//! Bytes that connections share: a [`Budget`] is waited for, and a [`Pool`] refuses.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Part of a [`Budget`], until it is dropped.
pub type Share = OwnedSemaphorePermit;

/// Gives out shares in the order in which they were asked for.
pub struct Budget {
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

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        let total = total.clamp(1, Semaphore::MAX_PERMITS);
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
    pub async fn reserve(&self, size: usize) -> Share {
        let share = u32::try_from(size.min(self.total)).unwrap_or(u32::MAX);
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        self.bytes.clone().acquire_many_owned(share).await.expect("the budget is never closed")
    }
}

/// Counts memory that can't wait its turn, because it is in use already.
pub struct Pool {
    used: Arc<AtomicUsize>,
    total: usize,
}

/// Part of a [`Pool`], until it is dropped.
pub struct Charge {
    used: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Pool {
    pub fn new(total: usize) -> Self {
        Self { used: Arc::default(), total }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// `None` if the pool is full. The last charge may overdraw it, so that none is too large.
    pub fn charge(&self, bytes: usize) -> Option<Charge> {
        let before = self.used.fetch_add(bytes, Ordering::Relaxed);
        Some(Charge { used: self.used.clone(), bytes }).filter(|_| before < self.total)
    }
}
