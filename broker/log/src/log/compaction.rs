//! When to compact, and the job that does it, a group of segments at a time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::Log;
use super::draft::{DraftSegment, Lease};
use crate::batch::{Batch, Header};
use crate::cleaner::{self, Cleaner, Verdict};
use crate::disk::File;
use crate::folder::Report;
use crate::scan::{BULK_BYTES, ScanError, Scanner};
use crate::segment::Segment;

/// What bounds one pass of compaction.
#[derive(Clone, Copy, Debug)]
pub struct CompactionLimits {
    pub high_watermark: i64,
    /// The lowest [`Log::compacted_offset`] of all replicas. Tombstones and markers go only below
    /// it, or a replica that was away could keep what they deleted.
    pub compacted_everywhere: i64,
    /// How many distinct keys a pass may hold, at up to 90 bytes each. It stops short at that.
    pub max_keys: usize,
}

/// A pass of compaction. Call [`Compaction::run`] with no lock held, then
/// [`Log::finish_compaction`], for as long as that returns true.
#[derive(Debug)]
#[must_use]
pub struct Compaction {
    lease: Lease,
    cleaner: Cleaner,
    segment_bytes: u64,
    waiting: VecDeque<Segment>,
    has_learnt: bool,
    /// The last step's result: a draft, unless nothing changed.
    step: Option<io::Result<Option<DraftSegment>>>,
    /// Freeing a large file is slow, so the one that a swap replaces is closed here, outside the lock.
    replaced: Option<Arc<dyn File>>,
}

impl Log {
    /// Below this, no record is left that a later one below it made obsolete, even after a crash.
    pub fn compacted_offset(&self) -> i64 {
        self.durability.saved.compacted_offset
    }

    /// A pass of compaction, if the policy, the lags and the dirty ratio call for one.
    ///
    /// There is none while [`Log::needs_checkpoint`].
    pub fn compaction_job(&mut self, limits: CompactionLimits, now_ms: i64) -> Option<Compaction> {
        if !self.config.compact || self.needs_checkpoint() {
            return None;
        }
        let (config, dirty_from) = (&self.config, self.compacted_offset.max(self.start_offset));
        let stable_offset = self.stable_offset(limits.high_watermark);
        let age_ms = |since_ms: i64| now_ms.saturating_sub(since_ms);
        let cleanable = self.sealed_segments().iter().take_while(|segment| {
            let lag_ms = config.min_compaction_lag_ms;
            let too_young = lag_ms > 0 && age_ms(segment.newest_ms(now_ms)) < lag_ms;
            segment.summary.damaged_at.is_none()
                && segment.end().offset <= stable_offset
                && (segment.end().offset <= dirty_from || !too_young)
        });
        let cleanable = &self.segments[..cleanable.count()];
        let dirty =
            &cleanable[cleanable.partition_point(|segment| segment.end().offset <= dirty_from)..];
        let bytes = |segments: &[Segment]| segments.iter().map(Segment::size).sum::<u64>() as f64;
        let removable_below = limits.compacted_everywhere.min(self.compacted_offset());

        let dirty_enough = dirty.first().is_some_and(|oldest| {
            bytes(dirty) >= config.min_cleanable_dirty_ratio * bytes(cleanable)
                || oldest
                    .summary
                    .first_append_ms
                    .is_some_and(|ms| age_ms(ms) >= config.max_compaction_lag_ms)
        });
        let tombstones_due = cleanable.iter().any(|segment| {
            segment.end().offset <= removable_below
                && segment.summary.delete_horizon_ms.is_some_and(|horizon| horizon <= now_ms)
        });
        (dirty_enough || tombstones_due).then(|| Compaction {
            lease: self.lease(),
            cleaner: Cleaner {
                now_ms,
                new_horizon_ms: now_ms.saturating_add(config.delete_retention_ms),
                removable_below,
                max_keys: limits.max_keys,
                learnt_below: dirty_from,
                producer_anchors: self.producers.anchors().collect(),
                epoch_anchors: self.epochs.start_offsets().collect(),
                aborted: cleaner::index_aborted(&self.aborted),
                ..Cleaner::default()
            },
            segment_bytes: config.segment_bytes.min(i32::MAX as u32).into(),
            waiting: cleanable.iter().cloned().collect(),
            has_learnt: false,
            step: None,
            replaced: None,
        })
    }

