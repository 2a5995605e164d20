//! What a leader knows of one follower.

use evenkeel_metadata::{BrokerEpoch, BrokerId};

use crate::Position;

/// Under steady writes a returning follower would never be level with the high watermark. So once
/// it has been sent everything, the high watermark waits for it: briefly, unless its disk has shown
/// that it needs longer.
const SHORTEST_JOIN_WAIT_MS: u64 = 250;
const LONGEST_JOIN_WAIT_MS: u64 = 5000;
/// The wait covers a sync that is under way, the next sync, and the round trip.
const JOIN_WAIT_IN_SYNCS: u64 = 3;

/// One follower's progress within one leader epoch.
#[derive(Debug)]
pub(crate) struct FollowerProgress {
    pub id: BrokerId,
    /// The newest position whose log agreed with the leader's, and the process that reported it.
    report: Option<(BrokerEpoch, Position)>,
    /// The last time at which the follower had all that the leader then had.
    caught_up_at_ms: u64,
    /// A past log end of the leader, and when. A follower that reaches it was caught up as of then.
    goal: Option<(i64, u64)>,
    /// Until then the high watermark waits for this follower, though it is outside the ISR.
    pub awaited_until_ms: Option<u64>,
    /// The log end that it was last awaited at, and when, until it has synced that far.
    join_attempt: Option<(i64, u64)>,
    join_wait_ms: u64,
}

impl FollowerProgress {
    pub fn new(id: BrokerId, now_ms: u64) -> Self {
        Self {
            id,
            report: None,
            caught_up_at_ms: now_ms,
            goal: None,
            awaited_until_ms: None,
            join_attempt: None,
            join_wait_ms: SHORTEST_JOIN_WAIT_MS,
        }
    }

    /// Makes the high watermark wait for this follower, unless its last attempt to join is unsynced.
    pub fn await_joining(&mut self, leader_end: i64, now_ms: u64) {
        if self.join_attempt.is_none() {
            self.join_attempt = Some((leader_end, now_ms));
            self.awaited_until_ms.get_or_insert(now_ms + self.join_wait_ms);
        }
    }

    pub fn position(&self) -> Option<&Position> {
        self.report.as_ref().map(|(_, position)| position)
    }

    pub fn broker_epoch(&self) -> Option<BrokerEpoch> {
        self.report.map(|(epoch, _)| epoch)
    }

    /// Whether the follower is known to hold every record below `offset`.
    pub fn has(&self, offset: i64) -> bool {
        self.position().is_some_and(|position| position.log_end >= offset)
    }

    /// Whether the high watermark need not wait for it below `offset`. Where writes wait for the
    /// disk, a follower that copies but can't sync lags like any other.
    fn has_safely(&self, offset: i64) -> bool {
        self.position().is_some_and(|position| position.safe_end >= offset)
    }

    /// Whether a later report from the same broker has been seen.
    pub fn has_moved_past(&self, broker_epoch: BrokerEpoch, position: &Position) -> bool {
        self.report
            .is_some_and(|(epoch, known)| (epoch, known.serial) > (broker_epoch, position.serial))
    }

    pub fn record(&mut self, epoch: BrokerEpoch, position: Position, leader_end: i64, now_ms: u64) {
        if self.has_safely(leader_end) {
            // `safe_end` falls when cached records come to need a sync. The lag counts from now.
            self.caught_up_at_ms = now_ms;
        }
        self.report = Some((epoch, position));
        if let Some((_, began_ms)) = self.join_attempt.take_if(|(end, _)| position.safe_end >= *end)
        {
            self.join_wait_ms = ((now_ms - began_ms) * JOIN_WAIT_IN_SYNCS)
                .clamp(SHORTEST_JOIN_WAIT_MS, LONGEST_JOIN_WAIT_MS);
        }
        match self.goal {
            Some((offset, _)) if position.safe_end < offset => {}
            reached => {
                let reached_at_ms = reached.map_or(0, |(_, at_ms)| at_ms);
                self.caught_up_at_ms = self.caught_up_at_ms.max(reached_at_ms);
                self.goal = Some((leader_end, now_ms));
            }
        }
    }

    /// A follower that has everything is never late, so its clock starts when the log grows.
    pub fn before_append(&mut self, leader_end: i64, now_ms: u64) {
        if self.has_safely(leader_end) {
            self.caught_up_at_ms = now_ms;
        }
    }

    pub fn restart_clock(&mut self, now_ms: u64) {
        self.caught_up_at_ms = now_ms;
    }

    /// When the follower will have lagged for too long, if it lags at all.
    pub fn late_at_ms(&self, leader_end: i64, max_lag_ms: u64) -> Option<u64> {
        (!self.has_safely(leader_end)).then(|| self.caught_up_at_ms.saturating_add(max_lag_ms))
    }
}
