//! Sums a plan's tally up in one state and one message.

use super::{Engine, GRACE, problem::Problem, tally::Tally};
use crate::{
    BrokerId, Counts, Mode, Partition, PlanReport, Reason, Safety, State, hidden_topics,
    words::{self, Few},
};

const MAX_MOVES_SHOWN: usize = 100;
const MAX_PROBLEMS_SHOWN: usize = 3;
const MAX_PROBLEMS_LISTED: usize = 100;

impl Engine<'_> {
    pub(super) fn verdict(&mut self, plan: usize, mut tally: Tally) -> PlanReport {
        let partitions = self.partitions_of(plan);
        if self.is_finished(plan) {
            tally.counts = Counts { in_place: partitions.len(), ..Counts::default() };
        }
        let safety = Safety::of(self.observed, &partitions, self.hidden_from(plan).as_deref());
        let (state, mut message) = self.state_and_message(plan, &tally);
        if state == State::Ready && safety.available.holds == Some(false) {
            message += &format!(". Writes are refused by {}", safety.available.message);
        }
        if let Some(warning) = self.warn_of_min_isr(plan, std::mem::take(&mut tally.lowered)) {
            message += &format!(". {warning}");
        }
        let lacks_preferred_leader =
            |p: &&&Partition| p.leader != p.replicas.first().copied() && !p.is_moving();
        let without_preferred_leader: Few =
            partitions.iter().filter(lacks_preferred_leader).map(|p| words::name(p)).collect();
        self.milestones[plan].reached |= state == State::Ready;
        if tally.throttled {
            self.warn_of_tiny_throttle(plan);
        }
        let advances = matches!(state, State::Progressing(_) | State::Held(Reason::DryRun));
        let time_remaining = self.time_remaining(plan, &tally).filter(|_| advances);
        let (throttle, limiter) = self.slowest(&tally);
        tally.moves.sort_by_key(|report| report.reason.is_none());
        tally.moves.truncate(MAX_MOVES_SHOWN);
        let problems = tally.problems.iter().take(MAX_PROBLEMS_LISTED);
        PlanReport {
            problems: problems.map(|(it, subjects)| (it.reason, line(it, subjects))).collect(),
            origins: tally.origins,
            brokers: tally.brokers,
            state,
            message,
            partitions: tally.counts,
            bytes_remaining: tally.inbound.values().sum(),
            time_remaining,
            throttle,
            limiter,
            without_preferred_leader: without_preferred_leader.if_any().map(Few::to_string),
            moves: tally.moves,
            safety,
        }
    }

    /// A message if the plan covers a topic that the login may not describe.
    fn hidden_from(&self, plan: usize) -> Option<String> {
        let plan = &self.desired.plans[plan];
        let why = hidden_topics(self.snapshot)?;
        let placed = plan.placements.iter().map(|(key, _)| &key.topic);
        let mut named = plan.topics.iter().map(|topic| &topic.name).chain(placed);
        let mut hidden = self.snapshot.brokers.iter().flat_map(|b| b.hidden_replicas.keys());
        let balances = plan.balance.as_ref().is_some_and(|it| hidden.any(|name| it.covers(name)));
        (balances || named.any(|name| self.snapshot.is_hidden(name))).then_some(why)
    }

    fn state_and_message(&mut self, plan: usize, tally: &Tally) -> (State, String) {
        if tally.is_done() {
            let all = words::count(tally.counts.in_place, "partition");
            let notes = tally.notes.iter().take(MAX_PROBLEMS_SHOWN);
            let notes: String = notes.map(|note| format!(". {note}")).collect();
            return (State::Ready, format!("{all} in place{notes}"));
        }
        let id = &self.desired.plans[plan].id;
        let (transient, persistent): (Vec<_>, Vec<_>) =
            tally.problems.iter().partition(|(problem, _)| {
                (problem.awaits_broker && self.desired.is_provisioning)
                    || (problem.transient && self.memory.age((id, problem), self.now) < GRACE)
            });
        if let Some((first, _)) = persistent.first() {
            return (State::Stalled(first.reason), list(&persistent));
        }
        let (state, message) = self.activity(plan, tally);
        match transient.first() {
            Some((first, _)) if !matches!(state, State::Held(_)) => {
                // A request that is being retried is part of the work, while there is other work.
                let working = tally.tracked > 0 || !tally.updating.is_empty();
                let retrying = first.reason == Reason::ClusterUnreachable && working;
                (if retrying { state } else { State::Progressing(first.reason) }, list(&transient))
            }
            _ => (state, message + &self.disk_caveat(tally)),
        }
    }

    fn activity(&self, plan: usize, tally: &Tally) -> (State, String) {
        let Counts { moving, waiting, .. } = tally.counts;
        let left = words::count(waiting, "partition");
        let held = |reason, why: &str| {
            let deleted = tally.deleting.if_any().map(|it| format!("{it} would be deleted, and "));
            let (deleted, changed) = (deleted.unwrap_or_default(), changes(tally, &left));
            (State::Held(reason), format!("{why}; {deleted}{changed} would change"))
        };
        if let Some(partitions) = tally.cancelling.if_any() {
            return (State::Progressing(Reason::Cancelling), format!("Taking back {partitions}"));
        }
        if tally.is_confirming {
            return (State::Progressing(Reason::Moving), "Checking the result".to_owned());
        }
        let mode = self.desired.plans[plan].mode;
        let running = moving > 0 && tally.tracked > 0;
        let finishing = running || (tally.tracked > 0 && !self.desired.suspend);
        match mode {
            Mode::DryRun if tally.is_validating => {
                let message = "Asking the cluster whether it would take the changes";
                return (State::Progressing(Reason::Validating), message.to_owned());
            }
            Mode::DryRun => return held(Reason::DryRun, "A dry run"),
            Mode::Pause if !finishing => return held(Reason::Paused, "Paused"),
            Mode::Cancel if !finishing => return held(Reason::Cancelled, "Cancelled"),
            _ => {}
        }
        if let Some(topics) = tally.updating.if_any().filter(|_| mode.acts() && moving == 0) {
            return (State::Progressing(Reason::UpdatingTopics), format!("Updating {topics}"));
        }
        let has_work = waiting > 0 || !tally.settling.is_empty() || !tally.deleting.is_empty();
        if self.desired.suspend && !running && has_work {
            return held(Reason::Suspended, "The cluster is suspended");
        }
        if let Some(topics) = tally.deleting.if_any().filter(|_| mode.acts() && moving == 0) {
            return (State::Progressing(Reason::UpdatingTopics), format!("Deleting {topics}"));
        }
        let message = match tally.settling.if_any() {
            _ if moving + waiting > 0 => {
                format!("{} moving, {waiting} waiting", words::count(moving, "partition"))
            }
            Some(partitions) => {
                format!("Waiting for {partitions} to be in sync and led by the first replica")
            }
            None => "Lifting the throttles".to_owned(),
        };
        (State::Progressing(Reason::Moving), message)
    }

    /// A remark if replicas go to a broker that doesn't report its free space.
    fn disk_caveat(&self, tally: &Tally) -> String {
        let is_unmeasured = |id: &BrokerId| {
            let answered = self.observed.rates.contains_key(id);
            answered && self.snapshot.broker(*id).is_some_and(|broker| broker.free_bytes.is_none())
        };
        let unmeasured: Vec<_> = tally.inbound.keys().copied().filter(is_unmeasured).collect();
        if unmeasured.is_empty() {
            return String::new();
        }
        format!("; the disk space of {} is unknown, and not checked", words::brokers(unmeasured))
    }
}

/// What a plan that is held has left to do.
fn changes(tally: &Tally, partitions: &str) -> String {
    match (tally.updating.if_any(), tally.settling.if_any()) {
        (Some(topics), _) => format!("{partitions} and the size or config of {topics}"),
        (None, Some(unsettled)) if tally.counts.waiting == 0 => {
            format!("the leader or ISR of {unsettled}")
        }
        (None, _) => partitions.to_owned(),
    }
}

fn list(problems: &[(&Problem, &Few)]) -> String {
    let lines = problems.iter().take(MAX_PROBLEMS_SHOWN).map(|(it, subjects)| line(it, subjects));
    let more = problems.len().checked_sub(MAX_PROBLEMS_SHOWN).filter(|&more| more > 0);
    let more = more.map(|more| format!("And {}", words::count(more, "more problem")));
    lines.chain(more).collect::<Vec<_>>().join(". ")
}

fn line(problem: &Problem, subjects: &Few) -> String {
    subjects.if_any().map_or_else(|| problem.text.clone(), |s| format!("{s}: {}", problem.text))
}
