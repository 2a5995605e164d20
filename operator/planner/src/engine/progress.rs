//! Measures whether moves catch up with their leaders and how fast, and says why one is stuck.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{Engine, GRACE, admit::TINY_THROTTLE, problem::Problem, tally::Tally};
use crate::{BrokerId, DISK_MOVE_RATE, Partition, PartitionKey, Reason};

/// The span over which a plan's speed is measured, and the shortest that gives an estimate.
const SPEED_WINDOW: Duration = Duration::from_secs(30);
const LEAST_SPEED_WINDOW: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct ProgressMeter {
    moves: HashMap<PartitionKey, CopyProgress>,
    between_disks: HashMap<(PartitionKey, BrokerId), CopyProgress>,
    /// When a move onto each broker last gained.
    arrivals: BTreeMap<BrokerId, Instant>,
    /// Bytes remaining over time, for each plan revision that has any.
    history: HashMap<u64, VecDeque<(Instant, u64)>>,
}

#[derive(Debug)]
struct CopyProgress {
    to: Vec<BrokerId>,
    gained_at: Instant,
    /// What the new replicas lacked, and held, at `measured_at`.
    missing: u64,
    copied: u64,
    measured_at: Instant,
    /// The new replicas have grown since `gained_at`, though no faster than the leader.
    outrun: bool,
}

impl CopyProgress {
    fn new(to: Vec<BrokerId>, missing: u64, copied: u64, now: Instant) -> Self {
        Self { to, gained_at: now, missing, copied, measured_at: now, outrun: false }
    }

    fn update(&mut self, missing: u64, copied: u64, now: Instant) {
        let since = now.saturating_duration_since(self.measured_at);
        // A stuck move is judged over longer spans, so that jitter doesn't pass for recovery.
        let stuck = now.saturating_duration_since(self.gained_at) >= GRACE;
        let gained = missing < self.missing;
        self.outrun |= copied > self.copied;
        let due = if stuck { since >= GRACE / 4 } else { gained };
        if !due {
            return;
        }
        if gained {
            (self.gained_at, self.outrun) = (now, false);
        }
        (self.missing, self.copied, self.measured_at) = (missing, copied, now);
    }

    /// For a copy that has not gained for a minute.
    fn why_stuck(&self, partition: &Partition, throttle: Option<u64>, cure: &str) -> Problem {
        let too_low = |&rate: &u64| {
            self.outrun || rate < TINY_THROTTLE || rate <= partition.bytes_in_per_second
        };
        let lags = "the copy has not gained on the producers for a minute";
        let (reason, text) = match throttle.filter(too_low) {
            Some(rate) => {
                (Reason::ThrottleTooLow, format!("at {rate} bytes a second {lags}; {cure}"))
            }
            None if self.outrun => {
                (Reason::NoProgress, format!("{lags}, though it has no throttle; slow them down"))
            }
            None => {
                let text = "the move has not advanced for a minute; see the logs of its brokers, \
                            or cancel it";
                return Problem::persistent(Reason::NoProgress, text);
            }
        };
        Problem { is_outrun: true, ..Problem::persistent(reason, text) }
    }
}

impl ProgressMeter {
    /// How long ago a running move last gained.
    pub fn idle(&self, key: &PartitionKey, now: Instant) -> Duration {
        let copy = self.moves.get(key);
        copy.map_or(Duration::ZERO, |copy| now.saturating_duration_since(copy.gained_at))
    }

    /// Bytes a second by which a plan's remainder has lately shrunk.
    fn speed(&mut self, tag: u64, remaining: u64, now: Instant) -> Option<f64> {
        let history = self.history.entry(tag).or_default();
        history.retain(|(at, _)| now.saturating_duration_since(*at) <= SPEED_WINDOW);
        history.push_back((now, remaining));
        let &(since, before) = history.iter().rev().max_by_key(|(_, remaining)| *remaining)?;
        let span = now.saturating_duration_since(since);
        (span >= LEAST_SPEED_WINDOW && before > remaining)
            .then(|| (before - remaining) as f64 / span.as_secs_f64())
    }
}

