//! A replica behind its lock, with everyone who waits on it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, Guard};
use evenkeel_disk::Volume;
use evenkeel_log::{AppendError, FlushJob, Journal, Log, LogConfig};
use evenkeel_metadata::{PartitionId, TopicConfig};
use evenkeel_replication::{PendingWrite, Replica, ReplicaRole, ReplicaStatus, WriteError};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::flush::{self, Flushes};
use super::inbox::Inbox;
use super::lock::DiskMutex;
use super::polls::Polls;

/// The configs of one topic on this broker. Its partitions share them.
#[derive(Debug)]
pub struct Configs {
    pub topic: TopicConfig,
    pub log: LogConfig,
}

/// What all of a broker's partitions report to.
pub(super) struct Shared {
    pub volume: Arc<Volume>,
    /// For timers, which the threads that sync lack.
    pub runtime: Handle,
    pub flushes: Flushes,
    pub polls: Polls,
    /// Whether a high watermark moved since they were last saved.
    pub marks_moved: AtomicBool,
    /// The partitions whose logs need a look, so that idle ones cost nothing.
    pub unsaved: Mutex<Vec<Weak<Partition>>>,
    pub tiered_leaders: Inbox,
}

impl Shared {
    pub fn new(volume: Arc<Volume>, journal: Arc<Journal>) -> Self {
        let (polls, marks_moved, unsaved, tiered_leaders) = Default::default();
        Self {
            volume,
            runtime: Handle::current(),
            flushes: Flushes::new(journal),
            polls,
            marks_moved,
            unsaved,
            tiered_leaders,
        }
    }
}

/// This broker's replica of a partition.
pub struct Partition {
    pub id: PartitionId,
    pub topic: Arc<str>,
    configs: ArcSwap<Configs>,
    /// The partition epoch that the replica has reached, readable without the lock.
    epoch: AtomicI32,
    pub(super) shared: Arc<Shared>,
    inner: DiskMutex<Inner>,
}

struct Inner {
    /// `None` once it has been deleted or closed.
    replica: Option<Replica>,
    /// Requests, each with the high watermark that it waits for.
    waiters: Vec<(i64, Arc<Notify>)>,
    /// Replication sessions, which hear of every change.
    sessions: Vec<Weak<Inbox>>,
    poll_booked_ms: Option<u64>,
    flushing: bool,
    /// The last round of [`Flushes`] that it was counted in.
    flush_round: u64,
    listed_as_unsaved: bool,
}

impl Partition {
    pub(super) fn new(
        id: PartitionId,
        topic: Arc<str>,
        replica: Replica,
        configs: Arc<Configs>,
        shared: Arc<Shared>,
    ) -> Arc<Self> {
        let inner = Inner {
            replica: Some(replica),
            waiters: Vec::new(),
            sessions: Vec::new(),
            poll_booked_ms: None,
            flushing: false,
            flush_round: 0,
            listed_as_unsaved: true,
        };
        let (configs, epoch) = (ArcSwap::new(configs), AtomicI32::new(-1));
        let this =
            Arc::new(Self { id, topic, configs, epoch, shared, inner: DiskMutex::new(inner) });
        // It may have been opened with damage.
        this.shared.unsaved.lock().push(Arc::downgrade(&this));
        this
    }

    pub fn configs(&self) -> Guard<Arc<Configs>> {
        self.configs.load()
    }

    /// The disk that it is on.
    pub fn volume(&self) -> &Volume {
        &self.shared.volume
    }

