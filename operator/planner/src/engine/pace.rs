//! One broker's rate under `throttle: auto`: it rises while the broker is well, and halves when not.
//!
//! As in TCP's CUBIC, it returns quickly to a little under the speed at which trouble last came,
//! creeps up to that speed, and gains pace again beyond it. So it finds room that a falling load
//! has left, and seldom overshoots by much.

use std::time::Duration;

use crate::RateLimiter;

/// Low enough for a slow link.
const FIRST_RATE: f64 = (2 << 20) as f64;
/// With each probe until the first trouble. Writes queue behind what the last step overshoots.
const FIRST_GROWTH: f64 = 1.5;
/// Kafka's throttle is too coarse for less.
const LEAST_RATE: f64 = super::admit::TINY_THROTTLE as f64;
/// A move ends only if it copies faster than its partition is written.
const OVER_WRITES: f64 = 1.2;
/// A delay is trouble beyond this many times the usual one, and the jitter.
const TIMES_USUAL: f64 = 1.5;
const JITTER: Duration = Duration::from_millis(3);
/// If this many halvings in a row have not helped, the move is not the cause.
const HALVINGS_IN_VAIN: u32 = 3;
const RETURN_TO: f64 = 0.8;
const CREEP: f64 = 0.01;
const ACCELERATION: f64 = 0.3;
/// Each change is a write to the cluster's metadata, so smaller ones wait.
const LEAST_CHANGE: f64 = 0.03;

/// What one probe found out about a broker that moves involve.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Signals {
    /// `None` if it didn't answer.
    pub delay: Option<Duration>,
    /// A replica has left the ISR of one of its partitions.
    pub isr_shrank: bool,
    /// What it has lately sent or received for moves, in bytes a second.
    pub speed: f64,
    /// What is written to the replicas that it sends or receives.
    pub writes: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// The rate that the broker is given.
    pub rate: u64,
    pub limiter: Option<RateLimiter>,
    wanted: f64,
    /// The speed at which trouble last came.
    ceiling: Option<f64>,
    /// The broker's delay without the moves.
    usual_delay: Option<Duration>,
    halvings: u32,
}

impl Pace {
    /// For a broker that no move involves yet.
    pub fn at_rest(usual_delay: Option<Duration>) -> Self {
        let (rate, wanted) = (FIRST_RATE as u64, FIRST_RATE);
        Self { rate, limiter: None, wanted, ceiling: None, usual_delay, halvings: 0 }
    }

    pub fn adjust(&mut self, signals: Signals, most: u64) {
        self.usual_delay = self.usual_delay.into_iter().chain(signals.delay).min();
        let is_slow =
            |(delay, usual): (Duration, Duration)| delay > usual.mul_f64(TIMES_USUAL) + JITTER;
        let trouble = match signals.delay.zip(self.usual_delay) {
            _ if signals.isr_shrank => Some(RateLimiter::IsrShrank),
            Some(delays) if !is_slow(delays) => None,
            _ => Some(RateLimiter::Latency),
        };
        match trouble {
            Some(_) => self.back_off(signals),
            None => self.rise(signals),
        }
        let (floor, most) = ((signals.writes * OVER_WRITES).max(LEAST_RATE), most as f64);
        self.limiter = match self.wanted {
            wanted if wanted.max(floor) >= most => Some(RateLimiter::MaxThrottle),
            wanted if wanted > 2.0 * self.ceiling.unwrap_or(0.0) && trouble.is_none() => None,
            _ => trouble.or(self.limiter),
        };
        self.wanted = self.wanted.max(floor).min(most);
        let is_at_a_bound = self.wanted == most || (self.rate as f64) < floor.min(most);
        if is_at_a_bound || (self.wanted / self.rate as f64 - 1.0).abs() >= LEAST_CHANGE {
            self.rate = self.wanted as u64;
        }
    }

