//! When a leader may send its next frame to one follower. It reads no clock and sends nothing.

use std::time::Duration;

use tokio::time::Instant;

use super::messages::{LONGEST_PULL, Pull, SILENCE_LIMIT};
use crate::replicas::throttle::Allowance;

/// A new high watermark waits this long for records to travel with, to save a round trip.
const MARKS_LINGER: Duration = Duration::from_millis(10);
/// While writes wait for a follower to join the ISR, frames in flight would queue before theirs.
/// So after such writes, only one frame at a time is in flight for this long.
const PIPELINING_PAUSE: Duration = Duration::from_secs(1);

/// The frames that a follower's last pull allows. Frames count from 1.
pub(super) struct Window {
    /// `None` once the pull is used up.
    open: Option<OpenPull>,
    pulled_at: Instant,
    frames_sent: u64,
    frames_done: u64,
    pipelines_from: Instant,
}

#[derive(Clone, Copy)]
struct OpenPull {
    /// The last frame that it allows.
    last_frame: u64,
    /// When to send a frame even if there are no records.
    answer_at: Instant,
    /// When to look at the throttled partitions again.
    retry_at: Option<Instant>,
    followers_allowance: Option<Allowance>,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self { open: None, pulled_at: now, frames_sent: 0, frames_done: 0, pipelines_from: now }
    }

    pub fn handle_pull(&mut self, pull: Pull, now: Instant) {
        (self.pulled_at, self.frames_done) = (now, pull.frames_done);
        let size = if now < self.pipelines_from { 1 } else { pull.window };
        let open = OpenPull {
            last_frame: pull.frames_done + size,
            answer_at: now + LONGEST_PULL,
            retry_at: None,
            followers_allowance: pull.allowance,
        };
        self.open = Some(open).filter(|open| self.frames_sent < open.last_frame);
    }

    /// Notes that there was nothing to send but, if `has_marks`, a new high watermark. A throttle
    /// may allow more after `retry_in`.
    pub fn handle_idle(&mut self, has_marks: bool, retry_in: Option<Duration>, now: Instant) {
        let Some(open) = &mut self.open else { return };
        if has_marks {
            open.answer_at = open.answer_at.min(now + MARKS_LINGER);
        }
        let retry_at = retry_in.map(|wait| now + wait.min(LONGEST_PULL));
        open.retry_at = open.retry_at.into_iter().chain(retry_at).min();
    }

    /// Notes a frame. `is_awaited` says that a high watermark waits for some of its records.
    pub fn handle_sent(&mut self, is_awaited: bool, now: Instant) {
        let open = self.open.take().expect("a frame is sent only while the window is open");
        self.frames_sent += 1;
        if is_awaited {
            self.pipelines_from = now + PIPELINING_PAUSE;
        } else if self.frames_sent < open.last_frame {
            self.open = Some(OpenPull { answer_at: now + LONGEST_PULL, ..open });
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether a frame must go now, even an empty one.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.open.is_some_and(|open| open.answer_at <= now)
    }

    /// Whether the follower has not pulled for so long that its connection is given up.
    pub fn is_abandoned(&self, now: Instant) -> bool {
        now >= self.pulled_at + SILENCE_LIMIT
    }

    /// Whether it is time to look at the throttled partitions again. It says so once.
    pub fn take_retry(&mut self, now: Instant) -> bool {
        self.open.as_mut().is_some_and(|open| open.retry_at.take_if(|at| *at <= now).is_some())
    }

    /// What the follower's throttle allows by now.
    pub fn followers_allowance(&self, now: Instant) -> Option<Allowance> {
        let allowance = self.open?.followers_allowance?;
        let wait = allowance.wait.saturating_sub(now.saturating_duration_since(self.pulled_at));
        Some(Allowance { wait, ..allowance })
    }

    /// When one of the above next changes by itself.
    pub fn wake_at(&self) -> Instant {
        match self.open {
            Some(open) => open.retry_at.map_or(open.answer_at, |at| at.min(open.answer_at)),
            None => self.pulled_at + SILENCE_LIMIT,
        }
    }

    pub fn next_frame(&self) -> u64 {
        self.frames_sent + 1
    }

    /// How many frames the follower has dealt with.
    pub fn frames_done(&self) -> u64 {
        self.frames_done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames_allowed(window: &mut Window, frames_done: u64, now: Instant) -> usize {
        window.handle_pull(Pull { frames_done, window: 3, allowance: None }, now);
        std::iter::from_fn(|| window.is_open().then(|| window.handle_sent(false, now))).count()
    }

    #[test]
    fn a_pull_allows_its_window_less_the_frames_in_flight() {
        let now = Instant::now();
        let mut window = Window::new(now);
        assert_eq!([0, 0, 1, 4].map(|done| frames_allowed(&mut window, done, now)), [3, 0, 1, 3]);
    }

    #[test]
    fn after_a_frame_that_writes_wait_for_one_is_sent_at_a_time() {
        let now = Instant::now();
        let mut window = Window::new(now);
        window.handle_pull(Pull { frames_done: 0, window: 3, allowance: None }, now);
        window.handle_sent(true, now);
        assert!(!window.is_open());
        assert_eq!(frames_allowed(&mut window, 1, now), 1);
        assert_eq!(frames_allowed(&mut window, 2, now + PIPELINING_PAUSE), 3);
    }

    #[test]
    fn a_new_high_watermark_shortens_the_wait_and_a_throttle_books_one_retry() {
        let (now, soon) = (Instant::now(), Duration::from_millis(3));
        let mut window = Window::new(now);
        window.handle_pull(Pull { frames_done: 0, window: 1, allowance: None }, now);
        window.handle_idle(true, Some(soon), now);
        assert_eq!(window.wake_at(), now + soon);
        assert_eq!(
            [now, now + soon, now + soon].map(|at| window.take_retry(at)),
            [false, true, false]
        );
        assert!(!window.is_overdue(now + soon) && window.is_overdue(now + MARKS_LINGER));
    }
}
