//! The leader's end of a replication connection.

use std::io;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_log::{Log, Slice};
use evenkeel_metadata::{ClusterState, PartitionId};
use evenkeel_peer as peer;
use evenkeel_protocol::{FrameReader, Stream};
use evenkeel_replication::{Follower, Instruction, Now, Served};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep, timeout};

use super::in_flight::InFlight;
use super::messages::{
    self, FollowerReport, LONGEST_PULL, MAX_FRAME_BYTES, OpenSession, Part, SILENCE_LIMIT, Wanted,
};
use super::window::Window;
use crate::clock;
use crate::memory::LIMITS;
use crate::replicas::inbox::{Inbox, PartitionQueue};
use crate::replicas::throttle::Allowance;
use crate::replicas::{Partition, Replicas};

/// Small enough to stay in the processor's cache between the follower's socket and its file.
const FRAME_BYTES: usize = 2 << 20;

/// Serves the follower that has dialled, until the connection ends.
pub async fn serve_follower(replicas: Arc<Replicas>, mut stream: Stream) -> io::Result<()> {
    let open: OpenSession = timeout(SILENCE_LIMIT, peer::receive(&mut stream, 64)).await??;
    if open.leader != replicas.me {
        return Err(io::Error::other(format!("broker {} meant to reach another", open.follower)));
    }
    let (reader, mut writer) = stream.into_split();
    let mut reader = FrameReader::new(reader, MAX_FRAME_BYTES);
    let mut applied = replicas.applied.subscribe();
    let mut session = LeaderSession::new(
        replicas,
        Follower { id: open.follower, broker_epoch: open.broker_epoch },
    );
    let mut timer = pin!(sleep(SILENCE_LIMIT));
    loop {
        let now = Instant::now();
        if let Some((parts, records)) = session.next_frame(now) {
            timeout(SILENCE_LIMIT, messages::encode_parts(&parts, records)?.send(&mut writer))
                .await??;
            if session.window.is_open() {
                continue;
            }
        } else if session.window.is_abandoned(now) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        // A timer that fires early costs less than moving it for every write.
        let wake_at = session.window.wake_at();
        if wake_at < timer.deadline() || timer.is_elapsed() {
            timer.as_mut().reset(wake_at);
        }
        tokio::select! {
            biased;
            frame = reader.next() => match frame? {
                Some(frame) => session.take_report(peer::decode(&frame)?),
                None => return Ok(()),
            },
            () = session.inbox.wait(), if session.window.is_open() => {}
            Ok(()) = applied.changed(), if !session.parked.is_empty() => session.retry_parked(),
            () = &mut timer => {}
        }
    }
}

struct LeaderSession {
    replicas: Arc<Replicas>,
    follower: Follower,
    inbox: Arc<Inbox>,
    entries: FxHashMap<PartitionId, Subscription>,
    /// To be looked at for the next frame.
    due: PartitionQueue,
    /// Wanted, but not led here in that epoch. One of the two brokers has newer metadata.
    parked: PartitionQueue,
    /// Have records that a throttle holds back.
    throttled: PartitionQueue,
    /// Have nothing to send but marks.
    lingering: PartitionQueue,
    window: Window,
}

/// One partition that the follower wants.
struct Subscription {
    wanted: Wanted,
    partition: Option<Arc<Partition>>,
    sent_marks: Option<Instruction>,
    in_flight: InFlight,
    /// Whether a failure to read its records has been logged. Every pull tries again.
    failing: bool,
}

/// The frame being filled, and the room that is left in it.
struct Frame {
    parts: Vec<Part>,
    records: Vec<Slice>,
    room: usize,
    leaders_throttle: Option<Allowance>,
    followers_throttle: Option<Allowance>,
    retry_in: Option<Duration>,
    /// Whether a high watermark waits for some of its records.
    is_awaited: bool,
}

impl LeaderSession {
    fn new(replicas: Arc<Replicas>, follower: Follower) -> Self {
        Self {
            replicas,
            follower,
            inbox: Arc::default(),
            entries: FxHashMap::default(),
            due: PartitionQueue::default(),
            parked: PartitionQueue::default(),
            throttled: PartitionQueue::default(),
            lingering: PartitionQueue::default(),
            window: Window::new(Instant::now()),
        }
    }

