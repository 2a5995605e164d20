//! One broker process: it drives its replicas as the server does.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::error::Error;
use std::mem;
use std::path::Path;

use evenkeel_log::{BatchBuilder, Compression, FlushJob, Log};
use evenkeel_metadata::{
    Address, BrokerEpoch, BrokerId, Changes, ClusterState, LogAnswer, LogQuery,
    NEWEST_FORMAT_LEVEL, PartitionId, Registration, Request, StaticConfig,
};
use evenkeel_replication::{
    Acks, Follower, Instruction, Marks, Now, Position, Replica, Standing, Ticket, log_config,
};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use crate::disk::{DATA_DIR, DataDir};
use crate::message::{Envelope, Message, Records, Write};
use crate::transactions::Duties;

/// A follower repeats a position that has been out for this long.
const REPEAT_POSITION_MS: u64 = 700;
/// A stopping broker waits this long for its handovers.
const STOP_WAIT_MS: u64 = 6000;

/// The simulated disks never fail, so any error is a bug.
pub(crate) type Fallible<T = ()> = Result<T, Box<dyn Error>>;

/// What a process may touch in one step.
pub(crate) struct Step<'a> {
    pub now: Now,
    pub rng: &'a mut ChaCha8Rng,
    pub config: &'a StaticConfig,
    pub dir: &'a mut DataDir,
    pub outbox: Vec<Envelope>,
    /// Writes that were answered with success, each with its offset.
    pub acknowledged: Vec<(Write, i64)>,
}

pub(crate) struct Process {
    registration: Registration,
    pub cluster: ClusterState,
    /// Known once its own registration has been applied.
    pub epoch: Option<BrokerEpoch>,
    /// The newest term that it has heard of, and that term's leader.
    pub controller: Option<(u64, BrokerId)>,
    pub replicas: BTreeMap<PartitionId, Held>,
    pub duties: Duties,
    queries: Vec<(BrokerId, LogQuery)>,
    stop_by_ms: Option<u64>,
}

/// A replica, with what its connections would hold.
pub(crate) struct Held {
    pub replica: Replica,
    /// As a leader: the positions that await an answer, and the marks last sent.
    pulls: BTreeMap<BrokerId, (Follower, Position)>,
    sent_marks: BTreeMap<BrokerId, Marks>,
    writes: Vec<(Write, Ticket)>,
    /// As a follower: the last position sent, and when.
    reported: Option<(Position, u64)>,
    /// A flush that has begun. Appends and truncations may overtake it.
    flush: Option<FlushJob>,
}

impl Process {
    pub fn start(id: BrokerId, incarnation: u128, dir: &mut DataDir) -> Self {
        let address = Address { host: format!("broker-{id}"), port: 9092 };
        let registration = Registration {
            id,
            disk: dir.id,
            incarnation: evenkeel_metadata::DiskId::from_u128(incarnation),
            rack: None,
            client_address: address.clone(),
            external_address: None,
            internal_address: Some(address),
            format_level: NEWEST_FORMAT_LEVEL,
            clean_since: dir.clean_since.take(),
        };
        Self {
            registration,
            cluster: ClusterState::default(),
            epoch: None,
            controller: None,
            replicas: BTreeMap::new(),
            duties: Duties::default(),
            queries: Vec::new(),
            stop_by_ms: None,
        }
    }

    pub fn id(&self) -> BrokerId {
        self.registration.id
    }

    /// Takes in newer metadata. Nothing is acted on until it holds this process's registration.
    pub fn apply(
        &mut self,
        cluster: ClusterState,
        mut changes: Changes,
        step: &mut Step<'_>,
    ) -> Fallible {
        self.cluster = cluster;
        let me = self.id();
        if self.is_displaced() {
            return Ok(());
        } else if self.epoch.is_none() {
            let mine =
                self.cluster.broker(me).filter(|broker| broker.registration == self.registration);
            let Some(broker) = mine else { return Ok(()) };
            self.epoch = Some(broker.epoch);
            self.delete_strays(step)?;
            changes.partitions = self.cluster.partitions_on(me).map(|(id, _)| id).collect();
        }
        let cluster = self.cluster.clone();
        let placement =
            |id| cluster.partition(id).filter(|placement| placement.replicas.contains(&me));
        for &id in changes.partitions.iter().filter(|&&id| placement(id).is_none()) {
            step.dir.high_watermarks.remove(&id);
            if let Some(held) = self.replicas.remove(&id) {
                held.replica.into_log().delete()?.run()?;
                step.dir.deletions_unsynced = true;
            }
        }
        for (id, placement) in
            changes.partitions.iter().filter_map(|&id| Some((id, placement(id)?)))
        {
            self.open(id, step)?.replica.place(placement, step.now);
        }
        if !changes.brokers.is_empty() {
            self.replicas.values_mut().for_each(|held| held.replica.review_isr(step.now));
        }
        Ok(())
    }