    /// Takes in the job's last step, and says whether to run another. A checkpoint job should follow
    /// the last, to free the old segments.
    pub fn finish_compaction(&mut self, job: &mut Compaction) -> io::Result<bool> {
        self.take_reports();
        if !self.lease_is_valid(&job.lease) {
            return Ok(false);
        }
        let Some(step) = job.step.take() else { return Ok(false) };
        if let Some(mut draft) = step? {
            if !self.swap_in(&mut draft)? {
                job.step = Some(Ok(Some(draft)));
                return Ok(false);
            }
            job.lease = self.lease();
        }
        let spent = std::mem::take(&mut job.cleaner.spent_aborts);
        if !spent.is_empty() {
            self.aborted.retain(|aborted| spent.binary_search(&aborted.marker_offset).is_err());
            self.durability.discards += 1;
        }
        if job.waiting.is_empty() {
            self.compacted_offset = self.compacted_offset.max(job.cleaner.learnt_below);
        }
        self.durability.version += 1;
        Ok(!job.waiting.is_empty())
    }
}

impl Compaction {
    /// Rewrites the next group of segments. It blocks on the disk.
    pub fn run(&mut self) {
        self.replaced = None;
        self.step = Some(self.learn().and_then(|()| self.rewrite_group()));
    }

    fn learn(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.has_learnt, true) {
            return Ok(());
        }
        for segment in &mut self.waiting {
            let mut has_room = true;
            if segment.end().offset > self.cleaner.learnt_below {
                each_batch(&self.lease, segment, |batch| {
                    has_room = self.cleaner.learn(batch).map_err(io::Error::other)?;
                    Ok(has_room)
                })?;
            }
            if !has_room {
                break;
            }
        }
        self.waiting.retain(|segment| segment.base_offset() < self.cleaner.learnt_below);
        Ok(())
    }

    fn rewrite_group(&mut self) -> io::Result<Option<DraftSegment>> {
        let Some(first) = self.waiting.front_mut() else { return Ok(None) };
        self.replaced = first.file.get(&self.lease.folder).ok();
        let (base_offset, mut size) = (first.base_offset(), first.size());
        let joining = self.waiting.iter().skip(1).take_while(|segment| {
            size += segment.size();
            size <= self.segment_bytes && segment.end().offset - base_offset <= i32::MAX.into()
        });
        let count = 1 + joining.count();
        let end_offset = self.waiting[count - 1].end().offset;

        let (mut draft, mut changed) = (DraftSegment::new(&self.lease, base_offset)?, count > 1);
        for mut segment in self.waiting.drain(..count) {
            each_batch(&self.lease, &mut segment, |batch| {
                let is_last = batch.header.end_offset() == end_offset;
                let verdict = self.cleaner.judge(batch, is_last).map_err(io::Error::other)?;
                changed |= !matches!(verdict, Verdict::Keep);
                match verdict {
                    Verdict::Keep => draft.push(batch.header, batch.body())?,
                    Verdict::Drop => {}
                    Verdict::Replace(builder) => {
                        let batch = builder.finish();
                        draft.push(batch.header(), &batch.body)?;
                    }
                }
                Ok(true)
            })?;
        }
        if !changed {
            return Ok(None);
        }
        draft.seal().map(|()| Some(draft))
    }
}

/// Visits a segment's batches until `visit` returns false, and reports any damage to the log.
fn each_batch(
    lease: &Lease,
    segment: &mut Segment,
    mut visit: impl FnMut(Batch<'_>) -> io::Result<bool>,
) -> io::Result<()> {
    let walk = |mut scanner: Scanner| {
        while let Some(header) = scanner.header()? {
            if !visit(scanner.batch(Header(&header))?)? {
                break;
            }
            scanner.skip(Header(&header));
        }
        Ok(())
    };
    let gate = lease.enter()?;
    let scanner = segment.scan(&lease.folder, segment.start(), BULK_BYTES);
    drop(gate);
    let result = scanner.and_then(walk);
    if let Err(ScanError::Bad(at)) = result {
        let report =
            Report { generation: lease.generation, base_offset: segment.base_offset(), at };
        *lease.folder.reported.lock() = Some(report);
    }
    Ok(result?)
}
