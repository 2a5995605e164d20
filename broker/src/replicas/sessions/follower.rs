//! The follower's end of a replication connection.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_host::Backoff;
use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_peer::{self as peer, Channel};
use evenkeel_protocol::{FrameReader, ReadHalf, Stream};
use evenkeel_replication::ReplicaRole;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, Sleep, sleep};

use super::backlog::Backlog;
use super::messages::{
    self, FollowerReport, MAX_FRAME_BYTES, OpenSession, Part, Pull, SILENCE_LIMIT, Wanted,
};
use crate::clock;
use crate::counts::COUNTS;
use crate::replicas::inbox::{Inbox, PartitionQueue};
use crate::replicas::{Partition, Replicas};

const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LONGEST_REDIAL: Duration = Duration::from_millis(500);
/// How long a partition rests after its log refused records, as on a full disk.
const REST: Duration = Duration::from_secs(1);
/// Frames in flight while catching up, so that the leader sends while this broker writes. In sync,
/// one at a time lets more writes share a frame. A throttle's allowance covers one frame too.
const CATCH_UP_WINDOW: u64 = 3;

/// Which connection a partition is copied over. Catching up never delays in-sync replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionClass {
    pub leader: BrokerId,
    pub in_sync: bool,
}

impl ConnectionClass {
    pub fn of(standing: ReplicaRole) -> Option<Self> {
        match standing {
            ReplicaRole::Follower { leader, in_sync } => Some(Self { leader, in_sync }),
            _ => None,
        }
    }
}

/// The partitions that are copied over one connection.
pub struct FollowerSession {
    class: ConnectionClass,
    inbox: Arc<Inbox>,
    followed: Mutex<FxHashMap<PartitionId, Followed>>,
}

#[derive(Clone)]
struct Followed {
    partition: Arc<Partition>,
    resting: bool,
    failing: bool,
}

impl FollowerSession {
    pub fn new(class: ConnectionClass) -> Arc<Self> {
        Arc::new(Self { class, inbox: Arc::default(), followed: Mutex::default() })
    }

    pub fn add(&self, partition: &Arc<Partition>) {
        let followed = Followed { partition: partition.clone(), resting: false, failing: false };
        self.followed.lock().insert(partition.id, followed);
        partition.subscribe(&self.inbox);
        self.inbox.add(partition.id);
    }

    pub fn remove(&self, partition: &Partition) {
        self.followed.lock().remove(&partition.id);
        partition.unsubscribe(&self.inbox);
        self.inbox.add(partition.id);
    }

    pub fn is_empty(&self) -> bool {
        self.followed.lock().is_empty()
    }

    /// Copies until the future is dropped.
    pub async fn run(self: Arc<Self>, replicas: Arc<Replicas>) {
        let mut backoff = Backoff::new(FIRST_REDIAL, LONGEST_REDIAL);
        loop {
            let began = Instant::now();
            let Err(error) = self.connect_and_copy(&replicas).await;
            tracing::debug!(leader = self.class.leader, %error, "replication was interrupted");
            if began.elapsed() > LONGEST_REDIAL {
                backoff.reset();
            }
            sleep(backoff.next_pause()).await;
        }
    }

    async fn connect_and_copy(self: &Arc<Self>, replicas: &Replicas) -> io::Result<Infallible> {
        replicas.opened().await;
        let (follower, leader) = (replicas.me, self.class.leader);
        let broker_epoch = replicas.state().broker(follower).map(|me| me.epoch);
        let broker_epoch =
            broker_epoch.ok_or_else(|| io::Error::other("this broker is not registered"))?;
        let open = OpenSession { follower, broker_epoch, leader };
        let peer = replicas.peers.registered_as(leader).map_err(io::Error::other)?;
        let mut stream =
            replicas.peers.open(peer, Channel::Replication).await.map_err(io::Error::other)?;
        peer::send(&mut stream, &open).await?;

        self.followed.lock().keys().for_each(|&id| self.inbox.add(id));
        replicas.departures.note_connection(leader, true);
        let ended = self.copy(stream, replicas).await;
        replicas.departures.note_connection(leader, false);
        ended
    }

    /// One loop both reads and reports. Were they two futures, each frame would have this task wake
    /// itself, and the runtime would wake a second thread for it.
    async fn copy(self: &Arc<Self>, stream: Stream, replicas: &Replicas) -> io::Result<Infallible> {
        let (reader, mut writer) = stream.into_split();
        let mut reader = FrameReader::new(reader, MAX_FRAME_BYTES);
        let mut silence = pin!(sleep(SILENCE_LIMIT));
        let (mut changed, mut owes_pull, mut frames_done) = (PartitionQueue::default(), true, 0);
        let mut backlog = Backlog::default();
        loop {
            // First, so that a sync which ends after the look at the backlog wakes this again.
            self.inbox.drain_into(&mut changed);
            let pull = owes_pull.then(|| self.pull(frames_done, &mut backlog, replicas)).flatten();
            owes_pull &= pull.is_none();
            let awaits_disk = owes_pull;
            let report = self.report(pull, &mut changed, replicas.me);
            let mut turn = pin!(async {
                match &report {
                    Some(report) => peer::send(&mut writer, report).await,
                    None => {
                        self.inbox.wait().await;
                        Ok(())
                    }
                }
            });
            // Reading goes on while a report is sent, or two large writes could wait for each other.
            while report.is_some() || awaits_disk || !owes_pull {
                tokio::select! {
                    biased;
                    done = &mut turn => {
                        done?;
                        break;
                    }
                    frame = next_frame(&mut reader, silence.as_mut()) => {
                        self.receive(&frame?, &mut backlog, replicas)?;
                        (owes_pull, frames_done) = (true, frames_done + 1);
                    }
                }
            }
        }
    }

