//! A replica, and its changes of role.

mod consume;
mod follow;
mod lead;
mod tiered;
mod transact;
mod write;

use std::ops::Range;

use evenkeel_log::Log;
use evenkeel_metadata::{BrokerId, LogReport, Partition};

pub use consume::{Consumed, Isolation};
pub use lead::{Follower, Served};
pub use tiered::Remote;
pub(crate) use tiered::TieredLeader;
pub(crate) use transact::ProducerCache;
pub use transact::{MarkerOrigin, VerificationGuard};
pub use write::{Acks, PendingWrite, WriteError};

use crate::leader::{Ends, Leader};

/// The time, by both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For deadlines. It never goes back, and its origin is arbitrary.
    pub monotonic_ms: u64,
    /// For records.
    pub unix_ms: i64,
}

/// One broker's copy of one partition.
#[derive(Debug)]
pub struct Replica {
    me: BrokerId,
    log: Log,
    role: Role,
    /// The epochs of the newest placement; -1 before the first.
    leader_epoch: i32,
    partition_epoch: i32,
    /// Never above the log's end. On a follower or a new leader it may trail the true one.
    high_watermark: i64,
    /// The high watermark that an earlier process saved, until this replica leads.
    saved_high_watermark: i64,
    compacted_everywhere: i64,
    /// What the catalog told this leader, or its leader told this follower.
    remote: Option<Remote>,
    /// Compaction keeps a tombstone only until the current replicas have it. So this log may have
    /// missed one, if it is an old copy or its replica was removed and added again.
    may_lack_tombstones: bool,
    max_lag_ms: u64,
    /// It is outside the ISR, or a move is adding it. Others may be dropped for what it holds, so
    /// all of that must be synced, whatever `write.caching` says.
    newcomer: bool,
    /// Its log end when it last had all that its leader had committed.
    level_end: i64,
    /// Its log end when records last came under a throttle.
    throttled_end: i64,
    /// The offsets that a repair gave up.
    given_up: Vec<Range<i64>>,
    positions_made: u64,
    /// The first leader epoch of its last leadership, and the high watermark when that ended.
    past_leadership: Option<(i32, i64)>,
    /// Committed offsets that it found to be lost, until they are reported.
    lost: Option<Range<i64>>,
    /// The error code of the last write that it refused for its role, disk or ISR, and when.
    last_refusal: Option<(i16, u64)>,
}

#[derive(Debug)]
enum Role {
    Leaderless,
    Leader(Box<Leader>),
    Follower { leader: BrokerId, in_sync: bool },
}

/// A replica's role in its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRole {
    /// The partition has no leader, and the log stands still.
    Leaderless,
    Leader {
        /// New writes must wait, for a handover or for the catalog.
        holds_writes: bool,
    },
    /// This replica copies from another.
    Follower { leader: BrokerId, in_sync: bool },
}

/// The state that requests and tasks wait on. Compare it around a call to see whom to wake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub role: ReplicaRole,
    pub partition_epoch: i32,
    pub log_start: i64,
    /// The first offset that a restart would find, which is what a follower reports.
    pub durable_start: i64,
    pub log_end: i64,
    /// How much of the log counts as held.
    pub safe_end: i64,
    /// How far the log has been synced, if `acks=1` writes wait for that.
    pub synced_end: Option<i64>,
    /// Records below this are committed.
    pub high_watermark: i64,
    /// How far this log is compacted, and how far every replica's is.
    pub compacted: (i64, i64),
    pub remote: Option<Remote>,
    /// Whether a follower waits to be told where it may begin.
    pub wants_history: bool,
}

impl Replica {
    /// A replica with no leader yet. `high_watermark` is one that this log had earlier, or 0.
    pub fn new(me: BrokerId, log: Log, high_watermark: i64, max_lag_ms: u64) -> Self {
        Self {
            me,
            // The log may have lost its tail, or expired records, since that was saved.
            high_watermark: high_watermark.clamp(log.start_offset(), log.end_offset()),
            saved_high_watermark: high_watermark,
            log,
            role: Role::Leaderless,
            leader_epoch: -1,
            partition_epoch: -1,
            compacted_everywhere: 0,
            remote: None,
            may_lack_tombstones: true,
            max_lag_ms,
            newcomer: true,
            level_end: 0,
            throttled_end: 0,
            given_up: Vec::new(),
            positions_made: 0,
            past_leadership: None,
            lost: None,
            last_refusal: None,
        }
    }

