//! Finds and starts the moves between one broker's disks (KIP-113).

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Engine, Evaluation,
    disk_space::{DiskSpace, Shortage},
    problem::Problem,
    tally::Tally,
};
use crate::{
    Balance, BrokerId, Capability, Failure, Mode, MoveReport, Partition, Reason, Step,
    disks::{self, Wishes},
    record::DiskMove,
    words::{self, Few},
};

/// A replica that should be in another directory.
struct Wanted<'a> {
    at: usize,
    broker: BrokerId,
    to: &'a str,
}

impl<'a> Engine<'a> {
    /// The directories that the plan's exact placement of a partition names.
    pub(super) fn named_dirs(
        &self,
        plan: usize,
        partition: &Partition,
    ) -> Option<&'a BTreeMap<BrokerId, String>> {
        let named = &self.desired.plans[plan].log_dirs;
        if named.is_empty() { None } else { named.get(&partition.key()) }
    }

    pub(super) fn disk_space(&self) -> DiskSpace<'a> {
        let live = (0..self.desired.plans.len()).filter(|&plan| !self.is_finished(plan));
        let balances = live.filter_map(|plan| self.desired.plans[plan].balance.as_ref());
        DiskSpace::new(self.snapshot, &balances.flat_map(|it| &it.exclude_log_dirs).collect())
    }

    /// Why a live broker can't be asked to put a replica in this directory.
    pub(super) fn why_not_in(&self, id: BrokerId, path: &str) -> Option<Problem> {
        let broker = self.snapshot.broker(id)?;
        match broker.disk(path) {
            None => self.why_unknown(id, path),
            Some(disk) if disk.failed => {
                let text = format!(
                    "log directory {path} of broker {id} has failed; replace that disk and restart \
                     the broker, or choose another"
                );
                Some(Problem::transient(Reason::DiskFailed, text))
            }
            Some(disk) if disk.cordoned => {
                let text =
                    format!("log directory {path} of broker {id} is cordoned; choose another");
                Some(Problem::persistent(Reason::Conflict, text))
            }
            Some(_) => None,
        }
    }

    /// Kafka can't tell that a log directory which is offline has no such copy already.
    fn why_not_between_disks(&self, id: BrokerId) -> Option<Problem> {
        let path = self.snapshot.broker(id)?.failed_disks().next()?;
        let text = format!(
            "broker {id} moves nothing between its disks while {path} has failed; replace that \
             disk or take it out of log.dirs, and restart the broker"
        );
        Some(Problem::persistent(Reason::DiskFailed, text))
    }

    fn why_unknown(&self, id: BrokerId, path: &str) -> Option<Problem> {
        if !self.observed.capabilities.has(Capability::Sizes) {
            return Some(Problem::unsupported(Capability::Sizes));
        }
        let Some(broker) = self.snapshot.broker(id).filter(|it| !it.down) else {
            return Problem::with_broker(id, self.snapshot, &self.desired.expected);
        };
        let known: Few = broker.disks.iter().map(|disk| &disk.path).collect();
        let Some(known) = known.if_any() else { return Some(Problem::silent(id)) };
        let text =
            format!("broker {id} has no log directory {path}, only {known}; correct the plan");
        broker.disk(path).is_none().then(|| Problem::persistent(Reason::InvalidConfig, text))
    }

    /// Starts as many of the plan's as the limits allow, and counts the others as waiting.
    pub(super) fn start_disk_moves(
        &mut self,
        evaluation: &mut Evaluation,
        plan: usize,
        space: &mut DiskSpace,
    ) {
        let spec = &self.desired.plans[plan];
        let mut started = Few::default();
        for Wanted { at, broker, to } in self.wanted_disks(evaluation, plan) {
            let (partition, tally) = (&self.snapshot.partitions[at], &mut evaluation.tallies[plan]);
            tally.between_disks.entry(at).or_insert(false);
            *tally.inbound.entry(broker).or_default() += partition.size_bytes;
            let step =
                Step::PlaceReplica { partition: partition.key(), broker, log_dir: to.to_owned() };
            let retry = self.memory.retry_state(&step, self.tag(plan), self.now);
            let room = space.reserve_within(partition, broker, to);
            let is_short = room == Err(Shortage::Lacking(broker))
                && !space.will_have_room(broker, Some(to), partition.size_bytes);
            let obstacle = (self.why_not_in(broker, to))
                .or_else(|| self.why_not_between_disks(broker))
                .or(is_short.then(|| Problem::no_room(broker, Some(to))))
                .or(retry.keeps_being_undone.then(|| Problem::undone("this log directory")));
            let is_clear = obstacle.is_none() && room.is_ok();
            let failure = retry.failure.as_ref().map(failed_to_start);
            obstacle
                .or(failure)
                .into_iter()
                .for_each(|it| tally.add_problem(words::name(partition), it));
            tally.moves.extend(
                (spec.mode == Mode::DryRun)
                    .then(|| report(partition, (broker, to), partition.size_bytes, None)),
            );

            let running = self.disk_moves.iter().filter(|it| it.broker == broker).count();
            let may_start =
                spec.mode.acts() && !self.desired.suspend && running < self.desired.max_per_broker;
            if is_clear && may_start && retry.due && self.observed.is_fresh(&partition.topic) {
                started.add(format_args!("{} on broker {broker} to {to}", words::name(partition)));
                self.disk_moves.push(DiskMove {
                    key: partition.key(),
                    plan: spec.id.clone(),
                    broker,
                    to: to.to_owned(),
                });
                self.steps.push(step);
                tally.tracked += 1;
                tally.between_disks.insert(at, true);
                tally.moves.push(report(partition, (broker, to), partition.size_bytes, None));
            }
        }
        if let Some(moves) = started.if_any() {
            self.emit(Some(plan), false, "MovesStarted", format!("Moving {moves}"));
        }
    }

    /// First what the plan names, and then what its balance calls for.
    fn wanted_disks(&self, evaluation: &mut Evaluation, plan: usize) -> Vec<Wanted<'a>> {
        let (snapshot, spec) = (self.snapshot, &self.desired.plans[plan]);
        let Evaluation { claims, wants, tallies } = evaluation;
        let (tally, mut wanted) = (&mut tallies[plan], Vec::new());
        for (key, named) in &spec.log_dirs {
            let Some(at) = snapshot.position(&key.topic, key.partition) else { continue };
            let (partition, want) = (&snapshot.partitions[at], wants.get(&at));
            if partition.is_moving()
                || !want.is_some_and(|it| it.plan == plan && it.replicas == partition.replicas)
            {
                continue;
            }
            for (&broker, to) in
                named.iter().filter(|(id, _)| !self.is_our_disk_move(partition, **id))
            {
                let future = partition.future_replicas.get(&broker).map(|it| &it.path);
                match (partition.log_dirs.get(&broker), future) {
                    (Some(path), None) if path == to => {}
                    (Some(_), None) => wanted.push(Wanted { at, broker, to }),
                    (Some(_), Some(path)) => {
                        self.await_foreign_disk_move(at, (broker, path), tally)
                    }
                    // Once it is ready, a plan doesn't answer for a broker that is away.
                    (None, _) => {
                        let problem =
                            self.why_unknown(broker, to).filter(|it| !it.transient || !spec.ready);
                        problem.into_iter().for_each(|it| tally.add_problem(key, it));
                    }
                }
            }
        }
        let Some(balance) = &spec.balance else { return wanted };
        // A mistyped directory must not get replicas in place of losing them.
        let are_exclusions_sound = self.check_exclusions(balance, tally);
        if !are_exclusions_sound
            || !snapshot.brokers.iter().any(|broker| broker.has_several_disks())
        {
            return wanted;
        }
        let mut busy = BTreeSet::new();
        for (&at, want) in wants.iter() {
            let held = BTreeSet::from_iter(snapshot.partitions[at].original());
            busy.extend(held.symmetric_difference(&want.replicas.iter().copied().collect()));
        }
        let may_move = |at: usize, id| {
            let (partition, want) = (&snapshot.partitions[at], wants.get(&at));
            let named = want.and_then(|want| self.named_dirs(want.plan, partition));
            claims.get(&partition.topic).is_some_and(|it| it.balancer == Some(plan))
                && !partition.is_moving()
                && want.is_none_or(|want| want.replicas.contains(&id))
                && named.is_none_or(|named| !named.contains_key(&id))
                && !self.is_our_disk_move(partition, id)
        };
        let (excluded, tolerance_percent) = (&balance.exclude_log_dirs, balance.tolerance_percent);
        let found = disks::arrange(
            snapshot,
            &Wishes { excluded, tolerance_percent, busy: &busy, may_move: &may_move },
        );
        for (at, id) in found.blocked {
            let text =
                format!("no other disk of broker {id} has room; free some, or exclude the broker");
            tally.between_disks.entry(at).or_insert(false);
            tally.add_problem(
                words::name(&snapshot.partitions[at]),
                Problem::persistent(Reason::NotEnoughDisk, text),
            );
        }
        wanted.extend(found.moves.into_iter().map(|it| Wanted {
            at: it.at,
            broker: it.broker,
            to: it.to,
        }));
        wanted
    }

    /// Whether no excluded directory is a mistake.
    fn check_exclusions(&self, balance: &Balance, tally: &mut Tally) -> bool {
        let mut are_sound = true;
        for (id, path) in &balance.exclude_log_dirs {
            let has_one = self.snapshot.broker(*id).is_some_and(|it| it.disks.len() == 1);
            let text =
                format!("broker {id} has only one log directory; exclude the broker instead");
            let alone = has_one.then(|| Problem::persistent(Reason::InvalidConfig, text));
            if let Some(problem) = self.why_unknown(*id, path).or(alone) {
                are_sound &= problem.transient;
                tally.add_plan_problem(problem);
            }
            let has_failed =
                self.snapshot.broker(*id).and_then(|it| it.disk(path)).is_some_and(|it| it.failed);
            let is_lost = |it: &&Partition| {
                it.replicas.contains(id)
                    && !it.is_moving()
                    && balance.covers(&it.topic)
                    && self.snapshot.failed_disks_under(it, *id).is_some()
            };
            if has_failed {
                for partition in self.snapshot.partitions.iter().filter(is_lost) {
                    tally.add_problem(words::name(partition), Problem::log_dir_failed(*id, path));
                }
            }
            for (at, partition) in self.snapshot.partitions.iter().enumerate() {
                if let Some(to) = partition.disk_move_involving(*id, path)
                    && balance.covers(&partition.topic)
                    && !self.is_our_disk_move(partition, *id)
                {
                    self.await_foreign_disk_move(at, (*id, to), tally);
                }
            }
            let stays =
                |it: &Partition| it.log_dirs.get(id) == Some(path) && !balance.covers(&it.topic);
            if self.snapshot.partitions.iter().any(stays) {
                tally.notes.push(format!(
                    "Log directory {path} of broker {id} keeps the replicas of topics that the plan leaves out"
                ));
            }
        }
        are_sound
    }
}

pub(super) fn failed_to_start(failure: &Failure) -> Problem {
    Problem::failed("move it between disks", failure, Reason::Refused)
}

pub(super) fn report(
    partition: &Partition,
    (id, path): (BrokerId, &str),
    bytes_remaining: u64,
    problem: Option<&Problem>,
) -> MoveReport {
    MoveReport {
        partition: partition.key(),
        from: partition.replicas.clone(),
        to: partition.replicas.clone(),
        log_dir: Some(format!("{id}:{path}")),
        bytes_total: partition.size_bytes,
        bytes_remaining,
        since_progress: None,
        reason: problem.map(|problem| problem.text.clone()),
        is_outrun: problem.is_some_and(|it| it.is_outrun),
    }
}
