//! Decides when a leader claims, uploads and applies retention. An idle partition costs a look a round.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_host::{Backoff, spawn_blocking};
use evenkeel_metadata::PartitionId;
use evenkeel_replication::{Isolation, Replica};
use tokio::task::consume_budget;
use tokio::time::{Instant, sleep, timeout_at};

use super::Tiering;
use super::leadership::Leadership;
use crate::clock;
use crate::replicas::{Partition, PartitionQueue};

/// The rest between two looks at the partitions that have changed, unless those take long.
const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(1);
/// How long a leader that may be short holds writes for the catalog. One with no records never stops.
const WRITES_HELD: Duration = Duration::from_secs(2);
/// How long a new replica waits for an upload that would shorten its copy.
const EARLY_UPLOAD_WAIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Schedule {
    /// Records below this are uploaded at once, however few they are.
    pub flush_below: i64,
    /// That is to be this, as soon as no open transaction lies below it.
    pub wanted_end: i64,
    /// A whole object may have gathered once the log has been appended this many bytes.
    pub look_at_bytes: u64,
    /// Since when records below this offset have waited.
    waiting: Option<(Instant, i64)>,
    is_tending: bool,
    is_uploading: bool,
}

/// What a leader's log says, in one look.
struct Glance {
    uploaded_end: Option<i64>,
    stable_end: i64,
    has_closed_segment: bool,
    appended_bytes: u64,
    wants_history: bool,
}

impl Glance {
    fn of(replica: &mut Replica) -> Self {
        let (log, uploaded_end) = (replica.log(), replica.remote().map(|remote| remote.end));
        let stable_end = replica.readable_end(Isolation::Committed);
        let is_closed = |end: i64| end < log.open_segment().0 && log.segment_end(end) <= stable_end;
        Self {
            uploaded_end,
            stable_end,
            has_closed_segment: uploaded_end.is_some_and(is_closed),
            appended_bytes: log.appended_bytes(),
            wants_history: replica.wants_history(),
        }
    }
}

impl Schedule {
    fn is_upload_due(&mut self, glance: &Glance, interval: Duration, now: Instant) -> bool {
        let Some(end) = glance.uploaded_end.filter(|&end| end < glance.stable_end) else {
            return false;
        };
        self.waiting.take_if(|(_, below)| *below <= end);
        let (since, _) = *self.waiting.get_or_insert((now, glance.stable_end));
        if now >= since + interval {
            self.flush_below = glance.stable_end;
        } else if self.wanted_end <= glance.stable_end {
            self.flush_below = self.flush_below.max(self.wanted_end);
        }
        end < self.flush_below
            || glance.has_closed_segment
            || glance.appended_bytes >= self.look_at_bytes
    }
}

impl Tiering {
    pub(super) async fn schedule_forever(self: &Arc<Self>) {
        let (inbox, mut changed) = (self.replicas.tiered_leaders(), PartitionQueue::default());
        let mut last_round = Instant::now();
        loop {
            let round = {
                let config = self.replicas.config();
                config.retention_check_interval.min(config.remote_upload_interval / 10)
            };
            let _ =
                timeout_at((last_round + round).min(Instant::now() + LONGEST_REST), inbox.wait())
                    .await;
            let began = Instant::now();
            inbox.drain_into(&mut changed);
            let is_round = began >= last_round + round;
            if is_round {
                changed.extend(self.leaderships.lock().keys());
                last_round = began;
            }
            while let Some(id) = changed.pop() {
                self.look_at(id, is_round);
                consume_budget().await;
            }
            sleep((began.elapsed() * 10).clamp(SHORTEST_REST, LONGEST_REST)).await;
        }
    }

    /// Has every partition that is led here looked at.
    pub(super) fn wake_all(&self) {
        self.leaderships.lock().keys().for_each(|&id| self.replicas.tiered_leaders().add(id));
    }

    /// Has the records below `end` uploaded, once they are stable.
    pub(super) fn want_uploaded(&self, leadership: &Leadership, end: i64) {
        let wanted_end = &mut leadership.schedule.lock().wanted_end;
        *wanted_end = end.max(*wanted_end);
        self.replicas.tiered_leaders().add(leadership.partition.id);
    }

    /// The leadership of a partition that is tiered and led here. It begins one if need be.
    pub(super) fn adopt(&self, partition: &Arc<Partition>) -> Option<Arc<Leadership>> {
        let known = self.leadership(partition.id);
        if known.as_ref().is_some_and(|it| it.with(|_| ()).is_ok()) {
            return known;
        }
        // Under the replica's lock, so that two callers can't each begin one.
        let begin = |replica: &Replica| {
            let epoch = replica.first_leader_epoch().filter(|_| replica.log().config().tiered)?;
            let mut leaderships = self.leaderships.lock();
            if leaderships.get(&partition.id).map(Arc::as_ptr) == known.as_ref().map(Arc::as_ptr) {
                leaderships
                    .insert(partition.id, Arc::new(Leadership::new(partition.clone(), epoch)));
            }
            leaderships.get(&partition.id).cloned()
        };
        partition.read(begin).ok()?
    }

