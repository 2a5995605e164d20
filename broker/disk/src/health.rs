//! Decides, from regular samples of a disk, whether it can be trusted with records.

use std::time::Duration;

use evenkeel_log::disk::{Reserve, Space};
use evenkeel_metadata::{DiskFault, DiskReport};

use crate::activity::Calls;

/// Time is counted in samples, so that a pause of the whole process is not blamed on the disk.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLES_PER_SECOND: u64 = 4;
const STALLED_AFTER: u64 = SAMPLES_PER_SECOND;
const HUNG_AFTER: u64 = 5 * SAMPLES_PER_SECOND;
/// Longer than the time between two probes.
const ERROR_COUNTS_FOR: u64 = 3 * SAMPLES_PER_SECOND / 2;
const NEEDS_RESTART_AFTER: u64 = 30 * SAMPLES_PER_SECOND;
/// A disk must work for this long to be trusted again, and twice as long after each relapse.
const SHORTEST_PROBATION: u64 = SAMPLES_PER_SECOND;
const LONGEST_PROBATION: u64 = 64 * SAMPLES_PER_SECOND;
const RELAPSE_WITHIN: u64 = 300 * SAMPLES_PER_SECOND;
/// A frame of replication and one batch: with less above the reserve, appends begin to be refused.
const HEADROOM_BYTES: u64 = 4 << 20;

/// How much room a disk has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Room {
    #[default]
    Enough,
    /// Too little to take partitions back, since it would be full again at once.
    Scant,
    /// Only the internal topics are still written.
    Full,
    Exhausted,
}

impl Room {
    pub fn of(space: Space, reserve: u64) -> Self {
        let headroom = HEADROOM_BYTES.min(space.total_bytes / 32);
        match space.usable_bytes {
            free if free < Reserve::Half.of(reserve).saturating_add(headroom / 4) => {
                Self::Exhausted
            }
            free if free < reserve.saturating_add(headroom) => Self::Full,
            free if free < reserve.saturating_add(2 * headroom) => Self::Scant,
            _ => Self::Enough,
        }
    }

    pub fn is_full(self) -> bool {
        matches!(self, Self::Full | Self::Exhausted)
    }
}

/// What one sample found.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub calls: [Calls; 3],
    /// An error of the device since the last sample.
    pub error: Option<String>,
    /// Whether a write found no room since the last sample, as when inodes or a quota run out.
    pub ran_out: bool,
    pub room: Room,
}

/// Why a disk does not work.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Failure {
    Error(String),
    #[display("it has hung for {} s", HUNG_AFTER / SAMPLES_PER_SECOND)]
    Hung,
}

/// What is thought of a disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub failure: Option<Failure>,
    pub room: Room,
    /// Calls have waited for a second, and none has returned.
    pub stalled: bool,
    /// It failed lately, or is yet to have enough room again.
    pub on_probation: bool,
    /// A file system that has shut down works again only once it is mounted anew.
    pub needs_restart: bool,
}

impl Health {
    pub fn is_hung(&self) -> bool {
        self.failure == Some(Failure::Hung)
    }

    /// What the controller is told.
    pub fn report(&self) -> DiskReport {
        match self.room {
            _ if self.failure.is_some() => DiskReport::Bad(DiskFault::Unusable),
            Room::Exhausted => DiskReport::Bad(DiskFault::Unusable),
            _ if self.stalled => DiskReport::Doubtful,
            Room::Full => DiskReport::Bad(DiskFault::Full),
            _ if self.on_probation => DiskReport::Doubtful,
            _ => DiskReport::Sound,
        }
    }
}

/// Remembers the samples so far.
#[derive(Debug, Default)]
pub struct HealthCheck {
    now: u64,
    /// For each kind of call: how many had ended, and for how many samples some have waited since.
    silences: [(u64, u64); 3],
    /// The last error, with the samples at which its series began and at which it came.
    error: Option<(String, u64, u64)>,
    ran_out_at: Option<u64>,
    failed_at: Option<u64>,
    probation: u64,
    lacks_room: bool,
}

