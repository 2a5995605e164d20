//! What the engine keeps between passes, and can afford to lose.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use super::{
    LAG, leaders::Rebalance, min_isr::Lowered, pacing::Pacer, progress::ProgressMeter,
    targets::Computed,
};
use crate::{BrokerId, Failure, FailureKind, Step, Throttle};

/// How often a change is made, the first time included, before we conclude that it is being undone.
const MAX_REPEATS: u32 = 4;
/// How long a change that keeps being undone is left alone.
const BACK_OFF_WHEN_UNDONE: Duration = Duration::from_secs(300);
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const RETRY_TRANSIENT: Duration = Duration::from_millis(200);
const RETRY_REFUSED: Duration = Duration::from_secs(10);

/// Clocks, caches and the answers to recent steps. Losing it costs some time, and nothing else.
#[derive(Debug, Default)]
pub struct Memory {
    /// For each timed condition, by hash: since when it has held, and whether this pass checked it.
    timers: HashMap<u64, (Instant, bool)>,
    attempts: HashMap<Step, Attempt>,
    /// Each topic's throttled replicas as last written, once the cluster has accepted or refused them.
    pub(super) answered_lists: HashMap<String, Throttle>,
    /// The same for each broker's throttle rates.
    pub(super) answered_rates: HashMap<BrokerId, Throttle>,
    pub(super) answered_disk_rates: HashMap<BrokerId, Option<String>>,
    /// When another tool's throttled move last ran on each broker.
    pub(super) foreign_throttles: HashMap<BrokerId, Instant>,
    /// The minimum ISRs that each revision of a plan has lowered, or is about to.
    pub(super) lowered: HashMap<u64, Lowered>,
    /// When each revision of a plan last copied replicas because the load had changed.
    pub(super) copied_for_load: HashMap<u64, Instant>,
    /// By plan id: hashes of the names of its topics that existed in the last pass.
    pub(super) met_topics: HashMap<String, HashSet<u64>>,
    pub(super) throttle_failure: Option<Failure>,
    pub(super) last_change: Option<Instant>,
    pub(super) last_failure: Option<Instant>,
    /// Computed placements, by the id of their dry run, or under `None` for the plans that act.
    pub(super) computed: BTreeMap<Option<String>, Computed>,
    pub(super) progress: ProgressMeter,
    pub(super) pacer: Pacer,
    pub(super) rebalance: Rebalance,
}

#[derive(Debug)]
struct Attempt {
    /// The revision of the plan that asks for the step. Another revision starts afresh.
    tag: u64,
    last: Option<(Instant, Result<(), Failure>)>,
    times_accepted: u32,
    /// This pass has considered the step, so its result may yet arrive.
    asked: bool,
}

/// Whether a step may be sent now, given its earlier attempts.
#[derive(Debug, Default)]
pub(super) struct RetryState {
    pub due: bool,
    pub was_sent: bool,
    pub failure: Option<Failure>,
    pub keeps_being_undone: bool,
}

impl Memory {
    /// Records the result of each step of a decision.
    pub fn learn(&mut self, steps: &[Step], results: &[Result<(), Failure>], now: Instant) {
        self.throttle_failure = None;
        for (step, result) in steps.iter().zip(results) {
            let answered = !matches!(result, Err(Failure { kind: FailureKind::Transient, .. }));
            match step {
                Step::ThrottleTopic { topic, lists } if answered => {
                    self.answered_lists.insert(topic.clone(), lists.clone());
                }
                Step::ThrottleBroker { broker, rates } if answered => {
                    self.answered_rates.insert(*broker, rates.clone());
                }
                Step::ThrottleDisks { broker, rate } if answered => {
                    self.answered_disk_rates.insert(*broker, rate.clone());
                }
                _ => {}
            }
            if let (
                Step::ThrottleTopic { .. }
                | Step::ThrottleBroker { .. }
                | Step::ThrottleDisks { .. },
                Err(failure),
            ) = (step, result)
            {
                self.throttle_failure = Some(failure.clone());
            }
            if let Some(attempt) = self.attempts.get_mut(step) {
                attempt.times_accepted += u32::from(result.is_ok());
                attempt.last = Some((now, result.clone()));
            }
            match result {
                Ok(()) if self.is_pacing(step) => {}
                Ok(()) => self.last_change = Some(now),
                Err(_) => self.last_failure = Some(now),
            }
        }
    }

