//! Follows the reassignments (KIP-455) in the record to their end, or cancels them.

use super::{Engine, Evaluation, LAG, WantedReplicas, problem::Problem};
use crate::{BrokerId, Failure, FailureKind, Mode, Partition, Reason, Step, record::Move, words};

/// A move in the record, as this pass finds it.
#[derive(Debug)]
pub(super) struct TrackedMove {
    pub entry: Move,
    /// `None` once its plan is deleted.
    pub plan: Option<usize>,
    pub phase: MovePhase,
    pub problem: Option<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MovePhase {
    /// The move runs, or may have been started.
    Running,
    /// The same, but it is being cancelled.
    Undoing,
    /// The replicas are in place, and the preferred leader is yet to be elected.
    Settling,
    /// Only its throttle may be left.
    Over,
}

/// A phase with what holds it up. `None` means that the move is no longer ours to follow.
type Finding = Option<(MovePhase, Option<Problem>)>;

impl<'a> Engine<'a> {
    /// The moves in the record whose topic the login may no longer describe. They may well run on.
    pub(super) fn hidden_moves(&self) -> impl Iterator<Item = &'a Move> + use<'a> {
        let snapshot = self.snapshot;
        self.record.moves.iter().filter(|entry| snapshot.is_hidden(&entry.key.topic))
    }

    pub(super) fn follow_moves(&mut self, evaluation: &Evaluation) {
        for entry in &self.record.moves {
            let Some(at) = self.snapshot.position(&entry.key.topic, entry.key.partition) else {
                continue;
            };
            let partition = &self.snapshot.partitions[at];
            let want = evaluation.wants.get(&at);
            let mut entry = entry.clone();
            // A redirected move keeps its old target in the record until the cluster shows the new.
            if let Some(want) = want
                && want.replicas == partition.target()
                && want.replicas.iter().any(|id| !entry.from.contains(id))
            {
                entry.to.clone_from(&want.replicas);
            }
            let taker = want
                .filter(|want| want.replicas == entry.to)
                .map(|want| want.plan)
                .filter(|&plan| self.desired.plans[plan].mode != Mode::Cancel);
            let plan = taker.or_else(|| self.plan_with_id(&entry.plan));
            let paused = plan.is_some_and(|plan| self.desired.plans[plan].mode == Mode::Pause);

            let way_out = want
                .filter(|want| !paused && self.may_redirect(&entry, partition, want, evaluation));
            let finding = if let Some(want) = way_out {
                Some((MovePhase::Running, self.redirect(partition, want)))
            } else if partition.is_moving() {
                let fits = !partition.adding.iter().any(|&id| self.warn_of_overflow(at, id, plan));
                self.follow_running(&entry, partition, plan, fits && (taker.is_some() || paused))
            } else if partition.replicas == entry.to && !self.was_just_cancelled(&entry) {
                let superseded = want.is_some() && taker.is_none() && !paused;
                Some(self.follow_arrived(partition, plan.filter(|_| !superseded)))
            } else {
                self.follow_elsewhere(&entry, partition, taker.is_some() && !paused)
            };
            if let Some((phase, problem)) = finding {
                if let Some(plan) = plan {
                    entry.plan.clone_from(&self.desired.plans[plan].id);
                }
                self.tracked.insert(at, TrackedMove { entry, plan, phase, problem });
            }
        }
    }

    fn follow_running(
        &mut self,
        entry: &Move,
        partition: &Partition,
        plan: Option<usize>,
        wanted: bool,
    ) -> Finding {
        if partition.target() != entry.to {
            return None;
        }
        if wanted {
            // The usual advice is to do without the dead broker, which fails if the move can't be
            // cancelled.
            let is_trapped =
                partition.leader.is_some() && !self.dead_adding_brokers(partition).is_empty();
            let problem = match self.why_not_cancel(partition).filter(|_| is_trapped) {
                Some(text) => Some(Problem::transient(Reason::BrokerDown, text)),
                None => self.why_stuck(partition),
            };
            return Some((MovePhase::Running, problem));
        }
        if let Some(text) = self.why_not_cancel(partition) {
            if self.memory.is_new(("withheld", &entry.key), self.now) {
                self.emit(plan, true, "CancelWithheld", format!("{}: {text}", entry.key));
            }
            return Some((MovePhase::Undoing, Some(Problem::transient(Reason::BrokerDown, text))));
        }
        let step = Step::Cancel { partition: entry.key.clone() };
        let failure = self.attempt(step, 0, partition);
        Some((MovePhase::Undoing, failure.as_ref().map(Problem::failed_cancel)))
    }

