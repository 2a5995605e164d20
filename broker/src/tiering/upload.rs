//! Cuts ranges of a log into objects, and sends several at once.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use evenkeel_host::spawn_blocking;
use evenkeel_log::{Log, ReadError};
use evenkeel_replication::Isolation;
use evenkeel_tier::{BlockSource, Change, Folder, Key, Lineage, Segment, SegmentId, Upload};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Tiering;
use super::leadership::Leadership;
use crate::clock;
use crate::memory::LIMITS;

/// Enough for one request to be worth its price, and little enough to be a move's whole copy.
const OBJECT_BYTES: usize = 32 << 20;
/// What a consumer downloads at least.
const BLOCK_BYTES: usize = 4 << 20;
/// One connection to S3 is slower than a busy partition.
const OBJECTS_AT_ONCE: usize = 4;

pub(super) fn object_bytes() -> usize {
    OBJECT_BYTES.min(LIMITS.upload_bytes() / 2)
}

/// What is to be uploaded.
pub(super) struct Order {
    pub folder: Folder,
    pub term: u64,
    pub previous: Option<SegmentId>,
    /// All must be stable.
    pub offsets: Range<i64>,
    /// From here on, an object is made only if it is full, or ends a segment.
    pub flush_below: i64,
}

/// An object that is in the store.
pub(super) struct Sent {
    pub segment: Arc<Segment>,
    pub has_gaps: bool,
}

impl Tiering {
    /// Uploads and records all that is due.
    pub(super) async fn upload(
        self: &Arc<Self>,
        leadership: &Arc<Leadership>,
    ) -> anyhow::Result<()> {
        let claimed = self.claim(leadership).await?;
        let term = claimed.term().context("the partition is not claimed")?;
        let head = |lineage: &Lineage| (lineage.offsets().end, lineage.last_below(i64::MAX));
        let (from, previous) =
            leadership.with_lineage(head).context("the partition is not claimed")?;
        drop(claimed);
        if !self.uploads(leadership) {
            return Ok(());
        }
        let (stable_end, appended_bytes) = leadership.with(|replica| {
            (replica.readable_end(Isolation::Committed), replica.log().appended_bytes())
        })?;
        let flush_below = leadership.schedule.lock().flush_below;
        let order = Order {
            folder: Folder::Segments,
            term,
            previous,
            offsets: from..stable_end,
            flush_below,
        };

        let mut objects = self.send(leadership, order);
        while let Some(sent) = objects.next().await {
            let mut claimed = self.claim(leadership).await?;
            if claimed.term() != Some(term) {
                return Ok(());
            }
            let segment = match sent {
                Ok(sent) => sent.segment,
                Err(error) => {
                    return claimed.change(leadership.giving_up(), |_| ()).await.and(Err(error));
                }
            };
            let change = Change {
                add: vec![segment.clone()],
                serial: segment.id.serial,
                ..Change::default()
            };
            claimed.change(change, |lineage| lineage.push(segment)).await?;
        }
        leadership.schedule.lock().look_at_bytes = appended_bytes + object_bytes() as u64 / 4;
        Ok(())
    }

    /// The objects in order. Those that are under way when the stream is dropped still arrive.
    pub(super) fn send(
        self: &Arc<Self>,
        leadership: &Arc<Leadership>,
        order: Order,
    ) -> BoxStream<'static, anyhow::Result<Sent>> {
        let start = (self.clone(), leadership.clone(), order);
        let tasks = stream::try_unfold(start, async |(this, leadership, mut order)| {
            let turn = this.uploads.clone().acquire_owned().await?;
            let sources =
                leadership.with(|replica| replica.with_log(|log| next_object(log, &order)))??;
            let Some(end) = sources.last().map(|last| last.slice.next_offset) else {
                return anyhow::Ok(None);
            };
            let id = leadership.new_id(order.term);
            let ids = (id, order.previous.replace(id));
            let base_offset = std::mem::replace(&mut order.offsets.start, end);
            let key = Key::Segment(order.folder, leadership.partition.id, id);
            let (store, memory) = (this.verified_store()?.clone(), this.upload_memory.clone());
            let task = tokio::spawn(async move {
                let _held =
                    (turn, memory.reserve(sources.iter().map(|it| it.slice.len).sum()).await);
                let read = move || Upload::read(ids, base_offset, &sources, clock::now().unix_ms);
                let Upload { segment, parts, has_gaps } = spawn_blocking(read).await??;
                store.put(&key, parts).await?;
                anyhow::Ok(Sent { segment: Arc::new(segment), has_gaps })
            });
            Ok(Some((async { task.await? }, (this, leadership, order))))
        });
        tasks.try_buffered(OBJECTS_AT_ONCE).boxed()
    }
}

/// The blocks of the order's next object; none if that is not due.
fn next_object(log: &mut Log, order: &Order) -> Result<Vec<BlockSource>, ReadError> {
    let Range { start, end } = order.offsets;
    // Retention then has no coarser steps in the store than it would have here.
    let segment_end = Some(log.segment_end(start))
        .filter(|&end| order.folder == Folder::Segments && end <= log.open_segment().0);
    let below = segment_end.map_or(end, |segment_end| segment_end.min(end));
    let block_bytes =
        BLOCK_BYTES.min(object_bytes() / 4).min(log.config().segment_bytes as usize / 4);
    let (mut sources, mut offset, mut bytes) = (Vec::new(), start, 0);
    while offset < below
        && bytes + block_bytes <= object_bytes()
        && let Some(mut slice) = log.read(offset, below, block_bytes, true)?
    {
        // Compaction may have left a gap after its last batch.
        slice.next_offset = slice.next_offset.min(below);
        let aborted = log.aborted_between(offset, slice.next_offset);
        (offset, bytes) = (slice.next_offset, bytes + slice.len);
        sources.push(BlockSource { slice, aborted });
    }
    let is_due = start < order.flush_below || offset < end || Some(offset) == segment_end;
    Ok(if is_due { sources } else { Vec::new() })
}
