//! The follower's end of a replication connection.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_protocol::peer::{self, Channel};
use evenkeel_protocol::{FrameReader, ReadHalf, Stream};
use evenkeel_replication::Standing;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::{Sleep, sleep};

use super::inbox::{Inbox, PartitionQueue};
use super::messages::{self, Hello, MAX_FRAME_BYTES, Part, Pull, Report, SILENCE_LIMIT, Wanted};
use super::{Partition, Replicas};
use crate::clock;
use crate::metrics::COUNTS;

const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LONGEST_REDIAL: Duration = Duration::from_millis(500);
/// How long a partition rests after its log refused records, as on a full disk.
const REST: Duration = Duration::from_secs(1);
/// Frames in flight while catching up, so that the leader sends while this broker writes. In sync,
/// one at a time lets more writes share a frame. A throttle's allowance covers one frame too.
const CATCH_UP_WINDOW: u64 = 3;

/// Which connection a partition is copied over. Catching up never delays in-sync replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lane {
    pub leader: BrokerId,
    pub in_sync: bool,
}

impl Lane {
    pub fn of(standing: Standing) -> Option<Self> {
        match standing {
            Standing::Follower { leader, in_sync } => Some(Self { leader, in_sync }),
            _ => None,
        }
    }
}

/// The partitions of one lane.
pub(super) struct Fetcher {
    lane: Lane,
    inbox: Arc<Inbox>,
    members: Mutex<FxHashMap<PartitionId, Member>>,
}

#[derive(Clone)]
struct Member {
    partition: Arc<Partition>,
    resting: bool,
    failing: bool,
}

impl Fetcher {
    pub fn new(lane: Lane) -> Arc<Self> {
        Arc::new(Self { lane, inbox: Arc::default(), members: Mutex::default() })
    }

    pub fn add(&self, partition: &Arc<Partition>) {
        let member = Member { partition: partition.clone(), resting: false, failing: false };
        self.members.lock().insert(partition.id, member);
        partition.subscribe(&self.inbox);
        self.inbox.add(partition.id);
    }

    pub fn remove(&self, partition: &Partition) {
        self.members.lock().remove(&partition.id);
        partition.unsubscribe(&self.inbox);
        self.inbox.add(partition.id);
    }

    pub fn is_empty(&self) -> bool {
        self.members.lock().is_empty()
    }

    /// Copies until the future is dropped.
    pub async fn run(self: Arc<Self>, replicas: Arc<Replicas>) {
        let mut pause = FIRST_REDIAL;
        loop {
            let began = Instant::now();
            let Err(error) = self.connect_and_copy(&replicas).await;
            tracing::debug!(leader = self.lane.leader, %error, "replication was interrupted");
            pause = if began.elapsed() > LONGEST_REDIAL {
                FIRST_REDIAL
            } else {
                LONGEST_REDIAL.min(pause * 2)
            };
            sleep(pause).await;
        }
    }

    async fn connect_and_copy(self: &Arc<Self>, replicas: &Replicas) -> io::Result<Infallible> {
        replicas.opened().await;
        let cluster = replicas.state();
        let leader = cluster.broker(self.lane.leader);
        let address = leader.and_then(|leader| leader.registration.internal_address.as_ref());
        let (Some(address), Some(me)) = (address, cluster.broker(replicas.me)) else {
            return Err(io::Error::other("the leader has no internal address"));
        };
        let hello =
            Hello { follower: replicas.me, broker_epoch: me.epoch, leader: self.lane.leader };
        let (address, level) = (address.to_string(), cluster.format_level());
        drop(cluster);
        let mut stream = peer::dial(&address, Channel::Replication, level, &replicas.security)
            .await
            .map_err(io::Error::other)?;
        peer::send(&mut stream, &hello).await?;

        self.members.lock().keys().for_each(|&id| self.inbox.add(id));
        self.copy(stream, replicas).await
    }