impl Engine<'_> {
    /// Looks at every running move, other tools' too.
    pub(super) fn watch_progress(&mut self) {
        let (progress, now) = (&mut self.memory.progress, self.now);
        let mut before = std::mem::take(&mut progress.moves);
        for partition in self.snapshot.partitions.iter().filter(|p| p.is_moving()) {
            let (key, to) = (partition.key(), partition.target());
            let missing = to.iter().map(|&id| partition.bytes_missing_on(id)).sum();
            let copied = partition.copied_bytes.iter().map(|(_, bytes)| bytes).sum();
            let fresh = CopyProgress::new(to, missing, copied, now);
            let mut copy = before.remove(&key).filter(|copy| copy.to == fresh.to).unwrap_or(fresh);
            copy.update(missing, copied, now);
            if copy.gained_at == now {
                progress.arrivals.extend(partition.adding.iter().map(|&id| (id, now)));
            }
            progress.moves.insert(key, copy);
        }
        let mut before = std::mem::take(&mut progress.between_disks);
        for partition in &self.snapshot.partitions {
            for (&id, future) in &partition.future_replicas {
                let (key, copied) = ((partition.key(), id), future.size_bytes);
                let missing = partition.bytes_missing_between_disks(id);
                let fresh = || CopyProgress::new(vec![id], missing, copied, now);
                let mut copy = before.remove(&key).unwrap_or_else(fresh);
                copy.update(missing, copied, now);
                progress.between_disks.insert(key, copy);
            }
        }
        progress.history.retain(|_, history| {
            history.back().is_some_and(|(at, _)| now.saturating_duration_since(*at) <= SPEED_WINDOW)
        });
    }

    /// The problem, if one of these brokers runs on without the disk that has its replica.
    pub(super) fn failed_disk_among(
        &self,
        partition: &Partition,
        brokers: &[BrokerId],
    ) -> Option<Problem> {
        let failed = |&id: &BrokerId| {
            Some(Problem::log_dir_failed(id, &self.snapshot.failed_disks_under(partition, id)?))
        };
        brokers.iter().find_map(failed)
    }

    pub(super) fn why_leaderless(&self, partition: &Partition, holders: &[BrokerId]) -> Problem {
        self.failed_disk_among(partition, holders).unwrap_or_else(|| Problem::leaderless(holders))
    }

    /// What holds up a running move, if anything.
    pub(super) fn why_stuck(&self, partition: &Partition) -> Option<Problem> {
        if partition.leader.is_none() {
            return Some(self.why_leaderless(partition, &partition.original()));
        }
        let lagging: Vec<_> =
            partition.adding.iter().copied().filter(|&id| !partition.is_in_sync(id)).collect();
        let awaited = if lagging.is_empty() { partition.target() } else { lagging.clone() };
        if let Some(&id) = awaited.iter().find(|&&id| !self.snapshot.is_up(id)) {
            return Some(Problem::broker_down(id));
        }
        if let Some(&id) = awaited.iter().find(|&&id| !self.snapshot.is_sound(id)) {
            return Some(Problem::disk_failed(id));
        }
        if let Some(problem) = self.failed_disk_among(partition, &awaited) {
            return Some(problem);
        }
        // Moves onto one broker share its throttle, and may well take turns.
        let progress = &self.memory.progress;
        let recent = |at: &Instant| self.now.saturating_duration_since(*at) < GRACE;
        let copy = progress.moves.get(&partition.key())?;
        if recent(&copy.gained_at)
            || lagging.iter().filter_map(|id| progress.arrivals.get(id)).any(recent)
        {
            return None;
        }
        let is_full = |&&id: &&BrokerId| {
            let free = self.snapshot.broker(id).and_then(|broker| broker.free_bytes);
            free.is_some_and(|free| free < partition.bytes_missing_on(id))
        };
        if let Some(id) = lagging.iter().find(is_full) {
            let text = format!(
                "broker {id} has run out of disk space; grow its disk, free some, or choose another \
                 broker"
            );
            return Some(Problem::persistent(Reason::NotEnoughDisk, text));
        }
        let cure = match self.desired.paces {
            true => "raise moves.maxThrottle or --max-throttle, or run fewer moves at once",
            false => "raise moves.throttle or --throttle, or run fewer moves at once",
        };
        Some(copy.why_stuck(partition, self.desired.throttle, cure))
    }

    /// A broker copies between its disks one replica at a time, so any that gains excuses the others.
    pub(super) fn why_stuck_between_disks(
        &self,
        partition: &Partition,
        id: BrokerId,
    ) -> Option<Problem> {
        let copies = &self.memory.progress.between_disks;
        let copy = copies.get(&(partition.key(), id))?;
        let is_idle = |it: &CopyProgress| self.now.saturating_duration_since(it.gained_at) >= GRACE;
        let are_all_idle = copies.values().filter(|it| it.to == [id]).all(is_idle);
        let is_ours = self.record.earlier_disk_rates.contains_key(&id);
        let theirs = self.observed.disk_rates.get(&id).and_then(|it| it.parse().ok());
        are_all_idle.then(|| match theirs.filter(|_| !is_ours) {
            Some(rate) => {
                let cure = format!("raise {DISK_MOVE_RATE} of broker {id}, which someone else set");
                copy.why_stuck(partition, Some(rate), &cure)
            }
            None => {
                let cure = "set moves.throttle or --throttle to a higher rate";
                copy.why_stuck(partition, self.disk_rate(), cure)
            }
        })
    }

    /// Estimates from the recent speed, but never less than the busiest broker needs at the throttle.
    pub(super) fn time_remaining(&mut self, plan: usize, tally: &Tally) -> Option<Duration> {
        let remaining: u64 = tally.inbound.values().sum();
        if remaining == 0 {
            return None;
        }
        let tag = self.tag(plan);
        let speed = self.memory.progress.speed(tag, remaining, self.now);
        let measured = speed.map(|speed| remaining as f64 / speed);
        // An automatic throttle starts far below its most.
        if measured.is_none() && self.desired.paces {
            return None;
        }
        let busiest = tally.inbound.values().chain(tally.outbound.values()).max();
        let allowed =
            busiest.zip(self.desired.throttle).map(|(&bytes, rate)| bytes as f64 / rate as f64);
        let seconds = measured.into_iter().chain(allowed).reduce(f64::max)?;
        Duration::try_from_secs_f64(seconds.ceil()).ok()
    }
}