    /// Looks at the replica. Fails if it is no longer on this broker.
    pub fn read<R>(&self, look: impl FnOnce(&Replica) -> R) -> Result<R, ResponseError> {
        self.inner.lock().replica.as_ref().map(look).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// Works on the replica, then wakes whoever waits for what changed. `work` must be quick.
    pub fn with<R>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Replica) -> R,
    ) -> Result<R, ResponseError> {
        let mut inner = self.inner.lock();
        let replica = inner.replica.as_mut().ok_or(ResponseError::NotLeaderOrFollower)?;
        let before = replica.status();
        let result = work(replica);
        let (after, poll_ms) = (replica.status(), replica.next_poll_ms());

        if replica.log().has_unsaved_changes()
            && !std::mem::replace(&mut inner.listed_as_unsaved, true)
        {
            self.shared.unsaved.lock().push(Arc::downgrade(self));
        }
        if after != before {
            self.announce(&mut inner, &before, &after);
        }
        if let Some(at_ms) =
            poll_ms.filter(|&at_ms| inner.poll_booked_ms.is_none_or(|ms| at_ms < ms))
        {
            let earlier = inner.poll_booked_ms.replace(at_ms);
            self.shared.polls.book(self.id, earlier, at_ms);
        }
        self.flush_if_wanted(&mut inner);
        Ok(result)
    }

    /// Appends as the leader. During a handover it waits, until `deadline` at most.
    pub async fn write(
        self: &Arc<Self>,
        deadline: Instant,
        append: impl Fn(&mut Replica) -> Result<PendingWrite, WriteError>,
    ) -> Result<PendingWrite, WriteError> {
        let volume = &self.shared.volume;
        let storage_error = |cause| AppendError::from(io::Error::other(cause)).into();
        if volume.is_hung() {
            // Even a retry that appends nothing would wait for the sync of its first copy.
            return Err(storage_error("the disk hangs"));
        }
        let attempt = || match self.with(&append) {
            Ok(Err(WriteError::HandingOver)) => None,
            // The other replicas left for the same reason, or one of them would lead.
            Ok(Err(WriteError::NotEnoughReplicas { .. })) if volume.health().room.is_full() => {
                Some(Err(storage_error("the disk is full")))
            }
            other => Some(other.unwrap_or(Err(WriteError::NotLeader))),
        };
        self.until(i64::MAX, deadline, attempt).await.unwrap_or(Err(WriteError::HandingOver))
    }

    /// Waits until a write may be acknowledged.
    pub async fn outcome(
        self: &Arc<Self>,
        ticket: &PendingWrite,
        deadline: Instant,
    ) -> Result<(), ResponseError> {
        let check =
            || self.read(|replica| replica.outcome(ticket)).unwrap_or_else(|gone| Some(Err(gone)));
        let outcome = self.until(ticket.appended.end_offset, deadline, check).await;
        outcome.unwrap_or(Err(ResponseError::RequestTimedOut))
    }

    /// Runs `check` until it has a result: again whenever a [`Self::watch`] of `high_watermark` fires.
    pub async fn until<R>(
        self: &Arc<Self>,
        high_watermark: i64,
        deadline: Instant,
        mut check: impl FnMut() -> Option<R>,
    ) -> Option<R> {
        if let Some(result) = check() {
            return Some(result);
        }
        let notify = Arc::new(Notify::new());
        let _watch = self.watch(high_watermark, &notify);
        loop {
            if let Some(result) = check() {
                return Some(result);
            }
            timeout_at(deadline, notify.notified()).await.ok()?;
        }
    }

    /// Wakes `notify` whenever the high watermark moves to `high_watermark` or beyond, and when the
    /// replica's role, placement, start, synced end or remote offsets change.
    pub fn watch(self: &Arc<Self>, high_watermark: i64, notify: &Arc<Notify>) -> Watch {
        self.inner.lock().waiters.push((high_watermark, notify.clone()));
        Watch { partition: self.clone(), notify: notify.clone() }
    }

    /// Whether a call to the disk holds its lock.
    pub(super) fn is_stuck(&self) -> bool {
        self.inner.lock_unless_stuck().is_none()
    }

    pub(super) fn epoch(&self) -> i32 {
        self.epoch.load(Ordering::Acquire)
    }

    pub(super) fn configure(self: &Arc<Self>, configs: Arc<Configs>, max_lag_ms: u64) {
        let log_config = configs.log;
        self.configs.store(configs);
        let _ = self.with(|replica| {
            replica.set_max_lag_ms(max_lag_ms);
            replica.with_log(|log| log.set_config(log_config));
        });
        self.tell_tiering();
        // Its throttles may have changed.
        self.inner.lock().tell_sessions(self.id, Inbox::add);
    }

    pub(super) fn subscribe(&self, inbox: &Arc<Inbox>) {
        let mut inner = self.inner.lock();
        inner
            .sessions
            .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(inbox));
        inner.sessions.push(Arc::downgrade(inbox));
    }

    pub(super) fn unsubscribe(&self, inbox: &Arc<Inbox>) {
        self.inner.lock().sessions.retain(|known| known.as_ptr() != Arc::as_ptr(inbox));
    }

    pub(super) fn left_unsaved_list(&self) {
        self.inner.lock().listed_as_unsaved = false;
    }

    /// Notes that the booked poll has come due, so that the next change books another.
    pub(super) fn poll_came_due(&self) {
        self.inner.lock().poll_booked_ms = None;
    }

    /// Takes the replica away, and tells all who wait.
    pub(super) fn take(&self) -> Option<Replica> {
        let mut inner = self.inner.lock();
        inner.waiters.iter().for_each(|(_, notify)| notify.notify_one());
        inner.tell_sessions(self.id, Inbox::add);
        self.tell_tiering();
        inner.replica.take()
    }

    fn tell_tiering(&self) {
        if self.configs().log.tiered {
            self.shared.tiered_leaders.add(self.id);
        }
    }

    fn announce(&self, inner: &mut Inner, before: &ReplicaStatus, after: &ReplicaStatus) {
        self.epoch.store(after.partition_epoch, Ordering::Release);
        // Followers are not told how far their leader has synced.
        let leads = matches!(after.role, ReplicaRole::Leader { .. });
        let safe_end = if leads { after.safe_end } else { before.safe_end };
        let is_news =
            *after != ReplicaStatus { high_watermark: after.high_watermark, safe_end, ..*before };
        inner.tell_sessions(self.id, if is_news { Inbox::add } else { Inbox::add_lazily });

        let committed = after.high_watermark != before.high_watermark;
        let standing = |v: &ReplicaStatus| (v.role, v.partition_epoch, v.wants_history);
        if leads && committed || standing(before) != standing(after) {
            self.tell_tiering();
        }
        if committed && !self.shared.marks_moved.load(Ordering::Relaxed) {
            self.shared.marks_moved.store(true, Ordering::Relaxed);
        }
        let rare =
            |v: &ReplicaStatus| (v.role, v.partition_epoch, v.log_start, v.synced_end, v.remote);
        let concerns_all = rare(before) != rare(after);
        for (wanted, notify) in &inner.waiters {
            if concerns_all || committed && *wanted <= after.high_watermark {
                notify.notify_one();
            }
        }
    }

    /// The scheduled flush, if it is still wanted. [`Self::end_flush`] must follow it.
    pub(super) fn begin_flush(
        &self,
        job: impl FnOnce(&mut Log) -> Option<FlushJob>,
    ) -> Option<FlushJob> {
        let Inner { replica, flushing, .. } = &mut *self.inner.lock();
        let wanted = replica.as_mut().filter(|replica| replica.wants_flush());
        let job = wanted.and_then(|replica| replica.with_log(job));
        *flushing = job.is_some();
        job
    }

    pub(super) fn end_flush(self: &Arc<Self>) {
        let inner = &mut *self.inner.lock();
        inner.flushing = false;
        self.flush_if_wanted(inner);
    }

    fn flush_if_wanted(self: &Arc<Self>, inner: &mut Inner) {
        if let Some(replica) = &inner.replica
            && !inner.flushing
            && replica.wants_flush()
        {
            inner.flushing = true;
            flush::schedule(self, replica, &mut inner.flush_round);
        }
    }
}

impl Inner {
    fn tell_sessions(&mut self, id: PartitionId, tell: fn(&Inbox, PartitionId)) {
        self.sessions
            .retain(|session| session.upgrade().inspect(|inbox| tell(inbox, id)).is_some());
    }
}

/// Keeps a waiter on a partition until it is dropped.
pub struct Watch {
    partition: Arc<Partition>,
    notify: Arc<Notify>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        let waiters = &mut self.partition.inner.lock().waiters;
        if let Some(index) =
            waiters.iter().position(|(_, notify)| Arc::ptr_eq(notify, &self.notify))
        {
            waiters.swap_remove(index);
        }
    }
}