impl HealthCheck {
    pub fn handle(&mut self, sample: Sample) -> Health {
        self.now += 1;
        let now = self.now;
        for ((ended, silence), calls) in self.silences.iter_mut().zip(sample.calls) {
            *silence = if calls.waiting && calls.ended == *ended { *silence + 1 } else { 0 };
            *ended = calls.ended;
        }
        let silence = self.silences.iter().map(|(_, silence)| *silence).max().unwrap_or(0);

        self.error.take_if(|(_, _, at)| now - *at > ERROR_COUNTS_FOR);
        if let Some(error) = sample.error {
            self.error = Some((error, self.error.as_ref().map_or(now, |it| it.1), now));
        }
        self.ran_out_at.take_if(|at| now - *at > ERROR_COUNTS_FOR);
        if sample.ran_out && !sample.room.is_full() {
            self.ran_out_at = Some(now);
        }
        let failure = match &self.error {
            _ if silence >= HUNG_AFTER => Some(Failure::Hung),
            error => error.as_ref().map(|(error, ..)| Failure::Error(error.clone())),
        };
        if failure.is_some() || self.ran_out_at.is_some() {
            self.note_failure();
        }
        self.lacks_room = sample.room.is_full() || self.lacks_room && sample.room == Room::Scant;
        Health {
            failure,
            room: if self.ran_out_at.is_some() { Room::Exhausted } else { sample.room },
            stalled: silence >= STALLED_AFTER,
            on_probation: self.lacks_room
                || self.failed_at.is_some_and(|at| now - at <= self.probation),
            needs_restart: (self.error.as_ref())
                .is_some_and(|(_, since, _)| now - since >= NEEDS_RESTART_AFTER),
        }
    }

    fn note_failure(&mut self) {
        self.probation = match self.failed_at.replace(self.now).map(|at| self.now - at) {
            Some(1) => self.probation,
            Some(..=RELAPSE_WITHIN) => (2 * self.probation).min(LONGEST_PROBATION),
            _ => SHORTEST_PROBATION,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNUSABLE: DiskReport = DiskReport::Bad(DiskFault::Unusable);

    /// Calls of one kind wait, and `ended` of them have returned. The other kinds return at once.
    fn waiting(check: &mut HealthCheck, kind: usize, ended: u64) -> Health {
        let mut calls = [Calls { waiting: true, ended: check.now + 1 }; 3];
        calls[kind].ended = ended;
        check.handle(Sample { calls, ..Sample::default() })
    }

    fn looks_until_sound(check: &mut HealthCheck) -> usize {
        (1..).find(|_| check.handle(Sample::default()).report() == DiskReport::Sound).unwrap()
    }

    #[test]
    fn five_seconds_of_silence_of_any_one_kind_of_call_is_a_hang() {
        for kind in 0..3 {
            let mut check = HealthCheck::default();
            let reports: Vec<_> = (0..20).map(|_| waiting(&mut check, kind, 0).report()).collect();
            assert_eq!(reports[..3], [DiskReport::Sound; 3]);
            assert_eq!(reports[3..19], [DiskReport::Doubtful; 16]);
            assert_eq!(reports[19], UNUSABLE);
        }
    }

    #[test]
    fn a_disk_that_ends_a_call_every_four_seconds_never_fails() {
        let mut check = HealthCheck::default();
        assert!((0..1000).all(|sample| waiting(&mut check, 2, sample / 16).failure.is_none()));
    }

    #[test]
    fn each_relapse_doubles_the_probation_until_the_disk_has_worked_for_long() {
        let mut check = HealthCheck::default();
        let hang_and_recover = |check: &mut HealthCheck| {
            (0..40).for_each(|_| drop(waiting(check, 1, 0)));
            looks_until_sound(check) - 1
        };
        let probations: Vec<_> = (0..8).map(|_| hang_and_recover(&mut check)).collect();
        assert_eq!(probations, [4, 8, 16, 32, 64, 128, 256, 256]);
        (0..RELAPSE_WITHIN).for_each(|_| drop(check.handle(Sample::default())));
        assert_eq!(hang_and_recover(&mut check), 4);
    }

    #[test]
    fn an_error_at_each_probe_is_one_failure_which_asks_for_a_restart_after_thirty_seconds() {
        let mut check = HealthCheck::default();
        for sample in 0..200 {
            let error = (sample % 5 == 0).then(|| "EIO".to_owned());
            let health = check.handle(Sample { error, ..Sample::default() });
            assert_eq!((health.report(), health.needs_restart), (UNUSABLE, sample >= 120));
        }
        assert!(looks_until_sound(&mut check) <= 8);
    }

    #[test]
    fn a_disk_that_was_full_returns_only_with_room_to_spare() {
        let mut check = HealthCheck::default();
        let mut report = |free_mib: u64| {
            let space = Space { total_bytes: 1 << 40, usable_bytes: free_mib << 20 };
            check.handle(Sample { room: Room::of(space, 100 << 20), ..Sample::default() }).report()
        };
        assert_eq!(report(105), DiskReport::Sound);
        assert_eq!(report(103), DiskReport::Bad(DiskFault::Full));
        assert_eq!(report(50), UNUSABLE);
        assert_eq!(report(105), DiskReport::Doubtful);
        assert_eq!(report(108), DiskReport::Sound);
    }

    #[test]
    fn writes_that_find_no_room_count_although_bytes_are_free() {
        let health = HealthCheck::default().handle(Sample { ran_out: true, ..Sample::default() });
        assert_eq!((health.room, health.report()), (Room::Exhausted, UNUSABLE));
    }
}
