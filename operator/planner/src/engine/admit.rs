//! Checks the moves that are wanted, and starts as many as the limits allow.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    Engine, Evaluation, WantedReplicas,
    disk_space::{Chosen, DiskSpace, Shortage},
    problem::Problem,
    track::{MovePhase, TrackedMove},
};
use crate::{
    BrokerId, Capability, Mode, Partition, Reason, Step,
    record::Move,
    words::{self, Few},
};

/// The most moves in the record. With the longest topic names, that is well under the 1 MiB that a
/// Kubernetes object may take.
const MAX_TRACKED: usize = 800;

/// The most moves in one pass that add no replica. Each is followed by an election.
const MAX_INSTANT: usize = 100;

/// So many moves of empty partitions take one of a broker's places.
const EMPTY_MOVES_PER_SLOT: usize = 20;

/// Kafka's throttle is too coarse for rates below this.
pub(super) const TINY_THROTTLE: u64 = 1 << 20;

/// Which moves start first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// The nearest to losing records, then to refusing writes. Small ones are safe again sooner.
    Restore {
        copies: usize,
        spare: usize,
        bytes: u64,
    },
    Drain,
    Other,
}

impl<'a> Engine<'a> {
    /// Returns the partitions whose move could start, the most urgent first, and then by the age of
    /// their plan. Adds a problem for each move that can't.
    pub(super) fn admit(
        &mut self,
        evaluation: &mut Evaluation,
        dry_run: Option<usize>,
        space: &mut DiskSpace<'a>,
    ) -> Vec<(usize, Chosen<'a>)> {
        let mut wanted: Vec<_> = (evaluation.wants.iter())
            .filter(|(at, want)| {
                let partition = &self.snapshot.partitions[**at];
                let acts = self.desired.plans[want.plan].mode.acts();
                dry_run.map_or(acts, |plan| plan == want.plan)
                    && partition.replicas != want.replicas
                    && !partition.is_moving()
                    && self.tracked.get(at).is_none_or(|tracked| tracked.phase == MovePhase::Over)
            })
            .collect();
        let urgency = |at: usize, want| self.urgency(&self.snapshot.partitions[at], want);
        wanted.sort_by_cached_key(|&(&at, want)| (urgency(at, want), want.plan));

        let (mut admitted, mut short) = (Vec::new(), Vec::new());
        for (&at, want) in wanted {
            let partition = &self.snapshot.partitions[at];
            let planned_min_isr =
                evaluation.claims.min_isr(&partition.topic).map(|claim| claim.value);
            if let Some(problem) = self.obstacle(partition, want, planned_min_isr) {
                evaluation.tallies[want.plan].add_problem(words::name(partition), problem);
            } else if self.min_isr_floor(partition, &want.replicas) > want.replicas.len() {
                // The plan lowers the minimum too, and that comes first.
            } else {
                match space.reserve(
                    partition,
                    &want.replicas,
                    self.named_dirs(want.plan, partition),
                ) {
                    Ok(disks) => admitted.push((at, disks)),
                    Err(Shortage::Lacking(broker)) => short.push((partition, want.plan, broker)),
                    Err(Shortage::Uncertain) => admitted.extend(dry_run.map(|_| (at, Vec::new()))),
                }
            }
        }
        for (partition, plan, id) in short {
            let named =
                self.named_dirs(plan, partition).and_then(|it| it.get(&id)).map(String::as_str);
            if !space.will_have_room(id, named, partition.copy_bytes()) {
                evaluation.tallies[plan]
                    .add_problem(words::name(partition), Problem::no_room(id, named));
            }
        }
        admitted
    }

    fn urgency(&self, partition: &Partition, want: &WantedReplicas) -> Urgency {
        if self.lost_replica(partition, want).is_some() {
            let copies = partition.isr().filter(|&id| self.snapshot.is_sound(id)).count();
            let spare = copies.saturating_sub(partition.required_isr());
            return Urgency::Restore { copies, spare, bytes: partition.copy_bytes() };
        }
        let drains = |id| self.desired.leaving.contains(id) && !want.replicas.contains(id);
        if partition.replicas.iter().any(drains) { Urgency::Drain } else { Urgency::Other }
    }

    /// A broker that the move drops, and that is down or has no disk.
    fn lost_replica(&self, partition: &Partition, want: &WantedReplicas) -> Option<BrokerId> {
        let mut dropped = partition.replicas.iter().filter(|id| !want.replicas.contains(id));
        dropped.find(|&&id| !self.snapshot.is_sound(id)).copied()
    }

