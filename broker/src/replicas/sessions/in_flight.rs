//! Lets a leader send a partition's next records while earlier ones are still on their way.
//!
//! A wrong guess costs only the bytes: it acknowledges nothing, and a follower ignores an answer
//! to a position that it doesn't hold.

use evenkeel_replication::Position;

/// Where the frames in flight will take one partition of a follower.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct InFlight {
    /// The last frame that moves it. Frames count from 1.
    frame: u64,
    /// Its log end and last epoch after that frame, if they can be foreseen.
    reaches: Option<(i64, Option<i32>)>,
}

impl InFlight {
    pub fn new(frame: u64, reaches: Option<(i64, Option<i32>)>) -> Self {
        Self { frame, reaches }
    }

    /// A follower that made no progress may have ignored a frame, and would ignore all after it.
    pub fn note_report(&mut self, old: &Position, new: &Position) {
        if new.log_end <= old.log_end || new.leader_epoch != old.leader_epoch {
            self.reaches = None;
        }
    }

    /// The position to answer next; `None` until the follower has dealt with more frames.
    pub fn position(&self, reported: Position, frames_done: u64) -> Option<Position> {
        if self.frame <= frames_done {
            return Some(reported);
        }
        self.reaches.map(|(log_end, last_epoch)| Position { log_end, last_epoch, ..reported })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(log_end: i64) -> Position {
        Position {
            leader_epoch: 3,
            serial: 1,
            log_start: 0,
            log_end,
            last_epoch: Some(2),
            safe_end: 10,
            compacted: 0,
        }
    }

    #[test]
    fn the_guess_holds_until_the_follower_has_dealt_with_its_frame() {
        let mut in_flight = InFlight::new(5, Some((30, Some(2))));
        in_flight.note_report(&at(10), &at(20));
        assert_eq!(in_flight.position(at(20), 4), Some(at(30)));
        assert_eq!(in_flight.position(at(25), 5), Some(at(25)));
    }

    #[test]
    fn a_follower_that_stands_still_is_sent_nothing_until_the_frames_in_flight_are_done() {
        let mut in_flight = InFlight::new(5, Some((30, Some(2))));
        in_flight.note_report(&at(10), &at(10));
        assert_eq!(in_flight.position(at(10), 4), None);
        assert_eq!(in_flight.position(at(10), 5), Some(at(10)));
    }
}