    /// One loop both reads and reports. Were they two futures, each frame would have this task wake
    /// itself, and the runtime would wake a second thread for it.
    async fn copy(self: &Arc<Self>, stream: Stream, replicas: &Replicas) -> io::Result<Infallible> {
        let (reader, mut writer) = stream.into_split();
        let mut reader = FrameReader::new(reader, MAX_FRAME_BYTES);
        let mut silence = pin!(sleep(SILENCE_LIMIT));
        let (mut changed, mut owes_pull, mut frames_done) = (PartitionQueue::default(), true, 0);
        loop {
            let pull = std::mem::take(&mut owes_pull).then(|| self.pull(frames_done, replicas));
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
            while report.is_some() || !owes_pull {
                tokio::select! {
                    biased;
                    done = &mut turn => {
                        done?;
                        break;
                    }
                    frame = next_frame(&mut reader, silence.as_mut()) => {
                        self.receive(&frame?, replicas)?;
                        (owes_pull, frames_done) = (true, frames_done + 1);
                    }
                }
            }
        }
    }

    fn pull(&self, frames_done: u64, replicas: &Replicas) -> Pull {
        let allowance = replicas.follower_throttle.lock().allowance(Instant::now());
        let window = if self.lane.in_sync || allowance.is_some() { 1 } else { CATCH_UP_WINDOW };
        Pull { frames_done, window, allowance }
    }

    /// What the leader is yet to be told, if anything. `changed` only lends its memory.
    fn report(
        &self,
        pull: Option<Pull>,
        changed: &mut PartitionQueue,
        me: BrokerId,
    ) -> Option<Report> {
        self.inbox.drain_into(changed);
        if pull.is_none() && changed.is_empty() {
            return None;
        }
        let mut report = Report { pull, ..Report::default() };
        for id in changed.drain(..) {
            match self.wanted(id, me) {
                Some(wanted) => report.wanted.push(wanted),
                None => report.dropped.push(id),
            }
        }
        Some(report)
    }

    fn wanted(&self, id: PartitionId, me: BrokerId) -> Option<Wanted> {
        let Member { partition, .. } =
            self.members.lock().get(&id).filter(|m| !m.resting).cloned()?;
        let position = partition.with(|replica| replica.position()).ok()??;
        let listed = partition.configs().topic.follower_throttled_replicas.contains(id.index, me);
        Some(Wanted { id, position, throttled: listed && !self.lane.in_sync })
    }

    fn receive(self: &Arc<Self>, frame: &Bytes, replicas: &Replicas) -> io::Result<()> {
        for (part, records) in messages::decode_parts(frame)? {
            if part.throttled {
                replicas.follower_throttle.lock().charge(records.len(), Instant::now());
            }
            COUNTS.replicated_bytes.inc_by(records.len() as u64);
            self.accept(&part, records, replicas);
        }
        Ok(())
    }

    fn accept(self: &Arc<Self>, part: &Part, records: &[u8], replicas: &Replicas) {
        let id = part.id;
        let Some(Member { partition, failing, .. }) = self.members.lock().get(&id).cloned() else {
            return;
        };
        let accepted = partition.with(|replica| {
            let accepted = replica.accept(&part.answer, records, clock::now());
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
                self.change_member(id, |member| (member.resting, member.failing) = (true, true));
                let this = self.clone();
                tokio::spawn(async move {
                    sleep(REST).await;
                    this.change_member(id, |member| member.resting = false);
                });
            }
            _ if failing && !records.is_empty() => {
                self.change_member(id, |member| member.failing = false)
            }
            // The leader sends more only for a new report, even if this answer changed nothing.
            _ => self.inbox.add(id),
        }
    }

    fn change_member(&self, id: PartitionId, change: impl FnOnce(&mut Member)) {
        self.members.lock().get_mut(&id).map(change);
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
    silence.reset(tokio::time::Instant::now() + SILENCE_LIMIT);
    Ok(frame)
}