    /// Sets `replica.lag.time.max.ms`.
    pub fn set_max_lag_ms(&mut self, max_lag_ms: u64) {
        self.max_lag_ms = max_lag_ms;
    }

    /// Takes the role that `placement` gives. One that isn't newer than the last is ignored.
    pub fn place(&mut self, placement: &Partition, now: Now) {
        if placement.partition_epoch <= self.partition_epoch {
            return;
        }
        // Removing a replica raises the leader epoch, and adding it again is another change.
        let may_have_left = placement.leader_epoch > self.leader_epoch
            && placement.partition_epoch > self.partition_epoch + 1;
        self.may_lack_tombstones =
            (self.may_lack_tombstones || may_have_left) && !placement.isr.contains(&self.me);
        let leads = placement.leader == Some(self.me);
        // Another leader may have uploaded or deleted records, or have another history.
        if placement.leader_epoch > self.leader_epoch + i32::from(leads && self.is_leader()) {
            self.remote = None;
        }
        if leads && placement.leader_epoch != self.leader_epoch {
            // The epoch must be known before its first write, for followers to truncate by.
            self.log.begin_epoch(placement.leader_epoch);
        }
        (self.leader_epoch, self.partition_epoch) =
            (placement.leader_epoch, placement.partition_epoch);
        self.newcomer = !placement.isr.contains(&self.me) || placement.adding.contains(&self.me);
        let (log_end, now_ms) = (self.log.end_offset(), now.monotonic_ms);
        if leads {
            let missing = log_end..std::mem::take(&mut self.saved_high_watermark);
            self.lost = Some(missing).filter(|offsets| !offsets.is_empty());
        }
        match &mut self.role {
            Role::Leader(leader) if leads => leader.update(placement, log_end, now_ms),
            role => {
                if let Role::Leader(leader) = role {
                    self.past_leadership = Some((leader.first_epoch, self.high_watermark));
                }
                *role = match placement.leader {
                    None => Role::Leaderless,
                    Some(_) if leads => {
                        let mut leader = Leader::new(self.me, placement, log_end, now_ms);
                        leader.tiered = TieredLeader::new(&self.log, placement);
                        Role::Leader(Box::new(leader))
                    }
                    Some(leader) => {
                        Role::Follower { leader, in_sync: placement.isr.contains(&self.me) }
                    }
                };
            }
        }
        self.commit();
    }

    pub fn role(&self) -> ReplicaRole {
        match self.role {
            Role::Leaderless => ReplicaRole::Leaderless,
            Role::Leader(ref leader) => ReplicaRole::Leader {
                holds_writes: leader.holds_writes() || leader.tiered.holds_writes,
            },
            Role::Follower { leader, in_sync } => ReplicaRole::Follower { leader, in_sync },
        }
    }

    pub fn is_leader(&self) -> bool {
        self.leader().is_some()
    }

    /// If it leads: the leader epoch since which it has, with no other writer to its log.
    pub fn first_leader_epoch(&self) -> Option<i32> {
        self.leader().map(|leader| leader.first_epoch)
    }

    /// Whether it leads, and must refuse `acks=all` writes.
    pub fn is_under_min_isr(&self) -> bool {
        self.leader().is_some_and(|leader| leader.placement.is_under_min_isr())
    }

    /// The leader epoch of the newest placement.
    pub fn leader_epoch(&self) -> i32 {
        self.leader_epoch
    }

    /// Records below this offset are committed.
    pub fn high_watermark(&self) -> i64 {
        self.high_watermark
    }

    /// Every replica has compacted its log below this offset, so tombstones there may go.
    pub fn compacted_everywhere(&self) -> i64 {
        // Nothing compacts the object store, where an older value of any key may be.
        let is_all_local = self.remote.is_some_and(|remote| remote.start == remote.end);
        if self.log.config().tiered && !is_all_local { 0 } else { self.compacted_everywhere }
    }