    fn delete_strays(&self, step: &mut Step<'_>) -> Fallible {
        let disk = step.dir.shared();
        for stored in evenkeel_log::list_logs(&*disk, Path::new(DATA_DIR))? {
            let placed = self.cluster.partition_named(&stored.topic, stored.partition);
            if placed.is_none_or(|(_, placement)| !placement.replicas.contains(&self.id())) {
                evenkeel_log::delete_log(&disk, &stored.path)?.run()?;
                step.dir.deletions_unsynced = true;
            }
        }
        Ok(())
    }

    fn open(&mut self, id: PartitionId, step: &Step<'_>) -> Fallible<&mut Held> {
        let me = self.id();
        let vacant = match self.replicas.entry(id) {
            Entry::Occupied(held) => return Ok(held.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let broker = self.cluster.broker_config(me, step.config);
        let mut config = log_config(&self.cluster.topic_config(id.topic, me, step.config), &broker);
        // Below what a user may set, so that a few hundred records span many segments.
        (config.segment_bytes, config.index_interval_bytes) = (2000, 200);
        let path = Path::new(DATA_DIR).join(self.cluster.partition_name(id));
        let clean = self.registration.clean_since.is_some();
        let log = Log::open(step.dir.shared(), &path, id.topic.into_bytes(), config, clean)?;
        let high_watermark = step.dir.high_watermarks.get(&id).copied().unwrap_or(0);
        Ok(vacant.insert(Held {
            replica: Replica::new(
                me,
                log,
                high_watermark,
                broker.replica_lag_time_max.as_millis() as u64,
            ),
            pulls: BTreeMap::new(),
            sent_marks: BTreeMap::new(),
            writes: Vec::new(),
            reported: None,
            flush: None,
        }))
    }

    /// Handles what is meant for the replicas. The rest is the controller's, or Raft's.
    pub fn receive(&mut self, from: BrokerId, message: Message, step: &mut Step<'_>) -> Fallible {
        match message {
            Message::LogQuery(query) => self.queries.push((from, query)),
            Message::Position(id, follower, position) => {
                if let Some(held) = self.replicas.get_mut(&id)
                    && held.replica.acknowledge(follower, &position, step.now)
                {
                    held.pulls.insert(follower.id, (follower, position));
                }
            }
            Message::Answer(id, answer, Records(records)) => {
                if let Some(held) = self.replicas.get_mut(&id) {
                    held.replica.accept(&answer, &records, step.now)?;
                    held.reported = None;
                }
            }
            Message::Produce(write) => {
                if let Some(held) = self.replicas.get_mut(&write.partition) {
                    held.write(write, step.now);
                }
            }
            Message::Transaction(talk) => self.hear(from, talk, step),
            _ => {}
        }
        Ok(())
    }

    /// What the server does by its timers.
    pub fn tick(&mut self, step: &mut Step<'_>) -> Fallible {
        let broker = self.id();
        let request = match self.epoch {
            None => Request::Register(self.registration.clone()),
            Some(broker_epoch) => {
                if self.stop_by_ms.is_some() {
                    self.ask(Request::Stop { broker, broker_epoch }, step);
                }
                Request::Heartbeat { broker, broker_epoch, applied_version: self.cluster.version() }
            }
        };
        self.ask(request, step);
        for (&id, held) in &mut self.replicas {
            held.tend_disk(step)?;
            held.sent_marks.retain(|_, _| step.rng.random_bool(0.9));
            if step.rng.random_bool(0.05) {
                step.dir.save_high_watermark(id, held.replica.high_watermark())?;
            }
        }
        Ok(())
    }

    /// Sends all that the last event has made due.
    pub fn settle(&mut self, step: &mut Step<'_>) -> Fallible {
        let Some(broker_epoch) = self.epoch else { return Ok(()) };
        let me = Follower { id: self.id(), broker_epoch };
        self.settle_transactions(step)?;
        let mut changes = Vec::new();
        for (&id, held) in &mut self.replicas {
            if held.replica.wants_flush() && !step.dir.stalled && step.rng.random_bool(0.7) {
                held.flush = held.replica.tend_log(Log::flush_job);
                held.finish_flush()?;
            }
            if held.replica.next_poll_ms().is_some_and(|at_ms| at_ms <= step.now.monotonic_ms) {
                changes.extend(held.replica.poll(id, &self.cluster, step.now));
            }
            held.answer_writes(step);
            held.feed(id, me.id, &self.cluster, step)?;
            held.report(id, me, step);
        }
        if !changes.is_empty() {
            self.ask(Request::AlterPartitions { broker: me.id, broker_epoch, changes }, step);
        }
        let version = self.cluster.version();
        for (to, query) in
            self.queries.extract_if(.., |(_, query)| query.at_least_version <= version)
        {
            let report = |&id| Some((id, self.replicas.get(&id)?.replica.report()));
            let reports = query.partitions.iter().filter_map(report).collect();
            let answer =
                LogAnswer { broker_epoch, at_least_version: query.at_least_version, reports };
            step.outbox.push(Envelope { from: me.id, to, message: Message::LogAnswer(answer) });
        }
        Ok(())
    }

    /// Whether a late registration from an earlier process has taken this one's place. The server
    /// exits then.
    pub fn is_displaced(&self) -> bool {
        self.epoch.is_some()
            && self.cluster.broker(self.id()).map(|broker| broker.epoch) != self.epoch
    }

    /// SIGTERM.
    pub fn begin_to_stop(&mut self, now_ms: u64) {
        self.stop_by_ms.get_or_insert(now_ms + STOP_WAIT_MS);
    }

    /// Closes the logs if it is time to, and says whether the process has ended.
    pub fn finish_stopping(&mut self, step: &mut Step<'_>) -> Fallible<bool> {
        let (broker, Some(stop_by_ms)) = (self.id(), self.stop_by_ms) else { return Ok(false) };
        let Some(broker_epoch) = self.epoch else { return Ok(true) };
        let is_done =
            !self.cluster.is_active(broker) && !self.cluster.has_leadership_to_hand_over(broker);
        if !is_done && step.now.monotonic_ms < stop_by_ms {
            return Ok(false);
        }
        for (id, held) in mem::take(&mut self.replicas) {
            step.dir.save_high_watermark(id, held.replica.high_watermark())?;
            held.replica.into_log().close()?;
        }
        step.dir.mark_clean(broker_epoch)?;
        self.ask(Request::Stopped { broker, broker_epoch }, step);
        Ok(true)
    }

    fn ask(&self, request: Request, step: &mut Step<'_>) {
        if let Some((_, to)) = self.controller {
            step.outbox.push(Envelope { from: self.id(), to, message: Message::Request(request) });
        }
    }
}

impl Held {
    fn write(&mut self, write: Write, now: Now) {
        let mut batch = BatchBuilder::new(Compression::None);
        if write.acks == Acks::All {
            batch = batch.producer(write.first.producer.into(), 0, write.first.sequence);
        }
        for value in write.values() {
            batch.push(now.unix_ms, None, Some(&value.encode()));
        }
        // A producer treats a refusal like silence, and tries again.
        if let Ok(ticket) = self.replica.write(&batch.finish(), write.acks, now) {
            self.writes.push((write, ticket));
        }
    }

    fn answer_writes(&mut self, step: &mut Step<'_>) {
        // A connection looks at its answer some time after it is ready.
        self.writes.retain(|(write, ticket)| {
            match self.replica.outcome(ticket).filter(|_| step.rng.random_bool(0.8)) {
                Some(outcome) => {
                    step.acknowledged
                        .extend(outcome.ok().map(|()| (*write, ticket.appended.base_offset)));
                    false
                }
                None => true,
            }
        });
    }

    fn feed(
        &mut self,
        id: PartitionId,
        from: BrokerId,
        cluster: &ClusterState,
        step: &mut Step<'_>,
    ) -> Fallible {
        for (to, (follower, position)) in mem::take(&mut self.pulls) {
            let max_bytes = if step.rng.random_bool(0.3) { 1 } else { 1500 };
            let Some(served) =
                self.replica.serve(follower, &position, max_bytes, cluster, step.now)?
            else {
                continue;
            };
            if let Instruction::Append(marks) = served.answer.instruction
                && self.sent_marks.insert(to, marks) == Some(marks)
                && served.records.is_none()
            {
                self.pulls.insert(to, (follower, position));
                continue;
            }
            let records = Records(served.records.map_or(Ok(Vec::new()), |slice| slice.to_vec())?);
            step.outbox.push(Envelope {
                from,
                to,
                message: Message::Answer(id, served.answer, records),
            });
        }
        Ok(())
    }

    fn report(&mut self, id: PartitionId, me: Follower, step: &mut Step<'_>) {
        let (Standing::Follower { leader, .. }, Some(position)) =
            (self.replica.standing(), self.replica.position())
        else {
            return;
        };
        let now_ms = step.now.monotonic_ms;
        let is_known = |&(sent, at_ms): &(Position, u64)| {
            Position { serial: position.serial, ..sent } == position
                && now_ms < at_ms + REPEAT_POSITION_MS
        };
        if !self.reported.as_ref().is_some_and(is_known) {
            self.reported = Some((position, now_ms));
            step.outbox.push(Envelope {
                from: me.id,
                to: leader,
                message: Message::Position(id, me, position),
            });
        }
    }

    fn tend_disk(&mut self, step: &mut Step<'_>) -> Fallible {
        if step.dir.stalled {
            return Ok(());
        }
        self.finish_flush()?;
        match step.rng.random_range(0..40) {
            0 => self.flush = self.replica.tend_log(Log::flush_job),
            1 => {
                let high_watermark = self.replica.high_watermark();
                self.replica.tend_log(|log| log.forget_decided_transactions(high_watermark));
                self.flush = self.replica.tend_log(Log::checkpoint_job);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish_flush(&mut self) -> Fallible {
        if let Some(flushed) = self.flush.take().map(FlushJob::run) {
            self.replica.tend_log(|log| log.finish_flush(flushed))?;
        }
        Ok(())
    }
}
