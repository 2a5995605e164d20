//! One broker's rate under `throttle: auto`: it rises while the broker is well, and halves when not.
//!
//! As in TCP's CUBIC, it returns quickly to a little under the speed at which trouble last came,
//! creeps up to that speed, and gains pace again beyond it. So it finds room that a falling load
//! has left, and seldom overshoots by much.

use std::{ops::Range, time::Duration};

use crate::RateLimiter;

/// Low enough for a slow link.
const FIRST_RATE: f64 = (2 << 20) as f64;
/// With each probe until the first trouble. Writes queue behind what the last step overshoots.
const FIRST_GROWTH: f64 = 1.5;
/// Kafka's throttle is too coarse for less.
const LEAST_RATE: f64 = super::admit::TINY_THROTTLE as f64;
/// A move ends only if it copies faster than its partition is written.
const OVER_WRITES: f64 = 1.2;
/// A delay is long beyond this many times the usual one, twice its usual spread, and the jitter.
const TIMES_USUAL: f64 = 1.5;
const JITTER_SECONDS: f64 = 0.002;
/// The weight of one probe in what is usual.
const LEARNING: f64 = 0.1;
/// If this many halvings in a row have not helped, the move is not the cause.
const HALVINGS_IN_VAIN: u32 = 2;
/// A copy that reaches less of its rate is held back by something else.
const PROVEN: f64 = 0.8;
/// The parts of the ceiling at which trouble is expected.
const NEAR: Range<f64> = 0.97..1.1;
const RETURN_TO: f64 = 0.8;
const CREEP: f64 = 0.02;
const ACCELERATION: f64 = 0.5;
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
    usual: Option<UsualDelay>,
    was_slow: bool,
    halvings: u32,
    /// The ceiling before those halvings.
    earlier_ceiling: Option<f64>,
}

/// A broker's delay when the moves don't add to it, in seconds.
#[derive(Clone, Copy, Debug)]
struct UsualDelay {
    mean: f64,
    /// The mean distance from it.
    spread: f64,
    /// What was seen without the moves, or with little of them. The mean stays below it, or a rising
    /// rate could drag it along.
    most: f64,
}

impl UsualDelay {
    fn of(delay: Duration) -> Self {
        let seconds = delay.as_secs_f64();
        Self { mean: seconds, spread: 0.0, most: seconds }
    }

    fn is_exceeded_by(self, delay: Duration) -> bool {
        delay.as_secs_f64() > TIMES_USUAL * self.mean + 2.0 * self.spread + JITTER_SECONDS
    }

    fn learn(&mut self, delay: Duration) {
        let distance = delay.as_secs_f64() - self.mean;
        self.mean = (self.mean + LEARNING * distance).min(self.most);
        self.spread += LEARNING * (distance.abs().min(self.most) - self.spread);
    }
}

impl Pace {
    /// For a broker that no move involves yet.
    pub fn at_rest(usual_delay: Option<Duration>) -> Self {
        Self {
            rate: FIRST_RATE as u64,
            limiter: None,
            wanted: FIRST_RATE,
            ceiling: None,
            usual: usual_delay.map(UsualDelay::of),
            was_slow: false,
            halvings: 0,
            earlier_ceiling: None,
        }
    }

    pub fn adjust(&mut self, signals: Signals, most: u64) {
        self.usual = self.usual.or(signals.delay.map(UsualDelay::of));
        let is_slow =
            signals.delay.zip(self.usual).is_none_or(|(delay, usual)| usual.is_exceeded_by(delay));
        let was_slow = std::mem::replace(&mut self.was_slow, is_slow);
        let falls_short = signals.speed < PROVEN * self.wanted;
        let is_near_ceiling = self.ceiling.is_some_and(|it| NEAR.contains(&(self.wanted / it)));
        // One slow probe may be chance, unless something else points to the move.
        let trouble = match signals.isr_shrank {
            true => Some(RateLimiter::IsrShrank),
            false => (is_slow && (was_slow || falls_short || is_near_ceiling))
                .then_some(RateLimiter::Latency),
        };
        if trouble.is_some() {
            self.back_off(signals);
        } else if let Some((usual, delay)) =
            self.usual.as_mut().zip(signals.delay).filter(|_| !is_slow)
        {
            usual.learn(delay);
            self.halvings = 0;
            if !falls_short {
                self.rise();
            }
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
            self.earlier_ceiling = self.ceiling.replace(self.wanted);
        }
        match signals.delay.filter(|_| self.halvings > HALVINGS_IN_VAIN && !signals.isr_shrank) {
            Some(delay) => {
                (self.usual, self.ceiling) = (Some(UsualDelay::of(delay)), self.earlier_ceiling)
            }
            None => self.wanted /= 2.0,
        }
    }

    fn rise(&mut self) {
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
    fn delays_that_swing_threefold_by_themselves_leave_most_of_the_room_in_use() {
        for seed in 0..200 {
            let (mut random, room) = (ChaCha8Rng::seed_from_u64(seed), 100.0 * MIB);
            let mut noise = || Duration::from_micros(random.random_range(6_000..18_000));
            let (mut pace, mut copied) = (Pace::at_rest(Some(noise())), 0.0);
            for _ in 0..600 {
                let speed = room.min(pace.rate as f64);
                let delay = noise() * if pace.rate as f64 > room { 10 } else { 1 };
                pace.adjust(Signals { delay: Some(delay), speed, ..Signals::default() }, MOST);
                copied += speed;
            }
            assert!(copied / 600.0 > 0.7 * room, "seed {seed}: {}", copied / 600.0 / room);
        }
    }

    #[test]
    fn a_rate_that_is_not_used_does_not_rise() {
        let mut pace = Pace::at_rest(Some(USUAL));
        let signals = Signals { delay: Some(USUAL), speed: 5.0 * MIB, ..Signals::default() };
        (0..100).for_each(|_| pace.adjust(signals, MOST));
        assert_eq!(
            pace.rate as f64,
            FIRST_RATE * FIRST_GROWTH.powi(3),
            "the first that 5 MiB/s falls short of"
        );
    }
}
