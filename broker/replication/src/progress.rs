//! What a leader knows of one follower.

use evenkeel_metadata::{BrokerEpoch, BrokerId};

use crate::Position;

/// One follower's progress within one leader epoch.
#[derive(Debug)]
pub(crate) struct Progress {
    pub id: BrokerId,
    /// The newest position whose log agreed with the leader's, and the process that reported it.
    report: Option<(BrokerEpoch, Position)>,
    /// The last time at which the follower had all that the leader then had.
    caught_up_at_ms: u64,
    /// A past log end of the leader, with its time. Reaching it proves that much of catching up.
    goal: Option<(i64, u64)>,
    /// Until then the high watermark waits for this follower, though it is outside the ISR.
    pub awaited_until_ms: Option<u64>,
}

impl Progress {
    pub fn new(id: BrokerId, now_ms: u64) -> Self {
        Self { id, report: None, caught_up_at_ms: now_ms, goal: None, awaited_until_ms: None }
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
            // Its safe end steps back if `flush.messages=1` is set now, and that is no old lag.
            self.caught_up_at_ms = now_ms;
        }
        self.report = Some((epoch, position));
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