    /// Whether the step only adjusts a rate, which is no reason to look again soon.
    pub(super) fn is_pacing(&self, step: &Step) -> bool {
        self.pacer.is_copying() && matches!(step, Step::ThrottleBroker { .. })
    }

    /// Makes the next pass give every leadership back that it can, whatever the imbalance.
    pub fn return_leaders(&mut self) {
        self.rebalance.requested = true;
    }

    /// How long the condition `what` has held. A pass that doesn't call this resets the timer.
    pub(super) fn age(&mut self, what: impl Hash, now: Instant) -> Duration {
        let (since, seen) = self.timers.entry(hash(what)).or_insert((now, true));
        *seen = true;
        now.saturating_duration_since(*since)
    }

    /// Like [`Self::age`], but it neither starts the timer nor keeps it running.
    pub(super) fn peek_age(&self, what: impl Hash, now: Instant) -> Duration {
        let since = self.timers.get(&hash(what)).map_or(now, |(since, _)| *since);
        now.saturating_duration_since(since)
    }

    /// Whether the condition `what` has only now begun to hold. Starts its timer.
    pub(super) fn is_new(&mut self, what: impl Hash + Copy, now: Instant) -> bool {
        let known = self.timers.contains_key(&hash(what));
        self.age(what, now);
        !known
    }

    pub(super) fn reset(&mut self, what: impl Hash) {
        self.timers.remove(&hash(what));
    }

    pub(super) fn retry_state(&mut self, step: &Step, tag: u64, now: Instant) -> RetryState {
        let fresh = Attempt { tag, last: None, times_accepted: 0, asked: true };
        let attempt = match self.attempts.get_mut(step) {
            Some(attempt) if attempt.tag == tag => attempt,
            _ => self.attempts.entry(step.clone()).insert_entry(fresh).into_mut(),
        };
        attempt.asked = true;
        let Some((at, result)) = &attempt.last else {
            return RetryState { due: true, ..RetryState::default() };
        };
        let age = now.saturating_duration_since(*at);
        let pause = match result {
            Ok(()) => LAG,
            Err(Failure { kind: FailureKind::Transient, .. }) => RETRY_TRANSIENT,
            Err(_) => RETRY_REFUSED,
        };
        RetryState {
            due: age >= pause,
            was_sent: true,
            failure: result.clone().err(),
            keeps_being_undone: attempt.times_accepted >= MAX_REPEATS
                && (LAG..BACK_OFF_WHEN_UNDONE).contains(&age),
        }
    }

    /// Whether the step may have taken effect too recently for the metadata to show it.
    pub(super) fn may_not_show_yet(&self, step: &Step, now: Instant) -> bool {
        let last = self.attempts.get(step).and_then(|attempt| attempt.last.as_ref());
        last.is_some_and(|(at, _)| now.saturating_duration_since(*at) < LAG)
            && !self.was_refused(step)
    }

    pub(super) fn was_refused(&self, step: &Step) -> bool {
        self.failure_of(step).is_some_and(|failure| failure.kind != FailureKind::Transient)
    }

    /// How the step's last attempt failed, if it did.
    pub(super) fn failure_of(&self, step: &Step) -> Option<&Failure> {
        self.attempts.get(step)?.last.as_ref()?.1.as_ref().err()
    }

    /// Drops the timers that this pass didn't check, and the attempts that are long past.
    pub(super) fn sweep(&mut self, now: Instant) {
        self.timers.retain(|_, (_, seen)| std::mem::take(seen));
        self.attempts.retain(|_, attempt| {
            let recent = |(at, _): &(Instant, _)| now.saturating_duration_since(*at) < FORGET_AFTER;
            std::mem::take(&mut attempt.asked) || attempt.last.as_ref().is_some_and(recent)
        });
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
