//! How much of the broker's memory each use may take. `docs/limits.md` has the same table.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::LazyLock;

use super::cgroup;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Where there is no `/proc` to ask.
const ASSUMED_BYTES: u64 = 4 << 30;

/// The limit is the process's, and is read once.
pub static LIMITS: LazyLock<Limits> = LazyLock::new(|| {
    let read = |path: &Path| read_to_string(path).unwrap_or_default();
    let machine = cgroup::machine_bytes(read).unwrap_or(ASSUMED_BYTES);
    let container = cgroup::limit_bytes(read).filter(|&limit| limit < machine);
    let bytes = usize::try_from(container.unwrap_or(machine)).unwrap_or(usize::MAX);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Limits { bytes, is_of_cgroup: container.is_some(), cores }
});

/// The memory that the broker may use, and what follows from it.
pub struct Limits {
    pub bytes: usize,
    /// If not, it is the machine's.
    is_of_cgroup: bool,
    cores: usize,
}

impl Limits {
    pub(super) fn large_request_bytes(&self) -> usize {
        self.bytes / 8
    }

    pub(super) fn small_request_bytes(&self) -> usize {
        self.bytes / 32
    }

    pub(super) fn handling_bytes(&self) -> usize {
        self.bytes / 16
    }

    pub(super) fn parked_bytes(&self) -> usize {
        self.bytes / 16
    }

    pub(super) fn answer_bytes(&self) -> usize {
        self.bytes / 16
    }

    pub(super) fn connection_bytes(&self) -> usize {
        self.bytes / 8 * 3
    }

    /// The most that one request may take, as it arrives or once it is decoded.
    pub fn one_request_bytes(&self) -> usize {
        self.bytes / 4
    }

    /// What a connection takes, in the kernel too, with the least [`Self::allowance`].
    pub fn bytes_per_connection(is_tls: bool) -> usize {
        if is_tls { 20 * KIB } else { 10 * KIB }
    }

    /// A sixth of the connections' bytes is left for TLS to buffer their requests in.
    pub fn connections(&self, is_tls: bool) -> usize {
        self.connection_bytes() / 6 * 5 / Self::bytes_per_connection(is_tls)
    }

    /// How many connections the internal or the HTTP port holds of those that have proved nothing.
    pub fn strangers(&self) -> usize {
        (self.bytes / (4 * MIB)).min(256)
    }

    /// The size up to which a connection's request, long poll or answer needs no share. However
    /// many connections there are, a heartbeat's is less.
    pub fn allowance(&self, connections: usize) -> usize {
        (self.bytes / 32 / connections.max(1)).clamp(2 * KIB, 64 * KIB)
    }

    /// The size for each of a new socket's two buffers, or `None` to let the kernel grow them.
    /// Those count against a cgroup's limit, and can't be reclaimed.
    pub fn socket_buffer_bytes(&self, connections: usize) -> Option<usize> {
        /// With Linux's defaults, a socket's buffers grow to about this.
        const GROWN_BYTES: usize = 8 * MIB;
        let each = self.bytes / 8 / connections.max(1);
        // The kernel doubles what it is asked for. Far below a packet of loopback's, TCP crawls.
        (self.is_of_cgroup && each < GROWN_BYTES).then(|| (each / 4).max(32 * KIB))
    }

    /// Each thread keeps buffers for decompression, and memory of the allocator's.
    pub fn threads(&self) -> Option<usize> {
        Some((self.bytes / (64 * MIB)).max(2)).filter(|&threads| threads < self.cores)
    }

    /// How many arenas the allocator may have. No more threads than cores allocate at once.
    pub(super) fn arenas(&self) -> usize {
        (self.bytes / (128 * MIB)).clamp(1, self.cores)
    }

    /// How much free memory each arena may keep, if there is that much to spare.
    pub(super) fn kept_free_bytes(&self) -> Option<usize> {
        Some(32 * MIB).filter(|bytes| bytes * self.arenas() <= self.bytes / 32)
    }

    /// What a batch may inflate to: on all threads at once, and on one at a time.
    pub fn inflated_bytes(&self) -> (usize, usize) {
        (self.bytes / 32 / self.threads().unwrap_or(self.cores), self.bytes / 16)
    }

    /// For appends that are yet to reach their segments. More would save little.
    pub fn deferred_bytes(&self) -> usize {
        (self.bytes / 32).min(64 * MIB)
    }

    /// For objects on their way to the store. More would upload no faster.
    pub fn upload_bytes(&self) -> usize {
        (self.bytes / 16).min(128 * MIB)
    }

    /// For the blocks that consumers read from the store.
    pub fn remote_read_bytes(&self) -> usize {
        (self.bytes / 16).min(512 * MIB)
    }

    pub fn fetch_session_bytes(&self) -> usize {
        self.bytes / 32
    }

    pub fn compaction_key_bytes(&self) -> usize {
        self.bytes / 16
    }

    /// A follower holds a frame on each of two connections to each leader.
    pub fn replication_frame_bytes(&self, brokers: usize) -> usize {
        (self.bytes / 16 / (2 * brokers.max(1))).max(64 * KIB)
    }

    pub fn member_bytes(&self) -> usize {
        self.bytes / 16
    }

    /// A group with a few offsets takes about 2 KiB.
    pub fn groups(&self) -> usize {
        self.bytes / 8 / (2 * KIB)
    }

    /// A transactional id takes about 512 bytes.
    pub fn transactional_ids(&self) -> usize {
        self.bytes / 16 / 512
    }
}
