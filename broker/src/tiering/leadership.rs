//! A leader's claim on its partition, and every change that it makes to the catalog.
//!
//! The catalog comes first: records are dropped, on any tier, only once it has said so.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use evenkeel_log::History;
use evenkeel_replication::{Remote, Replica};
use evenkeel_tier::{Change, Claim, Fenced, Lineage, LocalLog, Retention, SegmentId};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep};

use super::Tiering;
use super::activation::CONTROLLER_TIMEOUT;
use super::backup::CopyJob;
use super::catalog::{ChangeCatalog, ClaimPartition};
use super::restore::LoadJob;
use super::schedule::Schedule;
use crate::clock;
use crate::replicas::Partition;

/// A claim that has failed keeps its turn this long, which limits how fast all are tried.
const CLAIM_PAUSE: Duration = Duration::from_millis(50);

/// One tiered partition, for as long as this broker leads it without a break.
pub(super) struct Leadership {
    pub partition: Arc<Partition>,
    pub began: Instant,
    first_epoch: i32,
    /// `None` unless the lineage is known to be the catalog's. Held across calls to that.
    term: tokio::sync::Mutex<Option<u64>>,
    lineage: Mutex<Option<Lineage>>,
    last_serial: AtomicU64,
    pub schedule: Mutex<Schedule>,
    pub copy: Mutex<Option<CopyJob>>,
    pub load: Mutex<Option<LoadJob>>,
}

/// The right to change a partition's entry in the catalog.
pub(super) struct Claimed<'a> {
    tiering: &'a Arc<Tiering>,
    leadership: &'a Leadership,
    term: MutexGuard<'a, Option<u64>>,
}

impl Leadership {
    pub fn new(partition: Arc<Partition>, first_epoch: i32) -> Self {
        let (term, lineage, last_serial, schedule, copy, load) = Default::default();
        let began = Instant::now();
        Self { partition, began, first_epoch, term, lineage, last_serial, schedule, copy, load }
    }

    /// Works on the replica, unless this leadership is over.
    pub fn with<R>(&self, work: impl FnOnce(&mut Replica) -> R) -> Result<R, ResponseError> {
        let leads = |replica: &Replica| replica.first_leader_epoch() == Some(self.first_epoch);
        let result = self.partition.with(|replica| leads(replica).then(|| work(replica)))?;
        result.ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// `None` before the first claim.
    pub fn with_lineage<R>(&self, look: impl FnOnce(&Lineage) -> R) -> Option<R> {
        self.lineage.lock().as_ref().map(look)
    }

    /// Like [`Self::with_lineage`], and `None` too while the catalog may differ.
    pub fn with_exact_lineage<R>(&self, look: impl FnOnce(&Lineage) -> R) -> Option<R> {
        let _term = self.term.try_lock().ok().filter(|term| term.is_some())?;
        self.with_lineage(look)
    }

    pub fn needs_claim(&self) -> bool {
        self.term.try_lock().is_ok_and(|term| term.is_none())
    }

    pub fn new_id(&self, term: u64) -> SegmentId {
        SegmentId {
            term,
            serial: self.last_serial.fetch_add(1, Relaxed) + 1,
            nonce: rand::random(),
        }
    }

    /// The change that makes garbage of every upload so far that is not recorded.
    pub fn giving_up(&self) -> Change {
        Change { serial: self.last_serial.load(Relaxed), ..Change::default() }
    }

    /// Where retention would have the partition start, if that is later than now.
    pub fn expired_below(&self) -> Option<i64> {
        let (config, now_ms) = (self.partition.configs().log, clock::now().unix_ms);
        let remote = self.with_lineage(Lineage::offsets).filter(|_| config.delete)?;
        let look = |replica: &mut Replica| match config.retention_bytes {
            _ if remote.is_empty() => {
                Some((replica.log().retained_from(replica.high_watermark(), now_ms), 0))
            }
            Some(_) => Some((0, replica.with_log(|log| log.bytes_from(remote.end)).ok()?)),
            None => Some((0, 0)),
        };
        let (local_start, local_bytes) = self.with(look).ok()??;
        let retention = Retention { ms: config.retention_ms, bytes: config.retention_bytes };
        // After another upload, some of the local bytes would count twice.
        let is_same = |lineage: &Lineage| lineage.offsets() == remote;
        let start = self.with_lineage(|it| {
            is_same(it).then(|| it.retained_from(retention, local_bytes, now_ms))
        })??;
        Some(start.max(local_start)).filter(|&start| start > remote.start)
    }

    /// Picks the lineage that the log goes on from, and has the log skip ahead to it if it is short.
    fn resolve(&self, replica: &mut Replica, claim: &Claim) -> anyhow::Result<Lineage> {
        let is_unwritten = replica.inherited_end() == Some(replica.log().end_offset());
        let ahead = Lineage::ahead_of(&local_log(replica), claim.start, &claim.segments);
        if let Some(ahead) = ahead.filter(|_| is_unwritten) {
            let (topic, index, end) =
                (&self.partition.topic, self.partition.id.index, ahead.offsets().end);
            tracing::info!(%topic, partition = index, end, "going on from what the object store has");
            let mut epochs = ahead.epochs();
            // Only after the metadata was put back to an older copy.
            if epochs.last().is_some_and(|last| last.0 >= replica.leader_epoch()) {
                epochs.clear();
            }
            replica.skip_to(History::of_epochs(end, epochs), clock::now())?;
        }
        // After an unclean election, offsets that were deleted may have been given to new records.
        let own_from = replica.inherited_end().filter(|_| self.lineage.lock().is_none());
        let start = claim.start.min(own_from.unwrap_or(replica.log().end_offset()));
        Ok(Lineage::of(&local_log(replica), start, &claim.segments))
    }

    /// Changes the lineage, and tells the replica.
    fn publish(&self, change: impl FnOnce(&mut Option<Lineage>)) -> Result<(), ResponseError> {
        self.with(|replica| {
            let lineage = &mut *self.lineage.lock();
            change(lineage);
            if let Some(offsets) = lineage.as_ref().map(Lineage::offsets) {
                replica.set_remote(Remote { start: offsets.start, end: offsets.end });
            }
        })
    }
}

fn local_log(replica: &Replica) -> LocalLog<'_> {
    let log = replica.log();
    LocalLog { offsets: log.start_offset()..log.end_offset(), epochs: log.epoch_starts() }
}

