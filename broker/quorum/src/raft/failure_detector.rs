//! A follower's opinion of whether its leader lives. It reads no clock and sends nothing.

use std::time::Duration;

use tokio::time::Instant;

use super::types::Vote;

/// The time between a leader's heartbeats, and between a follower's ticks.
pub const TICK: Duration = Duration::from_millis(100);
/// Silence is counted in ticks, so a pause of this process counts as one.
const TICKS_TO_SUSPECT: u32 = 3;
const TICKS_TO_CAMPAIGN: u32 = 4;
/// After a voter has backed a candidate, itself too, it starts no election for this long.
const ELECTION_HOLD_OFF: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct FailureDetector {
    /// The leader that the other fields are about.
    leader: Option<Vote>,
    silent_ticks: u32,
    held_off_until: Option<Instant>,
}

impl FailureDetector {
    /// Notes a sign of life, unless it is from a leader that has been replaced.
    pub fn handle_heartbeat(&mut self, leader: Vote) {
        if self.leader.map(Vote::rank) <= Some(leader.rank()) {
            *self = Self { leader: Some(leader), ..Self::default() };
        }
    }

    /// Notes that a tick has passed, in which Raft follows `leader`.
    pub fn handle_tick(&mut self, leader: Vote) {
        if self.leader != Some(leader) {
            self.handle_heartbeat(leader);
        }
        self.silent_ticks = self.silent_ticks.saturating_add(1);
    }

    /// Notes that the process of `leader` is certainly gone. Returns whether it is the one followed.
    pub fn handle_gone(&mut self, leader: Vote) -> bool {
        let is_followed = self.leader == Some(leader);
        if is_followed {
            self.silent_ticks = self.silent_ticks.max(TICKS_TO_CAMPAIGN);
        }
        is_followed
    }

    /// Notes that this voter has backed a candidate.
    pub fn handle_candidate(&mut self, now: Instant) {
        self.held_off_until = Some(now + ELECTION_HOLD_OFF);
    }

    /// Whether this voter would help to replace `leader`.
    pub fn suspects(&self, leader: Vote) -> bool {
        self.leader == Some(leader) && self.silent_ticks >= TICKS_TO_SUSPECT
    }

    /// Whether it would start the election itself. That is a tick later, so that the others agree.
    pub fn wants_election(&self, leader: Vote, now: Instant) -> bool {
        self.suspects(leader)
            && self.silent_ticks >= TICKS_TO_CAMPAIGN
            && self.held_off_until.is_none_or(|until| until <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::peer;
    use super::*;

    fn leader(term: u64) -> Vote {
        Vote { term, candidate: peer(1), won: true }
    }

    #[test]
    fn silence_first_earns_agreement_and_then_an_election_and_a_heartbeat_ends_both() {
        let (mut detector, now) = (FailureDetector::default(), Instant::now());
        let mut tick = || {
            detector.handle_tick(leader(1));
            (detector.suspects(leader(1)), detector.wants_election(leader(1), now))
        };
        let opinions = [tick(), tick(), tick(), tick()];
        assert_eq!(opinions, [(false, false), (false, false), (true, false), (true, true)]);
        detector.handle_heartbeat(leader(1));
        assert!(!detector.suspects(leader(1)));
    }

    #[test]
    fn news_of_a_replaced_leader_changes_nothing() {
        let (mut detector, now) = (FailureDetector::default(), Instant::now());
        detector.handle_heartbeat(leader(2));
        assert!(!detector.handle_gone(leader(1)) && !detector.suspects(leader(2)));
        assert!(detector.handle_gone(leader(2)));
        detector.handle_heartbeat(leader(1));
        assert!(detector.wants_election(leader(2), now));
    }

    #[test]
    fn a_voter_that_backed_another_leaves_it_time_to_win() {
        let (mut detector, now) = (FailureDetector::default(), Instant::now());
        detector.handle_heartbeat(leader(1));
        detector.handle_gone(leader(1));
        detector.handle_candidate(now);
        assert!(!detector.wants_election(leader(1), now + ELECTION_HOLD_OFF / 2));
        assert!(detector.wants_election(leader(1), now + ELECTION_HOLD_OFF));
    }
}