    fn take_report(&mut self, report: FollowerReport) {
        for id in report.dropped {
            if let Some(Subscription { partition: Some(partition), .. }) = self.entries.remove(&id)
            {
                partition.unsubscribe(&self.inbox);
            }
        }
        let now = clock::now();
        for wanted in report.wanted {
            let entry = Subscription {
                wanted,
                partition: None,
                sent_marks: None,
                in_flight: InFlight::default(),
                failing: false,
            };
            let entry = self.entries.entry(wanted.id).or_insert(entry);
            if entry.wanted.position.leader_epoch != wanted.position.leader_epoch {
                entry.sent_marks = None;
            }
            entry.in_flight.note_report(&entry.wanted.position, &wanted.position);
            entry.wanted = wanted;
            self.acknowledge(wanted.id, now);
        }
        if let Some(pull) = report.pull {
            self.window.handle_pull(pull, Instant::now());
            self.due.extend(self.throttled.drain(..));
        }
    }

    fn retry_parked(&mut self) {
        let now = clock::now();
        for id in mem::take(&mut self.parked) {
            self.acknowledge(id, now);
        }
    }

    fn acknowledge(&mut self, id: PartitionId, now: Now) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (follower, position) = (self.follower, entry.wanted.position);
        let acknowledge = |partition: &Arc<Partition>| {
            partition.with(|replica| replica.acknowledge(follower, &position, now)) == Ok(true)
        };
        if !entry.partition.as_ref().is_some_and(acknowledge) {
            entry.partition = self.replicas.get(id).filter(acknowledge);
            let Some(partition) = &entry.partition else {
                self.parked.insert(id);
                return;
            };
            partition.subscribe(&self.inbox);
        }
        self.due.insert(id);
    }

    /// The answer to the open pull, if it is time for one.
    fn next_frame(&mut self, now: Instant) -> Option<(Vec<Part>, Vec<Slice>)> {
        if !self.window.is_open() {
            return None;
        }
        self.inbox.drain_into(&mut self.due);
        if self.window.take_retry(now) {
            self.due.extend(self.throttled.drain(..));
        }
        let (cluster, replica_now) = (self.replicas.state(), clock::now());
        let mut frame = Frame {
            parts: Vec::new(),
            records: Vec::new(),
            // The follower is taken to have as much memory as this broker.
            room: FRAME_BYTES.min(LIMITS.replication_frame_bytes(cluster.brokers().count())),
            leaders_throttle: self.replicas.leader_throttle.lock().allowance(now),
            followers_throttle: self.window.followers_allowance(now),
            retry_in: None,
            is_awaited: false,
        };

        // Those left over keep their place at the front, so that none starves.
        let mut looked_at = 0;
        while let Some(&id) = self.due.get_index(looked_at).filter(|_| frame.room > 0) {
            self.add_part(id, &mut frame, false, &cluster, replica_now);
            looked_at += 1;
        }
        self.due.drain(..looked_at);

        if frame.parts.is_empty() && !self.window.is_overdue(now) {
            if !self.lingering.is_empty() {
                self.inbox.note_timer();
            }
            self.window.handle_idle(!self.lingering.is_empty(), frame.retry_in, now);
            return None;
        }
        while let Some(id) = self.lingering.pop() {
            self.add_part(id, &mut frame, true, &cluster, replica_now);
        }
        self.window.handle_sent(frame.is_awaited, now);
        if self.window.is_open() {
            self.due.extend(frame.parts.iter().map(|part| part.id));
            // This frame may have found them to need a retry, which it has not booked.
            self.due.extend(self.throttled.drain(..));
        }
        Some((frame.parts, frame.records))
    }

    /// Adds what a partition has to send. LeaderOffsets alone are added only if `marks_only`.
    fn add_part(
        &mut self,
        id: PartitionId,
        frame: &mut Frame,
        marks_only: bool,
        cluster: &ClusterState,
        now: Now,
    ) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let Some(partition) = &entry.partition else { return };
        let (follower, wanted) = (self.follower, entry.wanted);
        let Some(position) = entry.in_flight.position(wanted.position, self.window.frames_done())
        else {
            return;
        };
        let listed = partition
            .configs()
            .topic
            .leader_throttled_replicas
            .contains(id.index, self.replicas.me);
        // A move's throttle is for the replicas that it adds. An old one that restarts meanwhile
        // would otherwise queue behind them, and leave the partition a copy short until then.
        let is_bystander = cluster.partition(id).is_some_and(|placement| {
            !placement.adding.is_empty() && !placement.adding.contains(&follower.id)
        });
        let served = partition.with(|replica| {
            let may_slow = !replica.waits_for(follower.id) && !is_bystander;
            let throttles = (may_slow && listed, may_slow && wanted.throttled);
            let has_more = position.log_end < replica.log().end_offset();
            let max_bytes =
                if has_more && !marks_only { frame.room_for(throttles) } else { Some(0) };
            let served = replica.serve(follower, &position, max_bytes.unwrap_or(0), cluster, now);
            if let Ok(Some(served)) = &served
                && (served.records.is_some() || served.answer.instruction.offsets().is_none())
            {
                entry.in_flight =
                    InFlight::new(self.window.next_frame(), end_after(served, replica.log()));
                frame.is_awaited |= replica.waits_for(follower.id);
            }
            (served, throttles, max_bytes.is_none())
        });
        let (Served { answer, records }, throttles) = match served {
            Ok((Ok(Some(served)), throttles, held_back)) => {
                self.throttled.extend(held_back.then_some(id));
                (served, throttles)
            }
            Ok((Err(error), ..)) => {
                if !mem::replace(&mut entry.failing, true) {
                    tracing::warn!(topic = %partition.topic, partition = id.index, %error, "can't read records for a follower");
                }
                frame.retry_in.get_or_insert(LONGEST_PULL);
                self.throttled.insert(id);
                return;
            }
            Ok((Ok(None), ..)) | Err(_) => {
                self.parked.insert(id);
                return;
            }
        };
        entry.failing &= records.is_none();
        if let Some(marks) = answer.instruction.offsets() {
            let is_known = entry.sent_marks == Some(answer.instruction);
            if records.is_none() && (is_known || !marks_only) {
                // A high watermark that is about to move then needn't wake this task.
                if !marks_only && (!is_known || marks.high_watermark < position.log_end) {
                    self.lingering.insert(id);
                }
                return;
            }
            entry.sent_marks = Some(answer.instruction);
        }
        self.lingering.swap_remove(&id);
        let records_bytes = records.as_ref().map_or(0, |slice| slice.len);
        frame.spend(records_bytes, throttles);
        if throttles.0 && records_bytes > 0 {
            self.replicas.leader_throttle.lock().charge(records_bytes, Instant::now());
        }
        frame.parts.push(Part { id, answer, records_bytes, throttled: throttles.1 });
        frame.records.extend(records);
    }
}