impl Tiering {
    /// Claims the partition, unless that is done. Others wait until the result is dropped.
    pub(super) async fn claim<'a>(
        self: &'a Arc<Self>,
        leadership: &'a Leadership,
    ) -> anyhow::Result<Claimed<'a>> {
        let mut claimed = Claimed { tiering: self, leadership, term: leadership.term.lock().await };
        if claimed.term.is_none() || leadership.with(|replica| replica.remote())?.is_none() {
            claimed.renew().await?;
        }
        Ok(claimed)
    }

    async fn ask_for_claim(self: &Arc<Self>, leadership: &Leadership) -> anyhow::Result<Claim> {
        let (partition, leader_epoch) =
            (leadership.partition.id, leadership.with(|it| it.leader_epoch())?);
        let ask = |overrides| {
            self.ask_catalog(partition, ClaimPartition { partition, leader_epoch, overrides })
        };
        let Fenced(later) = match ask(None).await? {
            Ok(claim) => return Ok(claim),
            Err(fenced) => fenced,
        };
        let cluster = self.control.fresh_state(CONTROLLER_TIMEOUT).await?;
        ensure!(
            cluster.partition(partition).is_some_and(|it| it.leader_epoch == leader_epoch),
            Fenced(later)
        );
        Ok(ask(Some(later)).await??)
    }

    /// Moves a partition's start for DeleteRecords, and returns where it is then.
    pub async fn delete_records(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        offset: i64,
    ) -> Result<i64, ResponseError> {
        let leadership = self.adopt(partition).ok_or(ResponseError::NotLeaderOrFollower)?;
        let delete = async {
            self.claim(&leadership).await?.advance_start(offset).await?;
            leadership.with_lineage(|lineage| lineage.offsets().start).context("it is claimed")
        };
        delete.await.map_err(|_| ResponseError::LeaderNotAvailable)
    }
}

impl Claimed<'_> {
    pub fn term(&self) -> Option<u64> {
        *self.term
    }

    /// Reads the catalog afresh, and fences every upload that is under way.
    pub async fn renew(&mut self) -> anyhow::Result<()> {
        let (tiering, leadership) = (self.tiering, self.leadership);
        *self.term = None;
        let turn = tiering.claims.acquire().await;
        let claim = match tiering.ask_for_claim(leadership).await {
            Ok(claim) => claim,
            Err(error) => {
                sleep(CLAIM_PAUSE).await;
                return Err(error);
            }
        };
        drop(turn);
        let lineage = leadership.with(|replica| leadership.resolve(replica, &claim))??;
        let start = lineage.offsets().start;
        if start < claim.start {
            self.ask(claim.term, Change { start: Some(start), ..Change::default() }).await?;
        }
        // Unless the catalog has lost records, nothing that was offloaded meanwhile is past its end.
        let local_start = leadership.with(|replica| replica.log().start_offset())?;
        ensure!(local_start <= lineage.offsets().end, "the log changed while it was claimed");
        leadership.publish(|slot| *slot = Some(lineage))?;
        *self.term = Some(claim.term);
        Ok(())
    }

    /// Records a change, then makes it to the lineage. After an error, the partition is claimed again.
    pub async fn change(
        &mut self,
        change: Change,
        apply: impl FnOnce(&mut Lineage),
    ) -> anyhow::Result<()> {
        let term = self.term.take().context("the partition is not claimed")?;
        self.ask(term, change).await?;
        self.leadership.publish(|lineage| lineage.as_mut().map_or((), apply))?;
        *self.term = Some(term);
        Ok(())
    }

    /// `start` must be committed.
    pub async fn advance_start(&mut self, start: i64) -> anyhow::Result<()> {
        if self.leadership.with_lineage(|lineage| lineage.offsets().start) >= Some(start) {
            return Ok(());
        }
        let change = Change { start: Some(start), ..Change::default() };
        self.change(change, |lineage| lineage.advance_start(start)).await
    }

    /// No replica may have another history any more.
    pub async fn drop_abandoned(&mut self) -> anyhow::Result<()> {
        let drop = self.leadership.with_lineage(|it| it.abandoned().to_vec()).unwrap_or_default();
        self.change(Change { drop, ..Change::default() }, Lineage::forget_abandoned).await
    }

    async fn ask(&self, term: u64, change: Change) -> anyhow::Result<()> {
        let partition = self.leadership.partition.id;
        Ok(self.tiering.ask_catalog(partition, ChangeCatalog { partition, term, change }).await??)
    }
}
