//! One partition's coordinator, for as long as this broker leads it without a break.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_coordinator::{Context, Machine, WaiterId};
use evenkeel_host::spawn_blocking;
use evenkeel_log::Marker;
use evenkeel_metadata::BrokerConfig;
use evenkeel_replication::{MarkerOrigin, Replica, VerificationGuard, WriteError};
use kafka_protocol::ResponseError;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::loaded::{Held, Loaded};
use super::{DueEffect, context, load};
use crate::clock;
use crate::replicas::{DiskMutex, Partition, Replicas};

/// Most loads end sooner, and a client that is told to try again would take longer.
const LOAD_WAIT: Duration = Duration::from_millis(200);
/// The rest after a failure, so that a full disk doesn't make the broker read logs without end.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

/// A machine and its log. Requests work on it under one lock, which also orders their appends.
pub struct Shard<M: Machine> {
    replicas: Arc<Replicas>,
    partition: Arc<Partition>,
    epoch: i32,
    /// `None` while loading, and once its leadership is over.
    loaded: DiskMutex<Option<Loaded<M>>>,
    /// Wakes the shard's task.
    notify: Arc<Notify>,
    /// Wakes requests when a load ends.
    load_ended: Notify,
    effects: mpsc::UnboundedSender<DueEffect<M>>,
}

impl<M: Machine> Shard<M> {
    pub(super) fn start(
        replicas: Arc<Replicas>,
        partition: Arc<Partition>,
        epoch: i32,
        create: fn(&BrokerConfig) -> M,
        effects: mpsc::UnboundedSender<DueEffect<M>>,
    ) -> Arc<Self> {
        let (loaded, notify, load_ended) = Default::default();
        let shard =
            Arc::new(Self { replicas, partition, epoch, loaded, notify, load_ended, effects });
        tokio::spawn(shard.clone().run(create));
        shard
    }

