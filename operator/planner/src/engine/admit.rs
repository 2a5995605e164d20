//! Checks the moves that are wanted, and starts as many as the limits allow.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    Engine, Evaluation, WantedReplicas,
    problem::Problem,
    track::{MovePhase, TrackedMove},
};
use crate::{
    Broker, BrokerId, Mode, Partition, Reason, Step,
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

impl Engine<'_> {
    /// Returns the partitions whose move could start, the most urgent first, and then by the age of
    /// their plan. Adds a problem for each move that can't.
    pub(super) fn admit(
        &mut self,
        evaluation: &mut Evaluation,
        dry_run: Option<usize>,
    ) -> Vec<usize> {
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

        let mut disks = DiskSpace::new(self);
        let (mut admitted, mut short) = (Vec::new(), Vec::new());
        for (&at, want) in wanted {
            let partition = &self.snapshot.partitions[at];
            let planned_min_isr =
                evaluation.claims.min_isr(&partition.topic).map(|claim| claim.value);
            if let Some(problem) = self.obstacle(partition, want, planned_min_isr) {
                evaluation.tallies[want.plan].add_problem(words::name(partition), problem);
            } else if self.min_isr_floor(partition, &want.replicas) > want.replicas.len() {
                // The plan lowers the minimum too, and that comes first.
            } else if let Some(broker) = disks.reserve(partition, &want.replicas) {
                short.push((partition, want.plan, broker));
            } else {
                admitted.push(at);
            }
        }
        for (partition, plan, broker) in short {
            if !disks.will_have_room(broker, partition.copy_bytes()) {
                let text = format!(
                    "broker {broker} lacks the disk space; grow its disk, free some, or choose \
                     another broker"
                );
                let problem = Problem::persistent(Reason::NotEnoughDisk, text);
                evaluation.tallies[plan].add_problem(words::name(partition), problem);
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
            return Some(Problem::leaderless(&partition.replicas));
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

    /// The fewest replicas that a partition may shrink to.
    fn min_isr_floor(&self, partition: &Partition, wanted: &[BrokerId]) -> usize {
        let shrinks = wanted.len() < partition.replicas.len();
        let settings = self.observed.topics.get(&partition.topic);
        let chosen = settings.and_then(|settings| settings.chosen_min_isr);
        chosen.filter(|_| shrinks && !self.shrinks_with_cluster(&partition.topic)).unwrap_or(1)
    }

    pub(super) fn start_moves(&mut self, evaluation: &mut Evaluation, admitted: &[usize]) {
        let (mut slots, mut next_slots) = (Slots::new(self), Slots::default());
        let mut started = BTreeMap::<usize, Few>::new();
        for &at in admitted.iter().filter(|_| !self.desired.suspend) {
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
                let problem = Problem::failed("start the move", failure, Reason::Refused);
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
            if !has_slot || !self.observed.is_fresh(&partition.topic) {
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
                    *slots.taken.entry(id).or_default() += weight(partition);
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
        let has_room = |id| self.taken.get(id).copied().unwrap_or(0) + weight(partition) <= most;
        let free = brokers.iter().all(has_room);
        for id in brokers.into_iter().filter(|_| free) {
            *self.taken.entry(id).or_default() += weight(partition);
        }
        free
    }
}

fn weight(partition: &Partition) -> usize {
    if partition.size_bytes == 0 { 1 } else { EMPTY_MOVES_PER_SLOT }
}

/// The live brokers that gain, lose or serve the replica.
fn participants(entry: &Move, partition: &Partition, engine: &Engine) -> Vec<BrokerId> {
    let brokers = entry.adding().chain(entry.removing()).chain(partition.leader);
    brokers.filter(|&id| engine.snapshot.is_up(id)).sorted_unstable().dedup().collect()
}

/// The free space of each broker that reports it, less what moves will take.
struct DiskSpace {
    room: BTreeMap<BrokerId, u64>,
    freeing: BTreeMap<BrokerId, u64>,
}

impl DiskSpace {
    fn new(engine: &Engine) -> Self {
        let room = engine.snapshot.brokers.iter().filter_map(|b| Some((b.id, usable_bytes(b)?)));
        let mut disks = Self { room: room.collect(), freeing: BTreeMap::new() };
        for partition in engine.snapshot.partitions.iter().filter(|p| p.is_moving()) {
            for &id in &partition.adding {
                disks.consume(id, partition.bytes_missing_on(id));
            }
            for &id in &partition.removing {
                *disks.freeing.entry(id).or_default() += partition.size_bytes;
            }
        }
        disks
    }

    fn consume(&mut self, id: BrokerId, bytes: u64) {
        self.room.entry(id).and_modify(|room| *room = room.saturating_sub(bytes));
    }

    /// Sets room aside for a move, or returns a broker that lacks it.
    fn reserve(&mut self, partition: &Partition, wanted: &[BrokerId]) -> Option<BrokerId> {
        let adding = || wanted.iter().copied().filter(|id| !partition.replicas.contains(id));
        let size = partition.copy_bytes();
        if let Some(id) = adding().find(|id| self.room.get(id).is_some_and(|&room| room < size)) {
            return Some(id);
        }
        adding().for_each(|id| self.consume(id, size));
        for &id in partition.replicas.iter().filter(|id| !wanted.contains(id)) {
            *self.freeing.entry(id).or_default() += partition.size_bytes;
        }
        None
    }

    /// Whether the moves that leave a broker make room for this much more.
    fn will_have_room(&mut self, id: BrokerId, bytes: u64) -> bool {
        let lacking = bytes.saturating_sub(self.room.get(&id).copied().unwrap_or(0));
        let freeing = self.freeing.entry(id).or_default();
        let enough = *freeing >= lacking;
        if enough {
            *freeing -= lacking;
            self.consume(id, bytes);
        }
        enough
    }
}

/// Leaves producers a twentieth of the disk, or a gibibyte if that is less.
fn usable_bytes(broker: &Broker) -> Option<u64> {
    let margin = (broker.capacity_bytes.unwrap_or(0) / 20).min(1 << 30);
    Some(broker.free_bytes?.saturating_sub(margin))
}