    fn back_off(&mut self, signals: Signals) {
        self.halvings += 1;
        if self.halvings == 1 {
            // A rate far above the speed held nothing back, so halving it would change nothing.
            self.wanted = self.wanted.min(signals.speed).max(self.wanted / 2.0);
            self.ceiling = Some(self.wanted);
        }
        self.wanted /= 2.0;
        if self.halvings > HALVINGS_IN_VAIN && signals.delay.is_some() && !signals.isr_shrank {
            self.usual_delay = signals.delay;
        }
    }

    fn rise(&mut self, signals: Signals) {
        self.halvings = 0;
        // Something else holds the copy back, and a rate that it doesn't use is not proven.
        if signals.speed < self.wanted / 2.0 {
            return;
        }
        self.wanted = match self.ceiling {
            None => FIRST_GROWTH * self.wanted,
            Some(ceiling) if self.wanted < RETURN_TO * ceiling => {
                (2.0 * self.wanted).min(RETURN_TO * ceiling)
            }
            Some(ceiling) => {
                let beyond = (self.wanted / ceiling - 1.0).clamp(0.0, 1.0);
                self.wanted * (1.0 + CREEP + ACCELERATION * beyond)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const MIB: f64 = (1 << 20) as f64;
    const USUAL: Duration = Duration::from_millis(2);
    const MOST: u64 = 1 << 30;

    /// Probes a link with this much room, whose queue shows while the rate is over that.
    /// Returns the part of the room that was used, and of the time in which there was a queue.
    fn run(pace: &mut Pace, room: f64, probes: usize) -> (f64, f64) {
        let (mut copied, mut queued) = (0.0, 0.0);
        for _ in 0..probes {
            let (speed, is_over) = ((pace.rate as f64).min(room), pace.rate as f64 > room);
            let delay = Some(if is_over { 20 * USUAL } else { USUAL });
            pace.adjust(Signals { delay, speed, ..Signals::default() }, MOST);
            (copied, queued) = (copied + speed, queued + f64::from(is_over));
        }
        (copied / room / probes as f64, queued / probes as f64)
    }

    #[test]
    fn it_uses_most_of_any_room_and_seldom_more_as_the_load_steps_up_and_down() {
        for seed in 0..200 {
            let (mut random, mut pace) =
                (ChaCha8Rng::seed_from_u64(seed), Pace::at_rest(Some(USUAL)));
            let link = random.random_range(10.0..900.0) * MIB;
            for _ in 0..5 {
                let (used, queued) = run(&mut pace, link * random.random_range(0.3..0.9), 240);
                assert!(used > 0.7 && queued < 0.08, "seed {seed}: {used}, {queued}");
            }
        }
    }

    #[test]
    fn it_stays_between_a_fifth_over_the_writes_and_the_most() {
        let mut pace = Pace::at_rest(Some(USUAL));
        run(&mut pace, f64::INFINITY, 20);
        assert_eq!((pace.rate, pace.limiter), (MOST, Some(RateLimiter::MaxThrottle)));
        let shrinking = Signals { isr_shrank: true, writes: 10.0 * MIB, ..Signals::default() };
        (0..20).for_each(|_| pace.adjust(shrinking, MOST));
        assert_eq!((pace.rate, pace.limiter), (12 << 20, Some(RateLimiter::IsrShrank)));
        pace.adjust(shrinking, 1 << 20);
        assert_eq!((pace.rate, pace.limiter), (1 << 20, Some(RateLimiter::MaxThrottle)));
    }

    #[test]
    fn a_delay_that_slowing_down_does_not_cure_becomes_the_usual_one() {
        let mut pace = Pace::at_rest(Some(USUAL));
        for _ in 0..100 {
            let signals =
                Signals { delay: Some(50 * USUAL), speed: pace.rate as f64, ..Signals::default() };
            pace.adjust(signals, MOST);
        }
        assert_eq!(pace.rate, MOST);
    }

    #[test]
    fn a_rate_that_is_not_used_does_not_rise() {
        let mut pace = Pace::at_rest(Some(USUAL));
        let signals = Signals { delay: Some(USUAL), speed: 5.0 * MIB, ..Signals::default() };
        (0..100).for_each(|_| pace.adjust(signals, MOST));
        assert!((10.0..=15.0).contains(&(pace.rate as f64 / MIB)), "{}", pace.rate);
    }
}
