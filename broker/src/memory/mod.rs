//! Divides the memory that the broker may use, so that clients can slow it but not get it killed.

mod allocator;
mod budget;
mod cgroup;
mod limits;

use std::sync::Arc;

pub use allocator::{release_free_memory_forever, tune_allocator};
pub use budget::{Budget, Charge, Pool, Share};
pub use limits::{LIMITS, Limits};

/// What all clients' connections draw on.
pub struct Memory {
    /// For the bytes of requests over 64 KiB.
    pub large_requests: Arc<Budget>,
    /// For smaller ones, which so never queue behind those.
    pub small_requests: Arc<Budget>,
    /// For a request's decoded form, and all else that it needs until it is answered or parked.
    pub handling: Arc<Budget>,
    /// For long polls. It is theirs alone, since they hold it for as long as their clients like.
    pub parked: Pool,
    /// For answers that their sockets have not taken yet.
    pub answers: Pool,
    /// For connections themselves, and what TLS buffers of their requests.
    pub connections: Pool,
    /// Held while a batch inflates to more than every thread may hold at once.
    pub inflating: tokio::sync::Mutex<()>,
}

impl Memory {
    /// `queued_max_request_bytes` can only lower what the limit allows.
    pub fn new(queued_max_request_bytes: Option<usize>) -> Self {
        let queued = queued_max_request_bytes.unwrap_or(usize::MAX);
        Self {
            large_requests: Budget::new(LIMITS.large_request_bytes().min(queued)),
            small_requests: Budget::new(LIMITS.small_request_bytes()),
            handling: Budget::new(LIMITS.handling_bytes()),
            parked: Pool::new(LIMITS.parked_bytes()),
            answers: Pool::new(LIMITS.answer_bytes()),
            connections: Pool::new(LIMITS.connection_bytes()),
            inflating: Default::default(),
        }
    }

    /// How many requests wait for a share.
    pub fn waiting(&self) -> usize {
        self.large_requests.waiting() + self.small_requests.waiting() + self.handling.waiting()
    }

    /// Whether unsent answers leave no room for more records. The rest is kept for other answers.
    pub fn withholds_records(&self) -> bool {
        self.answers.used() > self.answers.total() / 2
    }

    /// Whether they leave none for other answers either, so that requests should not start.
    pub fn withholds_answers(&self) -> bool {
        self.answers.used() > self.answers.total() / 4 * 3
    }
}