    pub fn status(&self) -> ReplicaStatus {
        ReplicaStatus {
            role: self.role(),
            partition_epoch: self.partition_epoch,
            log_start: self.log.start_offset(),
            durable_start: self.log.durable_start_offset(),
            log_end: self.log.end_offset(),
            safe_end: self.safe_end(),
            synced_end: self.syncs_every_write().then(|| self.log.flushed_offset()),
            high_watermark: self.high_watermark,
            compacted: (self.log.compacted_offset(), self.compacted_everywhere),
            remote: self.remote,
            wants_history: self.wants_history(),
        }
    }

    /// How far the log reaches, for an election.
    pub fn report(&self) -> LogReport {
        LogReport {
            last_epoch: self.log.last_batch_epoch().unwrap_or(-1),
            log_end: self.log.end_offset(),
        }
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Works on the log: flushes, retention, compaction, repair. Appends go through the replica.
    pub fn with_log<R>(&mut self, work: impl FnOnce(&mut Log) -> R) -> R {
        let result = work(&mut self.log);
        self.commit();
        result
    }

    /// Gives the log up, to close or delete it.
    pub fn into_log(self) -> Log {
        self.log
    }

    /// Notes records that came under a throttle. They are synced as they come, or the page cache
    /// would save them up, and the disk would get them in bursts far over the rate.
    /// Returns the offset after them.
    pub fn note_throttled(&mut self) -> i64 {
        self.throttled_end = self.log.end_offset();
        self.throttled_end
    }

    /// Whether throttled records below `end_offset` are yet to be synced.
    pub fn awaits_throttled_sync(&self, end_offset: i64) -> bool {
        self.log.flushed_offset() < end_offset.min(self.throttled_end).min(self.log.end_offset())
    }

    /// Whether something waits for a flush, or `flush.messages` asks for one.
    pub fn wants_flush(&self) -> bool {
        let (flushed, log_end) = (self.log.flushed_offset(), self.log.end_offset());
        let awaited = match self.role {
            // Nothing waits for a copy that is still behind, and checkpoints sync it in bulk.
            Role::Follower { in_sync: false, .. } => {
                self.level_end.max(self.throttled_end).min(log_end)
            }
            _ => self.sync_required_below(),
        };
        flushed < awaited || log_end - flushed >= self.log.config().flush_messages
    }

    fn syncs_every_write(&self) -> bool {
        self.log.config().flush_messages == 1
    }

    fn sync_required_below(&self) -> i64 {
        if self.newcomer { self.log.end_offset() } else { self.log.sync_required_below() }
    }

    /// How much of this log counts as held.
    fn safe_end(&self) -> i64 {
        let flushed = self.log.flushed_offset();
        if flushed < self.sync_required_below() { flushed } else { self.log.end_offset() }
    }

    fn leader(&self) -> Option<&Leader> {
        match &self.role {
            Role::Leader(leader) => Some(leader),
            _ => None,
        }
    }

    fn ends(&self) -> Ends {
        Ends { log_end: self.log.end_offset(), high_watermark: self.high_watermark }
    }

    /// Brings the high watermark and `compacted_everywhere` up to date. It runs after every change.
    fn commit(&mut self) {
        let (start, end) = (self.log.start_offset(), self.log.end_offset());
        let Role::Leader(leader) = &self.role else {
            // A follower's log may have been truncated, or restarted at a later offset.
            self.high_watermark = self.high_watermark.clamp(start, end);
            return;
        };
        // A follower that lost records reports less than is committed, which undoes no commit.
        let committed = self.high_watermark.max(leader.committable(self.safe_end()).unwrap_or(0));
        assert!((start..=end).contains(&committed), "{committed} is committed of {start}..{end}");
        assert!(leader.inherited_end <= end, "a leader's log only grows");
        debug_assert!((start..=committed).contains(&self.log.stable_offset(committed)));
        self.high_watermark = committed;
        let compacted = leader.followers().map(|f| f.position().map_or(0, |at| at.compacted));
        self.compacted_everywhere = compacted.fold(self.log.compacted_offset(), i64::min);
    }
}