/// Where the records that are served take a follower. Compaction's gaps make that hard to foresee.
fn end_after(served: &Served, log: &Log) -> Option<(i64, Option<i32>)> {
    served.answer.instruction.offsets()?;
    let end = served.records.as_ref().filter(|_| !log.config().compact)?.next_offset;
    Some((end, log.epoch_at(end - 1)))
}

impl Frame {
    /// How many bytes a partition may add, under the leader's and the follower's throttle as they
    /// apply to it. `None` if it must wait.
    fn room_for(&mut self, (by_leader, by_follower): (bool, bool)) -> Option<usize> {
        let throttles = [
            self.leaders_throttle.filter(|_| by_leader),
            self.followers_throttle.filter(|_| by_follower),
        ];
        let throttles = throttles.iter().flatten();
        let wait = throttles.clone().map(|allowance| allowance.wait).max().unwrap_or_default();
        let room = throttles.map(|allowance| allowance.max_bytes).fold(self.room, usize::min);
        if wait.is_zero() && room > 0 {
            return Some(room);
        }
        self.retry_in = Some(self.retry_in.map_or(wait, |known| known.min(wait)));
        None
    }

    fn spend(&mut self, bytes: usize, (by_leader, by_follower): (bool, bool)) {
        self.room = self.room.saturating_sub(bytes);
        for (allowance, applies) in
            [(&mut self.leaders_throttle, by_leader), (&mut self.followers_throttle, by_follower)]
        {
            if let Some(allowance) = allowance.as_mut().filter(|_| applies) {
                allowance.max_bytes = allowance.max_bytes.saturating_sub(bytes);
            }
        }
    }
}