    /// Whether a move that can neither finish nor go back may be sent straight on to `want`. It
    /// then ends with every replica in sync, since it waits for those that it adds.
    fn may_redirect(
        &self,
        entry: &Move,
        partition: &Partition,
        want: &WantedReplicas,
        evaluation: &Evaluation,
    ) -> bool {
        let is_sound = |&id: &BrokerId| {
            self.snapshot.is_up(id)
                && (partition.is_in_sync(id) || !partition.replicas.contains(&id))
        };
        let planned_min_isr = evaluation.claims.min_isr(&partition.topic).map(|claim| claim.value);
        partition.target() == entry.to
            && want.replicas != entry.to
            && !self.dead_adding_brokers(partition).is_empty()
            && self.why_not_cancel(partition).is_some()
            && self.desired.plans[want.plan].mode.acts()
            && !self.desired.suspend
            && want.replicas.iter().all(is_sound)
            && want.replicas.len() >= partition.required_isr()
            && self.obstacle(partition, want, planned_min_isr).is_none()
    }

    fn redirect(&mut self, partition: &Partition, want: &WantedReplicas) -> Option<Problem> {
        let step = Step::Reassign { partition: partition.key(), replicas: want.replicas.clone() };
        let failure = self.attempt(step, self.tag(want.plan), partition);
        failure.map(|failure| Problem::failed("redirect the move", &failure, Reason::Refused))
    }

    /// Takes the step if it is due and the brokers agree on the partition. Returns its last failure.
    fn attempt(&mut self, step: Step, tag: u64, partition: &Partition) -> Option<Failure> {
        let retry = self.memory.retry_state(&step, tag, self.now);
        if retry.due && !self.is_unsure(partition) {
            self.steps.push(step);
        }
        retry.failure
    }

    /// A cancel must not leave acknowledged records on fewer brokers than the minimum ISR.
    /// Apache Kafka checks only that one is left, and no broker checks under unclean election.
    fn why_not_cancel(&self, partition: &Partition) -> Option<String> {
        let is_safe = |id: &BrokerId| partition.is_in_sync(*id) && self.snapshot.is_sound(*id);
        let (safe, behind): (Vec<BrokerId>, Vec<BrokerId>) =
            partition.original().into_iter().partition(is_safe);
        let needed = partition.min_isr.unwrap_or(1).min(safe.len() + behind.len());
        let cause = if safe.is_empty() {
            "none of its old replicas is"
        } else if safe.len() < needed && partition.adding.iter().any(is_safe) {
            "fewer of its old replicas than min.insync.replicas are"
        } else {
            return None;
        };
        let (old, dead) = (words::brokers(behind), self.dead_adding_brokers(partition));
        if dead.is_empty() {
            return Some(format!(
                "the move is not cancelled, since {cause} in sync; bring back {old}, or let it finish"
            ));
        }
        let new = words::brokers(dead);
        let cure = match partition.leader {
            Some(_) => format!(
                "{new} to let it finish, or {old} to let it go back; or place the partition on \
                 brokers that run"
            ),
            None => format!("{old} and {new}"),
        };
        Some(format!(
            "the move can neither finish nor go back: a new replica is down, and it is not \
             cancelled while {cause} in sync; bring back {cure}"
        ))
    }

    /// The brokers that a running move adds, and that don't run.
    fn dead_adding_brokers(&self, partition: &Partition) -> Vec<BrokerId> {
        partition.adding.iter().copied().filter(|&id| !self.snapshot.is_up(id)).collect()
    }

