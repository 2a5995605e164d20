//! The blocks that consumers are reading, or are about to, within a fixed amount of memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use evenkeel_metadata::PartitionId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::{Folder, Key, Place, Records, SegmentId, Store, StoreError, buffers};

/// A block that a consumer is in the middle of is safe from others for this long after each read.
const KEPT: Duration = Duration::from_secs(2);
/// Until then a failure is the answer, so that consumers' retries don't hammer the store.
const FAILURE_KEPT: Duration = Duration::from_millis(500);
/// After this a block is dropped, so that a broker without such consumers holds none.
const IDLE: Duration = Duration::from_secs(30);
/// Counted for each block besides its bytes. It also bounds the number of requests at once.
const OVERHEAD_BYTES: u64 = 128 << 10;

type BlockId = (PartitionId, SegmentId, usize);

pub struct BlockCache {
    store: Store,
    most_bytes: u64,
    slots: Mutex<Slots>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Slots {
    by_id: BTreeMap<BlockId, Slot>,
    bytes: u64,
    /// Of those, what no consumer is known to be done with.
    wanted_bytes: u64,
}

struct Slot {
    /// `None` while it is downloaded.
    outcome: Option<Result<Arc<Records>, StoreError>>,
    bytes: u64,
    used: Instant,
    is_wanted: bool,
}

impl BlockCache {
    pub fn new(store: Store, most_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            store,
            most_bytes,
            slots: Mutex::default(),
            changes: watch::Sender::new(()),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.slots.lock().bytes
    }

    /// Fires when a download ends, or there may be room for another.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// The first of `places`, if it is here. Downloads it otherwise, and those after it, as there is room.
    pub fn get(
        self: &Arc<Self>,
        partition: PartitionId,
        places: &[Place],
    ) -> Poll<Result<Arc<Records>, StoreError>> {
        let (slots, now) = (&mut *self.slots.lock(), Instant::now());
        let mut outcome = None;
        for (ahead, place) in places.iter().enumerate() {
            let (id, bytes) = (
                (partition, place.segment.id, place.index),
                place.block().bytes() + OVERHEAD_BYTES,
            );
            let has_failed = |slot: &Slot| matches!(slot.outcome, Some(Err(_)));
            if slots
                .by_id
                .get(&id)
                .is_some_and(|it| has_failed(it) && it.used + FAILURE_KEPT <= now)
            {
                slots.remove(&id);
            }
            match slots.by_id.get_mut(&id) {
                Some(slot) => {
                    slot.used = if has_failed(slot) { slot.used } else { now };
                    outcome = outcome.or(slot.outcome.clone().filter(|_| ahead == 0));
                }
                // Half is left for the blocks that other consumers are waiting for.
                None if ahead > 0 && slots.wanted_bytes + bytes > self.most_bytes / 2 => break,
                None => {
                    if !slots.make_room(bytes, self.most_bytes, now) {
                        break;
                    }
                    slots.insert(id, Slot { outcome: None, bytes, used: now, is_wanted: true });
                    tokio::spawn(self.clone().download(id, place.clone()));
                }
            }
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Notes that a consumer has read a block to its end, so that it is the first to give way.
    pub fn release(&self, partition: PartitionId, place: &Place) {
        let Slots { by_id, wanted_bytes, .. } = &mut *self.slots.lock();
        if let Some(slot) = by_id.get_mut(&(partition, place.segment.id, place.index))
            && std::mem::take(&mut slot.is_wanted)
        {
            *wanted_bytes -= slot.bytes;
            self.changes.send_replace(());
        }
    }

    /// Call it now and then.
    pub fn drop_idle(&self) {
        buffers::drop_idle();
        let (slots, now) = (&mut *self.slots.lock(), Instant::now());
        while slots.evict(|slot| slot.used + if slot.is_wanted { IDLE } else { KEPT } <= now) {}
    }

    async fn download(self: Arc<Self>, id: BlockId, place: Place) {
        let key = Key::Segment(Folder::Segments, id.0, id.1);
        let outcome = place.segment.read(&self.store, &key, place.index).await;
        if let Some(slot) = self.slots.lock().by_id.get_mut(&id) {
            (slot.outcome, slot.used) = (Some(outcome.map(Arc::new)), Instant::now());
        }
        self.changes.send_replace(());
    }
}

impl Slots {
    /// A block that is larger than the whole is let in alone.
    fn make_room(&mut self, bytes: u64, most_bytes: u64, now: Instant) -> bool {
        // What has been read is kept only a little: its memory is then still in the processor's cache.
        let is_crowded = |slots: &Self| slots.bytes - slots.wanted_bytes > most_bytes / 8;
        while is_crowded(self) && self.evict(|slot| !slot.is_wanted) {}
        while self.bytes > 0 && self.bytes + bytes > most_bytes {
            if !self.evict(|slot| !slot.is_wanted || slot.used + KEPT <= now) {
                return false;
            }
        }
        true
    }

    /// Drops the block that was used longest ago among those that `may_go`, if any.
    fn evict(&mut self, may_go: impl Fn(&Slot) -> bool) -> bool {
        let candidates = self.by_id.iter().filter(|(_, it)| it.outcome.is_some() && may_go(it));
        let oldest = candidates.min_by_key(|(_, slot)| (slot.is_wanted, slot.used)).map(|it| *it.0);
        oldest.inspect(|id| self.remove(id)).is_some()
    }

    fn insert(&mut self, id: BlockId, slot: Slot) {
        self.bytes += slot.bytes;
        self.wanted_bytes += slot.bytes;
        self.by_id.insert(id, slot);
    }

    fn remove(&mut self, id: &BlockId) {
        if let Some(slot) = self.by_id.remove(id) {
            self.bytes -= slot.bytes;
            self.wanted_bytes -= if slot.is_wanted { slot.bytes } else { 0 };
        }
    }
}