    /// `None` while a throttled copy is more than one frame ahead of the disk.
    fn pull(&self, frames_done: u64, backlog: &mut Backlog, replicas: &Replicas) -> Option<Pull> {
        let allowance = replicas.follower_throttle.lock().allowance(Instant::now());
        let window = if self.class.in_sync || allowance.is_some() { 1 } else { CATCH_UP_WINDOW };
        let is_ahead = backlog.exceeds(allowance.map_or(usize::MAX, |it| it.max_bytes), self.class);
        (!is_ahead).then_some(Pull { frames_done, window, allowance })
    }

    /// What the leader is yet to be told, if anything.
    fn report(
        &self,
        pull: Option<Pull>,
        changed: &mut PartitionQueue,
        me: BrokerId,
    ) -> Option<FollowerReport> {
        if pull.is_none() && changed.is_empty() {
            return None;
        }
        let mut report = FollowerReport { pull, ..FollowerReport::default() };
        for id in changed.drain(..) {
            match self.wanted(id, me) {
                Some(wanted) => report.wanted.push(wanted),
                None => report.dropped.push(id),
            }
        }
        Some(report)
    }

    fn wanted(&self, id: PartitionId, me: BrokerId) -> Option<Wanted> {
        let Followed { partition, .. } =
            self.followed.lock().get(&id).filter(|m| !m.resting).cloned()?;
        let position = partition.with(|replica| replica.position()).ok()??;
        let listed = partition.configs().topic.follower_throttled_replicas.contains(id.index, me);
        Some(Wanted { id, position, throttled: listed && !self.class.in_sync })
    }

    fn receive(
        self: &Arc<Self>,
        frame: &Bytes,
        backlog: &mut Backlog,
        replicas: &Replicas,
    ) -> io::Result<()> {
        for (part, records) in messages::decode_parts(frame)? {
            if part.throttled {
                replicas.follower_throttle.lock().charge(records.len(), Instant::now());
            }
            COUNTS.replicated_bytes.inc_by(records.len() as u64);
            self.accept(&part, records, backlog, replicas);
        }
        Ok(())
    }

    fn accept(
        self: &Arc<Self>,
        part: &Part,
        records: &[u8],
        backlog: &mut Backlog,
        replicas: &Replicas,
    ) {
        let id = part.id;
        let Some(Followed { partition, failing, .. }) = self.followed.lock().get(&id).cloned()
        else {
            return;
        };
        let accepted = partition.with(|replica| {
            let accepted = replica.accept(&part.answer, records, clock::now());
            if part.throttled && !records.is_empty() {
                backlog.add(partition.clone(), replica.note_throttled(), records.len());
            }
            if let Some(offsets) = replica.take_lost() {
                replicas.losses.report(&partition, offsets, "its new leader lacks them");
            }
            accepted
        });
        match accepted {
            Ok(Err(error)) => {
                if !failing {
                    tracing::warn!(topic = %partition.topic, partition = id.index, %error, "can't copy from the leader; trying again");
                }
                self.change_followed(id, |followed| {
                    (followed.resting, followed.failing) = (true, true)
                });
                let this = self.clone();
                tokio::spawn(async move {
                    sleep(REST).await;
                    this.change_followed(id, |followed| followed.resting = false);
                });
            }
            _ if failing && !records.is_empty() => {
                self.change_followed(id, |followed| followed.failing = false)
            }
            // The leader sends more only for a new report, even if this answer changed nothing.
            _ => self.inbox.add(id),
        }
    }

    fn change_followed(&self, id: PartitionId, change: impl FnOnce(&mut Followed)) {
        self.followed.lock().get_mut(&id).map(change);
        self.inbox.add(id);
    }
}

/// Fails once `silence` ends, which each frame puts off. Cancel-safe.
async fn next_frame(
    reader: &mut FrameReader<ReadHalf>,
    mut silence: Pin<&mut Sleep>,
) -> io::Result<Bytes> {
    let frame = tokio::select! {
        biased;
        frame = reader.next() => frame?.ok_or(io::ErrorKind::UnexpectedEof)?,
        () = &mut silence => return Err(io::ErrorKind::TimedOut.into()),
    };
    silence.reset(Instant::now() + SILENCE_LIMIT);
    Ok(frame)
}
