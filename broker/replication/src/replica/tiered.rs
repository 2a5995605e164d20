//! A replica whose older records are in the object store (KIP-405, KIP-1023).

use std::io;

use evenkeel_log::{AppendError, History, Log, Slice};
use evenkeel_metadata::{BrokerId, Partition};

use super::{Now, Replica, Role};
use crate::Position;

/// A log up to this size is copied sooner than it is uploaded.
const COPIED_WHOLE_BYTES: u32 = 1 << 20;
/// After this, a new replica would have more to copy than a fresh upload leaves.
const OFFER_MS: u64 = 5000;

/// The offsets that are in the object store. The partition starts at `start`, also if there are none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub start: i64,
    pub end: i64,
}

/// What only the leader of a tiered log keeps.
#[derive(Debug, Default)]
pub(crate) struct TieredLeader {
    /// The store may have committed records that this log lacks, and a write would take their offsets.
    pub holds_writes: bool,
    wants_history: bool,
    offer: Option<Offer>,
    /// The backup for which no compaction may begin, and until when.
    pause: Option<(u64, u64)>,
}

#[derive(Debug)]
struct Offer {
    /// Where it leaves a follower: its log end, and its last epoch.
    position: (i64, Option<i32>),
    history: Slice,
    until_ms: u64,
}

impl TieredLeader {
    pub fn new(log: &Log, placement: &Partition) -> Self {
        // An unclean election leaves an ISR of one.
        let may_be_short = placement.isr.len() == 1 && placement.leader_epoch > 0;
        Self { holds_writes: log.config().tiered && may_be_short, ..Self::default() }
    }
}

/// Where a follower's log is to begin.
pub(super) enum Beginning {
    AsItIs,
    Awaited,
    From(Slice),
}

impl Replica {
    /// The partition's first offset on either tier, unless that is yet to be learnt.
    pub fn start_offset(&self) -> Option<i64> {
        let local = self.log.start_offset();
        let is_all_local = local == 0 || !self.log.config().tiered;
        self.remote.map(|remote| remote.start).or(is_all_local.then_some(local))
    }

    /// What is in the object store, once that is known.
    pub fn remote(&self) -> Option<Remote> {
        self.remote
    }

    /// The offset below which this replica needs no records of its own.
    pub fn uploaded_end(&self) -> i64 {
        self.remote.map_or(0, |remote| remote.end.min(self.high_watermark))
    }

    /// Tells a leader what the catalog has recorded. It must reach the log's start, and not pass its end.
    pub fn set_remote(&mut self, remote: Remote) {
        let (start, end) = (self.log.start_offset(), self.log.end_offset());
        assert!((start..=end).contains(&remote.end), "{remote:?} and {start}..{end} leave a gap");
        self.remote = Some(remote);
        // A new leader's may trail what an earlier one deleted.
        self.high_watermark = self.high_watermark.max(remote.start);
        self.log.advance_start(remote.start);
        self.take_writes();
        self.commit();
    }

    /// Ends a new leader's wait for the catalog.
    pub fn take_writes(&mut self) {
        if let Some(tiered) = self.tiered_leader() {
            tiered.holds_writes = false;
        }
    }

    /// Where this leader's log ended when it took over.
    pub fn inherited_end(&self) -> Option<i64> {
        self.leader().map(|leader| leader.inherited_end)
    }

    /// Has a leader go on from the end of what the store has, which is past that of its own log.
    pub fn skip_to(&mut self, history: History, now: Now) -> io::Result<()> {
        let Role::Leader(leader) = &mut self.role else { return Ok(()) };
        let restarted = self.log.restart_with(history);
        self.log.begin_epoch(self.leader_epoch);
        self.high_watermark = self.high_watermark.max(self.log.start_offset());
        leader.restart(self.log.end_offset(), now.monotonic_ms);
        self.commit();
        restarted
    }

    /// Appends batches of a backup to the log of a leader that has taken no write.
    pub fn load(&mut self, batches: &[u8], now: Now) -> Result<(), AppendError> {
        let Role::Leader(leader) = &mut self.role else { return Ok(()) };
        leader.before_append(self.log.end_offset(), now.monotonic_ms);
        let appended = self.log.append_catching_up(batches, self.leader_epoch, now.unix_ms);
        self.log.begin_epoch(self.leader_epoch);
        self.commit();
        appended.map(drop)
    }

    /// Whether a follower waits for [`Self::offer_history`].
    pub fn wants_history(&self) -> bool {
        self.leader().is_some_and(|leader| leader.tiered.wants_history)
    }

    /// Lets followers begin from here for a while. All before it must be uploaded, or deleted.
    pub fn offer_history(&mut self, history: &History, now: Now) {
        let Some(tiered) = self.tiered_leader() else { return };
        tiered.wants_history = false;
        tiered.offer = Some(Offer {
            position: (history.offset(), history.last_epoch()),
            history: Slice::in_memory(history.encode(), history.offset()),
            until_ms: now.monotonic_ms + OFFER_MS,
        });
    }

    pub(super) fn beginning_for(
        &mut self,
        id: BrokerId,
        position: &Position,
        now: Now,
    ) -> Beginning {
        let (config, start) = (self.log.config(), self.log.start_offset());
        let has_much = || {
            let small_bytes = COPIED_WHOLE_BYTES.min(config.segment_bytes);
            start > 0 || !config.compact && self.log.size_bytes() > small_bytes.into()
        };
        let is_new =
            || position.last_epoch.is_none() && position.log_end == start && !self.waits_for(id);
        if !config.tiered || position.log_end >= start && !(is_new() && has_much()) {
            return Beginning::AsItIs;
        }
        let Some(tiered) = self.tiered_leader() else { return Beginning::AsItIs };
        tiered.offer.take_if(|it| it.until_ms <= now.monotonic_ms || it.position.0 < start);
        match &tiered.offer {
            Some(offer) if offer.position > (position.log_end, position.last_epoch) => {
                Beginning::From(offer.history.clone())
            }
            Some(_) => Beginning::AsItIs,
            None => {
                tiered.wants_history = true;
                Beginning::Awaited
            }
        }
    }

    /// Keeps compaction from beginning before `until_ms`, so that a backup can read the log as it is.
    pub fn pause_compaction(&mut self, backup: u64, until_ms: u64) {
        if let Some(tiered) = self.tiered_leader() {
            tiered.pause = Some((backup, until_ms));
        }
    }

    /// Moves the end of that pause. Returns false if compaction may have begun since it did.
    pub fn change_pause(&mut self, backup: u64, until_ms: u64, now: Now) -> bool {
        let holds = self.compaction_pause(now) == Some(backup);
        if holds {
            self.pause_compaction(backup, until_ms);
        }
        holds
    }

    /// The backup for which compaction is paused, if any.
    pub fn compaction_pause(&self, now: Now) -> Option<u64> {
        let (backup, until_ms) = self.leader()?.tiered.pause?;
        (now.monotonic_ms < until_ms).then_some(backup)
    }

    fn tiered_leader(&mut self) -> Option<&mut TieredLeader> {
        match &mut self.role {
            Role::Leader(leader) => Some(&mut leader.tiered),
            _ => None,
        }
    }
}