    pub(super) fn obstacle(
        &self,
        partition: &Partition,
        want: &WantedReplicas,
        planned_min_isr: Option<usize>,
    ) -> Option<Problem> {
        let adding = || want.replicas.iter().copied().filter(|id| !partition.replicas.contains(id));
        if let Some(problem) = self.why_unsupported(partition, adding().next().is_some()) {
            return Some(problem);
        }
        let absent = |id| Problem::with_broker(id, self.snapshot, &self.desired.expected);
        if let Some(problem) = adding().filter_map(absent).min() {
            return Some(problem);
        }
        if let Some(id) = adding().find(|&id| !self.snapshot.takes_writes(id)) {
            let text = format!(
                "the disk of broker {id} is full; grow it, free some, or choose another broker"
            );
            return Some(Problem::persistent(Reason::NotEnoughDisk, text));
        }
        if let Some(id) = adding().find(|id| self.desired.leaving.contains(id)) {
            let text = format!(
                "broker {id} is leaving the cluster; choose another broker, or keep that one"
            );
            return Some(Problem::persistent(Reason::Conflict, text));
        }
        let is_cordoned = |id: &&BrokerId| self.snapshot.broker(**id).is_some_and(|b| b.cordoned);
        if let Some(id) = want.replicas.iter().find(is_cordoned) {
            let text = format!(
                "broker {id} is cordoned, so no change may name it; choose another broker, or keep \
                 that one in the cluster"
            );
            return Some(Problem::persistent(Reason::Conflict, text));
        }
        let named = self.named_dirs(want.plan, partition);
        if let Some(problem) = adding().find_map(|id| self.why_not_in(id, named?.get(&id)?)) {
            return Some(problem);
        }
        let floor = match planned_min_isr {
            Some(planned) if want.replicas.len() < partition.replicas.len() => planned,
            _ => self.min_isr_floor(partition, &want.replicas),
        };
        if want.replicas.len() < floor {
            let text = format!(
                "{} would be fewer than min.insync.replicas, which is {floor}; lower that in the \
                 topic's config, or keep more replicas",
                words::count(want.replicas.len(), "replica")
            );
            return Some(Problem::persistent(Reason::BelowMinIsr, text));
        }
        if partition.leader.is_none() {
            return Some(self.why_leaderless(partition, &partition.replicas));
        }
        let lagging =
            || want.replicas.iter().copied().filter(|id| partition.out_of_sync.contains(id));
        let in_sync_after = want.replicas.len() - lagging().count();
        let needed = partition.min_isr.unwrap_or(1).min(want.replicas.len());
        if in_sync_after < needed.min(partition.isr().count()) {
            let text = format!(
                "too few in-sync replicas would be left while {} is out of sync; let it catch up, \
                 or keep other replicas",
                words::brokers(lagging())
            );
            return Some(Problem::transient(Reason::BelowMinIsr, text));
        }
        if !self.observed.topics.contains_key(&partition.topic) {
            return Some(Problem::unread_settings());
        }
        // A broker that doesn't answer can't be given its throttle rate, so it would copy at full speed.
        let copying = partition.leader.filter(|_| adding().next().is_some()).into_iter();
        let silent = copying.chain(adding()).find(|id| !self.observed.rates.contains_key(id));
        silent.map(|id| absent(id).unwrap_or_else(|| Problem::silent(id)))
    }

    fn why_unsupported(&self, partition: &Partition, copies: bool) -> Option<Problem> {
        let has = |capability| self.observed.capabilities.has(capability);
        if !has(Capability::Moves) {
            return Some(Problem::unsupported(Capability::Moves));
        }
        if self.observed.has_observers(&partition.topic) {
            let text = "the topic has observers, which a move would make full replicas; move it \
                        with Confluent's own tools";
            return Some(Problem::persistent(Reason::Unsupported, text));
        }
        let is_throttled = copies && self.desired.throttle.is_some();
        (is_throttled && !has(Capability::Throttles))
            .then(|| Problem::unsupported(Capability::Throttles))
    }

    /// The fewest replicas that a partition may shrink to.
    fn min_isr_floor(&self, partition: &Partition, wanted: &[BrokerId]) -> usize {
        let shrinks = wanted.len() < partition.replicas.len();
        let settings = self.observed.topics.get(&partition.topic);
        let chosen = settings.and_then(|settings| settings.chosen_min_isr);
        chosen.filter(|_| shrinks && !self.shrinks_with_cluster(&partition.topic)).unwrap_or(1)
    }