    /// Elects the first replica on behalf of `plan`, unless that plan is gone or cancelled.
    fn follow_arrived(
        &mut self,
        partition: &Partition,
        plan: Option<usize>,
    ) -> (MovePhase, Option<Problem>) {
        if self.is_unsure(partition) {
            return (MovePhase::Settling, None);
        }
        let cares = |&plan: &usize| {
            matches!(self.desired.plans[plan].mode, Mode::Keep | Mode::Once | Mode::Pause)
        };
        let first = partition.replicas[0];
        match plan.filter(cares) {
            // A dead or departing first replica is left to the leader rebalance.
            Some(plan)
                if partition.leader != Some(first)
                    && self.can_elect()
                    && self.snapshot.takes_writes(first)
                    && !self.desired.leaving.contains(&first) =>
            {
                (MovePhase::Settling, self.elect(partition, plan))
            }
            _ => (MovePhase::Over, None),
        }
    }

    /// The move is not listed and has not arrived: it was cancelled, by us or not, or never began,
    /// or has ended and the metadata lags.
    fn follow_elsewhere(&mut self, entry: &Move, partition: &Partition, wanted: bool) -> Finding {
        let start = Step::Reassign { partition: entry.key.clone(), replicas: entry.to.clone() };
        if self.memory.was_refused(&start) {
            return None;
        }
        let unsure = self.is_unsure(partition) || self.memory.may_not_show_yet(&start, self.now);
        let phase = if wanted { MovePhase::Running } else { MovePhase::Undoing };
        if !wanted && partition.replicas == entry.from {
            return Some((if unsure { phase } else { MovePhase::Over }, None));
        }
        let same_brokers = partition.replicas.len() == entry.from.len()
            && entry.from.iter().all(|id| partition.replicas.contains(id));
        let diverged = ("diverged", &entry.key);
        let long_diverged = self.memory.age(diverged, self.now) >= LAG;
        if !wanted && same_brokers && (self.was_just_cancelled(entry) || long_diverged) {
            // Kafka's cancel leaves the replicas in the order of the move.
            let step =
                Step::Reassign { partition: entry.key.clone(), replicas: entry.from.clone() };
            // Kafka refuses if one of the brokers is cordoned. The order is not worth waiting for.
            if self.memory.was_refused(&step) {
                return None;
            }
            let failure = self.attempt(step, 0, partition);
            let failed = |failure| Problem::failed("restore the order", &failure, Reason::Refused);
            return Some((phase, failure.map(failed)));
        }
        if unsure || !long_diverged {
            // Between retries too, or a start that always fails would never stall its plan.
            let failure = self.memory.failure_of(&start).filter(|_| wanted);
            return Some((phase, failure.map(|it| self.why_not_started(partition, &entry.to, it))));
        }
        self.memory.reset(diverged);
        None
    }

    /// With a disk offline, Kafka takes back no replica that was on it, and says only that storage fails.
    pub(super) fn why_not_started(
        &self,
        partition: &Partition,
        to: &[BrokerId],
        failure: &Failure,
    ) -> Problem {
        let adding = to.iter().filter(|id| !partition.replicas.contains(id));
        let on_failed_disk = self.failed_disk_among(partition, &Vec::from_iter(adding.copied()));
        (on_failed_disk.filter(|_| failure.kind == FailureKind::Transient))
            .unwrap_or_else(|| Problem::failed("start the move", failure, Reason::Refused))
    }

    fn was_just_cancelled(&self, entry: &Move) -> bool {
        self.memory.may_not_show_yet(&Step::Cancel { partition: entry.key.clone() }, self.now)
    }

    /// Asks for the first replica to lead, if it can now.
    pub(super) fn elect(&mut self, partition: &Partition, plan: usize) -> Option<Problem> {
        if self.desired.suspend || !self.is_electable(partition) {
            return None;
        }
        let step = Step::Elect { partition: partition.key() };
        let retry = self.memory.retry_state(&step, self.tag(plan), self.now);
        if retry.due && self.has_room_for_election() {
            self.steps.push(step);
        }
        let failed =
            |failure| Problem::failed("elect the first replica", &failure, Reason::Refused);
        retry.failure.map(failed)
    }
}