    fn look_at(self: &Arc<Self>, id: PartitionId, is_round: bool) {
        let known = self.leadership(id);
        let Some(leadership) = self.replicas.get(id).and_then(|partition| self.adopt(&partition))
        else {
            let mut leaderships = self.leaderships.lock();
            if leaderships.get(&id).map(Arc::as_ptr) == known.as_ref().map(Arc::as_ptr) {
                leaderships.remove(&id);
            }
            return;
        };
        let Ok(glance) = leadership.with(Glance::of) else { return };
        let needs_tending = glance.uploaded_end.is_none()
            || glance.wants_history
            || leadership.needs_claim()
            || is_round
                && !self.is_restoring()
                && (leadership.expired_below().is_some() || self.may_drop_abandoned(&leadership));
        let interval = self.replicas.config().remote_upload_interval;
        let uploads = self.uploads(&leadership);
        let schedule = &mut *leadership.schedule.lock();
        if needs_tending && !std::mem::replace(&mut schedule.is_tending, true) {
            let tend = async |this: Arc<Self>, it: Arc<Leadership>| this.tend(&it).await;
            tokio::spawn(self.clone().persist(leadership.clone(), tend, |it| &mut it.is_tending));
        }
        if uploads
            && schedule.is_upload_due(&glance, interval, Instant::now())
            && !std::mem::replace(&mut schedule.is_uploading, true)
        {
            let upload = async |this: Arc<Self>, it: Arc<Leadership>| this.upload(&it).await;
            tokio::spawn(
                self.clone().persist(leadership.clone(), upload, |it| &mut it.is_uploading),
            );
        }
    }

    /// Whether a partition's records go to the store as they come, and can now.
    pub(super) fn uploads(&self, leadership: &Leadership) -> bool {
        let configs = leadership.partition.configs();
        let works = self.verified_store().is_ok_and(|store| store.failure().is_none());
        configs.topic.remote_storage && !configs.topic.compact && works && !self.is_restoring()
    }

    /// Tries until `work` is done or the leadership is over, and then has the partition looked at again.
    async fn persist<F: Future<Output = anyhow::Result<()>>>(
        self: Arc<Self>,
        leadership: Arc<Leadership>,
        work: impl Fn(Arc<Self>, Arc<Leadership>) -> F,
        is_running: fn(&mut Schedule) -> &mut bool,
    ) {
        let (partition, mut backoff) =
            (&leadership.partition, Backoff::new(FIRST_RETRY, SLOWEST_RETRY));
        let (began, mut has_warned) = (Instant::now(), false);
        while let Err(error) = work(self.clone(), leadership.clone()).await
            && leadership.with(|_| ()).is_ok()
        {
            if began.elapsed() >= WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                let (topic, index) = (&partition.topic, partition.id.index);
                tracing::warn!(%topic, partition = index, "tiering waits: {error:#}");
            }
            tracing::debug!(topic = %partition.topic, partition = partition.id.index, "tiering: {error:#}");
            sleep(backoff.next_pause()).await;
        }
        *is_running(&mut leadership.schedule.lock()) = false;
        self.replicas.tiered_leaders().add(partition.id);
    }

    /// All but uploads. Writes and followers need not wait for a catalog that is away.
    async fn tend(self: &Arc<Self>, leadership: &Leadership) -> anyhow::Result<()> {
        let claimed = self.claim(leadership).await.map(drop);
        let wants_history = leadership.with(|replica| {
            if replica.log().end_offset() > 0 && leadership.began.elapsed() >= WRITES_HELD {
                replica.take_writes();
            }
            replica.wants_history()
        });
        if wants_history? {
            self.offer_history(leadership, claimed.is_ok()).await?;
        }
        claimed?;
        while let Some(start) = leadership.expired_below().filter(|_| !self.is_restoring()) {
            self.claim(leadership).await?.advance_start(start).await?;
        }
        if self.may_drop_abandoned(leadership) {
            self.claim(leadership).await?.drop_abandoned().await?;
        }
        Ok(())
    }

    /// Another history can come back only with a replica that is out of sync. Until a person has accepted
    /// the loss, its objects are kept for them too.
    fn may_drop_abandoned(&self, leadership: &Leadership) -> bool {
        let cluster = self.replicas.state();
        let placement = cluster.partition(leadership.partition.id);
        leadership.with_lineage(|lineage| lineage.abandoned().is_empty()) == Some(false)
            && placement.is_some_and(|it| it.isr.len() == it.replicas.len())
            && cluster.lost_records().is_none()
    }

    /// Uploads the log to its end if that is quick, so that a new replica has next to nothing to copy.
    async fn offer_history(&self, leadership: &Leadership, is_claimed: bool) -> anyhow::Result<()> {
        if is_claimed && self.uploads(leadership) {
            // With a segment that begins there, the history at that offset is a file.
            let end = leadership
                .with(|replica| replica.with_log(|log| log.roll().map(|()| log.end_offset())))?;
            if let Ok(end) = end {
                self.want_uploaded(leadership, end);
                let is_done = || {
                    let uploaded_end = leadership.partition.read(Replica::uploaded_end);
                    (!uploaded_end.is_ok_and(|uploaded| uploaded < end)).then_some(())
                };
                leadership
                    .partition
                    .until(i64::MAX, Instant::now() + EARLY_UPLOAD_WAIT, is_done)
                    .await;
            }
        }
        let job = leadership.with(|replica| {
            let uploaded_end =
                if replica.log().config().compact { 0 } else { replica.uploaded_end() };
            replica.log().history_job(uploaded_end.max(replica.log().start_offset()))
        })?;
        let history = spawn_blocking(|| job.run()).await??;
        Ok(leadership.with(|replica| replica.offer_history(&history, clock::now()))?)
    }
}