    /// Runs a request that may write, and answers once all that it wrote or saw is committed.
    pub async fn write<R>(
        &self,
        work: impl FnOnce(&mut M, Context<'_>) -> R,
    ) -> Result<R, ResponseError> {
        self.check_writable()?;
        self.read(work).await
    }

    /// Runs a request that writes nothing, and answers once all that it saw is committed.
    pub async fn read<R>(
        &self,
        work: impl FnOnce(&mut M, Context<'_>) -> R,
    ) -> Result<R, ResponseError> {
        self.wait_for_load().await;
        let held = self.work(|loaded, cx| {
            let answer = work(&mut loaded.machine, cx);
            loaded.collect(cx.unix_ms);
            loaded.hold(answer)
        });
        self.release(held?).await
    }

    /// Like [`Self::write`], for a request that the machine answers later, through its outbox.
    pub async fn park(
        &self,
        work: impl FnOnce(&mut M, Context<'_>, WaiterId),
    ) -> Result<M::Reply, ResponseError> {
        self.check_writable()?;
        self.wait_for_load().await;
        let reply = self.work(|loaded, cx| {
            let (ticket, reply) = loaded.park();
            work(&mut loaded.machine, cx, ticket);
            reply
        });
        self.release(reply?.await.map_err(|_| ResponseError::NotCoordinator)?).await
    }

    /// Like [`Self::write`], for records that are part of the transaction which `guard` is for.
    pub async fn write_in_transaction<R>(
        &self,
        guard: &VerificationGuard,
        work: impl FnOnce(&mut M, Context<'_>) -> R,
    ) -> Result<R, ResponseError> {
        self.check_writable()?;
        self.wait_for_load().await;
        let held = self.work(|loaded, cx| {
            // Markers too are written under this lock, so none can come before the append.
            loaded.check_written()?;
            self.partition
                .read(|replica| replica.check_guard(guard))?
                .map_err(WriteError::into_response)?;
            let answer = work(&mut loaded.machine, cx);
            loaded.collect(cx.unix_ms);
            Ok::<_, ResponseError>(loaded.hold(answer))
        });
        self.release(held??).await
    }

    /// Ends a transaction on this partition, and answers once the marker is committed.
    pub async fn mark(
        &self,
        marker: Marker,
        origin: Option<MarkerOrigin>,
    ) -> Result<(), ResponseError> {
        self.wait_for_load().await;
        let held = self.work(|loaded, _| {
            loaded.check_written()?;
            let ticket = self
                .partition
                .with(|replica| replica.write_marker(marker, origin, clock::now()))?
                .map_err(WriteError::into_response)?;
            if !ticket.appended.duplicate {
                loaded.machine.handle_marker(marker.producer_id, marker.commit);
            }
            loaded.note_written(ticket);
            Ok::<_, ResponseError>(loaded.hold(()))
        });
        self.release(held??).await
    }

    pub fn partition(&self) -> &Arc<Partition> {
        &self.partition
    }

    /// The coordinator's epoch: higher than that of any before it.
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    /// Answers at once, perhaps from changes that will never be committed.
    pub fn peek<R>(&self, work: impl FnOnce(&mut M, Context<'_>) -> R) -> Result<R, ResponseError> {
        self.work(|loaded, cx| work(&mut loaded.machine, cx))
    }

    pub(super) fn is_current(&self) -> bool {
        self.partition.read(Replica::first_leader_epoch) == Ok(Some(self.epoch))
    }

    pub(super) fn metadata_changed(&self) {
        // A machine that is still loading starts from the newest metadata.
        let _ = self.peek(M::handle_metadata);
    }

    /// Refusing before the machine changes saves loading it again.
    fn check_writable(&self) -> Result<(), ResponseError> {
        match self.partition.read(Replica::is_under_min_isr) {
            Ok(true) => Err(ResponseError::CoordinatorNotAvailable),
            _ => Ok(()),
        }
    }

    async fn release<R>(&self, held: Held<R>) -> Result<R, ResponseError> {
        let deadline = Instant::now() + self.replicas.config().offsets_commit_timeout;
        held.release(deadline).await
    }

    async fn wait_for_load(&self) {
        let ended = self.load_ended.notified();
        if self.loaded.lock().is_none() && self.is_current() {
            let _ = timeout(LOAD_WAIT, ended).await;
        }
    }

    fn work<R>(
        &self,
        work: impl FnOnce(&mut Loaded<M>, Context<'_>) -> R,
    ) -> Result<R, ResponseError> {
        let mut slot = self.loaded.lock();
        if !self.is_current() {
            return Err(ResponseError::NotCoordinator);
        }
        let loaded = slot.as_mut().ok_or(ResponseError::CoordinatorLoadInProgress)?;
        // Taken under the lock, so that the machine never sees time or metadata go back.
        let cluster = self.replicas.state();
        let cx = context(&cluster);
        let result = work(loaded, cx);
        loaded.collect(cx.unix_ms);
        if let Err(error) = loaded.advance(&self.partition, self.epoch) {
            self.report("can't write a coordinator's records", &error);
            *slot = None;
            self.notify.notify_one();
        } else if let Some(due_ms) = loaded.machine.next_timeout_ms()
            && loaded.alarm_ms.is_none_or(|alarm_ms| due_ms < alarm_ms)
        {
            loaded.alarm_ms = Some(due_ms);
            self.notify.notify_one();
        }
        Ok(result)
    }

    fn report(&self, what: &str, error: &anyhow::Error) {
        if self.is_current() {
            let (topic, partition) = (&*self.partition.topic, self.partition.id.index);
            tracing::error!(topic, partition, "{what}; loading its partition again: {error:#}");
        }
    }

    async fn run(self: Arc<Self>, create: fn(&BrokerConfig) -> M) {
        let _watch = self.partition.watch(0, &self.notify);
        while self.is_current() {
            match self.load(create).await {
                Ok(()) => self.serve().await,
                Err(error) => self.report("can't start a coordinator", &error),
            }
            if let Some(mut loaded) = self.loaded.lock().take() {
                // What was committed before its leadership ended can still be acknowledged.
                let _ = loaded.advance(&self.partition, self.epoch);
            }
            self.load_ended.notify_waiters();
            sleep(RELOAD_PAUSE).await;
        }
    }

    async fn load(&self, create: fn(&BrokerConfig) -> M) -> anyhow::Result<()> {
        let mut machine = create(&self.replicas.config());
        let status = self.partition.read(Replica::status)?;
        let offsets = status.log_start..status.log_end;
        if !offsets.is_empty() {
            let partition = self.partition.clone();
            let replay = move || load::replay(&partition, offsets, &mut machine).map(|()| machine);
            machine = spawn_blocking(replay).await??;
        }
        while self.partition.read(Replica::high_watermark)? < status.log_end && self.is_current() {
            self.notify.notified().await;
        }
        // Older metadata may lack a topic that the last coordinator took offsets for.
        let id = self.partition.id;
        let knows_this_epoch = |cluster: &Option<Arc<evenkeel_metadata::ClusterState>>| {
            let placement = cluster.as_ref().and_then(|cluster| cluster.partition(id));
            placement.is_some_and(|it| it.partition_epoch >= status.partition_epoch)
                || !self.is_current()
        };
        self.replicas.applied().wait_for(knows_this_epoch).await?;

        let mut slot = self.loaded.lock();
        machine.start(context(&self.replicas.state()));
        *slot = Some(Loaded::new(machine));
        self.load_ended.notify_waiters();
        Ok(())
    }

    /// Follows commits, runs timers and hands out effects, until the machine is dropped or its leadership is over.
    async fn serve(self: &Arc<Self>) {
        let on_wake = |loaded: &mut Loaded<M>, cx: Context<'_>| {
            if loaded.machine.next_timeout_ms().is_some_and(|due_ms| due_ms <= cx.monotonic_ms) {
                loaded.machine.handle_timeouts(cx);
            }
            loaded.alarm_ms = loaded.machine.next_timeout_ms();
            loaded.alarm_ms
        };
        while let Ok(alarm_ms) = self.work(on_wake) {
            let due = self.loaded.lock().as_mut().map(Loaded::take_effects);
            for effect in due.unwrap_or_default() {
                // Nobody listens once the broker is stopping.
                let _ = self.effects.send((self.clone(), effect));
            }
            match alarm_ms {
                Some(ms) => drop(timeout_at(clock::instant_at(ms), self.notify.notified()).await),
                None => self.notify.notified().await,
            }
        }
    }
}
