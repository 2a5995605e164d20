//! Reuses the buffers of blocks. The kernel clears each page of a new one, which costs more than filling it.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Sizes are rounded up to this, and smaller buffers come from the allocator's own heap.
const STEP_BYTES: usize = 256 << 10;
const IDLE: Duration = Duration::from_secs(1);

/// Those that are free, oldest first, and since when.
static FREE: Mutex<Vec<(Vec<u8>, Instant)>> = Mutex::new(Vec::new());

/// Bytes that may be left from an earlier use.
pub(crate) struct Buffer {
    room: Vec<u8>,
    len: usize,
}

impl Buffer {
    /// A new one takes the place of as much free memory, so the two together never pass their peak in use.
    pub(crate) fn new(len: usize) -> Self {
        if len < STEP_BYTES {
            return Self { room: vec![0; len], len };
        }
        let (size, mut free) = (len.next_multiple_of(STEP_BYTES), FREE.lock());
        if let Some(at) =
            free.iter().rposition(|(room, _)| (len..=size + size / 4).contains(&room.len()))
        {
            return Self { room: free.remove(at).0, len };
        }
        let mut freed = 0;
        free.retain(|(room, _)| {
            let is_enough = freed >= size;
            freed += room.len();
            is_enough
        });
        Self { room: vec![0; size], len }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.room[..self.len]
    }

    pub(crate) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.room[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len >= STEP_BYTES {
            FREE.lock().push((std::mem::take(&mut self.room), Instant::now()));
        }
    }
}

pub(crate) fn drop_idle() {
    FREE.lock().retain(|(_, since)| since.elapsed() < IDLE);
}