    pub(super) fn start_moves(
        &mut self,
        evaluation: &mut Evaluation,
        admitted: &[(usize, Chosen)],
    ) {
        let (mut slots, mut next_slots) = (Slots::new(self), Slots::default());
        let mut started = BTreeMap::<usize, Few>::new();
        for &(at, ref disks) in admitted.iter().filter(|_| !self.desired.suspend) {
            let (partition, want) = (&self.snapshot.partitions[at], &evaluation.wants[&at]);
            let step =
                Step::Reassign { partition: partition.key(), replicas: want.replicas.clone() };
            let retry = self.memory.retry_state(&step, self.tag(want.plan), self.now);
            let tally = &mut evaluation.tallies[want.plan];
            if retry.keeps_being_undone {
                tally.add_problem(words::name(partition), Problem::undone("this placement"));
                continue;
            }
            if let Some(failure) = &retry.failure {
                let problem = self.why_not_started(partition, &want.replicas, failure);
                tally.add_problem(words::name(partition), problem);
            }
            let entry = Move {
                key: partition.key(),
                plan: self.desired.plans[want.plan].id.clone(),
                from: partition.replicas.clone(),
                to: want.replicas.clone(),
                replaces: self.lost_replica(partition, want),
            };
            if !retry.due || self.is_disputed(partition) {
                continue;
            }
            let has_slot = self.tracked.len() < MAX_TRACKED && slots.take(&entry, partition, self);
            if !has_slot || !self.observed.has_fresh_settings(&partition.topic) {
                self.awaits_look |= has_slot;
                if has_slot || next_slots.take(&entry, partition, self) {
                    self.upcoming.insert(&partition.topic);
                }
                continue;
            }
            let line = format_args!("{} from {:?} to {:?}", entry.key, entry.from, entry.to);
            started.entry(want.plan).or_default().add(line);
            let (plan, phase) = (Some(want.plan), MovePhase::Running);
            self.tracked.insert(at, TrackedMove { entry, plan, phase, problem: None });
            self.steps.extend(disks.iter().map(|&(broker, path)| Step::PlaceReplica {
                partition: partition.key(),
                broker,
                log_dir: path.to_owned(),
            }));
            self.steps.push(step);
        }
        for (plan, moves) in started {
            self.emit(Some(plan), false, "MovesStarted", format!("Moving {moves}"));
        }
        self.emit_cancel_events();
    }

    fn emit_cancel_events(&mut self) {
        let mut cancelled = BTreeMap::<Option<usize>, Few>::new();
        for step in &self.steps {
            if let Step::Cancel { partition } = step
                && let Some(at) = self.snapshot.position(&partition.topic, partition.partition)
                && let Some(tracked) = self.tracked.get(&at)
            {
                let line = format_args!("{partition} to {:?}", tracked.entry.from);
                cancelled.entry(tracked.plan).or_default().add(line);
            }
        }
        for (plan, moves) in cancelled {
            self.emit(plan, false, "MovesCancelled", format!("Taking back {moves}"));
        }
    }

    /// Warns once for each revision of a plan that moves data at a rate that is probably a typo.
    pub(super) fn warn_of_tiny_throttle(&mut self, plan: usize) {
        let Some(rate) = self.desired.throttle.filter(|&rate| rate < TINY_THROTTLE) else { return };
        if self.desired.plans[plan].mode != Mode::DryRun
            && self.memory.is_new(("tiny", self.tag(plan), rate), self.now)
        {
            let message = format!(
                "The throttle is {rate} bytes a second, so moves will crawl; for megabytes, write \
                 it like 50Mi"
            );
            self.emit(Some(plan), true, "TinyThrottle", message);
        }
    }
}

/// The weight of the moves that each broker takes part in.
#[derive(Default)]
struct Slots {
    taken: BTreeMap<BrokerId, usize>,
    instant: usize,
}

impl Slots {
    fn new(engine: &Engine) -> Self {
        let mut slots = Self::default();
        for (&at, tracked) in &engine.tracked {
            let (partition, entry) = (&engine.snapshot.partitions[at], &tracked.entry);
            // A move that waits for a dead broker must not hold up the moves of the living.
            let copying = |id| engine.snapshot.is_up(id) && !partition.is_in_sync(id);
            if matches!(tracked.phase, MovePhase::Running | MovePhase::Undoing)
                && partition.leader.is_some()
                && entry.adding().any(copying)
            {
                for id in participants(entry, partition, engine) {
                    *slots.taken.entry(id).or_default() += weight(partition, engine);
                }
            }
        }
        slots
    }

    fn take(&mut self, entry: &Move, partition: &Partition, engine: &Engine) -> bool {
        if !entry.copies() {
            self.instant += 1;
            return self.instant <= MAX_INSTANT;
        }
        let brokers = participants(entry, partition, engine);
        let most = engine.desired.max_per_broker.saturating_mul(EMPTY_MOVES_PER_SLOT);
        let has_room =
            |id| self.taken.get(id).copied().unwrap_or(0) + weight(partition, engine) <= most;
        let free = brokers.iter().all(has_room);
        for id in brokers.into_iter().filter(|_| free) {
            *self.taken.entry(id).or_default() += weight(partition, engine);
        }
        free
    }
}

fn weight(partition: &Partition, engine: &Engine) -> usize {
    if partition.size_bytes == 0 && engine.observed.capabilities.has(Capability::Sizes) {
        1
    } else {
        EMPTY_MOVES_PER_SLOT
    }
}

/// The live brokers that gain, lose or serve the replica.
fn participants(entry: &Move, partition: &Partition, engine: &Engine) -> Vec<BrokerId> {
    let brokers = entry.adding().chain(entry.removing()).chain(partition.leader);
    brokers.filter(|&id| engine.snapshot.is_up(id)).sorted_unstable().dedup().collect()
}
